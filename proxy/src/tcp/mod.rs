//! What happens to a connection before it is read as HTTP: the PROXY header, and TCP routes.

mod account;
mod hello;
mod proxy_protocol;
mod relay;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use pingora_core::protocols::GetSocketDigest;
use pingora_core::protocols::l4::stream::Stream as Socket;
use tagway_config::Listener;
use tagway_discovery::Feed;
use tokio::time::timeout;

use crate::control::Published;
use crate::http::WAIT_FOR_FIRST_TABLE;
use crate::routing::Table;
use crate::telemetry::{AccessLog, Counters};
use crate::tls::Tls;

/// The TCP side of one listener.
#[derive(Clone)]
pub struct Door {
    pub listener: Listener,
    pub published: Arc<Published>,
    pub tls: Arc<Tls>,
    pub feed: Feed,
    pub unrouted: Arc<Counters>,
    pub access_log: Option<Arc<AccessLog>>,
}

pub enum Passage {
    /// It is for the HTTP side.
    Http(Box<Socket>),
    /// It has been relayed to its end, or closed.
    Done,
    BadProxyHeader,
}

impl Door {
    /// False for a connection that the HTTP side can take at once.
    pub fn has_work(&self) -> bool {
        let (snapshot, listener) = (self.published.load(), &self.listener);
        listener.tcp
            || snapshot.config.proxy_protocol.contains_key(&listener.name)
            || (listener.tls && (!snapshot.loaded || snapshot.table.has_tcp(&listener.name)))
    }

    pub async fn enter(&self, mut socket: Box<Socket>) -> Passage {
        let (config, name) = (self.published.load().config.clone(), &self.listener.name);
        let deadline = config.limits.header_timeout;
        let senders = config.proxy_protocol.get(name);
        let peer = addresses(&socket).map(|(peer, _)| peer.ip().to_canonical());
        if senders
            .zip(peer)
            .is_some_and(|(from, peer)| from.contains(peer))
            && timeout(deadline, proxy_protocol::accept(&mut socket)).await != Ok(Some(()))
        {
            return Passage::BadProxyHeader;
        }
        if !self.listener.tcp && !self.listener.tls {
            return Passage::Http(socket);
        }
        // Its routes decide whether a name must be read.
        if self.listener.tcp && !self.table_comes_to(|table| table.has_tcp(name)).await {
            self.refuse(&self.exchange_with(&socket), "");
            return Passage::Done;
        }
        // With no name to look for there is no wait, since in some protocols the server speaks first.
        let by_name = self.listener.tls || self.published.load().table.has_tcp_names(name);
        let host = match by_name {
            true => hello::server_name(&mut socket, deadline).await,
            false => None,
        };
        let host = host.unwrap_or_default();
        if self.listener.tls {
            let passes = |table: &Table| table.passes_through(name, &host);
            self.table_comes_to(|table| passes(table).is_some()).await;
            if passes(&self.published.load().table) != Some(true) {
                return Passage::Http(socket);
            }
        }
        self.relay(*socket, &host).await;
        Passage::Done
    }

    /// Waits only if the table is not `enough`, and a source may still add to it.
    async fn table_comes_to(&self, enough: impl Fn(&Table) -> bool) -> bool {
        let deadline = Instant::now() + WAIT_FOR_FIRST_TABLE;
        loop {
            let snapshot = self.published.load();
            if enough(&snapshot.table) {
                return true;
            }
            let (generation, loaded) = (snapshot.generation, snapshot.loaded);
            drop(snapshot);
            if loaded || !self.published.newer_than(generation, deadline).await {
                return false;
            }
        }
    }
}

/// The client's address and the one that it called.
fn addresses(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    let digest = socket.get_socket_digest()?;
    Some((
        *digest.peer_addr()?.as_inet()?,
        *digest.local_addr()?.as_inet()?,
    ))
}
