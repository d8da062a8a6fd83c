//! Expands a rule into terms: the alternatives of its disjunctive normal form.
//!
//! A native route has one host, one path and some conditions, so each term becomes one native tag.

use std::collections::BTreeSet;

use crate::route::port_of;
use crate::{Condition, HostPattern, Matcher, Networks, Pattern, Rule, Text};

/// Expanding a rule can give exponentially many terms.
const MAX_TERMS: usize = 64;

/// One alternative of a rule: the tests that a request must all pass.
#[derive(Debug, Clone, Default)]
pub(super) struct Term {
    host: Option<HostPattern>,
    pub path: Option<String>,
    pub conditions: BTreeSet<Condition>,
    pub clients: Vec<Networks>,
    /// The scheme that the term requires. `None` matches both.
    pub https: Option<bool>,
    pub caveats: Vec<String>,
}

impl Term {
    /// Expands a matcher into its terms.
    pub fn all_of(matcher: &Matcher) -> Result<Vec<Self>, String> {
        match &matcher.ranked {
            Some(ranked) => Self::default().and(&ranked.rule),
            None => Ok(vec![Self {
                host: Some(matcher.host.clone()),
                path: Some(matcher.path.clone()),
                conditions: matcher.conditions.clone(),
                ..Self::default()
            }]),
        }
    }

    /// The term's `[HOST][/PATH]`, as a route tag writes it.
    pub fn target(&self, is_http: bool) -> String {
        let host = self.host.clone().unwrap_or_default();
        let path = self.path.as_deref().unwrap_or_default();
        match format!("{host}{}", path.trim_end_matches('/')) {
            none if none.is_empty() && is_http => "/".into(),
            target => target,
        }
    }

    /// Returns the terms that match both this term and `rule`.
    fn and(mut self, rule: &Rule) -> Result<Vec<Self>, String> {
        match rule {
            Rule::All(parts) => {
                let narrow =
                    |terms: Vec<Self>, part| gather(terms.into_iter().map(|t| t.and(part)));
                return parts.iter().try_fold(vec![self], narrow);
            }
            Rule::Any(parts) => return gather(parts.iter().map(|part| self.clone().and(part))),
            Rule::Https => return Ok(self.with_scheme(true)),
            Rule::Not(rule) => return self.and_not(rule),
            Rule::Query(..) => return Err("a native route cannot test the query".into()),
            Rule::Host(host) => drop(self.set_host(host)?),
            Rule::Authority(host) => {
                let port = self.set_host(host)?;
                self.caveats
                    .push("a native route takes its host with any port".into());
                if let Some(port @ (80 | 443)) = port {
                    return Ok(self.with_scheme(port == 443));
                }
            }
            Rule::Path(path) => self.set_path(path)?,
            Rule::Method(method) => {
                let method = Condition::Method([method.clone()].into());
                self.conditions.insert(method);
            }
            Rule::Header(name, Text::Is(value)) => {
                let header = Condition::Header(name.clone(), Some(value.clone()));
                self.conditions.insert(header);
            }
            Rule::Header(..) => return Err("if-header= takes no regular expression".into()),
            Rule::Client(networks) => {
                self.clients.push(networks.clone());
                let text =
                    "allow= answers other clients 403, where the rule left them to other routes";
                self.caveats.push(text.into());
            }
        }
        Ok(vec![self])
    }

    /// Returns the terms that match this term but not `rule`. The only negation with a native form
    /// is a test of the scheme, which becomes a choice of listeners.
    fn and_not(self, rule: &Rule) -> Result<Vec<Self>, String> {
        let parts = match rule {
            Rule::All(parts) => parts.as_slice(),
            rule => std::slice::from_ref(rule),
        };
        if parts
            .iter()
            .any(|part| self.constant_result(part) == Some(false))
        {
            return Ok(vec![self]);
        }
        let open: Vec<_> = parts
            .iter()
            .filter(|part| self.constant_result(part).is_none())
            .collect();
        match open.as_slice() {
            [] => Ok(Vec::new()),
            [Rule::Https] => Ok(self.with_scheme(false)),
            [Rule::Not(rule)] => self.and(rule),
            _ => Err("a native route has no negation".into()),
        }
    }

    /// Returns the result of `rule`, if it is the same for every request that this term matches.
    fn constant_result(&self, rule: &Rule) -> Option<bool> {
        match rule {
            Rule::Any(parts) if parts.is_empty() => Some(false),
            Rule::Not(rule) => self.constant_result(rule).map(|holds| !holds),
            Rule::Https => self.https,
            Rule::Host(Text::Is(name)) | Rule::Authority(Text::Is(name)) => {
                let host = self.host.as_ref()?;
                let named = host.matches(HostPattern::parse(name).ok()?.suffix());
                (!named || (host.is_exact() && host.matches(name))).then_some(named)
            }
            Rule::Path(Text::StartsWith(prefix)) => {
                let path = self.path.as_deref().unwrap_or("/");
                path.starts_with(prefix).then_some(true)
            }
            _ => None,
        }
    }

    /// Restricts the term to one scheme. Returns no term if it requires the other.
    fn with_scheme(mut self, https: bool) -> Vec<Self> {
        let agrees = *self.https.get_or_insert(https) == https;
        agrees.then_some(self).into_iter().collect()
    }

    /// Sets the term's host, and returns the port if `host` has one.
    fn set_host(&mut self, host: &Text) -> Result<Option<u16>, String> {
        let name = match host {
            Text::Is(name) => Some(name.clone()),
            Text::StartsWith(_) | Text::EndsWith(_) | Text::StartsWithAnyCase(_) => None,
            Text::Matches(pattern) => wildcard(pattern).inspect(|wildcard| {
                let text =
                    format!("{wildcard} stands for a pattern, and takes every name below it");
                self.caveats.push(text);
            }),
        };
        let port = name.as_deref().and_then(port_of);
        let host = name
            .and_then(|name| HostPattern::parse(&name).ok())
            .ok_or("a native host is a name or *.NAME, and no other pattern")?;
        match self.host.replace(host.clone()) {
            Some(other) if other != host => Err("a native route tests the host only once".into()),
            _ => Ok(port),
        }
    }

    fn set_path(&mut self, path: &Text) -> Result<(), String> {
        let (path, caveat) = match path {
            Text::Matches(_) | Text::EndsWith(_) => {
                return Err("a native path is no regular expression".into());
            }
            Text::StartsWithAnyCase(_) => return Err("a native path keeps its letter case".into()),
            Text::Is(path) => (
                path,
                Some(format!(
                    "a native path is never exact, so it also takes what is below {path}"
                )),
            ),
            Text::StartsWith(path) => (
                path,
                match path.strip_suffix('/') {
                    _ if path.len() <= 1 => None,
                    Some(bare) => Some(format!(
                        "a native path also takes {bare}, with no last slash"
                    )),
                    None => Some(format!(
                        "a native path matches whole segments, so it takes {path}/x but not {path}x"
                    )),
                },
            ),
        };
        self.caveats.extend(caveat);
        match self.path.replace(path.clone()) {
            Some(other) if other != *path => Err("a native route tests the path only once".into()),
            _ => Ok(()),
        }
    }
}

/// Concatenates lists of terms, up to `MAX_TERMS`.
fn gather(parts: impl Iterator<Item = Result<Vec<Term>, String>>) -> Result<Vec<Term>, String> {
    let mut terms = Vec::new();
    for part in parts {
        terms.extend(part?);
        if terms.len() > MAX_TERMS {
            return Err(format!("it would take more than {MAX_TERMS} tags"));
        }
    }
    Ok(terms)
}

/// Returns `*.a.com` for a pattern that matches any text, or any one label, before `\.a\.com`.
fn wildcard(pattern: &Pattern) -> Option<String> {
    let text = pattern.0.as_str();
    let text = text.trim_start_matches("(?i)").trim_start_matches("(?s)");
    let (any, domain) = text.trim_start_matches('^').split_once(r"\.")?;
    let any = any.trim_start_matches("(?:").trim_matches(['(', ')']);
    let domain = domain.strip_suffix('$')?.trim_end_matches(')');
    let literal = !domain.replace(r"\.", "").contains('.');
    let domain = domain.replace(r"\.", ".").replace(r"\-", "-");
    (literal && [".*", ".+", "[^.]+", "[^.]*"].contains(&any)).then(|| format!("*.{domain}"))
}
