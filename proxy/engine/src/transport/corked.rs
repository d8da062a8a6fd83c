//! A connection as the HTTP/2 library gets it.
//!
//! The library flushes after each frame of data. Here that sends nothing: whoever polls the library's
//! connection flushes afterwards, so that all frames of one turn leave in one system call.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{BufferedIo, MAX_QUEUED};

/// Most turns write less, and then need no second allocation.
const FIRST_CAPACITY: usize = 16 << 10;

/// The library owns one handle and its driver another. Both are used by one task.
#[derive(Clone)]
pub struct CorkedIo(Arc<Mutex<BufferedIo>>);

impl CorkedIo {
    pub fn new(io: BufferedIo) -> Self {
        Self(Arc::new(Mutex::new(io)))
    }

    /// Sends what the library has written.
    pub fn poll_uncork(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.lock().poll_flush(cx)
    }

    /// `None` while the library still has its handle.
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
            tail.reserve(FIRST_CAPACITY);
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
