//! An index from a Traefik definition or a file to the services whose tags refer to it.
//!
//! When a definition or a file changes, the model parses only those services' tags again.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

/// Maps keys to services, and back. A key is a definition's name or a file's path.
#[derive(Default)]
pub struct Dependents {
    by_key: HashMap<String, BTreeSet<Arc<str>>>,
    by_service: HashMap<Arc<str>, BTreeSet<String>>,
}

impl Dependents {
    /// Replaces the keys that `service` refers to.
    pub fn set(&mut self, service: &Arc<str>, keys: BTreeSet<String>) {
        let old = self.by_service.remove(service).unwrap_or_default();
        for key in old.difference(&keys) {
            let dependents = self.by_key.entry(key.clone()).or_default();
            dependents.remove(service);
            if dependents.is_empty() {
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

    /// The services that refer to any of `keys`.
    pub fn of(&self, keys: &BTreeSet<String>) -> BTreeSet<Arc<str>> {
        let dependents = keys.iter().filter_map(|key| self.by_key.get(key));
        dependents.flatten().cloned().collect()
    }
}
