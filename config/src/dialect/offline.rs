//! Judges tags away from a catalog, where a part of what they need may be out of sight.

use std::collections::{BTreeSet, HashMap};

use super::{Context, Definitions, Dialect, TagBudget};
use crate::{InstanceTags, RoutingSettings, TAG_PREFIX, UsersFile, UsersFiles};

#[derive(Debug)]
#[non_exhaustive]
pub struct CheckedTags {
    pub read: InstanceTags,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// Judges each instance, given as its service's name and its tags. One may use what another defines.
pub fn check_tags(instances: &[(&str, &[String])], settings: &RoutingSettings) -> Vec<CheckedTags> {
    let (mut definitions, mut files) = (Definitions::default(), UsersFiles::new());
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
    let check = |((_, tags), read): (&(&str, &[String]), InstanceTags)| {
        let is_missing = |key: &&String| definitions.get(key).next().is_none();
        let missing: Vec<_> = read.imports.iter().filter(is_missing).collect();
        let own = InstanceTags::parse(tags, &settings.known).errors;
        let (mut errors, mut warnings) = (Vec::new(), Vec::new());
        for error in &read.errors {
            let text = error.to_string();
            let names = |key: &&String| {
                let name = key.rsplit(['.', '/']).next().unwrap_or(key);
                text.to_lowercase().contains(&format!("{name:?}"))
            };
            match !own.contains(error) && missing.iter().any(names) {
                true => warnings.push(format!("{text}; all is well if another job defines it")),
                false => errors.push(text),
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
        }
    };
    instances.iter().zip(all).map(check).collect()
}

/// The instances of one service share its budget, in the order given.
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

/// As much of a tag as is safe to show, if it is one that tagway reads.
pub(crate) fn shown_if_read<'a>(tag: &'a String, settings: &RoutingSettings) -> Option<&'a str> {
    let is_used = |dialect: &&Dialect| dialect.is_used_by(std::slice::from_ref(tag), settings);
    match settings.dialects.iter().find(is_used) {
        Some(Dialect::Traefik) => tag.split('=').next(),
        Some(Dialect::Fabio) => Some(tag),
        None => tag.to_ascii_lowercase().contains(TAG_PREFIX).then_some(tag),
    }
}
