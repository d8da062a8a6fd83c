//! Connections that are not read as HTTP, or not yet: the PROXY header, TCP routes, and tunnels.

mod hello;
pub mod proxy_protocol;
mod route;
mod tunnel;

use std::net::SocketAddr;

use pingora_core::protocols::GetSocketDigest;
use pingora_core::protocols::l4::stream::Stream as Socket;

pub use route::{may_have_route, serve_if_routed};
pub use tunnel::tunnel;

/// The client's address and the one that it called.
pub fn addresses(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    let digest = socket.get_socket_digest()?;
    Some((
        *digest.peer_addr()?.as_inet()?,
        *digest.local_addr()?.as_inet()?,
    ))
}

/// The client's address. `None` if it has gone already.
pub fn peer_address(socket: &Socket) -> Option<std::net::IpAddr> {
    Some(
        socket
            .get_socket_digest()?
            .peer_addr()?
            .as_inet()?
            .ip()
            .to_canonical(),
    )
}
