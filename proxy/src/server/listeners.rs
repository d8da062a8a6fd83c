//! What the listening sockets need while they serve, and as they close.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Config;
use tokio::sync::watch;

use super::sockets::{self, Sockets};

/// A round trip to most clients.
const HANDSHAKE_TIME: Duration = Duration::from_millis(200);

/// Ends only with the config's sender.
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
