//! Sends a request of tagway's own while a client waits: for an asset on another version, or for
//! an error page.
//!
//! A subrequest counts as in flight to its instance, but never towards ejection or a rollout.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_wire::{BodyLength, RequestHead, ResponseHead, name};

use crate::exchange::Exchange;
use crate::reply::ProxyError;
use crate::transport::{ByteQueue, discard_body};
use crate::upstream::{ConnectParams, Endpoint, Lease, Upstream, WeightedEndpoint};

/// How long to read an unwanted body, for the sake of reusing its connection.
const DISCARD_TIMEOUT: Duration = Duration::from_millis(20);

/// A response whose head has arrived, and whose body is yet to be read.
pub struct Answer {
    pub head: ResponseHead,
    pub length: BodyLength,
    pub upstream: Upstream,
    pub lease: Lease,
}

/// Sends `request` to `instance`. The caller bounds the wait.
pub async fn send(
    exchange: &Exchange<'_>,
    instance: &WeightedEndpoint,
    mut request: RequestHead,
    body: &ByteQueue,
) -> Result<Answer, ProxyError> {
    for body_header in [name::CONTENT_LENGTH, name::EXPECT, name::TRAILER] {
        request.headers.remove(body_header);
    }
    let lease = instance.endpoint.lease_without_ejection();
    let mut opened_after = None;
    loop {
        let params = ConnectParams {
            endpoint: &instance.endpoint,
            protocol: instance.spec.forwarding.protocol,
            forwarding: &instance.spec.forwarding,
            config: exchange.config(),
            tls: &exchange.settings.upstream_tls,
            owner: None,
            opened_after,
            now: Instant::now(),
        };
        let mut upstream = exchange.engine.connector.connect(&params).await?;
        match upstream.begin_fetch(request.clone(), body.clone()).await {
            Ok((head, length)) => {
                return Ok(Answer {
                    head,
                    length,
                    upstream,
                    lease,
                });
            }
            // The instance may have closed a pooled connection just as the request was written.
            Err(_) if upstream.is_reused && opened_after.is_none() => {
                opened_after = Some(Instant::now());
            }
            Err(cause) if cause.is_disconnect() => return Err(ProxyError::CONNECTION_CLOSED),
            Err(_) => return Err(ProxyError::BAD_RESPONSE),
        }
    }
}

/// Reads the rest of an unwanted response, and returns its connection to the pool if it has ended.
pub async fn discard(exchange: &Exchange<'_>, mut upstream: Upstream, endpoint: &Arc<Endpoint>) {
    discard_body(upstream.body(), DISCARD_TIMEOUT).await;
    let connector = &exchange.engine.connector;
    connector.release(upstream, endpoint, exchange.config(), Instant::now());
}
