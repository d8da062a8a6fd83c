//! The view of a request that routing uses, and the test of whether it matches a route.
//!
//! The listeners, the admin API's explain route and the benchmarks all build the same [`Request`].

use std::net::IpAddr;

use http::Method;
use tagway_config::{Condition, Matcher, strip_path_prefix};
use tagway_wire::Headers;

use crate::headers::cookie;

/// The parts of a request that routes can match on.
#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub listener: &'a str,
    /// True for a TCP connection, which has only a host, a client and the header `alpn`.
    /// A UDP flow is routed in the same way, and its listener tells it apart.
    pub tcp: bool,
    /// The host, as `normalize_host` returns it.
    pub host: &'a str,
    /// The normalized path, without the query.
    pub path: &'a str,
    pub query: &'a [u8],
    /// Whether the client used TLS, here or at a trusted proxy.
    pub https: bool,
    pub method: &'a Method,
    pub headers: &'a Headers,
    pub client: IpAddr,
}

impl<'a> Request<'a> {
    /// A plain GET from loopback on the listener `web`, for tests and benchmarks.
    pub fn sample(host: &'a str, path: &'a str, headers: &'a Headers) -> Self {
        Self {
            listener: "web",
            tcp: false,
            host,
            path,
            query: b"",
            https: false,
            method: &Method::GET,
            headers,
            client: [127, 0, 0, 1].into(),
        }
    }

    /// A TCP connection that has sent nothing, or has not begun with TLS.
    pub fn connection(listener: &'a str, client: IpAddr, headers: &'a Headers) -> Self {
        Self {
            listener,
            tcp: true,
            method: &Method::CONNECT,
            client,
            ..Self::sample("", "", headers)
        }
    }

    pub fn matches(&self, matcher: &Matcher) -> bool {
        matcher.host.matches(self.host)
            && strip_path_prefix(self.path, &matcher.path).is_some()
            && self.meets_conditions(matcher)
    }

    /// Whether the request meets the matcher's rule and conditions. Its host and path are not
    /// checked.
    pub(super) fn meets_conditions(&self, matcher: &Matcher) -> bool {
        matcher
            .ranked
            .iter()
            .all(|ranked| self.meets_ranked(ranked))
            && matcher.conditions.iter().all(|c| self.meets_condition(c))
    }

    pub(super) fn meets_condition(&self, condition: &Condition) -> bool {
        let is = |wanted: &Option<String>, value: &[u8]| {
            wanted
                .as_ref()
                .is_none_or(|wanted| wanted.as_bytes() == value)
        };
        match condition {
            Condition::Method(methods) => methods.contains(self.method.as_str()),
            Condition::Cookie(name, wanted) => {
                cookie(self.headers, name).is_some_and(|v| is(wanted, v))
            }
            Condition::Header(name, wanted) => {
                self.headers.search(name).any(|value| is(wanted, value))
            }
        }
    }
}
