//! Accepting connections, and ceasing to without losing any.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::Arc;
use std::time::Duration;

use pingora_core::apps::ServerApp;
use pingora_core::listeners::{L4BufferSettings, ListenerConfig};
use pingora_core::protocols::l4::stream::Stream;
use pingora_core::protocols::{GetSocketDigest, SocketDigest};
use pingora_core::server::{Fds, ShutdownWatch};
use pingora_core::services::Service as _;
use pingora_core::services::listening::Service;
use tagway_config::Config;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::sockets::{self, BACKLOG, Sockets};
use crate::http::{Connection, Gate, GeneralPath, Proxy};
use crate::tcp::Door;
use crate::tls::Tls;

/// A round trip to most clients.
const HANDSHAKE_TIME: Duration = Duration::from_millis(200);

/// The accept loop of one listener.
pub struct Acceptor {
    name: String,
    socket: TcpListener,
    /// Pingora closes the copy that it is given; `socket` keeps the queue alive after that.
    copy: TcpListener,
    address: String,
    connection: Connection,
}

impl Acceptor {
    pub fn new(
        socket: &TcpListener,
        proxy: Proxy,
        gate: Arc<Gate>,
        tls: &Arc<Tls>,
        parting: CancellationToken,
        alive: TaskTrackerToken,
    ) -> io::Result<Self> {
        let proxy = Arc::new(proxy);
        Ok(Self {
            name: proxy.listener.name.clone(),
            address: proxy.listener.address.to_string(),
            socket: socket.try_clone()?,
            copy: socket.try_clone()?,
            connection: Connection {
                tls: proxy.listener.tls.then(|| tls.clone()),
                door: Door {
                    listener: proxy.listener.clone(),
                    published: proxy.published.clone(),
                    tls: tls.clone(),
                    feed: proxy.feed.clone(),
                    unrouted: proxy.unrouted.clone(),
                    access_log: proxy.access_log.clone(),
                },
                published: proxy.published.clone(),
                general: GeneralPath::new(proxy.clone()),
                proxy,
                gate,
                parting,
                _alive: alive,
            },
        })
    }

    /// Runs Pingora's accept loop until `stop` says so, then serves what is still in the queue.
    pub async fn run(self, config: watch::Receiver<Arc<Config>>, stop: ShutdownWatch) {
        let mut service = Service::new(self.name, self.connection.clone());
        // The parser and the cork have buffers only while they need them. These would stay.
        let buffers = L4BufferSettings::unbuffered();
        service.add_listener(ListenerConfig::tcp(&self.address).l4_buffer(buffers));
        let mut table = Fds::new();
        table.add(self.address, self.copy.into_raw_fd());
        tokio::select! {
            biased;
            () = follow_write_timeout(&self.socket, config) => {}
            () = service.start_service(Some(Arc::new(table.into())), stop.clone(), 1) => {}
        }

        let connection = Arc::new(self.connection);
        let queued = self.socket.incoming().take(BACKLOG.into());
        for stream in queued.map_while(Result::ok).flat_map(adopt) {
            connection.process_new(Box::new(stream), &stop).await;
        }
    }
}

async fn follow_write_timeout(socket: &TcpListener, mut config: watch::Receiver<Arc<Config>>) {
    loop {
        let limit = config.borrow_and_update().limits.write_timeout;
        if let Err(cause) = sockets::limit_unread_time(socket, limit) {
            tracing::warn!(%cause, "the kernel does not take the write timeout");
        }
        if config.changed().await.is_err() {
            return;
        }
    }
}

fn adopt(stream: std::net::TcpStream) -> io::Result<Stream> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    let mut stream = Stream::from(tokio::net::TcpStream::from_std(stream)?);
    stream.set_socket_digest(SocketDigest::from_raw_fd(stream.as_raw_fd()));
    Ok(stream)
}

/// Closing a socket resets the connections in its queue, so first let no more in. This must never
/// be done to sockets that another process holds too.
pub async fn seal(sockets: &Sockets, port_is_shared: bool) {
    let mut data = sockets.data.iter();
    match data.try_for_each(|(_, socket)| sockets::ignore_new_connections(socket)) {
        // Where nobody else will take the port's clients, a prompt refusal serves them better.
        _ if !port_is_shared => {}
        Ok(()) => tokio::time::sleep(HANDSHAKE_TIME).await,
        Err(cause) => tracing::warn!(
            %cause,
            "a connection that arrives as the port closes may be reset: set net.ipv4.tcp_migrate_req=1"
        ),
    }
}
