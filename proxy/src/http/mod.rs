//! The HTTP data plane, on Pingora.

mod client;
mod connector;
mod exchange;
mod headers;
mod proxy;
mod reply;
mod screen;
mod url;

pub use proxy::Proxy;
