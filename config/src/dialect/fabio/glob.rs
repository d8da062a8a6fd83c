//! Compiles Fabio's globs to regular expressions.
//!
//! A glob may use `*`, `?`, `[a-z]`, `[!a-z]` and `{a,b}`. A `*` also matches dots and slashes.

use crate::Pattern;
use crate::dialect::budget::{PatternCompiler, PatternError};

pub(super) const METACHARACTERS: [char; 7] = ['*', '?', '[', ']', '{', '}', '\\'];

/// Compiles `glob` to a pattern that must match the whole text.
pub(super) fn compile(glob: &str, patterns: &PatternCompiler<'_>) -> Result<Pattern, String> {
    let mut regex = String::from("^(?:");
    let (mut chars, mut open_braces) = (glob.chars(), 0_usize);
    let literal = |c: char| regex::escape(c.encode_utf8(&mut [0; 4]));
    while let Some(c) = chars.next() {
        match c {
            '*' => regex.push_str(".*"),
            '?' => regex.push('.'),
            '\\' => regex.push_str(&literal(chars.next().ok_or("a glob ends in \\")?)),
            '[' => {
                let (class, rest) = chars.as_str().split_once(']').ok_or("a [ is not closed")?;
                let negated = class.strip_prefix('!');
                let ends: Vec<_> = negated
                    .unwrap_or(class)
                    .split('-')
                    .map(regex::escape)
                    .collect();
                let not = if negated.is_some() { "^" } else { "" };
                if ends == [""] {
                    return Err("a [] is empty".into());
                }
                regex.push_str(&format!("[{not}{}]", ends.join("-")));
                chars = rest.chars();
            }
            '{' => {
                open_braces += 1;
                regex.push_str("(?:");
            }
            ',' if open_braces > 0 => regex.push('|'),
            '}' if open_braces > 0 => {
                open_braces -= 1;
                regex.push(')');
            }
            c => regex.push_str(&literal(c)),
        }
    }
    if open_braces > 0 {
        return Err("a { is not closed".into());
    }
    patterns
        .compile(&(regex + ")$"))
        .map_err(|error| match error {
            PatternError::OverBudget(cause) => cause,
            PatternError::Invalid(_) => "the glob is too large, or has a bad range".into(),
        })
}
