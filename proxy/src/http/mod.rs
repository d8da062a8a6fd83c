//! The HTTP data plane, on Pingora.

mod account;
mod acme;
mod client;
mod connection;
mod connector;
mod cork;
mod credentials;
mod draft;
mod exchange;
mod failure;
mod fast;
mod filters;
mod gate;
mod general;
mod grpc;
mod handshake;
mod head;
mod headers;
mod http1;
mod http2;
mod https;
mod peer;
mod probe;
mod proxy;
mod reply;
mod screen;
mod url;

pub use connection::Connection;
pub use credentials::Credentials;
pub use exchange::{Exchange, WAIT_FOR_FIRST_TABLE};
pub use filters::{Filters, http_client};
pub use gate::Gate;
pub use general::GeneralPath;
pub use headers::POOL as POOL_HEADER;
/// A connection to an instance.
pub use pingora_core::protocols::Stream as Link;
pub use probe::{GRPC_HEALTH, RouteProber};
pub use proxy::Proxy;
