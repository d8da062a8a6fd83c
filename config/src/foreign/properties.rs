//! Parses Java properties, as Fabio reads them, into a flat [`Node`] whose keys hold their dots.
//!
//! The last of two equal keys wins. `${NAME}` stands for the value of the key NAME, or else of the
//! environment variable.

use std::collections::BTreeMap;

use super::{Node, NodeValue, SyntaxError};

/// How many `${NAME}` one file may use, counting those in the values that they stand for.
const MAX_REFERENCES: usize = 256;
const MAX_EXPANDED_LEN: usize = 1 << 20;

/// The key as written, its value and its line, by the key in lower case.
type Properties = BTreeMap<String, (String, String, usize)>;

pub(super) fn parse(text: &str) -> Result<Node, SyntaxError> {
    let mut properties = Properties::new();
    for (line, text) in logical_lines(text) {
        let (key, value) = split(&text);
        let unescaped = |text| unescape(text).ok_or(SyntaxError::new(line, BAD_ESCAPE));
        let (key, value) = (unescaped(key)?, unescaped(value)?);
        properties.insert(key.to_lowercase(), (key, value, line));
    }
    let (mut entries, mut references) = (Vec::new(), 0);
    for (key, value, line) in properties.values() {
        let value = expand(value, &properties, &mut references)
            .map_err(|cause| SyntaxError::new(*line, cause))?;
        let (line, value) = (*line, NodeValue::Scalar(value));
        entries.push((key.clone(), Node { line, value }));
    }
    entries.sort_by_key(|(_, node)| node.line);
    let value = NodeValue::Map(entries);
    Ok(Node { line: 1, value })
}

const BAD_ESCAPE: &str = "\\u must be followed by the four hex digits of a character";

/// Drops comments, and joins each line that ends in a backslash with the next.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut lines: Vec<(usize, String)> = Vec::new();
    let mut continued = false;
    for (index, line) in text.lines().map(str::trim).enumerate() {
        if !continued && (line.is_empty() || line.starts_with(['#', '!'])) {
            continue;
        }
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        let content = &line[..line.len() - backslashes % 2];
        match lines.last_mut() {
            Some((_, start)) if continued => start.push_str(content),
            _ => lines.push((index + 1, content.to_owned())),
        }
        continued = content.len() < line.len();
    }
    lines
}

/// Splits a line at the first `=`, `:` or space that is not escaped.
fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let end = line.find(|c: char| {
        let ends_key = !escaped && (c == '=' || c == ':' || c.is_whitespace());
        escaped = !escaped && c == '\\';
        ends_key
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest).trim())
}

fn unescape(text: &str) -> Option<String> {
    let mut plain = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        if c != '\\' {
            plain.push(c);
            continue;
        }
        match chars.next() {
            Some('t') => plain.push('\t'),
            Some('n') => plain.push('\n'),
            Some('r') => plain.push('\r'),
            Some('f') => plain.push('\x0c'),
            Some('u') => {
                let digits: String = chars.by_ref().take(4).collect();
                plain.push(char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?);
            }
            other => plain.extend(other),
        }
    }
    Some(plain)
}

fn expand(value: &str, properties: &Properties, references: &mut usize) -> Result<String, String> {
    let (mut expanded, mut rest) = (String::new(), value);
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').ok_or("a ${ lacks its }")?;
        *references += 1;
        if *references > MAX_REFERENCES {
            return Err(format!(
                "a ${{NAME}} refers to itself, or the file has more than the limit of {MAX_REFERENCES} of them"
            ));
        }
        expanded.push_str(before);
        expanded.push_str(&match properties.get(&name.to_lowercase()) {
            Some((_, value, _)) => expand(value, properties, references)?,
            None => std::env::var(name).unwrap_or_default(),
        });
        if expanded.len() > MAX_EXPANDED_LEN {
            return Err("the value expands to more than the limit of 1 MiB".into());
        }
        rest = after;
    }
    Ok(expanded + rest)
}
