//! Serves one flow: routes it, checks its guards, finds an instance that takes it, and records it.
//!
//! Picking, retrying and ejecting go through [`Exchange`], as they do for TCP. A flow that must
//! leave an instance that has served it simply ends, and the client's next datagram begins another.

use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use tagway_wire::Headers;

use super::UdpListener;
use super::datagram::DropReason;
use super::inbox::Inbox;
use super::relay::Relay;
use super::upstream::{UpstreamSocket, canonical};
use crate::client::Peer;
use crate::exchange::Exchange;
use crate::reply::ProxyError;
use crate::routing::Request;
use crate::telemetry::{Cause, RequestRecord};
use crate::upstream::connect_error;

/// Serves the flow to its end, and releases its inbox.
pub async fn serve(listener: Arc<UdpListener>, inbox: Arc<Inbox>) {
    let context = &listener.context;
    let peer = Peer {
        address: inbox.key.client.ip().to_canonical(),
        over_tls: false,
        tls: None,
    };
    let no_headers = Headers::default();
    let request = Request::connection(&context.listener.name, peer.address, &no_headers);
    let mut exchange = Exchange::new(&context.engine, &context.listener, &peer, &no_headers);
    if let Err(error) = forward(&listener, &inbox, &mut exchange, &request).await {
        let reason = drop_reason(error);
        listener.flows.count_drops(reason, inbox.clear());
        listener.release(&inbox);
        record_failure(&mut exchange, error);
        // Anyone can send datagrams in any name, so those that are turned away are only counted.
        if reason != DropReason::NoInstance {
            return;
        }
    }
    if let Some(log) = &context.engine.access_log {
        log.write(RequestRecord {
            protocol: "UDP",
            ..exchange.to_record()
        });
    }
}

/// Relays the flow, and tries other instances for as long as they refuse it from the start. After
/// an error, the inbox has yet to be released.
async fn forward(
    listener: &Arc<UdpListener>,
    inbox: &Arc<Inbox>,
    exchange: &mut Exchange<'_>,
    request: &Request<'_>,
) -> Result<(), ProxyError> {
    let routed = exchange.route(request, exchange.started).await;
    if exchange.dispatch.is_some() && !exchange.admits_connection() {
        return Err(ProxyError::FORBIDDEN);
    }
    routed?;
    let limit = exchange.config().limits.udp_flows.get();
    let permit = listener.flows.admit(inbox.key, limit).await;
    let _permit = permit.ok_or(ProxyError::TOO_MANY_FLOWS)?;
    loop {
        let picked = exchange.picked().ok_or(ProxyError::INTERNAL)?;
        // Consul Connect carries no UDP, and its instances must get nothing in the clear.
        if picked.spec.forwarding.connect {
            return Err(ProxyError::SHUT);
        }
        let instance = picked.endpoint.addresses.preferred();
        if canonical(instance) == canonical(inbox.key.local) {
            return Err(ProxyError::LOOP);
        }
        let routing = &exchange.config().routing;
        let idle_timeout = picked.spec.flow_timeout(request.listener, routing);
        exchange.begin_attempt(request);
        let relayed = match UpstreamSocket::connect(instance) {
            Ok(upstream) => {
                let mut relay = Relay::new(listener, inbox, exchange, upstream, idle_timeout);
                relay.run(request).await
            }
            Err(cause) => Err(socket_error(cause)),
        };
        match relayed {
            Ok(()) => return Ok(()),
            Err(error) => Box::pin(exchange.retry_connect(error, request)).await?,
        }
    }
}

fn socket_error(cause: io::Error) -> ProxyError {
    // Binding fails in this way when no ephemeral port is free.
    if cause.raw_os_error() == Some(Errno::EADDRINUSE as i32) {
        return ProxyError::OUT_OF_SOCKETS;
    }
    connect_error(cause)
}

fn drop_reason(error: ProxyError) -> DropReason {
    match error.cause {
        _ if error == ProxyError::TOO_MANY_FLOWS => DropReason::FlowLimit,
        Cause::OutOfSockets => DropReason::FlowLimit,
        Cause::NoRoute | Cause::Loading => DropReason::NoRoute,
        Cause::Denied | Cause::RouteShut | Cause::Maintenance => DropReason::Denied,
        _ => DropReason::NoInstance,
    }
}

fn record_failure(exchange: &mut Exchange<'_>, error: ProxyError) {
    exchange.summary.status = 503;
    exchange.summary.error = Some(error.text);
    exchange.summary.cause = Some(error.cause);
    exchange.record_end(exchange.started.elapsed());
    exchange.counters().udp_refused.add(1);
}
