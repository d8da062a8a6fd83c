//! A UDP listener's socket, which sends each reply from the address that its client sent to.
//!
//! On a wildcard address, the kernel would choose the source by its routes, and the client would
//! discard the reply. So the address is read from each datagram's packet info, and set on the reply.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg, setsockopt,
    sockopt,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The size asked for each of the kernel's buffers, which all clients share. The kernel may cap it.
const BUFFER_SIZE: usize = 4 << 20;

/// The identity of a flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub client: SocketAddr,
    /// The address that the client sent to.
    pub local: SocketAddr,
}

/// Room for the control messages of one datagram, aligned as their headers need.
#[repr(align(8))]
struct ControlBuffer([u8; 128]);

/// A non-blocking socket that serves many clients.
pub struct ListeningSocket {
    socket: UdpSocket,
    address: SocketAddr,
}

impl ListeningSocket {
    pub fn new(socket: UdpSocket) -> io::Result<Self> {
        let address = socket.local_addr()?;
        setsockopt(&socket, sockopt::RcvBuf, &BUFFER_SIZE)?;
        setsockopt(&socket, sockopt::SndBuf, &BUFFER_SIZE)?;
        // An IPv6 socket reports the packet info of its IPv4 clients too, as mapped addresses.
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => {
                setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
            }
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => {
                setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
            }
            _ => {}
        }
        Ok(Self { socket, address })
    }

    /// Reads one datagram, and returns its length and its flow.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, FlowKey)> {
        let mut local = self.address;
        if !local.ip().is_unspecified() {
            let (length, client) = self.socket.recv_from(buffer)?;
            return Ok((length, FlowKey { client, local }));
        }
        let (mut parts, mut control) = ([IoSliceMut::new(buffer)], ControlBuffer([0; 128]));
        let message = recvmsg::<SockaddrStorage>(
            self.socket.as_raw_fd(),
            &mut parts,
            Some(&mut control.0[..]),
            MsgFlags::empty(),
        )?;
        if let Some(destination) = message.cmsgs()?.find_map(destination) {
            local.set_ip(destination);
        }
        let client = message.address.as_ref().and_then(inet_address);
        let client = client.ok_or(io::ErrorKind::InvalidData)?;
        Ok((message.bytes, FlowKey { client, local }))
    }

    /// Sends one datagram to the flow's client.
    pub fn send(&self, key: FlowKey, payload: &[u8]) -> io::Result<()> {
        if key.local == self.address {
            return self.socket.send_to(payload, key.client).map(drop);
        }
        let send = |source: ControlMessage<'_>| {
            let client = SockaddrStorage::from(key.client);
            let (fd, parts) = (self.socket.as_raw_fd(), [IoSlice::new(payload)]);
            sendmsg(fd, &parts, &[source], MsgFlags::empty(), Some(&client))
        };
        match key.local.ip() {
            IpAddr::V4(ip) => send(ControlMessage::Ipv4PacketInfo(&in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: in_addr {
                    s_addr: u32::from_ne_bytes(ip.octets()),
                },
                ipi_addr: in_addr { s_addr: 0 },
            }))?,
            IpAddr::V6(ip) => send(ControlMessage::Ipv6PacketInfo(&in6_pktinfo {
                ipi6_ifindex: 0,
                ipi6_addr: in6_addr {
                    s6_addr: ip.octets(),
                },
            }))?,
        };
        Ok(())
    }
}

/// Has the runtime watch a socket for `interest` alone. Tokio's own UDP socket is watched for
/// writing too, which costs a wake-up after each datagram that it sends.
pub fn watch(socket: UdpSocket, interest: Interest) -> io::Result<AsyncFd<UdpSocket>> {
    #[expect(unsafe_code, reason = "Tokio has no safe way to choose the interest")]
    // SAFETY: the socket owns its descriptor, and no caller replaces the socket in the `AsyncFd`.
    let watched = unsafe { AsyncFd::register_with_interest(socket, interest) };
    Ok(watched?)
}

/// The address in a datagram's packet info, if a reply can leave from it.
fn destination(message: ControlMessageOwned) -> Option<IpAddr> {
    match message {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            // For a broadcast, `ipi_spec_dst` is the interface's own address. It is zero for a
            // datagram that came before packet info was asked for.
            let addresses = [info.ipi_spec_dst.s_addr, info.ipi_addr.s_addr];
            let address = addresses.into_iter().find(|address| *address != 0)?;
            Some(address.to_ne_bytes().into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            let address = IpAddr::from(info.ipi6_addr.s6_addr);
            (!address.to_canonical().is_multicast()).then_some(address)
        }
        _ => None,
    }
}

fn inet_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    match address.as_sockaddr_in() {
        Some(v4) => Some(SocketAddr::V4((*v4).into())),
        None => Some(SocketAddr::V6((*address.as_sockaddr_in6()?).into())),
    }
}
