//! The policy in force: the Variables that exist, and those that vanished without being deleted.
//!
//! The entries are saved with the catalog, so the field and variant names here are a stored format.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tagway_config::Problem;

use super::Namespaces;
use crate::feed::{Feed, SavedCatalog};
use crate::model::{PolicyKeys, STORED_KEYS, Source};

const BOOKMARK: &str = "variables";

/// A Variable as Nomad sends it. In a listing it has no items.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Variable {
    pub namespace: String,
    pub path: String,
    /// Zero for one that does not exist, which is also what check-and-set takes for that.
    pub modify_index: u64,
    pub items: BTreeMap<String, String>,
}

/// Why a Variable that Nomad does not list stays in force.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum HoldReason {
    /// The token may not read the Variable. The hold lasts until it may.
    Denied,
    /// Nomad has lost the Variable. The hold lasts until it is written again.
    Lost,
}

/// A service's Variable, with its policy items only: the others may be secrets, and the cache is
/// saved to disk.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub variable: Variable,
    pub hold: Option<HoldReason>,
}

/// Every Variable in force, which is published to the feed as it changes.
pub(super) struct PolicyCache {
    feed: Feed,
    /// By service.
    pub entries: BTreeMap<String, Entry>,
}

/// The policy key that an item's name stands for, however it was typed.
pub(super) fn policy_key(item: &str) -> Option<&'static str> {
    let item = item.trim().replace('_', "-");
    STORED_KEYS
        .into_iter()
        .find(|key| key.eq_ignore_ascii_case(&item))
}

impl Variable {
    pub fn policy(&self) -> PolicyKeys {
        let items = self.items.iter();
        items
            .filter_map(|(name, value)| Some((policy_key(name)?.to_owned(), value.clone())))
            .collect()
    }
}

impl Entry {
    pub fn new(mut variable: Variable) -> Self {
        variable.items = variable.policy();
        Self {
            variable,
            hold: None,
        }
    }

    pub fn is_in(&self, namespace: &str) -> bool {
        namespace == Namespaces::WILDCARD || self.variable.namespace == namespace
    }
}

impl PolicyCache {
    pub fn new(feed: Feed, saved: &SavedCatalog) -> Self {
        let mut cache = Self {
            feed,
            entries: BTreeMap::new(),
        };
        // The file may have been saved between a change to the cache and the same change to the
        // policies. The cache decides: no read would ever delete a policy that it lacks.
        let mut changes: BTreeMap<String, Option<Entry>> = saved.bookmark(BOOKMARK);
        for service in saved.policies.keys() {
            changes.entry(service.clone()).or_default();
        }
        cache.apply(changes.into_iter().collect());
        cache
    }

    /// Applies and publishes `changes`, which reach the consumer together. `None` is a deletion.
    pub fn apply(&mut self, changes: Vec<(String, Option<Entry>)>) {
        let mut policies = Vec::new();
        for (service, entry) in changes {
            let held = entry.as_ref().and_then(|entry| entry.hold).map(|hold| {
                let message = match hold {
                    HoldReason::Denied => "its Variable can no longer be read, so its last policy stands",
                    HoldReason::Lost => "Nomad has lost its Variable, so its last policy stands until it is written again",
                };
                Problem::new("policy-held", message).in_service(&service)
            });
            self.feed
                .set_problem(&format!("nomad/policy/{service}"), held);
            let policy = entry.as_ref().map(|entry| entry.variable.items.clone());
            policies.push((service.clone(), policy.unwrap_or_default()));
            match entry {
                Some(entry) => self.entries.insert(service, entry),
                None => self.entries.remove(&service),
            };
        }
        if !policies.is_empty() {
            self.feed
                .set_bookmark(Source::Nomad, BOOKMARK, &self.entries);
            self.feed.publish_policies(policies);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::testing::released_catalog;

    #[tokio::test]
    async fn a_saved_policy_that_the_ledger_had_deleted_is_withdrawn() {
        let mut saved = released_catalog("nomad/state/catalog-nomad.json");
        let policy = saved.policies["shop"].clone();
        saved.policies.insert("deleted".into(), policy.clone());
        let feed = Feed::default();
        feed.publish_policies(saved.policies.clone());
        PolicyCache::new(feed.clone(), &saved);
        let policies = feed.changes().await.policies;
        assert_eq!(policies["deleted"], PolicyKeys::new());
        assert_eq!(policies["shop"], policy);
    }

    #[test]
    fn a_saved_hold_is_listed_again() {
        let saved = released_catalog("nomad/after-data-loss/catalog-nomad.json");
        let feed = Feed::default();
        PolicyCache::new(feed.clone(), &saved);
        let kinds: Vec<_> = feed.problems().into_iter().map(|one| one.kind).collect();
        assert_eq!(kinds, ["policy-held"; 3]);
    }

    #[test]
    fn the_released_bookmark_is_read() {
        for (folder, hold) in [("state", None), ("after-data-loss", Some(HoldReason::Lost))] {
            let saved = released_catalog(&format!("nomad/{folder}/catalog-nomad.json"));
            let entry = |(service, modify_index): (&str, u64)| {
                let variable = Variable {
                    namespace: "default".into(),
                    path: format!("tagway/{service}"),
                    modify_index,
                    items: saved.policies[service].clone(),
                };
                (service.to_owned(), Entry { variable, hold })
            };
            let expected = [("cart", 55), ("shop", 49), ("web", 37)].map(entry);
            let cache = PolicyCache::new(Feed::default(), &saved);
            assert_eq!(cache.entries, expected.into());
        }
    }
}
