//! Which write of each policy key a replica has read, so that it can be compared with the store.
//!
//! A version is the store's `ModifyIndex`. Unlike the value, the version tells a second drain of an
//! instance from the first.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::POLICY_KEYS;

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
    /// For each service, in the order of [`POLICY_KEYS`]. A key that does not exist has 0.
    services: BTreeMap<String, [u64; POLICY_KEYS.len()]>,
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

    /// Gives all of a service's keys one version, as the items of a Nomad Variable have.
    pub(crate) fn set_service(&mut self, service: String, version: u64) {
        self.services.insert(service, [version; POLICY_KEYS.len()]);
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
                for version in versions {
                    hash.update(&version.to_le_bytes());
                }
            }
        }
        hash.digest()
    }
}

fn place_of(key: &str) -> Option<usize> {
    POLICY_KEYS.iter().position(|known| *known == key)
}
