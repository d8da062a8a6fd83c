//! PostgreSQL's start of TLS: the client asks first, and sends its ClientHello only after a yes.
//!
//! To learn the server name, tagway says yes itself. If it then passes TLS through, it repeats the
//! question to the instance.

use std::future::poll_fn;
use std::io;

use bytes::Bytes;

use crate::routing::{Request, Table};
use crate::transport::BufferedIo;

/// Each request is its length, 8, and then its code: 80877103 and 80877104.
pub const SSL_REQUEST: &[u8] = &[0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
pub const GSSENC_REQUEST: &[u8] = &[0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
pub const YES: u8 = b'S';
pub const NO: u8 = b'N';

/// The requests that tagway answers itself.
#[derive(Clone, Copy)]
pub struct Answers {
    pub accepts_tls: bool,
    /// GSSAPI encryption carries no server name. A client that is refused it asks for TLS next.
    pub declines_gss: bool,
}

impl Answers {
    /// A route that takes `connection` with no TLS leaves the answers to its instance, which may
    /// have no TLS at all. But Traefik's routers for TLS come first, as they do in Traefik.
    pub fn of(table: &Table, connection: &Request<'_>) -> Self {
        let needs_name = table.find(connection).is_none();
        Self {
            accepts_tls: needs_name || table.has_tls_routers(connection.listener),
            declines_gss: needs_name,
        }
    }
}

/// Sends the instance an `SSLRequest`, and consumes its yes.
pub async fn ask_for_tls(instance: &mut BufferedIo) -> io::Result<()> {
    instance.output.push(Bytes::from_static(SSL_REQUEST));
    poll_fn(|cx| instance.poll_flush(cx)).await?;
    poll_fn(|cx| instance.poll_fill(cx)).await?;
    if instance.input[..] != [YES] {
        return Err(io::Error::other("the instance has no TLS"));
    }
    instance.input.clear();
    Ok(())
}
