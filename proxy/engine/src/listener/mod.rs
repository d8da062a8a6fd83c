//! Client connections: accepting them, detecting their protocol, and reading their requests.
//!
//! The server calls [`accept()`] once for each listening socket. A connection passes through
//! `accept.rs`, `connection.rs`, and then `http1.rs` or `http2.rs`. For HTTP/3 the server calls
//! [`serve_quic`] with a UDP socket, and a connection passes through `quic/` and `http3.rs`.

mod accept;
mod connection;
pub mod descriptors;
mod http1;
mod http2;
mod http3;
mod limiter;
mod multiplexing;
mod quic;

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Listener;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use crate::transport::Signal;
pub use accept::{BACKLOG, accept};
pub use limiter::ConnectionLimiter;
pub use quic::serve_quic;

use crate::state::Engine;

/// The idle timeout once accepting has stopped. A client that has been idle for less may be about
/// to send a request.
const STOP_GRACE_PERIOD: Duration = Duration::from_millis(500);
/// How long input is discarded before a close, so that a TCP reset does not destroy the response.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);

/// The state that the connections of one listener share.
pub struct ListenerContext {
    pub engine: Arc<Engine>,
    pub listener: Listener,
    pub limiter: Arc<ConnectionLimiter>,
    /// Tells HTTP/2 and HTTP/3 connections to send a GOAWAY. This may fire well before accepting stops.
    pub goaway: Arc<Signal>,
    /// Ends the accept loop, and shortens the idle timeout to `STOP_GRACE_PERIOD`.
    pub stop_accepting: Arc<Signal>,
    /// Each connection's task holds this context from the moment it is accepted, before the limiter
    /// counts it. So once every token is dropped, every connection has ended.
    pub alive: TaskTrackerToken,
}
