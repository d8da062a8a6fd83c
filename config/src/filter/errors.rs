//! The settings of the `errors` filter, which replaces error responses with a service's pages.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use http::StatusCode;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de::Error};
use toml::Value;

use crate::check_name;
use crate::file::values::{DurationValue, timeout};
use crate::text::split_list;

const PLACEHOLDERS: [&str; 3] = ["{status}", "{originalStatus}", "{url}"];

type StatusRange = RangeInclusive<u16>;

/// Replaces responses that have chosen statuses with pages from a service.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ErrorsFilter {
    /// The statuses to replace, such as `[404, "500-599"]`.
    #[serde(deserialize_with = "status_ranges")]
    #[schemars(schema_with = "status_schema")]
    pub status: Vec<StatusRange>,
    /// The service that has the pages.
    #[serde(deserialize_with = "service_name")]
    #[schemars(with = "String")]
    pub service: String,
    /// The page's path and query, which may hold `{status}`, `{originalStatus}` and `{url}`.
    #[serde(default = "default_path")]
    pub path: String,
    /// The status to send in place of a status or a range, such as `{ "502-504" = 500 }`.
    #[serde(default, deserialize_with = "status_rewrites", skip_serializing)]
    #[schemars(with = "BTreeMap<String, u16>")]
    pub status_rewrites: Vec<(StatusRange, StatusCode)>,
    /// How long to wait for the whole page.
    #[serde(default = "default_timeout", deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub timeout: Duration,
    /// The name that Traefik's tags give the service. It chooses among an instance's ports.
    #[serde(skip)]
    pub traefik_service: Option<String>,
}

impl ErrorsFilter {
    /// The status that the client gets with the page for `original`. `None` if the filter leaves
    /// such a response alone.
    pub fn status_for(&self, original: StatusCode) -> Option<StatusCode> {
        let code = original.as_u16();
        let is_listed = self.status.iter().any(|range| range.contains(&code));
        if !is_listed || code < 300 || original == StatusCode::NOT_MODIFIED {
            return None;
        }
        let rewrites = self.status_rewrites.iter();
        let fitting = rewrites.filter(|(range, _)| range.contains(&code));
        let narrowest = fitting.min_by_key(|(range, _)| range.end() - range.start());
        Some(narrowest.map_or(original, |(_, status)| *status))
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if self.status.is_empty() {
            return Err("`status` must list at least one status".into());
        }
        if self.status.iter().any(|range| *range.start() < 300) {
            return Err("only a status of 300 or above can be replaced".into());
        }
        if !self.path.starts_with('/') {
            return Err("`path` must start with /".into());
        }
        let without = |path: String, placeholder: &&str| path.replace(placeholder, "");
        let rest = PLACEHOLDERS.iter().fold(self.path.clone(), without);
        if rest.contains(['{', '}']) {
            return Err(format!("`path` may hold only {}", PLACEHOLDERS.join(", ")));
        }
        Ok(())
    }
}

/// Parses `404`, `500-599` or `5xx`.
pub(crate) fn status_range(text: &str) -> Option<StatusRange> {
    let text = text.trim().to_ascii_lowercase();
    let code = |text: &str| Some(text.trim().parse::<StatusCode>().ok()?.as_u16());
    if let Some(class) = text.strip_suffix("xx") {
        return Some(code(&format!("{class}00"))?..=code(&format!("{class}99"))?);
    }
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    Some(code(first)?..=code(last)?).filter(|range| !range.is_empty())
}

/// Writes a range as [`status_range`] reads it.
pub(crate) fn format_status_range(range: &StatusRange) -> String {
    if range.start() == range.end() {
        return range.start().to_string();
    }
    format!("{}-{}", range.start(), range.end())
}

/// The status with this code, if it may be sent with a page.
pub(crate) fn final_status(code: u16) -> Option<StatusCode> {
    let status = StatusCode::from_u16(code).ok();
    status.filter(|_| (200..600).contains(&code))
}

fn written_range<E: Error>(text: &str) -> Result<StatusRange, E> {
    let cause = || format!("{text:?} is not a status or a range, such as 404 or \"500-599\"");
    status_range(text).ok_or_else(|| E::custom(cause()))
}

fn status_ranges<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<StatusRange>, D::Error> {
    let items = match Value::deserialize(from)? {
        Value::Array(items) => items,
        only => vec![only],
    };
    let mut ranges = Vec::new();
    for item in items {
        let text = match item {
            Value::String(text) => text,
            other => other.to_string(),
        };
        for word in split_list(&text) {
            ranges.push(written_range::<D::Error>(word)?);
        }
    }
    Ok(ranges)
}

fn status_rewrites<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<(StatusRange, StatusCode)>, D::Error> {
    let mut rewrites = Vec::new();
    for (range, code) in BTreeMap::<String, u16>::deserialize(from)? {
        let status = final_status(code)
            .ok_or_else(|| D::Error::custom("the new status must be from 200 to 599"))?;
        rewrites.push((written_range::<D::Error>(&range)?, status));
    }
    Ok(rewrites)
}

fn service_name<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    let name = String::deserialize(from)?.trim().to_ascii_lowercase();
    check_name(&name).map_err(D::Error::custom)?;
    Ok(name)
}

fn status_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "type": ["integer", "string", "array"],
        "items": { "type": ["integer", "string"] },
    })
}

fn default_path() -> String {
    "/{status}.html".into()
}

pub(crate) fn default_timeout() -> Duration {
    Duration::from_secs(3)
}
