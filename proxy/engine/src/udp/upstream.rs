//! A flow's socket to its instance.
//!
//! The socket is connected, so only the instance can reply, and the kernel reports ICMP errors on
//! it. The latest datagrams are kept, so that those that met a closed port can be sent again.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::datagram::Datagram;
use super::socket::watch;

/// An ICMP error does not make the socket readable.
const INTEREST: Interest = Interest::READABLE.add(Interest::ERROR);
/// The kernel's room for a burst of replies. It takes memory only for those that wait.
const RECEIVE_BUFFER_SIZE: usize = 1 << 20;
/// The most memory for the datagrams that one flow keeps after sending them.
const MAX_KEPT_BYTES: usize = 128 << 10;

pub struct UpstreamSocket {
    socket: AsyncFd<UdpSocket>,
    /// Whether a read may find something.
    is_readable: bool,
    /// The latest datagrams that were sent, oldest first. Only answered DNS queries are missing
    /// among or after them.
    kept: VecDeque<Datagram>,
    kept_bytes: usize,
}

/// The datagrams that an ICMP error has turned back.
pub struct Undelivered {
    /// Those that can be sent again, oldest first.
    pub datagrams: VecDeque<Datagram>,
    /// How many others were reported, and are no longer kept.
    pub lost: usize,
}

impl UpstreamSocket {
    pub fn connect(instance: SocketAddr) -> io::Result<Self> {
        let instance = canonical(instance);
        let any = match instance {
            SocketAddr::V4(_) => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(instance)?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::RcvBuf, &RECEIVE_BUFFER_SIZE)?;
        error_queue::enable(&socket, instance)?;
        Ok(Self {
            socket: watch(socket, INTEREST)?,
            is_readable: false,
            kept: VecDeque::new(),
            kept_bytes: 0,
        })
    }

    /// Returns once [`Self::receive`] may find a reply or an error. Safe to cancel.
    pub async fn readable(&mut self) {
        if self.is_readable {
            return;
        }
        match self.socket.ready(INTEREST).await {
            Ok(mut readiness) => readiness.clear_ready(),
            // Only a runtime that is shutting down fails here.
            Err(_) => std::future::pending().await,
        }
        self.is_readable = true;
    }

    /// Reads one reply, and returns its length. Returns `None` if none waits.
    pub fn receive(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        match self.socket.get_ref().recv(buffer) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                self.is_readable = false;
                Ok(None)
            }
            received => received.map(Some),
        }
    }

    /// Sends one datagram. The error may be that of an earlier one, and this one is then not sent.
    pub fn send(&self, payload: &[u8]) -> io::Result<()> {
        self.socket.get_ref().send(payload).map(drop)
    }

    /// Keeps the datagram that was just sent, in place of older ones if there is no room.
    pub fn keep(&mut self, datagram: Datagram) {
        if !Datagram::has_spare_memory() {
            return self.forget_sent();
        }
        self.kept_bytes += datagram.cost();
        self.kept.push_back(datagram);
        while self.kept_bytes > MAX_KEPT_BYTES
            && let Some(oldest) = self.kept.pop_front()
        {
            self.kept_bytes -= oldest.cost();
        }
    }

    /// Forgets the DNS query that `reply` answers, which has the same ID in its first two bytes.
    pub fn forget_answered(&mut self, reply: &[u8]) {
        let is_answered = |query: &Datagram| query.get(..2) == reply.get(..2);
        let position = self.kept.iter().rposition(is_answered);
        if let Some(query) = position.and_then(|it| self.kept.remove(it)) {
            self.kept_bytes -= query.cost();
        }
    }

    /// Takes all the datagrams that are kept, oldest first.
    pub fn take_kept(&mut self) -> VecDeque<Datagram> {
        self.kept_bytes = 0;
        std::mem::take(&mut self.kept)
    }

    pub fn forget_sent(&mut self) {
        self.kept_bytes = 0;
        self.kept = VecDeque::new();
    }

    /// Clears the ICMP errors, and returns how many datagrams they were about.
    pub fn clear_errors(&self) -> usize {
        error_queue::take_quotes(self.socket.get_ref()).len()
    }

    /// After an ICMP error, takes the datagrams that the instance cannot have got.
    ///
    /// Each error quotes the start of its datagram. That datagram met a closed port, and so did all
    /// after it, even if their errors are still on the way. Among datagrams that look alike, the
    /// latest is taken, since an earlier one may have been processed.
    pub fn take_undelivered(&mut self) -> Undelivered {
        let mut quotes = error_queue::take_quotes(self.socket.get_ref());
        if quotes.is_empty() {
            // An empty quote matches the last datagram, which any error covers.
            quotes.push(Vec::new());
        }
        let (mut first, mut lost) = (self.kept.len(), 0);
        for quote in quotes.iter().rev() {
            let is_quoted = |sent: &Datagram| sent.iter().zip(quote).all(|(a, b)| a == b);
            match self.kept.range(..first).rposition(is_quoted) {
                Some(position) => first = position,
                None => lost += 1,
            }
        }
        let datagrams = self.kept.split_off(first);
        self.forget_sent();
        Undelivered { datagrams, lost }
    }
}

/// Turns an IPv4 address that is mapped into IPv6 back into IPv4.
pub fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

/// Linux queues each ICMP error with the part of the datagram that it quotes.
#[cfg(target_os = "linux")]
mod error_queue {
    use std::io;
    use std::net::{SocketAddr, UdpSocket};
    use std::os::fd::AsRawFd;

    use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};

    /// About as much of a payload as an ICMP error over IPv4 has room for.
    const MAX_QUOTE_LENGTH: usize = 512;

    pub fn enable(socket: &UdpSocket, instance: SocketAddr) -> io::Result<()> {
        match instance {
            SocketAddr::V4(_) => setsockopt(socket, sockopt::Ipv4RecvErr, &true)?,
            SocketAddr::V6(_) => setsockopt(socket, sockopt::Ipv6RecvErr, &true)?,
        }
        Ok(())
    }

    /// Empties the queue, and returns the quotes, oldest first.
    pub fn take_quotes(socket: &UdpSocket) -> Vec<Vec<u8>> {
        let mut quotes = Vec::new();
        let mut buffer = [0; MAX_QUOTE_LENGTH];
        while let Ok(length) = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_ERRQUEUE) {
            quotes.push(buffer[..length].to_vec());
        }
        quotes
    }
}

#[cfg(not(target_os = "linux"))]
mod error_queue {
    use std::io;
    use std::net::{SocketAddr, UdpSocket};

    pub fn enable(_: &UdpSocket, _: SocketAddr) -> io::Result<()> {
        Ok(())
    }

    pub fn take_quotes(_: &UdpSocket) -> Vec<Vec<u8>> {
        Vec::new()
    }
}
