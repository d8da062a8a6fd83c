//! Socket options that change while the listeners run.
//!
//! The kernel's write timeout follows each config reload. At shutdown, a packet filter keeps new
//! connections out of the queue, where closing the socket would reset them.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Config;
use tokio::sync::watch;

use super::sockets::{self, Sockets};
use super::udp_sockets;

/// The time that handshakes under way get to finish: a round trip to most clients.
const HANDSHAKE_TIME: Duration = Duration::from_millis(200);

/// Keeps the socket's write timeout equal to the config's, until the config's sender is dropped.
pub async fn follow_write_timeout(socket: TcpListener, mut config: watch::Receiver<Arc<Config>>) {
    loop {
        let limit = config.borrow_and_update().limits.write_timeout;
        if let Err(cause) = sockets::limit_unread_time(&socket, limit) {
            tracing::warn!(%cause, "the kernel does not take the write timeout");
        }
        if config.changed().await.is_err() {
            return;
        }
    }
}

/// Keeps new connections out of the accept queues, because closing a socket resets its queue. Never
/// call this on sockets that another process also holds: it would block that process too.
pub async fn block_new_connections(sockets: &Sockets, port_is_shared: bool) {
    let mut data = sockets.data.iter();
    let blocked = data.try_for_each(|(_, socket)| sockets::ignore_new_connections(socket));
    if !port_is_shared {
        // No other process will take these clients, so a prompt refusal serves them best.
        return;
    }
    divert_new_datagrams(sockets);
    match blocked {
        Ok(()) => tokio::time::sleep(HANDSHAKE_TIME).await,
        Err(cause) => tracing::warn!(
            %cause,
            "a connection that arrives as the port closes may be reset: set net.ipv4.tcp_migrate_req=1"
        ),
    }
}

/// Leaves the new datagrams of UDP routes to the other process, because closing a socket drops its
/// queue. The sockets of HTTP/3 go on receiving, for the connections that are draining.
fn divert_new_datagrams(sockets: &Sockets) {
    for (listener, socket) in sockets.datagram.iter().filter(|(it, _)| it.udp) {
        if let Err(cause) = udp_sockets::ignore_new_datagrams(socket) {
            let name = &listener.name;
            tracing::warn!(name, %cause, "datagrams may be lost until this process has exited");
        }
    }
}
