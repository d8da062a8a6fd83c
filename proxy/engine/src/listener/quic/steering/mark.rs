//! Puts a process's mark into its connection IDs, and reads the mark from a packet.
//!
//! Processes of different versions read each other's packets, so the layout must stay: four bytes
//! of mark, and then eight random ones. All the connections of a process have the same mark, so it
//! does not help an observer to follow one of them.

use std::time::Duration;

use quinn::{ConnectionId, ConnectionIdGenerator};
use rustls::crypto::SecureRandom;

const MARK_LEN: usize = 4;
const ID_LEN: usize = MARK_LEN + 8;
/// The bit of a packet's first byte that is set in a long header (RFC 8999 section 5).
const LONG_HEADER: u8 = 0x80;
/// The length of the version field, which follows the first byte of a long header.
const VERSION_LEN: usize = 4;

/// Tells the endpoints on one port apart.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mark(pub u32);

impl Mark {
    pub fn random() -> Self {
        let mut bytes = [0; MARK_LEN];
        fill(secure_random(), &mut bytes);
        Self(u32::from_be_bytes(bytes))
    }

    fn of(id: &[u8]) -> Option<Self> {
        let mark = id.first_chunk().filter(|_| id.len() == ID_LEN)?;
        Some(Self(u32::from_be_bytes(*mark)))
    }
}

/// What the header of a datagram's first packet says about whom it is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Recipient {
    /// A client makes up the ID of its first packets, so this may be nobody's mark. It has the
    /// server's ID from the first reply on, even if that reply is a Retry.
    pub mark: Option<Mark>,
    /// Whether the header is long, as only those of a handshake are.
    pub is_handshake: bool,
}

impl Recipient {
    /// Returns `None` if the datagram is too short to be QUIC.
    pub fn of(datagram: &[u8]) -> Option<Self> {
        let (first, rest) = datagram.split_first()?;
        let is_handshake = first & LONG_HEADER != 0;
        let id = if is_handshake {
            let (len, rest) = rest.get(VERSION_LEN..)?.split_first()?;
            rest.get(..usize::from(*len))?
        } else {
            rest.get(..ID_LEN)?
        };
        Some(Self {
            mark: Mark::of(id),
            is_handshake,
        })
    }
}

/// Issues connection IDs that begin with a mark.
pub struct MarkedIds {
    mark: Mark,
    random: &'static dyn SecureRandom,
}

impl MarkedIds {
    pub fn new(mark: Mark) -> Self {
        let random = secure_random();
        Self { mark, random }
    }
}

impl ConnectionIdGenerator for MarkedIds {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; ID_LEN];
        id[..MARK_LEN].copy_from_slice(&self.mark.0.to_be_bytes());
        fill(self.random, &mut id[MARK_LEN..]);
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        ID_LEN
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

fn secure_random() -> &'static dyn SecureRandom {
    #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
    let provider = rustls::crypto::ring::default_provider();
    provider.secure_random
}

fn fill(random: &dyn SecureRandom, bytes: &mut [u8]) {
    random.fill(bytes).expect("the kernel gives random bytes");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_is_read_from_both_kinds_of_header_and_a_cut_header_is_rejected() {
        let mark = Mark::random();
        let id = MarkedIds::new(mark).generate_cid();
        let short = [&[0x40][..], &id[..]].concat();
        let long = [&[0xc0, 0, 0, 0, 1, 12][..], &id[..]].concat();
        for (header, is_handshake) in [(short, false), (long, true)] {
            let mark = Some(mark);
            let expected = Recipient { mark, is_handshake };
            assert_eq!(Recipient::of(&header), Some(expected));
            for len in 0..header.len() {
                assert_eq!(Recipient::of(&header[..len]), None);
            }
        }
        let chosen_by_client = [&[0xc0, 0, 0, 0, 1, 8][..], &id[..]].concat();
        assert_eq!(Recipient::of(&chosen_by_client).unwrap().mark, None);
    }
}
