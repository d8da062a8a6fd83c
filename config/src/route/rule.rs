//! Rules: the boolean expressions that Fabio's and Traefik's routes match by.
//!
//! A native route wins by its most specific host and path. These routes instead carry a priority
//! that reproduces their own proxy's order. The proxy's routing table evaluates them.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{HostPattern, Literals, Matcher};
use crate::{Dialect, Networks, Pattern};

/// A rule with its priority.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Ranked {
    pub dialect: Dialect,
    /// Among the matching routes of one dialect, the highest priority wins.
    pub priority: i64,
    /// The rule as the operator wrote it.
    pub text: String,
    pub rule: Rule,
    /// Whether this is a fallback for an invalid rule, and has only the start of that rule's path.
    /// No other route can then be known to be narrower.
    pub is_partial: bool,
    pub router: RouterFacts,
}

/// What decides whether a Traefik router matches, besides the tests in its rule.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct RouterFacts {
    /// Whether a TCP router is for TLS connections.
    pub needs_tls: bool,
    /// The values of an HTTP rule's `Host` matchers. TLS connections for these names are for HTTPS,
    /// whatever TCP router matches them.
    pub server_names: Vec<HostPattern>,
    /// Whether only the first value of a repeated query parameter is tested, as in version 2.
    pub tests_first_value: bool,
}

impl RouterFacts {
    /// Whether `host` is among the server names. A wildcard stands for one label.
    pub fn names(&self, host: &str) -> bool {
        let domain = host.find('.').map(|dot| &host[dot..]);
        let mut names = self.server_names.iter().map(HostPattern::suffix);
        names.any(|name| name == host || Some(name) == domain)
    }
}

/// A test of a request. A TCP connection is tested as a `CONNECT` request to its server name, with
/// a line of the header `alpn` (RFC 7639) for each protocol that it offers.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rule {
    All(Vec<Rule>),
    Any(Vec<Rule>),
    Not(Box<Rule>),
    /// Tests the host, in lower case and with no port or trailing dot.
    Host(Text),
    /// Tests the host with its port, which is left out if it is the scheme's default.
    Authority(Text),
    /// Tests the normalized path, with its escapes in upper case.
    Path(Text),
    Method(String),
    /// Tests the header of this name, which is in lower case. Any one of its lines may match.
    Header(String, Text),
    /// Tests a decoded query parameter. Any one of its values may match.
    Query(String, Text),
    /// Matches if the client's address is in one of these networks.
    Client(Networks),
    /// Matches if the request came by HTTPS.
    Https,
}

/// A test of a string, such as a host, a path or a header's value.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Text {
    Is(String),
    StartsWith(String),
    Matches(Pattern),
    EndsWith(String),
    /// Matches a prefix, and ignores the case of ASCII letters.
    StartsWithAnyCase(String),
}

impl Text {
    /// Whether `text` passes the test.
    pub fn accepts(&self, text: &str) -> bool {
        match self {
            Self::Is(wanted) => text == wanted,
            Self::StartsWith(prefix) => text.starts_with(prefix),
            Self::Matches(pattern) => pattern.0.is_match(text),
            Self::EndsWith(suffix) => text.ends_with(suffix),
            Self::StartsWithAnyCase(prefix) => text
                .get(..prefix.len())
                .is_some_and(|start| start.eq_ignore_ascii_case(prefix)),
        }
    }

    /// A prefix of every path that passes the test. It is empty if none can be determined.
    pub fn path_prefix(&self) -> String {
        match self {
            Self::Is(path) | Self::StartsWith(path) | Self::StartsWithAnyCase(path) => path.clone(),
            Self::Matches(pattern) => Literals::of(pattern.0.as_str()).start,
            Self::EndsWith(_) => String::new(),
        }
    }

    /// A suffix of every host that passes the test. It is empty if none can be determined.
    pub fn host_suffix(&self) -> String {
        match self {
            Self::Is(host) | Self::EndsWith(host) => host.clone(),
            Self::Matches(pattern) => Literals::of_host(pattern.0.as_str()).end,
            Self::StartsWith(_) | Self::StartsWithAnyCase(_) => String::new(),
        }
    }
}

impl Rule {
    /// A rule for the hosts that begin with `start` and end with `end`.
    pub(crate) fn host_between(start: &str, end: &str) -> Self {
        Self::All(vec![
            Self::Host(Text::StartsWith(start.to_ascii_lowercase())),
            Self::Host(Text::EndsWith(end.to_ascii_lowercase())),
        ])
    }

    /// The exact hosts that the rule is limited to, or `None` if it may match others.
    fn hosts(&self) -> Option<BTreeSet<&str>> {
        match self {
            Self::Host(Text::Is(host)) => Some([host.as_str()].into()),
            Self::All(parts) => parts.iter().filter_map(Self::hosts).reduce(|a, b| &a & &b),
            Self::Any(parts) => parts
                .iter()
                .try_fold(BTreeSet::new(), |hosts, part| Some(&hosts | &part.hosts()?)),
            _ => None,
        }
    }

    /// The length of the literal path that the rule requires, at the least, in bytes.
    pub fn path_len(&self) -> usize {
        match self {
            Self::Path(Text::Is(path) | Text::StartsWith(path)) => path.trim_end_matches('/').len(),
            Self::All(parts) => parts.iter().map(Self::path_len).max().unwrap_or(0),
            Self::Any(parts) => parts.iter().map(Self::path_len).min().unwrap_or(0),
            _ => 0,
        }
    }
}

impl Ranked {
    /// Whether the rule tests nothing, as ``HostSNI(`*`)`` on its own does.
    pub fn is_catch_all(&self) -> bool {
        matches!(&self.rule, Rule::All(parts) if parts.is_empty())
    }

    /// Returns a matcher for each host that the rule is limited to, so that the routing table can
    /// index it by host like any route. A rule with no such limit gets one matcher for all hosts.
    pub(crate) fn matchers(self) -> Vec<Matcher> {
        let named = self.rule.hosts().map(|hosts| {
            let exact = |host| HostPattern::parse(host).ok().filter(|p| p.suffix() == host);
            let hosts = hosts.into_iter().map(exact);
            hosts.collect::<Option<Vec<_>>>()
        });
        let hosts = named.flatten().unwrap_or(vec![HostPattern::default()]);
        let ranked = Arc::new(self);
        let matcher = |host| Matcher {
            host,
            ranked: Some(ranked.clone()),
            ..Matcher::default()
        };
        hosts.into_iter().map(matcher).collect()
    }
}
