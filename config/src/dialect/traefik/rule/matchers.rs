//! Compiles each of Traefik's HTTP matchers, such as `Host` or `PathPrefix`, to a [`Rule`].
//!
//! The same name can mean different things in the v2 and v3 syntax, so each has its own function.

use std::collections::BTreeMap;

use super::expression::Call;
use super::go_regex::{self, Subject, encode_path};
use super::template::{self, Part, has_variable};
use super::{Syntax, all, any};
use crate::dialect::budget::PatternCompiler;
use crate::{Networks, Rule, Text, upper_case_escapes};

pub(super) const NAMES: &[&str] = &[
    "Host",
    "HostHeader",
    "HostRegexp",
    "Path",
    "PathPrefix",
    "PathRegexp",
    "Method",
    "Header",
    "HeaderRegexp",
    "Headers",
    "HeadersRegexp",
    "Query",
    "QueryRegexp",
    "ClientIP",
];

/// Returns the syntax that `call` requires, or `Syntax::Either` if it is valid in both.
pub(super) fn needs(call: &Call) -> Syntax {
    match (call.name, call.values.as_slice()) {
        ("HostHeader" | "Headers" | "HeadersRegexp", _) => Syntax::V2,
        ("PathRegexp" | "Header" | "HeaderRegexp" | "QueryRegexp", _) => Syntax::V3,
        ("Query", [name]) if !name.contains('=') => Syntax::V3,
        ("Query", [_, _]) | (_, [_]) => Syntax::Either,
        _ => Syntax::V2,
    }
}

/// Whether `call` only makes sense in the v2 syntax, though v3 would accept it as literal text.
pub(super) fn looks_like_v2(call: &Call) -> bool {
    call.values.first().is_some_and(|value| match call.name {
        "HostRegexp" | "Path" | "PathPrefix" => has_variable(value),
        "Query" => value.contains('='),
        _ => false,
    })
}

pub(super) fn compile(
    call: &Call,
    syntax: Syntax,
    patterns: &PatternCompiler<'_>,
) -> Result<Rule, String> {
    let values: Vec<&str> = call.values.iter().map(String::as_str).collect();
    let is_ascii = values.iter().all(|value| value.is_ascii());
    let compiled = match (syntax, needs(call)) {
        _ if call.name.starts_with("Host") && !is_ascii => {
            Err("a host must be ASCII: write it in Punycode".into())
        }
        (Syntax::V2, Syntax::V3) => Err("this form needs rulesyntax=v3".into()),
        (Syntax::V3, Syntax::V2) => Err("this form needs rulesyntax=v2".into()),
        (Syntax::V2, _) => v2(call.name, &values, patterns),
        _ => v3(call.name, &values, patterns),
    };
    compiled.map_err(|cause| format!("{}: {cause}", call.name))
}

pub(super) fn v3(
    name: &str,
    values: &[&str],
    patterns: &PatternCompiler<'_>,
) -> Result<Rule, String> {
    let regex = |go| go_regex::pattern(go, Subject::Text, patterns).map(Text::Matches);
    Ok(match (name, values) {
        ("Host", [name]) => match name.strip_prefix('*') {
            // The star stands for one label, even alone.
            Some(rest) if rest.is_empty() || rest.starts_with('.') => {
                let rest = regex::escape(&host_name(rest));
                Rule::Host(Text::Matches(go_regex::build(
                    &format!("^[^.]+{rest}$"),
                    patterns,
                )?))
            }
            _ => host(name),
        },
        ("HostRegexp", [go]) => Rule::Host(regex(go)?),
        ("Path", [path]) => literal_path(path, Text::Is)?,
        ("PathPrefix", [path]) => literal_path(path, Text::StartsWith)?,
        ("PathRegexp", [go]) => Rule::Path(Text::Matches(go_regex::pattern(
            go,
            Subject::Path,
            patterns,
        )?)),
        ("Method", [method]) => Rule::Method(method.to_ascii_uppercase()),
        ("Header", [name, value]) => header(name, Text::Is((*value).into())),
        ("HeaderRegexp", [name, go]) => header(name, regex(go)?),
        ("Header" | "HeaderRegexp", _) => return Err("it takes a name and a value".into()),
        ("Query" | "QueryRegexp", [name]) => Rule::Query((*name).into(), Text::Is(String::new())),
        ("Query", [name, value]) => Rule::Query((*name).into(), Text::Is((*value).into())),
        ("QueryRegexp", [name, go]) => Rule::Query((*name).into(), regex(go)?),
        ("ClientIP", [_]) => Rule::Client(Networks::parse(values.iter().copied())?),
        _ => return Err("it has too many values: join several matchers with ||".into()),
    })
}

/// Compiles a matcher in the v2 syntax. The v1 matchers of the same names use this too.
pub(super) fn v2(
    name: &str,
    values: &[&str],
    patterns: &PatternCompiler<'_>,
) -> Result<Rule, String> {
    let each = values.iter().copied();
    match name {
        "Host" | "HostHeader" => any(each.map(|name| Ok(host(name)))),
        "HostRegexp" => any(each.map(|text| host_template(text, patterns))),
        "Path" => any(each.map(|path| path_template(path, Part::Path, patterns))),
        "PathPrefix" => any(each.map(|path| path_template(path, Part::PathPrefix, patterns))),
        "Headers" => headers(values, |value| Ok(Text::Is(value.into()))),
        "HeadersRegexp" => headers(values, |go| {
            go_regex::pattern(go, Subject::Text, patterns).map(Text::Matches)
        }),
        "Query" => {
            let words: Vec<&str> = each.flat_map(|value| value.splitn(2, '=')).collect();
            all(pairs(&words)?
                .iter()
                .map(|[name, value]| query(name, value, patterns)))
        }
        "ClientIP" => Networks::parse(each).map(Rule::Client),
        _ => any(each.map(|value| v3(name, &[value], patterns))),
    }
}

fn host(name: &str) -> Rule {
    Rule::Host(Text::Is(host_name(name)))
}

fn host_name(name: &str) -> String {
    let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
    // Traefik drops the brackets of a request's IPv6 address, and tagway keeps them.
    match name.parse::<std::net::Ipv6Addr>() {
        Ok(_) => format!("[{name}]"),
        Err(_) => name,
    }
}

fn host_template(text: &str, patterns: &PatternCompiler<'_>) -> Result<Rule, String> {
    if !text.contains(['{', '}']) {
        return Ok(host(text));
    }
    let pattern = template::pattern(text, Part::Host, patterns)?;
    Ok(Rule::Host(Text::Matches(pattern)))
}

fn path_template(path: &str, part: Part, patterns: &PatternCompiler<'_>) -> Result<Rule, String> {
    if path.contains(['{', '}']) {
        let pattern = template::pattern(absolute(path)?, part, patterns)?;
        return Ok(Rule::Path(Text::Matches(pattern)));
    }
    match part {
        Part::PathPrefix => literal_path(path, Text::StartsWith),
        _ => literal_path(path, Text::Is),
    }
}

fn literal_path(path: &str, test: fn(String) -> Text) -> Result<Rule, String> {
    let path = upper_case_escapes(absolute(path)?);
    // Some clients send characters such as `|` unescaped, but none can send a space.
    let mut spellings = vec![encode_path(&path), path.replace(' ', "%20")];
    spellings.dedup();
    any(spellings.into_iter().map(|path| Ok(Rule::Path(test(path)))))
}

pub(super) fn absolute(path: &str) -> Result<&str, String> {
    if path.starts_with('/') {
        Ok(path)
    } else {
        Err("a path must start with /".into())
    }
}

fn header(name: &str, value: Text) -> Rule {
    Rule::Header(name.to_ascii_lowercase(), value)
}

fn headers(values: &[&str], test: impl Fn(&str) -> Result<Text, String>) -> Result<Rule, String> {
    let last_of_each: BTreeMap<_, _> = pairs(values)?.iter().map(|&[k, v]| (k, v)).collect();
    all(last_of_each
        .into_iter()
        .map(|(name, value)| Ok(header(name, test(value)?))))
}

fn query(name: &str, value: &str, patterns: &PatternCompiler<'_>) -> Result<Rule, String> {
    let test = match value {
        "" => Text::StartsWith(String::new()),
        _ if value.contains(['{', '}']) => {
            Text::Matches(template::pattern(value, Part::QueryValue, patterns)?)
        }
        _ => Text::Is(value.into()),
    };
    Ok(Rule::Query(name.into(), test))
}

fn pairs<'a>(words: &'a [&'a str]) -> Result<&'a [[&'a str; 2]], String> {
    match words.as_chunks() {
        (pairs, []) => Ok(pairs),
        _ => Err("each name needs a value".into()),
    }
}
