//! Binds the UDP sockets, for HTTP/3 and for UDP routes, and sets their options.

use std::io;
use std::net::{SocketAddr, UdpSocket};

use socket2::{Domain, Socket, Type};

/// The size asked for each buffer, so that a burst outlasts a pause of the reader. The kernel caps
/// it at `net.core.rmem_max` and `net.core.wmem_max`.
const BUFFER_SIZE: usize = 4 << 20;

/// Binds without `SO_REUSEADDR`, which on UDP would let a second process take the port unnoticed.
pub fn bind(address: SocketAddr, reuse_port: bool) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_recv_buffer_size(BUFFER_SIZE)?;
    socket.set_send_buffer_size(BUFFER_SIZE)?;
    // For port 0 the option is set after the bind, or the kernel could pick a port that is in use.
    socket.set_reuse_port(reuse_port && address.port() != 0)?;
    socket.bind(&address.into())?;
    socket.set_reuse_port(reuse_port)?;
    Ok(socket.into())
}

/// Whether another socket is bound to `address`.
pub fn is_taken(address: SocketAddr) -> bool {
    UdpSocket::bind(address).is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse)
}

/// Makes the kernel deliver new datagrams to the other sockets on the port. This socket keeps its
/// queue, and can still send to any address.
///
/// Linux gives a connected socket only its peer's datagrams, and the peer here is the socket itself.
#[cfg(target_os = "linux")]
pub fn ignore_new_datagrams(socket: &UdpSocket) -> io::Result<()> {
    socket.connect(socket.local_addr()?)
}

#[cfg(not(target_os = "linux"))]
pub fn ignore_new_datagrams(_: &UdpSocket) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
