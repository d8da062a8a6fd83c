//! Counts clients' connections, and turns away those that cannot be served.

use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use http::Method;
use tagway_wire::h1::{Framing, encode_response};
use tagway_wire::name;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::reply::{ProxyError, Reply};
use crate::transport::BufferedIo;

/// For a refused client to send its request, and then to close.
const PATIENCE: Duration = Duration::from_millis(500);
/// Refused clients that are waited for. They take files that no limit counts.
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
    /// How many the limit on open files leaves room for.
    capacity: usize,
    open: AtomicUsize,
    lingering: Semaphore,
    refused: [AtomicU64; RejectReason::ALL.len()],
}

pub(super) struct Admitted<'a>(&'a ConnectionLimiter);

impl Drop for Admitted<'_> {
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
        }
    }

    pub fn open(&self) -> usize {
        self.open.load(Ordering::Relaxed)
    }

    /// By reason.
    pub fn refused(&self) -> [(&'static str, u64); RejectReason::ALL.len()] {
        let count = |reason| self.refused[reason as usize].load(Ordering::Relaxed);
        RejectReason::ALL.map(|reason| (reason.label(), count(reason)))
    }

    pub(super) fn admit(&self, limit: usize) -> Option<Admitted<'_>> {
        let before = self.open.fetch_add(1, Ordering::Relaxed);
        let admitted = Admitted(self);
        (before < limit.min(self.capacity)).then_some(admitted)
    }

    pub(super) fn count(&self, reason: RejectReason) {
        self.refused[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    /// Answers 503 to a plain HTTP client that was not admitted.
    pub(super) async fn answer_too_many(&self, mut io: BufferedIo) {
        let lingering = self.lingering.try_acquire().ok();
        if lingering.is_some() {
            // Clients take a reply that comes before their request for a broken connection.
            let _ = timeout(PATIENCE, poll_fn(|cx| io.poll_fill(cx))).await;
        }
        let Reply { mut head, body, .. } = ProxyError::TOO_MANY_CONNECTIONS.into();
        head.headers.set(name::CONNECTION, "close");
        encode_response(
            &head,
            &Method::GET,
            Framing::Length(body.len() as u64),
            io.output.tail(),
        );
        io.output.push(body);
        match lingering {
            Some(_permit) => io.linger(PATIENCE).await,
            None => io.close(PATIENCE).await,
        }
    }
}
