//! Guesses the hosts and paths that an invalid rule was meant to match.
//!
//! If a router with a guard is refused, those requests must stay shut, or a broader route would
//! serve them. The guess uses loose regular expressions, since the parser has already failed.

use std::sync::LazyLock;

use regex::Regex;

use super::template::has_variable;
use crate::route::Literals;
use crate::{HostPattern, Rule, Text};

/// Finds a literal matcher's name and values, in the syntax of any version and with any quotes.
static LITERALS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(!?)\s*\b(host(?:sni)?|path(?:prefix)?(?:strip)?)\s*[(:]([^();&|]*)")
        .expect("a valid pattern")
});

/// Finds a pattern matcher's name and values, either in parentheses or after a colon as in version
/// 1.
static PATTERNS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r#"(?i)(!?)\s*\b(host|path)(?:sni)?(?:prefix)?(?:strip)?regexp?\s*(?:\(((?:\s*(?:`[^`]*`?|"[^"]*"?)\s*,?)+)|:([^;]*))"#,
    )
    .expect("a valid pattern")
});

/// The rule that is shut in place of an invalid one.
pub(crate) struct FallbackRule {
    pub rule: Rule,
    /// Whether a path continues with a pattern, which `rule` leaves out.
    pub is_partial: bool,
}

/// The literal hosts and paths in a rule, and the literal ends of its patterns.
#[derive(Default)]
struct RuleLiterals {
    hosts: Vec<HostPattern>,
    host_patterns: Vec<Literals>,
    paths: Vec<String>,
    is_partial: bool,
}

/// Returns the fallback for the rule `text`, or `None` if it has no literal part of a host or a
/// path.
pub(crate) fn fallback_rule(text: &str) -> Option<FallbackRule> {
    let mut literals = RuleLiterals::of(text);
    let exact = |host: &HostPattern| Rule::Host(Text::Is(host.suffix().into()));
    let between = |ends: &Literals| Rule::host_between(&ends.start, &ends.end);
    let mut hosts: Vec<_> = literals.hosts.iter().map(exact).collect();
    hosts.extend(literals.host_patterns.iter().map(between));
    if hosts.is_empty() {
        // With no host, a pattern that may match anywhere in a path would shut every service.
        literals
            .paths
            .retain(|path| !path.is_empty() && (path != "/" || !literals.is_partial));
        if literals.paths.is_empty() {
            return None;
        }
    }
    let prefix = |path: &String| {
        Rule::Path(Text::StartsWith(format!(
            "/{}",
            path.trim_start_matches('/')
        )))
    };
    let paths = literals.paths.iter().map(prefix).collect();
    let known = [hosts, paths].into_iter().filter(|any| !any.is_empty());
    Some(FallbackRule {
        rule: Rule::All(known.map(Rule::Any).collect()),
        is_partial: literals.is_partial,
    })
}

/// Guesses the server names of an invalid TCP rule. A pattern stands for the whole domain that it
/// ends in.
pub(crate) fn fallback_hosts(text: &str) -> Vec<HostPattern> {
    let literals = RuleLiterals::of(text);
    let domain = |ends: &Literals| {
        let (_, domain) = ends.end.split_once('.')?;
        HostPattern::parse(&format!("*.{domain}")).ok()
    };
    let domains = literals.host_patterns.iter().filter_map(domain);
    domains.chain(literals.hosts).collect()
}

impl RuleLiterals {
    fn of(text: &str) -> Self {
        let mut literals = Self::default();
        for found in LITERALS.captures_iter(text).filter(|it| it[1].is_empty()) {
            let is_host = found[2].to_ascii_lowercase().starts_with("host");
            for value in found[3].split(',').take(super::MAX_VALUES) {
                literals.add_template(value.trim_matches([' ', '`', '"', '\'']), is_host);
            }
        }
        for found in PATTERNS.captures_iter(text).filter(|it| it[1].is_empty()) {
            let is_host = found[2].eq_ignore_ascii_case("host");
            if let Some(quoted) = found.get(3) {
                for value in quoted.as_str().split(['`', '"']).skip(1).step_by(2) {
                    literals.add_pattern(&value.replace(r"\\", r"\"), is_host);
                }
            }
            for value in found
                .get(4)
                .iter()
                .flat_map(|list| list.as_str().split(','))
            {
                literals.add_template(value.trim(), is_host);
            }
        }
        literals
    }

    /// Adds a value that is plain text, perhaps with `{variables}` or a `*`.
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

    /// Adds a host pattern, unless it has no literal end. Such a pattern could be for any host, and
    /// must not shut them all.
    fn add_host_pattern(&mut self, ends: Literals) {
        if ends != Literals::default() {
            self.host_patterns.push(ends);
        }
    }
}
