//! Errors that point at the line of the config file that caused them.
//!
//! Parsing and validation return a [`FileError`], which holds a byte range.
//! [`Config::parse`](crate::Config::parse) turns it into a [`ConfigError`] with a line number, and
//! an excerpt unless the line may hold a secret.

use std::fmt;
use std::ops::Range;

use toml::Spanned;

use super::placeholders::Finding;
use crate::text::unknown_name_error;

/// An error in the config file or the flags. `{}` formats it on one line, and `{:#}` adds the
/// offending line of the file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
    excerpt: Option<String>,
}

/// An error message, with the byte range of the file that it is about, if any.
pub(super) struct FileError {
    span: Option<Range<usize>>,
    cause: String,
}

impl FileError {
    pub fn at<T>(place: &Spanned<T>, cause: impl Into<String>) -> Self {
        Self {
            span: Some(place.span()),
            cause: cause.into(),
        }
    }

    /// Where the error begins, if it has a place.
    pub fn start(&self) -> Option<usize> {
        self.span.as_ref().map(|span| span.start)
    }

    /// Makes the byte range relative to a text that begins at `offset`.
    pub fn moved_back(mut self, offset: usize) -> Self {
        let back = |at: usize| at.saturating_sub(offset);
        self.span = self.span.map(|span| back(span.start)..back(span.end));
        self
    }

    /// Puts `place` before the message, in place of a line of a file.
    pub fn prefixed(self, place: &str) -> ConfigError {
        ConfigError::new(format!("{place}: {}", self.cause))
    }

    /// Appends the first placeholder at or after the error's position, as its likely cause. Later
    /// ones count because an error may point at a value's key or table, which come before the
    /// value.
    pub fn with_likely_cause(mut self, placeholders: &[Finding]) -> Self {
        let start = self.span.as_ref().map_or(0, |span| span.start);
        let end = |finding: &&Finding| finding.span.as_ref().map_or(usize::MAX, |span| span.end);
        let later = placeholders.iter().filter(|finding| end(finding) >= start);
        if let Some(finding) = later.min_by_key(end) {
            self.cause = format!("{} ({})", self.cause, finding.message);
        }
        self
    }

    /// Adds the file name, line and column to the message, and an excerpt if that is safe to show.
    pub fn locate(self, file: &str, text: &str) -> ConfigError {
        let Some(span) = self.span else {
            return ConfigError::new(self.cause);
        };
        let Some(before) = text.get(..span.start) else {
            return ConfigError::new(self.cause);
        };
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let number = before.matches('\n').count() + 1;
        let column = before[start..].chars().count();
        let width = span.len().min(line.len().saturating_sub(column)).max(1);
        let indent = " ".repeat(column);
        let carets = "^".repeat(width);
        let printable = line.replace(char::is_control, " ");
        ConfigError {
            message: format!("{file}:{number}:{}: {}", column + 1, self.cause),
            excerpt: (line.len() <= 200 && !may_hold_secret(line) && !is_in_token(&text[..start]))
                .then(|| format!("{number:>5} | {printable}\n      | {indent}{carets}")),
        }
    }
}

/// Whether the line after `before` belongs to a token, where a secret may stand under any key.
fn is_in_token(before: &str) -> bool {
    for line in before.lines().rev().map(str::trim) {
        let name = line.trim_start_matches(['\u{feff}', '[', ' ', '"', '\'']);
        if name.to_ascii_lowercase().starts_with("token") {
            return true;
        }
        if line.starts_with('[') {
            return false;
        }
    }
    false
}

fn may_hold_secret(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let hints = [
        "admin_",
        "admin-",
        "rollout",
        "hook",
        "otlp",
        "token",
        "secret",
        "tsig",
        "password",
        "hmac",
        "key",
        "cookie",
        "bearer",
        "request",
        "authorization",
        "@",
        "$2",
    ];
    hints.iter().any(|hint| line.contains(hint))
}

impl From<String> for FileError {
    fn from(cause: String) -> Self {
        Self { span: None, cause }
    }
}

impl From<toml::de::Error> for FileError {
    fn from(error: toml::de::Error) -> Self {
        let message = error.message().trim();
        // Serde quotes the unknown key and then every known one in backticks.
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        let cause = match quoted.split_first() {
            // The only table that has no keys to list is a filter without options.
            Some((key, [])) if message.starts_with("unknown field") => {
                format!("unknown key {key:?}: this filter takes no options, so remove the key")
            }
            Some((key, known)) if message.starts_with("unknown field") => {
                let known: Vec<_> = known.iter().copied().filter(|k| !k.contains('-')).collect();
                unknown_name_error("key", key, &known)
            }
            _ => message.replace('\n', "; "),
        };
        Self {
            span: error.span(),
            cause,
        }
    }
}

impl ConfigError {
    pub(super) fn new(message: String) -> Self {
        Self {
            message,
            excerpt: None,
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        match &self.excerpt {
            Some(excerpt) if f.alternate() => write!(f, "\n{excerpt}"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for ConfigError {}
