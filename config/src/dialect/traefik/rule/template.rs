//! Compiles the templates of Traefik v1 and v2 to regular expressions.
//!
//! A template is literal text with `{name}` and `{name:regex}` variables in it. Host, path and
//! query matchers take them.

use super::go_regex::{Subject, build, quote, translate};
use crate::Pattern;
use crate::dialect::budget::PatternCompiler;

/// The part of a request that a template matches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Part {
    Host,
    Path,
    PathPrefix,
    QueryValue,
}

/// Whether `text` has a template variable. The braces of a regular expression, as in `{2,3}`,
/// `\{a}` and `\p{Greek}`, do not count.
pub(super) fn has_variable(text: &str) -> bool {
    text.match_indices('{').any(|(brace, _)| {
        let (before, after) = (&text[..brace], &text[brace + 1..]);
        let is_escape = ["\\", r"\p", r"\P", r"\x"].map(|escape| before.ends_with(escape));
        let after_name =
            after.trim_start_matches(|c: char| c.is_alphanumeric() || "_-".contains(c));
        let name = &after[..after.len() - after_name.len()];
        let is_count = name.bytes().all(|digit| digit.is_ascii_digit());
        !is_escape.contains(&true)
            && !name.is_empty()
            && (after_name.starts_with(':') || (after_name.starts_with('}') && !is_count))
    })
}

pub(super) fn pattern(
    template: &str,
    part: Part,
    patterns: &PatternCompiler<'_>,
) -> Result<Pattern, String> {
    let (start, default, end, subject) = match part {
        Part::Host => ("(?i)^", "[^.]+", "$", Subject::Text),
        Part::Path => ("^", "[^/]+", "$", Subject::Path),
        Part::PathPrefix => ("^", "[^/]+", "", Subject::Path),
        Part::QueryValue => ("^", ".*", "$", Subject::Text),
    };
    let mut translated = start.to_owned();
    let mut rest = template;
    while let Some(brace) = rest.find(['{', '}']) {
        let (literal, braced) = rest.split_at(brace);
        let close = closing_brace(braced).ok_or("the braces of a template do not pair up")?;
        let variable = &braced[1..close];
        let (name, regex) = variable.split_once(':').unwrap_or((variable, default));
        if name.is_empty() || regex.is_empty() {
            return Err("write a template's variable as {name} or {name:regex}".into());
        }
        translated += &quote(literal, subject);
        translated += &format!("(?:{})", translate(regex, subject)?);
        rest = &braced[close + 1..];
    }
    build(&(translated + &quote(rest, subject) + end), patterns)
}

fn closing_brace(braced: &str) -> Option<usize> {
    let mut depth = 0_usize;
    for (index, brace) in braced.match_indices(['{', '}']) {
        depth = depth.checked_add_signed(if brace == "{" { 1 } else { -1 })?;
        if depth == 0 {
            return Some(index);
        }
    }
    None
}
