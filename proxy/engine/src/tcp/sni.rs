//! Reads the server name (SNI) from a TLS ClientHello without consuming it.
//!
//! The bytes are put back on the socket, for tagway's own handshake or for the instance.

use std::time::Duration;

use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

/// Many times the size of a post-quantum ClientHello.
const MAX_HELLO_LEN: usize = 32 << 10;
const READ_SIZE: usize = 4 << 10;

/// The server name in lower case. Returns `None` if the client names no server, or does not speak
/// TLS.
pub async fn server_name(socket: &mut Socket, limit: Duration) -> Option<String> {
    let mut read = Vec::new();
    let name = timeout(limit, read_name(socket, &mut read)).await;
    socket.rewind(&read);
    name.ok()?
}

async fn read_name(socket: &mut Socket, read: &mut Vec<u8>) -> Option<String> {
    let mut parser = Acceptor::default();
    while read.len() < MAX_HELLO_LEN {
        let parsed = read.len();
        read.reserve(READ_SIZE);
        if socket.read_buf(read).await.ok()? == 0 {
            return None;
        }
        let mut fresh = &read[parsed..];
        while !fresh.is_empty() {
            if parser.read_tls(&mut fresh).ok()? == 0 {
                return None;
            }
            if let Some(accepted) = parser.accept().ok()? {
                return Some(accepted.client_hello().server_name()?.to_ascii_lowercase());
            }
        }
    }
    None
}
