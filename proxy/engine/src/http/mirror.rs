//! Sends the request copies that `mirror` filters and Traefik's `mirroring` services ask for, and
//! discards their responses.
//!
//! A copy is sent after the real response, in a task of its own, so it cannot slow the client down.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tagway_wire::{Frame, RequestHead, name};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::body::RequestBody;
use super::{outgoing, upgrade};
use crate::exchange::Exchange;
use crate::filters::Mirror;
use crate::headers::uses_connection_auth;
use crate::state::{Engine, Settings};
use crate::transport::ByteQueue;
use crate::upstream::{Attempts, ConnectParams, Picker, Pool, WeightedEndpoint};

const MIRROR_TIMEOUT: Duration = Duration::from_secs(10);
/// Limits the copies in flight for all `mirroring` services together.
static SERVICE_COPIES: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Arc::new(Semaphore::new(1024)));

/// Starts one copy for each mirror that sampled this request.
pub fn send_copies(exchange: &Exchange<'_>, request: &RequestHead, body: &RequestBody) {
    for mirror in &exchange.chain.directives.mirrors {
        if let Some(instance) = pick(exchange, mirror)
            && let Err(cause) = start(exchange, &mirror.in_flight, instance.clone(), request, body)
        {
            record_drop(exchange.engine, cause);
        }
    }
    for mirror in exchange.forwarding().into_iter().flat_map(|it| &it.mirrors) {
        if fastrand::u8(..100) >= mirror.percent {
            continue;
        }
        let pool = exchange.engine.control.mirror_pool(mirror);
        let started = match pool.as_ref().and_then(|pool| pick_from(exchange, pool)) {
            Some(instance) => start(exchange, &SERVICE_COPIES, instance.clone(), request, body),
            None => Err("the mirror has no instance"),
        };
        if let Err(cause) = started {
            record_drop(exchange.engine, cause);
        }
    }
}

fn record_drop(engine: &Engine, cause: &str) {
    engine.mirrors_dropped.add(1);
    tracing::debug!(cause, "a mirror's copy was dropped");
}

/// Picks the instance for a copy. Returns `None` if the mirror's pool is empty, or if that pool
/// served the real request and must not act on it twice.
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
    pick_from(exchange, pool)
}

fn pick_from<'p>(exchange: &Exchange<'_>, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
    let mut picker = Picker {
        attempts: &Attempts::default(),
        settings: &exchange.config().upstream,
        now: Instant::now(),
        rng: fastrand::Rng::new(),
    };
    picker.pick(pool)
}

/// Spawns the task that sends one copy. The error says why the copy was dropped.
fn start(
    exchange: &Exchange<'_>,
    in_flight: &Arc<Semaphore>,
    instance: WeightedEndpoint,
    request: &RequestHead,
    body: &RequestBody,
) -> Result<(), &'static str> {
    let body = body.whole().ok_or("the body is too large")?.clone();
    if upgrade::is_requested(request) {
        return Err("the request asks for an upgrade");
    }
    if !exchange.chain.has_passed_guards(&instance.spec.filters) {
        return Err("the instance has a guard of its own");
    }
    let copy = outgoing::for_instance(
        exchange,
        request,
        &instance.endpoint,
        &instance.spec.forwarding,
    );
    let mut copy = copy.map_err(|error| error.text)?;
    for body_header in [name::CONTENT_LENGTH, name::EXPECT, name::TRAILER] {
        copy.headers.remove(body_header);
    }
    copy.headers.set("Tagway-Mirror", "1");
    if let Some(trace) = &exchange.client.trace {
        trace.propagate(&mut copy.headers);
    }
    let permit = in_flight.clone().try_acquire_owned();
    let permit = permit.map_err(|_| "too many copies are in flight")?;
    let lease = instance.endpoint.lease_without_ejection();
    let (engine, settings) = (exchange.engine.clone(), exchange.settings.clone());
    tokio::spawn(async move {
        let _in_flight = (permit, lease);
        match timeout(
            MIRROR_TIMEOUT,
            send(&engine, &settings, &instance, copy, body),
        )
        .await
        {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => record_drop(&engine, &cause.to_string()),
            Err(_) => record_drop(&engine, "the instance did not answer in time"),
        }
    });
    Ok(())
}

/// Sends the copy, and reads the response to its end so that the connection can be reused.
async fn send(
    engine: &Engine,
    settings: &Settings,
    instance: &WeightedEndpoint,
    copy: RequestHead,
    body: ByteQueue,
) -> anyhow::Result<()> {
    let params = ConnectParams {
        endpoint: &instance.endpoint,
        protocol: instance.spec.forwarding.protocol,
        forwarding: &instance.spec.forwarding,
        config: &settings.config,
        tls: &settings.upstream_tls,
        owner: None,
        opened_after: None,
        now: Instant::now(),
    };
    let mut upstream = engine.connector.connect(&params).await?;
    let may_be_shared = !uses_connection_auth(&copy.headers);
    upstream.fetch(copy, body).await?;
    while let Frame::Data(_) = upstream.next_frame().await? {}
    if may_be_shared {
        engine.connector.release(
            upstream,
            &instance.endpoint,
            &settings.config,
            Instant::now(),
        );
    }
    Ok(())
}
