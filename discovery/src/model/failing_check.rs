//! The health check that an instance fails, in a form that is safe to show.
//!
//! A check's output may change with every run, since it often holds a time. So a change of output
//! is no change to the instance: the feed passes it to the existing copies of the check, and
//! neither the routing table nor the saved catalog is made again.

use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tagway_config::mask;

const MAX_NAME_CHARS: usize = 100;
const MAX_OUTPUT_CHARS: usize = 400;
/// Credentials are masked before a text is cut to its limit, because half of one would go
/// unrecognised. This much of the text is searched for them.
const MAX_MASKED_CHARS: usize = 4096;

/// A check that does not pass. Its texts are one line each, of bounded length, with credentials
/// masked. Two values are equal if they name the same check, whatever their output.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FailingCheck {
    pub name: String,
    /// The output when the instance was last published. See also [`Self::latest`].
    pub output: String,
    /// Shared by all clones.
    #[serde(skip)]
    later_output: Arc<Mutex<Option<String>>>,
}

impl FailingCheck {
    /// Takes `name` and `output` as the source gives them.
    pub fn new(name: &str, output: &str) -> Self {
        Self {
            name: displayable(name, MAX_NAME_CHARS),
            output: displayable(output, MAX_OUTPUT_CHARS),
            later_output: Arc::default(),
        }
    }

    /// The check with the last output that its source has reported.
    pub fn latest(&self) -> Self {
        let later = self.later_output.lock();
        let later = later.unwrap_or_else(PoisonError::into_inner).clone();
        Self {
            output: later.unwrap_or_else(|| self.output.clone()),
            ..self.clone()
        }
    }

    /// Passes the output of a later run to every clone of this check.
    pub(crate) fn update_output(&self, output: String) {
        let later = self.later_output.lock();
        *later.unwrap_or_else(PoisonError::into_inner) = Some(output);
    }
}

impl PartialEq for FailingCheck {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for FailingCheck {}

/// `text` on one line of at most `limit` characters, with its credentials masked.
fn displayable(text: &str, limit: usize) -> String {
    let words = text.split(is_separator).filter(|word| !word.is_empty());
    let spaced = words.flat_map(|word| word.chars().chain([' ']));
    let line: String = spaced.take(MAX_MASKED_CHARS).collect();
    let masked = mask(line.trim_end());
    if masked.chars().count() <= limit {
        return masked;
    }
    masked.chars().take(limit - 1).chain(['…']).collect()
}

/// White space, and the characters that steer a terminal or reverse the direction of text.
fn is_separator(character: char) -> bool {
    let sets_direction = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_whitespace() || character.is_control() || sets_direction
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_becomes_one_bounded_line_without_credentials() {
        let shown = |output: &str| FailingCheck::new("alive", output).output;
        assert_eq!(shown(" a\r\n\tb\u{1b}[2J\u{9b}\u{202e}c\n"), "a b [2J c");
        assert_eq!(
            shown("GET http://ann:hunter2@db/up?token=hunter2 failed"),
            "GET http://REDACTED@db/up?token=REDACTED failed"
        );
        let cut_in_password = format!("{} http://ann:hunter2hunter2@db/", "é".repeat(378));
        let cut = shown(&cut_in_password.repeat(100));
        assert_eq!(cut.chars().count(), MAX_OUTPUT_CHARS);
        assert!(cut.ends_with('…') && !cut.contains("hunter2"), "{cut}");
    }
}
