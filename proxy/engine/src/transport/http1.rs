//! HTTP/1 connections, from clients and to instances.
//!
//! `tagway_wire` parses and encodes the messages. This module adds the socket, and tracks whether
//! the connection can carry another request.

use std::task::{Context, Poll, ready};

use http::{Method, StatusCode, Version};
use tagway_wire::h1::{self, BodyDecoder, BodyEncoder, Framing, HeadParser};
use tagway_wire::{BodyLength, Frame, RequestHead, ResponseHead, name};

use super::{BodyStream, BufferedIo, Downstream, Error};

/// How much of a client's next requests is read while it waits for a response.
const MAX_READ_AHEAD: usize = 16 << 10;
/// The most of an unwanted request body that is read and discarded to keep the connection open.
const MAX_DISCARDED: u64 = 256 << 10;
const MAX_RESPONSE_HEAD: usize = 1 << 20;

/// The state that connections from clients and to instances have in common.
struct Connection {
    io: BufferedIo,
    parser: HeadParser,
    decoder: BodyDecoder,
    encoder: BodyEncoder,
    /// The method of the current request.
    method: Method,
    keep_alive: bool,
    /// tagway's own message in the current exchange has not been queued to its end.
    is_sending: bool,
    /// The peer has closed its side within a body.
    has_closed: bool,
}

impl Connection {
    fn new(io: BufferedIo) -> Self {
        Self {
            io,
            parser: HeadParser::default(),
            decoder: BodyDecoder::default(),
            encoder: BodyEncoder::default(),
            method: Method::GET,
            keep_alive: false,
            is_sending: false,
            has_closed: false,
        }
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
        loop {
            if let Some(frame) = self.decoder.decode(&mut self.io.input)? {
                return Poll::Ready(Ok(frame));
            }
            if ready!(self.io.poll_fill(cx))? == 0 {
                self.has_closed = true;
                return Poll::Ready(Ok(self.decoder.at_end_of_input()?));
            }
        }
    }

    fn queue_frame(&mut self, frame: Frame) -> Result<(), Error> {
        let output = &mut self.io.output;
        match frame {
            Frame::Data(data) => {
                self.encoder.begin_data(data.len(), output.tail())?;
                output.push(data);
                self.encoder.end_data(output.tail());
            }
            Frame::End { trailers } => {
                self.encoder.end_body(trailers.as_deref(), output.tail())?;
                self.is_sending = false;
            }
        }
        Ok(())
    }

    fn has_sent_all(&self) -> bool {
        !self.is_sending && self.io.is_flushed()
    }

    /// Whether both messages have ended where their framing said, and both peers want more.
    fn is_reusable(&self) -> bool {
        self.keep_alive && self.decoder.is_done() && self.has_sent_all()
    }
}

macro_rules! body_stream_by_connection {
    ($side:ty) => {
        impl BodyStream for $side {
            fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
                self.connection.poll_frame(cx)
            }

            fn queue_frame(&mut self, frame: Frame) -> Result<(), Error> {
                self.connection.queue_frame(frame)
            }

            fn queued(&self) -> usize {
                self.connection.io.output.len()
            }

            fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
                self.connection.io.poll_flush(cx).map_err(Error::Io)
            }

            fn raw_io(&mut self) -> Option<&mut BufferedIo> {
                Some(&mut self.connection.io)
            }
        }
    };
}

body_stream_by_connection!(Http1Downstream);
body_stream_by_connection!(Http1Upstream);

/// A client's connection.
pub struct Http1Downstream {
    connection: Connection,
    version: Version,
    /// The client holds its body back until it gets a 100.
    awaits_continue: bool,
    /// The client has sent a request before it had the response to an earlier one.
    pipelines: bool,
    /// The end of the request could not be found, so more of it may arrive.
    is_malformed: bool,
}

impl Http1Downstream {
    pub fn new(io: BufferedIo) -> Self {
        Self {
            connection: Connection::new(io),
            version: Version::HTTP_11,
            awaits_continue: false,
            pipelines: false,
            is_malformed: false,
        }
    }

    pub fn io(&mut self) -> &mut BufferedIo {
        &mut self.connection.io
    }

    pub fn into_io(self) -> BufferedIo {
        self.connection.io
    }

    /// Takes the next head off the input, if all of it has been read.
    pub fn parse_head(
        &mut self,
        max_size: usize,
    ) -> Result<Option<RequestHead>, tagway_wire::Error> {
        let connection = &mut self.connection;
        connection
            .parser
            .request(&mut connection.io.input, max_size)
    }

    /// Begins the exchange for `request`, and returns the length of its body.
    pub fn begin(&mut self, request: &RequestHead) -> Result<BodyLength, tagway_wire::Error> {
        // Treat the request as malformed until its framing is known to be valid.
        self.begin_malformed();
        self.version = request.version;
        self.connection.method = request.method.clone();
        let framing = Framing::of_request(request)?;
        self.is_malformed = false;
        if let Framing::Length(length) = framing
            && let Some(behind) = self
                .connection
                .io
                .input
                .get(length.try_into().unwrap_or(usize::MAX)..)
        {
            self.pipelines |= !behind.trim_ascii().is_empty();
        }
        self.awaits_continue = request.headers.lists(name::EXPECT, "100-continue");
        self.connection.decoder = BodyDecoder::new(framing);
        self.connection.keep_alive = h1::keeps_alive(request.version, &request.headers);
        Ok(framing.body_length())
    }

    /// Begins an exchange for a request that cannot be read. The connection ends with it.
    pub fn begin_malformed(&mut self) {
        self.is_malformed = true;
        self.connection.method = Method::GET;
        self.connection.keep_alive = false;
        self.connection.is_sending = true;
    }

    pub fn is_reusable(&self) -> bool {
        self.connection.is_reusable()
    }

    pub fn keeps_alive(&self) -> bool {
        self.connection.keep_alive
    }

    pub fn has_sent_response(&self) -> bool {
        self.connection.has_sent_all()
    }

    /// Whether the client may still be sending.
    pub fn may_send_more(&self) -> bool {
        let has_unread = !self.connection.decoder.is_done() || !self.connection.io.input.is_empty();
        has_unread || self.is_malformed || self.pipelines
    }

    /// Whether the start of the next request can be found, even if the rest of this one is
    /// discarded.
    fn can_reach_next_request(&self) -> bool {
        match self.connection.decoder.left() {
            Some(0) => true,
            // A client that was not asked to continue may or may not send its body.
            Some(left) => left <= MAX_DISCARDED && !self.awaits_continue,
            None => false,
        }
    }
}

impl Downstream for Http1Downstream {
    fn queue_interim(&mut self, head: ResponseHead) -> Result<(), Error> {
        // An HTTP/1.0 client would treat a 1xx as the final response (RFC 9110, section 15.2).
        if self.version != Version::HTTP_10 {
            self.awaits_continue &= head.status != StatusCode::CONTINUE;
            let output = self.connection.io.output.tail();
            h1::encode_response(&head, &Method::GET, Framing::Length(0), output);
        }
        Ok(())
    }

    fn queue_head(&mut self, mut head: ResponseHead, length: BodyLength) -> Result<(), Error> {
        let framing = Framing::for_sending(length, self.version);
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
        if is_upgrade || framing == Framing::UntilClose || !self.can_reach_next_request() {
            self.connection.keep_alive = false;
        }
        let connection = &mut self.connection;
        if is_upgrade {
            head.headers.set(name::CONNECTION, "Upgrade");
        } else if !connection.keep_alive {
            head.headers.set(name::CONNECTION, "close");
        } else {
            head.headers.set(name::CONNECTION, "keep-alive");
        }
        if framing != Framing::Chunked {
            head.headers.remove(name::TRAILER);
        }
        let output = connection.io.output.tail();
        // Reserve room for a small body too, which is then sent in one piece with the head.
        output.reserve(2 << 10);
        connection.encoder = h1::encode_response(&head, &connection.method, framing, output);
        Ok(())
    }

    fn close_after_response(&mut self) {
        self.connection.keep_alive = false;
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let io = &mut self.connection.io;
        // Until the body has ended, only `poll_frame` reads from the socket.
        while self.connection.decoder.is_done() {
            self.pipelines |= !io.input.trim_ascii().is_empty();
            if io.input.len() >= MAX_READ_AHEAD {
                break;
            }
            match ready!(io.poll_fill(cx)) {
                // A client that pipelines may close its side once it has sent all its requests.
                Ok(0) if self.pipelines => break,
                Ok(0) | Err(_) => return Poll::Ready(()),
                Ok(_) => {}
            }
        }
        Poll::Pending
    }
}

/// A connection to an instance.
pub struct Http1Upstream {
    connection: Connection,
    /// The connection's count of written bytes when the current request began.
    written_before: u64,
}

impl Http1Upstream {
    pub fn new(io: BufferedIo) -> Self {
        Self {
            connection: Connection::new(io),
            written_before: 0,
        }
    }

    pub fn io(&mut self) -> &mut BufferedIo {
        &mut self.connection.io
    }

    pub fn queue_head(&mut self, request: &RequestHead, length: BodyLength) {
        let connection = &mut self.connection;
        let framing = Framing::for_sending(length, Version::HTTP_11);
        self.written_before = connection.io.bytes_written;
        connection.method = request.method.clone();
        connection.keep_alive = false;
        connection.is_sending = true;
        connection.encoder = h1::encode_request(request, framing, connection.io.output.tail());
    }

    /// The next head, which may be an interim one.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(ResponseHead, BodyLength), Error>> {
        let connection = &mut self.connection;
        loop {
            let input = &mut connection.io.input;
            if !input.is_empty()
                && let Some(head) = connection.parser.response(input, MAX_RESPONSE_HEAD)?
            {
                let framing = Framing::of_response(&head, &connection.method)?;
                connection.decoder = BodyDecoder::new(framing);
                // An instance that responds early may never read the rest of the body, and would
                // then parse it as the next request.
                connection.keep_alive = connection.has_sent_all()
                    && !head.status.is_informational()
                    && framing != Framing::UntilClose
                    && h1::keeps_alive(head.version, &head.headers);
                return Poll::Ready(Ok((head, framing.body_length())));
            }
            if ready!(connection.io.poll_fill(cx))? == 0 {
                return Poll::Ready(Err(tagway_wire::Error::Truncated.into()));
            }
        }
    }

    /// Whether the socket has accepted no byte of the current request.
    pub fn has_sent_nothing(&self) -> bool {
        self.connection.io.bytes_written == self.written_before
    }

    /// Whether the response's body ended with the connection.
    pub fn has_closed(&self) -> bool {
        self.connection.has_closed
    }

    /// Whether the connection can carry another request. Leftover input rules that out, because it
    /// would be read as the next client's response.
    pub fn is_reusable(&self) -> bool {
        self.connection.is_reusable() && self.connection.io.input.is_empty()
    }
}
