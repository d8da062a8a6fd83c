//! What routing may know of a request.

use std::borrow::Cow;
use std::net::IpAddr;

use http::header::COOKIE;
use http::{HeaderMap, Method};
use tagway_config::{Condition, Matcher, strip_path_prefix};

#[derive(Debug, Clone, Copy)]
pub struct Request<'a> {
    pub listener: &'a str,
    /// A whole connection, which has only a host and a client.
    pub tcp: bool,
    /// As [`normalize_host`] gives it.
    pub host: &'a str,
    /// Normalised, and without the query.
    pub path: &'a str,
    pub query: &'a str,
    /// Whether the client used TLS, here or at a trusted proxy.
    pub https: bool,
    pub method: &'a Method,
    pub headers: &'a HeaderMap,
    pub client: IpAddr,
}

impl<'a> Request<'a> {
    /// A plain GET from loopback on the listener `web`, for tests and benchmarks.
    pub fn sample(host: &'a str, path: &'a str, headers: &'a HeaderMap) -> Self {
        Self {
            listener: "web",
            tcp: false,
            host,
            path,
            query: "",
            https: false,
            method: &Method::GET,
            headers,
            client: [127, 0, 0, 1].into(),
        }
    }

    pub fn matches(&self, matcher: &Matcher) -> bool {
        matcher.host.matches(self.host)
            && strip_path_prefix(self.path, &matcher.path).is_some()
            && self.meets_conditions(matcher)
    }

    pub(super) fn meets_conditions(&self, matcher: &Matcher) -> bool {
        matcher.ranked.iter().all(|ranked| self.meets(&ranked.rule))
            && matcher.conditions.iter().all(|c| self.meets_condition(c))
    }

    pub(super) fn meets_condition(&self, condition: &Condition) -> bool {
        let is = |wanted: &Option<String>, value: &[u8]| {
            (wanted.as_ref()).is_none_or(|wanted| wanted.as_bytes() == value)
        };
        match condition {
            Condition::Method(methods) => methods.contains(self.method.as_str()),
            Condition::Cookie(name, wanted) => {
                cookie(self.headers, name).is_some_and(|v| is(wanted, v))
            }
            Condition::Header(name, wanted) => {
                (self.headers.get_all(name).iter()).any(|value| is(wanted, value.as_bytes()))
            }
        }
    }
}

pub fn cookie<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    (headers.get_all(COOKIE).iter())
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .find_map(|pair| {
            pair.trim_ascii()
                .strip_prefix(name.as_bytes())?
                .strip_prefix(b"=")
        })
}

/// Lower case, with no port and no trailing dot.
pub fn normalize_host(authority: &str) -> Cow<'_, str> {
    let host = match authority.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => host,
        _ => authority,
    };
    let host = host.trim_end_matches('.');
    if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
        Cow::Owned(host.to_ascii_lowercase())
    } else {
        Cow::Borrowed(host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_ignore_case_port_and_a_trailing_dot() {
        for (authority, host) in [
            ("A.com.:80", "a.com"),
            ("[::1]:80", "[::1]"),
            ("[::1]", "[::1]"),
        ] {
            assert_eq!(normalize_host(authority), host);
        }
    }
}
