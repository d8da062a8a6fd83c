//! One request stream of an HTTP/3 client.
//!
//! `h3` decodes the request. The response is encoded by `tagway_wire::h3` and written to quinn, so
//! a head and a small body leave in one packet. QUIC's flow control follows the reads and writes.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures::future::{BoxFuture, FutureExt};
use h3::error::{Code, StreamError};
use h3::server::{RequestResolver, RequestStream};
use tagway_wire::h3::{encode_data_header, encode_response, encode_trailers};
use tagway_wire::{BodyLength, Frame, ResponseHead, h2 as convert};

use super::quic::{Adapter, Receiver, error_code};
use crate::transport::{BodyStream, ByteQueue, Downstream, Error};

fn closed() -> Error {
    Error::Io(io::ErrorKind::BrokenPipe.into())
}

/// Tells a malformed request from a client that has left.
fn read_error(error: StreamError) -> Error {
    match error {
        StreamError::HeaderTooBig { .. } => tagway_wire::Error::HeadTooLarge.into(),
        StreamError::StreamError { code, .. } if code == Code::H3_MESSAGE_ERROR => {
            tagway_wire::Error::Header.into()
        }
        StreamError::Undefined { 0: cause, .. } => {
            let malformed = cause.downcast_ref::<tagway_wire::Error>();
            malformed.map_or_else(closed, |cause| Error::Wire(*cause))
        }
        _ => closed(),
    }
}

/// The request's body.
struct Body {
    stream: RequestStream<Receiver, Bytes>,
    /// How much `Content-Length` still promises. `h3` does not check it.
    remaining: Option<u64>,
    has_all_data: bool,
    has_ended: bool,
}

impl Body {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
        let wrong_length = tagway_wire::Error::WrongLength;
        if !self.has_all_data {
            let data = ready!(self.stream.poll_recv_data(cx)).map_err(read_error)?;
            if let Some(data) = data.map(|mut data| data.copy_to_bytes(data.remaining())) {
                if let Some(remaining) = &mut self.remaining {
                    let rest = remaining.checked_sub(data.len() as u64);
                    *remaining = rest.ok_or(wrong_length)?;
                }
                return Poll::Ready(Ok(Frame::Data(data)));
            }
            self.has_all_data = true;
        }
        let mut trailers = None;
        if let Some(map) = ready!(self.stream.poll_recv_trailers(cx)).map_err(read_error)? {
            trailers = Some(Box::new(convert::from_header_map(&map)?));
        }
        self.has_ended = true;
        if self.remaining.is_some_and(|remaining| remaining > 0) {
            return Poll::Ready(Err(wrong_length.into()));
        }
        Poll::Ready(Ok(Frame::End { trailers }))
    }
}

/// How much of the response exists.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Response {
    Open,
    /// The whole response is queued.
    Ended,
    /// quinn has the whole response, and sends it until the client has acknowledged it.
    Finished,
}

/// A client's stream. Dropping it before its response has ended resets it.
pub struct Http3Downstream {
    /// The request, until its head is read.
    unread: Option<RequestResolver<Adapter, Bytes>>,
    /// `None` unless the head was read.
    body: Option<Body>,
    /// The body's first frame, if `poll_has_no_body` has read it.
    peeked: Option<Result<Frame, Error>>,
    sender: quinn::SendStream,
    queue: ByteQueue,
    /// The front of the queue, which quinn has not taken yet.
    unsent: Bytes,
    response: Response,
    bytes_written: usize,
    /// Completes when the client has acknowledged the whole response, has cancelled it, or is gone.
    /// `None` after that.
    stopped: Option<BoxFuture<'static, ()>>,
}

impl Http3Downstream {
    pub(super) fn new(request: RequestResolver<Adapter, Bytes>, sender: quinn::SendStream) -> Self {
        Self {
            unread: Some(request),
            body: None,
            peeked: None,
            stopped: Some(sender.stopped().map(drop).boxed()),
            sender,
            queue: ByteQueue::default(),
            unsent: Bytes::new(),
            response: Response::Open,
            bytes_written: 0,
        }
    }

    /// Reads the request's head. A response can be sent even if this fails or is cancelled.
    pub async fn read_head(&mut self) -> Result<http::request::Parts, Error> {
        let resolving = self.unread.take().ok_or_else(closed)?.resolve_request();
        let (request, stream) = resolving.await.map_err(read_error)?;
        self.body = Some(Body {
            stream,
            remaining: None,
            has_all_data: false,
            has_ended: false,
        });
        Ok(request.into_parts().0)
    }

    /// Makes a body of any other length an error. Call this before the body is read.
    pub fn expect_length(&mut self, length: Option<u64>) {
        if let Some(body) = &mut self.body {
            body.remaining = length;
        }
    }

    /// Whether the request ended with its head. Pending until more of the stream has arrived.
    pub fn poll_has_no_body(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let first = ready!(self.poll_frame(cx));
        let has_no_body = matches!(first, Ok(Frame::End { trailers: None }));
        self.peeked = Some(first);
        Poll::Ready(has_no_body)
    }

    /// Why the body is malformed, if `poll_has_no_body` has found that it is.
    pub fn body_error(&self) -> Option<tagway_wire::Error> {
        match self.peeked {
            Some(Err(Error::Wire(cause))) => Some(cause),
            _ => None,
        }
    }

    /// Whether the request's head was read, and the whole response has been sent.
    pub fn has_responded(&self) -> bool {
        self.response == Response::Finished && self.body.is_some()
    }

    /// Whether the whole response has been sent, and the request has not ended.
    pub fn has_responded_early(&self) -> bool {
        self.has_responded() && self.body.as_ref().is_some_and(|body| !body.has_ended)
    }

    /// How much of the response quinn has taken.
    pub fn bytes_written(&self) -> usize {
        self.bytes_written
    }

    /// Gives up on delivering the response, so that dropping the stream resets it.
    pub fn abandon(&mut self) {
        self.response = Response::Ended;
    }

    /// Ready once quinn has nothing more to deliver of a whole response.
    pub fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.response == Response::Finished {
            return self.poll_gone(cx);
        }
        Poll::Ready(())
    }
}

impl BodyStream for Http3Downstream {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>> {
        match self.peeked.take() {
            Some(first) => Poll::Ready(first),
            None => self.body.as_mut().ok_or_else(closed)?.poll_frame(cx),
        }
    }

    fn queue_frame(&mut self, frame: Frame) -> Result<(), Error> {
        match frame {
            Frame::Data(data) if data.is_empty() => {}
            Frame::Data(data) => {
                encode_data_header(data.len(), self.queue.tail());
                self.queue.push(data);
            }
            Frame::End { trailers } => {
                if let Some(trailers) = trailers.filter(|trailers| !trailers.is_empty()) {
                    encode_trailers(&trailers, self.queue.tail());
                }
                self.response = Response::Ended;
            }
        }
        Ok(())
    }

    fn queued(&self) -> usize {
        self.unsent.len() + self.queue.len()
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while self.queued() > 0 {
            if self.unsent.is_empty() {
                self.unsent = self.queue.pop(usize::MAX);
            }
            // quinn removes from `unsent` what it takes.
            let chunks = std::slice::from_mut(&mut self.unsent);
            let written = ready!(pin!(self.sender.write_chunks(chunks)).poll(cx));
            self.bytes_written += written.map_err(io::Error::from)?.bytes;
        }
        if self.response == Response::Ended {
            self.sender.finish().map_err(|_| closed())?;
            self.response = Response::Finished;
        }
        Poll::Ready(Ok(()))
    }
}

impl Downstream for Http3Downstream {
    fn queue_interim(&mut self, head: ResponseHead) -> Result<(), Error> {
        encode_response(&head, self.queue.tail());
        Ok(())
    }

    fn queue_head(&mut self, head: ResponseHead, _: BodyLength) -> Result<(), Error> {
        encode_response(&head, self.queue.tail());
        Ok(())
    }

    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(stopped) = &mut self.stopped {
            ready!(stopped.poll_unpin(cx));
            self.stopped = None;
        }
        Poll::Ready(())
    }
}

impl Drop for Http3Downstream {
    /// quinn would finish the stream, and a broken response would then look complete.
    fn drop(&mut self) {
        if self.response != Response::Finished {
            let is_cancelled = self.stopped.is_none();
            let code = if is_cancelled {
                Code::H3_REQUEST_CANCELLED
            } else {
                Code::H3_INTERNAL_ERROR
            };
            // This fails only if the stream has already ended.
            let _ = self.sender.reset(error_code(code));
        }
    }
}
