//! tagway's data plane: everything between a client's connection and an instance.
//!
//! **This crate is internal to tagway.** Its items change without notice.
//!
//! The control plane (`tagway-proxy`) builds routing tables and publishes them in a
//! [`state::RouteStore`]. The engine reads the newest table without a lock and serves requests.
//!
//! # The path of one request
//!
//! 1. `listener/accept.rs` accepts a connection. `listener/connection.rs` applies the connection
//!    limit, reads a PROXY header, hands TCP routes to `tcp/`, and does the TLS handshake.
//!    `listener/quic/` does the same for QUIC.
//! 2. `listener/http1.rs`, `http2.rs` or `http3.rs` reads a request head and calls `http::serve`.
//! 3. `http/serve.rs` runs the stages in order: validate, route, filter, forward, record.
//! 4. `exchange/` holds the request's state. It gets a route, a pool and an instance from
//!    `routing/`, gets a connection from `upstream/`, and decides on retries.
//! 5. `http/relay/` runs one attempt: it streams the request upstream and the response downstream.
//! 6. `http/record.rs` updates the metrics and writes the access log.
//!
//! # Terms
//!
//! - *Downstream* is the client's side and *upstream* is the instance's side, as in Envoy.
//! - An *instance* is one registration of a service, and an *endpoint* is its live state here.
//! - An *exchange* is one request, TCP connection or UDP flow. It makes one *attempt*, or more if
//!   it retries.
//! - A *head* is a request or status line with its headers.
//! - A *guard* is a filter that decides who may pass, such as authentication or a rate limit.
//! - A *local reply* is a response that tagway writes itself.
//!
//! A module imports only the modules that are declared above it here. A test enforces that.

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

pub mod udp;
