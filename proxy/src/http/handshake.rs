//! The connection for a WebSocket, which works around a race in Pingora 0.9.
//!
//! Having sent the head, Pingora queues the end of the request's empty body, and selects between that
//! and the reply. If the 101 wins, the queued end is taken for the end of the tunnel, which closes at
//! once. So on this connection the read that follows the head is never ready.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use async_trait::async_trait;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::protocols::l4::virt::{VirtualSockOpt, VirtualSocket, VirtualSocketStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::upstream::Connections;

/// The head is the first thing written, or follows the few flights of a TLS handshake.
const LATE_READS: u8 = 8;

/// Makes one connection, which must not be pooled.
#[derive(Debug)]
pub struct Handshake {
    connections: Connections,
    /// Pingora does not know the descriptor behind a virtual socket.
    pub fd: OnceLock<RawFd>,
}

impl Handshake {
    pub fn new(connections: Connections) -> Self {
        let fd = OnceLock::new();
        Self { connections, fd }
    }
}

#[async_trait]
impl L4Connect for Handshake {
    async fn connect(&self, address: &SocketAddr) -> pingora_core::Result<Stream> {
        let stream = self.connections.connect(address).await?;
        self.fd.get_or_init(|| stream.as_raw_fd());
        let socket = LateReader {
            stream,
            has_written: false,
            late_reads: LATE_READS,
        };
        Ok(VirtualSocketStream::new(Box::new(socket)).into())
    }
}

#[derive(Debug)]
struct LateReader {
    stream: Stream,
    has_written: bool,
    late_reads: u8,
}

impl VirtualSocket for LateReader {
    /// Options are set before the stream is wrapped.
    fn set_socket_option(&self, _: VirtualSockOpt) -> io::Result<()> {
        Ok(())
    }
}

impl AsyncRead for LateReader {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.has_written) && self.late_reads > 0 {
            self.late_reads -= 1;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for LateReader {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.has_written = true;
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
