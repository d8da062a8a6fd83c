//! Passes the UDP sockets to a successor, in an inbox of their own.
//!
//! A version without UDP picks inherited sockets by their address alone, and would take a UDP
//! socket for its TCP listener. Such a version opens no [`UdpInbox`], so it is sent none. The inbox
//! gets one message: the sockets' names, one on each line, and their descriptors in the same order.

use std::fs;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixDatagram;

use anyhow::ensure;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The most descriptors that Linux passes in one message.
const MAX_SOCKETS: usize = 253;
const MAX_NAMES_LEN: usize = 1 << 16;
#[cfg(target_os = "linux")]
const RECEIVE_FLAGS: MsgFlags = MsgFlags::MSG_CMSG_CLOEXEC;
#[cfg(not(target_os = "linux"))]
const RECEIVE_FLAGS: MsgFlags = MsgFlags::empty();

pub type NamedUdpSockets = Vec<(String, UdpSocket)>;

/// Where a successor receives the UDP sockets. Dropping it removes its file.
pub struct UdpInbox {
    socket: UnixDatagram,
    path: String,
}

impl UdpInbox {
    /// Opens the inbox that goes with the inbox for TCP sockets at `tcp_inbox`.
    pub fn open(tcp_inbox: &str) -> io::Result<Self> {
        let path = path_beside(tcp_inbox);
        let socket = UnixDatagram::bind(&path)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, path })
    }

    /// Takes the sockets without waiting. Call this once the TCP sockets have arrived, since they
    /// are sent last. The inbox is empty if the old process has no UDP socket.
    pub fn take(self) -> io::Result<NamedUdpSockets> {
        let mut names = vec![0; MAX_NAMES_LEN];
        let mut control = nix::cmsg_space!([RawFd; MAX_SOCKETS]);
        let mut buffers = [IoSliceMut::new(&mut names)];
        let inbox = self.socket.as_raw_fd();
        let message = match recvmsg::<()>(inbox, &mut buffers, Some(&mut control), RECEIVE_FLAGS) {
            Err(Errno::EAGAIN) => return Ok(Vec::new()),
            received => received?,
        };
        let Some(ControlMessageOwned::ScmRights(descriptors)) = message.cmsgs()?.next() else {
            return Err(ErrorKind::InvalidData.into());
        };
        let length = message.bytes;
        #[expect(unsafe_code, reason = "nix gives the descriptors as numbers")]
        // SAFETY: the kernel has just opened each one for us, and nothing else closes them.
        let own = |descriptor| unsafe { UdpSocket::from_raw_fd(descriptor) };
        let sockets = descriptors.into_iter().map(own);
        let names = String::from_utf8_lossy(&names[..length]);
        Ok(names.lines().map(str::to_owned).zip(sockets).collect())
    }
}

impl Drop for UdpInbox {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Sends the sockets to the successor that waits at `tcp_inbox`, if it has a [`UdpInbox`] too.
pub fn send(sockets: &NamedUdpSockets, tcp_inbox: &str) -> anyhow::Result<()> {
    if sockets.is_empty() {
        return Ok(());
    }
    ensure!(
        sockets.len() <= MAX_SOCKETS,
        "there are more than {MAX_SOCKETS} UDP sockets"
    );
    let sender = UnixDatagram::unbound()?;
    sender.set_nonblocking(true)?;
    match sender.connect(path_beside(tcp_inbox)) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {
            tracing::warn!("the new process takes no UDP socket, so the UDP ports will close");
            return Ok(());
        }
        connected => connected?,
    }
    let (names, descriptors): (Vec<&str>, Vec<RawFd>) = sockets
        .iter()
        .map(|(name, socket)| (name.as_str(), socket.as_raw_fd()))
        .unzip();
    let names = names.join("\n");
    let text = [IoSlice::new(names.as_bytes())];
    let rights = [ControlMessage::ScmRights(&descriptors)];
    sendmsg::<()>(sender.as_raw_fd(), &text, &rights, MsgFlags::empty(), None)?;
    Ok(())
}

/// The path is as long as the control socket's, which is known to fit in a socket address.
fn path_beside(tcp_inbox: &str) -> String {
    format!("{tcp_inbox}.udp")
}
