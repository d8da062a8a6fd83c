//! HTTP/3 connections and streams from clients.
//!
//! quinn implements QUIC, and the `h3` crate runs the control streams and decodes requests.
//! `quic.rs` joins the two, `connection.rs` yields the request streams, and `stream.rs` adapts each
//! to [`Downstream`](super::Downstream).

mod connection;
mod quic;
mod stream;

pub use connection::{Accepted, Http3Connection};
pub use quic::error_code;
pub use stream::Http3Downstream;
