//! What a rule that cannot be read most likely meant, so that its guard can keep that shut.

use std::sync::LazyLock;

use regex::Regex;

use crate::{HostPattern, Rule, Text};

/// A matcher's name and its values, in the syntax of any version and with any quotes.
static LITERALS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)(!?)\s*\b(host|path(?:prefix)?(?:strip)?)\s*[(:]([^();&|]*)")
        .expect("a valid pattern")
});

/// The hosts and the paths that `text` spells out. `None` if it spells out neither.
pub(crate) fn nearest(text: &str) -> Option<Rule> {
    let (mut hosts, mut paths) = (Vec::new(), Vec::new());
    for found in LITERALS
        .captures_iter(text)
        .filter(|found| found[1].is_empty())
    {
        for value in found[3].split(',') {
            let value = value.trim_matches([' ', '`', '"', '\'']);
            if found[2].eq_ignore_ascii_case("host") {
                let exact = HostPattern::parse(value).ok().filter(HostPattern::is_exact);
                hosts.extend(exact.map(|host| Rule::Host(Text::Is(host.suffix().into()))));
            } else if let Some(plain) = value.split(['{', '*']).next() {
                let prefix = format!("/{}", plain.trim_start_matches('/'));
                paths.push(Rule::Path(Text::StartsWith(prefix)));
            }
        }
    }
    let known = [hosts, paths].into_iter().filter(|any| !any.is_empty());
    let parts: Vec<_> = known.map(Rule::Any).collect();
    (!parts.is_empty()).then_some(Rule::All(parts))
}
