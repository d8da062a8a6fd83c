//! Sends the copies that `mirror` filters ask for, and drops their answers.
//!
//! A copy leaves after the real response has been sent, so it cannot slow that down.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_wire::{Frame, RequestHead, name};
use tokio::time::timeout;

use super::body::RequestBody;
use super::{outgoing, upgrade};
use crate::exchange::Exchange;
use crate::filters::Mirror;
use crate::headers::logs_in_the_connection;
use crate::state::{Engine, Settings};
use crate::transport::ByteQueue;
use crate::upstream::{Attempts, Dial, Picker, WeightedEndpoint};

const TIMEOUT: Duration = Duration::from_secs(10);

pub fn send_copies(exchange: &Exchange<'_>, request: &RequestHead, body: &RequestBody) {
    for mirror in &exchange.chain.directives.mirrors {
        if let Some(backend) = pick(exchange, mirror)
            && let Err(cause) = start(exchange, mirror, backend.clone(), request, body)
        {
            note_drop(exchange.engine, cause);
        }
    }
}

fn note_drop(engine: &Engine, cause: &str) {
    engine.mirrors_dropped.add(1);
    tracing::debug!(cause, "a mirror's copy was dropped");
}

/// `None` if the mirror's pool is empty, or has had the real request and must not act on it twice.
fn pick<'e>(exchange: &'e Exchange<'_>, mirror: &Mirror) -> Option<&'e WeightedEndpoint> {
    let (dispatch, config) = (exchange.dispatch.as_ref()?, exchange.config());
    let wanted = config
        .routing
        .known
        .colors
        .pool_or_role(&mirror.pool)
        .ok()?;
    let pool = dispatch.target.named_pool(&wanted)?;
    if Arc::ptr_eq(&pool.counters, &dispatch.counters) {
        return None;
    }
    let mut picker = Picker {
        attempts: &Attempts::default(),
        settings: &config.upstream,
        now: Instant::now(),
        rng: fastrand::Rng::new(),
    };
    picker.pick(pool)
}

/// The error says why there is no copy.
fn start(
    exchange: &Exchange<'_>,
    mirror: &Mirror,
    backend: WeightedEndpoint,
    request: &RequestHead,
    body: &RequestBody,
) -> Result<(), &'static str> {
    let body = body.whole().ok_or("the body is too large")?.clone();
    if upgrade::is_asked_for(request) {
        return Err("the request asks for an upgrade");
    }
    if !exchange.chain.has_passed_guards(&backend.spec.filters) {
        return Err("the instance has a guard of its own");
    }
    let copy = outgoing::for_instance(
        exchange,
        request,
        &backend.endpoint,
        &backend.spec.forwarding,
    );
    let mut copy = copy.map_err(|error| error.text)?;
    for about_the_body in [name::CONTENT_LENGTH, name::EXPECT, name::TRAILER] {
        copy.headers.remove(about_the_body);
    }
    copy.headers.set("Tagway-Mirror", "1");
    let permit = mirror.in_flight.clone().try_acquire_owned();
    let permit = permit.map_err(|_| "too many copies are in flight")?;
    let lease = backend.endpoint.lease_unjudged();
    let (engine, settings) = (exchange.engine.clone(), exchange.settings.clone());
    tokio::spawn(async move {
        let _in_flight = (permit, lease);
        match timeout(TIMEOUT, send(&engine, &settings, &backend, copy, body)).await {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => note_drop(&engine, &cause.to_string()),
            Err(_) => note_drop(&engine, "the instance did not answer in time"),
        }
    });
    Ok(())
}

async fn send(
    engine: &Engine,
    settings: &Settings,
    backend: &WeightedEndpoint,
    copy: RequestHead,
    body: ByteQueue,
) -> anyhow::Result<()> {
    let dial = Dial {
        endpoint: &backend.endpoint,
        protocol: backend.spec.forwarding.protocol,
        forwarding: &backend.spec.forwarding,
        config: &settings.config,
        tls: &settings.upstream_tls,
        owner: None,
        opened_after: None,
        now: Instant::now(),
    };
    let mut upstream = engine.connector.connect(&dial).await?;
    let may_be_shared = !logs_in_the_connection(&copy.headers);
    upstream.fetch(copy, body).await?;
    while let Frame::Data(_) = upstream.next_frame().await? {}
    if may_be_shared {
        engine.connector.release(
            upstream,
            &backend.endpoint,
            &settings.config,
            Instant::now(),
        );
    }
    Ok(())
}
