//! The tables `[traefik.http]`, `[traefik.tcp]` and `[traefik.udp]`, which hold what Traefik's file
//! provider holds.
//!
//! Each object is flattened to the fields that its tags would have, so one reader compiles both.
//! Objects are stored as `NAME@file`, and so are their references to each other. `graph` resolves
//! the services that are made of others, `servers` makes fixed instances of the servers, `routers`
//! gives instances their routes, and `report` lists what is wrong.

mod graph;
mod report;
mod routers;
mod servers;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::Deserialize;
use toml::{Table, Value};

pub use report::FileRoutes;

use super::labels::{Fields, Objects, Section, is_on, text, under, without_index};
use super::transport::Transport;
use crate::text::{split_list, unknown_name_error};
use graph::Graph;

/// The end of the name of everything that the files define. It is also the owner of their routers.
pub(super) const FILE: &str = "@file";
const CLASSES: [&str; 4] = ["routers", "middlewares", "services", "serverstransports"];

/// The HTTP, TCP or UDP section of the files. Clones share it.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub(super) struct FileSection(Arc<FileObjects>);

/// A section's objects, with the indexes that spare each instance a search through them.
#[derive(Default, PartialEq)]
pub(super) struct FileObjects {
    pub section: Section,
    pub transports: BTreeMap<String, Result<Transport, String>>,
    graph: Graph,
    /// The rules of the routers that ask for TLS.
    tls_rules: BTreeSet<String>,
}

impl Deref for FileSection {
    type Target = FileObjects;

    fn deref(&self) -> &FileObjects {
        &self.0
    }
}

/// Shows no field, since middlewares hold passwords.
impl fmt::Debug for FileSection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FileSection(..)")
    }
}

impl TryFrom<Table> for FileSection {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let (mut section, mut transports) = (Section::default(), Objects::new());
        for (written, objects) in &table {
            let class = written.to_ascii_lowercase().replace('_', "");
            let stored = match class.as_str() {
                "routers" => &mut section.routers,
                "middlewares" => &mut section.middlewares,
                "services" => &mut section.services,
                "serverstransports" => &mut transports,
                _ => return Err(unknown_name_error("key", written, &CLASSES)),
            };
            let objects = objects.as_table();
            for (name, value) in objects.ok_or_else(|| format!("{written} must be a table"))? {
                let name = format!("{}{FILE}", name.trim().to_ascii_lowercase());
                // The config's layers may spell a name differently, and their keys add up.
                let fields = stored.entry(name).or_default();
                fields.extend(as_tags(&class, flatten(value)));
            }
        }
        let tls_routers = section.routers.values().filter(|it| is_on(it, "tls"));
        let read = |(name, fields): (String, Fields)| (name, Transport::read(&fields));
        Ok(Self(Arc::new(FileObjects {
            tls_rules: tls_routers.map(|it| text(it, "rule").into()).collect(),
            graph: Graph::new(&section),
            transports: transports.into_iter().map(read).collect(),
            section,
        })))
    }
}

/// Turns a table into fields, as in `a.b[0].c`. Each item of a list has a key of its own, so it may
/// hold commas. An empty table or list has an empty value.
pub(super) fn flatten(value: &Value) -> Fields {
    let mut fields = Fields::new();
    let mut pending = vec![(String::new(), value)];
    while let Some((key, value)) = pending.pop() {
        let text = match value {
            Value::Table(table) if !table.is_empty() => {
                let dot = if key.is_empty() { "" } else { "." };
                for (name, value) in table {
                    pending.push((format!("{key}{dot}{}", name.to_ascii_lowercase()), value));
                }
                continue;
            }
            Value::Array(items) if !items.is_empty() => {
                let items = items.iter().enumerate();
                pending.extend(items.map(|(index, item)| (format!("{key}[{index}]"), item)));
                continue;
            }
            Value::Table(_) if key.is_empty() => continue,
            Value::Table(_) | Value::Array(_) => String::new(),
            Value::String(text) => text.trim().to_owned(),
            other => other.to_string(),
        };
        fields.insert(key, text);
    }
    fields
}

/// Rewrites an object's fields as tags would have them.
fn as_tags(class: &str, mut fields: Fields) -> Fields {
    if class == "middlewares" {
        drop_empty_options(&mut fields);
    }
    for (key, value) in &mut fields {
        if is_reference(class, key) {
            *value = qualified(value);
        }
    }
    if class == "routers" {
        return with_joined_lists(fields);
    }
    fields
}

/// Removes a middleware's empty options, such as `ipStrategy: {}`, which ask for their defaults. Its
/// type stays, and one with no type gets a blank one, so that an empty guard shuts its routes.
fn drop_empty_options(fields: &mut Fields) {
    for (key, value) in fields.clone() {
        if let Some((kind, option)) = key.split_once('.')
            && value.is_empty()
            && !option.contains('.')
            && !matches!(kind, "chain" | "plugin")
        {
            fields.remove(&key);
            if under(fields, &format!("{kind}.")).is_empty() {
                fields.insert(kind.to_owned(), String::new());
            }
        }
    }
    if fields.is_empty() {
        fields.insert(String::new(), String::new());
    }
}

/// Whether the key's value names other objects.
fn is_reference(class: &str, key: &str) -> bool {
    match (class, without_index(key)) {
        ("routers" | "services", "middlewares")
        | ("routers", "service" | "tls.options")
        | ("middlewares", "chain.middlewares" | "errors.service")
        | ("services", "loadbalancer.serverstransport" | "mirroring.service")
        | ("services", "failover.service" | "failover.fallback") => true,
        ("services", key) => key.ends_with("].name"),
        _ => false,
    }
}

/// Adds `@file` to each name that has no provider.
fn qualified(names: &str) -> String {
    let qualify = |name: &str| {
        let provider = if name.contains('@') { "" } else { FILE };
        format!("{name}{provider}")
    };
    Vec::from_iter(split_list(names).map(qualify)).join(",")
}

/// Joins a router's lists with commas, since Traefik ignores an index in a router's tags.
fn with_joined_lists(fields: Fields) -> Fields {
    let mut in_order = Vec::from_iter(fields);
    // The sort is stable, and puts `[9]` before `[10]`.
    in_order.sort_by_key(|(key, _)| key.len());
    let mut joined = Fields::new();
    for (key, value) in in_order {
        let list = joined.entry(without_index(&key).to_owned()).or_default();
        if !list.is_empty() {
            list.push(',');
        }
        list.push_str(&value);
    }
    joined
}
