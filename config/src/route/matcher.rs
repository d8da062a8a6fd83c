//! Which requests a route is for.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use http::{HeaderName, Method};

use super::Ranked;
use crate::address::is_host_name;
use crate::mask::{MASKED, mask};
use crate::words::split_list;
use crate::{normalize_path, upper_case_escapes};

/// Bounds the look-ups that one request can cause.
pub const MAX_PATH_SEGMENTS: usize = 32;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Matcher {
    pub host: HostPattern,
    /// Normalised, with no trailing slash: the root is the empty string.
    pub path: String,
    pub conditions: BTreeSet<Condition>,
    /// For whole connections, whose host is the name that a TLS client asks for.
    pub tcp: bool,
    /// A further test, which also decides precedence. The path is then empty.
    pub ranked: Option<Arc<Ranked>>,
}

/// Held as the text that a host must end in: `a.com` exactly, `.a.com` for `*.a.com`, or nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPattern(String);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Condition {
    /// With no value, the header only has to be there.
    Header(String, Option<String>),
    Cookie(String, Option<String>),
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

    /// What a faulty `text` most likely meant: it without its scheme, and up to its first pattern.
    pub(crate) fn nearest(text: &str) -> Option<Self> {
        let text = text.split_once("://").map_or(text, |(_, rest)| rest);
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let host = host.split([',', ';']).next()?;
        let path = path.split(['*', '?', '#', '{', ',', ';']).next()?;
        Self::parse(&format!("{host}{path}")).ok()
    }

    /// What a `[[clash]]` table knows the route by. A port's route is not that of `/`.
    pub fn without_conditions(&self) -> Self {
        Self {
            conditions: BTreeSet::new(),
            ranked: None,
            tcp: self.tcp && self.host.0.is_empty(),
            ..self.clone()
        }
    }
}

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

    pub fn suffix(&self) -> &str {
        &self.0
    }

    pub fn is_exact(&self) -> bool {
        !self.0.is_empty() && !self.0.starts_with('.')
    }

    /// `host` is in lower case, with no port or trailing dot.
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
        // As a tag would have it, since the name tells whether the value is a credential.
        let written = format!("{option}=\"{name}:{value}\"");
        let is_secret = mask(&written) != written;
        write!(f, ":{}", if is_secret { MASKED } else { value })
    }
}

/// For people: credentials are masked, so two matchers may look alike.
impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(ranked) = &self.ranked {
            return f.write_str(&mask(&ranked.text));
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
