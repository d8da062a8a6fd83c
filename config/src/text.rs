//! Helpers for parsing the short texts in tags, flags and config values.
//!
//! They accept text as people type it, with stray spaces, any letter case, and `_` for `-`. An
//! unknown name gets an error that suggests the closest known one.

use std::time::Duration;

const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Splits on white space, except inside double quotes and around `=`, `,` and `:`.
pub(crate) fn split_words(text: &str) -> Result<Vec<String>, String> {
    if !text.matches('"').count().is_multiple_of(2) {
        return Err("a double quote is not closed".into());
    }
    let mut quoted = false;
    let pieces = text.split(|c: char| {
        quoted ^= c == '"';
        c.is_whitespace() && !quoted
    });
    let mut words: Vec<String> = Vec::new();
    for piece in pieces.filter(|piece| !piece.is_empty()) {
        // An option with no value must not swallow the next one, which may be a guard.
        let continues = |last: &str| {
            piece.starts_with(['=', ','])
                || (last.ends_with(['=', ',', ':']) && parse_option(piece).is_none())
        };
        match words.last_mut() {
            Some(last) if continues(last) => last.push_str(piece),
            _ => words.push(piece.to_owned()),
        }
    }
    Ok(words.iter().map(|word| word.replace('"', "")).collect())
}

/// Reads `name=value`, with the name in its canonical spelling.
pub(crate) fn parse_option(word: &str) -> Option<(String, &str)> {
    let (name, value) = word.split_once('=')?;
    let is_name = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
    (!name.is_empty() && name.chars().all(is_name)).then(|| (canonical_name(name), value))
}

/// Returns the spelling by which names are compared: trimmed, in lower case, and with `-` for `_`.
pub(crate) fn canonical_name(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace('_', "-")
}

/// Splits a comma-separated list, and drops blank items.
pub(crate) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Returns the known word that `word` is most likely a misspelling of, if any is close enough.
pub fn closest<'a>(word: &str, known: &[&'a str]) -> Option<&'a str> {
    let word = canonical_name(word);
    let distance = |candidate: &str| strsim::damerau_levenshtein(&word, &canonical_name(candidate));
    let best = known.iter().min_by_key(|candidate| distance(candidate))?;
    (distance(best) <= (best.len() / 3).max(1)).then_some(best)
}

/// Formats the error for an unknown name. It suggests the closest known name, or else lists them
/// all.
pub(crate) fn unknown_name_error(what: &str, word: &str, known: &[&str]) -> String {
    match closest(word, known) {
        Some(meant) => format!("unknown {what} {word:?}: did you mean `{meant}`?"),
        None if known.is_empty() => {
            format!("unknown {what} {word:?}: none is allowed here, so remove it")
        }
        None => format!(
            "unknown {what} {word:?}: expected one of {}",
            known.join(", ")
        ),
    }
}

/// Formats a duration without spaces, so that it can be used in a tag.
pub(crate) fn format_duration(duration: Duration) -> String {
    humantime::format_duration(duration)
        .to_string()
        .replace(' ', "")
}

/// Parses a duration of at most a year, such as `500ms`, `30s` or `1m30s`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(&text.trim().to_ascii_lowercase()) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is longer than the limit of a year")),
        Err(_) => Err(format!(
            "{text:?} is not a duration: write it like 500ms, 30s or 2m"
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spaces_around_marks_do_not_split() {
        let words = split_words(" a.com  strip = /a if-method=GET , POST if-header=X: \"a b\"\r\n");
        let expected = ["a.com", "strip=/a", "if-method=GET,POST", "if-header=X:a b"];
        assert_eq!(words.unwrap(), expected);
    }

    #[test]
    fn an_empty_value_does_not_swallow_the_next_option() {
        assert_eq!(
            split_words("host= allow=::1").unwrap(),
            ["host=", "allow=::1"]
        );
    }
}
