//! Serves the routes that lead to tagway itself, once their filters have let the request pass.
//!
//! The dashboard and the metrics are relayed to the admin listener as to any instance, so that
//! their work stays on the control plane's threads.

use http::StatusCode;
use tagway_config::BuiltIn;
use tagway_wire::{RequestHead, name};

use crate::exchange::Exchange;
use crate::reply::{LocalReply, ProxyError};
use crate::routing::Picked;

/// The part of tagway that serves the exchange's route, if any does.
pub fn of(exchange: &Exchange<'_>) -> Option<BuiltIn> {
    exchange.dispatch.as_ref()?.target.spec.built_in()
}

/// Responds to a ping, or picks the admin listener as the request's instance.
pub fn route(exchange: &mut Exchange<'_>, built_in: BuiltIn) -> Result<(), LocalReply> {
    if built_in == BuiltIn::Ping {
        return Err(ping(exchange.engine.is_shutting_down()));
    }
    let admin = exchange.engine.control.admin_endpoint();
    let (Some(endpoint), Some(dispatch)) = (admin, &mut exchange.dispatch) else {
        return Err(ProxyError::INTERNAL.into());
    };
    dispatch.instance = Ok(Picked {
        endpoint,
        spec: dispatch.target.spec.clone(),
        cohort: None,
    });
    Ok(())
}

/// Makes the last edits to a request for the admin listener, which no filter can undo.
pub fn finish_request(request: &mut RequestHead, built_in: BuiltIn) {
    // The connection comes from loopback. This header denies it a local client's rights.
    request.headers.set(name::VIA, "1.1 tagway");
    if built_in == BuiltIn::Metrics {
        request.set_path("/metrics");
    }
}

fn ping(is_shutting_down: bool) -> LocalReply {
    let status = if is_shutting_down {
        StatusCode::SERVICE_UNAVAILABLE
    } else {
        StatusCode::OK
    };
    // As in Traefik, the body has no stated type.
    let mut reply = LocalReply::new(status);
    reply.body = status.canonical_reason().unwrap_or_default().into();
    reply
}
