//! Judges tags away from a catalog, where a part of what they need may be out of sight.

use super::{Context, Definitions, Dialect};
use crate::{InstanceTags, RoutingSettings, TAG_PREFIX};

#[derive(Debug)]
#[non_exhaustive]
pub struct CheckedTags {
    pub read: InstanceTags,
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

/// Judges each instance, given as its service's name and its tags. One may use what another defines.
pub fn check_tags(instances: &[(&str, &[String])], settings: &RoutingSettings) -> Vec<CheckedTags> {
    let mut definitions = Definitions::default();
    for (position, (service, tags)) in instances.iter().enumerate() {
        let exports = read(service, tags, settings, &definitions).exports;
        definitions.set(&format!("{service} ({position})"), exports);
    }
    let check = |(service, tags): &(&str, &[String])| {
        let read = read(service, tags, settings, &definitions);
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
    instances.iter().map(check).collect()
}

fn read(
    service: &str,
    tags: &[String],
    settings: &RoutingSettings,
    definitions: &Definitions,
) -> InstanceTags {
    let context = Context {
        service,
        datacenter: "dc1",
        settings,
        definitions,
    };
    InstanceTags::read_all(tags, &context)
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
