//! Reads the typed fields of one middleware, as Traefik does.
//!
//! Each middleware's parser takes the fields that it knows, and the rest are reported as
//! unsupported. No message quotes a value, which may be a secret.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use http::HeaderName;

use super::MiddlewareContext;
use crate::dialect::budget::PatternError;
use crate::dialect::traefik::labels::boolean;
use crate::dialect::traefik::rule::go_regex::{self, Subject};
use crate::filter::header_name;
use crate::text::{parse_duration, split_list};
use crate::{FilterDefinition, Networks, Pattern};

/// The unread fields of one middleware, and the notes made on it. Reading a field removes it, so
/// the fields left at the end are unknown.
pub struct FieldReader<'a> {
    pub(super) context: &'a MiddlewareContext<'a>,
    kind: &'a str,
    unread: BTreeMap<&'a str, &'a str>,
    pub unsupported: Vec<String>,
    pub differences: Vec<String>,
}

impl<'a> FieldReader<'a> {
    /// Collects the fields of the middleware type `kind`. A tag that names only the type, as in
    /// `compress=true`, is the field `""`.
    pub(super) fn of(
        kind: &'a str,
        tags: &'a BTreeMap<String, String>,
        context: &'a MiddlewareContext<'a>,
    ) -> Self {
        let field = |(key, value): (&'a String, &'a String)| {
            let (first, field) = key.split_once('.').unwrap_or((key, ""));
            (first == kind).then_some((field, value.trim()))
        };
        Self {
            context,
            kind,
            unread: tags.iter().filter_map(field).collect(),
            unsupported: Vec::new(),
            differences: Vec::new(),
        }
    }

    fn key(&self, field: &str) -> String {
        match field {
            "" => format!("`{}`", self.kind),
            _ => format!("`{}.{field}`", self.kind),
        }
    }

    /// Formats an error message that begins with the field's full key.
    pub fn error(&self, field: &str, what: &str) -> String {
        format!("{} {what}", self.key(field))
    }

    /// Takes a field's text. An empty value counts as absent.
    pub fn text(&mut self, field: &str) -> Option<&'a str> {
        self.unread.remove(field).filter(|text| !text.is_empty())
    }

    pub fn required(&mut self, field: &str) -> Result<&'a str, String> {
        self.text(field)
            .ok_or_else(|| self.error(field, "is missing"))
    }

    /// Takes a field and parses it. `expected` completes the error message "must be ...".
    pub fn parsed<T>(
        &mut self,
        field: &str,
        expected: &str,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>, String> {
        let parsed = self.text(field).map(parse);
        let error = || self.error(field, &format!("must be {expected}"));
        parsed.map(|value| value.ok_or_else(error)).transpose()
    }

    pub fn flag(&mut self, field: &str) -> Result<bool, String> {
        self.flag_or(field, false)
    }

    pub fn flag_or(&mut self, field: &str, default: bool) -> Result<bool, String> {
        let flag = self.parsed(field, "true or false", boolean)?;
        Ok(flag.unwrap_or(default))
    }

    pub fn number<T: FromStr>(&mut self, field: &str) -> Result<Option<T>, String> {
        self.parsed(field, "a whole number in range", |text| text.parse().ok())
    }

    /// Takes a duration. A bare number is in seconds.
    pub fn duration(&mut self, field: &str) -> Result<Option<Duration>, String> {
        self.parsed(field, "a duration, like 30s", |text| {
            parse_duration(text)
                .or_else(|_| parse_duration(&format!("{text}s")))
                .ok()
        })
    }

    /// Takes a list, which is written with commas or as `field[0]`, `field[1]` and so on.
    pub fn list(&mut self, field: &str) -> Vec<&'a str> {
        let index = |key: &str| -> Option<u32> {
            let rest = key.strip_prefix(field)?.strip_prefix('[')?;
            rest.strip_suffix(']')?.parse().ok()
        };
        let mut items = BTreeMap::new();
        self.unread
            .retain(|key, value| index(key).map(|at| items.insert(at, *value)).is_none());
        let listed = split_list(self.text(field).unwrap_or_default());
        let indexed = items.into_values().filter(|item| !item.is_empty());
        listed.chain(indexed).collect()
    }

    /// Takes all fields under `field.`, even those with empty values.
    pub fn table(&mut self, field: &str) -> Vec<(&'a str, &'a str)> {
        let mut entries = Vec::new();
        self.unread.retain(|key, value| {
            let name = key
                .strip_prefix(field)
                .and_then(|rest| rest.strip_prefix('.'));
            entries.extend(name.map(|name| (name, *value)));
            name.is_none()
        });
        entries
    }

    pub fn header(&mut self, field: &str) -> Result<Option<HeaderName>, String> {
        self.parsed(field, "a header's name", |name| header_name(name).ok())
    }

    pub fn headers(&mut self, field: &str) -> Result<Vec<HeaderName>, String> {
        let names: Result<_, _> = self.list(field).into_iter().map(header_name).collect();
        names.map_err(|_| self.error(field, "must list names of headers that may be changed"))
    }

    pub fn networks(&mut self, field: &str) -> Result<Option<Networks>, String> {
        let items = self.list(field);
        let networks = (!items.is_empty()).then(|| Networks::parse(items.into_iter()));
        networks
            .transpose()
            .map_err(|_| self.error(field, "must list networks, like 10.0.0.0/8"))
    }

    pub fn compile(&self, field: &str, text: &str) -> Result<Pattern, String> {
        let invalid = || self.error(field, "is not a regular expression, or is too large");
        let translated = go_regex::translate(text, Subject::Text).map_err(|_| invalid())?;
        match self.context.patterns.compile(&translated) {
            Ok(pattern) => Ok(pattern),
            Err(PatternError::OverBudget(cause)) => Err(cause),
            Err(PatternError::Invalid(_)) => Err(invalid()),
        }
    }

    pub fn pattern(&mut self, field: &str) -> Result<Pattern, String> {
        let text = self.required(field)?;
        self.compile(field, text)
    }

    pub fn patterns(&mut self, field: &str) -> Result<Vec<Pattern>, String> {
        let texts = self.list(field).into_iter();
        texts.map(|text| self.compile(field, text)).collect()
    }

    /// Notes a way in which the middleware differs from Traefik's.
    pub fn note_difference(&mut self, how: &str) {
        self.differences.push(format!("{}: {how}", self.key("")));
    }

    /// Notes that a field is not supported.
    pub fn ignore(&mut self, field: &str, why: &str) {
        let note = self.error(field, &format!("is not supported: {why}"));
        self.unsupported.push(note);
    }

    /// Takes a field that is safe to ignore, and notes that it is not supported if it was set.
    pub fn ignore_if_set(&mut self, field: &str, why: &str) {
        if self.text(field).is_some() {
            self.ignore(field, why);
        }
    }

    /// Skips a whole middleware whose job tagway does in another way.
    pub fn replaced_by(&mut self, ours: &str) -> Result<Vec<FilterDefinition>, String> {
        self.unread.clear();
        self.note_difference(&format!("replaced by {ours}"));
        Ok(Vec::new())
    }

    /// Skips a whole middleware that is not supported but is safe to omit.
    pub fn skip_unsupported(&mut self, effect: &str) -> Result<Vec<FilterDefinition>, String> {
        self.unread.clear();
        self.ignore("", effect);
        Ok(Vec::new())
    }

    /// Takes the unread fields, and returns their full keys.
    pub fn take_rest(&mut self) -> Vec<String> {
        let rest = std::mem::take(&mut self.unread).into_keys();
        rest.map(|field| self.key(field)).collect()
    }
}
