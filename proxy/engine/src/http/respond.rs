//! Finishes response heads on their way to the client, and sends local replies.
//!
//! [`prepare`] runs on every final response, whether it comes from an instance or from tagway.

use std::future::poll_fn;

use http::StatusCode;
use pingora_core::protocols::http::date::get_cached_date;
use tagway_wire::{BodyLength, Frame, RequestHead, ResponseHead, name};
use tokio::time::timeout;

use super::{error_page, grpc, https};
use crate::exchange::Exchange;
use crate::filters::ResponseContext;
use crate::reply::LocalReply;
use crate::transport::{self, Downstream};

/// Runs the response filters on a final response, and adds tagway's own headers.
pub fn prepare(
    exchange: &Exchange<'_>,
    downstream: &mut dyn Downstream,
    request: &RequestHead,
    response: &mut ResponseHead,
) {
    // Check here, because a shutdown may have begun since the request arrived.
    if exchange.engine.is_shutting_down() {
        downstream.close_after_response();
    }
    if exchange.listener.tls {
        https::add_hsts(response, &exchange.config().tls);
        https::advertise_http3(exchange, response);
    }
    if !response.headers.contains(name::DATE) {
        response.headers.append(name::DATE, get_cached_date());
    }
    let context = ResponseContext {
        request,
        client: &exchange.client,
        instance: exchange.affinity_token(),
    };
    exchange.chain.on_response(&context, response);
    response
        .headers
        .set(name::X_REQUEST_ID, &exchange.client.request_id);
}

/// Sends a local reply, and notes its status for the access log.
pub async fn send_reply(
    exchange: &mut Exchange<'_>,
    downstream: &mut dyn Downstream,
    request: &RequestHead,
    reply: LocalReply,
) {
    exchange.summary.status = reply.head.status.as_u16();
    exchange.summary.error = reply.error;
    exchange.summary.cause = reply.cause;
    let reply = error_page::for_browsers(exchange, request, reply);
    if queue_reply(exchange, downstream, request, reply).is_ok() {
        flush(exchange, downstream).await;
    }
}

fn queue_reply(
    exchange: &mut Exchange<'_>,
    downstream: &mut dyn Downstream,
    request: &RequestHead,
    reply: LocalReply,
) -> Result<(), transport::Error> {
    let (mut head, mut body) = (*reply.head, reply.body);
    prepare(exchange, downstream, request, &mut head);
    if grpc::is_call(request) {
        grpc::make_trailers_only(&mut head, &body);
        body.clear();
    } else if !matches!(
        head.status,
        StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
    ) {
        head.headers
            .set(name::CONTENT_LENGTH, body.len().to_string());
    }
    if body.is_empty() || !head.may_have_body(&request.method) {
        downstream.queue_head(head, BodyLength::Empty)?;
    } else {
        exchange.summary.bytes_out = body.len() as u64;
        downstream.queue_head(head, BodyLength::Known(body.len() as u64))?;
        downstream.queue_frame(Frame::Data(body))?;
    }
    downstream.queue_frame(Frame::END)
}

/// Sends what is queued. Gives up if the client has left, or does not read within the write
/// timeout.
pub async fn flush(exchange: &Exchange<'_>, downstream: &mut dyn Downstream) {
    let limit = exchange.config().limits.write_timeout;
    let _ = timeout(limit, poll_fn(|cx| downstream.poll_flush(cx))).await;
}
