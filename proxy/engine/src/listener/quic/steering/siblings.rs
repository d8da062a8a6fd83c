//! Finds the other processes that serve HTTP/3 on the same address, and keeps a link to each.
//!
//! Each process listens on the first free one of a few Unix sockets that are named after the
//! address, and connects to all the others. The names are in Linux's abstract namespace. Like a
//! port, such a name belongs to the network namespace and ends with its process, so it works
//! between containers that share no folder. Anyone can use it, so both sides check the other's user.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::sync::mpsc;

use super::link::{self, Link};
use super::mark::{Mark, Recipient};
use super::message::{Datagram, Hello};

/// How many processes on one address can be found.
const SLOTS: u8 = 16;
/// The pause after a failed accept, which is likely to fail again while descriptors are short.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The other processes on one address.
pub struct Siblings {
    address: SocketAddr,
    mark: Mark,
    socket_id: u64,
    is_draining: AtomicBool,
    /// Those that started after this process come last, in the order of their starts.
    links: Mutex<Vec<Arc<Link>>>,
    inbox: mpsc::Sender<Datagram>,
}

impl Siblings {
    /// Blocks until each running sibling knows of this process, so that no packet is misdirected
    /// once it serves. A sibling that cannot be reached is logged, and does not stop the start.
    pub fn join(
        socket: &UdpSocket,
        mark: Mark,
        inbox: mpsc::Sender<Datagram>,
    ) -> io::Result<Arc<Self>> {
        let address = socket.local_addr()?;
        let file = File::from(OwnedFd::from(socket.try_clone()?));
        let siblings = Arc::new(Self {
            address,
            mark,
            socket_id: file.metadata()?.ino(),
            is_draining: AtomicBool::new(false),
            links: Mutex::default(),
            inbox,
        });
        if !cfg!(target_os = "linux") {
            return Ok(siblings);
        }
        // Listening comes first, so that two processes that start together cannot miss each other.
        let own_slot = siblings.listen().inspect_err(|cause| {
            tracing::warn!(%address, %cause, "replacing this process will break its HTTP/3 connections");
        });
        let own_slot = own_slot.ok();
        for slot in (0..SLOTS).filter(|slot| Some(*slot) != own_slot) {
            if let Err(cause) = siblings.connect(slot) {
                siblings.report_failed_link(&cause);
            }
        }
        Ok(siblings)
    }

    /// Returns the link to the process that should have a packet which lacks our own mark.
    ///
    /// A new connection goes to a sibling if this process is draining. It also goes to a successor
    /// from the start: both read one socket, and would each get a part of a client's first packets.
    pub fn link_for(&self, recipient: Recipient) -> Option<Arc<Link>> {
        let links = self.links.lock();
        let owner = links.iter().find(|link| Some(link.mark) == recipient.mark);
        if owner.is_some() || !recipient.is_handshake {
            return owner.cloned();
        }
        let is_draining = self.is_draining.load(Relaxed);
        let mut serving = links.iter().filter(|link| !link.is_draining());
        serving
            .rfind(|link| is_draining || link.is_successor)
            .cloned()
    }

    /// Leaves new connections to the siblings from now on, and tells them so.
    pub async fn announce_draining(&self) {
        self.is_draining.store(true, Relaxed);
        let links = self.links.lock().clone();
        join_all(links.iter().map(|link| link.announce_draining())).await;
    }

    /// Takes a free slot for the life of the process, and returns its number.
    fn listen(self: &Arc<Self>) -> io::Result<u8> {
        let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        let take = |slot: &u8| self.name(*slot).and_then(|it| listener.bind(&it)).is_ok();
        let slot = (0..SLOTS).find(take).ok_or(io::ErrorKind::AddrInUse)?;
        listener.listen(SLOTS.into())?;
        let siblings = self.clone();
        spawn(move || {
            loop {
                let accepted = listener.accept();
                if let Err(cause) = accepted.and_then(|(socket, _)| siblings.welcome(socket)) {
                    siblings.report_failed_link(&cause);
                    thread::sleep(ACCEPT_RETRY_INTERVAL);
                }
            }
        })?;
        Ok(slot)
    }

    /// Links with the process in `slot`, if there is one.
    fn connect(self: &Arc<Self>, slot: u8) -> io::Result<()> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
        // A blocking connect would wait for as long as the other side's queue is full.
        socket.set_nonblocking(true)?;
        match socket.connect(&self.name(slot)?) {
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => return Ok(()),
            connected => connected?,
        }
        socket.set_nonblocking(false)?;
        ensure_same_user(&socket)?;
        link::send_hello(&socket, self.hello())?;
        let peer = link::receive_hello(&socket)?;
        let link = Link::new(socket, self.address, peer, false)?;
        self.add(&mut self.links.lock(), link)
    }

    /// Links with a process that has just started.
    fn welcome(self: &Arc<Self>, socket: Socket) -> io::Result<()> {
        ensure_same_user(&socket)?;
        let peer = link::receive_hello(&socket)?;
        // The lock is held from the answer on, so that the link misses no packet and no drain.
        let mut links = self.links.lock();
        link::send_hello(&socket, self.hello())?;
        let is_successor = peer.socket_id == self.socket_id;
        let link = Link::new(socket, self.address, peer, is_successor)?;
        self.add(&mut links, link)
    }

    /// Keeps the link in `links` until the other process exits.
    fn add(self: &Arc<Self>, links: &mut Vec<Arc<Link>>, link: Link) -> io::Result<()> {
        let link = Arc::new(link);
        let (siblings, reader) = (self.clone(), link.clone());
        spawn(move || {
            reader.receive_into(&siblings.inbox);
            let mut links = siblings.links.lock();
            links.retain(|link| !Arc::ptr_eq(link, &reader));
        })?;
        links.push(link);
        Ok(())
    }

    fn hello(&self) -> Hello {
        Hello {
            mark: self.mark,
            socket_id: self.socket_id,
            is_draining: self.is_draining.load(Relaxed),
        }
    }

    fn name(&self, slot: u8) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0tagway-quic/{}/{slot}", self.address))
    }

    fn report_failed_link(&self, cause: &io::Error) {
        let address = self.address;
        tracing::warn!(%address, %cause, "cannot exchange QUIC packets with another process");
    }
}

/// Links use blocking sockets on threads of their own, so that a process answers a new sibling
/// however busy its workers are.
fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let builder = thread::Builder::new().name("quic-steering".to_owned());
    builder.spawn(work).map(drop)
}

#[cfg(target_os = "linux")]
fn ensure_same_user(socket: &Socket) -> io::Result<()> {
    use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

    // The peer of a socket pair is this process.
    let (own, _other_end) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None)?;
    let user = getsockopt(socket, PeerCredentials)?.uid();
    if user != getsockopt(&own, PeerCredentials)?.uid() {
        return Err(io::Error::other(format!("it runs as another user, {user}")));
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn ensure_same_user(_: &Socket) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
