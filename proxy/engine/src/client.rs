//! Identifies the client of a request: its address, its scheme, and the request's ID and trace.
//!
//! Forwarding headers such as `X-Forwarded-For` are used only if the peer is a trusted proxy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tagway_config::Networks;
use tagway_wire::{Headers, name};

use crate::telemetry::traces::RequestTrace;
use crate::tls::Session;

const MAX_REQUEST_ID_LEN: usize = 128;

/// The other end of a downstream connection, which may be a client or another proxy.
#[derive(Debug, Clone)]
pub struct Peer {
    pub address: IpAddr,
    pub over_tls: bool,
    /// The results of the handshake, if tagway did one with the peer for HTTP.
    pub(crate) tls: Option<Arc<Session>>,
}

/// The original sender of one request, as far as trusted proxies report it.
#[derive(Debug)]
pub struct Client {
    pub peer: Peer,
    /// Whether the peer is a proxy whose forwarding headers are kept.
    pub via_trusted_proxy: bool,
    /// The nearest address that is not a trusted proxy's.
    pub address: IpAddr,
    /// Whether the client used TLS, to tagway or to a trusted proxy.
    pub is_https: bool,
    pub request_id: RequestId,
    /// The request's place in a trace. `None` while tracing is off, and for TCP connections.
    pub trace: Option<Box<RequestTrace>>,
}

/// The value of `X-Request-Id`.
#[derive(Debug, Clone)]
pub enum RequestId {
    Random([u8; 32]),
    FromTrustedProxy(Box<[u8]>),
}

impl Client {
    pub fn identify(peer: &Peer, headers: &Headers, trusted: &Networks) -> Self {
        let mut client = Self {
            peer: peer.clone(),
            via_trusted_proxy: trusted.contains(peer.address),
            address: peer.address,
            is_https: peer.over_tls,
            request_id: RequestId::random(),
            trace: None,
        };
        if client.via_trusted_proxy {
            client.read_forwarding_headers(headers, trusted);
        }
        client
    }

    /// Takes the client's address, scheme and request ID from a trusted proxy's headers.
    fn read_forwarding_headers(&mut self, headers: &Headers, trusted: &Networks) {
        // Read from the right, and stop at the first untrusted hop, which could have forged every
        // entry to its left.
        for hop in forwarded_for_hops(headers) {
            // An unreadable hop becomes 0.0.0.0, so that it does not inherit the trusted proxy's
            // address.
            self.address = hop.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
            if hop.is_none() || !trusted.contains(self.address) {
                break;
            }
        }
        if let Some(scheme) = headers.list(name::X_FORWARDED_PROTO).next() {
            self.is_https = scheme.eq_ignore_ascii_case(b"https");
        }
        if let Some(id) = headers.get(name::X_REQUEST_ID)
            && (1..=MAX_REQUEST_ID_LEN).contains(&id.len())
        {
            self.request_id = RequestId::FromTrustedProxy(id.into());
        }
    }
}

impl RequestId {
    fn random() -> Self {
        let bits = fastrand::u128(..).to_be_bytes();
        Self::Random(std::array::from_fn(|place| {
            let digit = (bits[place / 2] >> (place % 2 * 4)) & 15;
            b"0123456789abcdef"[usize::from(digit)]
        }))
    }
}

impl AsRef<[u8]> for RequestId {
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Random(digits) => digits,
            Self::FromTrustedProxy(id) => id,
        }
    }
}

/// The entries of `X-Forwarded-For`, from the right. An entry that cannot be parsed is `None`.
pub fn forwarded_for_hops(headers: &Headers) -> impl Iterator<Item = Option<IpAddr>> {
    let lines = headers.get_all(name::X_FORWARDED_FOR).rev();
    lines
        .flat_map(|line| line.rsplit(|byte| *byte == b','))
        .map(parse_hop)
}

fn parse_hop(hop: &[u8]) -> Option<IpAddr> {
    let hop = std::str::from_utf8(hop).ok()?.trim();
    let with_port = || hop.parse::<SocketAddr>().map(|socket| socket.ip());
    Some(hop.parse().or_else(|_| with_port()).ok()?.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_is_the_nearest_untrusted_hop() {
        let trusted = Networks::try_from(vec!["10.0.0.0/8".to_owned()]).unwrap();
        for (peer, forwarded_for, client) in [
            ("192.0.2.1", "10.0.0.9", "192.0.2.1"),
            ("10.0.0.1", "10.0.0.9, 192.0.2.7:443, 10.0.0.2", "192.0.2.7"),
            ("10.0.0.1", "::ffff:192.0.2.7", "192.0.2.7"),
            ("10.0.0.1", "10.0.0.9, unknown", "0.0.0.0"),
        ] {
            let peer = Peer {
                address: peer.parse().unwrap(),
                over_tls: false,
                tls: None,
            };
            let headers = Headers::from_iter([(name::X_FORWARDED_FOR, forwarded_for)]);
            let found = Client::identify(&peer, &headers, &trusted);
            assert_eq!(found.address.to_string(), client);
        }
    }
}
