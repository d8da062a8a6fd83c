//! An index of the definitions that services share through tags, such as Traefik's middlewares.
//!
//! Reading an instance's tags yields its exports. The control plane stores them here, and reads
//! again the tags of each instance that imports a changed key.

use std::collections::{BTreeMap, BTreeSet, HashMap};

/// The tags that make up each definition, by a key of the dialect's choosing.
pub(crate) type Exports = BTreeMap<String, Vec<String>>;

/// The definitions that each service exports for other services' tags to use.
#[derive(Debug, Default)]
pub struct Definitions {
    by_service: HashMap<String, Exports>,
    /// The services that define each key.
    definers: HashMap<String, BTreeSet<String>>,
}

impl Definitions {
    /// Replaces what `service` defines, and returns the keys that this changes.
    pub fn set(&mut self, service: &str, exports: Exports) -> BTreeSet<String> {
        let old = self.by_service.remove(service).unwrap_or_default();
        let keys = old.keys().chain(exports.keys());
        let changed: BTreeSet<_> = keys
            .filter(|key| old.get(*key) != exports.get(*key))
            .cloned()
            .collect();
        for key in &changed {
            let definers = self.definers.entry(key.clone()).or_default();
            if exports.contains_key(key) {
                definers.insert(service.to_owned());
            } else if definers.remove(service) && definers.is_empty() {
                self.definers.remove(key);
            }
        }
        if !exports.is_empty() {
            self.by_service.insert(service.to_owned(), exports);
        }
        changed
    }

    /// Each service that defines `key`, in order of name, with its tags.
    pub(crate) fn get(&self, key: &str) -> impl Iterator<Item = (&str, &[String])> {
        self.definers
            .get(key)
            .into_iter()
            .flatten()
            .filter_map(move |service| {
                let tags = self.by_service.get(service)?.get(key)?;
                Some((service.as_str(), tags.as_slice()))
            })
    }
}
