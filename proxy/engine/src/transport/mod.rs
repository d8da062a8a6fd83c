//! Connections and streams, with one interface for every HTTP version.
//!
//! Nothing here blocks: frames are queued, and reads and flushes are polled. So one task can drive
//! both directions of an exchange with no lock and no channel.

mod buffered;
mod byte_queue;
mod corked;
mod http1;
mod http2;
mod http3;
mod signal;
mod timer;

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use tagway_wire::{BodyLength, Frame, ResponseHead};

pub use buffered::{BufferedIo, Io, SocketGuard};
pub use byte_queue::ByteQueue;
pub use corked::CorkedIo;
pub use http1::{Http1Downstream, Http1Upstream};
pub use http2::{Http2Downstream, Http2Upstream};
pub use http3::{Accepted, Http3Connection, Http3Downstream, error_code};
pub use signal::Signal;
pub(crate) use signal::SignalWatch;
pub use timer::Timer;

/// How much may be queued for a peer before reading from the other one pauses.
pub const MAX_QUEUED: usize = 64 << 10;

/// A failure to read from or write to a peer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Wire(#[from] tagway_wire::Error),
    #[error(transparent)]
    Http2(#[from] h2::Error),
}

impl Error {
    /// Whether the connection ended, as opposed to the peer breaking the protocol or resetting a stream.
    pub fn is_disconnect(&self) -> bool {
        match self {
            Self::Io(_) => true,
            Self::Wire(cause) => *cause == tagway_wire::Error::Truncated,
            Self::Http2(cause) => cause.is_io(),
        }
    }

    /// Whether the peer has reset the stream because it is no longer needed.
    pub fn is_cancel(&self) -> bool {
        matches!(self, Self::Http2(cause) if cause.reason() == Some(h2::Reason::CANCEL))
    }

    /// Whether the peer guarantees that it did not process the request (RFC 9113, section 8.7). A
    /// GOAWAY counts, because only the streams after its last stream ID fail with it.
    pub fn is_declined(&self) -> bool {
        let Self::Http2(cause) = self else {
            return false;
        };
        cause.is_remote()
            && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
    }
}

/// The two bodies exchanged with one peer: the body that it sends, and the body that it receives.
pub trait BodyStream: Send {
    /// The next piece of the peer's body.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, Error>>;

    /// Queues a piece of the body for the peer. The next flush sends it.
    fn queue_frame(&mut self, frame: Frame) -> Result<(), Error>;

    /// Adds all of `data` to the body for the peer.
    fn queue_data(&mut self, mut data: ByteQueue) -> Result<(), Error> {
        while !data.is_empty() {
            self.queue_frame(Frame::Data(data.pop(usize::MAX)))?;
        }
        Ok(())
    }

    /// The number of bytes that wait for a flush.
    fn queued(&self) -> usize;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>>;

    /// The connection itself, for a tunnel. `None` if other exchanges share it.
    fn raw_io(&mut self) -> Option<&mut BufferedIo> {
        None
    }
}

/// The client's side of one exchange.
pub trait Downstream: BodyStream {
    /// Queues a 1xx response.
    fn queue_interim(&mut self, head: ResponseHead) -> Result<(), Error>;

    /// Queues the final response head. The body must follow as frames up to `Frame::End`, even if
    /// it is empty.
    fn queue_head(&mut self, head: ResponseHead, length: BodyLength) -> Result<(), Error>;

    /// Closes an HTTP/1 connection after this response. Call this before `queue_head`.
    fn close_after_response(&mut self) {}

    /// Ready once the client no longer wants a response.
    fn poll_gone(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

/// Reads and discards the rest of a body, for up to `limit`.
pub async fn discard_body(stream: &mut dyn BodyStream, limit: Duration) {
    let discard =
        async { while let Ok(Frame::Data(_)) = poll_fn(|cx| stream.poll_frame(cx)).await {} };
    // The caller sees whether the body has ended.
    let _ = tokio::time::timeout(limit, discard).await;
}
