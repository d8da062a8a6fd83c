//! The messages on a link between two processes.
//!
//! Processes of different versions exchange these, so the formats must stay. A reader skips a
//! message of a kind that it does not know.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut};
use quinn::udp::{EcnCodepoint, RecvMeta};

use super::mark::Mark;

/// Room for the longest UDP payload and its addresses.
pub const MAX_LEN: usize = (1 << 16) + 64;

const HELLO: u8 = 1;
const DRAINING: u8 = 2;
const DATAGRAM: u8 = 3;

pub enum Message {
    Hello(Hello),
    /// The sender takes no more new connections.
    Draining,
    Datagram(Datagram),
}

/// The first message in each direction.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hello {
    pub mark: Mark,
    /// The inode of the sender's UDP socket, which is the same in processes that share the socket.
    pub socket_id: u64,
    pub is_draining: bool,
}

/// A datagram as the other process received it.
pub struct Datagram {
    pub meta: RecvMeta,
    pub payload: Vec<u8>,
}

pub fn encode_hello(hello: Hello) -> Vec<u8> {
    let mut message = vec![HELLO];
    message.put_u32(hello.mark.0);
    message.put_u64(hello.socket_id);
    message.put_u8(hello.is_draining.into());
    message
}

pub fn encode_draining() -> Vec<u8> {
    vec![DRAINING]
}

pub fn encode_datagram(payload: &[u8], meta: &RecvMeta) -> Vec<u8> {
    let mut message = Vec::with_capacity(payload.len() + 64);
    message.put_u8(DATAGRAM);
    put_ip(&mut message, Some(meta.addr.ip()));
    message.put_u16(meta.addr.port());
    if let SocketAddr::V6(source) = meta.addr {
        message.put_u32(source.flowinfo());
        message.put_u32(source.scope_id());
    }
    put_ip(&mut message, meta.dst_ip);
    message.put_u8(meta.ecn.map_or(0, |ecn| ecn as u8));
    message.put_slice(payload);
    message
}

pub fn decode(mut message: &[u8]) -> Option<Message> {
    match message.try_get_u8().ok()? {
        HELLO => Some(Message::Hello(Hello {
            mark: Mark(message.try_get_u32().ok()?),
            socket_id: message.try_get_u64().ok()?,
            is_draining: message.try_get_u8().ok()? != 0,
        })),
        DRAINING => Some(Message::Draining),
        DATAGRAM => decode_datagram(message).map(Message::Datagram),
        _ => None,
    }
}

fn decode_datagram(mut message: &[u8]) -> Option<Datagram> {
    let mut addr = SocketAddr::new(get_ip(&mut message)?, message.try_get_u16().ok()?);
    if let SocketAddr::V6(source) = &mut addr {
        source.set_flowinfo(message.try_get_u32().ok()?);
        source.set_scope_id(message.try_get_u32().ok()?);
    }
    let dst_ip = get_ip(&mut message);
    let ecn = EcnCodepoint::from_bits(message.try_get_u8().ok()?);
    let meta = RecvMeta {
        addr,
        len: message.len(),
        stride: message.len(),
        ecn,
        dst_ip,
    };
    let payload = message.to_vec();
    Some(Datagram { meta, payload })
}

/// Writes the IP version, or 0 for no address, and then the address.
fn put_ip(message: &mut Vec<u8>, ip: Option<IpAddr>) {
    match ip {
        Some(IpAddr::V4(ip)) => {
            message.put_u8(4);
            message.put_u32(ip.to_bits());
        }
        Some(IpAddr::V6(ip)) => {
            message.put_u8(6);
            message.put_u128(ip.to_bits());
        }
        None => message.put_u8(0),
    }
}

fn get_ip(message: &mut &[u8]) -> Option<IpAddr> {
    match message.try_get_u8().ok()? {
        4 => Some(Ipv4Addr::from_bits(message.try_get_u32().ok()?).into()),
        6 => Some(Ipv6Addr::from_bits(message.try_get_u128().ok()?).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forwarded_datagram_keeps_its_addresses() {
        let cases = [
            ("192.0.2.1:50000", "192.0.2.2", Some(EcnCodepoint::Ce)),
            ("[::ffff:192.0.2.1]:1", "::ffff:192.0.2.2", None),
            ("[fe80::1%3]:443", "unknown", Some(EcnCodepoint::Ect0)),
        ];
        for (source, destination, ecn) in cases {
            let sent = RecvMeta {
                addr: source.parse().unwrap(),
                dst_ip: destination.parse().ok(),
                ecn,
                ..RecvMeta::default()
            };
            let message = encode_datagram(b"packet", &sent);
            let Some(Message::Datagram(Datagram { meta, payload })) = decode(&message) else {
                panic!("no datagram from {source}");
            };
            assert_eq!(payload, b"packet");
            assert_eq!(meta.addr, sent.addr);
            assert_eq!(meta.dst_ip, sent.dst_ip);
            assert_eq!(meta.ecn, ecn);
        }
    }
}
