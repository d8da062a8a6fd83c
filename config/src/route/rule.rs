//! Routes that are chosen by a rule and a priority, as other proxies' tags ask.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{HostPattern, Literals, Matcher};
use crate::{Dialect, Networks, Pattern};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Ranked {
    pub dialect: Dialect,
    /// The highest wins, within one dialect.
    pub priority: i64,
    /// As operators know the rule.
    pub text: String,
    pub rule: Rule,
    /// The rule stands in for a refused one, and has only the start of its path. No route can then
    /// be known to be narrower.
    pub is_partial: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rule {
    All(Vec<Rule>),
    Any(Vec<Rule>),
    Not(Box<Rule>),
    /// In lower case, with no port or trailing dot.
    Host(Text),
    /// The host, with its port unless that is the scheme's own.
    Authority(Text),
    /// Normalised, with its escapes in upper case.
    Path(Text),
    Method(String),
    /// By its name in lower case. Any one line may match.
    Header(String, Text),
    /// Decoded. Any one value may match.
    Query(String, Text),
    Client(Networks),
    Https,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Text {
    Is(String),
    StartsWith(String),
    Matches(Pattern),
    EndsWith(String),
    /// Ignores the case of ASCII letters.
    StartsWithAnyCase(String),
}

impl Text {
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

    /// What every path that this accepts begins with, as far as that can be told.
    pub fn path_prefix(&self) -> String {
        match self {
            Self::Is(path) | Self::StartsWith(path) | Self::StartsWithAnyCase(path) => path.clone(),
            Self::Matches(pattern) => Literals::of(pattern.0.as_str()).start,
            Self::EndsWith(_) => String::new(),
        }
    }

    /// What every host that this accepts ends in, as far as that can be told.
    pub fn host_suffix(&self) -> String {
        match self {
            Self::Is(host) | Self::EndsWith(host) => host.clone(),
            Self::Matches(pattern) => Literals::of_host(pattern.0.as_str()).end,
            Self::StartsWith(_) | Self::StartsWithAnyCase(_) => String::new(),
        }
    }
}

impl Rule {
    /// The hosts that begin and end like this.
    pub(crate) fn host_between(start: &str, end: &str) -> Self {
        Self::All(vec![
            Self::Host(Text::StartsWith(start.to_ascii_lowercase())),
            Self::Host(Text::EndsWith(end.to_ascii_lowercase())),
        ])
    }

    /// The hosts that it names outright, if it matches no others.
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

    /// How many bytes of the path it spells out, at the least.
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
    /// One for each host that the rule names, so that the table finds it by host like any route.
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
