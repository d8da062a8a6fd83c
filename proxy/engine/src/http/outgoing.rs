//! Builds the request head that an instance receives.
//!
//! Each attempt starts again from the client's head, because the edits depend on the instance.

use tagway_config::Forwarding;
use tagway_wire::{RequestHead, name};

use super::{built_in, fabio, upgrade};
use crate::exchange::Exchange;
use crate::headers::forwarded_copy;
use crate::reply::ProxyError;
use crate::upstream::Endpoint;
use crate::url::apply_forwarding;

pub fn for_picked_instance(
    exchange: &mut Exchange<'_>,
    request: &RequestHead,
) -> Result<RequestHead, ProxyError> {
    let picked = exchange.picked().ok_or(ProxyError::INTERNAL)?;
    let mut outgoing = for_instance(exchange, request, &picked.endpoint, &picked.spec.forwarding)?;
    if let Some(built_in) = picked.spec.built_in() {
        built_in::finish_request(&mut outgoing, built_in);
    }
    if let Some(trace) = &mut exchange.client.trace {
        trace.send_attempt(&mut outgoing);
    }
    Ok(outgoing)
}

/// Applies the forwarding headers, the route's options and the filters' edits, in that order.
pub fn for_instance(
    exchange: &Exchange<'_>,
    request: &RequestHead,
    endpoint: &Endpoint,
    forwarding: &Forwarding,
) -> Result<RequestHead, ProxyError> {
    let mut outgoing = forwarded_copy(request, &exchange.client);
    let (client, settings) = (&exchange.client, &exchange.config().routing.fabio);
    fabio::add_headers(&mut outgoing.headers, request, client, forwarding, settings);
    apply_forwarding(&mut outgoing, forwarding);
    exchange.chain.on_forward(&mut outgoing)?;
    if !forwarding.base_path.is_empty() {
        let path = format!("{}{}", forwarding.base_path, outgoing.path());
        outgoing.set_path(&path);
    }

    let (protocol, headers) = (forwarding.protocol, &mut outgoing.headers);
    // HTTP/1.1 requires `Host`, and HTTP/2 requires a value for it. Many servers refuse an empty
    // value in either version.
    if headers.get(name::HOST).is_none_or(<[u8]>::is_empty) {
        headers.set(name::HOST, endpoint.addresses.preferred().to_string());
    }
    if protocol.is_grpc() || request.headers.lists(name::TE, "trailers") {
        headers.set(name::TE, "trailers");
    }
    if !protocol.is_http2() {
        upgrade::copy_offer(request, headers);
    }
    Ok(outgoing)
}
