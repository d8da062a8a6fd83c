//! Keeps instances serving that a source may have dropped by mistake.
//!
//! Every list that a source publishes passes through here. An instance is held if it vanishes from
//! a list that is marked as suspect, or if a new check of it has yet to run. The mark covers the
//! service's next list only: an instance in that list is confirmed, and leaves at once when it is
//! deregistered later.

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
/// A saved catalog older than this says too little about the processes that are running.
const MAX_EVIDENCE_AGE: Duration = Duration::from_secs(120);
/// The cap on `hold_grace`, which keeps a deadline within what the clock can express.
const MAX_GRACE: Duration = Duration::from_secs(365 * 24 * 3600);

/// Each source's last list for each service, and the holds on top of it.
#[derive(Debug)]
pub(super) struct Holds {
    grace: Duration,
    /// The lists that the sources last published.
    listed: BTreeMap<ServiceKey, Vec<Instance>>,
    holds: BTreeMap<ServiceKey, Vec<Hold>>,
    /// The services whose next list may lack instances by mistake.
    suspect: BTreeSet<ServiceKey>,
    /// The addresses that new instances took while some suspect services had yet to be listed. A
    /// vanished instance at such an address is not held.
    claimed: HashSet<Address>,
    evidence: BTreeMap<ServiceKey, ServiceEvidence>,
    /// The sources that have delivered their first full state.
    loaded: BTreeSet<Source>,
}

/// By [`evidence::key_of`].
type ServiceEvidence = BTreeMap<u64, Evidence>;

/// An instance that serves although its source does not list it as healthy.
#[derive(Debug, Clone)]
struct Hold {
    /// The instance as the consumer sees it.
    instance: Instance,
    cause: HoldCause,
    until: Instant,
    /// The evidence on a vanished instance, kept for its return.
    evidence: Option<Evidence>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum HoldCause {
    Vanished,
    /// The instance is listed, but is critical until a check first runs.
    Unchecked,
}

impl Default for Holds {
    fn default() -> Self {
        Self {
            grace: DEFAULT_GRACE,
            listed: BTreeMap::new(),
            holds: BTreeMap::new(),
            suspect: BTreeSet::new(),
            claimed: HashSet::new(),
            evidence: BTreeMap::new(),
            loaded: BTreeSet::new(),
        }
    }
}

impl Holds {
    pub fn set_grace(&mut self, grace: Duration) {
        self.grace = grace.min(MAX_GRACE);
    }

    pub fn set_loaded(&mut self, source: Source) {
        self.loaded.insert(source);
    }

    /// Discards the evidence from a saved catalog that is too old, or whose `age` is unknown. Call
    /// it after the catalog has been restored.
    pub fn discard_old_evidence(&mut self, source: Source, age: Option<Duration>, now: Instant) {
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

    /// Marks the service's next list as suspect, so that the instances it lacks are held.
    pub fn mark_suspect(&mut self, key: ServiceKey) {
        if self.listed.contains_key(&key) {
            self.suspect.insert(key);
        }
    }

    /// A service's instances as the consumer sees them: the listed ones and the held ones.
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
        let suspect = self.suspect.remove(&key);
        let mut changed = Vec::new();
        if self.listed.get(&key).map_or(&[][..], Vec::as_slice) != list {
            let before = self.served(&key);
            let mut evidence = self.next_evidence(&key, &list, suspect, now);
            let holds = self.next_holds(&key, &before, &list, &mut evidence, suspect, now);
            if evidence.is_empty() {
                self.evidence.remove(&key);
            } else {
                self.evidence.insert(key.clone(), evidence);
            }
            if !holds.is_empty() && !self.holds.contains_key(&key) {
                let (service, instances) = (&key.0, holds.len());
                tracing::warn!(service, instances, "holding instances");
            }
            let taken = new_addresses(&before, &list);
            insert_or_remove(&mut self.holds, &key, holds);
            insert_or_remove(&mut self.listed, &key, list);
            changed = self.release(|_, hold| {
                hold.cause == HoldCause::Vanished && taken.contains(&hold.instance.address)
            });
            changed.push(key);
            self.claimed.extend(taken);
        } else if let Some(listed) = self.listed.get(&key) {
            update_check_outputs(listed, list);
        }
        if self.suspect.is_empty() {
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

    /// Ends the holds on those of a source's instances that `ends` picks, and returns their services.
    pub fn end(&mut self, source: Source, ends: impl Fn(&Instance) -> bool) -> Vec<ServiceKey> {
        self.release(|key, hold| key.1 == source && ends(&hold.instance))
    }

    /// Ends the holds whose time is up, and returns their services.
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
                    HoldCause::Vanished => format!(
                        "it vanished from a {source} catalog that may be incomplete, and is kept \
                         until it is back, refuses a connection or hold_grace has passed"
                    ),
                    HoldCause::Unchecked => {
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
        suspect: bool,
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
            let source_was_reset = suspect || returned.is_some();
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

    /// The holds that apply once `list` replaces `before`. Records in `evidence` each grace that
    /// begins.
    fn next_holds(
        &self,
        key: &ServiceKey,
        before: &[Instance],
        list: &[Instance],
        evidence: &mut ServiceEvidence,
        suspect: bool,
        now: Instant,
    ) -> Vec<Hold> {
        let listed: HashMap<_, _> = list.iter().map(|new| (identity(new), new)).collect();
        let vanished: HashMap<_, _> = self
            .holds_of(key)
            .filter(|hold| hold.cause == HoldCause::Vanished)
            .map(|hold| (identity(&hold.instance), hold))
            .collect();
        let service_is_empty = !list.iter().any(|instance| instance.health.serves());
        let mut holds = Vec::new();
        for old in before {
            let id = evidence::key_of(old);
            let running = vanished.get(&identity(old));
            // The deadline of the hold that the instance gets if the list lacks it.
            let absence_allowed_until = match running {
                Some(hold) => Some(hold.until),
                None if suspect && !self.claimed.contains(&old.address) => Some(now + self.grace),
                None => None,
            };
            let Some(&new) = listed.get(&identity(old)) else {
                if let Some(until) = absence_allowed_until {
                    let evidence = match running {
                        Some(hold) => hold.evidence,
                        None => self.evidence.get(key).and_then(|all| all.get(&id)).copied(),
                    };
                    holds.push(Hold {
                        instance: held(old, old, None),
                        cause: HoldCause::Vanished,
                        until,
                        evidence,
                    });
                }
                continue;
            };
            // An instance that has moved has no evidence under its old address.
            let Some(evidence) = evidence.get_mut(&id) else {
                continue;
            };
            if !old.health.serves() || !evidence.earns_grace(new, service_is_empty) {
                continue;
            }
            let full_grace = absence_allowed_until.unwrap_or(now).max(now + CHECK_GRACE);
            let until = *evidence.grace_ends.get_or_insert(full_grace);
            let ends = SystemTime::now() + until.saturating_duration_since(now);
            holds.push(Hold {
                instance: held(new, old, Some(ends)),
                cause: HoldCause::Unchecked,
                until,
                evidence: None,
            });
        }
        holds.retain(|hold| hold.until > now);
        holds
    }

    fn holds_of(&self, key: &ServiceKey) -> impl Iterator<Item = &Hold> + use<'_> {
        self.holds.get(key).into_iter().flatten()
    }

    /// Ends the holds that `ends` picks, and returns their services.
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

/// Passes on the checks' output from a list that is otherwise the same as `listed`.
fn update_check_outputs(listed: &[Instance], same: Vec<Instance>) {
    for (old, new) in listed.iter().zip(same) {
        if let (Some(old), Some(new)) = (&old.failing_check, new.failing_check) {
            old.update_output(new.output);
        }
        let of_sidecar = old.mesh.as_ref().and_then(|it| it.failing_check.as_ref());
        if let (Some(old), Some(new)) = (of_sidecar, new.mesh.and_then(|it| it.failing_check)) {
            old.update_output(new.output);
        }
    }
}

/// `instance`, with the health, weight and sidecar that it had as `before`.
fn held(instance: &Instance, before: &Instance, check_grace_ends: Option<SystemTime>) -> Instance {
    Instance {
        health: before.health,
        failing_check: before.failing_check.clone(),
        weight: before.weight,
        mesh: before.mesh.as_ref().or(instance.mesh.as_ref()).cloned(),
        held: true,
        check_grace_ends,
        ..instance.clone()
    }
}

fn identity(instance: &Instance) -> (&str, &str, &str) {
    (&instance.datacenter, &instance.node, &instance.id)
}

/// The addresses of instances that are new or have moved. An instance that merely returns takes no
/// address from others, since a process may be registered under several names.
fn new_addresses(before: &[Instance], list: &[Instance]) -> HashSet<Address> {
    let known: HashSet<_> = before
        .iter()
        .map(|old| (identity(old), &old.address))
        .collect();
    list.iter()
        .filter(|new| !known.contains(&(identity(new), &new.address)))
        .map(|new| new.address.clone())
        .collect()
}

fn insert_or_remove<T>(map: &mut BTreeMap<ServiceKey, Vec<T>>, key: &ServiceKey, values: Vec<T>) {
    if values.is_empty() {
        map.remove(key);
    } else {
        map.insert(key.clone(), values);
    }
}

#[cfg(test)]
mod tests;
