//! Keeps instances serving that a source has dropped, for as long as its word is in doubt.
//!
//! Every list that a source publishes passes through here. A doubt covers a service's next list
//! only: what that list shows is confirmed, and leaves at once when it is deregistered later.

mod evidence;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::time::{Duration, SystemTime};

use tagway_config::{Address, Problem};
use tokio::time::Instant;

use self::evidence::Evidence;
use super::ServiceKey;
use crate::model::{Instance, Source};

const DEFAULT_GRACE: Duration = Duration::from_secs(120);
/// How long a new check may take to run for the first time.
const CHECK_GRACE: Duration = Duration::from_secs(30);
/// An older saved catalog says too little about the processes that run now.
const MAX_EVIDENCE_AGE: Duration = Duration::from_secs(120);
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
    evidence: BTreeMap<ServiceKey, ServiceEvidence>,
    /// The sources that have delivered their first full state.
    loaded: BTreeSet<Source>,
}

/// By [`evidence::key_of`].
type ServiceEvidence = BTreeMap<u64, Evidence>;

#[derive(Debug, Clone)]
struct Hold {
    /// As it is served.
    instance: Instance,
    cause: Cause,
    until: Instant,
    /// Of a vanished instance, for when it returns.
    evidence: Option<Evidence>,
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
            evidence: BTreeMap::new(),
            loaded: BTreeSet::new(),
        }
    }
}

impl Holds {
    pub fn set_grace(&mut self, grace: Duration) {
        self.grace = grace.min(LONGEST_GRACE);
    }

    pub fn set_loaded(&mut self, source: Source) {
        self.loaded.insert(source);
    }

    /// Call once a saved catalog has been taken in. `None` is for an age that is not known.
    pub fn note_saved_age(&mut self, source: Source, age: Option<Duration>, now: Instant) {
        if age.is_some_and(|age| age <= MAX_EVIDENCE_AGE) {
            return;
        }
        for (_, of_service) in self.evidence.iter_mut().filter(|(key, _)| key.1 == source) {
            of_service.values_mut().for_each(|it| it.discard(now));
        }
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
        let held = || self.holds_of(key);
        let overridden: HashSet<_> = held().map(|hold| identity(&hold.instance)).collect();
        self.listed
            .get(key)
            .into_iter()
            .flatten()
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
            let mut evidence = self.next_evidence(&key, &list, doubted, now);
            let holds = self.next_holds(&key, &before, &list, &mut evidence, doubted, now);
            if evidence.is_empty() {
                self.evidence.remove(&key);
            } else {
                self.evidence.insert(key.clone(), evidence);
            }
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

    /// Ends the holds on those of a service's instances that `refuses` picks. Whatever listens
    /// there later is another process, so their evidence ends too.
    pub fn refused(
        &mut self,
        service: &str,
        refuses: impl Fn(&Instance) -> bool,
        now: Instant,
    ) -> Vec<ServiceKey> {
        let of_service = self.listed.iter().filter(|(key, _)| key.0 == service);
        for (key, listed) in of_service {
            let Some(known) = self.evidence.get_mut(key) else {
                continue;
            };
            for instance in listed.iter().filter(|instance| refuses(instance)) {
                known
                    .entry(evidence::key_of(instance))
                    .and_modify(|it| it.discard(now));
            }
        }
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

    /// The evidence on each instance of a new list.
    fn next_evidence(
        &self,
        key: &ServiceKey,
        list: &[Instance],
        doubted: bool,
        now: Instant,
    ) -> ServiceEvidence {
        let of_listed = self.evidence.get(key);
        let of_vanished: ServiceEvidence = self
            .holds_of(key)
            .filter_map(|hold| Some((evidence::key_of(&hold.instance), hold.evidence?)))
            .collect();
        let predates_start = !self.loaded.contains(&key.1);
        let next = |instance: &Instance| {
            let id = evidence::key_of(instance);
            let returned = of_vanished.get(&id);
            let known = returned.or_else(|| of_listed?.get(&id));
            let source_was_reset = doubted || returned.is_some();
            let evidence = match known {
                Some(known) => known
                    .carried_to(instance, source_was_reset)
                    .unwrap_or_else(|| Evidence::new(instance, false)),
                None => Evidence::new(instance, predates_start),
            };
            Some((id, evidence.updated(instance, now)?))
        };
        list.iter().filter_map(next).collect()
    }

    /// Enters in `evidence` each grace that begins.
    fn next_holds(
        &self,
        key: &ServiceKey,
        before: &[Instance],
        list: &[Instance],
        evidence: &mut ServiceEvidence,
        doubted: bool,
        now: Instant,
    ) -> Vec<Hold> {
        let listed: HashMap<_, _> = list.iter().map(|new| (identity(new), new)).collect();
        let vanished: HashMap<_, _> = self
            .holds_of(key)
            .filter(|hold| hold.cause == Cause::Vanished)
            .map(|hold| (identity(&hold.instance), hold))
            .collect();
        let service_is_empty = !list.iter().any(|instance| instance.health.serves());
        let hold = |old: &Instance| {
            let (id, running) = (evidence::key_of(old), vanished.get(&identity(old)));
            // Until when the instance's absence would be excused.
            let excused = match running {
                Some(hold) => Some(hold.until),
                None => (doubted && !self.claimed.contains(&old.address)).then(|| now + self.grace),
            };
            let Some(&new) = listed.get(&identity(old)) else {
                let of_listed = || self.evidence.get(key)?.get(&id).copied();
                return Some(Hold {
                    instance: held(old, old, None),
                    cause: Cause::Vanished,
                    until: excused?,
                    evidence: running.map_or_else(of_listed, |hold| hold.evidence),
                });
            };
            // An instance that has moved has no evidence under its old address.
            let evidence = evidence.get_mut(&id)?;
            if !old.health.serves() || !evidence.earns_grace(new, service_is_empty) {
                return None;
            }
            let full_grace = excused.unwrap_or(now).max(now + CHECK_GRACE);
            let until = *evidence.grace_ends.get_or_insert(full_grace);
            let ends = SystemTime::now() + until.saturating_duration_since(now);
            Some(Hold {
                instance: held(new, old, Some(ends)),
                cause: Cause::Unchecked,
                until,
                evidence: None,
            })
        };
        let holds = before.iter().filter_map(hold);
        holds.filter(|hold| hold.until > now).collect()
    }

    fn holds_of(&self, key: &ServiceKey) -> impl Iterator<Item = &Hold> + use<'_> {
        self.holds.get(key).into_iter().flatten()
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

/// `instance`, with the health and weight that it had as `before`.
fn held(instance: &Instance, before: &Instance, check_grace_ends: Option<SystemTime>) -> Instance {
    Instance {
        health: before.health,
        weight: before.weight,
        held: true,
        check_grace_ends,
        ..instance.clone()
    }
}

fn identity(instance: &Instance) -> (&str, &str, &str) {
    (&instance.datacenter, &instance.node, &instance.id)
}

/// The addresses of instances that are new or have moved. One that merely returns takes nothing
/// from others, since a process may be registered under several names.
fn newcomers(before: &[Instance], list: &[Instance]) -> HashSet<Address> {
    let known: HashSet<_> = before
        .iter()
        .map(|old| (identity(old), &old.address))
        .collect();
    list.iter()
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
