//! Limits the number of client connections over all listeners.
//!
//! The limiter also counts the connections that were rejected before a request could be read, by
//! reason, for the metrics.

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use http::Method;
use tagway_wire::h1::{Framing, encode_response};
use tagway_wire::name;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::reply::{LocalReply, ProxyError};
use crate::telemetry::Count;
use crate::transport::BufferedIo;

/// How long a rejected client has to send its request, and again to close.
const REJECTED_CLIENT_TIMEOUT: Duration = Duration::from_millis(500);
/// How many rejected clients are waited for at once. They use descriptors that no limit counts.
const MAX_LINGERING: usize = 64;

/// Why a connection was closed before a request could be read from it.
#[derive(Debug, Clone, Copy)]
pub(super) enum RejectReason {
    Connections,
    HeaderSize,
    HeaderTimeout,
    NotHttp,
    TlsHandshake,
    ProxyProtocol,
}

impl RejectReason {
    const ALL: [Self; 6] = [
        Self::Connections,
        Self::HeaderSize,
        Self::HeaderTimeout,
        Self::NotHttp,
        Self::TlsHandshake,
        Self::ProxyProtocol,
    ];

    fn label(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::HeaderSize => "header_size",
            Self::HeaderTimeout => "header_timeout",
            Self::NotHttp => "not_http",
            Self::TlsHandshake => "tls_handshake",
            Self::ProxyProtocol => "proxy_protocol",
        }
    }
}

/// Counts the connections of all listeners.
#[derive(Debug)]
pub struct ConnectionLimiter {
    /// How many connections the limit on open files leaves room for.
    capacity: usize,
    open: AtomicUsize,
    lingering: Semaphore,
    refused: [AtomicU64; RejectReason::ALL.len()],
    /// The QUIC clients that were told to prove their address first.
    pub quic_retries: Count,
    /// The HTTP/3 requests that came after their connection's final GOAWAY.
    pub http3_rejections: Count,
}

/// Counts one connection as open until it is dropped.
pub(super) struct ConnectionPermit<'a>(&'a ConnectionLimiter);

impl Drop for ConnectionPermit<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl ConnectionLimiter {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            open: AtomicUsize::new(0),
            lingering: Semaphore::new(MAX_LINGERING),
            refused: Default::default(),
            quic_retries: Count::default(),
            http3_rejections: Count::default(),
        }
    }

    /// The number of open client connections.
    pub fn open(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    /// The number of rejected connections, by the metric's label for the reason.
    pub fn refused(&self) -> [(&'static str, u64); RejectReason::ALL.len()] {
        let count = |reason| self.refused[reason as usize].load(Ordering::Relaxed);
        RejectReason::ALL.map(|reason| (reason.label(), count(reason)))
    }

    /// Returns `None` if `limit` or the capacity is reached.
    pub(super) fn admit(&self, limit: usize) -> Option<ConnectionPermit<'_>> {
        let before = self.open.fetch_add(1, Ordering::Relaxed);
        let permit = ConnectionPermit(self);
        (before < limit.min(self.capacity)).then_some(permit)
    }

    pub(super) fn count_rejection(&self, reason: RejectReason) {
        self.refused[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// Sends a 503 to a plain HTTP client that is over the connection limit.
    pub(super) async fn reply_too_many_connections(&self, mut io: BufferedIo) {
        let lingering = self.lingering.try_acquire().ok();
        if lingering.is_some() {
            // Wait for the request: clients treat a response that precedes it as a broken
            // connection.
            let _ = timeout(REJECTED_CLIENT_TIMEOUT, poll_fn(|cx| io.poll_fill(cx))).await;
        }
        let LocalReply { mut head, body, .. } = ProxyError::TOO_MANY_CONNECTIONS.into();
        head.headers.set(name::CONNECTION, "close");
        encode_response(
            &head,
            &Method::GET,
            Framing::Length(body.len() as u64),
            io.output.tail(),
        );
        io.output.push(body);
        match lingering {
            Some(_permit) => io.linger(REJECTED_CLIENT_TIMEOUT).await,
            None => io.close(REJECTED_CLIENT_TIMEOUT).await,
        }
    }
}
