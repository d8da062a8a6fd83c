//! Translates Go's regular expressions to the syntax of the regex crate.
//!
//! In Go `\d`, `\w`, `\s` and `\b` are ASCII, `\Q..\E` quotes text, a `{` that starts no count is
//! literal, and classes have no nesting or operators. Groups keep their numbers and names.

use std::fmt::Write;

use crate::Pattern;
use crate::dialect::budget::{PatternCompiler, PatternError};

const MAX_LEN: usize = 1024;
const MAX_COUNT: u32 = 1000;

/// The kind of text that an expression is matched against.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    Text,
    /// A path. Traefik decodes it before matching and tagway's filters do not, so literals must
    /// also match their escapes.
    Path,
}

/// Translates a Go expression and compiles it.
pub(crate) fn pattern(
    go: &str,
    subject: Subject,
    patterns: &PatternCompiler<'_>,
) -> Result<Pattern, String> {
    build(&translate(go, subject)?, patterns)
}

/// Compiles an expression that is already in the regex crate's syntax.
pub(super) fn build(translated: &str, patterns: &PatternCompiler<'_>) -> Result<Pattern, String> {
    patterns.compile(translated).map_err(|error| match error {
        PatternError::OverBudget(cause) => cause,
        PatternError::Invalid(regex::Error::CompiledTooBig(_)) => {
            "a regular expression is too large: it may take at most 1 MiB once compiled".into()
        }
        // The earlier lines quote the translation, which the user never wrote.
        PatternError::Invalid(other) => {
            let message = other.to_string();
            let cause = message.lines().last().unwrap_or_default();
            invalid(cause.trim_start_matches("error: "))
        }
    })
}

pub(crate) fn translate(go: &str, subject: Subject) -> Result<String, String> {
    if go.len() > MAX_LEN {
        return Err(format!(
            "a regular expression may be at most {MAX_LEN} bytes long"
        ));
    }
    let mut cursor = Cursor(go);
    let mut translated = String::new();
    let mut repeated = false;
    while !cursor.0.is_empty() {
        let repetition = cursor.repetition()?;
        translated += &match repetition {
            Some(_) if repeated => return Err(invalid("a repetition is repeated")),
            Some(repetition) => repetition.to_owned(),
            None => cursor.atom(subject)?,
        };
        repeated = repetition.is_some();
    }
    Ok(translated)
}

/// Returns an expression that matches `text` literally.
pub(super) fn quote(text: &str, subject: Subject) -> String {
    let quote_one = |c: char| {
        let plain = c.to_string();
        match encode_path(&plain) {
            encoded if subject == Subject::Path && encoded != plain => {
                format!("(?:{}|{encoded})", regex::escape(&plain))
            }
            _ => regex::escape(&plain),
        }
    };
    text.chars().map(quote_one).collect()
}

/// Percent-encodes the bytes that Traefik would have decoded: all but `%` and RFC 3986's reserved
/// and unreserved characters.
pub(super) fn encode_path(path: &str) -> String {
    let mut encoded = String::new();
    for byte in path.bytes() {
        if byte.is_ascii_graphic() && !br#""<>\^`{|}"#.contains(&byte) {
            encoded.push(byte.into());
        } else {
            write!(encoded, "%{byte:02X}").ok();
        }
    }
    encoded
}

fn invalid(cause: &str) -> String {
    format!("a regular expression is not valid: {cause}")
}

/// A literal character, or an escape that stands for a class.
enum Item {
    Char(char),
    /// A character class, already translated.
    Class(String),
}

/// A cursor over the rest of a Go expression.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn atom(&mut self, subject: Subject) -> Result<String, String> {
        if self.take(r"\Q") {
            let (quoted, rest) = self.0.split_once(r"\E").unwrap_or((self.0, ""));
            self.0 = rest;
            return Ok(quote(quoted, subject));
        }
        if self.take("(?") {
            return self.group_options();
        }
        if self.take("[") {
            return self.class();
        }
        let mut boundaries = [r"\b", r"\B", r"\A", r"\z"].into_iter();
        if let Some(boundary) = boundaries.find(|boundary| self.take(boundary)) {
            return Ok(format!("(?-u:{boundary})"));
        }
        if self.0.starts_with(['(', ')', '|', '^', '$', '.']) {
            return Ok(self.advance(1).into());
        }
        Ok(match self.item()? {
            Item::Char(c) => quote(&c.to_string(), subject),
            Item::Class(class) => class,
        })
    }

    /// Consumes a repetition such as `*`, `+?` or `{2,3}`, if one comes next.
    fn repetition(&mut self) -> Result<Option<&'a str>, String> {
        let mut len = 1;
        if !self.0.starts_with(['*', '+', '?']) {
            let braced = self.0.strip_prefix('{').and_then(|r| r.split_once('}'));
            let counts = braced.map_or("", |(counts, _)| counts);
            let (least, most) = counts.split_once(',').unwrap_or((counts, ""));
            let is_count = |n: &str| {
                n == "0" || (!n.starts_with('0') && n.bytes().all(|b| b.is_ascii_digit()))
            };
            if least.is_empty() || !is_count(least) || !is_count(most) {
                return Ok(None);
            }
            let fits = |n: &str| n.is_empty() || n.parse().is_ok_and(|n: u32| n <= MAX_COUNT);
            if !fits(least) || !fits(most) {
                return Err(invalid(&format!("a count is above {MAX_COUNT}")));
            }
            len = counts.len() + 2;
        }
        let lazy = self.0[len..].starts_with('?');
        Ok(Some(self.advance(len + usize::from(lazy))))
    }

    /// Translates the name or the flags that follow `(?`.
    fn group_options(&mut self) -> Result<String, String> {
        let named = self.take("P<") || self.take("<");
        let is_part = |c: char| {
            if named {
                c.is_ascii_alphanumeric() || c == '_'
            } else {
                "imsU-".contains(c)
            }
        };
        let word = self.advance(self.0.len() - self.0.trim_start_matches(is_part).len());
        match (named, self.next()) {
            (true, Some('>')) => Ok(format!("(?P<{word}>")),
            (false, Some(end @ (':' | ')'))) => Ok(format!("(?{word}{end}")),
            _ => Err(invalid("Go has no look-around, and only the flags imsU")),
        }
    }

    /// Translates the character class that follows `[`.
    fn class(&mut self) -> Result<String, String> {
        let spell = |c: char| regex::escape(&c.to_string());
        let negation = if self.take("^") { "^" } else { "" };
        let mut members = String::new();
        while members.is_empty() || !self.take("]") {
            let posix = self.0.strip_prefix("[:").and_then(|rest| rest.find(":]"));
            if let Some(name_len) = posix {
                members += self.advance(name_len + 4);
                continue;
            }
            members += &match self.item()? {
                Item::Class(class) => class,
                Item::Char(low) if !self.0.starts_with("-]") && self.take("-") => {
                    let Item::Char(high) = self.item()? else {
                        return Err(invalid("a range ends in a class"));
                    };
                    format!("{}-{}", spell(low), spell(high))
                }
                // The regex crate would take `[:alpha:]` on its own for a named class.
                Item::Char(':') => r"\:".into(),
                Item::Char(c) => spell(c),
            };
        }
        Ok(format!("[{negation}{members}]"))
    }

    fn item(&mut self) -> Result<Item, String> {
        match self.next() {
            Some('\\') => self
                .escape()
                .ok_or_else(|| invalid("Go knows no such escape")),
            Some(c) => Ok(Item::Char(c)),
            None => Err(invalid("a [ is not closed")),
        }
    }

    /// Reads the escape that follows a backslash.
    fn escape(&mut self) -> Option<Item> {
        let coded = |digits, radix| char::from_u32(u32::from_str_radix(digits, radix).ok()?);
        let octal = self
            .0
            .bytes()
            .take(3)
            .take_while(|digit| (b'0'..=b'7').contains(digit));
        let octal = octal.count();
        // A lone digit would be a back-reference.
        if octal > 1 || self.0.starts_with('0') {
            return coded(self.advance(octal), 8).map(Item::Char);
        }
        let kind = self.next()?;
        let negated = kind.is_ascii_uppercase();
        let class = |members: &str, negated| {
            Item::Class(format!("[{}{members}]", if negated { "^" } else { "" }))
        };
        Some(match kind {
            'd' | 'D' => class("0-9", negated),
            'w' | 'W' => class("0-9A-Za-z_", negated),
            's' | 'S' => class(r"\t\n\f\r ", negated),
            'p' | 'P' => {
                let name = self.argument(1)?;
                let members = format!(r"\p{{{}}}", name.trim_start_matches('^'));
                class(&members, negated != name.starts_with('^'))
            }
            'x' => Item::Char(coded(self.argument(2)?, 16)?),
            c if c.is_ascii() && !c.is_ascii_alphanumeric() => Item::Char(c),
            c => Item::Char(b"\x07\x0c\n\r\t\x0b"["afnrtv".find(c)?].into()),
        })
    }

    /// Consumes an escape's argument: the text in braces, or else the next `len` bytes.
    fn argument(&mut self, len: usize) -> Option<&'a str> {
        let (argument, rest) = if self.take("{") {
            self.0.split_once('}')?
        } else {
            self.0.split_at_checked(len)?
        };
        self.0 = rest;
        Some(argument)
    }

    fn next(&mut self) -> Option<char> {
        let c = self.0.chars().next()?;
        self.advance(c.len_utf8());
        Some(c)
    }

    fn take(&mut self, token: &str) -> bool {
        let found = self.0.starts_with(token);
        self.advance(if found { token.len() } else { 0 });
        found
    }

    fn advance(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.0.split_at(len);
        self.0 = rest;
        taken
    }
}
