//! One client's connection: whether it is let in, its protocol, and the loop over HTTP/1 requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::BytesMut;
use pingora_core::apps::{HttpServerApp, ServerApp};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v1::server::HttpSession;
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{ALPN, Stream};
use pingora_core::server::ShutdownWatch;
use pingora_proxy::HttpProxy;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Proxy;
use super::cork::Cork;
use super::head::{self, HeadLimits, NoHead};
use super::http2::PREFACE_HEAD;
use super::reply::{Refusal, Reply};
use crate::control::Published;
use crate::tcp::{Door, Passage};
use crate::tls::Tls;

/// When accepting stops, a client that has been idle for less may be about to send a request.
const PARTING_GRACE: Duration = Duration::from_millis(500);
/// Closing with unread input resets the connection, which can destroy a refusal on its way.
const LINGER: Duration = Duration::from_secs(1);
const MAX_LINGERING: usize = 64;

/// Why a connection was closed before a request could be read from it.
#[derive(Debug, Clone, Copy)]
enum Reason {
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

struct Admitted<'a>(&'a Gate);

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

    fn admit(&self, limit: usize) -> Option<Admitted<'_>> {
        let before = self.open.fetch_add(1, Ordering::Relaxed);
        let admitted = Admitted(self);
        (before < limit.min(self.capacity)).then_some(admitted)
    }

    fn count(&self, reason: Reason) {
        self.refused[reason as usize].fetch_add(1, Ordering::Relaxed);
    }

    async fn refuse(&self, mut stream: Stream, reason: Reason) {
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

/// Serves the connections of one listener.
#[derive(Clone)]
pub struct Connection {
    pub http: Arc<HttpProxy<Proxy>>,
    pub door: Door,
    pub published: Arc<Published>,
    pub gate: Arc<Gate>,
    pub tls: Option<Arc<Tls>>,
    /// Cancelled by the stop signal, which may come well before accepting stops.
    pub parting: CancellationToken,
    /// A connection's task shares this from the moment of `accept`, before it can count itself.
    /// So once every token is gone, so is every connection.
    pub _alive: TaskTrackerToken,
}

/// `cleanup` is not passed on to Pingora's proxy, which would drop requests that are just arriving.
#[async_trait]
impl ServerApp for Connection {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        stopped: &ShutdownWatch,
    ) -> Option<Stream> {
        let limit = self.published.load().config.limits.connections;
        match self.gate.admit(limit.get()) {
            Some(_admitted) => self.serve(stream, stopped).await,
            // An answer would cost a handshake, just when there is no room for one.
            None if self.tls.is_some() || self.door.listener.tcp => {
                self.gate.count(Reason::Connections);
            }
            None => self.gate.refuse(stream, Reason::Connections).await,
        }
        None
    }
}

/// Ends the wait for a request, once accepting has stopped.
pub(super) async fn dismissed(stopped: &mut ShutdownWatch, idle_since: Instant) {
    let _ = stopped.wait_for(|stopped| *stopped).await;
    sleep_until(idle_since + PARTING_GRACE).await;
}

fn bare_socket(stream: Stream) -> Option<Box<Socket>> {
    let inner = stream.into_any().downcast::<Cork>().ok()?.into_inner()?;
    inner.into_any().downcast().ok()
}

impl Connection {
    async fn serve(&self, mut stream: Stream, stopped: &ShutdownWatch) {
        if self.door.has_work() {
            let Ok(socket) = stream.into_any().downcast::<Socket>() else {
                return;
            };
            stream = match Box::pin(self.door.enter(socket)).await {
                Passage::Http(socket) => socket,
                Passage::Done => return,
                Passage::BadProxyHeader => return self.gate.count(Reason::ProxyProtocol),
            };
        }
        match &self.tls {
            Some(tls) => Box::pin(self.serve_tls(tls, stream, stopped)).await,
            None => self.serve_http1(stream, stopped.clone()).await,
        }
    }

    async fn serve_tls(&self, tls: &Tls, stream: Stream, stopped: &ShutdownWatch) {
        let deadline = self.published.load().config.limits.header_timeout;
        let Ok(Some(stream)) = timeout(deadline, Box::pin(tls.handshake(stream, true))).await
        else {
            return self.gate.count(Reason::TlsHandshake);
        };
        match stream.selected_alpn_proto() {
            Some(ALPN::H2) => Box::pin(self.serve_http2(stream, stopped)).await,
            _ => self.serve_http1(stream, stopped.clone()).await,
        }
    }

    async fn serve_http1(&self, stream: Stream, mut stopped: ShutdownWatch) {
        let mut stream: Stream = Box::new(Cork::new(stream));
        let mut may_be_http2 = self.published.load().config.traffic.h2c;
        let reason = loop {
            let limits = HeadLimits::from(&self.published.load().config.limits);
            let dismissed = dismissed(&mut stopped, Instant::now());
            let head = match head::read(&mut stream, limits, dismissed).await {
                Ok(head) => head,
                Err(NoHead::Absent) => return,
                Err(NoHead::TooSlow) => break Reason::HeaderTimeout,
                Err(NoHead::TooLarge) => break Reason::HeaderSize,
                Err(NoHead::NotHttp) => break Reason::NotHttp,
            };
            if std::mem::take(&mut may_be_http2) && head.starts_with(PREFACE_HEAD) {
                // Over TLS, only ALPN chooses HTTP/2.
                let Some(mut socket) = bare_socket(stream) else {
                    return;
                };
                socket.rewind(&head);
                return Box::pin(self.serve_http2(socket, &stopped)).await;
            }
            let exchange = self
                .http
                .process_new_http(self.session(stream, head), &stopped);
            let Some(reusable) = exchange.await else {
                return;
            };
            (stream, _) = reusable.consume();
        };
        self.gate.refuse(stream, reason).await;
    }

    fn session(&self, stream: Stream, head: BytesMut) -> ServerSession {
        let limits = &self.published.load().config.limits;
        let mut session = ServerSession::new_http1(stream);
        session.set_pipelined_prefix(head);
        session.set_read_timeout(Some(limits.read_timeout));
        session.set_write_timeout(Some(limits.write_timeout));
        session.set_total_drain_timeout(Some(limits.read_timeout));
        session
    }
}
