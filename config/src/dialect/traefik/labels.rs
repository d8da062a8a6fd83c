//! Decodes tags as Traefik decodes its labels, into routers, services and middlewares.
//!
//! Keys are case-insensitive and are stored in lower case. The helper functions read typed values
//! from an object's fields.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::tags::MAX_TAG_LEN;
use crate::text::{parse_duration, split_list};

/// The limit on a key and its value in Traefik's files.
const MAX_FILE_VALUE_LEN: usize = 64 << 10;

/// An object's values, keyed by the part of the tag after the object's name, in lower case.
pub(super) type Fields = BTreeMap<String, String>;
/// Routers, services or middlewares by name, in lower case.
pub(super) type Objects = BTreeMap<String, Fields>;

/// One instance's Traefik tags, decoded.
#[derive(Debug, Default)]
pub(super) struct Labels {
    pub http: Section,
    pub tcp: Section,
    pub udp: Section,
    /// The tags that belong to no object, keyed by the part after the prefix.
    pub other: Fields,
    /// The keys of tags that have no `=`, which Traefik ignores.
    pub valueless: Vec<String>,
}

/// The objects of one protocol: HTTP, TCP or UDP.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Section {
    pub routers: Objects,
    pub services: Objects,
    pub middlewares: Objects,
}

impl Section {
    pub fn is_empty(&self) -> bool {
        self.routers.is_empty() && self.services.is_empty() && self.middlewares.is_empty()
    }
}

impl Labels {
    /// Decodes the tags that begin with `prefix`, which includes its trailing dot.
    pub fn decode(tags: &[String], prefix: &str) -> Self {
        let mut labels = Self::default();
        // If a key is repeated, the last value wins. If it is repeated in different letter case,
        // the spelling that sorts last wins.
        let mut written = BTreeMap::new();
        for tag in tags {
            let Some((_, rest)) = tag
                .trim()
                .split_at_checked(prefix.len())
                .filter(|(start, _)| start.eq_ignore_ascii_case(prefix))
            else {
                continue;
            };
            match rest.split_once('=') {
                Some((key, value)) => drop(written.insert(key.trim(), value.trim())),
                None => labels.valueless.push(key_part(rest).to_owned()),
            }
        }
        for (key, value) in written {
            labels.insert(&key.to_ascii_lowercase(), value);
        }
        labels
    }

    fn insert(&mut self, key: &str, value: &str) {
        let mut parts = key.splitn(4, '.');
        let objects = match (parts.next(), parts.next()) {
            (Some("http"), Some("routers")) => Some(&mut self.http.routers),
            (Some("http"), Some("services")) => Some(&mut self.http.services),
            (Some("http"), Some("middlewares")) => Some(&mut self.http.middlewares),
            (Some("tcp"), Some("routers")) => Some(&mut self.tcp.routers),
            (Some("tcp"), Some("services")) => Some(&mut self.tcp.services),
            (Some("tcp"), Some("middlewares")) => Some(&mut self.tcp.middlewares),
            (Some("udp"), Some("routers")) => Some(&mut self.udp.routers),
            (Some("udp"), Some("services")) => Some(&mut self.udp.services),
            _ => None,
        };
        let (fields, field) = match objects.zip(parts.next()) {
            Some((objects, name)) => (
                objects.entry(name.to_owned()).or_default(),
                parts.next().unwrap_or_default(),
            ),
            None => (&mut self.other, key),
        };
        fields.insert(field.to_owned(), value.to_owned());
    }

    /// Whether any tag is for UDP, even a mistyped one.
    pub fn has_udp(&self) -> bool {
        !self.udp.is_empty() || self.has_other("udp.")
    }

    pub fn has_other(&self, start: &str) -> bool {
        self.other.keys().any(|key| key.starts_with(start))
    }
}

/// Cuts a key at its first `:` or space. A mistyped key can run on into its value, which may be a
/// secret.
pub(super) fn key_part(key: &str) -> &str {
    key.split([':', ' ']).next().unwrap_or(key)
}

/// The items of `key=a,b` and of `key[0]=a`.
pub(super) fn list<'a>(fields: &'a Fields, key: &str) -> Vec<&'a str> {
    let mut values: Vec<_> = fields
        .iter()
        .filter(|(field, _)| without_index(field) == key)
        .collect();
    values.sort_by_key(|(field, _)| field.len());
    values
        .into_iter()
        .flat_map(|(_, value)| split_list(value))
        .collect()
}

/// The fields of each table in the list `key`, as in `key[0].name`.
pub(super) fn items(fields: &Fields, key: &str) -> Vec<Fields> {
    let mut items = BTreeMap::<usize, Fields>::new();
    for (rest, value) in under(fields, &format!("{key}[")) {
        let (index, field) = rest.split_once(']').unwrap_or_default();
        if let Ok(index) = index.parse() {
            let field = field.trim_start_matches('.').to_owned();
            items.entry(index).or_default().insert(field, value);
        }
    }
    items.into_values().collect()
}

/// Removes a trailing `[N]` from a key.
pub(super) fn without_index(key: &str) -> &str {
    key.strip_suffix(']')
        .and_then(|key| key.rsplit_once('['))
        .filter(|(_, index)| index.parse::<usize>().is_ok())
        .map_or(key, |(key, _)| key)
}

/// Returns the fields whose keys begin with `start`, with that prefix removed.
pub(super) fn under(fields: &Fields, start: &str) -> Fields {
    fields
        .iter()
        .filter_map(|(key, value)| Some((key.strip_prefix(start)?.to_owned(), value.clone())))
        .collect()
}

/// Whether a table such as `tls` is on. If the table's own key is set, it must be empty or `true`.
/// Otherwise any key inside the table turns it on.
pub(super) fn is_on(fields: &Fields, table: &str) -> bool {
    match fields.get(table) {
        Some(value) => value.is_empty() || value.eq_ignore_ascii_case("true"),
        None => !under(fields, &format!("{table}.")).is_empty(),
    }
}

/// Parses a boolean as Go does, but in any letter case.
pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

pub(super) fn flag(fields: &Fields, key: &str) -> Result<Option<bool>, String> {
    let parse =
        |value: &String| boolean(value).ok_or_else(|| format!("{key} must be true or false"));
    fields.get(key).map(parse).transpose()
}

pub(super) fn number(fields: &Fields, key: &str) -> Result<Option<i64>, String> {
    let parse = |value: &String| {
        value
            .parse()
            .map_err(|_| format!("{key} must be a whole number"))
    };
    fields.get(key).map(parse).transpose()
}

/// Reads a duration. A bare number is in seconds.
pub(super) fn duration(fields: &Fields, key: &str) -> Result<Option<Duration>, String> {
    let parse = |value: &String| {
        parse_duration(value)
            .or_else(|_| parse_duration(&format!("{value}s")))
            .map_err(|_| format!("{key} must be a duration, like 30s"))
    };
    fields.get(key).map(parse).transpose()
}

pub(super) fn text<'a>(fields: &'a Fields, key: &str) -> &'a str {
    fields.get(key).map_or("", String::as_str)
}

pub(super) fn check_lengths(fields: &Fields, is_in_file: bool) -> Result<(), String> {
    let (what, limit) = if is_in_file {
        ("value", MAX_FILE_VALUE_LEN)
    } else {
        ("tag", MAX_TAG_LEN)
    };
    // `tls.domains` has limits of its own, and an entry point's may be longer than a tag.
    let mut limited = fields
        .iter()
        .filter(|(key, _)| !key.starts_with("tls.domains["));
    if limited.any(|(k, v)| k.len() + v.len() > limit) {
        return Err(format!("a {what} may be at most {limit} bytes long"));
    }
    Ok(())
}

/// Traefik's `normalize`: joins the runs of letters and digits with `-`.
pub(super) fn normalize(name: &str) -> String {
    let runs = name.split(|c: char| !c.is_alphanumeric());
    (runs.filter(|run| !run.is_empty()).collect::<Vec<_>>()).join("-")
}

/// A name such as `auth@file`, resolved to its provider. The name is in lower case.
pub(super) enum Reference {
    Catalog(String),
    File(String),
    Internal(String),
    OtherProvider,
}

impl Reference {
    pub fn parse(text: &str) -> Self {
        let text = text.to_ascii_lowercase();
        match text.split_once('@').unwrap_or((&text, "nomad")) {
            (name, "consulcatalog" | "nomad") => Self::Catalog(name.into()),
            (name, "file") => Self::File(name.into()),
            (name, "internal") => Self::Internal(name.into()),
            _ => Self::OtherProvider,
        }
    }
}
