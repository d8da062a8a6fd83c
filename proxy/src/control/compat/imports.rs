//! Traefik's definitions across services: one service's tags may use a middleware that another's
//! tags define.
//!
//! The model gathers what each service exports, and parses a service's tags again when a
//! definition that they import has changed.

use std::collections::{BTreeMap, BTreeSet};

use tagway_config::InstanceTags;

/// The definitions in one service's tags. Where its instances disagree, a stable instance wins
/// over a canary, and then the definitions that sort last win.
pub fn exported_definitions<'t>(
    tags: impl Iterator<Item = &'t InstanceTags>,
) -> BTreeMap<String, Vec<String>> {
    let mut exporting: Vec<_> = tags.filter(|tags| !tags.exports.is_empty()).collect();
    exporting.sort_by_key(|tags| (!tags.pool.is_canary(), &tags.exports));
    // A later entry replaces an earlier one of the same name.
    let entries = exporting.into_iter().flat_map(|tags| tags.exports.clone());
    entries.collect()
}

/// The names of the definitions that one service's tags refer to.
pub fn imported_definitions<'t>(tags: impl Iterator<Item = &'t InstanceTags>) -> BTreeSet<String> {
    tags.flat_map(|tags| &tags.imports).cloned().collect()
}
