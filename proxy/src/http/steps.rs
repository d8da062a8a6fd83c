//! What is decided at each step of a request, whichever path moves its bytes.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pingora_core::{Error, ErrorSource, ErrorType, OkOrErr, Result};
use pingora_http::ResponseHeader;
use pingora_proxy::Session;
use tagway_config::Forwarding;

use super::client::Client;
use super::draft::Draft;
use super::filters::Chain;
use super::reply::{Refusal, Reply};
use super::screen::screen;
use super::{Exchange, Proxy, acme, grpc, headers, http2, https, peer, url};
use crate::upstream::{Failure, Outcome};

/// We closed a pooled connection, as its instance left, just when a request took it.
pub const CLOSED_BY_US: ErrorType = ErrorType::Custom("closed by us");
pub const NOT_PICKED: &str = "no instance was picked";

impl Proxy {
    /// Checks and routes a request, and runs its filters. An error is the reply to send instead.
    pub(super) async fn admit(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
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
        if let Err(refusal) = accepted {
            session.set_keepalive(None);
            return Err(refusal.into());
        }
        if let Some(reply) = acme::answer(self, &exchange.config, session.req_header()).await {
            return Err(reply);
        }
        let redirect = https::redirect(self, exchange, session.req_header());
        let redirecting = redirect.is_some();
        let routed = match redirect {
            Some(reply) => Err(reply),
            None => exchange.route(self, session.req_header()).await,
        };
        // A guard comes first, even where there is only a refusal or a redirect to give.
        Chain::enter(self, session, exchange, redirecting).await?;
        routed
    }

    /// Finds the instance for a retry.
    pub(super) async fn pick_again(
        &self,
        session: &Session,
        exchange: &mut Exchange,
    ) -> Result<()> {
        let failed = exchange
            .dispatch
            .as_ref()
            .map(|failed| failed.counters.clone());
        let routed = exchange.route(self, session.req_header()).await.is_ok();
        if !routed
            || !(exchange.dispatch.iter()).all(|next| exchange.filters.has_met_guards_of(next))
        {
            return Error::e_explain(ErrorType::InternalError, "no further attempt is possible");
        }
        exchange.refusal = None;
        failed.inspect(|counters| counters.retries.add(1));
        exchange.progress.retries += 1;
        Ok(())
    }

    /// Returns the longest silence allowed from the instance.
    pub(super) fn begin_attempt(&self, session: &mut Session, exchange: &mut Exchange) -> Duration {
        exchange.observe();
        if self.access_log.is_some() {
            exchange.note_attempt();
        }
        let mut silence = exchange.timeout();
        if session.is_upgrade_req() || headers::accepts_events(session.req_header()) {
            silence = silence.max(exchange.config.limits.stream_timeout);
            session.set_read_timeout(Some(silence));
        }
        silence
    }

    /// The error that comes back says whether to retry.
    pub(super) fn after_failed_connect(
        &self,
        exchange: &mut Exchange,
        mut error: Box<Error>,
    ) -> Box<Error> {
        exchange.refusal = Refusal::of(&error);
        let our_fault = error.etype == ErrorType::SocketError;
        if !our_fault
            && exchange.record(Outcome::Unreachable)
            && error.etype == ErrorType::ConnectRefused
            && let (Some(dispatch), Some(picked)) = (&exchange.dispatch, exchange.picked())
        {
            let address = picked.lease.endpoint().key.address;
            self.feed.refused(&dispatch.target.service, address);
        }
        error.set_retry(!our_fault && exchange.may_retry(Failure::Unreachable, true));
        error
    }

    /// Call once hop-by-hop headers are gone, so that a client cannot nominate ours away.
    pub(super) fn prepare_request(
        &self,
        session: &Session,
        request: &mut Draft,
        exchange: &Exchange,
    ) -> Result<()> {
        let picked = exchange
            .picked()
            .or_err(ErrorType::InternalError, NOT_PICKED)?;
        self.prepare_for_instance(request, exchange, &picked.spec.forwarding)?;
        https::add_client_certificate(request, session)?;
        peer::complete_for_http2(request, picked)
    }

    pub(super) fn prepare_for_instance(
        &self,
        request: &mut Draft,
        exchange: &Exchange,
        forwarding: &Forwarding,
    ) -> Result<()> {
        self.describe_client(request, exchange)?;
        headers::apply_forwarding(request, forwarding)?;
        exchange.filters.on_forward(request)
    }

    pub(super) fn describe_client(&self, request: &mut Draft, exchange: &Exchange) -> Result<()> {
        headers::add_forwarded(request, &exchange.client, &self.listener)?;
        request.set(headers::REQUEST_ID, &exchange.id)
    }

    /// Call for each piece. The session's count does not grow when a retry replays the body.
    pub(super) fn check_body(
        &self,
        session: &Session,
        ended: bool,
        exchange: &mut Exchange,
    ) -> Result<()> {
        http2::note_body(session.req_header(), ended);
        if session.body_bytes_read() as u64 > exchange.body_limit && !session.was_upgraded() {
            exchange.refusal = Some(Refusal::BODY_TOO_LARGE);
            return Err(Error::new_down(ErrorType::HTTPStatus(413)));
        }
        Ok(())
    }

    pub(super) fn prepare_response(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        match response.status.as_u16() {
            100 | 102..200 => {}
            // What follows would pass neither our parser nor our filters (RFC 9110, section 7.8).
            101 if !session.is_upgrade_req() => {
                return Err(Error::new_up(ErrorType::InvalidHTTPHeader));
            }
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

    /// For a failure on an open connection. The error that comes back says whether to retry: Pingora's
    /// loop checks neither that the body is still at hand nor that no reply has begun.
    pub(super) fn after_break(
        &self,
        session: &Session,
        exchange: &mut Exchange,
        mut error: Box<Error>,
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

    /// Sends a reply of our own, with what is added to an instance's too.
    pub(super) async fn answer(
        &self,
        session: &mut Session,
        exchange: &Exchange,
        reply: Reply,
    ) -> Result<()> {
        let reply = match self.listener.tls {
            true => reply.edited(|head| https::add_hsts(head, &exchange.config.tls)),
            false => reply,
        };
        let reply = (exchange.filters).on_reply(session.req_header(), exchange, reply);
        reply.send(session, &exchange.id).await
    }

    /// Call just before a response is written: shutdown may have begun since its request came.
    pub(super) fn close_if_leaving(&self, session: &mut Session) {
        if self.leaving.load(Ordering::Relaxed) {
            session.set_keepalive(None);
        }
    }
}

/// The status that the client has been sent, not counting interim ones such as 100.
pub fn final_status(session: &Session) -> Option<u16> {
    let status = grpc::meant_status(session.response_written()?).as_u16();
    (status >= 200 || status == 101).then_some(status)
}
