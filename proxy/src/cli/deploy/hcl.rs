//! Finds the few things in HCL that Nomad's API leaves to its caller: variables and `file()`.
//!
//! This only splits text into tokens. Nomad parses the job, and reports whatever is wrong with it.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::Value;

/// Deeper than this, quotes within templates are not told apart.
const MAX_TEMPLATE_DEPTH: usize = 32;

/// A word, a quoted string, a heredoc or a single character, with its place in the source.
struct Token<'a> {
    text: &'a str,
    span: Range<usize>,
    /// How many brackets are open around it. A bracket itself counts as outside.
    depth: usize,
}

/// The tokens of `source`, without comments and blanks. The end of a line is a token.
fn tokens(source: &str) -> Vec<Token<'_>> {
    let mut tokens = Vec::new();
    let (mut start, mut depth) = (0, 0_usize);
    while start < source.len() {
        let rest = &source[start..];
        if let Some(len) = blank_len(rest) {
            start += len;
            continue;
        }
        let text = &rest[..token_len(rest)];
        if matches!(text, ")" | "]" | "}") {
            depth = depth.saturating_sub(1);
        }
        let span = start..start + text.len();
        start = span.end;
        tokens.push(Token { text, span, depth });
        if matches!(text, "(" | "[" | "{") {
            depth += 1;
        }
    }
    tokens
}

/// The length of the blank or the comment that `rest` begins with.
fn blank_len(rest: &str) -> Option<usize> {
    if rest.starts_with('#') || rest.starts_with("//") {
        return Some(rest.find('\n').unwrap_or(rest.len()));
    }
    if let Some(comment) = rest.strip_prefix("/*") {
        return Some(comment.find("*/").map_or(rest.len(), |end| end + 4));
    }
    rest.starts_with([' ', '\t', '\r']).then_some(1)
}

fn token_len(rest: &str) -> usize {
    if rest.starts_with('"') {
        return quoted_len(rest.as_bytes(), 0);
    }
    if rest.starts_with("<<") {
        return heredoc_len(rest);
    }
    let in_word = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    match rest.find(|c| !in_word(c)) {
        Some(0) => rest.chars().next().map_or(1, char::len_utf8),
        Some(end) => end,
        None => rest.len(),
    }
}

/// The length of a quoted string, whose `${...}` may hold quoted strings of their own.
fn quoted_len(rest: &[u8], nesting: usize) -> usize {
    let (mut at, mut braces) = (1, 0);
    while at < rest.len() {
        at += match &rest[at..] {
            [b'"', ..] if braces == 0 => return at + 1,
            [b'"', ..] if nesting < MAX_TEMPLATE_DEPTH => quoted_len(&rest[at..], nesting + 1),
            [b'\\', ..] => 2,
            [b'$', b'$', b'{', ..] | [b'%', b'%', b'{', ..] => 3,
            [b'$' | b'%', b'{', ..] => {
                braces += 1;
                2
            }
            [b'{', ..] if braces > 0 => {
                braces += 1;
                1
            }
            [b'}', ..] if braces > 0 => {
                braces -= 1;
                1
            }
            _ => 1,
        };
    }
    rest.len()
}

fn heredoc_len(rest: &str) -> usize {
    let mut lines = rest.split_inclusive('\n');
    let opening = lines.next().unwrap_or_default();
    let marker = opening.trim_start_matches(['<', '-']).trim();
    let mut len = opening.len();
    for line in lines {
        if line.trim() == marker {
            return len + line.trim_end().len();
        }
        len += line.len();
    }
    len
}

/// Writes a value as an HCL expression, in which nothing is taken for a template.
pub fn literal(value: &Value) -> String {
    value.to_string().replace("${", "$${").replace("%{", "%%{")
}

/// Each name in a variable file, with the text of its value.
pub fn assignments(source: &str) -> Result<Vec<(&str, &str)>, String> {
    let tokens = tokens(source);
    let statements = tokens.split(|it| it.text == "\n" && it.depth == 0);
    let mut found = Vec::new();
    for statement in statements {
        match statement {
            [] => {}
            [name, equals, .., last] if equals.text == "=" => {
                found.push((name.text, source[equals.span.end..last.span.end].trim()));
            }
            [first, ..] => {
                let line = source[..first.span.start].matches('\n').count() + 1;
                return Err(format!("line {line} is not of the form NAME = VALUE"));
            }
        }
    }
    Ok(found)
}

/// How Nomad reads a variable's value from a flag or the environment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Syntax {
    Text,
    /// The variable is a list, a map or the like, so its value is HCL.
    Expression,
}

/// The variables that a job declares, in `variable` and `variables` blocks.
pub fn declared_variables(source: &str) -> BTreeMap<&str, Syntax> {
    let tokens = tokens(source);
    let mut declared = BTreeMap::new();
    let (mut block, mut label) = ("", "");
    for window in tokens.windows(3) {
        let [first, second, third] = [0, 1, 2].map(|index| window[index].text);
        let syntax = match third {
            "[" | "{" | "list" | "set" | "map" | "object" | "tuple" => Syntax::Expression,
            _ => Syntax::Text,
        };
        match (window[0].depth, block) {
            (0, _) if first == "variable" => {
                (block, label) = (first, second.trim_matches('"'));
                declared.insert(label, Syntax::Text);
            }
            (0, _) if first == "variables" || first == "}" => block = first,
            (1, "variables") if second == "=" => {
                declared.insert(first, syntax);
            }
            (1, "variable") if second == "=" && syntax == Syntax::Expression => {
                declared.insert(label, syntax);
            }
            _ => {}
        }
    }
    declared
}

/// Replaces each `file("PATH")` by the text that `read` returns for the path.
pub fn inline_files(
    source: &str,
    read: impl Fn(&str) -> anyhow::Result<String>,
) -> anyhow::Result<String> {
    let (mut inlined, mut copied) = (String::new(), 0);
    for call in tokens(source).windows(4) {
        if [call[0].text, call[1].text, call[3].text] == ["file", "(", ")"]
            && let Ok(path) = serde_json::from_str::<String>(call[2].text)
            && !path.contains("${")
        {
            inlined += &source[copied..call[0].span.start];
            inlined += &literal(&read(&path)?.into());
            copied = call[3].span.end;
        }
    }
    Ok(inlined + &source[copied..])
}

#[cfg(test)]
mod tests {
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_variable_file_is_split_at_its_statements() {
        let file = "# a = 1\r\na = \"x#${f(\"}\")}\" // b\r\n\nb = [\n1, /* ] */\n]\nc = <<-E\n d = {\n E\n";
        let expected = [
            ("a", "\"x#${f(\"}\")}\""),
            ("b", "[\n1, /* ] */\n]"),
            ("c", "<<-E\n d = {\n E"),
        ];
        assert_eq!(assignments(file).unwrap(), expected);
        assert!(assignments("a = 1\nb\n").unwrap_err().contains("line 2"));
    }

    #[test]
    fn a_type_or_a_default_makes_a_variable_an_expression() {
        let job = "variable \"a\" { type = list(string) }\nvariable b {\n default = \"[\"\n}\n\
                   variables {\n c = {}\n d = 1\n}\njob \"j\" {\n datacenters = []\n}\n";
        let (text, expression) = (Syntax::Text, Syntax::Expression);
        let expected = [
            ("a", expression),
            ("b", text),
            ("c", expression),
            ("d", text),
        ];
        assert_eq!(declared_variables(job), BTreeMap::from(expected));
    }

    #[test]
    fn only_real_calls_of_file_are_inlined() {
        let kept = "# file(\"a\")\nb = \"file(\\\"a\\\")\"\nc = file(var.p)\n";
        let inlined = inline_files(&format!("{kept}d = file( \"a\" )"), |path| {
            Ok(format!("${{{path}}}\n"))
        });
        assert_eq!(inlined.unwrap(), format!("{kept}d = \"$${{a}}\\n\""));
    }

    proptest::proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]
        #[test]
        fn no_text_causes_a_panic(text in r#"([a"\\$%{}<#/*=é\n (\)-]|file|variable){0,40}"#) {
            declared_variables(&text);
            assignments(&text).ok();
            inline_files(&text, |_| Ok(String::new())).unwrap();
        }
    }
}
