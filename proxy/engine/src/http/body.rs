//! Reads a request body from the client, and enforces the size limit.
//!
//! A [`RequestBody`] lives across all attempts of a request. It buffers a small body, so that a
//! retry or a mirror can send it again.

use std::task::{Context, Poll, ready};

use http::Version;
use tagway_wire::{BodyLength, Frame, Headers, RequestHead, name};

use super::grpc_web::TextDecoder;
use crate::exchange::Exchange;
use crate::filters::GrpcWebFormat;
use crate::headers::is_forwarding_header;
use crate::reply::ProxyError;
use crate::transport::{self, BodyStream, ByteQueue, Downstream};

/// A larger body is not buffered, so its request is neither retried nor mirrored.
const MAX_REPLAY_SIZE: usize = 64 << 10;

/// The progress of reading one request's body.
pub struct RequestBody {
    pub length: BodyLength,
    /// The client holds the body back until it gets a 100.
    pub awaits_continue: bool,
    /// The client has been sent a 100.
    pub was_continued: bool,
    /// The largest body allowed, in bytes.
    limit: u64,
    is_mirrored: bool,
    /// The decoder for a gRPC-Web call in text form.
    base64: Option<Box<TextDecoder>>,
    /// The bytes read so far. `None` once they exceed `MAX_REPLAY_SIZE` or are no longer needed.
    replay: Option<ByteQueue>,
    /// The last frame, once it has been read.
    end: Option<Frame>,
}

/// Why no more of a body can be read.
pub enum BodyError {
    ClientLeft,
    Refused(ProxyError),
}

impl RequestBody {
    pub fn new(head: &RequestHead, length: BodyLength, exchange: &Exchange<'_>) -> Self {
        let is_empty = length == BodyLength::Empty;
        let limit = exchange.config().limits.body_size;
        let is_base64 =
            !is_empty && exchange.chain.directives.grpc_web == Some(GrpcWebFormat::Text);
        Self {
            length: if is_base64 {
                BodyLength::Unknown
            } else {
                length
            },
            base64: is_base64.then(Box::default),
            awaits_continue: !is_empty
                && head.version != Version::HTTP_10
                && head.headers.lists(name::EXPECT, "100-continue"),
            was_continued: false,
            limit: limit.min(exchange.chain.directives.body_limit.unwrap_or(limit)),
            is_mirrored: !exchange.chain.directives.mirrors.is_empty()
                || exchange
                    .forwarding()
                    .is_some_and(|it| !it.mirrors.is_empty()),
            replay: Some(ByteQueue::default()),
            end: is_empty.then_some(Frame::END),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// Whether everything read so far is still buffered.
    pub fn can_replay(&self) -> bool {
        self.replay.is_some()
    }

    /// The whole body, if it has been read to its end and is still buffered.
    pub fn whole(&self) -> Option<&ByteQueue> {
        self.replay.as_ref().filter(|_| self.has_ended())
    }

    /// Frees the buffer once no retry can follow, unless a mirror needs it.
    pub fn release_replay_buffer(&mut self) {
        if !self.is_mirrored {
            self.replay = None;
        }
    }

    /// Queues what earlier attempts have read.
    pub fn replay_to(&self, upstream: &mut dyn BodyStream) -> Result<(), transport::Error> {
        if let Some(buffered) = self.replay.as_ref().filter(|buffered| !buffered.is_empty()) {
            upstream.queue_data(buffered.clone())?;
        }
        match &self.end {
            Some(end) => upstream.queue_frame(end.clone()),
            None => Ok(()),
        }
    }

    /// Reads the next frame, counts its bytes and enforces the limit. Do not call this after the
    /// body has ended.
    pub fn poll_frame(
        &mut self,
        downstream: &mut dyn Downstream,
        exchange: &mut Exchange<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Frame, BodyError>> {
        let mut frame = ready!(downstream.poll_frame(cx)).map_err(|error| match error {
            transport::Error::Wire(cause) if !error.is_disconnect() => {
                BodyError::Refused(ProxyError::malformed(cause))
            }
            _ => BodyError::ClientLeft,
        })?;
        self.awaits_continue = false;
        match &mut frame {
            Frame::Data(data) => {
                exchange.summary.bytes_in += data.len() as u64;
                if exchange.summary.bytes_in > self.limit {
                    return Poll::Ready(Err(BodyError::Refused(ProxyError::BODY_TOO_LARGE)));
                }
                if let Some(decoder) = &mut self.base64 {
                    let decoded = decoder.decode(data);
                    *data = decoded.ok_or(BodyError::Refused(ProxyError::BAD_BASE64))?;
                }
                match &mut self.replay {
                    Some(buffered) if buffered.len() + data.len() <= MAX_REPLAY_SIZE => {
                        buffered.push(data.clone())
                    }
                    _ => self.replay = None,
                }
            }
            Frame::End { trailers } => {
                if self.base64.as_ref().is_some_and(|it| !it.is_complete()) {
                    return Poll::Ready(Err(BodyError::Refused(ProxyError::BAD_BASE64)));
                }
                if let Some(trailers) = trailers {
                    remove_unsafe_trailers(trailers, exchange);
                }
                self.end = Some(frame.clone());
            }
        }
        Poll::Ready(Ok(frame))
    }
}

/// Removes trailers that could pose as headers. No route or guard has seen the trailers, and some
/// servers merge them into the headers (RFC 9110, section 6.5.1).
fn remove_unsafe_trailers(trailers: &mut Headers, exchange: &Exchange<'_>) {
    trailers.retain(|name| !name.is_well_known() && !is_forwarding_header(name));
    exchange.chain.on_request_trailers(trailers);
}
