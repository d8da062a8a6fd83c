//! Checks tags without a catalog, for `tagway check`.
//!
//! Other services' definitions are not visible here, so a reference to a missing one is only a
//! warning.

use std::collections::{BTreeSet, HashMap};

use super::{Context, Definitions, Dialect, TagBudget};
use crate::{InstanceTags, RoutingSettings, TAG_PREFIX, UsersFile, UsersFiles};

/// The result of checking one instance's tags.
#[derive(Debug)]
#[non_exhaustive]
pub struct CheckedTags {
    /// The tags as tagway would read them.
    pub read: InstanceTags,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
    /// The entries of `errors` that are in tagway's own tags, and so depend on no other tag.
    pub(crate) native_errors: Vec<String>,
}

/// Checks each instance, given as its service's name and its tags. An instance may use what another
/// defines. This reads the files that the tags name, so it may block.
pub fn check_tags(instances: &[(&str, &[String])], settings: &RoutingSettings) -> Vec<CheckedTags> {
    let mut definitions = Definitions::default();
    let mut files = UsersFiles::new();
    let first = read_all(instances, settings, &definitions, &files);
    for (position, ((service, _), read)) in instances.iter().zip(first).enumerate() {
        definitions.set(&format!("{service} ({position})"), read.exports);
    }
    let mut all = read_all(instances, settings, &definitions, &files);
    let paths: BTreeSet<_> = all.iter().flat_map(|read| &read.files).collect();
    if !paths.is_empty() {
        files = UsersFile::read_all(paths, settings.tag_file_dirs.as_deref());
        all = read_all(instances, settings, &definitions, &files);
    }
    instances
        .iter()
        .zip(all)
        .map(|((_, tags), read)| check_instance(tags, read, settings))
        .collect()
}

/// Sorts the messages from reading one instance's tags into errors and warnings.
fn check_instance(tags: &[String], read: InstanceTags, settings: &RoutingSettings) -> CheckedTags {
    let native_errors = InstanceTags::parse(tags, &settings.known).errors;
    let mut errors = Vec::new();
    let mut warnings = Vec::new();
    for error in &read.errors {
        let text = error.to_string();
        if error.lacks_definition {
            warnings.push(format!("{text}; all is well if another job defines it"));
        } else {
            errors.push(text);
        }
    }
    let unsupported = read.notes.iter().filter(|note| note.unsupported);
    warnings.extend(unsupported.map(|note| format!("tag {:?}: {}", note.tag, note.text)));
    for dialect in Dialect::ALL {
        if !settings.dialects.contains(&dialect) && dialect.is_used_by(tags, settings) {
            let advice = dialect.advice_when_off(settings);
            warnings.push(format!("the {dialect} tags are not read: {advice}"));
        }
    }
    CheckedTags {
        read,
        errors,
        warnings,
        native_errors: native_errors.iter().map(ToString::to_string).collect(),
    }
}

/// Reads every instance's tags. The instances of one service share its budget, in the order given.
fn read_all(
    instances: &[(&str, &[String])],
    settings: &RoutingSettings,
    definitions: &Definitions,
    files: &UsersFiles,
) -> Vec<InstanceTags> {
    let mut budgets = HashMap::<String, TagBudget>::new();
    let read = |(service, tags): &(&str, &[String])| {
        let context = Context {
            service,
            datacenter: "dc1",
            settings,
            definitions,
        };
        let budget = budgets.entry(service.to_lowercase()).or_default();
        InstanceTags::read_within(tags, &context, budget, files).0
    };
    instances.iter().map(read).collect()
}

/// Returns the part of `tag` that is safe to show, or `None` if tagway does not read the tag.
pub(crate) fn shown_if_read<'a>(tag: &'a String, settings: &RoutingSettings) -> Option<&'a str> {
    let is_used = |dialect: &&Dialect| dialect.is_used_by(std::slice::from_ref(tag), settings);
    match settings.dialects.iter().find(is_used) {
        Some(Dialect::Traefik) => tag.split('=').next(),
        Some(Dialect::Fabio) => Some(tag),
        None => tag.to_ascii_lowercase().contains(TAG_PREFIX).then_some(tag),
    }
}
