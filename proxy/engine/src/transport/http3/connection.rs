//! The HTTP/3 layer of one QUIC connection: its settings, new request streams, and GOAWAY.

use std::pin::pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::FutureExt;
use futures::stream::{self, BoxStream, StreamExt};
use h3::error::Code;
use quinn::{ConnectionError, RecvStream, SendStream};
use tagway_wire::h3::FrameFilter;

use super::quic::{self, Adapter, NextRequest, Receiver, error_code};
use super::stream::Http3Downstream;

/// `h3` panics on more fields than a `HeaderMap` holds, which is 24,576. Each counts for 32 bytes
/// at least.
const MAX_FIELD_SECTION_SIZE: u64 = 750 << 10;
/// A type of stream that every client must ignore (RFC 9114, section 6.2.3).
const RESERVED_STREAM_TYPE: u8 = 0x21;

/// What a connection has received.
pub enum Accepted {
    Request(Box<Http3Downstream>),
    /// A request came after the final GOAWAY. The client was told that it may send it elsewhere.
    Rejected,
    Closed,
}

/// A client's connection. Dropping it closes it at once, and discards what is not yet delivered.
pub struct Http3Connection {
    quic: quinn::Connection,
    h3: h3::server::Connection<Adapter, Bytes>,
    streams: BoxStream<'static, Result<(SendStream, RecvStream), ConnectionError>>,
    next_request: NextRequest,
    max_head_size: u64,
    rejects_requests: bool,
}

impl Http3Connection {
    /// Sends the settings. A request whose head exceeds `max_head_size` is not decoded.
    pub async fn new(quic: quinn::Connection, max_head_size: u64) -> Option<Self> {
        let max_head_size = max_head_size.min(MAX_FIELD_SECTION_SIZE);
        let next_request = NextRequest::default();
        let adapter = Adapter::new(quic.clone(), next_request.clone());
        let mut builder = h3::server::builder();
        builder
            .max_field_section_size(max_head_size)
            .send_grease(false);
        let h3 = builder.build(adapter).await.ok()?;
        let accept = |quic: quinn::Connection| async { Some((quic.accept_bi().await, quic)) };
        Some(Self {
            streams: stream::unfold(quic.clone(), accept).boxed(),
            quic,
            h3,
            next_request,
            max_head_size,
            rejects_requests: false,
        })
    }

    /// Accepts the next request stream, and reads the client's control stream.
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Accepted> {
        let mut sender = None;
        if let Poll::Ready(accepted) = quic::poll_next(&mut self.streams, cx) {
            let Ok((mut send, mut receive)) = accepted else {
                return Poll::Ready(Accepted::Closed);
            };
            if self.rejects_requests {
                // These fail only if the client has already given up on the request.
                let _ = receive.stop(error_code(Code::H3_REQUEST_REJECTED));
                let _ = send.reset(error_code(Code::H3_REQUEST_REJECTED));
                return Poll::Ready(Accepted::Rejected);
            }
            let filter = FrameFilter::for_request(self.max_head_size);
            *self.next_request.lock() = Some(Receiver::new(receive, filter));
            sender = Some(send);
        }
        match (pin!(self.h3.accept()).poll(cx), sender) {
            (Poll::Ready(Ok(Some(request))), Some(sender)) => {
                let stream = Http3Downstream::new(request, sender);
                Poll::Ready(Accepted::Request(Box::new(stream)))
            }
            (Poll::Pending, None) => Poll::Pending,
            // The client has sent a GOAWAY and has no request left, so `h3` has sent the final one.
            (Poll::Ready(Ok(None)), None) => {
                self.rejects_requests = true;
                Poll::Pending
            }
            (Poll::Ready(Err(cause)), _) => {
                tracing::debug!(%cause, "an HTTP/3 connection ended");
                Poll::Ready(Accepted::Closed)
            }
            _ => Poll::Ready(Accepted::Closed),
        }
    }

    /// Sends a GOAWAY that asks for no more requests, but rejects none (RFC 9114, section 5.2). Call
    /// this only after the first request.
    pub fn announce_goaway(&mut self) {
        self.send_goaway(usize::MAX);
    }

    /// Sends the GOAWAY that names the first stream that was not accepted.
    pub fn reject_further_requests(&mut self) {
        self.rejects_requests = true;
        self.send_goaway(1);
    }

    /// A client that leaves no room on the control stream misses the frame, and holds nothing up.
    fn send_goaway(&mut self, streams_ahead: usize) {
        let _ = self.h3.shutdown(streams_ahead).now_or_never();
    }

    /// Sends a packet that the client acknowledges, which restarts both idle timers. quinn's own
    /// keep-alive cannot be limited to the times when a request is in flight.
    pub fn keep_alive(&self) {
        if let Some(Ok(mut stream)) = self.quic.open_uni().now_or_never() {
            // The stream is finished when it is dropped, which sends a packet even if this fails.
            let _ = stream.write(&[RESERVED_STREAM_TYPE]).now_or_never();
        }
    }
}
