//! The stages of one HTTP request, in order. The listeners call [`serve`] for each request.
//!
//! 1. Validate the head (`validate.rs`).
//! 2. Pick a route and an instance, and run the filters ([`route_and_filter`]).
//! 3. Connect and relay, with retries ([`forward`]).
//! 4. End the spans (`trace.rs`), and record metrics and the access log (`record.rs`).
//!
//! Any of the first three stages can end the request by returning `Err` with a local reply. Rare
//! paths are boxed, so that other requests do not carry their state.

use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;
use tagway_config::{Action, Listener};
use tagway_wire::{BodyLength, RequestHead};

use super::body::RequestBody;
use super::relay::{Relay, RelayOutcome};
use super::{
    built_in, errors, fabio, https, mirror, outgoing, record, respond, subrequest, trace, upgrade,
    validate,
};
use crate::client::Peer;
use crate::exchange::{Exchange, filter_refs};
use crate::filters::ChainMode;
use crate::headers::uses_connection_auth;
use crate::reply::{LocalReply, ProxyError};
use crate::routing::Request;
use crate::state::Engine;
use crate::telemetry::traces::RequestTrace;
use crate::transport::{Downstream, Timer};
use crate::upstream::PinnedConnections;
use crate::url::{self, normalize_host};

/// The state that the requests of one client connection share.
pub struct ClientConnection<'a> {
    pub engine: &'a Arc<Engine>,
    pub listener: &'a Listener,
    pub peer: Peer,
    /// The upstream connections that this client has authenticated with NTLM or Negotiate.
    pub pinned: PinnedConnections,
}

/// A request as a listener has read it.
pub struct IncomingRequest {
    /// An empty default if the head could not be parsed.
    pub head: RequestHead,
    /// The length of the body that follows the head, or the reason to refuse the request.
    pub body: Result<BodyLength, ProxyError>,
}

impl IncomingRequest {
    pub fn unreadable(error: ProxyError) -> Self {
        Self {
            head: RequestHead::default(),
            body: Err(error),
        }
    }
}

/// Serves one request, and records it however it ends.
pub async fn serve(
    connection: &ClientConnection<'_>,
    downstream: &mut dyn Downstream,
    incoming: IncomingRequest,
    timer: &mut Timer,
) {
    let IncomingRequest { mut head, body } = incoming;
    let mut exchange = Exchange::new(
        connection.engine,
        connection.listener,
        &connection.peer,
        &head.headers,
    );
    if let Some(tracer) = &connection.engine.tracer {
        exchange.client.trace = Some(RequestTrace::begin(tracer, &head.headers));
    }
    let outcome = match body
        .and_then(|body| validate::check_and_normalize(&mut head, body, exchange.config()))
    {
        Ok(body) => handle(&mut exchange, connection, downstream, &head, body, timer).await,
        Err(error) => {
            downstream.close_after_response();
            Err(error.into())
        }
    };
    if let Err(mut reply) = outcome {
        Box::pin(errors::dress_reply(&mut exchange, &head, &mut reply)).await;
        Box::pin(respond::send_reply(&mut exchange, downstream, &head, reply)).await;
    }
    trace::end_spans(&mut exchange, &head);
    record::record(&mut exchange, &head);
}

/// Routes, filters and forwards a valid request. `Err` is the local reply to send instead.
async fn handle(
    exchange: &mut Exchange<'_>,
    connection: &ClientConnection<'_>,
    downstream: &mut dyn Downstream,
    head: &RequestHead,
    body: BodyLength,
    timer: &mut Timer,
) -> Result<(), LocalReply> {
    let host = normalize_host(head.host());
    let request = Request {
        listener: &connection.listener.name,
        tcp: false,
        host: &host,
        path: head.path(),
        query: head.query().unwrap_or_default(),
        https: exchange.client.is_https,
        method: &head.method,
        headers: &head.headers,
        client: exchange.client.address,
    };
    if let Some(token) = https::acme_token(exchange, &request)
        && let Some(answer) = exchange
            .engine
            .control
            .acme_key_authorization(&host, token)
            .await
    {
        return Err(https::acme_reply(answer));
    }
    route_and_filter(exchange, head, &request).await?;
    apply_affinity(exchange, connection);
    let mut body = RequestBody::new(head, body, exchange);
    forward(
        exchange, connection, downstream, head, &request, &mut body, timer,
    )
    .await
    .inspect_err(|error| exchange.end_attempt_span(*error))?;
    if exchange.summary.status == StatusCode::NOT_FOUND {
        exchange.engine.control.found_nothing(&request);
    }
    Ok(())
}

/// Picks a route and an instance, and runs the request filters.
///
/// The list of filters depends on the instance, so an instance is picked first but not yet used. If
/// a filter had to wait, that pick may be stale, and the request is routed again.
async fn route_and_filter(
    exchange: &mut Exchange<'_>,
    head: &RequestHead,
    request: &Request<'_>,
) -> Result<(), LocalReply> {
    if validate::is_options_asterisk(head) {
        Box::pin(run_filters(exchange, head, ChainMode::Full)).await?;
        return Err(LocalReply::new(StatusCode::OK));
    }
    let entry_point = exchange.config().entry_point(request.listener);
    if entry_point.is_some_and(|it| it.refuses(request.path)) {
        return Err(ProxyError::BAD_PATH.into());
    }
    if let Some(redirect) = https::redirect(exchange, head, request.host) {
        Box::pin(run_filters(exchange, head, ChainMode::BeforeHttpsRedirect)).await?;
        return Err(redirect);
    }
    let mut now = exchange.started;
    loop {
        let routed = match validate::requested_pool(exchange, head) {
            Ok(pool) => {
                exchange.requested_pool = pool;
                exchange.route(request, now).await
            }
            Err(error) => Err(error),
        };
        if https::is_misdirected(exchange, request.host) {
            return Err(ProxyError::MISDIRECTED.into());
        }
        // Filters run even if routing failed, so a guard's refusal takes precedence over the error.
        let waited = run_filters(exchange, head, ChainMode::Full).await?;
        if !waited {
            if routed == Err(ProxyError::SHUT)
                && let Some(built_in) = built_in::of(exchange)
            {
                return built_in::route(exchange, built_in);
            }
            return routed.map_err(|error| reply_without_instance(exchange, head, error));
        }
        now = Instant::now();
    }
}

/// Runs the listener's and the route's filters. Returns whether any filter had to wait.
async fn run_filters(
    exchange: &mut Exchange<'_>,
    head: &RequestHead,
    mode: ChainMode,
) -> Result<bool, LocalReply> {
    let Exchange {
        settings,
        listener,
        dispatch,
        chain,
        client,
        ..
    } = exchange;
    let wanted = filter_refs(settings, listener, dispatch.as_ref());
    let service = dispatch
        .as_ref()
        .map_or("", |dispatch| &dispatch.target.service);
    chain
        .run(&settings.filters, &wanted, head, client, service, mode)
        .await
}

/// The local reply when no instance was picked: the route's fixed status or redirect, or `error`.
fn reply_without_instance(
    exchange: &Exchange<'_>,
    head: &RequestHead,
    error: ProxyError,
) -> LocalReply {
    if error == ProxyError::NO_ROUTE {
        return fabio::no_route_reply(&exchange.config().routing.fabio);
    }
    let Some(dispatch) = &exchange.dispatch else {
        return error.into();
    };
    if error == ProxyError::MAINTENANCE
        && let Some(maintenance) = &dispatch.target.policy.maintenance
    {
        let seconds = maintenance.retry_after.as_secs().to_string();
        return LocalReply::from(error).with_header("Retry-After", &seconds);
    }
    let spec = &dispatch.target.spec;
    match &spec.action {
        Action::Respond(status) => LocalReply::new(*status),
        Action::Redirect(status, template) => {
            LocalReply::redirect(*status, &url::location(template, head, &spec.forwarding))
        }
        Action::Forward | Action::Shut => error.into(),
    }
}

/// Applies session affinity: moves the pick to an instance on which the client has authenticated a
/// connection, or else to the instance in its sticky cookie.
fn apply_affinity(exchange: &mut Exchange<'_>, connection: &ClientConnection<'_>) {
    let max_requests = exchange.config().upstream.max_requests.get();
    let Some(dispatch) = &mut exchange.dispatch else {
        return;
    };
    let pinned = connection.pinned.instances();
    let sticky = exchange.chain.directives.sticky_instance;
    for token in pinned.into_iter().chain(sticky) {
        if dispatch.move_to_affinity(token, exchange.requested_pool.as_ref(), max_requests) {
            return;
        }
    }
}

/// Sends the request to the picked instance and relays the response. Each pass of the loop is one
/// attempt. `Err` means that no response has begun, and the client is to be told why.
async fn forward(
    exchange: &mut Exchange<'_>,
    connection: &ClientConnection<'_>,
    downstream: &mut dyn Downstream,
    head: &RequestHead,
    request: &Request<'_>,
    body: &mut RequestBody,
    timer: &mut Timer,
) -> Result<(), ProxyError> {
    loop {
        let mut upstream = exchange.connect(request, connection.pinned.owner()).await?;
        let outgoing = outgoing::for_picked_instance(exchange, head)?;
        if uses_connection_auth(&outgoing.headers)
            && let Some(endpoint) = exchange.endpoint()
        {
            connection.pinned.pin(&mut upstream, endpoint);
        }
        let mut relay = Relay::new(exchange, head, body, downstream, &mut upstream, outgoing);
        match relay.run(timer).await {
            RelayOutcome::Completed { at } => {
                // A connection that was offered an upgrade is not reused.
                if !upgrade::is_requested(head)
                    && let Some(endpoint) = exchange.endpoint()
                {
                    let connector = &exchange.engine.connector;
                    connector.release(upstream, endpoint, exchange.config(), at);
                }
                mirror::send_copies(exchange, head, body);
                return Ok(());
            }
            RelayOutcome::Upgraded(protocol) => {
                // The HTTP request is over, and the tunnel may last for days.
                trace::end_spans(exchange, head);
                Box::pin(upgrade::run_tunnel(
                    exchange,
                    downstream,
                    &mut upstream,
                    protocol,
                ))
                .await;
                return Ok(());
            }
            RelayOutcome::Replaced => {
                if !upgrade::is_requested(head)
                    && let Some(endpoint) = exchange.endpoint()
                {
                    Box::pin(subrequest::discard(exchange, upstream, endpoint)).await;
                }
                mirror::send_copies(exchange, head, body);
                return Ok(());
            }
            RelayOutcome::Aborted => return Ok(()),
            RelayOutcome::Error(error) => return Err(error),
            RelayOutcome::Failed(failure) => {
                drop(upstream);
                Box::pin(exchange.retry(failure, request)).await?;
            }
        }
    }
}
