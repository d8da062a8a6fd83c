//! The policy in force: the keys that Consul has, and those that vanished without being deleted.
//!
//! A key that is hidden from the token, or that Consul lost with its state, is held at its last
//! value. Otherwise an outage would switch a service's color.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tagway_config::Problem;

use super::{KeyAbsence, StoredKey};
use crate::feed::{Feed, SavedCatalog};
use crate::model::{PolicyKeys, PolicyVersions, STORED_KEYS, Source};
use crate::sources::consul::audit::Servers;

const BOOKMARK: &str = "policy";

/// Why a key that Consul does not show stays in force.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum HoldReason {
    /// The token may not read the key. The hold lasts until it may.
    Denied,
    /// Consul has lost the key. The hold lasts until it is written again.
    Lost,
}

type Keys = BTreeMap<(String, &'static str), CachedKey>;

/// A policy key in force. `hold` is set if Consul does not show it.
struct CachedKey {
    key: StoredKey,
    hold: Option<HoldReason>,
}

impl CachedKey {
    fn is_lost(&self) -> bool {
        self.hold == Some(HoldReason::Lost)
    }
}

/// Every policy key in force, which is published to the feed after each listing.
pub(super) struct PolicyCache {
    feed: Feed,
    keys: Keys,
    /// For saved keys whose own index was not saved: none of them is newer than this.
    saved_index: u64,
    servers: Servers,
    published: BTreeMap<String, PolicyKeys>,
}

/// The state that a restart needs beside the policy itself. The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
struct Bookmark {
    /// When the newest key was written. Unlike the store's index, other writes do not move it.
    index: u64,
    servers: Servers,
    /// By service and name.
    lost: BTreeSet<(String, String)>,
    /// By `SERVICE/NAME`.
    #[serde(default)]
    versions: BTreeMap<String, SavedVersion>,
}

#[derive(Serialize, Deserialize)]
struct SavedVersion {
    path: String,
    created: u64,
    modified: u64,
}

/// The policy keys from one read of the store.
pub(super) struct Listing {
    /// Whether Consul says that it left out keys which the token may not read.
    pub is_filtered: bool,
    pub keys: Vec<StoredKey>,
    /// The index of the folder, if the last listing is so recent that a deletion since then must
    /// still have its tombstone. A key that went without raising this index was not deleted.
    pub folder_index: Option<u64>,
    /// Consul's servers, if this is the first listing or the first after an outage.
    pub after_outage: Option<Servers>,
}

impl PolicyCache {
    pub fn new(feed: Feed, prefix: &str, saved: &SavedCatalog) -> Self {
        let Bookmark {
            index,
            servers,
            lost,
            mut versions,
        } = saved.bookmark(BOOKMARK);
        let mut keys = Keys::new();
        for (service, policy) in &saved.policies {
            for name in STORED_KEYS {
                let Some(value) = policy.get(name) else {
                    continue;
                };
                let version = versions.remove(&format!("{service}/{name}"));
                let version = version.unwrap_or_else(|| SavedVersion {
                    path: format!("{prefix}{service}/{name}"),
                    created: 0,
                    modified: 0,
                });
                let key = StoredKey {
                    service: service.clone(),
                    name,
                    path: version.path,
                    value: value.clone(),
                    was_lost: false,
                    created: version.created,
                    modified: version.modified,
                };
                let is_lost = lost.contains(&(service.clone(), name.to_owned()));
                keys.insert(
                    (service.clone(), name),
                    CachedKey {
                        key,
                        hold: is_lost.then_some(HoldReason::Lost),
                    },
                );
            }
        }
        Self {
            feed,
            keys,
            saved_index: index,
            servers,
            published: saved.policies.clone(),
        }
    }

    pub fn services(&self) -> impl Iterator<Item = &String> {
        self.published.keys()
    }

    /// The keys that `listing` lacks, and that may have been either deleted or denied.
    pub fn vanished(&self, listing: &Listing) -> Vec<StoredKey> {
        let listed: BTreeSet<_> = listing.keys.iter().map(|key| &key.path).collect();
        self.keys
            .values()
            .filter(|it| !it.is_lost() && !listed.contains(&it.key.path))
            .map(|it| it.key.clone())
            .collect()
    }

    /// Whether `listing` is of another history than the known keys: of a cluster that was rebuilt,
    /// or restored from a snapshot. Its index may have passed the old one by the time we look.
    fn is_other_history(&self, listing: &Listing, has_denial: bool) -> bool {
        let (mut has_survivor, mut has_older_version) = (false, false);
        for key in &listing.keys {
            if let Some(cached) = self.keys.get(&(key.service.clone(), key.name))
                && !cached.is_lost()
                && cached.key.path == key.path
            {
                has_survivor |= cached.key.created == key.created;
                has_older_version |= key.modified < cached.key.modified;
            }
        }
        if has_survivor {
            return has_older_version;
        }
        let Some(servers) = &listing.after_outage else {
            return has_older_version;
        };
        let is_rebuilt = match self.servers.matches(servers) {
            Some(are_same) => !are_same,
            // The token cannot see the servers, nor some keys, so their absence shows nothing.
            None if has_denial => false,
            // The token cannot see the servers. One service may well lose all its policy while
            // this replica is away, but several hardly do.
            None => self.published.len() > 1 && self.keys.values().all(|it| it.key.created > 0),
        };
        is_rebuilt || has_older_version
    }

    /// Takes in a listing, holds the keys that vanished without being deleted, and publishes.
    /// `absences` explains each path from [`Self::vanished`].
    pub fn apply(&mut self, mut listing: Listing, absences: &BTreeMap<String, KeyAbsence>) {
        let has_denial = absences.values().any(|it| *it == KeyAbsence::Denied);
        let is_other_history = self.is_other_history(&listing, has_denial);
        if let Some(servers) = listing.after_outage.take() {
            self.servers = servers;
        }
        // A write by hand drops a key's flag, so the cache remembers it too.
        for key in &mut listing.keys {
            let known = self.keys.get(&(key.service.clone(), key.name));
            key.was_lost |= known.is_some_and(|it| it.key.was_lost || it.is_lost());
        }
        let saved_index = self.saved_index;
        self.keys.retain(|_, CachedKey { key, hold }| {
            let is_unexplained = |it: &KeyAbsence| it.is_unexplained(written_at(key, saved_index));
            let absence = absences.get(&key.path);
            let left_no_tombstone = hold.is_none()
                && matches!(absence, Some(KeyAbsence::Missing { .. }))
                && listing
                    .folder_index
                    .is_some_and(|index| index < key.modified);
            let is_lost =
                is_other_history || left_no_tombstone || absence.is_some_and(is_unexplained);
            *hold = if is_lost || *hold == Some(HoldReason::Lost) {
                Some(HoldReason::Lost)
            } else if absence == Some(&KeyAbsence::Denied) {
                Some(HoldReason::Denied)
            } else {
                None
            };
            hold.is_some()
        });
        let entry = |key: StoredKey| {
            (
                (key.service.clone(), key.name),
                CachedKey { key, hold: None },
            )
        };
        self.keys.extend(listing.keys.into_iter().map(entry));
        self.publish();
    }

    /// Publishes the versions of the keys in the listing that was applied last.
    pub fn publish_versions(&self, versions: PolicyVersions) {
        self.feed.publish_policy_versions(versions);
    }

    /// The keys of `service` that count although Consul lost them.
    pub fn lost(&self, service: &str) -> PolicyKeys {
        self.keys
            .values()
            .filter(|it| it.key.service == service && it.is_lost() && !it.key.value.is_empty())
            .map(|it| (it.key.name.to_owned(), it.key.value.clone()))
            .collect()
    }

    /// The keys of `service` that Consul has lost at some time.
    pub fn once_lost(&self, service: &str) -> BTreeSet<&'static str> {
        self.keys
            .values()
            .filter(|it| it.key.service == service && (it.key.was_lost || it.is_lost()))
            .map(|it| it.key.name)
            .collect()
    }

    /// Lists why the store as a whole may not be read, or with `None` that it may.
    pub fn set_denied(&self, cause: Option<String>) {
        let problem = cause.map(|cause| {
            let message = format!("policy is unknown, so the last known stands: {cause}");
            Problem::new("policy-denied", message)
        });
        self.feed.set_problem("consul/policy", problem);
    }

    fn bookmark(&self) -> Bookmark {
        let mut bookmark = Bookmark {
            servers: self.servers.clone(),
            ..Bookmark::default()
        };
        for cached in self.keys.values() {
            let key = &cached.key;
            let version = SavedVersion {
                path: key.path.clone(),
                created: key.created,
                modified: key.modified,
            };
            bookmark
                .versions
                .insert(format!("{}/{}", key.service, key.name), version);
            if cached.is_lost() {
                bookmark
                    .lost
                    .insert((key.service.clone(), key.name.to_owned()));
            } else {
                bookmark.index = bookmark.index.max(written_at(key, self.saved_index));
            }
        }
        bookmark
    }

    fn publish(&mut self) {
        let mut policies = BTreeMap::<String, PolicyKeys>::new();
        let mut holds = BTreeMap::<&String, (HoldReason, Vec<&str>)>::new();
        for CachedKey { key, hold } in self.keys.values() {
            // An empty value means the same as no key.
            if key.value.is_empty() {
                continue;
            }
            let policy = policies.entry(key.service.clone()).or_default();
            policy.insert(key.name.to_owned(), key.value.clone());
            if let Some(hold) = *hold {
                let (_, paths) = holds.entry(&key.service).or_insert((hold, Vec::new()));
                paths.push(&key.path);
            }
        }
        let mut changed = Vec::new();
        let services: BTreeSet<_> = policies.keys().chain(self.published.keys()).collect();
        for service in services {
            let held = holds.get(service);
            let problem = held.map(|(hold, paths)| hold.problem(paths).in_service(service));
            self.feed
                .set_problem(&format!("consul/policy/{service}"), problem);
            let policy = policies.get(service);
            if policy != self.published.get(service) {
                changed.push((service.clone(), policy.cloned().unwrap_or_default()));
            }
        }
        self.published = policies;
        self.feed
            .set_bookmark(Source::Consul, BOOKMARK, &self.bookmark());
        if !changed.is_empty() {
            self.feed.publish_policies(changed);
        }
    }
}

/// An index at which `key` is known to have existed.
fn written_at(key: &StoredKey, saved_index: u64) -> u64 {
    if key.modified == 0 {
        saved_index
    } else {
        key.modified
    }
}

impl HoldReason {
    fn problem(self, paths: &[&str]) -> Problem {
        let paths = paths.join(", ");
        let message = match self {
            Self::Denied => format!("the token may not read {paths}; the last known policy stands"),
            Self::Lost => format!(
                "Consul came back without {paths}; the last known policy stands until it is written again"
            ),
        };
        Problem::new("policy-held", message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::testing::released_catalog;
    use crate::model::POLICY_KEYS;

    #[test]
    fn the_released_bookmark_is_read() {
        let saved = released_catalog("consul/state/catalog-consul.json");
        let before: Bookmark = saved.bookmark(BOOKMARK);
        assert_eq!((before.index, before.lost.len()), (53, 0));

        let saved = released_catalog("consul/after-data-loss/catalog-consul.json");
        let after: Bookmark = saved.bookmark(BOOKMARK);
        let mut lost = BTreeSet::from(POLICY_KEYS.map(|key| ("shop".into(), key.into())));
        lost.insert(("cart".into(), "rollout".into()));
        assert_eq!(after.lost, lost);
        assert_eq!(before.servers.matches(&after.servers), Some(false));
    }
}
