//! Clients' connections: accepting them, telling their protocol, and the loop over their requests.

mod accept;
mod connection;
pub mod descriptors;
mod http1;
mod http2;
mod limiter;
mod signal;

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Listener;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use accept::{BACKLOG, accept};
pub use limiter::ConnectionLimiter;
pub use signal::Signal;

use crate::state::Engine;

/// When accepting stops, a client that has been idle for less may be about to send a request.
const STOP_GRACE: Duration = Duration::from_millis(500);
/// How long input is discarded before a connection is closed, so that a reply is not lost to a reset.
const LINGER: Duration = Duration::from_secs(2);

/// The state that the connections of one listener share.
pub struct ListenerContext {
    pub engine: Arc<Engine>,
    pub listener: Listener,
    pub limiter: Arc<ConnectionLimiter>,
    /// Has HTTP/2 clients told to go elsewhere. It may come well before accepting stops.
    pub goaway: Arc<Signal>,
    pub stop_accepting: Arc<Signal>,
    /// A connection's task shares this from the moment of `accept`, before it can count itself.
    /// So once every token is gone, so is every connection.
    pub alive: TaskTrackerToken,
}
