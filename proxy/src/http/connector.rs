//! Connects to an instance, and keeps the endpoint's list of connections true.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use async_trait::async_trait;
use nix::errno::Errno;
use pingora_core::connectors::L4Connect;
use pingora_core::protocols::l4::socket::SocketAddr;
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::upstreams::peer::{Tracer, Tracing};
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use tokio::net::TcpStream;

use crate::upstream::Connections;

#[async_trait]
impl L4Connect for Connections {
    async fn connect(&self, address: &SocketAddr) -> Result<Stream> {
        let address = address
            .as_inet()
            .or_err(ErrorType::InternalError, "not an IP address")?;
        connect(self, *address).await
    }
}

pub async fn connect(connections: &Connections, address: std::net::SocketAddr) -> Result<Stream> {
    let socket = TcpStream::connect(address).await.map_err(|cause| {
        let kind = match (cause.kind(), cause.raw_os_error().map(Errno::from_raw)) {
            (ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset, _) => {
                ErrorType::ConnectRefused
            }
            // Our own shortage, which is no fault of the instance.
            (_, Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM)) => {
                ErrorType::SocketError
            }
            _ => ErrorType::ConnectNoRoute,
        };
        Error::because(kind, "connecting", cause)
    })?;
    let fd = socket.as_raw_fd();
    connections.opened(fd);
    let mut stream = Stream::from(socket);
    stream.tracer = Some(Tracer(Box::new(CloseNotice(connections.clone(), fd))));
    stream.set_nodelay()?;
    Ok(stream)
}

/// Pingora tells its tracer just before it closes a stream.
#[derive(Debug, Clone)]
struct CloseNotice(Connections, RawFd);

impl Tracing for CloseNotice {
    fn on_connected(&self) {}

    fn on_disconnected(&self) {
        self.0.closing(self.1, Instant::now());
    }

    fn boxed_clone(&self) -> Box<dyn Tracing> {
        Box::new(self.clone())
    }
}
