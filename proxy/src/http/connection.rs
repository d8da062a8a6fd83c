//! One client's connection: whether it is let in, its protocol, and the loop over HTTP/1 requests.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::BytesMut;
use futures::future::{FusedFuture, FutureExt};
use pingora_core::apps::{HttpServerApp, ServerApp};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::l4::stream::Stream as Socket;
use pingora_core::protocols::{ALPN, Stream};
use pingora_core::server::ShutdownWatch;
use pingora_proxy::HttpProxy;
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Proxy;
use super::cork::Cork;
use super::gate::{Gate, Reason};
use super::head::{self, HeadLimits, NoHead};
use super::http2::PREFACE_HEAD;
use crate::control::Published;
use crate::tcp::{Door, Passage};
use crate::tls::Tls;

/// When accepting stops, a client that has been idle for less may be about to send a request.
pub(super) const PARTING_GRACE: Duration = Duration::from_millis(500);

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

/// Ends the wait for a request: after the idle timeout, or soon after accepting has stopped.
/// The timer and the signal last as long as the connection, since setting them up takes locks.
async fn given_up(mut alarm: Pin<&mut Sleep>, stop: Pin<&mut impl FusedFuture>, idle: Duration) {
    let since = Instant::now();
    if !stop.is_terminated() {
        alarm.as_mut().reset(since + idle);
        tokio::select! {
            biased;
            () = alarm.as_mut() => return,
            _ = stop => {}
        }
    }
    alarm.as_mut().reset(since + idle.min(PARTING_GRACE));
    alarm.await;
}

pub(super) async fn accepting_stopped(stopped: &ShutdownWatch) {
    let _ = stopped.clone().wait_for(|stopped| *stopped).await;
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
            None => self.serve_http1(stream, stopped).await,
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
            _ => self.serve_http1(stream, stopped).await,
        }
    }

    async fn serve_http1(&self, stream: Stream, stopped: &ShutdownWatch) {
        let mut stream: Stream = Box::new(Cork::new(stream));
        let mut may_be_http2 = self.published.load().config.traffic.h2c;
        let (mut alarm, mut stop) = (
            pin!(sleep(Duration::ZERO)),
            pin!(accepting_stopped(stopped).fuse()),
        );
        let reason = loop {
            let (limits, idle) = {
                let limits = &self.published.load().config.limits;
                (HeadLimits::from(limits), limits.idle_timeout)
            };
            let given_up = given_up(alarm.as_mut(), stop.as_mut(), idle);
            let head = match head::read(&mut stream, limits, given_up).await {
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
                return Box::pin(self.serve_http2(socket, stopped)).await;
            }
            let exchange = self
                .http
                .process_new_http(self.session(stream, head), stopped);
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
