//! The fast path: the common request, relayed to an HTTP/1.1 instance in one loop.
//!
//! It stands in for Pingora's proxy, with its hooks, channels, copies and pool. Parsing and framing
//! are still Pingora's, and the decisions are those of `proxy.rs` and `failure.rs`.

mod relay;

use std::time::{Duration, Instant};

use futures::FutureExt;
use http::Method;
use http::header::{self, HeaderMap};
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::ServerSession;
use pingora_core::{Error, ErrorType, OkOrErr, Result};
use pingora_http::RequestHeader;
use tagway_config::Protocol;
use tokio::task::unconstrained;

use super::general::Admitted;
use super::proxy::NOT_PICKED;
use super::{Exchange, Proxy, connector, headers};
use crate::upstream::Endpoint;

/// In bytes. It must fit Pingora's retry buffer, which holds it for each attempt.
const MAX_BODY: u64 = 32 << 10;

pub enum Ending {
    Answered,
    /// The client's connection, or its stream, must be dropped.
    Failed,
    /// It has been admitted, but its instance, its filters or its body need the general path.
    Unsuited(Box<Admitted>),
}

/// By its head alone.
pub fn may_take(request: &RequestHeader) -> bool {
    // Pingora's client knows that no body follows only if it wrote the HEAD itself.
    !matches!(request.method, Method::HEAD | Method::CONNECT)
        && has_only_plain_hop_by_hop(&request.headers)
}

pub async fn serve(proxy: &Proxy, session: &mut ServerSession) -> Ending {
    let mut exchange = proxy.new_exchange();
    // The rare steps are boxed, so that other requests do not carry their state.
    let served = match proxy.admit(session, &mut exchange).await {
        Ok(()) => forward(proxy, session, &mut exchange).await,
        Err(reply) => (Box::pin(proxy.answer(session, &exchange, reply)).await).map(|()| true),
    };
    match served {
        Ok(true) => {
            proxy.conclude(session, &exchange, None);
            Ending::Answered
        }
        Ok(false) => Ending::Unsuited(Admitted::new(session, exchange)),
        Err(error) => {
            Box::pin(proxy.report(session, &exchange, &error)).await;
            proxy.conclude(session, &exchange, Some(&error));
            Ending::Failed
        }
    }
}

/// False if the request, or its next attempt, is one for the general path.
async fn forward(
    proxy: &Proxy,
    session: &mut ServerSession,
    exchange: &mut Exchange,
) -> Result<bool> {
    let is_plain = |exchange: &Exchange| exchange.protocol() == Protocol::Http;
    if !is_plain(exchange)
        || exchange.compression.is_some()
        || !take_body(proxy, session, exchange)?
    {
        return Ok(false);
    }
    // In the order in which Pingora removes them, since that decides the order of the rest.
    for name in &[header::TE, header::CONNECTION] {
        session.req_header_mut().remove_header(name);
    }
    while is_plain(exchange) {
        match attempt(proxy, session, exchange).await {
            Err(error) if error.retry() => Box::pin(proxy.pick_again(session, exchange)).await?,
            outcome => return outcome.map(|()| true),
        }
    }
    Ok(false)
}

/// Pingora's rules for the others are not public, and a copy of them could drift.
fn has_only_plain_hop_by_hop(headers: &HeaderMap) -> bool {
    headers.iter().all(|(name, value)| match name.as_str() {
        "connection" => ["keep-alive", "close"]
            .iter()
            .any(|plain| value.as_bytes().eq_ignore_ascii_case(plain.as_bytes())),
        "keep-alive"
        | "close"
        | "proxy-connection"
        | "proxy-authenticate"
        | "proxy-authorization"
        | "trailer"
        | "transfer-encoding"
        | "upgrade"
        | "http2-settings" => false,
        _ => true,
    })
}

/// Whether the whole body has come already. What is read stays in the retry buffer, where the
/// general path finds it too. That one can send and receive at once, as a slower body needs.
fn take_body(proxy: &Proxy, session: &mut ServerSession, exchange: &mut Exchange) -> Result<bool> {
    let length = headers::content_length(&session.req_header().headers).unwrap_or(0);
    let mut ended = session.is_body_done();
    if !ended && (1..=MAX_BODY).contains(&length) {
        session.enable_retry_buffering();
        while !ended && let Some(piece) = unconstrained(session.read_request_body()).now_or_never()
        {
            ended = piece.map_err(Error::into_down)?.is_none() || session.is_body_done();
            proxy.check_body(session, ended, exchange)?;
        }
    }
    Ok(ended && session.body_bytes_read() as u64 == length)
}

async fn attempt(
    proxy: &Proxy,
    session: &mut ServerSession,
    exchange: &mut Exchange,
) -> Result<()> {
    let silence = proxy.begin_attempt(session, exchange);
    let request = relay::request_to_wire(proxy, session, exchange)?;
    // Before a kept connection is chosen, so that Tokio has heard of any that were just closed.
    relay::end_of_turn().await;
    let picked = (exchange.picked()).or_err(ErrorType::InternalError, NOT_PICKED)?;
    let (endpoint, now) = (picked.lease.endpoint().clone(), Instant::now());
    let settings = &exchange.config.upstream;
    let idle_timeout = (endpoint.connections).idle_timeout(settings.idle_timeout, now);
    let kept = match exchange.attempts.needs_new_connection() {
        true => None,
        false => endpoint.take_kept(idle_timeout, now),
    };
    let reused = kept.is_some();
    let link = match kept {
        Some(link) => link,
        None => Box::pin(connect(&endpoint, settings.connect_timeout))
            .await
            .map_err(|error| proxy.after_failed_connect(exchange, error.into_up()))?,
    };
    exchange.progress.connected();

    let relayed = relay::relay(proxy, session, exchange, link, request, silence).await;
    if let Some(link) =
        relayed.map_err(|error| proxy.after_break(session, exchange, error, reused))?
    {
        endpoint.keep(link, idle_timeout, Instant::now());
    }
    Ok(())
}

async fn connect(endpoint: &Endpoint, limit: Duration) -> Result<Stream> {
    let connecting = connector::connect(&endpoint.connections, endpoint.key.address);
    let Ok(socket) = pingora_timeout::timeout(limit, connecting).await else {
        return Err(Error::new(ErrorType::ConnectTimedout));
    };
    Ok(Box::new(socket?))
}
