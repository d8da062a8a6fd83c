//! The stages of a request, in order: validate, route, filter, forward, record.

use std::sync::Arc;
use std::time::Instant;

use http::StatusCode;
use tagway_config::{Action, Listener};
use tagway_wire::{BodyLength, RequestHead};

use super::body::RequestBody;
use super::relay::{Relay, Relayed};
use super::{https, mirror, outgoing, record, respond, upgrade, validate};
use crate::client::Peer;
use crate::exchange::{Exchange, wanted_filters};
use crate::headers::logs_in_the_connection;
use crate::reply::{ProxyError, Reply};
use crate::routing::Request;
use crate::state::Engine;
use crate::transport::{Downstream, Timer};
use crate::upstream::PinnedConnections;
use crate::url::{self, normalize_host};

/// The state that the requests of one client connection share.
pub struct ClientConnection<'a> {
    pub engine: &'a Arc<Engine>,
    pub listener: &'a Listener,
    pub peer: Peer,
    pub pinned: PinnedConnections,
}

/// A request as a listener has read it.
pub struct Incoming {
    /// The default one if it could not be read.
    pub head: RequestHead,
    /// The body that follows the head, or why the request is refused.
    pub body: Result<BodyLength, ProxyError>,
}

impl Incoming {
    pub fn unreadable(error: ProxyError) -> Self {
        Self {
            head: RequestHead::default(),
            body: Err(error),
        }
    }
}

/// Answers one request, and records it however it ends.
pub async fn serve(
    connection: &ClientConnection<'_>,
    downstream: &mut dyn Downstream,
    incoming: Incoming,
    timer: &mut Timer,
) {
    let Incoming { mut head, body } = incoming;
    let mut exchange = Exchange::new(
        connection.engine,
        connection.listener,
        &connection.peer,
        &head.headers,
    );
    let outcome = match body.and_then(|body| validate::accept(&mut head, body, exchange.config())) {
        Ok(body) => handle(&mut exchange, connection, downstream, &head, body, timer).await,
        Err(error) => {
            downstream.close_after_response();
            Err(error.into())
        }
    };
    if let Err(reply) = outcome {
        // The rare stages are boxed, so that other requests do not carry their state.
        Box::pin(respond::send_reply(&mut exchange, downstream, &head, reply)).await;
    }
    record::record(&exchange, &head);
}

/// An error is the reply to send in place of an instance's.
async fn handle(
    exchange: &mut Exchange<'_>,
    connection: &ClientConnection<'_>,
    downstream: &mut dyn Downstream,
    head: &RequestHead,
    body: BodyLength,
    timer: &mut Timer,
) -> Result<(), Reply> {
    let host = normalize_host(head.host());
    let request = Request {
        listener: &connection.listener.name,
        tcp: false,
        host: &host,
        path: head.path(),
        query: head.query().unwrap_or_default(),
        https: exchange.client.by_https,
        method: &head.method,
        headers: &head.headers,
        client: exchange.client.address,
    };
    if let Some(token) = https::acme_token(exchange, &request)
        && let Some(answer) = exchange.engine.control.acme_answer(&host, token).await
    {
        return Err(https::acme_reply(answer));
    }
    admit(exchange, head, &request).await?;
    return_to_earlier_instance(exchange, connection);

    let mut body = RequestBody::new(head, body, exchange);
    loop {
        let mut upstream = exchange
            .connect(&request, connection.pinned.owner())
            .await?;
        let outgoing = outgoing::for_picked_instance(exchange, head)?;
        if logs_in_the_connection(&outgoing.headers)
            && let Some(instance) = exchange.instance()
        {
            connection.pinned.pin(&mut upstream, instance);
        }
        let mut relay = Relay::new(
            exchange,
            head,
            &mut body,
            downstream,
            &mut upstream,
            outgoing,
        );
        match relay.run(timer).await {
            Relayed::Whole { at } => {
                if !upgrade::is_asked_for(head)
                    && let Some(instance) = exchange.instance()
                {
                    exchange
                        .engine
                        .connector
                        .release(upstream, instance, exchange.config(), at);
                }
                mirror::send_copies(exchange, head, &body);
                return Ok(());
            }
            Relayed::Upgraded => {
                Box::pin(upgrade::run_tunnel(exchange, downstream, &mut upstream)).await;
                return Ok(());
            }
            Relayed::Abandoned => return Ok(()),
            Relayed::Refused(error) => return Err(error.into()),
            Relayed::Failed(failure) => {
                drop(upstream);
                Box::pin(exchange.retry(failure, &request)).await?;
            }
        }
    }
}

/// Routes the request, and runs its filters.
///
/// Which filters run depends on the instance, so one is picked first, but not yet used. If a filter had
/// to wait, that pick may be out of date, and the request is routed again.
async fn admit(
    exchange: &mut Exchange<'_>,
    head: &RequestHead,
    request: &Request<'_>,
) -> Result<(), Reply> {
    if validate::is_about_the_server(head) {
        Box::pin(run_filters(exchange, head, false)).await?;
        return Err(Reply::new(StatusCode::OK));
    }
    if let Some(redirect) = https::redirect(exchange, head, request.host) {
        Box::pin(run_filters(exchange, head, true)).await?;
        return Err(redirect);
    }
    let mut now = exchange.started;
    loop {
        let routed = match validate::wanted_pool(exchange, head) {
            Ok(wanted) => {
                exchange.wanted_pool = wanted;
                exchange.route(request, now).await
            }
            Err(error) => Err(error),
        };
        // A guard comes first, even where there is only a refusal to give.
        let waited = run_filters(exchange, head, false).await?;
        if !waited {
            return routed.map_err(|error| reply_without_instance(exchange, head, error));
        }
        now = Instant::now();
    }
}

/// Returns whether any of them waited.
async fn run_filters(
    exchange: &mut Exchange<'_>,
    head: &RequestHead,
    redirecting: bool,
) -> Result<bool, Reply> {
    let Exchange {
        settings,
        listener,
        dispatch,
        chain,
        client,
        ..
    } = exchange;
    let wanted = wanted_filters(settings, listener, dispatch.as_ref());
    let service = dispatch.as_ref().map_or("", |to| &to.target.service);
    chain
        .run(
            &settings.filters,
            &wanted,
            head,
            client,
            service,
            redirecting,
        )
        .await
}

/// A route that does not forward has a reply of its own.
fn reply_without_instance(exchange: &Exchange<'_>, head: &RequestHead, error: ProxyError) -> Reply {
    let Some(dispatch) = &exchange.dispatch else {
        return error.into();
    };
    let spec = &dispatch.target.spec;
    match &spec.action {
        Action::Respond(status) => Reply::new(*status),
        Action::Redirect(status, template) => {
            Reply::redirect(*status, &url::location(template, head, &spec.forwarding))
        }
        Action::Forward | Action::Shut => error.into(),
    }
}

/// A client goes back to an instance that it has logged in to, or else to the one in its sticky cookie.
fn return_to_earlier_instance(exchange: &mut Exchange<'_>, connection: &ClientConnection<'_>) {
    let max_requests = exchange.config().upstream.max_requests.get();
    let Some(dispatch) = &mut exchange.dispatch else {
        return;
    };
    let logged_in = connection.pinned.instances();
    for token in logged_in
        .into_iter()
        .chain(exchange.chain.directives.sticky_instance)
    {
        if dispatch.return_to(token, exchange.wanted_pool.as_ref(), max_requests) {
            return;
        }
    }
}
