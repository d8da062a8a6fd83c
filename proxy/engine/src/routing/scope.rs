//! Decides whether one route is narrower than another, as `/admin/health` is narrower than
//! `/admin`. `dialects.rs` needs this to choose between routes of different dialects.
//!
//! Rules may hold regular expressions, which cannot be compared by their text. So the outer route
//! is tried on sample requests that represent everything the inner route matches.

use std::net::Ipv6Addr;

use http::Method;
use tagway_config::{Condition, Matcher, Rule, Text};
use tagway_wire::{Headers, name};

use super::{Request, RouteKey};

/// The samples mix many kinds of characters, so that only a real wildcard matches them.
const SAMPLE_LABEL: &str = "q7-z";
const SAMPLE_SUBPATH: &str = "/q7-Z~_%20/x.y/0/";
/// Bounds the work for one request.
const MAX_NEIGHBOURS: usize = 64;

/// The constraints that a route puts on a request. Where its rule has alternatives, the one that
/// the current request meets is used.
#[derive(Default)]
struct Scope<'r> {
    /// The required end of the host. For an exact host, this is the whole host.
    host_suffix: String,
    path_prefix: String,
    path_is_exact: bool,
    headers: Vec<&'r str>,
    tests_method: bool,
    tests_query: bool,
    tests_client: bool,
}

/// Whether `outer` matches everything that `inner` does, and a neighbouring host or path as well.
/// Both routes match `request`.
pub(super) fn is_narrower(inner: &RouteKey, outer: &RouteKey, request: &Request<'_>) -> bool {
    // A partial rule stands in for one that tagway refused, and no route is known to be narrower.
    // But it may cover a whole domain, and must not shut the single hosts that other routes name.
    let is_domain = !outer.matcher.host.is_exact()
        && outer.matcher.ranked.iter().any(|it| tests_host(&it.rule));
    let names_one_host = is_domain && inner.matcher.host.is_exact();
    let is_unknown = !names_one_host && outer.matcher.ranked.iter().any(|rule| rule.is_partial);
    if is_unknown || inner.closeness() == outer.closeness() {
        return false;
    }
    let scope = Scope::of(&inner.matcher, request);
    let mut outer_rules = outer.matcher.ranked.iter();
    if outer_rules.any(|ranked| excludes_path_under(&ranked.rule, &scope.path_prefix, false)) {
        return false;
    }
    let headers = scope.tested_headers(request);
    let any_method = Method::from_bytes(SAMPLE_LABEL.as_bytes()).unwrap_or_default();
    let mut sample = Request {
        headers: &headers,
        ..*request
    };
    if !scope.tests_method {
        sample.method = &any_method;
    }
    if !scope.tests_query {
        sample.query = b"";
    }
    if !scope.tests_client {
        sample.client = Ipv6Addr::UNSPECIFIED.into();
    }
    let covers = |host: &str, path: &str| {
        let takes = |path: &str| {
            Request {
                host,
                path,
                ..sample
            }
            .matches(&outer.matcher)
        };
        takes(if path.is_empty() { "/" } else { path })
            && (scope.path_is_exact
                || takes(&[path.trim_end_matches('/'), SAMPLE_SUBPATH].concat()))
    };
    let host = sample_host(request.host, &scope.host_suffix);
    let path = &scope.path_prefix;
    if !covers(&host, path) {
        return false;
    }
    let suffix_start = host.len().saturating_sub(scope.host_suffix.len());
    let mut other_hosts = neighbours(&host, suffix_start..host.len());
    let mut other_paths = neighbours(path, (0..path.len()).rev());
    other_paths.any(|other| covers(&host, &other)) || other_hosts.any(|other| covers(&other, path))
}

fn tests_host(rule: &Rule) -> bool {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => parts.iter().any(tests_host),
        _ => matches!(rule, Rule::Host(_)),
    }
}

/// Whether `rule` makes an exception for some path under `prefix`. The samples would miss it.
fn excludes_path_under(rule: &Rule, prefix: &str, is_negated: bool) -> bool {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => parts
            .iter()
            .any(|part| excludes_path_under(part, prefix, is_negated)),
        Rule::Not(part) => excludes_path_under(part, prefix, !is_negated),
        Rule::Path(text) => is_negated && text.path_prefix().starts_with(prefix),
        _ => false,
    }
}

/// Whether a pattern in `rule` matches `host` but not every name that ends in `suffix`.
pub(super) fn singles_out_host(rule: &Rule, host: &str, suffix: &str) -> bool {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => parts
            .iter()
            .any(|part| singles_out_host(part, host, suffix)),
        Rule::Host(text) | Rule::Authority(text) => {
            text.accepts(host) && !text.accepts(&sample_host(host, suffix))
        }
        _ => false,
    }
}

impl<'r> Scope<'r> {
    fn of(matcher: &'r Matcher, request: &Request<'_>) -> Self {
        let mut scope = Self {
            host_suffix: matcher.host.suffix().to_owned(),
            path_prefix: matcher.path.clone(),
            ..Self::default()
        };
        for condition in &matcher.conditions {
            match condition {
                Condition::Header(name, _) => scope.headers.push(name),
                Condition::Cookie(..) => scope.headers.push("cookie"),
                Condition::Method(_) => scope.tests_method = true,
            }
        }
        if let Some(ranked) = &matcher.ranked {
            scope.narrow_to(&ranked.rule, request);
        }
        scope
    }

    /// Adds the constraints of `rule`.
    fn narrow_to(&mut self, rule: &'r Rule, request: &Request<'_>) {
        match rule {
            Rule::All(parts) => parts.iter().for_each(|part| self.narrow_to(part, request)),
            Rule::Any(parts) => {
                if let Some(met) = parts.iter().find(|part| request.meets(part)) {
                    self.narrow_to(met, request);
                }
            }
            Rule::Host(text) => {
                let suffix = text.host_suffix();
                if suffix.len() > self.host_suffix.len() {
                    self.host_suffix = suffix;
                }
            }
            Rule::Path(text) => {
                let prefix = text.path_prefix();
                if prefix.len() >= self.path_prefix.len() {
                    self.path_prefix = prefix;
                    self.path_is_exact = matches!(text, Text::Is(_));
                }
            }
            Rule::Header(name, _) => self.headers.push(name),
            Rule::Method(_) => self.tests_method = true,
            Rule::Query(..) => self.tests_query = true,
            Rule::Client(_) => self.tests_client = true,
            Rule::Not(_) | Rule::Authority(_) | Rule::Https => {}
        }
    }

    /// The request's headers that the route tests. `Host` is always kept for its port, which
    /// belongs to the listener, as the scheme does.
    fn tested_headers(&self, request: &Request<'_>) -> Headers {
        let mut headers = Headers::default();
        if let Some(host) = request.headers.get(name::HOST) {
            headers.append(name::HOST, host);
        }
        for (name, value) in request.headers.iter() {
            let has_this_name =
                |tested: &&str| tested.as_bytes().eq_ignore_ascii_case(name.as_bytes());
            if self.headers.iter().any(has_this_name) {
                headers.append(name, value);
            }
        }
        headers
    }
}

/// `host`, with a made-up label in place of each that comes before `suffix`.
fn sample_host(host: &str, suffix: &str) -> String {
    let free = host.strip_suffix(suffix).unwrap_or(host);
    if free.is_empty() {
        return host.to_owned();
    }
    let labels: Vec<_> = free.split('.').map(|_| SAMPLE_LABEL).collect();
    labels.join(".") + suffix
}

/// `text` with one letter or digit changed to the next, for each of `positions` in turn.
fn neighbours(text: &str, positions: impl Iterator<Item = usize>) -> impl Iterator<Item = String> {
    let changed = move |position: usize| {
        let next = match text.as_bytes()[position] {
            b'9' => b'0',
            b'z' => b'a',
            b'Z' => b'A',
            byte if byte.is_ascii_alphanumeric() => byte + 1,
            _ => return None,
        };
        let (before, after) = (&text[..position], &text[position + 1..]);
        Some(format!("{before}{}{after}", char::from(next)))
    };
    positions.filter_map(changed).take(MAX_NEIGHBOURS)
}
