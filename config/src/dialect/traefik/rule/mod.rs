//! Parses Traefik's rules: HTTP rules of v2 and v3, TCP rules, and v1's `frontend.rule`.
//!
//! `expression` parses the grammar, and `matchers` gives each matcher its meaning. If a router
//! states no syntax, the rule's matchers decide which one applies.

pub(super) mod expression;
mod facts;
mod fallback;
pub(super) mod go_regex;
mod matchers;
mod tcp;
mod template;
#[cfg(test)]
mod tests;
mod v1;

use expression::{Call, Expression};
pub(super) use facts::{Survey, has_optional_host};
pub(super) use fallback::{fallback_hosts, fallback_rule};
pub(super) use tcp::parse_tcp;
pub(super) use v1::parse_v1;

use crate::Rule;
use crate::dialect::budget::PatternCompiler;

/// Bounds the work that one rule asks of each request.
const MAX_VALUES: usize = 128;

/// The version of Traefik's rule syntax. `Either` means that it is not stated, or does not matter.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Syntax {
    Either,
    V2,
    V3,
}

/// Parses an HTTP rule of v2 or v3.
pub(super) fn parse(
    text: &str,
    syntax: Syntax,
    patterns: &PatternCompiler<'_>,
) -> Result<Rule, String> {
    let expression = Expression::parse(text, matchers::NAMES)?;
    let syntax = match syntax {
        Syntax::Either => syntax_of(&expression.calls())?,
        stated => stated,
    };
    compile(&expression, &|call| {
        matchers::compile(call, syntax, patterns)
    })
}

/// Infers a rule's syntax. A rule is written for one version, so evidence in any matcher decides
/// how all are read.
fn syntax_of(calls: &[&Call]) -> Result<Syntax, String> {
    let needing = |syntax| calls.iter().find(|call| matchers::needs(call) == syntax);
    match (needing(Syntax::V2), needing(Syntax::V3)) {
        (Some(old), Some(new)) => Err(format!(
            "the rule mixes two syntaxes: {} is written for Traefik v2, and {} for v3",
            old.name, new.name
        )),
        (Some(_), None) => Ok(Syntax::V2),
        (None, None) if calls.iter().copied().any(matchers::looks_like_v2) => Ok(Syntax::V2),
        (None, _) => Ok(Syntax::V3),
    }
}

fn compile(
    expression: &Expression,
    matcher: &dyn Fn(&Call) -> Result<Rule, String>,
) -> Result<Rule, String> {
    let part = |part| compile(part, matcher);
    match expression {
        Expression::All(parts) => all(parts.iter().map(part)),
        Expression::Any(parts) => any(parts.iter().map(part)),
        Expression::Not(inner) => Ok(Rule::Not(Box::new(part(inner)?))),
        Expression::Call(call) => matcher(call),
    }
}

fn all(parts: impl Iterator<Item = Result<Rule, String>>) -> Result<Rule, String> {
    Ok(joined(parts.collect::<Result<_, _>>()?, Rule::All))
}

fn any(parts: impl Iterator<Item = Result<Rule, String>>) -> Result<Rule, String> {
    Ok(joined(parts.collect::<Result<_, _>>()?, Rule::Any))
}

/// Combines `parts` with `join`, but returns a single part as it is.
fn joined<T>(parts: Vec<T>, join: fn(Vec<T>) -> T) -> T {
    <[T; 1]>::try_from(parts).map_or_else(join, |[only]| only)
}

fn check_value_count(count: usize) -> Result<(), String> {
    if count > MAX_VALUES {
        return Err(format!("a rule may hold at most {MAX_VALUES} values"));
    }
    Ok(())
}
