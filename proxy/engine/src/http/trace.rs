//! Ends a request's spans, with the facts that its exchange has gathered.

use tagway_wire::RequestHead;

use crate::exchange::Exchange;
use crate::reply::ProxyError;
use crate::telemetry::traces::ServedRequest;

/// Does nothing if the request is not sampled, or if its spans have ended already.
pub fn end_spans(exchange: &mut Exchange<'_>, head: &RequestHead) {
    let Some(mut trace) = exchange.client.trace.take_if(|trace| trace.is_recording()) else {
        return;
    };
    let (client, summary) = (&exchange.client, &exchange.summary);
    let has_left = summary.status == ProxyError::CANCELLED.status && summary.head_time.is_none();
    let dispatch = exchange.dispatch.as_ref();
    let instance = exchange.endpoint().map(|endpoint| &**endpoint);
    trace.end(ServedRequest {
        head,
        is_https: client.is_https,
        client: client.address,
        peer: client.peer.address,
        request_id: client.request_id.as_ref(),
        destination: dispatch.map(|dispatch| dispatch.destination(instance)),
        status: (!has_left).then_some(summary.status),
        refusal: summary.error,
    });
    // The access log still needs the trace's ID.
    exchange.client.trace = Some(trace);
}
