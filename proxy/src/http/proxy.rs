//! One request's way through Pingora's hooks, in the order in which they run.
//!
//! Most requests end in the first, which hands them to the fast path. The rest of the hooks are the
//! general path. Both take their decisions from `steps.rs`.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use pingora_core::modules::http::HttpModules;
use pingora_core::protocols::Digest;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};
use tagway_config::Listener;
use tagway_discovery::Feed;

use super::draft::Draft;
use super::exchange::Exchange;
use super::reply::{Refusal, Reply};
use super::steps::{CLOSED_BY_US, NOT_PICKED, final_status};
use super::{Credentials, fast, grpc};
use crate::acme::Challenges;
use crate::control::Published;
use crate::telemetry::{AccessLog, Counters};

/// nginx's code for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;

/// The proxy of one listener.
pub struct Proxy {
    pub listener: Listener,
    pub tls_listeners: Vec<Listener>,
    pub published: Arc<Published>,
    pub feed: Feed,
    pub unrouted: Arc<Counters>,
    pub general_attempts: Arc<AtomicU64>,
    pub access_log: Option<Arc<AccessLog>>,
    pub leaving: Arc<AtomicBool>,
    pub credentials: Credentials,
    pub challenges: Arc<Challenges>,
}

impl Proxy {
    /// Only a backstop for Pingora's loop: `Attempts` decides when to stop.
    pub const MAX_ATTEMPTS: usize = 1024;
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        Exchange::new(self.published.load().config.clone())
    }

    /// The default installs a compression module, which costs even when it is off.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        let Err(reply) = self.admit(session, exchange).await else {
            return fast::serve(self, session, exchange).await;
        };
        self.close_if_leaving(session);
        // Boxed, so that requests for an instance do not carry its state.
        Box::pin(self.answer(session, exchange, reply)).await?;
        Ok(true)
    }

    /// Runs again for each retry.
    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        if exchange.refusal.is_some() {
            self.pick_again(session, exchange).await?;
        }
        self.general_attempts.fetch_add(1, Ordering::Relaxed);
        let silence = self.begin_attempt(session, exchange);
        let peer = exchange.peer(silence, session.is_upgrade_req(), &self.credentials);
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
        self.after_failed_connect(exchange, error)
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
            self.prepare_request(session, draft, exchange)
        })
    }

    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        ended: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        self.check_body(session, ended, exchange)
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        self.prepare_response(session, response, exchange)
    }

    fn response_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        _: bool,
        exchange: &mut Exchange,
    ) -> Result<Option<Duration>> {
        if exchange.protocol().is_grpc() {
            super::http2::note_message(session.req_header());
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
        self.after_break(session, exchange, error, reused)
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        let refusal = exchange.refusal.or_else(|| Refusal::of(error));
        if let Some(refusal) = refusal.filter(|_| final_status(session).is_none()) {
            session.set_keepalive(None);
            // If this fails too, the client has gone.
            let _ = self.answer(session, exchange, refusal.into()).await;
        } else if grpc::is_call(session.req_header())
            && let Some(Ok((head, text))) = refusal.map(|refusal| Reply::from(refusal).render())
        {
            let _ = grpc::abort(session, &head, &text).await;
        }
        FailToProxy {
            error_code: final_status(session).unwrap_or(0),
            can_reuse_downstream: false,
        }
    }

    async fn logging(&self, session: &mut Session, error: Option<&Error>, exchange: &mut Exchange) {
        let status = final_status(session).unwrap_or(CLIENT_LEFT);
        self.account_for(session, exchange, status);
        if error.is_none()
            && exchange
                .picked()
                .is_some_and(|picked| picked.lease.has_outcome())
        {
            exchange.filters.on_served(self, session, exchange);
        }
        if let Some(error) = error {
            tracing::debug!(id = ?exchange.id, status, cause = error.etype().as_str(), "request failed");
        }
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
