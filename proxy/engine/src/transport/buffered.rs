//! A socket with its unparsed input and its unsent output.
//!
//! Reads land in a buffer that belongs to the thread, so an idle connection holds no buffer at all.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::io::{poll_read_buf, poll_write_buf};

use super::ByteQueue;

/// Large enough to read a head and 64 KiB of body at once.
const READ_SIZE: usize = 72 << 10;
/// A read of up to this size is copied out of the thread's buffer. A larger one takes the buffer.
const MAX_COPIED_SIZE: usize = 16 << 10;

thread_local! {
    /// Every read of a thread lands here first, so a connection needs no buffer to wait with.
    static READ_BUFFER: RefCell<BytesMut> = RefCell::default();
}

/// A socket, with or without TLS.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// A socket's entry in the list of those that the end of a drain cuts.
pub trait SocketGuard: Send {
    /// Leaves it to the socket's user to end the connection.
    fn exempt_from_cut(&self);
}

/// A socket with its buffers.
pub struct BufferedIo {
    /// Declared before `io`, so that it is dropped before the socket is closed.
    guard: Option<Box<dyn SocketGuard>>,
    io: Box<dyn Io>,
    pub input: BytesMut,
    pub output: ByteQueue,
    /// The TLS layer may still hold bytes that it has taken from `output`.
    needs_flush: bool,
    /// The total number of bytes that the socket has accepted.
    pub bytes_written: u64,
}

impl BufferedIo {
    pub fn new(io: Box<dyn Io>) -> Self {
        Self {
            guard: None,
            io,
            input: BytesMut::new(),
            output: ByteQueue::default(),
            needs_flush: false,
            bytes_written: 0,
        }
    }

    /// Keeps `guard` for exactly as long as the socket is open.
    pub fn with_guard(mut self, guard: impl SocketGuard + 'static) -> Self {
        self.guard = Some(Box::new(guard));
        self
    }

    pub fn exempt_from_cut(&self) {
        if let Some(guard) = &self.guard {
            guard.exempt_from_cut();
        }
    }

    /// Reads into `input`, and returns the number of bytes. 0 means that the peer has closed its
    /// side.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.input.is_empty() {
            self.input = BytesMut::new();
        }
        READ_BUFFER.with_borrow_mut(|buffer| {
            // After a large read, the memory is reused if that data has been passed on since.
            if !buffer.try_reclaim(READ_SIZE) {
                *buffer = BytesMut::with_capacity(READ_SIZE);
            }
            let length = match ready!(poll_read_buf(Pin::new(&mut *self.io), cx, buffer)) {
                // Many TLS peers close without an alert. A body's own framing shows if it is cut short.
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => 0,
                read => read?,
            };
            if length > MAX_COPIED_SIZE && self.input.is_empty() {
                self.input = buffer.split();
            } else {
                self.input.extend_from_slice(buffer);
                buffer.clear();
            }
            Poll::Ready(Ok(length))
        })
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.output.is_empty() {
            let (io, first) = (Pin::new(&mut *self.io), self.output.chunk());
            // `send` costs the kernel less than `writev`.
            let written = if first.len() == self.output.len() {
                let written = ready!(io.poll_write(cx, first))?;
                self.output.advance(written);
                written
            } else {
                ready!(poll_write_buf(io, cx, &mut self.output))?
            };
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.bytes_written += written as u64;
            self.needs_flush = true;
        }
        if self.needs_flush {
            ready!(Pin::new(&mut *self.io).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    pub fn is_flushed(&self) -> bool {
        self.output.is_empty() && !self.needs_flush
    }

    /// Flushes, and then shuts down the write side.
    pub fn poll_shutdown(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_flush(cx))?;
        Pin::new(&mut *self.io).poll_shutdown(cx)
    }

    /// Flushes and shuts down the write side, or gives up after `limit`.
    pub async fn close(&mut self, limit: Duration) {
        // Either way, the connection is dropped next.
        let _ = timeout(limit, poll_fn(|cx| self.poll_shutdown(cx))).await;
    }

    /// Shuts down the write side, and discards input until the peer closes too or `limit` passes.
    /// Closing with unread input would reset the connection, which can destroy a response that is
    /// still on its way.
    pub async fn linger(&mut self, limit: Duration) {
        let discard = async {
            poll_fn(|cx| self.poll_shutdown(cx)).await?;
            while poll_fn(|cx| self.poll_fill(cx)).await? > 0 {
                self.input.clear();
            }
            io::Result::Ok(())
        };
        // Either way, the connection is closed next.
        let _ = timeout(limit, discard).await;
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;

    /// rustls reports a close without an alert in this way.
    #[tokio::test]
    async fn an_unexpected_end_is_an_end() {
        let reads = futures::stream::iter([io::Result::<&[u8]>::Err(
            io::ErrorKind::UnexpectedEof.into(),
        )]);
        let socket = tokio::io::join(tokio_util::io::StreamReader::new(reads), tokio::io::sink());
        let mut io = BufferedIo::new(Box::new(socket));
        assert_eq!(poll_fn(|cx| io.poll_fill(cx)).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn a_connection_that_waits_holds_no_buffer() {
        let (near, mut far) = duplex(READ_SIZE);
        let mut io = BufferedIo::new(Box::new(near));
        for size in [10, READ_SIZE] {
            far.write_all(&vec![1; size]).await.unwrap();
            assert_eq!(poll_fn(|cx| io.poll_fill(cx)).await.unwrap(), size);
            io.input.clear();
            io.output.tail().extend_from_slice(b"reply");
            poll_fn(|cx| io.poll_flush(cx)).await.unwrap();
            assert!(poll_fn(|cx| io.poll_fill(cx)).now_or_never().is_none());
            assert_eq!((io.input.capacity(), io.output.tail().capacity()), (0, 0));
        }
    }
}
