//! A socket wrapper that batches the `h2` crate's writes, like `TCP_CORK`.
//!
//! `h2` flushes after each DATA frame. Here a flush sends nothing: whoever polls the connection
//! calls `poll_uncork` afterwards, so all frames of one poll leave in one system call.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{BufferedIo, MAX_QUEUED};

/// Most polls write less than this, and then need no second allocation.
const INITIAL_CAPACITY: usize = 16 << 10;

/// A shared handle to the socket. `h2` owns one handle and its driver another. One task uses both,
/// so the lock is never contended.
#[derive(Clone)]
pub struct CorkedIo(Arc<Mutex<BufferedIo>>);

impl CorkedIo {
    pub fn new(io: BufferedIo) -> Self {
        Self(Arc::new(Mutex::new(io)))
    }

    /// Sends what `h2` has written.
    pub fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_flush(cx)
    }

    /// Returns `None` while `h2` still has its handle.
    pub fn into_inner(self) -> Option<BufferedIo> {
        Arc::into_inner(self.0).map(Mutex::into_inner)
    }

    pub fn is_flushed(&self) -> bool {
        self.0.lock().is_flushed()
    }
}

impl AsyncRead for CorkedIo {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let io = &mut *self.0.lock();
        if io.input.is_empty() {
            ready!(io.poll_fill(cx))?;
        }
        let length = io.input.len().min(into.remaining());
        into.put_slice(&io.input[..length]);
        io.input.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for CorkedIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let io = &mut *self.0.lock();
        if io.output.len() >= MAX_QUEUED {
            ready!(io.poll_flush(cx))?;
        }
        let (before, tail) = (io.output.len(), io.output.tail());
        if before == 0 {
            tail.reserve(INITIAL_CAPACITY);
        }
        for slice in slices {
            tail.extend_from_slice(slice);
        }
        Poll::Ready(Ok(io.output.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_shutdown(cx)
    }
}
