//! The policy that tagway acts on: what is stored, and what vanished without being deleted.

use std::collections::{BTreeMap, BTreeSet};

use tagway_config::Problem;

use super::Stored;
use crate::{Feed, PolicyKeys};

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
    published: BTreeMap<String, PolicyKeys>,
}

/// One read of the store.
pub(super) struct Listing {
    pub index: u64,
    pub keys: Vec<Stored>,
    /// Whether Consul was out of reach since the last one.
    pub after_outage: bool,
}

impl Ledger {
    pub fn new(feed: Feed) -> Self {
        Self {
            feed,
            keys: Keys::new(),
            index: 0,
            published: BTreeMap::new(),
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
        // has none of the old keys.
        let survived = |key: &Stored| {
            let known = self.keys.get(&(key.service.clone(), key.name));
            known.is_some_and(|(known, _)| known.created == key.created)
        };
        let rebuilt = listing.after_outage && !listing.keys.iter().any(survived);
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
