//! Parses the grammar that Traefik's HTTP and TCP rules share, which is a subset of Go's
//! expressions.
//!
//! The parser is recursive descent, with `!` binding tightest, then `&&`, then `||`. It checks the
//! names of matchers, and leaves their meaning to the caller.

use super::{check_value_count, joined};
use crate::text::unknown_name_error;

const MAX_DEPTH: usize = 32;

/// A rule's syntax tree.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Expression {
    All(Vec<Expression>),
    Any(Vec<Expression>),
    Not(Box<Expression>),
    Call(Call),
}

/// One matcher with its arguments, such as `Host("a.com")`.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Call {
    /// The matcher's name, as Traefik's manual spells it.
    pub name: &'static str,
    /// The arguments. There is at least one, and none is empty.
    pub values: Vec<String>,
}

impl Expression {
    /// Parses a whole rule. `names` lists the matchers that it may use.
    pub fn parse(text: &str, names: &'static [&'static str]) -> Result<Self, String> {
        let mut parser = Parser {
            text,
            rest: text,
            names,
            values: 0,
        };
        let expression = parser.alternatives(0)?;
        if !parser.rest.trim().is_empty() {
            return Err(parser.expected("&& or ||"));
        }
        Ok(expression)
    }

    pub fn calls(&self) -> Vec<&Call> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::calls).collect(),
            Self::Not(inner) => inner.calls(),
            Self::Call(call) => vec![call],
        }
    }
}

/// A cursor over a rule, which also counts the values read so far.
struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    names: &'static [&'static str],
    values: usize,
}

impl Parser<'_> {
    fn alternatives(&mut self, depth: usize) -> Result<Expression, String> {
        let mut parts = vec![self.conjunction(depth)?];
        while self.take("||") {
            parts.push(self.conjunction(depth)?);
        }
        Ok(joined(parts, Expression::Any))
    }

    fn conjunction(&mut self, depth: usize) -> Result<Expression, String> {
        let mut parts = vec![self.term(depth)?];
        while self.take("&&") {
            parts.push(self.term(depth)?);
        }
        Ok(joined(parts, Expression::All))
    }

    fn term(&mut self, depth: usize) -> Result<Expression, String> {
        if depth > MAX_DEPTH {
            return Err(format!("a rule may be nested at most {MAX_DEPTH} deep"));
        }
        if self.take("!") {
            return Ok(Expression::Not(Box::new(self.term(depth + 1)?)));
        }
        if self.take("(") {
            let inner = self.alternatives(depth + 1)?;
            self.require(")")?;
            return Ok(inner);
        }
        self.call().map(Expression::Call)
    }

    fn call(&mut self) -> Result<Call, String> {
        let name = self.name()?;
        self.require("(")?;
        let mut values = Vec::new();
        loop {
            let value = self.string()?;
            if value.is_empty() {
                return Err(format!("{name} has an empty value"));
            }
            values.push(value);
            self.values += 1;
            check_value_count(self.values)?;
            let comma = self.take(",");
            if self.take(")") {
                return Ok(Call { name, values });
            }
            if !comma {
                return Err(self.expected("a comma or )"));
            }
        }
    }

    fn name(&mut self) -> Result<&'static str, String> {
        let rest = self
            .rest
            .trim_start_matches(|c: char| c.is_ascii_alphanumeric());
        let word = &self.rest[..self.rest.len() - rest.len()];
        if word.is_empty() {
            return Err(self.expected("a matcher"));
        }
        self.rest = rest;
        // Traefik also knows each name in lower case, in upper case, and with one capital.
        let after_capital = word.strip_prefix(|c: char| c.is_ascii_uppercase());
        let plain = word == word.to_ascii_uppercase()
            || !after_capital
                .unwrap_or(word)
                .contains(|c: char| c.is_ascii_uppercase());
        let is_meant = |name: &&str| *name == word || (plain && name.eq_ignore_ascii_case(word));
        self.names
            .iter()
            .copied()
            .find(is_meant)
            .ok_or_else(|| unknown_name_error("matcher", word, self.names))
    }

    fn string(&mut self) -> Result<String, String> {
        if self.take("`") {
            let (raw, rest) = self
                .rest
                .split_once('`')
                .ok_or("a backtick is not closed")?;
            self.rest = rest;
            return Ok(raw.replace('\r', ""));
        }
        if !self.take("\"") {
            return Err(self.expected("a value in backticks or double quotes"));
        }
        let mut bytes = Vec::new();
        loop {
            let end = self
                .rest
                .find(['"', '\\'])
                .ok_or("a double quote is not closed")?;
            let (plain, marked) = self.rest.split_at(end);
            bytes.extend(plain.bytes());
            self.rest = &marked[1..];
            if marked.starts_with('"') {
                return String::from_utf8(bytes).map_err(|_| "a value is not UTF-8".into());
            }
            self.rest = unescape(self.rest, &mut bytes).ok_or(
                "a value in double quotes has an unknown escape: double the backslash, or use backticks",
            )?;
        }
    }

    /// Skips white space, and consumes `token` if it comes next.
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        let after = self.rest.strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn require(&mut self, token: &str) -> Result<(), String> {
        if self.take(token) {
            Ok(())
        } else {
            Err(self.expected(token))
        }
    }

    /// Formats a syntax error. It gives a position and quotes nothing, since a rule may test a
    /// header for a secret.
    fn expected(&self, what: &str) -> String {
        if self.rest.is_empty() {
            return format!("the rule ends where {what} should follow");
        }
        let position = self.text.chars().count() - self.rest.chars().count() + 1;
        format!("expected {what} at character {position} of the rule")
    }
}

/// Reads what follows a backslash in a Go string into `bytes`, and returns the rest.
fn unescape<'a>(text: &'a str, bytes: &mut Vec<u8>) -> Option<&'a str> {
    let kind = text.chars().next()?;
    let (digits, radix) = match kind {
        '0'..='7' => (0..3, 8),
        'x' => (1..3, 16),
        'u' => (1..5, 16),
        'U' => (1..9, 16),
        _ => {
            bytes.push(b"\x07\x08\x0c\n\r\t\x0b\\\""["abfnrtv\\\"".find(kind)?]);
            return Some(&text[1..]);
        }
    };
    let rest = text.get(digits.end..)?;
    let digits = text.get(digits).filter(|digits| !digits.starts_with('+'))?;
    let number = u32::from_str_radix(digits, radix).ok()?;
    match kind {
        'u' | 'U' => bytes.extend(char::from_u32(number)?.to_string().bytes()),
        _ => bytes.push(number.try_into().ok()?),
    }
    Some(rest)
}
