//! The headers that tagway adds to a forwarded request, and those that it removes.
//!
//! Forwarding headers from a trusted proxy are kept and extended. From any other peer they are
//! replaced.

use std::net::IpAddr;

use http::Version;
use tagway_wire::{Headers, Name, RequestHead, name};

use crate::client::Client;

/// Copies the request for the next hop: removes the hop-by-hop headers, and adds `Via`,
/// `X-Forwarded-*`, `X-Real-Ip` and `X-Request-Id`.
pub fn forwarded_copy(request: &RequestHead, client: &Client) -> RequestHead {
    let mut copy = request.clone();
    let headers = &mut copy.headers;
    // A client must not have a trusted proxy's headers removed by naming them in `Connection`.
    headers.remove_hop_by_hop_except(is_forwarding_header);
    headers.retain(|name| {
        name != name::TAGWAY_POOL && (client.via_trusted_proxy || !is_forwarding_header(name))
    });
    // HTTP/1.0 has no interim responses to wait for (RFC 9110, section 10.1.1).
    if request.version == Version::HTTP_10 {
        headers.remove(name::EXPECT);
    }
    headers.append(name::VIA, "1.1 tagway");
    add_addresses(headers, client);
    if !headers.contains(name::X_FORWARDED_HOST)
        && let Some(host) = request.headers.get(name::HOST)
    {
        headers.append(name::X_FORWARDED_HOST, host);
    }
    if !headers.contains(name::X_FORWARDED_PROTO) {
        let scheme = if client.is_https { "https" } else { "http" };
        headers.append(name::X_FORWARDED_PROTO, scheme);
    }
    if !headers.contains(name::X_FORWARDED_PORT) {
        let port = public_port(headers, client);
        headers.append(name::X_FORWARDED_PORT, itoa::Buffer::new().format(port));
    }
    headers.set(name::X_REQUEST_ID, &client.request_id);
    if let Some(session) = &client.peer.tls
        && let Some(hash) = &session.client_hash
    {
        headers.set("X-Forwarded-Client-Cert", hash.as_str());
    }
    copy
}

/// Appends the peer to `X-Forwarded-For`, and sets `X-Real-Ip` to the client.
fn add_addresses(headers: &mut Headers, client: &Client) {
    let mut text = Vec::with_capacity(16);
    for earlier in headers.get_all(name::X_FORWARDED_FOR) {
        text.extend_from_slice(earlier);
        text.extend_from_slice(b", ");
    }
    let peer_starts = text.len();
    write_address(client.peer.address, &mut text);
    headers.set(name::X_FORWARDED_FOR, &text);
    if client.address != client.peer.address {
        text.truncate(peer_starts);
        write_address(client.address, &mut text);
    }
    headers.set(name::X_REAL_IP, &text[peer_starts..]);
}

/// Formats IPv4 addresses by hand, because `Display` takes ten times as long.
fn write_address(address: IpAddr, text: &mut Vec<u8>) {
    let IpAddr::V4(address) = address else {
        return text.extend_from_slice(address.to_string().as_bytes());
    };
    for octet in address.octets() {
        text.extend(itoa::Buffer::new().format(octet).bytes());
        text.push(b'.');
    }
    text.pop();
}

/// The port that the client connected to. Behind a port mapping, this differs from the listener's.
fn public_port(headers: &Headers, client: &Client) -> u16 {
    let port_in = |host: &[u8]| {
        let colon = host.iter().rposition(|byte| *byte == b':')?;
        std::str::from_utf8(&host[colon + 1..]).ok()?.parse().ok()
    };
    let host = headers.list(name::X_FORWARDED_HOST).next();
    let default_port = if client.is_https { 443 } else { 80 };
    host.and_then(port_in).unwrap_or(default_port)
}

/// Whether only a trusted proxy may send this header. CGI-style servers read `x_forwarded_for` as
/// `x-forwarded-for`, so both spellings count.
pub fn is_forwarding_header(name: Name<'_>) -> bool {
    let [b'x' | b'X', b'-' | b'_', rest @ ..] = name.as_bytes() else {
        return name == name::FORWARDED;
    };
    let mut words = rest.split(|byte| matches!(byte, b'-' | b'_'));
    let (first, second) = (
        words.next().unwrap_or_default(),
        words.next().unwrap_or_default(),
    );
    first.eq_ignore_ascii_case(b"forwarded")
        || (first.eq_ignore_ascii_case(b"real") && second.eq_ignore_ascii_case(b"ip"))
        || (first.eq_ignore_ascii_case(b"request") && second.eq_ignore_ascii_case(b"id"))
}

/// The value of the first cookie of this name.
pub fn cookie<'a>(headers: &'a Headers, name: &str) -> Option<&'a [u8]> {
    let lines = headers.get_all(name::COOKIE);
    let mut pairs = lines.flat_map(|line| line.split(|byte| *byte == b';'));
    pairs.find_map(|pair| {
        pair.trim_ascii()
            .strip_prefix(name.as_bytes())?
            .strip_prefix(b"=")
    })
}

/// Whether the request authenticates its whole connection, as NTLM and Negotiate do (RFC 4559,
/// section 6).
pub fn uses_connection_auth(headers: &Headers) -> bool {
    headers.get_all(name::AUTHORIZATION).any(|credentials| {
        let scheme = credentials.split(u8::is_ascii_whitespace).next();
        let scheme = scheme.unwrap_or_default();
        let schemes: [&[u8]; 3] = [b"NTLM", b"Negotiate", b"Kerberos"];
        schemes
            .iter()
            .any(|known| scheme.eq_ignore_ascii_case(known))
    })
}

#[cfg(test)]
mod tests {
    use http::Method;
    use tagway_config::Networks;

    use super::*;
    use crate::client::Peer;

    fn forwarded(peer: &str, headers: &[(&'static str, &str)]) -> Headers {
        let trusted = Networks::try_from(vec!["10.0.0.0/8".to_owned()]).unwrap();
        let peer = Peer {
            address: peer.parse().unwrap(),
            over_tls: false,
            tls: None,
        };
        let headers = headers.iter().copied().collect();
        let request = RequestHead::new(Method::GET, b"/", headers).unwrap();
        forwarded_copy(
            &request,
            &Client::identify(&peer, &request.headers, &trusted),
        )
        .headers
    }

    #[test]
    fn the_port_is_a_trusted_proxys_else_the_hosts_else_the_schemes() {
        let (port, https) = (("X-Forwarded-Port", "81"), ("X-Forwarded-Proto", "https"));
        for (peer, headers, expected) in [
            ("10.0.0.1", &[("Host", "a:82"), port][..], "81"),
            ("192.0.2.1", &[("Host", "a:82"), port], "82"),
            (
                "10.0.0.1",
                &[("Host", "a:82"), ("X-Forwarded-Host", "b:83")],
                "83",
            ),
            ("10.0.0.1", &[("Host", "a"), https], "443"),
            ("192.0.2.1", &[("Host", "[::1]"), https], "80"),
            ("192.0.2.1", &[], "80"),
        ] {
            let sent = forwarded(peer, headers);
            assert_eq!(
                sent.get_str(name::X_FORWARDED_PORT),
                Some(expected),
                "{headers:?}"
            );
        }
    }

    #[test]
    fn a_trusted_proxys_headers_cannot_be_named_away() {
        let sent = forwarded(
            "10.0.0.1",
            &[
                ("X-Forwarded-For", "192.0.2.1"),
                ("Connection", "x-forwarded-for"),
            ],
        );
        assert_eq!(
            sent.get_str(name::X_FORWARDED_FOR),
            Some("192.0.2.1, 10.0.0.1")
        );
    }

    #[test]
    fn a_stranger_can_neither_forge_our_headers_nor_name_them_away() {
        let claims = [
            ("x_real_IP", "1"),
            ("Forwarded", "1"),
            ("Connection", "x-forwarded-for"),
        ];
        let sent = forwarded("192.0.200.1", &claims);
        assert!(claims.iter().all(|(name, _)| !sent.contains(*name)));
        assert_eq!(sent.get_str(name::X_FORWARDED_FOR), Some("192.0.200.1"));
        assert_eq!(sent.get_str(name::X_REAL_IP), Some("192.0.200.1"));
    }
}
