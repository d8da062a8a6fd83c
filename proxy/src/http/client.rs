//! Who is asking, and how much of what they say is believed.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;
use tagway_config::Networks;

#[derive(Debug, Clone, Copy)]
pub struct Client {
    /// The other end of the connection.
    pub peer: IpAddr,
    /// Whether the peer is a proxy whose forwarding headers are kept.
    pub via_trusted_proxy: bool,
    /// The nearest address that is not a trusted proxy's.
    pub address: IpAddr,
}

impl Client {
    pub fn identify(peer: IpAddr, headers: &HeaderMap, trusted: &Networks) -> Self {
        let peer = peer.to_canonical();
        let via_trusted_proxy = trusted.contains(peer);
        let mut address = peer;
        if via_trusted_proxy {
            // From the right: anything left of the first untrusted hop is that hop's own invention.
            for hop in hops(headers) {
                // A hop that cannot be read must not inherit the standing of the proxy that named it.
                address = hop.unwrap_or(IpAddr::from([0, 0, 0, 0]));
                if hop.is_none() || !trusted.contains(address) {
                    break;
                }
            }
        }
        Self {
            peer,
            via_trusted_proxy,
            address,
        }
    }
}

/// The entries of `X-Forwarded-For`, from the right. One that cannot be read is `None`.
pub fn hops(headers: &HeaderMap) -> impl Iterator<Item = Option<IpAddr>> {
    (headers.get_all("x-forwarded-for").iter().rev())
        .flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b','))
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
            ("::ffff:10.0.0.1", "192.0.2.7", "192.0.2.7"),
            ("10.0.0.1", "10.0.0.9, unknown", "0.0.0.0"),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("x-forwarded-for", forwarded_for.parse().unwrap());
            let found = Client::identify(peer.parse().unwrap(), &headers, &trusted);
            assert_eq!(found.address.to_string(), client);
        }
    }
}
