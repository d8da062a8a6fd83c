//! Surveys an HTTP rule for what its compiled form does not show: the server names that it claims,
//! its syntax, and the matchers that see other values than they do in Traefik.

use super::expression::Expression;
use super::{Syntax, matchers, syntax_of};
use crate::{HostPattern, RouterFacts, Rule, Text};

/// The headers that Traefik sets or removes before it routes a request.
const REWRITTEN_HEADERS: [&str; 7] = [
    "host",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-forwarded-server",
    "x-real-ip",
];

#[derive(Default)]
pub(in crate::dialect::traefik) struct Survey {
    pub facts: RouterFacts,
    pub is_v2: bool,
    pub tests_client: bool,
    /// A header that the rule tests, and that Traefik would have rewritten by then.
    pub rewritten_header: Option<&'static str>,
    /// Whether a host pattern ends in a dot.
    pub needs_trailing_dot: bool,
}

impl Survey {
    /// Finds nothing in a rule that is not one of v2 or v3.
    pub fn of(text: &str, syntax: Syntax) -> Self {
        let Ok(expression) = Expression::parse(text, matchers::NAMES) else {
            return Self::default();
        };
        let calls = expression.calls();
        let is_v2 = match syntax {
            Syntax::Either => syntax_of(&calls) == Ok(Syntax::V2),
            stated => stated == Syntax::V2,
        };
        let mut survey = Self {
            is_v2,
            ..Self::default()
        };
        for call in calls {
            match call.name {
                "Host" => {
                    let hosts = call.values.iter().flat_map(|name| HostPattern::parse(name));
                    let named = hosts.filter(|host| !host.suffix().is_empty());
                    survey.facts.server_names.extend(named);
                }
                "HostRegexp" => {
                    let end = if is_v2 { "." } else { r"\.$" };
                    survey.needs_trailing_dot |= call.values.iter().any(|it| it.ends_with(end));
                }
                "Query" => survey.facts.tests_first_value = is_v2,
                "ClientIP" => survey.tests_client = true,
                "Header" | "HeaderRegexp" | "Headers" | "HeadersRegexp" => {
                    let is_tested = |header: &&str| {
                        let mut names = call.values.iter().step_by(2);
                        names.any(|name| name.eq_ignore_ascii_case(header))
                    };
                    let found = REWRITTEN_HEADERS.into_iter().find(is_tested);
                    survey.rewritten_header = survey.rewritten_header.or(found);
                }
                _ => {}
            }
        }
        survey
    }
}

/// Whether a host pattern in `rule` matches the empty text, and not every host. Traefik 3 also tries
/// each pattern on a host's CNAME, which is usually empty, so there it matches every host.
pub(in crate::dialect::traefik) fn has_optional_host(rule: &Rule) -> bool {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => parts.iter().any(has_optional_host),
        Rule::Not(part) => has_optional_host(part),
        Rule::Host(text @ Text::Matches(_)) => text.accepts("") && !text.accepts("any-1.invalid"),
        _ => false,
    }
}
