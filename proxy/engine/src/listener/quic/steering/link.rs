//! A connection to one other process on the same port, over which datagrams pass both ways.
//!
//! A link loses datagrams when it is full, as a network does, so a slow process never holds up
//! another. QUIC sends their contents again.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use nix::libc::MSG_DONTWAIT;
use quinn::udp::RecvMeta;
use socket2::Socket;
use tokio::sync::mpsc;

use super::mark::Mark;
use super::message::{self, Datagram, Hello, Message};

/// How long the other process gets to introduce itself.
const HELLO_TIMEOUT: Duration = Duration::from_secs(2);
/// The room asked for datagrams on their way. The kernel caps it at `net.core.wmem_max`.
const BUFFER_SIZE: usize = 4 << 20;
const FULL_RETRY_INTERVAL: Duration = Duration::from_millis(5);

pub struct Link {
    socket: Socket,
    /// The listening address, for the log.
    address: SocketAddr,
    /// The other process's mark.
    pub mark: Mark,
    /// Whether the other process has inherited our UDP socket.
    pub is_successor: bool,
    is_draining: AtomicBool,
    forwarded: AtomicU64,
    dropped: AtomicU64,
}

impl Link {
    pub fn new(
        socket: Socket,
        address: SocketAddr,
        peer: Hello,
        is_successor: bool,
    ) -> io::Result<Self> {
        socket.set_send_buffer_size(BUFFER_SIZE)?;
        Ok(Self {
            socket,
            address,
            mark: peer.mark,
            is_successor,
            is_draining: AtomicBool::new(peer.is_draining),
            forwarded: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
        })
    }

    /// Whether the other process has stopped taking new connections.
    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    pub fn forward(&self, payload: &[u8], meta: &RecvMeta) {
        let Err(cause) = send(&self.socket, &message::encode_datagram(payload, meta)) else {
            self.forwarded.fetch_add(1, Relaxed);
            return;
        };
        let is_first = self.dropped.fetch_add(1, Relaxed) == 0;
        if is_first && cause.kind() == ErrorKind::WouldBlock {
            let address = self.address;
            tracing::warn!(%address, "dropping QUIC packets, since the process that owns them is behind");
        }
    }

    /// Tells the other process to send no more new connections. This message must not be lost, so
    /// it waits for room.
    pub async fn announce_draining(&self) {
        let message = message::encode_draining();
        while send(&self.socket, &message).is_err_and(|it| it.kind() == ErrorKind::WouldBlock) {
            tokio::time::sleep(FULL_RETRY_INTERVAL).await;
        }
    }

    /// Passes what arrives to `inbox`, and blocks until the other process has exited.
    pub fn receive_into(&self, inbox: &mpsc::Sender<Datagram>) {
        let mut buffer = vec![0; message::MAX_LEN];
        while let Ok(len @ 1..) = receive(&self.socket, &mut buffer) {
            match message::decode(&buffer[..len]) {
                // The inbox is closed once this process's last connection has ended.
                Some(Message::Datagram(datagram)) => drop(inbox.blocking_send(datagram)),
                Some(Message::Draining) => self.is_draining.store(true, Relaxed),
                Some(Message::Hello(_)) | None => {}
            }
        }
        tracing::info!(
            address = %self.address,
            forwarded = self.forwarded.load(Relaxed),
            dropped = self.dropped.load(Relaxed),
            "another process has left the HTTP/3 port"
        );
    }
}

pub fn send_hello(socket: &Socket, hello: Hello) -> io::Result<()> {
    send(socket, &message::encode_hello(hello))
}

pub fn receive_hello(socket: &Socket) -> io::Result<Hello> {
    let mut buffer = [0; 64];
    socket.set_read_timeout(Some(HELLO_TIMEOUT))?;
    let len = receive(socket, &mut buffer)?;
    socket.set_read_timeout(None)?;
    match message::decode(&buffer[..len]) {
        Some(Message::Hello(hello)) => Ok(hello),
        _ => Err(io::Error::other("it did not introduce itself")),
    }
}

fn send(socket: &Socket, message: &[u8]) -> io::Result<()> {
    socket.send_with_flags(message, MSG_DONTWAIT).map(drop)
}

/// Reads one message. Its length is 0 once the other process has exited.
fn receive(mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
    // A process that exits with unread messages causes one reset, ahead of the last that it sent.
    let passing = [ErrorKind::Interrupted, ErrorKind::ConnectionReset];
    loop {
        match socket.read(buffer) {
            Err(cause) if passing.contains(&cause.kind()) => {}
            received => return received,
        }
    }
}
