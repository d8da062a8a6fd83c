//! Connections below HTTP: the PROXY protocol, TCP routes, and tunnels.
//!
//! `listener/connection.rs` offers a new connection to [`serve_if_routed`] before it reads any
//! HTTP.

mod end_tls;
mod frames;
mod opening;
mod postgres;
pub mod proxy_protocol;
mod route;
mod tunnel;
mod websocket;

use std::net::SocketAddr;

use pingora_core::protocols::GetSocketDigest;
use pingora_core::protocols::l4::stream::Stream as Socket;

pub use route::{may_have_route, serve_if_routed, takes_hello};
pub use tunnel::tunnel;
pub use websocket::websocket;

/// The client's address, and the address that it connected to.
pub fn addresses(socket: &Socket) -> Option<(SocketAddr, SocketAddr)> {
    let digest = socket.get_socket_digest()?;
    Some((
        *digest.peer_addr()?.as_inet()?,
        *digest.local_addr()?.as_inet()?,
    ))
}

/// The client's IP address. Returns `None` if the client has already gone.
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
