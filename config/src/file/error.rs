//! Errors that point at the line of the config file that caused them.

use std::fmt;
use std::ops::Range;

use toml::Spanned;

use super::placeholders::Finding;
use crate::words::unknown;

/// `{}` gives one line; `{:#}` adds the offending line of the file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
    excerpt: Option<String>,
}

/// A cause, and the bytes of the file that it is about.
pub(super) struct Fault {
    span: Option<Range<usize>>,
    cause: String,
}

impl Fault {
    pub fn at<T>(place: &Spanned<T>, cause: impl Into<String>) -> Self {
        Self {
            span: Some(place.span()),
            cause: cause.into(),
        }
    }

    /// Adds the first placeholder from the fault's place on. A fault may point at a value's key
    /// or table, which come before it.
    pub fn with_likely_cause(mut self, placeholders: &[Finding]) -> Self {
        let start = self.span.as_ref().map_or(0, |span| span.start);
        let end = |finding: &&Finding| finding.span.as_ref().map_or(usize::MAX, |span| span.end);
        let later = placeholders.iter().filter(|finding| end(finding) >= start);
        if let Some(finding) = later.min_by_key(end) {
            self.cause = format!("{} ({})", self.cause, finding.message);
        }
        self
    }

    pub fn locate(self, file: &str, text: &str) -> ConfigError {
        let Some((span, before)) = self
            .span
            .and_then(|s| Some((s.clone(), text.get(..s.start)?)))
        else {
            return ConfigError::new(self.cause);
        };
        let start = before.rfind('\n').map_or(0, |newline| newline + 1);
        let line = text[start..].lines().next().unwrap_or_default();
        let (number, column) = (
            before.matches('\n').count() + 1,
            before[start..].chars().count(),
        );
        let width = span.len().min(line.len().saturating_sub(column)).max(1);
        let (indent, carets) = (" ".repeat(column), "^".repeat(width));
        let printable = line.replace(char::is_control, " ");
        ConfigError {
            message: format!("{file}:{number}:{}: {}", column + 1, self.cause),
            excerpt: (line.len() <= 200 && !may_hold_secret(line))
                .then(|| format!("{number:>5} | {printable}\n      | {indent}{carets}")),
        }
    }
}

fn may_hold_secret(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    let hints = [
        "admin_",
        "admin-",
        "rollout",
        "hook",
        "token",
        "secret",
        "password",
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

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self { span: None, cause }
    }
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        let message = error.message().trim();
        // Serde quotes the unknown key and then every known one in backticks.
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        let cause = match quoted.split_first() {
            Some((key, known)) if message.starts_with("unknown field") => {
                let known: Vec<_> = known.iter().copied().filter(|k| !k.contains('-')).collect();
                unknown("key", key, &known)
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
