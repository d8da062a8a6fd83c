//! Ports for programs that cannot be told "any port", or must return on the same one.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

/// Below the ephemeral ranges of Linux and macOS, so the kernel gives none to an outgoing connection.
const RANGE: Range<u16> = 24_000..32_000;

/// A loopback port that nothing listens on, by TCP or UDP, and that no other test takes while this lives.
///
/// Only even ports are handed out. Holding the odd one above is the claim: that is atomic, works
/// across processes, and ends with the process.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claim: TcpListener,
}

impl Port {
    pub fn reserve() -> Self {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
        let claim = |_| {
            let number = fastrand::u16(RANGE) & !1;
            let _claim = bind(number + 1)?;
            // A listener bound just to try the port could linger in a child that another test is
            // forking at that moment. A socket that never listens blocks nobody.
            let trial = tokio::net::TcpSocket::new_v4().ok()?;
            trial.set_reuseaddr(true).ok()?;
            trial.bind((Ipv4Addr::LOCALHOST, number).into()).ok()?;
            if has_udp_socket(number) {
                return None;
            }
            Some(Self { number, _claim })
        };
        (0..1000).find_map(claim).expect("no free port")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}

/// Asks the kernel's tables, since a trial socket that lingered in a child would block the port.
fn has_udp_socket(port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    ["/proc/net/udp", "/proc/net/udp6"].iter().any(|path| {
        let table = std::fs::read_to_string(path).unwrap_or_default();
        let mut local_addresses = table
            .lines()
            .filter_map(|row| row.split_whitespace().nth(1));
        local_addresses.any(|address| address.ends_with(&suffix))
    })
}

/// Ports for a program that picks its own, which no other test takes while this lives.
///
/// Holding the port just below the range is the claim.
#[derive(Debug)]
pub struct PortRange(TcpListener);

impl PortRange {
    const SIZE: u16 = 100;
    const COUNT: u16 = 40;

    pub fn reserve() -> Self {
        let claim = |_| {
            let below = RANGE.start - Self::SIZE * fastrand::u16(1..=Self::COUNT);
            TcpListener::bind((Ipv4Addr::LOCALHOST, below)).ok()
        };
        Self((0..1000).find_map(claim).expect("no free range of ports"))
    }

    /// Returns the first and the last port of the range.
    pub fn bounds(&self) -> (u16, u16) {
        let below = self.0.local_addr().unwrap().port();
        (below + 1, below + Self::SIZE - 1)
    }
}
