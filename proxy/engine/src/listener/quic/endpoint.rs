//! Creates the QUIC endpoint on a listener's UDP socket.

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;

use quinn::{Endpoint, EndpointConfig, ServerConfig, TokioRuntime};

use super::steering::SteeringSocket;
use crate::transport::Signal;

/// The endpoint's tasks run on the current runtime. Once `goaway` fires, it leaves new connections
/// to another process on the port, if there is one.
pub fn create(
    socket: UdpSocket,
    config: ServerConfig,
    goaway: Arc<Signal>,
) -> io::Result<Endpoint> {
    let socket = Arc::new(SteeringSocket::new(socket, goaway)?);
    let mut settings = EndpointConfig::default();
    settings.cid_generator(socket.connection_ids());
    Endpoint::new_with_abstract_socket(settings, Some(config), socket, Arc::new(TokioRuntime))
}
