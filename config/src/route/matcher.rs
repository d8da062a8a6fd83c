//! The part of a route that says which requests it is for.
//!
//! A native route matches by host, path prefix and conditions. A route from another proxy's tags
//! adds a [`Ranked`] rule. The proxy's routing table does the matching; this module parses and
//! formats.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use http::{HeaderName, Method};

use super::Ranked;
use crate::address::is_host_name;
use crate::mask::{MASKED, mask};
use crate::text::split_list;
use crate::{normalize_path, upper_case_escapes};

/// The most segments in a route's path. This bounds the look-ups that one request can cause.
pub const MAX_PATH_SEGMENTS: usize = 32;

/// The requests or connections that a route is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Matcher {
    pub host: HostPattern,
    /// The path prefix, normalized and with no trailing slash. The root is the empty string.
    pub path: String,
    /// Further tests, all of which a request must pass.
    pub conditions: BTreeSet<Condition>,
    /// Whether the route is for TCP connections. The host is then the TLS server name (SNI).
    pub tcp: bool,
    /// Whether the route is for UDP flows. It then has no host, and takes all of its listeners' flows.
    pub udp: bool,
    /// The rule of a Fabio or Traefik route, which also decides its precedence. The path is then
    /// empty.
    pub ranked: Option<Arc<Ranked>>,
}

/// An exact host, a wildcard or any host. It is stored as `a.com`, as `.a.com` for `*.a.com`, or as
/// the empty string.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPattern(String);

/// A route's `if-header=`, `if-cookie=` or `if-method=` test.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Condition {
    /// A header's name and value. With no value, the header only has to be present.
    Header(String, Option<String>),
    /// A cookie's name and value. With no value, the cookie only has to be present.
    Cookie(String, Option<String>),
    /// The methods that match.
    Method(BTreeSet<String>),
}

impl Matcher {
    /// Reads `[HOST][/PATH]`, or the `:PORT` of a TCP route.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.contains("://") {
            return Err(format!("write {text:?} without its scheme, as HOST/PATH"));
        }
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let tcp = host
            .strip_prefix(':')
            .is_some_and(|port| port.parse::<u16>().is_ok());
        Ok(Self {
            tcp,
            host: HostPattern::parse(if tcp { "" } else { host })?,
            path: parse_path_prefix(path)?,
            ..Self::default()
        })
    }

    /// Whether the route is for HTTP requests, and neither for TCP nor for UDP.
    pub fn is_http(&self) -> bool {
        !self.tcp && !self.udp
    }

    /// Guesses what an invalid `text` was meant to be, by dropping its scheme and cutting it at its
    /// first pattern or separator.
    pub(crate) fn best_guess(text: &str) -> Option<Self> {
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let host = host.split([',', ';']).next()?;
        let path = path.split(['*', '?', '#', '{', ',', ';']).next()?;
        Self::parse(&format!("{host}{path}")).ok()
    }

    /// Returns the matcher by which a `[[clash]]` table refers to the route. A TCP or UDP route by
    /// port is `:PORT` there, and stays distinct from the HTTP route for `/`.
    pub fn without_conditions(&self) -> Self {
        Self {
            conditions: BTreeSet::new(),
            ranked: None,
            tcp: !self.is_http() && self.host.0.is_empty(),
            udp: false,
            ..self.clone()
        }
    }
}

/// Validates and normalizes a route's path prefix, and removes its trailing slash.
pub(super) fn parse_path_prefix(text: &str) -> Result<String, String> {
    if text.is_empty() {
        return Ok(String::new());
    }
    let is_plain = |c: char| c.is_ascii_graphic() && !"?#*\"<>\\`{}".contains(c);
    if let Some(odd) = text.chars().find(|c| !is_plain(*c)) {
        return Err(format!(
            "the path {text:?} holds {odd:?}: a path is a plain prefix, percent-encoded, with no pattern or query"
        ));
    }
    let path = normalize_path(text, true).map_err(|cause| format!("{text:?}: {cause}"))?;
    let path = path.trim_end_matches('/');
    if path.matches('/').count() > MAX_PATH_SEGMENTS {
        return Err(format!(
            "a path may have at most {MAX_PATH_SEGMENTS} segments"
        ));
    }
    Ok(upper_case_escapes(path).into_owned())
}

impl HostPattern {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let host = match lower.rsplit_once(':') {
            Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => host,
            _ => &lower,
        };
        let bracketed = host.strip_prefix('[').and_then(|h| h.strip_suffix(']'));
        if matches!(host, "" | "*")
            || is_host_name(host.strip_prefix("*.").unwrap_or(host))
            || bracketed.is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok())
        {
            return Ok(Self(
                host.trim_start_matches('*').trim_end_matches('.').into(),
            ));
        }
        Err(format!(
            "{text:?} is not a host: write one ASCII name such as shop.example.com or *.example.com"
        ))
    }

    /// The text that a matching host ends in.
    pub fn suffix(&self) -> &str {
        &self.0
    }

    /// Whether the pattern matches only one host.
    pub fn is_exact(&self) -> bool {
        !self.0.is_empty() && !self.0.starts_with('.')
    }

    /// Whether `host` matches. It must be in lower case, with no port or trailing dot.
    pub fn matches(&self, host: &str) -> bool {
        if self.is_exact() {
            host == self.0
        } else {
            host.ends_with(&self.0)
        }
    }
}

impl Condition {
    pub(super) fn header(text: &str) -> Result<Self, String> {
        let (name, value) = name_and_value(text)?;
        Ok(Self::Header(name.to_ascii_lowercase(), value))
    }

    pub(super) fn cookie(text: &str) -> Result<Self, String> {
        name_and_value(text).map(|(name, value)| Self::Cookie(name, value))
    }

    pub(super) fn method(text: &str) -> Result<Self, String> {
        let method = |word: &str| match word.to_ascii_uppercase().parse::<Method>() {
            Ok(method) if !word.contains('|') => Ok(method.to_string()),
            _ => Err(format!("{word:?} is not a method: write it like GET,HEAD")),
        };
        split_list(text)
            .map(method)
            .collect::<Result<_, _>>()
            .map(Self::Method)
    }
}

fn name_and_value(text: &str) -> Result<(String, Option<String>), String> {
    let (name, value) = match text.split_once([':', '=']) {
        Some((name, value)) => (name.trim(), Some(value.trim().to_owned())),
        None => (text, None),
    };
    match name.parse::<HeaderName>() {
        Ok(_) => Ok((name.to_owned(), value)),
        Err(_) => Err(format!("{text:?} is not NAME:VALUE")),
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let star = if self.0.starts_with('.') { "*" } else { "" };
        write!(f, "{star}{}", self.0)
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (option, name, value) = match self {
            Self::Header(name, value) => ("if-header", name, value),
            Self::Cookie(name, value) => ("if-cookie", name, value),
            Self::Method(methods) => {
                return write!(f, "if-method={}", Vec::from_iter(methods.clone()).join(","));
            }
        };
        write!(f, "{option}={name}")?;
        let Some(value) = value else { return Ok(()) };
        // The value is masked in its tag form, since the name shows whether it is a credential.
        let written = format!("{option}=\"{name}:{value}\"");
        let is_secret = mask(&written) != written;
        write!(f, ":{}", if is_secret { MASKED } else { value })
    }
}

/// Formats the matcher for people. Credentials are masked, so two different matchers may look
/// alike.
impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ranked) = &self.ranked {
            return f.write_str(&mask(&ranked.text));
        }
        if self.udp {
            return f.write_str("* proto=udp");
        }
        if self.tcp {
            let any = if self.host.0.is_empty() { "*" } else { "" };
            return write!(f, "{any}{} proto=tcp", self.host);
        }
        let path = if self.path.is_empty() {
            "/"
        } else {
            &self.path
        };
        write!(f, "{}{path}", self.host)?;
        self.conditions.iter().try_for_each(|c| write!(f, " {c}"))
    }
}
