//! Detects redirect loops as Fabio does.
//!
//! Fabio skips a redirect route for a request that it would send to the same URL. The `target`
//! module gets the same effect by adding the negation of this rule to the route's matcher.

use crate::dialect::budget::PatternCompiler;
use crate::{Forwarding, Rule, Text};

/// Returns a rule that matches the requests whose scheme, host and path `location` would not
/// change.
pub(super) fn loop_rule(
    location: &str,
    forwarding: &Forwarding,
    patterns: &PatternCompiler<'_>,
) -> Rule {
    let never = Rule::Any(Vec::new());
    let Some((scheme, rest)) = location.split_once("://") else {
        return never;
    };
    let rest = rest.split(['?', '#']).next().unwrap_or_default();
    let host_end = [rest.find('/'), rest.find("$path")].into_iter().flatten();
    let (host, path) = rest.split_at(host_end.min().unwrap_or(rest.len()));
    let (same_scheme, own_port) = if scheme.eq_ignore_ascii_case("https") {
        (Rule::Https, ":443")
    } else {
        (Rule::Not(Box::new(Rule::Https)), ":80")
    };
    let mut same = vec![same_scheme];
    let host = host.strip_suffix(own_port).unwrap_or(host);
    match host.strip_prefix("$host") {
        Some("") => {}
        Some(port) => match super::glob::compile(&format!("*{port}"), patterns) {
            Ok(pattern) => same.push(Rule::Authority(Text::Matches(pattern))),
            Err(_) => return never,
        },
        None => same.push(Rule::Authority(Text::Is(host.to_ascii_lowercase()))),
    }
    let stripped = Rule::Path(Text::StartsWith(forwarding.strip.clone()));
    let added = path
        .strip_suffix("$path")
        .map(|start| format!("{start}{}", forwarding.prepend));
    same.push(match added {
        Some(added) if added == forwarding.strip => stripped,
        Some(added) if added.is_empty() => Rule::Not(Box::new(stripped)),
        Some(_) => return never,
        None if path.is_empty() => Rule::Path(Text::Is("/".into())),
        None => Rule::Path(Text::Is(path.to_owned())),
    });
    Rule::All(same)
}
