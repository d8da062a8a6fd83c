//! Keeps instances serving that a source has dropped, for as long as its word is in doubt.
//!
//! Every list that a source publishes passes through here. A doubt covers a service's next list
//! only: what that list shows is confirmed, and leaves at once when it is deregistered later.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::Duration;

use tagway_config::{Address, Problem};
use tokio::time::Instant;

use super::ServiceKey;
use crate::{Instance, Source};

const DEFAULT_GRACE: Duration = Duration::from_secs(120);
/// How long a new check may take to run for the first time.
const CHECK_GRACE: Duration = Duration::from_secs(30);
/// Keeps a deadline within what the clock can express.
const LONGEST_GRACE: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug)]
pub(super) struct Holds {
    grace: Duration,
    /// What the sources last said.
    listed: BTreeMap<ServiceKey, Vec<Instance>>,
    holds: BTreeMap<ServiceKey, Vec<Hold>>,
    doubted: BTreeSet<ServiceKey>,
    /// Addresses that new instances took while some doubts had yet to become holds.
    claimed: HashSet<Address>,
}

#[derive(Debug, Clone, PartialEq)]
struct Hold {
    /// As it is served.
    instance: Instance,
    cause: Cause,
    until: Instant,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Cause {
    Vanished,
    /// It is listed, but critical until a check first runs.
    Unchecked,
}

impl Default for Holds {
    fn default() -> Self {
        Self {
            grace: DEFAULT_GRACE,
            listed: BTreeMap::new(),
            holds: BTreeMap::new(),
            doubted: BTreeSet::new(),
            claimed: HashSet::new(),
        }
    }
}

impl Holds {
    pub fn set_grace(&mut self, grace: Duration) {
        self.grace = grace.min(LONGEST_GRACE);
    }

    pub fn services_of(&self, source: Source) -> BTreeSet<ServiceKey> {
        let known = self.listed.keys().chain(self.holds.keys());
        known.filter(|key| key.1 == source).cloned().collect()
    }

    pub fn doubt(&mut self, key: ServiceKey) {
        if self.listed.contains_key(&key) {
            self.doubted.insert(key);
        }
    }

    /// What the consumer should see of a service.
    pub fn served(&self, key: &ServiceKey) -> Vec<Instance> {
        let held = || self.holds.get(key).into_iter().flatten();
        let overridden: HashSet<_> = held().map(|hold| identity(&hold.instance)).collect();
        (self.listed.get(key).into_iter().flatten())
            .filter(|instance| !overridden.contains(&identity(instance)))
            .chain(held().map(|hold| &hold.instance))
            .cloned()
            .collect()
    }

    /// Takes in a source's list for a service, and returns the services that it changes.
    pub fn update(
        &mut self,
        key: ServiceKey,
        list: Vec<Instance>,
        now: Instant,
    ) -> Vec<ServiceKey> {
        let doubted = self.doubted.remove(&key);
        let mut changed = Vec::new();
        if self.listed.get(&key).map_or(&[][..], Vec::as_slice) != list {
            let before = self.served(&key);
            let holds = self.next_holds(&key, &before, &list, doubted, now);
            if !holds.is_empty() && !self.holds.contains_key(&key) {
                let (service, instances) = (&key.0, holds.len());
                tracing::warn!(service, instances, "holding instances");
            }
            let taken = newcomers(&before, &list);
            store(&mut self.holds, &key, holds);
            store(&mut self.listed, &key, list);
            changed = self.release(|_, hold| {
                hold.cause == Cause::Vanished && taken.contains(&hold.instance.address)
            });
            changed.push(key);
            self.claimed.extend(taken);
        }
        if self.doubted.is_empty() {
            self.claimed.clear();
        }
        changed
    }

    /// Ends the holds on those of a service's instances that `refuses` picks.
    pub fn refused(
        &mut self,
        service: &str,
        refuses: impl Fn(&Instance) -> bool,
    ) -> Vec<ServiceKey> {
        self.release(|key, hold| key.0 == service && refuses(&hold.instance))
    }

    pub fn expire(&mut self, now: Instant) -> Vec<ServiceKey> {
        self.release(|_, hold| hold.until <= now)
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.holds.values().flatten().map(|hold| hold.until).min()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.holds.iter().flat_map(|((service, source), holds)| {
            let source = source.name();
            holds.iter().map(move |hold| {
                let message = match hold.cause {
                    Cause::Vanished => format!(
                        "it vanished from a {source} catalog that may be incomplete, and is kept \
                         until it is back, refuses a connection or hold_grace has passed"
                    ),
                    Cause::Unchecked => {
                        "a new check of it has yet to run; it serves meanwhile".into()
                    }
                };
                let problem = Problem::new("instance-held", message);
                problem.in_service(service).on_instance(&hold.instance.id)
            })
        })
    }

    fn next_holds(
        &self,
        key: &ServiceKey,
        before: &[Instance],
        list: &[Instance],
        doubted: bool,
        now: Instant,
    ) -> Vec<Hold> {
        let listed: HashMap<_, _> = list.iter().map(|new| (identity(new), new)).collect();
        let running: HashMap<_, _> = (self.holds.get(key).into_iter().flatten())
            .map(|hold| (identity(&hold.instance), (hold.cause, hold.until)))
            .collect();
        let hold = |old: &Instance| {
            let running = running.get(&identity(old)).copied();
            // Until when the instance's absence would be excused.
            let excused = match running {
                Some((Cause::Vanished, until)) => Some(until),
                _ => (doubted && !self.claimed.contains(&old.address)).then(|| now + self.grace),
            };
            let (shown, cause, until) = match listed.get(&identity(old)) {
                None => (old, Cause::Vanished, excused?),
                Some(&new)
                    if new.unchecked && old.health.serves() && new.address == old.address =>
                {
                    let until = match running {
                        Some((Cause::Unchecked, until)) => until,
                        _ => excused.unwrap_or(now).max(now + CHECK_GRACE),
                    };
                    (new, Cause::Unchecked, until)
                }
                Some(_) => return None,
            };
            let instance = Instance {
                health: old.health,
                weight: old.weight,
                held: true,
                ..shown.clone()
            };
            (until > now).then_some(Hold {
                instance,
                cause,
                until,
            })
        };
        before.iter().filter_map(hold).collect()
    }

    fn release(&mut self, ends: impl Fn(&ServiceKey, &Hold) -> bool) -> Vec<ServiceKey> {
        let mut changed = Vec::new();
        self.holds.retain(|key, holds| {
            if holds.extract_if(.., |hold| ends(key, hold)).count() > 0 {
                changed.push(key.clone());
            }
            !holds.is_empty()
        });
        changed
    }
}

fn identity(instance: &Instance) -> (&str, &str, &str) {
    (&instance.datacenter, &instance.node, &instance.id)
}

/// The addresses of instances that are new or have moved. One that merely returns takes nothing
/// from others, since a process may be registered under several names.
fn newcomers(before: &[Instance], list: &[Instance]) -> HashSet<Address> {
    let known: HashSet<_> = (before.iter().map(|old| (identity(old), &old.address))).collect();
    (list.iter())
        .filter(|new| !known.contains(&(identity(new), &new.address)))
        .map(|new| new.address.clone())
        .collect()
}

fn store<T>(map: &mut BTreeMap<ServiceKey, Vec<T>>, key: &ServiceKey, values: Vec<T>) {
    match values.is_empty() {
        true => map.remove(key),
        false => map.insert(key.clone(), values),
    };
}

#[cfg(test)]
mod tests;
