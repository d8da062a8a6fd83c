//! Accepts QUIC connections on a TLS listener's UDP socket, and spawns a task for each.
//!
//! `connection.rs` admits a client and does its handshake, and `../http3.rs` then serves it.
//! `steering/` lets two processes serve one port while one replaces the other.

mod config;
mod connection;
mod endpoint;
mod steering;

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;
use std::time::Duration;

use h3::error::Code;
use quinn::{Endpoint, Incoming, ServerConfig};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::ListenerContext;
use crate::tls::QuicTls;
use crate::transport::error_code;

/// How many handshakes may run for addresses that could be forged. Further clients get a Retry,
/// which costs them a round trip and tagway no memory.
const MAX_UNVALIDATED_HANDSHAKES: usize = 64;
/// How long the packets that close the last connections get to leave before the process exits.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// The state that the QUIC connections of one listener share.
struct QuicListener {
    context: ListenerContext,
    tls: QuicTls,
    config: ServerConfig,
    unvalidated: Arc<Semaphore>,
    connections: TaskTracker,
}

/// Returns a future that serves HTTP/3 until `stop_accepting` has fired and every connection has
/// ended. Call this within the runtime that is to carry the traffic.
pub fn serve_quic(
    socket: UdpSocket,
    context: ListenerContext,
) -> io::Result<impl Future<Output = ()> + use<>> {
    let tls = QuicTls::new(context.engine.tls.clone()).map_err(io::Error::other)?;
    let config = config::server(&tls);
    let endpoint = endpoint::create(socket, config.clone(), context.goaway.clone())?;
    let listener = Arc::new(QuicListener {
        context,
        tls,
        config,
        unvalidated: Arc::new(Semaphore::new(MAX_UNVALIDATED_HANDSHAKES)),
        connections: TaskTracker::new(),
    });
    Ok(async move {
        tokio::select! {
            // Clients that are already waiting are served, as those in a TCP accept queue are.
            biased;
            () = listener.accept(&endpoint) => {}
            () = listener.context.stop_accepting.fired() => listener.drain(&endpoint).await,
        }
    })
}

impl QuicListener {
    /// Returns only if the socket fails.
    async fn accept(self: &Arc<Self>, endpoint: &Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            self.start(incoming);
        }
    }

    /// Spawns the connection's task, or first has the client prove its address.
    fn start(self: &Arc<Self>, incoming: Incoming) {
        let mut unvalidated = None;
        if !incoming.remote_address_validated() {
            unvalidated = self.unvalidated.clone().try_acquire_owned().ok();
            if unvalidated.is_none() {
                self.context.limiter.quic_retries.add(1);
                // This fails only for a client that has already had a Retry, which validates it.
                let _ = incoming.retry();
                return;
            }
        }
        let serving = connection::serve(self.clone(), incoming, unvalidated);
        self.connections.spawn(serving);
    }

    /// Waits for the connections to end, and refuses new ones so that their clients go elsewhere.
    /// New clients arrive here only if no other process on the port can take them.
    async fn drain(self: &Arc<Self>, endpoint: &Endpoint) {
        self.connections.close();
        let refuse = async {
            while let Some(incoming) = endpoint.accept().await {
                // A client that answers our Retry has a token that no other process can read.
                if incoming.may_retry() {
                    incoming.refuse();
                } else {
                    self.start(incoming);
                }
            }
        };
        // No kernel tells a QUIC client that the process has gone, so tagway does that just before.
        let drain_timeout = self.context.engine.config().traffic.drain_timeout;
        tokio::select! {
            () = refuse => {}
            () = self.connections.wait() => {}
            () = sleep(drain_timeout.saturating_sub(CLOSE_TIMEOUT)) => {
                let connections = self.connections.len();
                tracing::warn!(connections, "the drain timeout passed for HTTP/3");
            }
        }
        endpoint.close(error_code(Code::H3_NO_ERROR), b"");
        let _ = timeout(CLOSE_TIMEOUT, endpoint.wait_idle()).await;
    }
}
