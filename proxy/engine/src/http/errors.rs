//! Fetches the pages that `errors` filters ask for.
//!
//! A page is read whole before anything is sent. So if it cannot be had, the client can still get
//! the response that it was to replace.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use http::{Method, StatusCode};
use tagway_config::ErrorsFilter;
use tagway_wire::{Frame, RequestHead, ResponseHead, name};
use tokio::time::timeout;

use super::grpc;
use super::subrequest::{self, Answer};
use crate::exchange::Exchange;
use crate::filters::Errors;
use crate::headers::forwarded_copy;
use crate::reply::{LocalReply, ProxyError};
use crate::telemetry::Cause;
use crate::transport::ByteQueue;
use crate::upstream::{Attempts, Delivery, Picker, WeightedEndpoint};

const MAX_PAGE_SIZE: usize = 1 << 20;
/// How many of the page service's instances are tried.
const MAX_ATTEMPTS: usize = 3;

/// The request's headers that are meant for the original URL, and not for the page.
const NOT_FOR_THE_PAGE: [&str; 9] = [
    "Authorization",
    "Content-Type",
    "Content-Encoding",
    "Range",
    "If-Range",
    "If-Match",
    "If-None-Match",
    "If-Modified-Since",
    "If-Unmodified-Since",
];
/// The page's headers that describe it as a file, and would be untrue of the original URL.
const NOT_FROM_THE_PAGE: [&str; 4] = ["ETag", "Last-Modified", "Expires", "Accept-Ranges"];
/// The original response's headers that a client needs in order to act on its status.
const KEPT_FROM_THE_ORIGINAL: [&str; 6] = [
    "WWW-Authenticate",
    "Retry-After",
    "Allow",
    "Location",
    "Content-Range",
    "Proxy-Status",
];

/// The filter that replaces a response with this status, and the status to send with its page. The
/// filter nearest to the instance wins.
pub fn filter_for(
    exchange: &Exchange<'_>,
    request: &RequestHead,
    status: StatusCode,
) -> Option<(Arc<Errors>, StatusCode)> {
    let mut filters = exchange.chain.directives.errors.iter().rev();
    let (filter, status) = filters.find_map(|it| Some((it, it.settings.status_for(status)?)))?;
    (!grpc::is_call(request)).then(|| (filter.clone(), status))
}

/// Puts a page in one of tagway's own replies, if a filter asks for one and it can be had.
pub async fn dress_reply(
    exchange: &mut Exchange<'_>,
    request: &RequestHead,
    reply: &mut LocalReply,
) {
    // Maintenance has a page of its own, which says more than one about a 503.
    if reply.cause == Some(Cause::Maintenance) {
        return;
    }
    if let Some(page) = page_for(exchange, request, &reply.head).await {
        (reply.head, reply.body) = (page.head, page.body);
    }
}

/// The reply to send in place of `original`. `None` if no filter asks for one, or if the page
/// cannot be had.
pub async fn page_for(
    exchange: &mut Exchange<'_>,
    request: &RequestHead,
    original: &ResponseHead,
) -> Option<LocalReply> {
    let (filter, status) = filter_for(exchange, request, original.status)?;
    let settings = &filter.settings;
    let asked = page_request(exchange, request, settings, original.status, status);
    let fetched = timeout(settings.timeout, fetch(exchange, settings, &asked, status)).await;
    match fetched.unwrap_or(Err(ProxyError::RESPONSE_TIMEOUT.text)) {
        Ok((head, body)) => {
            exchange.counters().error_pages_served.add(1);
            exchange.summary.error_page = Some(Ok(()));
            let mut reply = to_reply(head, body, original, status);
            // Traefik's middleware leaves caching to the page's service.
            if settings.traefik_service.is_none() {
                forbid_caching(&mut reply.head);
            }
            Some(reply)
        }
        Err(cause) => {
            exchange.counters().error_pages_failed.add(1);
            exchange.summary.error_page = Some(Err(cause));
            filter.warn(cause);
            None
        }
    }
}

fn page_request(
    exchange: &Exchange<'_>,
    request: &RequestHead,
    settings: &ErrorsFilter,
    original: StatusCode,
    status: StatusCode,
) -> RequestHead {
    let client = &exchange.client;
    let scheme = if client.is_https { "https" } else { "http" };
    let url = format!(
        "{scheme}://{}{}",
        request.host(),
        request.with_query(request.path())
    );
    let url: String = form_urlencoded::byte_serialize(url.as_bytes()).collect();
    let target = settings
        .path
        .replace("{status}", status.as_str())
        .replace("{originalStatus}", original.as_str())
        .replace("{url}", &url);

    let mut asked = RequestHead::default();
    asked.method = Method::GET;
    asked.headers = forwarded_copy(request, client).headers;
    match target.split_once('?') {
        Some((path, query)) => {
            asked.set_path(path);
            asked.set_query(query);
        }
        None => asked.set_path(&target),
    }
    for header in NOT_FOR_THE_PAGE {
        asked.headers.remove(header);
    }
    if let Some(trace) = &client.trace {
        trace.propagate(&mut asked.headers);
    }
    asked
}

/// Gets the page from an instance of the filter's service. The error says why it cannot be had.
async fn fetch(
    exchange: &Exchange<'_>,
    settings: &ErrorsFilter,
    asked: &RequestHead,
    status: StatusCode,
) -> Result<(ResponseHead, Bytes), &'static str> {
    let mut cause = ProxyError::NO_HEALTHY_INSTANCE.text;
    let pool = exchange.engine.control.page_pool(settings).ok_or(cause)?;
    let mut attempts = Attempts::default();
    for _ in 0..MAX_ATTEMPTS {
        let mut picker = Picker {
            attempts: &attempts,
            settings: &exchange.config().upstream,
            now: Instant::now(),
            rng: fastrand::Rng::new(),
        };
        let instance = picker.pick(&pool).ok_or(cause)?;
        let request = addressed_to(instance, asked);
        match subrequest::send(exchange, instance, request, &ByteQueue::default()).await {
            Ok(answer) => return read_page(exchange, answer, status).await,
            Err(error) => cause = error.text,
        }
        attempts.record_failure(
            &instance.endpoint,
            Delivery::Unreachable,
            true,
            Instant::now(),
        );
    }
    Err(cause)
}

/// A copy of the request with the `Host` that the instance expects.
fn addressed_to(instance: &WeightedEndpoint, asked: &RequestHead) -> RequestHead {
    let mut request = asked.clone();
    if let Some(host) = &instance.spec.forwarding.host {
        request.headers.set(name::HOST, host);
    } else if request.host().is_empty() {
        let address = instance.endpoint.addresses.preferred();
        request.headers.set(name::HOST, address.to_string());
    }
    request
}

async fn read_page(
    exchange: &Exchange<'_>,
    mut answer: Answer,
    status: StatusCode,
) -> Result<(ResponseHead, Bytes), &'static str> {
    // Some services send each page with the status that it is about, and a login page may come
    // with a redirect or a 403.
    let sent = answer.head.status;
    let is_page = sent == status || !(sent == StatusCode::NOT_FOUND || sent.is_server_error());
    if !is_page || sent.is_informational() {
        subrequest::discard(exchange, answer.upstream, answer.lease.endpoint()).await;
        return Err("the service answered with an error");
    }
    let mut body = BytesMut::new();
    let cut_short = |_| "the page was cut short";
    while let Frame::Data(data) = answer.upstream.next_frame().await.map_err(cut_short)? {
        if body.len() + data.len() > MAX_PAGE_SIZE {
            return Err("the page is larger than 1 MiB");
        }
        body.extend_from_slice(&data);
    }
    let (connector, endpoint) = (&exchange.engine.connector, answer.lease.endpoint());
    connector.release(answer.upstream, endpoint, exchange.config(), Instant::now());
    Ok((answer.head, body.freeze()))
}

fn forbid_caching(page: &mut ResponseHead) {
    for header in NOT_FROM_THE_PAGE {
        page.headers.remove(header);
    }
    page.headers.set("Cache-Control", "no-store");
}

fn to_reply(
    page: ResponseHead,
    body: Bytes,
    original: &ResponseHead,
    status: StatusCode,
) -> LocalReply {
    let mut reply = LocalReply::new(status);
    reply.body = body;
    let headers = &mut reply.head.headers;
    *headers = page.headers;
    headers.remove_hop_by_hop();
    headers.remove(name::CONTENT_LENGTH);
    for header in KEPT_FROM_THE_ORIGINAL {
        if !headers.contains(header) {
            for value in original.headers.get_all(header) {
                headers.append(header, value);
            }
        }
    }
    reply
}
