//! Switches an HTTP/1.1 connection to another protocol, such as WebSocket (RFC 9110, section 7.8).
//!
//! After a 101 the two connections become a tunnel, whose bytes no route or filter sees.

use http::Version;
use tagway_wire::{Headers, RequestHead, ResponseHead, name};

use crate::exchange::Exchange;
use crate::tcp::{tunnel, websocket};
use crate::transport::Downstream;
use crate::upstream::Upstream;

/// Whether `protocol` can carry HTTP requests. Such an upgrade is never passed on, because requests
/// inside the tunnel would bypass every route and guard.
fn carries_http(protocol: &[u8]) -> bool {
    let name = protocol
        .split(|byte| *byte == b'/')
        .next()
        .unwrap_or_default();
    let names: [&[u8]; 4] = [b"h2c", b"h2", b"HTTP", b"TLS"];
    // Drafts of HTTP/2 were called h2c-14 and the like.
    let name = match name.split_at_checked(4) {
        Some((draft, _)) if draft.eq_ignore_ascii_case(b"h2c-") => &draft[..3],
        _ => name,
    };
    names.iter().any(|http| name.eq_ignore_ascii_case(http))
}

/// The protocols that the client offers, and that may be tunnelled.
fn offered(request: &RequestHead) -> impl Iterator<Item = &[u8]> {
    let offered = request.headers.list(name::UPGRADE);
    offered.filter(|protocol| !carries_http(protocol))
}

/// Whether the request asks for an upgrade that may be tunnelled.
pub fn is_requested(request: &RequestHead) -> bool {
    request.headers.contains(name::UPGRADE)
        && request.version == Version::HTTP_11
        && request.headers.lists(name::CONNECTION, "upgrade")
        && offered(request).next().is_some()
}

/// Copies the client's upgrade offer into `outgoing`, which has lost its hop-by-hop headers.
pub fn copy_offer(request: &RequestHead, outgoing: &mut Headers) {
    if is_requested(request) {
        let protocols: Vec<_> = offered(request).collect();
        outgoing.set(name::UPGRADE, protocols.join(&b", "[..]));
        outgoing.set(name::CONNECTION, "Upgrade");
    }
}

/// Whether a 101 may reach the client. The bytes after it bypass the parser and the filters.
pub fn is_acceptable(request: &RequestHead, response: &ResponseHead) -> bool {
    is_requested(request)
        && response.version == Version::HTTP_11
        && !response.headers.list(name::UPGRADE).any(carries_http)
}

/// The protocol that a 101 switches to, as far as tagway tells them apart.
#[derive(Debug, Clone, Copy)]
pub enum Protocol {
    WebSocket,
    Other,
}

impl Protocol {
    pub fn of(response: &ResponseHead) -> Self {
        // The first protocol in the list is the lowest layer.
        match response.headers.list(name::UPGRADE).next() {
            Some(protocol) if protocol.eq_ignore_ascii_case(b"websocket") => Self::WebSocket,
            _ => Self::Other,
        }
    }
}

/// Copies bytes both ways after a 101, until both sides close or the stream timeout expires.
pub async fn run_tunnel(
    exchange: &mut Exchange<'_>,
    downstream: &mut dyn Downstream,
    upstream: &mut Upstream,
    protocol: Protocol,
) {
    let idle_timeout = exchange.stream_timeout();
    let (Some(client), Some(instance)) = (downstream.raw_io(), upstream.body().raw_io()) else {
        return;
    };
    let ended = match protocol {
        Protocol::WebSocket => websocket(exchange, client, instance, idle_timeout).await,
        Protocol::Other => tunnel(exchange, client, instance, idle_timeout).await,
    };
    if let Err(cause) = ended {
        tracing::debug!(%cause, "an upgraded connection broke");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_http_is_tunnelled() {
        for http in ["h2c", "H2C", "h2c-14", "h2", "HTTP/2.0", "TLS/1.2"] {
            assert!(carries_http(http.as_bytes()), "{http}");
        }
        for other in [
            "websocket",
            "SPDY/3.1",
            "tailscale-control-protocol",
            "tcp",
            "httpish",
        ] {
            assert!(!carries_http(other.as_bytes()), "{other}");
        }
    }
}
