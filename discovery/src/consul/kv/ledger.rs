//! The policy that tagway acts on: what is stored, and what vanished without being deleted.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tagway_config::Problem;

use super::Stored;
use crate::consul::audit::Servers;
use crate::feed::Saved;
use crate::{Feed, POLICY_KEYS, PolicyKeys, Source};

const BOOKMARK: &str = "policy";

/// Why a key that Consul no longer shows still counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Hold {
    /// Until the key can be read again.
    Denied,
    /// Until the key is written again.
    Lost,
}

type Keys = BTreeMap<(String, &'static str), (Stored, Option<Hold>)>;

pub(super) struct Ledger {
    feed: Feed,
    keys: Keys,
    index: u64,
    servers: Servers,
    published: BTreeMap<String, PolicyKeys>,
}

/// What a restart needs to know beside the policy itself.
#[derive(Default, Serialize, Deserialize)]
struct Bookmark {
    /// When the newest key was written. Unlike the store's index, other writes do not move it.
    index: u64,
    servers: Servers,
    /// By service and name.
    lost: BTreeSet<(String, String)>,
}

/// One read of the store.
pub(super) struct Listing {
    pub index: u64,
    pub keys: Vec<Stored>,
    /// Who answers now, if Consul was out of reach since the last one, or this is the first.
    pub after_outage: Option<Servers>,
}

impl Ledger {
    pub fn new(feed: Feed, prefix: &str, saved: &Saved) -> Self {
        let Bookmark {
            index,
            servers,
            lost,
        } = saved.bookmark(BOOKMARK);
        let mut keys = Keys::new();
        for (service, policy) in &saved.policies {
            for name in POLICY_KEYS {
                let Some(value) = policy.get(name) else {
                    continue;
                };
                let key = Stored {
                    service: service.clone(),
                    name,
                    path: format!("{prefix}{service}/{name}"),
                    value: value.clone(),
                    created: 0,
                    modified: 0,
                };
                let is_lost = lost.contains(&(service.clone(), name.to_owned()));
                keys.insert(
                    (service.clone(), name),
                    (key, is_lost.then_some(Hold::Lost)),
                );
            }
        }
        Self {
            feed,
            keys,
            index,
            servers,
            published: saved.policies.clone(),
        }
    }

    pub fn services(&self) -> impl Iterator<Item = &String> {
        self.published.keys()
    }

    /// The paths that `listing` lacks, and that may have been either deleted or denied.
    pub fn vanished(&self, listing: &Listing) -> Vec<String> {
        let listed: BTreeSet<_> = listing.keys.iter().map(|key| &key.path).collect();
        (self.keys.values())
            .filter(|(key, hold)| *hold != Some(Hold::Lost) && !listed.contains(&key.path))
            .map(|(key, _)| key.path.clone())
            .collect()
    }

    pub fn apply(&mut self, listing: Listing, denied: &BTreeSet<String>) {
        // A rebuilt store may have passed the old index by the time we are back, but then it
        // has other servers, and none of the old keys.
        let survived = |key: &Stored| {
            let known = self.keys.get(&(key.service.clone(), key.name));
            known.is_some_and(|(known, _)| known.created == key.created)
        };
        let same_servers = |servers: &Servers| self.servers.matches(servers);
        let rebuilt = match listing.after_outage.as_ref().map(same_servers) {
            None | Some(Some(true)) => false,
            Some(Some(false)) => true,
            Some(None) => !listing.keys.iter().any(survived),
        };
        if let Some(servers) = listing.after_outage {
            self.servers = servers;
        }
        let index_fell = listing.index < std::mem::replace(&mut self.index, listing.index);
        self.keys.retain(|_, (key, hold)| {
            *hold = match *hold {
                Some(Hold::Lost) => Some(Hold::Lost),
                _ if denied.contains(&key.path) && !index_fell => Some(Hold::Denied),
                _ => (index_fell || rebuilt).then_some(Hold::Lost),
            };
            hold.is_some()
        });
        let entry = |key: Stored| ((key.service.clone(), key.name), (key, None));
        self.keys.extend(listing.keys.into_iter().map(entry));
        self.publish();
    }

    /// The keys of `service` that count although Consul lost them.
    pub fn lost(&self, service: &str) -> PolicyKeys {
        (self.keys.values())
            .filter(|(key, hold)| key.service == service && *hold == Some(Hold::Lost))
            .map(|(key, _)| (key.name.to_owned(), key.value.clone()))
            .collect()
    }

    /// Drops the lost keys that a write left out of `policy`: no watch will see those go.
    pub fn written(&mut self, service: &str, policy: &PolicyKeys) {
        self.keys.retain(|_, (key, hold)| {
            key.service != service || *hold != Some(Hold::Lost) || policy.contains_key(key.name)
        });
        self.publish();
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
        let keys = || self.keys.values();
        let stored = keys().filter(|(_, hold)| *hold != Some(Hold::Lost));
        let lost = keys().filter(|(_, hold)| *hold == Some(Hold::Lost));
        Bookmark {
            index: stored
                .map(|(key, _)| key.modified)
                .max()
                .unwrap_or_default(),
            servers: self.servers.clone(),
            lost: lost
                .map(|(key, _)| (key.service.clone(), key.name.to_owned()))
                .collect(),
        }
    }

    fn publish(&mut self) {
        let mut policies = BTreeMap::<String, PolicyKeys>::new();
        let mut holds = BTreeMap::<&String, (Hold, Vec<&str>)>::new();
        for (key, hold) in self.keys.values() {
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
            (self.feed).set_problem(&format!("consul/policy/{service}"), problem);
            let policy = policies.get(service);
            if policy != self.published.get(service) {
                changed.push((service.clone(), policy.cloned().unwrap_or_default()));
            }
        }
        self.published = policies;
        (self.feed).set_bookmark(Source::Consul, BOOKMARK, &self.bookmark());
        if !changed.is_empty() {
            self.feed.publish_policies(changed);
        }
    }
}

impl Hold {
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
    use crate::testing::released_catalog;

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
