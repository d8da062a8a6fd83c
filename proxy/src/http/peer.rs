//! Tells Pingora how to reach the instance that was picked.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pingora_core::upstreams::peer::HttpPeer;

use super::exchange::Exchange;
use super::handshake::Handshake;

impl Exchange {
    /// `timeout` is the longest silence allowed. `None` if no instance was picked.
    pub fn peer(&mut self, timeout: Duration, upgrade: bool) -> Option<HttpPeer> {
        let (endpoint, settings) = (self.picked()?.lease.endpoint(), &self.config.upstream);
        let connections = endpoint.connections.clone();
        let mut peer = HttpPeer::new(endpoint.key.address, false, String::new());
        let options = &mut peer.options;
        options.total_connection_timeout = Some(settings.connect_timeout);
        options.read_timeout = Some(timeout);
        options.write_timeout = Some(timeout);
        if upgrade || self.attempts.needs_new_connection() {
            // No pooled connection has this key, and this one is not kept.
            peer.group_key = fastrand::u64(..);
            options.idle_timeout = Some(Duration::ZERO);
        } else {
            // Nomad gives an address to one allocation after another, so the address alone is no key.
            peer.group_key = endpoint.incarnation;
            options.idle_timeout =
                Some(connections.idle_timeout(settings.idle_timeout, Instant::now()));
        }
        self.handshake = upgrade.then(|| Arc::new(Handshake::new(connections.clone())));
        options.custom_l4 = Some(match &self.handshake {
            Some(handshake) => handshake.clone(),
            None => Arc::new(connections),
        });
        Some(peer)
    }

    /// Keeps the connection that Pingora chose from being closed as idle. False if it just has been.
    pub fn use_connection(&mut self, peer: &HttpPeer, fd: RawFd) -> bool {
        let of_handshake = self
            .handshake
            .as_ref()
            .and_then(|made| made.fd.get().copied());
        let idle_timeout = peer.options.idle_timeout.unwrap_or_default();
        (self.picked_mut()).is_some_and(|picked| {
            picked
                .lease
                .use_connection(of_handshake.unwrap_or(fd), idle_timeout)
        })
    }
}
