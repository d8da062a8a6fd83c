//! Counts clients' connections, and turns away those that cannot be served.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use pingora_core::protocols::Stream;
use pingora_core::protocols::http::v1::server::HttpSession;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::reply::{Refusal, Reply};

/// Closing with unread input resets the connection, which can destroy a refusal on its way.
const LINGER: Duration = Duration::from_secs(1);
const MAX_LINGERING: usize = 64;

/// Why a connection was closed before a request could be read from it.
#[derive(Debug, Clone, Copy)]
pub(super) enum Reason {
    Connections,
    HeaderSize,
    HeaderTimeout,
    NotHttp,
    TlsHandshake,
    ProxyProtocol,
}

impl Reason {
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

    fn refusal(self) -> Refusal {
        match self {
            Self::Connections => Refusal::TOO_MANY_CONNECTIONS,
            Self::HeaderSize => Refusal::HEAD_TOO_LARGE,
            Self::HeaderTimeout => Refusal::HEAD_TOO_SLOW,
            Self::NotHttp | Self::TlsHandshake | Self::ProxyProtocol => Refusal::NOT_HTTP,
        }
    }
}

/// Counts the connections of all listeners.
#[derive(Debug)]
pub struct Gate {
    /// How many the limit on open files leaves room for.
    capacity: usize,
    open: AtomicUsize,
    lingering: Semaphore,
    refused: [AtomicU64; Reason::ALL.len()],
}

pub(super) struct Admitted<'a>(&'a Gate);

impl Drop for Admitted<'_> {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Gate {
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
    pub fn refused(&self) -> [(&'static str, u64); Reason::ALL.len()] {
        let count = |reason| self.refused[reason as usize].load(Ordering::Relaxed);
        Reason::ALL.map(|reason| (reason.label(), count(reason)))
    }

    pub(super) fn admit(&self, limit: usize) -> Option<Admitted<'_>> {
        let before = self.open.fetch_add(1, Ordering::Relaxed);
        let admitted = Admitted(self);
        (before < limit.min(self.capacity)).then_some(admitted)
    }

    pub(super) fn count(&self, reason: Reason) {
        self.refused[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    pub(super) async fn refuse(&self, mut stream: Stream, reason: Reason) {
        self.count(reason);
        let answer = async {
            let lingering = self.lingering.try_acquire().ok();
            // Clients take a reply that comes before their request for a broken connection.
            if matches!(reason, Reason::Connections) && lingering.is_some() {
                let _ = timeout(LINGER / 2, stream.read_u8()).await;
            }
            let (head, body) = Reply::from(reason.refusal()).render().ok()?;
            let mut session = HttpSession::new(stream);
            session.write_response_header(Box::new(head)).await.ok()?;
            session.write_body(&body).await.ok()?;
            let mut stream = session.into_inner();
            AsyncWriteExt::shutdown(&mut stream).await.ok()?;
            let _lingering = lingering?;
            let mut nowhere = tokio::io::sink();
            tokio::io::copy(&mut stream, &mut nowhere).await.ok()
        };
        // Boxed, so that idle connections do not carry its size. A failure means the client left.
        let _ = Box::pin(timeout(LINGER, answer)).await;
    }
}
