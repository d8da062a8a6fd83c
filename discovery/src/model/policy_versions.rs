//! Which write of each policy key a replica has read, so that it can be compared with the store.
//!
//! A version is the store's `ModifyIndex`. Unlike the value, the version tells a second drain of an
//! instance from the first.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::{POLICY_KEYS, STORED_KEYS};

/// The services whose policy a replica reads. The variant names are a stored format.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PolicyScope {
    #[default]
    All,
    /// The services in these Nomad namespaces, which are named in lower case.
    Namespaces(BTreeSet<String>),
    /// Only these services, as on Consul with an empty prefix.
    Services(BTreeSet<String>),
}

impl PolicyScope {
    pub fn includes(&self, service: &str) -> bool {
        match self {
            Self::All => true,
            Self::Namespaces(namespaces) => {
                let (_, namespace) = service.split_once('.').unwrap_or((service, "default"));
                namespaces.contains(namespace)
            }
            Self::Services(services) => services.contains(service),
        }
    }
}

/// The version of every policy key that Consul or Nomad shows. Keys that are only held have none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct PolicyVersions {
    scope: PolicyScope,
    /// For each service, in the order of [`STORED_KEYS`]. A key that does not exist has 0.
    services: BTreeMap<String, [u64; STORED_KEYS.len()]>,
}

impl PolicyVersions {
    pub(crate) fn new(scope: PolicyScope) -> Self {
        Self {
            scope,
            services: BTreeMap::new(),
        }
    }

    pub(crate) fn set_key(&mut self, service: &str, key: &str, version: u64) {
        if let Some(place) = place_of(key) {
            self.services.entry(service.to_owned()).or_default()[place] = version;
        }
    }

    /// Gives a service's keys one version, as the items of a Nomad Variable have. The later keys
    /// would add nothing to that, and are left out so that older replicas get the same digest.
    pub(crate) fn set_service(&mut self, service: String, version: u64) {
        let mut versions = [0; STORED_KEYS.len()];
        versions[..POLICY_KEYS.len()].fill(version);
        self.services.insert(service, versions);
    }

    pub fn scope(&self) -> &PolicyScope {
        &self.scope
    }

    /// Each service that has `key`, with the key's version. A later write has a higher one.
    pub fn of_key(&self, key: &str) -> impl Iterator<Item = (&str, u64)> {
        let place = place_of(key);
        self.services
            .iter()
            .filter_map(move |(service, versions)| Some((service.as_str(), versions[place?])))
            .filter(|(_, version)| *version > 0)
    }

    /// A hash of the versions within `scope`. Replicas compare it, so it is a stored format.
    pub fn digest(&self, scope: &PolicyScope) -> u64 {
        let mut hash = Xxh3::new();
        for (service, versions) in &self.services {
            if scope.includes(service) {
                hash.update(service.as_bytes());
                // A later key counts only where it exists, so that older replicas agree until then.
                let (first, later) = versions.split_at(POLICY_KEYS.len());
                for version in first.iter().chain(later.iter().filter(|it| **it > 0)) {
                    hash.update(&version.to_le_bytes());
                }
            }
        }
        hash.digest()
    }
}

fn place_of(key: &str) -> Option<usize> {
    STORED_KEYS.iter().position(|known| *known == key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_is_that_of_older_replicas_until_a_later_key_is_written() {
        let older = [&b"shop"[..], &7u64.to_le_bytes().repeat(6)].concat();
        let older = xxhash_rust::xxh3::xxh3_64(&older);
        let mut versions = PolicyVersions::default();
        versions.set_service("shop".into(), 7);
        assert_eq!(versions.digest(&PolicyScope::All), older);
        versions.set_key("shop", "maintenance", 8);
        assert_ne!(versions.digest(&PolicyScope::All), older);
    }
}
