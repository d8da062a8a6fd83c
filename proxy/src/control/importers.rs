//! Which services' tags refer to each definition or file, so that a change to one has only those read again.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

#[derive(Default)]
pub struct Importers {
    by_key: HashMap<String, BTreeSet<Arc<str>>>,
    by_service: HashMap<Arc<str>, BTreeSet<String>>,
}

impl Importers {
    pub fn set(&mut self, service: &Arc<str>, keys: BTreeSet<String>) {
        let old = self.by_service.remove(service).unwrap_or_default();
        for key in old.difference(&keys) {
            let importers = self.by_key.entry(key.clone()).or_default();
            importers.remove(service);
            if importers.is_empty() {
                self.by_key.remove(key);
            }
        }
        for key in keys.difference(&old) {
            self.by_key
                .entry(key.clone())
                .or_default()
                .insert(service.clone());
        }
        if !keys.is_empty() {
            self.by_service.insert(service.clone(), keys);
        }
    }

    /// The keys that any service refers to.
    pub fn keys(&self) -> impl Iterator<Item = &String> {
        self.by_key.keys()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn of(&self, keys: &BTreeSet<String>) -> BTreeSet<Arc<str>> {
        let importers = keys.iter().filter_map(|key| self.by_key.get(key));
        importers.flatten().cloned().collect()
    }
}
