//! Reads the name that a TLS client asks for, and leaves its bytes for whoever comes next.

use std::time::Duration;

use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

/// Many times the size of a post-quantum ClientHello.
const MAX_HELLO_LEN: usize = 32 << 10;
const READ_SIZE: usize = 4 << 10;

/// In lower case. `None` if the client names no server, or does not speak TLS.
pub async fn server_name(socket: &mut Socket, deadline: Duration) -> Option<String> {
    let mut read = Vec::new();
    let name = timeout(deadline, read_name(socket, &mut read)).await;
    socket.rewind(&read);
    name.ok()?
}

async fn read_name(socket: &mut Socket, read: &mut Vec<u8>) -> Option<String> {
    let mut parser = Acceptor::default();
    while read.len() < MAX_HELLO_LEN {
        let parsed = read.len();
        read.reserve(READ_SIZE);
        socket.read_buf(read).await.ok().filter(|len| *len > 0)?;
        let mut fresh = &read[parsed..];
        while !fresh.is_empty() {
            parser.read_tls(&mut fresh).ok().filter(|len| *len > 0)?;
            if let Some(accepted) = parser.accept().ok()? {
                return Some(accepted.client_hello().server_name()?.to_ascii_lowercase());
            }
        }
    }
    None
}
