//! Tells Pingora how to reach the instance that was picked.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{HOST, TE};
use http::uri::Authority;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, Result};
use tagway_config::{Forwarding, Protocol};

use super::Credentials;
use super::draft::Draft;
use super::exchange::Exchange;
use super::handshake::Handshake;
use crate::routing::Picked;
use crate::upstream::EndpointKey;

/// On one connection. RFC 9113 asks servers to allow this many, and a lower limit of theirs is kept.
const MAX_STREAMS: usize = 100;
/// A client that stops reading holds this much of its connection's window.
const STREAM_WINDOW: u32 = 512 << 10;

impl Exchange {
    /// What the picked instance speaks.
    pub fn protocol(&self) -> Protocol {
        self.picked()
            .map_or(Protocol::Http, |picked| picked.spec.forwarding.protocol)
    }

    /// `timeout` is the longest silence allowed. `None` if no instance was picked.
    pub fn peer(
        &mut self,
        timeout: Duration,
        upgrade: bool,
        credentials: &Credentials,
    ) -> Option<HttpPeer> {
        let (picked, protocol) = (self.picked()?, self.protocol());
        let (endpoint, settings) = (picked.lease.endpoint(), &self.config.upstream);
        let upgrade = upgrade && !protocol.is_http2();
        let connections = endpoint.connections.clone();
        let mut peer = peer_of(&endpoint.key, &picked.spec.forwarding);
        let options = &mut peer.options;
        if protocol.is_http2() {
            options.max_h2_streams = MAX_STREAMS;
            // Room for every stream, so that one that stalls holds up no other.
            options.h2_stream_window_size = Some(STREAM_WINDOW);
            options.h2_connection_window_size = Some(STREAM_WINDOW * MAX_STREAMS as u32);
        }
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
        if protocol.is_tls() {
            credentials.apply(&self.config, &mut peer);
        }
        Some(peer)
    }

    /// Keeps the connection that Pingora chose from being closed as idle. False if it just has been.
    pub fn use_connection(&mut self, peer: &HttpPeer, fd: RawFd) -> bool {
        let of_handshake = self
            .handshake
            .as_ref()
            .and_then(|made| made.fd.get().copied());
        // HTTP/2 announces its close, so an early one is no reason to shorten the idle time.
        let idle_timeout = (peer.options.idle_timeout)
            .filter(|_| !self.protocol().is_http2())
            .unwrap_or_default();
        (self.picked_mut()).is_some_and(|picked| {
            picked
                .lease
                .use_connection(of_handshake.unwrap_or(fd), idle_timeout)
        })
    }
}

/// An instance's address and protocol, and what its certificate must name.
pub fn peer_of(key: &EndpointKey, forwarding: &Forwarding) -> HttpPeer {
    let name = (forwarding.protocol.is_tls()).then(|| server_name(key, forwarding));
    let mut peer = HttpPeer::new(key.address, name.is_some(), name.unwrap_or_default());
    peer.options.verify_cert = !forwarding.trust_any_certificate;
    if forwarding.protocol.is_http2() {
        peer.options.set_http_version(2, 2);
    }
    peer
}

/// Never empty, which Pingora takes for "do not verify".
fn server_name(key: &EndpointKey, forwarding: &Forwarding) -> String {
    let host = forwarding.host.as_ref();
    let authority = host.and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let of_route = authority
        .as_ref()
        .map(|authority| authority.host().trim_matches(['[', ']']));
    let name = of_route
        .into_iter()
        .chain([&*key.host])
        .find(|name| !name.is_empty());
    name.map_or_else(|| key.address.ip().to_string(), str::to_owned)
}

/// Adds what an HTTP/1 client may have left out. Pingora turns `Host` into `:authority`.
pub fn complete_for_http2(request: &mut Draft, picked: &Picked) -> Result<()> {
    let protocol = picked.spec.forwarding.protocol;
    if protocol.is_http2()
        && request
            .head()
            .headers
            .get(HOST)
            .is_none_or(|host| host.is_empty())
    {
        request
            .edit()
            .insert_header(HOST, picked.lease.endpoint().key.address.to_string())?;
    }
    if protocol.is_grpc() {
        request.edit().insert_header(TE, "trailers")?;
    }
    Ok(())
}

/// Whether the instance vouches that it did nothing with the request (RFC 9113, section 8.7).
/// Only streams past a GOAWAY's last one fail with that GOAWAY.
pub fn was_not_processed(error: &Error) -> bool {
    let cause = error.root_cause().downcast_ref::<h2::Error>();
    cause.is_some_and(|cause| {
        cause.is_remote()
            && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
    })
}
