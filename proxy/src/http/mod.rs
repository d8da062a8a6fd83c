//! The HTTP data plane, on Pingora.

mod client;
mod headers;
mod proxy;
mod reply;
mod url;

pub use proxy::Proxy;
