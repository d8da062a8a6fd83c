//! Parses Traefik 1's `frontend.rule`, such as `Host:a.com,b.com;PathPrefixStrip:/api`.
//!
//! A v1 rule mixes matchers with changes to the path, so parsing yields both a rule and path edits.

use std::cmp::Reverse;

use super::go_regex::{self, Subject, encode_path};
use super::matchers::{absolute, v2};
use super::template::{self, Part};
use super::{check_value_count, joined};
use crate::dialect::budget::PatternCompiler;
use crate::text::{split_list, unknown_name_error};
use crate::{PathEdit, Rule};

const NAMES: &[&str] = &[
    "Host",
    "HostRegexp",
    "Path",
    "PathStrip",
    "PathStripRegex",
    "PathPrefix",
    "PathPrefixStrip",
    "PathPrefixStripRegex",
    "Method",
    "Headers",
    "HeadersRegexp",
    "Query",
    "AddPrefix",
    "ReplacePath",
    "ReplacePathRegex",
];

/// Parses a rule. The edits are returned in the order in which they apply, whatever order they were
/// written in.
pub(in crate::dialect::traefik) fn parse_v1(
    text: &str,
    patterns: &PatternCompiler<'_>,
) -> Result<(Rule, Vec<PathEdit>), String> {
    let mut frontend = Frontend::default();
    let mut value_count = 0;
    for term in text.split(';').filter(|term| !term.trim().is_empty()) {
        let (name, list) = term
            .split_once(':')
            .ok_or("write each part of a v1 rule as Name:value, as in Host:example.com")?;
        let name = NAMES
            .iter()
            .find(|known| known.eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| unknown_name_error("matcher", name.trim(), NAMES))?;
        value_count += split_list(list).count();
        check_value_count(value_count)?;
        frontend
            .add(name, list, patterns)
            .map_err(|cause| format!("{name}: {cause}"))?;
    }
    if value_count == 0 {
        return Err("the rule is empty".into());
    }
    let edits = [
        frontend.strip_pattern,
        frontend.strip,
        frontend.prepend,
        frontend.replace_pattern,
        frontend.replace,
    ];
    let rule = joined(frontend.tests, Rule::All);
    Ok((rule, edits.into_iter().flatten().collect()))
}

/// The parts of a rule read so far. If an edit is given twice, the later one wins.
#[derive(Default)]
struct Frontend {
    tests: Vec<Rule>,
    strip_pattern: Option<PathEdit>,
    strip: Option<PathEdit>,
    prepend: Option<PathEdit>,
    replace_pattern: Option<PathEdit>,
    replace: Option<PathEdit>,
}

impl Frontend {
    fn add(
        &mut self,
        name: &str,
        list: &str,
        patterns: &PatternCompiler<'_>,
    ) -> Result<(), String> {
        let mut values: Vec<&str> = split_list(list).collect();
        let last = *values.last().ok_or("it has no value")?;
        match name {
            "AddPrefix" => self.prepend = Some(PathEdit::Prepend(encode_path(absolute(last)?))),
            "ReplacePath" => {
                let path = encode_path(absolute(last)?).replace('$', "$$");
                self.replace = Some(PathEdit::Replace(go_regex::build("^.*$", patterns)?, path));
            }
            "ReplacePathRegex" => {
                let [go, replacement] = list.split_whitespace().collect::<Vec<_>>()[..] else {
                    return Err("write a regular expression, a space and its replacement".into());
                };
                let pattern = go_regex::pattern(go, Subject::Path, patterns)?;
                self.replace_pattern = Some(PathEdit::Replace(pattern, replacement.into()));
            }
            _ => {
                let (matcher, _) = name.split_once("Strip").unwrap_or((name, ""));
                self.tests.push(v2(matcher, &values, patterns)?);
            }
        }
        values.sort_by_key(|path| Reverse(path.len()));
        if name.ends_with("Strip") {
            let prefixes = values.into_iter().map(encode_path);
            self.strip = Some(PathEdit::StripPrefix(prefixes.collect()));
        } else if name.ends_with("StripRegex") {
            let prefixes = values
                .iter()
                .map(|path| template::pattern(path, Part::PathPrefix, patterns));
            self.strip_pattern = Some(PathEdit::StripPattern(prefixes.collect::<Result<_, _>>()?));
        }
        Ok(())
    }
}
