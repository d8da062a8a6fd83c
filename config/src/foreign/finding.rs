//! A key of Traefik's or Fabio's files that tagway does not follow to the letter.

use std::fmt;

use serde::Serialize;

/// A key of another proxy's file that has no equivalent, or that works differently in tagway.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Finding {
    pub file: String,
    pub line: usize,
    /// The key's dotted path.
    pub key: String,
    /// What tagway does instead.
    pub effect: String,
    /// Whether the difference needs no action. Only the other findings are problems.
    pub harmless: bool,
}

/// Formats the finding on one line. Control characters are escaped, since keys come from users.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{}:{}: {}: {}", self.file, self.line, self.key, self.effect);
        text.chars().try_for_each(|c| match c {
            c if c.is_control() => write!(f, "{}", c.escape_default()),
            c => write!(f, "{c}"),
        })
    }
}
