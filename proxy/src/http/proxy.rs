//! What is decided at each step of a request, in order, whichever path moves its bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use http::Version;
use http::header::TRANSFER_ENCODING;
use pingora_core::protocols::http::ServerSession;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::ResponseHeader;
use tagway_config::{Forwarding, Listener};
use tagway_discovery::Feed;

use super::client::Client;
use super::draft::Draft;
use super::filters::Chain;
use super::reply::{Refusal, Reply};
use super::screen::screen;
use super::{Credentials, Exchange, acme, grpc, headers, http2, https, peer, url};
use crate::acme::Challenges;
use crate::control::Published;
use crate::telemetry::{AccessLog, Counters};
use crate::upstream::Outcome;

pub const NOT_PICKED: &str = "no instance was picked";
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
    pub(super) fn new_exchange(&self) -> Exchange {
        Exchange::new(self.published.load().config.clone())
    }

    /// Checks and routes a request, and runs its filters. An error is the reply to send instead.
    pub(super) async fn admit(
        &self,
        session: &mut ServerSession,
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

    /// Returns the longest silence allowed from the instance.
    pub(super) fn begin_attempt(
        &self,
        session: &mut ServerSession,
        exchange: &mut Exchange,
    ) -> Duration {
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

    /// Call once hop-by-hop headers are gone, so that a client cannot nominate ours away.
    pub(super) fn prepare_request(
        &self,
        session: &ServerSession,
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
        session: &ServerSession,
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
        session: &mut ServerSession,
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
        let version = session.req_header().version;
        headers::remove_hop_by_hop(response, version);
        // Such a client knows neither interim replies nor chunks: a body ends with its connection.
        if version == Version::HTTP_10 {
            session.set_ignore_info_resp(true);
            if response.remove_header(&TRANSFER_ENCODING).is_some() {
                session.set_keepalive(None);
            }
        }
        exchange
            .filters
            .on_response(session.req_header(), exchange, response)?;
        // It never comes again, and would push useful headers out of HTTP/2's table.
        let mut id = exchange.id.clone();
        id.set_sensitive(true);
        response.insert_header(headers::REQUEST_ID, id)
    }

    /// The last step of every request.
    pub(super) fn conclude(
        &self,
        session: &mut ServerSession,
        exchange: &Exchange,
        error: Option<&Error>,
    ) {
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

    /// Sends a reply of our own, with what is added to an instance's too.
    pub(super) async fn answer(
        &self,
        session: &mut ServerSession,
        exchange: &Exchange,
        reply: Reply,
    ) -> Result<()> {
        self.close_if_leaving(session);
        let reply = match self.listener.tls {
            true => reply.edited(|head| https::add_hsts(head, &exchange.config.tls)),
            false => reply,
        };
        let reply = (exchange.filters).on_reply(session.req_header(), exchange, reply);
        reply.send(session, &exchange.id).await
    }

    /// Call just before a response is written: shutdown may have begun since its request came.
    fn close_if_leaving(&self, session: &mut ServerSession) {
        if self.leaving.load(Ordering::Relaxed) {
            session.set_keepalive(None);
        }
    }
}

/// The status that the client has been sent, not counting interim ones such as 100.
pub fn final_status(session: &ServerSession) -> Option<u16> {
    let status = grpc::meant_status(session.response_written()?).as_u16();
    (status >= 200 || status == 101).then_some(status)
}
