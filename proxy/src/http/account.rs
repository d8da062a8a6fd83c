//! Counts a request that has ended, and writes its line in the access log.

use std::borrow::Cow;

use http::header::{REFERER, USER_AGENT};
use http::{HeaderMap, Version};
use pingora_core::protocols::http::ServerSession;

use super::{Exchange, Proxy, url};
use crate::telemetry::Visit;

impl Proxy {
    pub(super) fn account_for(&self, session: &ServerSession, exchange: &Exchange, status: u16) {
        let counters = (exchange.dispatch.as_ref()).map_or(&self.unrouted, |to| &to.counters);
        let (bytes_in, bytes_out) = (
            session.body_bytes_read() as u64,
            session.body_bytes_sent() as u64,
        );
        // With no head from an instance, the wait ended just now: by our own reply, or the client's leaving.
        let wait = (exchange.progress.head).unwrap_or_else(|| exchange.started.elapsed());
        counters.latency.record(wait);
        counters.bytes_in.add(bytes_in);
        counters.bytes_out.add(bytes_out);
        counters.count(status);

        let Some(log) = &self.access_log else {
            return;
        };
        let request = session.req_header();
        let header = |name| {
            Some(String::from_utf8_lossy(
                request.headers.get(name)?.as_bytes(),
            ))
        };
        let visit = Visit {
            method: Some(request.method.as_str()),
            host: without_login(url::host(request)),
            path: Some(request.uri.path()),
            query: request.uri.query().filter(|_| log.shows_query),
            protocol: match request.version {
                Version::HTTP_2 => "HTTP/2.0",
                Version::HTTP_11 => "HTTP/1.1",
                _ => "HTTP/1.0",
            },
            status,
            bytes_in,
            bytes_out,
            referer: header(REFERER).map(|url| Cow::Owned(without_secrets(&url))),
            user_agent: header(USER_AGENT),
            request_id: Some(String::from_utf8_lossy(exchange.id.as_bytes())),
            trace_id: trace_id(&request.headers),
            listener: &self.listener.name,
        };
        log.write(exchange, visit);
    }
}

fn without_login(authority: &str) -> &str {
    authority
        .rsplit_once('@')
        .map_or(authority, |(_, host)| host)
}

/// Without its login, query and fragment.
fn without_secrets(url: &str) -> String {
    let url = &url[..url.find(['?', '#']).unwrap_or(url.len())];
    let (scheme, rest) = url.split_at(url.find("//").map_or(0, |at| at + 2));
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    [scheme, without_login(authority), path].concat()
}

/// The second field of W3C's `traceparent`. All zeros means none.
fn trace_id(headers: &HeaderMap) -> Option<&str> {
    let id = headers
        .get("traceparent")?
        .to_str()
        .ok()?
        .split('-')
        .nth(1)?;
    let is_hex = id.len() == 32 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    (is_hex && id.bytes().any(|byte| byte != b'0')).then_some(id)
}
