//! Reads how a client opens a connection: with a TLS ClientHello, with PostgreSQL's request for TLS
//! and then a ClientHello, or otherwise.
//!
//! All bytes but the requests that tagway answers are put back on the socket, for tagway's own
//! handshake or for the instance.

use std::time::Duration;

use pingora_core::protocols::l4::stream::Stream as Socket;
use rustls::server::{Acceptor, ClientHello};
use tagway_wire::Headers;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::postgres::{self, Answers};
use crate::routing::Request;
use crate::tls::is_challenge;

/// Many times the size of a post-quantum ClientHello.
const MAX_HELLO_LEN: usize = 32 << 10;
const READ_SIZE: usize = 4 << 10;
/// The first byte of a TLS handshake record.
const HANDSHAKE: u8 = 0x16;
/// Bounds the work of matching. Real clients offer a handful of protocols.
const MAX_PROTOCOLS: usize = 64;

/// What a connection's first bytes say about its route.
#[derive(Default)]
pub struct Opening {
    pub is_tls: bool,
    /// Whether tagway has agreed to PostgreSQL's `SSLRequest`.
    pub is_postgres: bool,
    /// Whether the client is a CA that validates a TLS-ALPN-01 challenge.
    pub is_acme_challenge: bool,
    /// The server name in lower case. It is empty if the client names no server.
    pub server_name: String,
    /// A line of `alpn` for each protocol that the client offers.
    protocols: Headers,
}

impl Opening {
    /// Returns what is known once the opening is complete, or else after `limit`.
    pub async fn read(socket: &mut Socket, answers: Answers, limit: Duration) -> Self {
        let mut opening = Self::default();
        let mut reader = Reader {
            socket,
            read: Vec::new(),
        };
        let _ = timeout(limit, opening.read_from(&mut reader, answers)).await;
        reader.socket.rewind(&reader.read);
        opening
    }

    /// The opening of a connection that begins with `hello`.
    pub fn of_hello(hello: &ClientHello<'_>) -> Self {
        let mut opening = Self {
            is_tls: true,
            ..Self::default()
        };
        opening.set_hello(hello);
        opening
    }

    /// Adds the opening to the routing request for its connection.
    pub fn describe<'a>(&'a self, connection: Request<'a>) -> Request<'a> {
        Request {
            host: &self.server_name,
            https: self.is_tls,
            headers: &self.protocols,
            ..connection
        }
    }

    async fn read_from(&mut self, reader: &mut Reader<'_>, answers: Answers) -> Option<()> {
        if answers.declines_gss {
            reader
                .answer(postgres::GSSENC_REQUEST, postgres::NO)
                .await?;
        }
        if answers.accepts_tls {
            self.is_postgres = reader.answer(postgres::SSL_REQUEST, postgres::YES).await?;
        }
        self.is_tls = reader.begins_with(&[HANDSHAKE]).await?;
        let mut parser = Acceptor::default();
        let mut parsed = 0;
        while self.is_tls && parsed < MAX_HELLO_LEN {
            if parsed == reader.read.len() {
                reader.read_more().await?;
            }
            let taken = parser.read_tls(&mut &reader.read[parsed..]).ok();
            parsed += taken.filter(|taken| *taken > 0)?;
            if let Some(accepted) = parser.accept().ok()? {
                self.set_hello(&accepted.client_hello());
                break;
            }
        }
        Some(())
    }

    fn set_hello(&mut self, hello: &ClientHello<'_>) {
        let name = hello.server_name().unwrap_or_default();
        self.server_name = name.trim_end_matches('.').to_ascii_lowercase();
        self.is_acme_challenge = is_challenge(hello);
        let offered = hello.alpn().into_iter().flatten().take(MAX_PROTOCOLS);
        for protocol in offered.filter(|it| it.iter().all(u8::is_ascii_graphic)) {
            self.protocols.append("alpn", protocol);
        }
    }
}

/// A socket, and the bytes that have been read from it. Each method returns `None` if the
/// connection ends.
struct Reader<'s> {
    socket: &'s mut Socket,
    read: Vec<u8>,
}

impl Reader<'_> {
    async fn read_more(&mut self) -> Option<()> {
        self.read.reserve(READ_SIZE);
        let count = self.socket.read_buf(&mut self.read).await.ok()?;
        (count > 0).then_some(())
    }

    /// Waits for no more bytes than it takes to tell, since the client may expect a reply to them.
    async fn begins_with(&mut self, wanted: &[u8]) -> Option<bool> {
        while self.read.len() < wanted.len() && wanted.starts_with(&self.read) {
            self.read_more().await?;
        }
        Some(self.read.starts_with(wanted))
    }

    /// If `request` comes next, consumes it, sends `reply` and returns true.
    async fn answer(&mut self, request: &[u8], reply: u8) -> Option<bool> {
        if !self.begins_with(request).await? {
            return Some(false);
        }
        self.read.drain(..request.len());
        self.socket.write_all(&[reply]).await.ok()?;
        self.socket.flush().await.ok()?;
        Some(true)
    }
}
