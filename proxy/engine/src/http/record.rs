//! The last stage of a request: updates the metrics and writes the access log.
//!
//! Credentials in URLs are removed before they reach the log.

use std::borrow::Cow;

use http::Version;
use tagway_wire::{Headers, RequestHead};

use crate::exchange::Exchange;
use crate::telemetry::RequestRecord;

pub fn record(exchange: &mut Exchange<'_>, request: &RequestHead) {
    // If no instance sent a head, the wait ended just now, with a local reply or the client
    // leaving.
    let wait = exchange.summary.head_time;
    let wait = wait.unwrap_or_else(|| exchange.started.elapsed());
    exchange.record_end(wait);
    let (counters, summary) = (exchange.counters(), &exchange.summary);
    counters.latency.record(wait);
    counters.bytes_in.add(summary.bytes_in);
    counters.bytes_out.add(summary.bytes_out);
    counters.count(summary.status);

    let id = exchange.client.request_id.as_ref();
    if let Some(cause) = summary.error {
        tracing::debug!(id = %id.escape_ascii(), status = summary.status, cause, "request failed");
    }
    let Some(log) = &exchange.engine.access_log else {
        return;
    };
    let header = |name| request.headers.get(name).map(String::from_utf8_lossy);
    // A head that could not be read has no path.
    let path = Some(request.path()).filter(|path| !path.is_empty());
    let query = request.query().filter(|_| log.shows_query);
    let query = query.map(String::from_utf8_lossy);
    let own_trace_id = exchange.client.trace.as_ref().map(|it| it.id().to_string());
    log.write(RequestRecord {
        method: path.map(|_| request.method.as_str()),
        host: without_userinfo(request.host()),
        path: path.map(|path| {
            if path.starts_with('/') {
                path
            } else {
                without_userinfo(path)
            }
        }),
        query: query.as_deref(),
        protocol: match request.version {
            Version::HTTP_3 => "HTTP/3.0",
            Version::HTTP_2 => "HTTP/2.0",
            Version::HTTP_11 => "HTTP/1.1",
            _ => "HTTP/1.0",
        },
        referer: header("Referer").map(|url| Cow::Owned(without_secrets(&url))),
        user_agent: header("User-Agent"),
        request_id: Some(String::from_utf8_lossy(id)),
        trace_id: own_trace_id
            .as_deref()
            .or_else(|| trace_id(&request.headers)),
        ..exchange.to_record()
    });
}

fn without_userinfo(authority: &str) -> &str {
    authority
        .rsplit_once('@')
        .map_or(authority, |(_, host)| host)
}

/// The URL without its userinfo, query and fragment.
fn without_secrets(url: &str) -> String {
    let url = &url[..url.find(['?', '#']).unwrap_or(url.len())];
    let (scheme, rest) = url.split_at(url.find("//").map_or(0, |at| at + 2));
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    [scheme, without_userinfo(authority), path].concat()
}

/// The trace ID from the W3C `traceparent` header. An ID of all zeros means none.
fn trace_id(headers: &Headers) -> Option<&str> {
    let id = headers.get_str("traceparent")?.split('-').nth(1)?;
    let is_hex = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_hex && id.bytes().any(|byte| byte != b'0')).then_some(id)
}
