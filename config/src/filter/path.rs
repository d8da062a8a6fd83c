//! Changes to a request's path.

use super::Pattern;

/// Prefixes are plain text, not whole segments. What a strip cuts is sent in `X-Forwarded-Prefix`.
#[derive(Debug, Clone, PartialEq)]
pub enum PathEdit {
    /// Cuts the first that fits, and leaves at least `/`.
    StripPrefix(Vec<String>),
    /// The same, but the next edit may find the path empty.
    StripPrefixToEmpty(Vec<String>),
    /// The next edit may find the path empty.
    StripPattern(Vec<Pattern>),
    Prepend(String),
    /// Replaces every match, and sends the old path in `X-Replaced-Path`.
    Replace(Pattern, String),
}
