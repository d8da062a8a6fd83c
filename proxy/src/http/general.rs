//! The general path: Pingora's proxy, which can relay any request. Its hooks stand in the order in
//! which they run.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use pingora_core::apps::HttpServerApp;
use pingora_core::modules::http::HttpModules;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::{Digest, Stream};
use pingora_core::server::ShutdownWatch;
use pingora_core::server::configuration::ServerConf;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, HttpProxy, ProxyHttp, ProxyWarnLogContext, Session};

use super::draft::Draft;
use super::failure::CLOSED_BY_US;
use super::proxy::{NOT_PICKED, final_status};
use super::{Exchange, Proxy, grpc, http2};

/// Only a backstop for Pingora's loop: `Attempts` decides when to stop.
const MAX_ATTEMPTS: usize = 1024;
/// Over all backends. Pingora's 128 would make a large catalog reconnect all the time.
const IDLE_UPSTREAM_CONNECTIONS: usize = 16_384;

tokio::task_local! {
    /// Pingora has no argument by which to give a request its context.
    static ADMITTED: Cell<Option<Box<Admitted>>>;
}

#[derive(Clone)]
pub struct GeneralPath(Arc<HttpProxy<Hooks>>);

struct Hooks(Arc<Proxy>);

/// What has been decided of a request that began on the fast path. No guard may count it twice.
pub struct Admitted {
    exchange: Exchange,
    /// As normalised and filtered, since Pingora parses an HTTP/1 request anew.
    head: RequestHeader,
    keeps_alive: bool,
}

impl Admitted {
    pub fn new(session: &ServerSession, exchange: Exchange) -> Box<Self> {
        Box::new(Self {
            exchange,
            head: session.req_header().clone(),
            keeps_alive: session.get_keepalive().is_some(),
        })
    }

    fn restore(self, session: &mut ServerSession, exchange: &mut Exchange) {
        (*exchange, *session.req_header_mut()) = (self.exchange, self.head);
        if !self.keeps_alive {
            session.set_keepalive(None);
        }
    }
}

impl GeneralPath {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        let settings = Arc::new(ServerConf {
            max_retries: MAX_ATTEMPTS,
            upstream_keepalive_pool_size: IDLE_UPSTREAM_CONNECTIONS,
            ..ServerConf::default()
        });
        Self(Arc::new(pingora_proxy::http_proxy(&settings, Hooks(proxy))))
    }

    /// Gives an HTTP/1 connection back if it can carry another request.
    pub fn serve<'a>(
        &'a self,
        session: ServerSession,
        admitted: Option<Box<Admitted>>,
        stopped: &'a ShutdownWatch,
    ) -> impl Future<Output = Option<Stream>> {
        let serving = ADMITTED.scope(
            Cell::new(admitted),
            self.0.process_new_http(session, stopped),
        );
        async { Some(serving.await?.consume().0) }
    }
}

#[async_trait]
impl ProxyHttp for Hooks {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        self.0.new_exchange()
    }

    /// The default installs a compression module, which costs even when it is off.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        if let Some(admitted) = ADMITTED.with(Cell::take) {
            admitted.restore(session, exchange);
        } else if let Err(reply) = self.0.admit(session, exchange).await {
            return self.0.answer(session, exchange, reply).await.map(|()| true);
        }
        if let Some(level) = exchange.compression {
            session.upstream_compression.adjust_level(level);
        }
        Ok(false)
    }

    /// Runs again for each retry.
    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        if exchange.refusal.is_some() {
            self.0.pick_again(session, exchange).await?;
        }
        self.0.general_attempts.fetch_add(1, Ordering::Relaxed);
        let silence = self.0.begin_attempt(session, exchange);
        let peer = exchange.peer(silence, session.is_upgrade_req(), &self.0.credentials);
        peer.map(Box::new)
            .or_err(ErrorType::InternalError, NOT_PICKED)
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        exchange: &mut Exchange,
        error: Box<Error>,
    ) -> Box<Error> {
        self.0.after_failed_connect(exchange, error)
    }

    async fn connected_to_upstream(
        &self,
        _: &mut Session,
        _: bool,
        peer: &HttpPeer,
        fd: RawFd,
        _: Option<&Digest>,
        exchange: &mut Exchange,
    ) -> Result<()> {
        exchange.progress.connected();
        match exchange.use_connection(peer, fd) {
            true => Ok(()),
            false => Err(Error::new_up(CLOSED_BY_US)),
        }
    }

    /// Runs after Pingora has removed hop-by-hop headers, so a client cannot nominate ours away.
    async fn upstream_request_filter(
        &self,
        session: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        Draft::apply(request, |draft| {
            self.0.prepare_request(session, draft, exchange)
        })
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        ended: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        self.0.check_body(session, ended, exchange)
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        self.0.prepare_response(session, response, exchange)
    }

    fn response_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        _: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<Duration>> {
        if exchange.protocol().is_grpc() {
            http2::note_message(session.req_header());
        }
        Ok(None)
    }

    fn upstream_response_trailer_filter(
        &self,
        _: &mut Session,
        trailers: &mut http::HeaderMap,
        exchange: &mut Exchange,
    ) -> Result<()> {
        grpc::note_status(trailers, exchange);
        Ok(())
    }

    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        error: Box<Error>,
        exchange: &mut Exchange,
        reused: bool,
    ) -> Box<Error> {
        self.0.after_break(session, exchange, error, reused)
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        self.0.report(session, exchange, error).await;
        FailToProxy {
            error_code: final_status(session).unwrap_or(0),
            can_reuse_downstream: false,
        }
    }

    async fn logging(&self, session: &mut Session, error: Option<&Error>, exchange: &mut Exchange) {
        self.0.conclude(session, exchange, error);
    }

    /// Pingora's own lines quote the URL, which may hold secrets, and log client faults as errors.
    fn suppress_error_log(&self, _: &Session, _: &Exchange, _: &Error) -> bool {
        true
    }

    fn suppress_proxy_warn_log(
        &self,
        _: &Session,
        _: &Exchange,
        _: &Error,
        _: ProxyWarnLogContext,
    ) -> bool {
        true
    }
}
