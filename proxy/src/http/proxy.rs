//! One request's way through Pingora's hooks, in the order in which they run.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::HeaderValue;
use pingora_core::modules::http::HttpModules;
use pingora_core::upstreams::peer::HttpPeer;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::{RequestHeader, ResponseHeader};
use pingora_proxy::{FailToProxy, ProxyHttp, ProxyWarnLogContext, Session};
use tagway_config::{Action, Config, Listener, PoolRef};

use super::client::Client;
use super::reply::{Refusal, Reply};
use super::{headers, url};
use crate::control::Published;
use crate::routing::{Dispatch, Request, Ticket, dispatch, normalize_host};
use crate::telemetry::Counters;

const WAIT_FOR_FIRST_TABLE: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const UPSTREAM_IDLE_TIMEOUT: Duration = Duration::from_millis(1500);
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// nginx's code for a client that left before its answer.
const CLIENT_LEFT: u16 = 499;

/// The proxy of one listener.
pub struct Proxy {
    pub listener: Listener,
    pub published: Arc<Published>,
    pub unrouted: Arc<Counters>,
}

/// What is known of one request.
pub struct Exchange {
    config: Arc<Config>,
    client: Client,
    id: HeaderValue,
    ticket: Ticket,
    dispatch: Option<Dispatch>,
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Exchange;

    fn new_ctx(&self) -> Exchange {
        let nobody = IpAddr::from(Ipv4Addr::UNSPECIFIED);
        Exchange {
            config: self.published.load().config.clone(),
            client: Client {
                peer: nobody,
                via_trusted_proxy: false,
                address: nobody,
            },
            id: HeaderValue::from_static(""),
            ticket: Ticket(fastrand::u64(..)),
            dispatch: None,
        }
    }

    /// The default installs a compression module, which costs even when it is off.
    fn init_downstream_modules(&self, _: &mut HttpModules) {}

    async fn request_filter(&self, session: &mut Session, exchange: &mut Exchange) -> Result<bool> {
        if headers::asks_to_close(&session.req_header().headers) {
            session.set_keepalive(None);
        }
        let peer = session.client_addr().and_then(|address| address.as_inet());
        let peer = peer.map_or(exchange.client.peer, |address| address.ip());
        let request = session.req_header_mut();
        exchange.client = Client::identify(
            peer,
            &request.headers,
            &exchange.config.traffic.trusted_proxies,
        );
        exchange.id = headers::request_id(&request.headers, &exchange.client);
        match self.route(request, exchange).await {
            Ok(()) => Ok(false),
            Err(reply) => reply.send(session, &exchange.id).await.map(|()| true),
        }
    }

    async fn upstream_peer(
        &self,
        session: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<Box<HttpPeer>> {
        let picked = exchange.dispatch.as_ref().and_then(|d| d.instance.as_ref());
        let picked = picked.or_err(ErrorType::InternalError, "no instance was picked")?;
        let endpoint = picked.lease.endpoint();
        let mut timeout = picked
            .spec
            .forwarding
            .timeout
            .unwrap_or(exchange.config.traffic.timeout);
        if session.is_upgrade_req()
            || session
                .get_header_bytes("accept")
                .starts_with(b"text/event-stream")
        {
            timeout = timeout.max(STREAM_IDLE_TIMEOUT);
            session.set_read_timeout(Some(timeout));
        }
        let mut peer = HttpPeer::new(endpoint.key.address, false, String::new());
        peer.group_key = endpoint.incarnation;
        peer.options.connection_timeout = Some(CONNECT_TIMEOUT);
        peer.options.idle_timeout = Some(UPSTREAM_IDLE_TIMEOUT);
        peer.options.read_timeout = Some(timeout);
        peer.options.write_timeout = Some(timeout);
        Ok(Box::new(peer))
    }

    /// Runs after Pingora has removed hop-by-hop headers, so a client cannot nominate ours away.
    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        headers::add_forwarded(request, &exchange.client, self.listener.address.port())?;
        request.insert_header(headers::REQUEST_ID, &exchange.id)?;
        let picked = exchange.dispatch.as_ref().and_then(|d| d.instance.as_ref());
        picked.map_or(Ok(()), |picked| {
            headers::apply_forwarding(request, &picked.spec.forwarding)
        })
    }

    async fn response_filter(
        &self,
        session: &mut Session,
        response: &mut ResponseHeader,
        exchange: &mut Exchange,
    ) -> Result<()> {
        headers::remove_hop_by_hop(response, session.req_header().version);
        response.insert_header(headers::REQUEST_ID, &exchange.id)
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        error: &Error,
        exchange: &mut Exchange,
    ) -> FailToProxy {
        if let Some(refusal) = Refusal::of(error).filter(|_| final_status(session).is_none()) {
            session.set_keepalive(None);
            // If this fails too, the client has gone.
            let _ = Reply::from(refusal).send(session, &exchange.id).await;
        }
        FailToProxy {
            error_code: final_status(session).unwrap_or(0),
            can_reuse_downstream: false,
        }
    }

    async fn logging(&self, session: &mut Session, error: Option<&Error>, exchange: &mut Exchange) {
        let status = final_status(session).unwrap_or(CLIENT_LEFT);
        let counters = exchange
            .dispatch
            .as_ref()
            .map_or(&self.unrouted, |d| &d.counters);
        counters.count(status);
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

impl Proxy {
    /// Picks an instance into `exchange`, or says what to answer instead.
    async fn route(&self, head: &mut RequestHeader, exchange: &mut Exchange) -> Result<(), Reply> {
        url::normalize(head, exchange.config.traffic.merge_slashes)?;
        let wanted = wanted_pool(head, exchange)?;
        let host = normalize_host(url::host(head));
        let request = Request {
            listener: &self.listener.name,
            host: &host,
            path: head.uri.path(),
            method: &head.method,
            headers: &head.headers,
            client: exchange.client.address,
        };
        let mut first_table_due = None;
        loop {
            let snapshot = self.published.load();
            let (generation, loaded) = (snapshot.generation, snapshot.loaded);
            let rng = &mut fastrand::Rng::new();
            exchange.dispatch = dispatch(
                &snapshot.table,
                &request,
                wanted.as_ref(),
                exchange.ticket,
                rng,
            );
            drop(snapshot);
            let (refusal, wait_until) = match &exchange.dispatch {
                Some(Dispatch {
                    instance: Some(_), ..
                }) => return Ok(()),
                Some(Dispatch { target, .. }) => match &target.spec.action {
                    Action::Shut => return Err(Refusal::SHUT.into()),
                    Action::Respond(status) => return Err(Reply::Fixed(*status)),
                    Action::Redirect(status, template) => {
                        let location = url::location(template, head, &target.spec.forwarding);
                        return Err(Reply::Redirect(*status, location));
                    }
                    Action::Forward if target.spec.bad_gateway_when_empty => {
                        (Refusal::EMPTY_COLOR, target.wait_until)
                    }
                    Action::Forward => (Refusal::EMPTY, target.wait_until),
                },
                None if loaded => (Refusal::NO_ROUTE, None),
                None => (Refusal::LOADING, None),
            };
            let loading = (!loaded)
                .then(|| *first_table_due.get_or_insert(Instant::now() + WAIT_FOR_FIRST_TABLE));
            match wait_until.or(loading) {
                Some(deadline) if self.published.newer_than(generation, deadline).await => {}
                _ => return Err(refusal.into()),
            }
        }
    }
}

fn wanted_pool(head: &RequestHeader, exchange: &Exchange) -> Result<Option<PoolRef>, Refusal> {
    let config = &exchange.config;
    let trusted = config
        .traffic
        .pool_header_from
        .contains(exchange.client.address);
    let Some(name) = trusted.then(|| head.headers.get(headers::POOL)).flatten() else {
        return Ok(None);
    };
    let pool = config
        .routing
        .known
        .colors
        .pool_or_role(name.to_str().unwrap_or_default());
    pool.map(Some).map_err(|_| Refusal::BAD_POOL)
}

/// The status that the client has been sent, not counting interim ones such as 100.
fn final_status(session: &Session) -> Option<u16> {
    let status = session.response_written()?.status.as_u16();
    (status >= 200 || status == 101).then_some(status)
}
