//! Finds the literal text at the two ends of an anchored regular expression.
//!
//! This scans the expression's text and compiles nothing, so it also works on an invalid
//! expression.

/// The text that every match begins and ends with. Either is empty if it cannot be determined.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Literals {
    pub start: String,
    pub end: String,
}

/// A top-level element of a regular expression.
#[derive(Clone, Copy, PartialEq)]
enum Token {
    Char(char),
    Start,
    End,
    /// A class, a group, or anything that is repeated.
    Other,
}

impl Literals {
    pub fn of(expression: &str) -> Self {
        // A glob's expression is one group between its anchors.
        let in_group = expression
            .strip_prefix("^(?:")
            .and_then(|rest| rest.strip_suffix(")$"))
            .and_then(|inner| tokens(&format!("^{inner}$")));
        let tokens = in_group.or_else(|| tokens(expression)).unwrap_or_default();
        let plain = |token: &Token| match token {
            Token::Char(c) => Some(*c),
            _ => None,
        };
        let mut literals = Self::default();
        if let [Token::Start, rest @ ..] = &tokens[..] {
            literals.start = rest.iter().map_while(plain).collect();
        }
        if let [rest @ .., Token::End] = &tokens[..] {
            let backwards: Vec<char> = rest.iter().rev().map_while(plain).collect();
            literals.end = backwards.into_iter().rev().collect();
        }
        literals
    }

    /// Like [`of`](Self::of), for an expression that matches hosts. Hosts are in lower case, so a
    /// leading `(?i)` makes no difference.
    pub fn of_host(expression: &str) -> Self {
        let Self { start, end } = Self::of(expression.trim_start_matches("(?i)"));
        Self {
            start: start.to_ascii_lowercase(),
            end: end.to_ascii_lowercase(),
        }
    }
}

/// Splits an expression into its top-level tokens. Returns `None` if a match need not contain them
/// all, or if the expression cannot be scanned.
fn tokens(expression: &str) -> Option<Vec<Token>> {
    let mut tokens = Vec::new();
    let mut chars = expression.chars();
    let mut groups = 0_usize;
    let mut classes = 0_usize;
    while let Some(c) = chars.next() {
        let token = match c {
            '\\' => match chars.next() {
                // These escapes go on for several characters.
                Some('x' | 'p' | 'P' | 'Q' | '0'..='9') if groups + classes == 0 => return None,
                Some(escaped) if escaped.is_ascii_punctuation() => Token::Char(escaped),
                _ => Token::Other,
            },
            '[' => {
                classes += 1;
                Token::Other
            }
            ']' if classes > 0 => {
                classes -= 1;
                Token::Other
            }
            _ if classes > 0 => Token::Other,
            '(' => {
                groups += 1;
                Token::Other
            }
            ')' => {
                groups = groups.checked_sub(1)?;
                Token::Other
            }
            _ if groups > 0 => Token::Other,
            '|' => return None,
            '*' | '?' | '{' => {
                if c == '{' {
                    chars.find(|c| *c == '}');
                }
                tokens.pop();
                Token::Other
            }
            '+' | '.' => Token::Other,
            '^' => Token::Start,
            '$' => Token::End,
            c => Token::Char(c),
        };
        if groups + classes == 0 || tokens.last() != Some(&Token::Other) {
            tokens.push(token);
        }
    }
    Some(tokens)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_text_that_every_match_has_is_taken() {
        for (expression, start, end) in [
            ("^/api/v[0-9]+/admin", "/api/v", ""),
            (r"^admin[0-9]*\.c\.test$", "admin", ".c.test"),
            (r"^(?:.*\.a\.com)$", "", ".a.com"),
            ("^(?:/a/(?:b|c))$", "/a/", ""),
            ("^/users?/x{2}y$", "/user", "y"),
            ("^/api/v[0-9+/admin$", "/api/v", ""),
            ("^/a(b)?c$", "/a", "c"),
            ("^(?:/a)?(/b)$", "", ""),
            ("^(?:/a|/b)$", "", ""),
            ("^/a|/b$", "", ""),
            ("(?i)^/a", "", ""),
            (r"^/\x41$", "", ""),
            ("/a", "", ""),
        ] {
            let found = Literals::of(expression);
            assert_eq!((&*found.start, &*found.end), (start, end), "{expression}");
        }
    }
}
