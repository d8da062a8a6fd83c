//! HTTP/2 streams, from clients and to instances.
//!
//! The `h2` crate implements the protocol. This module adapts its streams to [`BodyStream`], and
//! ties flow control to the other peer's pace.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::uri::Scheme;
use tagway_wire::{BodyLength, Frame, Headers, RequestHead, ResponseHead, h2 as convert};

use super::{BodyStream, ByteQueue, Downstream, Error};

/// The last part of a body goes to `h2` without waiting for the peer's window, if it is no larger
/// than this.
const SMALL_BODY_END: usize = 16 << 10;

fn closed() -> Error {
    Error::Io(io::ErrorKind::BrokenPipe.into())
}

/// Reads the next frame and reopens the window for it. The relay reads only while the other peer
/// has room, so that peer sets the pace.
fn poll_frame(stream: &mut RecvStream, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
    while let Some(data) = ready!(stream.poll_data(cx)?) {
        if !data.is_empty() {
            stream.flow_control().release_capacity(data.len())?;
            return Poll::Ready(Ok(Frame::Data(data)));
        }
    }
    let mut trailers = None;
    if let Some(map) = ready!(stream.poll_trailers(cx))? {
        trailers = Some(Box::new(convert::from_header_map(&map)?));
    }
    Poll::Ready(Ok(Frame::End { trailers }))
}

/// The sending half of a stream. Data waits here for flow-control window, because `h2` would buffer
/// without limit.
#[derive(Default)]
struct Sender {
    /// `None` before the head, and once the stream has ended.
    stream: Option<SendStream<Bytes>>,
    queue: ByteQueue,
    is_ending: bool,
    trailers: Option<Box<Headers>>,
}

impl Sender {
    fn queue_frame(&mut self, frame: Frame) {
        match frame {
            Frame::Data(data) => self.queue.push(data),
            Frame::End { trailers } => {
                self.is_ending = true;
                self.trailers = trailers.filter(|trailers| !trailers.is_empty());
            }
        }
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Some(stream) = &mut self.stream else {
            return Poll::Ready(Ok(()));
        };
        let mut has_ended = false;
        while !self.queue.is_empty() {
            let mut room = self.queue.len();
            if !self.is_ending || room > SMALL_BODY_END {
                stream.reserve_capacity(room);
                room = stream.capacity();
            }
            if room == 0 {
                ready!(stream.poll_capacity(cx)).ok_or_else(closed)??;
                continue;
            }
            let data = self.queue.pop(room);
            has_ended = self.is_ending && self.queue.is_empty() && self.trailers.is_none();
            stream.send_data(data, has_ended)?;
        }
        if self.is_ending {
            match self.trailers.take() {
                Some(trailers) => stream.send_trailers(convert::to_header_map(*trailers)?)?,
                None if has_ended => {}
                None => stream.send_data(Bytes::new(), true)?,
            }
            self.stream = None;
        }
        Poll::Ready(Ok(()))
    }
}

/// A client's stream. Dropping it before its response has ended resets it.
pub struct Http2Downstream {
    body: RecvStream,
    responder: SendResponse<Bytes>,
    sender: Sender,
}

impl Http2Downstream {
    pub fn new(body: RecvStream, responder: SendResponse<Bytes>) -> Self {
        Self {
            body,
            responder,
            sender: Sender::default(),
        }
    }

    /// Whether the whole response has been sent, and the request has not ended.
    pub fn has_responded_early(&self) -> bool {
        self.sender.is_ending && self.sender.stream.is_none() && !self.body.is_end_stream()
    }
}

impl BodyStream for Http2Downstream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
        poll_frame(&mut self.body, cx)
    }

    fn queue_frame(&mut self, frame: Frame) -> Result<(), Error> {
        self.sender.queue_frame(frame);
        Ok(())
    }

    fn queued(&self) -> usize {
        self.sender.queue.len()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.sender.poll_flush(cx)
    }
}

impl Downstream for Http2Downstream {
    fn queue_interim(&mut self, head: ResponseHead) -> Result<(), Error> {
        Ok(self
            .responder
            .send_informational(convert::to_response(head)?)?)
    }

    fn queue_head(&mut self, head: ResponseHead, length: BodyLength) -> Result<(), Error> {
        let is_empty = length == BodyLength::Empty;
        let stream = self
            .responder
            .send_response(convert::to_response(head)?, is_empty)?;
        self.sender.stream = (!is_empty).then_some(stream);
        Ok(())
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match &mut self.sender.stream {
            Some(stream) => stream.poll_reset(cx).map(drop),
            None => self.responder.poll_reset(cx).map(drop),
        }
    }
}

/// A stream to an instance.
pub struct Http2Upstream {
    connection: SendRequest<Bytes>,
    scheme: Scheme,
    response: Option<ResponseFuture>,
    body: Option<RecvStream>,
    sender: Sender,
}

impl Http2Upstream {
    pub fn new(connection: SendRequest<Bytes>, scheme: Scheme) -> Self {
        Self {
            connection,
            scheme,
            response: None,
            body: None,
            sender: Sender::default(),
        }
    }

    pub fn queue_head(&mut self, request: RequestHead, length: BodyLength) -> Result<(), Error> {
        let is_empty = length == BodyLength::Empty;
        let request = convert::to_request(request, self.scheme.clone())?;
        let (response, stream) = self.connection.send_request(request, is_empty)?;
        self.response = Some(response);
        self.sender.stream = (!is_empty).then_some(stream);
        Ok(())
    }

    /// The next head, which may be an interim one.
    pub fn poll_head(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(ResponseHead, BodyLength), Error>> {
        let response = self.response.as_mut().ok_or_else(closed)?;
        if let Some(interim) = ready!(response.poll_informational(cx)?) {
            let head = convert::response_head(&interim.into_parts().0)?;
            return Poll::Ready(Ok((head, BodyLength::Empty)));
        }
        let (head, body) = ready!(Pin::new(response).poll(cx))?.into_parts();
        let head = convert::response_head(&head)?;
        let length = convert::body_length(&head.headers, body.is_end_stream())?;
        self.response = None;
        self.body = Some(body);
        Poll::Ready(Ok((head, length)))
    }

    /// Whether no stream has been opened.
    pub fn has_sent_nothing(&self) -> bool {
        self.response.is_none() && self.body.is_none()
    }
}

impl BodyStream for Http2Upstream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
        poll_frame(self.body.as_mut().ok_or_else(closed)?, cx)
    }

    fn queue_frame(&mut self, frame: Frame) -> Result<(), Error> {
        self.sender.queue_frame(frame);
        Ok(())
    }

    fn queued(&self) -> usize {
        self.sender.queue.len()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.sender.poll_flush(cx)
    }
}
