//! The HTTP data plane, on Pingora.

mod client;
mod connection;
mod connector;
mod exchange;
mod handshake;
mod head;
mod headers;
mod http2;
mod peer;
mod proxy;
mod reply;
mod screen;
mod url;

pub use connection::{Connection, Gate};
pub use proxy::Proxy;
