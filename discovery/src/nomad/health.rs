//! The last verdict on each registration. It outlives a break with Nomad, and a restart.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;

use super::catalog::Catalog;
use super::checks::Verdict;
use super::client::Client;
use super::polls::Polls;
use super::records::{Registration, Run};
use crate::Instance;
use crate::feed::Saved;

/// An update in place registers a service a moment before it sets up the service's checks.
pub(super) const SETUP_TIME: Duration = Duration::from_millis(100);

pub(super) struct Verdicts {
    polls: Polls,
    /// By allocation.
    known: HashMap<String, Known>,
    /// By registration, from the saved catalog, until the first list has been taken in.
    saved: HashMap<String, Verdict>,
}

#[derive(Default)]
struct Known {
    main_tasks: Option<BTreeSet<String>>,
    /// Each registration whose tasks are up. A verdict holds for one run of them only.
    registrations: HashMap<String, (Run, Option<Verdict>)>,
}

impl Verdicts {
    pub fn new(client: Arc<Client>, saved: &Saved) -> Self {
        let instances = saved.services.values().flatten();
        let passing = instances.filter(|instance| instance.health.serves());
        Self {
            polls: Polls::new(client),
            known: HashMap::new(),
            saved: passing
                .map(|instance| (instance.id.clone(), saved_verdict(instance)))
                .collect(),
        }
    }

    /// `None` while its tasks are down, and until its checks have been read.
    pub fn of(&self, registration: &Registration) -> Option<Verdict> {
        let known = self.known.get(&registration.allocation)?;
        known.registrations.get(&registration.id)?.1
    }

    pub fn has_tried_all(&self) -> bool {
        self.polls.has_tried_all()
    }

    pub fn problem(&self) -> Option<Problem> {
        self.polls.problem()
    }

    pub fn forget(&mut self, registration: &Registration) {
        if let Some(known) = self.known.get_mut(&registration.allocation) {
            known.registrations.remove(&registration.id);
        }
    }

    /// Takes in a full list.
    pub fn review_all(&mut self, catalog: &Catalog) {
        let ids: BTreeSet<_> = self
            .known
            .keys()
            .chain(catalog.allocations.keys())
            .cloned()
            .collect();
        for id in ids {
            self.review(catalog, &id, Duration::ZERO);
        }
        self.saved = HashMap::new();
    }

    /// Takes in a change to an allocation or to its registrations. If that calls for a verdict,
    /// the checks are read after `delay`.
    pub fn review(&mut self, catalog: &Catalog, id: &str, delay: Duration) {
        let mut known = self.known.remove(id).unwrap_or_default();
        let Some(allocation) = catalog.allocations.get(id) else {
            return self.polls.forget(id);
        };
        let before = std::mem::take(&mut known.registrations);
        let main_tasks = known.main_tasks.clone().unwrap_or_default();
        let mut has_news = !self.polls.has(id);
        for registration in catalog.registrations_of(id) {
            let Some(run) = allocation.run(registration, &main_tasks) else {
                continue;
            };
            let kept = (before.get(&registration.id)).filter(|(last, _)| last.is_same(run));
            has_news |= kept.is_none();
            let saved = || self.saved.get(&registration.id).copied();
            let verdict = kept.map_or_else(saved, |(_, verdict)| *verdict);
            known
                .registrations
                .insert(registration.id.clone(), (run, verdict));
        }
        // Nomad drops the checks of an allocation that it stops, which must not read as passing.
        if known.registrations.is_empty() || allocation.is_stopping() {
            self.polls.forget(id);
        } else if has_news {
            let with_tasks = known.main_tasks.is_none() && allocation.has_idle_task();
            self.polls.hurry(allocation, with_tasks, delay);
        }
        if known.main_tasks.is_some() || !known.registrations.is_empty() {
            self.known.insert(id.to_owned(), known);
        }
    }

    /// Waits for a poll to end, and returns the services that it changed. Safe to cancel.
    pub async fn next(&mut self, catalog: &Catalog) -> BTreeSet<String> {
        let mut changed = BTreeSet::new();
        let Some((id, mut report)) = self.polls.next().await else {
            return changed;
        };
        if let Some(main_tasks) = report.main_tasks.take() {
            self.known.entry(id.clone()).or_default().main_tasks = Some(main_tasks);
            self.review(catalog, &id, Duration::ZERO);
            changed.extend(catalog.services_of(&id).cloned());
        }
        let mut settled = true;
        for registration in catalog.registrations_of(&id) {
            let known = self.known.get_mut(&id);
            let Some((run, last)) = known.and_then(|k| k.registrations.get_mut(&registration.id))
            else {
                continue;
            };
            let verdict = report.verdict(registration, *run);
            settled &= verdict <= Verdict::Passing;
            if last.replace(verdict) != Some(verdict) {
                changed.insert(registration.key());
            }
        }
        self.polls.again(&id, settled);
        changed
    }
}

/// The verdict behind an instance that was saved as serving.
fn saved_verdict(instance: &Instance) -> Verdict {
    if instance.check_grace_ends.is_some() {
        Verdict::Pending
    } else if instance.lacks_checks {
        Verdict::NoChecks
    } else {
        Verdict::Passing
    }
}
