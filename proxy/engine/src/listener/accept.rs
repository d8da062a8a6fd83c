//! Accepts connections on one listening socket, and spawns a task for each.
//!
//! When accepting stops, the connections that are still in the kernel's accept queue are served
//! too, so a shutdown or an upgrade loses none.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;

use async_trait::async_trait;
use pingora_core::apps::ServerApp;
use pingora_core::listeners::{L4BufferSettings, ListenerConfig};
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{GetSocketDigest, SocketDigest, Stream};
use pingora_core::server::{Fds, ShutdownWatch};
use pingora_core::services::Service as _;
use pingora_core::services::listening::Service;
use tokio::sync::watch;

use super::{ListenerContext, connection};

/// The length of a listening socket's accept queue.
pub const BACKLOG: u16 = 65_535;

/// Receives each connection from Pingora's accept loop.
struct AcceptHandler(Arc<ListenerContext>);

#[async_trait]
impl ServerApp for AcceptHandler {
    async fn process_new(self: &Arc<Self>, stream: Stream, _: &ShutdownWatch) -> Option<Stream> {
        // Spawn a new task: Pingora's is sized for a TLS handshake, and would keep that memory for
        // as long as the client stays connected.
        let socket = stream.into_any().downcast::<Socket>().ok()?;
        tokio::spawn(connection::serve(self.0.clone(), socket));
        None
    }
}

/// Returns a future that runs Pingora's accept loop until `stop_accepting` fires, and then serves
/// the connections that are still in the accept queue.
pub fn accept(
    socket: &TcpListener,
    context: ListenerContext,
) -> io::Result<impl Future<Output = ()> + use<>> {
    // Pingora closes the copy that it is given. The other copy keeps the accept queue alive.
    let (socket, copy) = (socket.try_clone()?, socket.try_clone()?);
    let context = Arc::new(context);
    Ok(async move {
        let address = context.listener.address.to_string();
        let mut service = Service::new(
            context.listener.name.clone(),
            AcceptHandler(context.clone()),
        );
        // Pingora's buffers would stay allocated while a connection is idle.
        let buffers = L4BufferSettings::unbuffered();
        service.add_listener(ListenerConfig::tcp(&address).l4_buffer(buffers));
        let mut table = Fds::new();
        table.add(address, copy.into_raw_fd());
        let (stop, stopped) = watch::channel(false);
        let stop_on_signal = async {
            context.stop_accepting.fired().await;
            stop.send_replace(true);
            std::future::pending().await
        };
        tokio::select! {
            () = service.start_service(Some(Arc::new(table.into())), stopped, 1) => {}
            () = stop_on_signal => {}
        }

        let queued = socket.incoming().take(BACKLOG.into());
        for socket in queued.map_while(Result::ok).flat_map(to_pingora_socket) {
            tokio::spawn(connection::serve(context.clone(), socket));
        }
    })
}

/// Sets up a connection that was accepted outside Pingora's loop.
fn to_pingora_socket(stream: std::net::TcpStream) -> io::Result<Box<Socket>> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    let mut socket = Socket::from(tokio::net::TcpStream::from_std(stream)?);
    socket.set_socket_digest(SocketDigest::from_raw_fd(socket.as_raw_fd()));
    Ok(Box::new(socket))
}
