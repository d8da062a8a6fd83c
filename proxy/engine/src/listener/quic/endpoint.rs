//! Creates the QUIC endpoint on a listener's UDP socket.

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;

use quinn::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};

/// The endpoint's tasks run on the current runtime.
pub fn create(socket: UdpSocket, config: ServerConfig) -> io::Result<Endpoint> {
    let runtime = Arc::new(TokioRuntime);
    Endpoint::new(EndpointConfig::default(), Some(config), socket, runtime)
}
