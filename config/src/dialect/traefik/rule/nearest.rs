//! What a rule that cannot be read most likely meant, so that its guard can keep that shut.

use std::sync::LazyLock;

use regex::Regex;

use super::template::has_variable;
use crate::route::Literals;
use crate::{HostPattern, Rule, Text};

/// A matcher's name and its values, in the syntax of any version and with any quotes.
static LITERALS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(!?)\s*\b(host(?:sni)?|path(?:prefix)?(?:strip)?)\s*[(:]([^();&|]*)")
        .expect("a valid pattern")
});

/// The name of a matcher that takes patterns, and its values: in parentheses, or as in version 1.
static PATTERNS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?i)(!?)\s*\b(host|path)(?:sni)?(?:prefix)?(?:strip)?regexp?\s*(?:\(((?:\s*(?:`[^`]*`?|"[^"]*"?)\s*,?)+)|:([^;]*))"#,
    )
    .expect("a valid pattern")
});

pub(crate) struct Nearest {
    pub rule: Rule,
    /// A path goes on with a pattern, which `rule` leaves out.
    pub is_partial: bool,
}

/// The hosts and paths that a rule spells out, and the plain ends of its patterns.
#[derive(Default)]
struct Spelled {
    hosts: Vec<HostPattern>,
    host_patterns: Vec<Literals>,
    paths: Vec<String>,
    is_partial: bool,
}

/// `None` if `text` spells out no part of a host or a path.
pub(crate) fn nearest(text: &str) -> Option<Nearest> {
    let mut spelled = Spelled::of(text);
    let exact = |host: &HostPattern| Rule::Host(Text::Is(host.suffix().into()));
    let between = |ends: &Literals| Rule::host_between(&ends.start, &ends.end);
    let mut hosts: Vec<_> = spelled.hosts.iter().map(exact).collect();
    hosts.extend(spelled.host_patterns.iter().map(between));
    if hosts.is_empty() {
        // With no host, a pattern that may match anywhere in a path would shut every service.
        spelled
            .paths
            .retain(|path| !path.is_empty() && (path != "/" || !spelled.is_partial));
        if spelled.paths.is_empty() {
            return None;
        }
    }
    let prefix = |path: &String| {
        Rule::Path(Text::StartsWith(format!(
            "/{}",
            path.trim_start_matches('/')
        )))
    };
    let paths = spelled.paths.iter().map(prefix).collect();
    let known = [hosts, paths].into_iter().filter(|any| !any.is_empty());
    Some(Nearest {
        rule: Rule::All(known.map(Rule::Any).collect()),
        is_partial: spelled.is_partial,
    })
}

/// The server names of a TCP rule. A pattern stands for the whole domain that it ends in.
pub(crate) fn nearest_names(text: &str) -> Vec<HostPattern> {
    let spelled = Spelled::of(text);
    let domain = |ends: &Literals| {
        let (_, domain) = ends.end.split_once('.')?;
        HostPattern::parse(&format!("*.{domain}")).ok()
    };
    let domains = spelled.host_patterns.iter().filter_map(domain);
    domains.chain(spelled.hosts).collect()
}

impl Spelled {
    fn of(text: &str) -> Self {
        let mut spelled = Self::default();
        for found in LITERALS.captures_iter(text).filter(|it| it[1].is_empty()) {
            let is_host = found[2].to_ascii_lowercase().starts_with("host");
            for value in found[3].split(',').take(super::MAX_VALUES) {
                spelled.add_template(value.trim_matches([' ', '`', '"', '\'']), is_host);
            }
        }
        for found in PATTERNS.captures_iter(text).filter(|it| it[1].is_empty()) {
            let is_host = found[2].eq_ignore_ascii_case("host");
            if let Some(quoted) = found.get(3) {
                for value in quoted.as_str().split(['`', '"']).skip(1).step_by(2) {
                    spelled.add_pattern(&value.replace(r"\\", r"\"), is_host);
                }
            }
            for value in found
                .get(4)
                .iter()
                .flat_map(|list| list.as_str().split(','))
            {
                spelled.add_template(value.trim(), is_host);
            }
        }
        spelled
    }

    /// `value` is plain text, perhaps with `{variables}` or a `*`.
    fn add_template(&mut self, value: &str, is_host: bool) {
        let start = value.split(['{', '*']).next().unwrap_or_default();
        if !is_host {
            self.paths
                .push(format!("/{}", start.trim_start_matches('/')));
            self.is_partial |= value.contains('{');
        } else if start != value {
            let end = value.rsplit(['}', '*']).next().unwrap_or_default();
            self.add_host_pattern(Literals {
                start: start.into(),
                end: end.into(),
            });
        } else {
            let host = HostPattern::parse(value).ok();
            self.hosts.extend(host.filter(HostPattern::is_exact));
        }
    }

    fn add_pattern(&mut self, value: &str, is_host: bool) {
        if has_variable(value) {
            self.add_template(value, is_host);
        } else if is_host {
            self.add_host_pattern(Literals::of_host(value));
        } else {
            self.paths.push(Literals::of(value).start);
            self.is_partial = true;
        }
    }

    /// A pattern with no plain end could be for any host, and must not shut them all.
    fn add_host_pattern(&mut self, ends: Literals) {
        if ends != Literals::default() {
            self.host_patterns.push(ends);
        }
    }
}
