//! The changes that a filter can make to a request's path.
//!
//! Fabio's and Traefik's tags compile to these. The native `strip=` and `prepend=` are part of a
//! route's forwarding settings instead.

use super::Pattern;

/// One change to a request's path. Prefixes match as plain text, not by whole segments. A stripped
/// prefix is sent in `X-Forwarded-Prefix`.
#[derive(Debug, Clone, PartialEq)]
pub enum PathEdit {
    /// Strips the first prefix that matches, and leaves at least `/`.
    StripPrefix(Vec<String>),
    /// Strips the first prefix that matches, and may leave the path empty for the next edit.
    StripPrefixToEmpty(Vec<String>),
    /// Strips a prefix that matches a pattern, and may leave the path empty for the next edit.
    StripPattern(Vec<Pattern>),
    /// Adds a prefix.
    Prepend(String),
    /// Replaces every match, and sends the old path in `X-Replaced-Path`.
    Replace(Pattern, String),
}
