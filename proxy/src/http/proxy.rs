//! One request's way through Pingora's hooks, in the order in which they run.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use pingora_core::modules::http::HttpModules;
use pingora_core::protocols::Digest;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorSource, ErrorType, OkOrErr, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};
use tagway_config::{Forwarding, Listener};
use tagway_discovery::Feed;

use super::client::Client;
use super::exchange::Exchange;
use super::filters::Chain;
use super::reply::{Refusal, Reply};
use super::screen::screen;
use super::{Credentials, acme, grpc, headers, https, peer, url};
use crate::acme::Challenges;
use crate::control::Published;
use crate::telemetry::{AccessLog, Counters};
use crate::upstream::{Failure, Outcome};

/// nginx's code for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;
/// We closed a pooled connection, as its instance left, just when a request took it.
const CLOSED_BY_US: ErrorType = ErrorType::Custom("closed by us");

/// The proxy of one listener.
pub struct Proxy {
    pub listener: Listener,
    pub tls_listeners: Vec<Listener>,
    pub published: Arc<Published>,
    pub feed: Feed,
    pub unrouted: Arc<Counters>,
    pub access_log: Option<Arc<AccessLog>>,
    pub leaving: Arc<AtomicBool>,
    pub credentials: Credentials,
    pub challenges: Arc<Challenges>,
}

impl Proxy {
    /// Only a backstop for Pingora's loop: `Attempts` decides when to stop.
    pub const MAX_ATTEMPTS: usize = 1024;

    pub(super) fn describe_client(
        &self,
        request: &mut RequestHeader,
        exchange: &Exchange,
    ) -> Result<()> {
        headers::add_forwarded(request, &exchange.client, &self.listener)?;
        request.insert_header(headers::REQUEST_ID, &exchange.id)
    }

    pub(super) fn prepare_for_instance(
        &self,
        request: &mut RequestHeader,
        exchange: &Exchange,
        forwarding: &Forwarding,
    ) -> Result<()> {
        self.describe_client(request, exchange)?;
        headers::apply_forwarding(request, forwarding)?;
        exchange.filters.on_forward(request)
    }

    /// Sends a reply of our own, with what is added to an instance's too.
    async fn answer(&self, session: &mut Session, exchange: &Exchange, reply: Reply) -> Result<()> {
        let reply = match self.listener.tls {
            true => reply.edited(|head| https::add_hsts(head, &exchange.config.tls)),
            false => reply,
        };
        let reply = (exchange.filters).on_reply(session.req_header(), exchange, reply);
        reply.send(session, &exchange.id).await
    }

    /// Call just before a response is written: shutdown may have begun since its request came.
    fn close_if_leaving(&self, session: &mut Session) {
        if self.leaving.load(Ordering::Relaxed) {
            session.set_keepalive(None);
        }
    }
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
        let peer = session.client_addr().and_then(|address| address.as_inet());
        let peer = peer.map_or(exchange.client.peer, |address| address.ip());
        let (received, traffic) = (&session.req_header().headers, &exchange.config.traffic);
        exchange.client = Client::identify(peer, received, &traffic.trusted_proxies);
        exchange.id = headers::request_id(received, &exchange.client);
        exchange.by_https = https::was_used(&self.listener, &exchange.client, session.req_header());
        if headers::asks_to_close(received) {
            session.set_keepalive(None);
        }
        let accepted = screen(session, &exchange.config.limits)
            .and_then(|()| url::normalize(session.req_header_mut(), traffic.merge_slashes));
        let routed = match accepted {
            Ok(())
                if let Some(reply) =
                    acme::answer(self, &exchange.config, session.req_header()).await =>
            {
                Err(reply)
            }
            Ok(()) if let Some(reply) = https::redirect(self, exchange, session.req_header()) => {
                Chain::enter(self, session, exchange, true)
                    .await
                    .and(Err(reply))
            }
            Ok(()) => {
                let routed = exchange.route(self, session.req_header()).await;
                // A guard comes first, even where the route has only a refusal or a redirect to give.
                Chain::enter(self, session, exchange, false)
                    .await
                    .and(routed)
            }
            Err(refusal) => {
                session.set_keepalive(None);
                Err(refusal.into())
            }
        };
        match routed {
            Ok(()) => Ok(false),
            Err(reply) => {
                self.close_if_leaving(session);
                self.answer(session, exchange, reply).await.map(|()| true)
            }
        }
    }

    /// Runs again for each retry.
    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        if exchange.refusal.is_some() {
            let failed = exchange
                .dispatch
                .as_ref()
                .map(|failed| failed.counters.clone());
            let routed = exchange.route(self, session.req_header()).await.is_ok();
            if !routed
                || !exchange
                    .dispatch
                    .iter()
                    .all(|next| exchange.filters.has_met_guards_of(next))
            {
                return Error::e_explain(
                    ErrorType::InternalError,
                    "no further attempt is possible",
                );
            }
            exchange.refusal = None;
            failed.inspect(|counters| counters.retries.add(1));
            exchange.progress.retries += 1;
        }
        exchange.observe();
        if self.access_log.is_some() {
            exchange.note_attempt();
        }
        let mut timeout = exchange.timeout();
        if session.is_upgrade_req() || accepts_events(session.req_header()) {
            timeout = timeout.max(exchange.config.limits.stream_timeout);
            session.set_read_timeout(Some(timeout));
        }
        let peer = exchange.peer(timeout, session.is_upgrade_req(), &self.credentials);
        peer.map(Box::new)
            .or_err(ErrorType::InternalError, "no instance was picked")
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        peer: &HttpPeer,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        exchange.refusal = Refusal::of(&error);
        let our_fault = error.etype == ErrorType::SocketError;
        if !our_fault
            && exchange.record(Outcome::Unreachable)
            && error.etype == ErrorType::ConnectRefused
            && let (Some(dispatch), Some(address)) = (&exchange.dispatch, peer._address.as_inet())
        {
            self.feed.refused(&dispatch.target.service, *address);
        }
        error.set_retry(!our_fault && exchange.may_retry(Failure::Unreachable, true));
        error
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
        let picked = exchange
            .picked()
            .or_err(ErrorType::InternalError, "no instance was picked")?;
        self.prepare_for_instance(request, exchange, &picked.spec.forwarding)?;
        https::add_client_certificate(request, session)?;
        peer::complete_for_http2(request, picked)
    }

    /// The session's count, unlike one of ours, does not grow when a retry replays the body.
    async fn request_body_filter(
        &self,
        session: &mut Session,
        _: &mut Option<Bytes>,
        ended: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        super::http2::note_body(session.req_header(), ended);
        if session.body_bytes_read() as u64 > exchange.body_limit && !session.was_upgraded() {
            exchange.refusal = Some(Refusal::BODY_TOO_LARGE);
            return Err(Error::new_down(ErrorType::HTTPStatus(413)));
        }
        Ok(())
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        match response.status.as_u16() {
            100 | 102..200 => {}
            status => {
                exchange.progress.head = Some(exchange.started.elapsed());
                exchange.record(match status {
                    500.. => Outcome::Failed,
                    _ => Outcome::Served,
                });
                grpc::note_status(&response.headers, exchange);
            }
        }
        self.close_if_leaving(session);
        if self.listener.tls {
            https::add_hsts(response, &exchange.config.tls)?;
        }
        headers::remove_hop_by_hop(response, session.req_header().version);
        exchange
            .filters
            .on_response(session.req_header(), exchange, response)?;
        response.insert_header(headers::REQUEST_ID, &exchange.id)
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

    /// Pingora's loop checks neither that the body is still at hand nor that no reply has begun.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<Error>,
        exchange: &mut Exchange,
        reused: bool,
    ) -> Box<Error> {
        use ErrorType::{ConnectionClosed, ReadError, WriteError};
        let mut retry = error.etype == CLOSED_BY_US;
        if error.esource == ErrorSource::Upstream {
            exchange.refusal = Refusal::of(&error);
            if peer::was_not_processed(&error) && final_status(session).is_none() {
                // Counted as a stale connection: the same instance may well take it on a new one.
                let at_hand = !session.retry_buffer_truncated();
                error.set_retry(exchange.may_retry(Failure::Broken { reused: true }, at_hand));
                return error;
            }
            if !retry {
                exchange.record(Outcome::Failed);
            }
            if matches!(error.etype, ConnectionClosed | ReadError | WriteError) {
                exchange
                    .picked()
                    .inspect(|picked| picked.lease.endpoint().note_break(Instant::now()));
                let replayable = session.req_header().method.is_idempotent()
                    && !session.retry_buffer_truncated()
                    && final_status(session).is_none();
                retry = exchange.may_retry(Failure::Broken { reused }, replayable);
            }
        }
        error.set_retry(retry);
        error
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

/// The status that the client has been sent, not counting interim ones such as 100.
fn final_status(session: &Session) -> Option<u16> {
    let status = grpc::meant_status(session.response_written()?).as_u16();
    (status >= 200 || status == 101).then_some(status)
}

pub(super) fn accepts_events(request: &RequestHeader) -> bool {
    (request.headers.get_all(http::header::ACCEPT).iter())
        .flat_map(|line| line.as_bytes().split(|byte| b",;".contains(byte)))
        .any(|kind| kind.trim_ascii().eq_ignore_ascii_case(b"text/event-stream"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_may_stand_anywhere_among_the_accepted_types() {
        let accepts = |types: &str| {
            let mut request = RequestHeader::build("GET", b"/", None).unwrap();
            request.insert_header("accept", types).unwrap();
            accepts_events(&request)
        };
        assert!(accepts("text/event-stream"));
        assert!(accepts("application/json, Text/Event-Stream;q=0.9"));
        assert!(!accepts("text/html, */*"));
    }
}
