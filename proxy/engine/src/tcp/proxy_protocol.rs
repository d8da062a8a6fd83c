//! The PROXY protocol, versions 1 and 2: a header in which one proxy tells the next who the client
//! is.
//!
//! [`accept`] reads the header from a load balancer in front, and [`header`] builds one for an
//! instance.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{GetSocketDigest, SocketDigest};
use ppp::{v1, v2};
use tagway_config::ProxyProtocol;
use tokio::io::{AsyncRead, AsyncReadExt};

const MAX_V1_LEN: usize = 107;
const V2_FIXED_LEN: usize = 16;
/// The byte after the prefix, for version 2 and the command LOCAL.
const V2_LOCAL: u8 = 0x20;

/// The client's address, and the address that it connected to.
type Addresses = (SocketAddr, SocketAddr);

/// Reads the header. The socket then reports the addresses that the header named. Returns `None` if
/// the header is missing or malformed.
pub async fn accept(socket: &mut Socket) -> Option<()> {
    let (header, rest) = read(socket).await?;
    socket.rewind(&rest);
    adopt_addresses(socket, &header)
}

/// Reads the header if the connection begins with one, and ignores it unless the sender is trusted.
/// Returns `None` if the header is malformed.
pub async fn accept_if_sent(socket: &mut Socket, is_trusted: bool) -> Option<()> {
    let (header, rest) = read(socket).await?;
    socket.rewind(&rest);
    if header.is_empty() || !is_trusted {
        return Some(());
    }
    adopt_addresses(socket, &header)
}

fn adopt_addresses(socket: &mut Socket, header: &[u8]) -> Option<()> {
    // A header without addresses is the sender's own health check.
    if let Some((client, server)) = parse(header)? {
        let digest = SocketDigest::from_raw_fd(socket.as_raw_fd());
        digest.peer_addr.set(Some(client.into())).ok()?;
        digest.local_addr.set(Some(server.into())).ok()?;
        socket.set_socket_digest(digest);
    }
    Some(())
}

/// Returns the header, and any bytes that were read after it. The header is empty if the stream
/// begins with something else.
async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Option<(Vec<u8>, Vec<u8>)> {
    let mut bytes = Vec::new();
    loop {
        bytes.reserve(512);
        if stream.read_buf(&mut bytes).await.ok()? == 0 {
            return None;
        }
        let begins = |prefix: &[u8]| bytes.iter().zip(prefix).all(|(a, b)| a == b);
        let end = if begins(v2::PROTOCOL_PREFIX) {
            let len = bytes.get(V2_FIXED_LEN - 2..V2_FIXED_LEN);
            len.map(|len| V2_FIXED_LEN + usize::from(u16::from_be_bytes([len[0], len[1]])))
        } else if begins(v1::PROTOCOL_PREFIX.as_bytes()) {
            let line_end = bytes.iter().position(|byte| *byte == b'\n');
            Some(line_end.map_or(MAX_V1_LEN, |at| at + 1))
        } else {
            Some(0)
        };
        if let Some(end) = end.filter(|end| *end <= bytes.len()) {
            let rest = bytes.split_off(end);
            return Some((bytes, rest));
        }
    }
}

/// Returns `None` for a malformed header, and `Some(None)` for a valid one with no addresses.
fn parse(header: &[u8]) -> Option<Option<Addresses>> {
    macro_rules! both {
        ($of:expr) => {
            Some((
                ($of.source_address, $of.source_port).into(),
                ($of.destination_address, $of.destination_port).into(),
            ))
        };
    }
    if !header.starts_with(v2::PROTOCOL_PREFIX) {
        return Some(match v1::Header::try_from(header).ok()?.addresses {
            v1::Addresses::Tcp4(of) => both!(of),
            v1::Addresses::Tcp6(of) => both!(of),
            v1::Addresses::Unknown => None,
        });
    }
    let [command, family_and_transport, ..] = header[v2::PROTOCOL_PREFIX.len()..] else {
        return None;
    };
    // The spec has a receiver discard the rest of a LOCAL header, its family included.
    if command == V2_LOCAL {
        return Some(None);
    }
    // The spec also says to ignore the addresses if the transport is UNSPEC, so they may be absent.
    let is_proxy = command == (v2::Version::Two | v2::Command::Proxy);
    if is_proxy && matches!(family_and_transport, 0x00 | 0x10 | 0x20 | 0x30) {
        return Some(None);
    }
    Some(match v2::Header::try_from(header).ok()?.addresses {
        v2::Addresses::IPv4(of) => both!(of),
        v2::Addresses::IPv6(of) => both!(of),
        v2::Addresses::Unix(_) | v2::Addresses::Unspecified => None,
    })
}

pub fn header(version: ProxyProtocol, addresses: Addresses) -> io::Result<Vec<u8>> {
    let addresses = in_one_family(addresses);
    match version {
        ProxyProtocol::V1 => Ok(v1::Addresses::from(addresses).to_string().into_bytes()),
        ProxyProtocol::V2 => {
            let command = v2::Version::Two | v2::Command::Proxy;
            v2::Builder::with_addresses(command, v2::Protocol::Stream, addresses).build()
        }
    }
}

/// Converts both addresses to one family, which is IPv4 if both allow it. A dual-stack listener
/// reports its IPv4 clients as IPv6.
fn in_one_family((client, server): Addresses) -> Addresses {
    let both_v4 = client.ip().to_canonical().is_ipv4() && server.ip().to_canonical().is_ipv4();
    let convert = |address: SocketAddr| match address.ip().to_canonical() {
        IpAddr::V4(ip) if !both_v4 => (ip.to_ipv6_mapped(), address.port()).into(),
        ip => (ip, address.port()).into(),
    };
    (convert(client), convert(server))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_header_is_read_whole_however_it_arrives() {
        let addresses = (
            "192.0.2.1:1".parse().unwrap(),
            "192.0.2.2:2".parse().unwrap(),
        );
        for version in [ProxyProtocol::V1, ProxyProtocol::V2] {
            let sent = header(version, addresses).unwrap();
            for cut in 0..sent.len() {
                let tail = [&sent[cut..], b"GET"].concat();
                let mut stream = AsyncReadExt::chain(&sent[..cut], &tail[..]);
                let (header, rest) = read(&mut stream).await.unwrap();
                assert_eq!(parse(&header), Some(Some(addresses)));
                assert_eq!(rest, b"GET");
            }
        }
    }

    /// Reads a version 2 header with `len` bytes of addresses. `None` if it is refused, and
    /// otherwise whether it named a client.
    async fn names_client(command: u8, family: u8, len: u16) -> Option<bool> {
        let (fields, block) = ([command, family], vec![1; len.into()]);
        let sent = [
            v2::PROTOCOL_PREFIX,
            &fields,
            &len.to_be_bytes(),
            &block,
            b"GET",
        ]
        .concat();
        let mut stream = &sent[..];
        let (header, rest) = read(&mut stream).await?;
        assert_eq!([&rest, stream].concat(), b"GET");
        Some(parse(&header)?.is_some())
    }

    #[tokio::test]
    async fn a_local_header_is_skipped_whatever_its_family_and_length() {
        for family in 0..=u8::MAX {
            for len in [0, 1, 12, 36, 216, 1000] {
                assert_eq!(names_client(0x20, family, len).await, Some(false));
            }
        }
    }

    #[tokio::test]
    async fn a_proxy_header_needs_a_known_family_and_all_its_addresses() {
        for (family, len, expected) in [
            (0x00, 0, Some(false)),
            (0x00, 40, Some(false)),
            (0x01, 0, Some(false)),
            (0x10, 0, Some(false)),
            (0x20, 36, Some(false)),
            (0x11, 12, Some(true)),
            (0x12, 12, Some(true)),
            (0x21, u16::MAX, Some(true)),
            (0x31, 216, Some(false)),
            (0x11, 0, None),
            (0x11, 11, None),
            (0x21, 35, None),
            (0x31, 215, None),
            (0x40, 216, None),
            (0x41, 216, None),
            (0x03, 0, None),
            (0x13, 12, None),
        ] {
            let named = names_client(0x21, family, len).await;
            assert_eq!(named, expected, "{family:#x} with {len} bytes");
        }
        for command in [0x00, 0x10, 0x11, 0x22, 0x2f, 0x30, 0x31] {
            assert_eq!(names_client(command, 0x00, 0).await, None);
            assert_eq!(names_client(command, 0x11, 12).await, None);
        }
    }

    #[tokio::test]
    async fn anything_else_is_refused() {
        let endless = format!("PROXY {}", "é".repeat(200));
        for text in [
            "GET / HTTP/1.1\r\n",
            "PROXY TCP4 a b 1 2\r\n",
            "PROXY\ré\n",
            &endless,
        ] {
            let header = read(&mut text.as_bytes()).await;
            assert_eq!(header.and_then(|(header, _)| parse(&header)), None);
        }
    }
}
