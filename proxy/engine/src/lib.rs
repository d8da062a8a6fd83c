//! tagway's data plane: from a client's connection to an instance and back.
//!
//! **This crate is internal to tagway.** Its items change without notice.
//!
//! To follow a request, read `listener/http1.rs`, `http/serve.rs`, `exchange.rs` and `http/relay.rs`.
//! A module imports only those that are declared above it here, and a test holds that.

pub mod telemetry;

mod transport;

pub mod tls;

mod client;

mod headers;

mod reply;

mod url;

pub mod filters;

pub mod upstream;

pub mod routing;

pub mod state;

mod exchange;

mod tcp;

mod http;

pub mod listener;
