//! Tracks the health of each Nomad registration, from polls of its checks and from tagway's own
//! probes.
//!
//! The last status stands while Nomad cannot be read, and is restored from the saved catalog after
//! a restart. A restart of the registration's tasks discards it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;

use super::catalog::Catalog;
use super::checks::{Assessment, CheckQuery, CheckReport, CheckStatus, Collision};
use super::client::Client;
use super::polls::CheckPoller;
use super::probes::{ProbeOutcome, ProbeRunner, RunningProbes};
use super::records::{Registration, TaskRun};
use crate::feed::SavedCatalog;
use crate::model::{FailingCheck, Instance};

/// An update in place registers a service a moment before it sets up the service's checks.
pub(super) const SETUP_TIME: Duration = Duration::from_millis(100);

/// The health of every followed registration, with the polls and probes that keep it current.
pub(super) struct HealthTracker {
    polls: CheckPoller,
    probes: ProbeRunner,
    /// By allocation.
    known: HashMap<String, AllocationHealth>,
    /// By registration, from the saved catalog, until the first list has been taken in.
    saved: HashMap<String, CheckStatus>,
}

/// The health of an allocation's registrations.
#[derive(Default)]
struct AllocationHealth {
    main_tasks: Option<BTreeSet<String>>,
    /// Each registration whose tasks are up.
    registrations: HashMap<String, RegistrationHealth>,
}

/// A registration's health, which holds for one run of its tasks only.
#[derive(Default)]
struct RegistrationHealth {
    run: TaskRun,
    /// The last status of the checks that Nomad runs.
    checks: Option<CheckStatus>,
    failing_check: Option<FailingCheck>,
    disconnected: bool,
    collision: Option<Collision>,
    probing: Option<RunningProbes>,
    probes_pass: Option<bool>,
    failing_probe: Option<FailingCheck>,
}

impl RegistrationHealth {
    /// Combines Nomad's checks with tagway's probes. `None` while a needed result is missing.
    fn check_status(&self) -> Option<CheckStatus> {
        let Some(probing) = &self.probing else {
            return self.checks;
        };
        let replaces_checks = self.disconnected
            && (self.checks.is_none() || probing.probes.iter().all(|probe| probe.is_exact));
        match self.probes_pass {
            None => None,
            Some(false) => Some(CheckStatus::Failing),
            Some(true) if replaces_checks => Some(CheckStatus::Passing),
            Some(true) => self.checks,
        }
    }

    /// The check or probe that keeps the registration from serving.
    fn failure(&self) -> Option<FailingCheck> {
        if self.check_status().is_some_and(CheckStatus::serves) {
            return None;
        }
        let failure = self.failing_probe.as_ref().or(self.failing_check.as_ref());
        failure.cloned()
    }

    /// All that is published of the registration's health.
    fn published(&self) -> impl PartialEq + use<> {
        let failure = self.failure().map(|check| (check.name, check.output));
        (self.check_status(), self.problem(), failure)
    }

    fn problem(&self) -> Option<Problem> {
        if self.disconnected {
            let consequence = if self.check_status().is_some_and(CheckStatus::serves) {
                "it serves for as long as it answers tagway's own probes"
            } else {
                "it gets no requests, since tagway's own probes do not show it to be healthy"
            };
            let message = format!("Nomad has lost touch with its node; {consequence}");
            return Some(Problem::new("nomad-disconnected", message));
        }
        let Collision {
            check,
            other_service,
        } = self.collision.as_ref()?;
        let message = format!(
            "Nomad does not run its check {check:?}, because the service {other_service:?} in its \
             group has one with the same name and settings; tagway stands in as far as it can, \
             but deployments do not wait for that: give each check a name of its own"
        );
        Some(Problem::new("nomad-check-collision", message))
    }

    /// Takes in a poll's findings, and starts or stops probes to match.
    fn apply_update(
        &mut self,
        assessment: Assessment,
        registration: &Registration,
        probes: &mut ProbeRunner,
    ) {
        let before = self.check_status();
        self.disconnected = assessment.check_status.is_none();
        self.checks = assessment.check_status.or(self.checks);
        if !self.disconnected {
            self.failing_check = assessment.failing_check;
        }
        self.collision = assessment.collision;
        let address = registration.instance().ok().map(|one| one.address);
        let address = match address {
            Some(address) if !assessment.probes.is_empty() => address,
            _ => {
                self.probing = None;
                self.failing_probe = None;
                return;
            }
        };
        let is_current = |probing: &RunningProbes| {
            probing.address == address && probing.probes == assessment.probes
        };
        if !self.probing.as_ref().is_some_and(is_current) {
            // The last status stands until the new probes have a result.
            self.probes_pass = before.map(CheckStatus::serves);
            let (allocation, id) = (&registration.allocation, &registration.id);
            self.probing = Some(probes.start(allocation, id, address, assessment.probes));
        }
    }
}

impl HealthTracker {
    pub fn new(client: Arc<Client>, saved: &SavedCatalog) -> Self {
        let instances = saved.services.values().flatten();
        let passing = instances.filter(|instance| instance.health.serves());
        Self {
            polls: CheckPoller::new(client),
            probes: ProbeRunner::new(),
            known: HashMap::new(),
            saved: passing
                .map(|instance| (instance.id.clone(), saved_status(instance)))
                .collect(),
        }
    }

    /// A registration's status. `None` while its tasks are down, and until its checks have been
    /// read.
    pub fn of(&self, registration: &Registration) -> Option<CheckStatus> {
        self.health(registration)?.check_status()
    }

    /// The check that a registration fails. Tasks that are down count as one.
    pub fn failing_check_of(&self, registration: &Registration) -> Option<FailingCheck> {
        match self.health(registration) {
            Some(health) => health.failure(),
            None => Some(FailingCheck::new("allocation", "a task is not running")),
        }
    }

    /// Why Nomad's checks do not decide the registration's health, if they do not.
    pub fn problem_of(&self, registration: &Registration) -> Option<Problem> {
        self.health(registration)?.problem()
    }

    /// Whether every allocation has been polled, and every probe has run, at least once.
    pub fn has_tried_all(&self) -> bool {
        let mut all = self.known.values().flat_map(|k| k.registrations.values());
        self.polls.has_tried_all()
            && all.all(|health| health.probing.is_none() || health.probes_pass.is_some())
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

    /// Takes in a change to an allocation, and reads its checks out of turn. So when Nomad finds a
    /// new allocation healthy and stops the next old one, tagway knows, however slow its polls are.
    pub fn review_changed(&mut self, catalog: &Catalog, id: &str) {
        self.polls.forget(id);
        self.review(catalog, id, SETUP_TIME);
    }

    /// Compares an allocation and its registrations with what is known. If a status is missing or
    /// may have changed, the checks are read after `delay`.
    pub fn review(&mut self, catalog: &Catalog, id: &str, delay: Duration) {
        let mut known = self.known.remove(id).unwrap_or_default();
        let Some(allocation) = catalog.allocations.get(id) else {
            return self.polls.forget(id);
        };
        let mut before = std::mem::take(&mut known.registrations);
        let main_tasks = known.main_tasks.clone().unwrap_or_default();
        let disconnected = allocation.is_disconnected();
        let query = self.polls.query(id);
        let mut needs_poll = query.is_none_or(|query| query.disconnected != disconnected);
        for registration in catalog.registrations_of(id) {
            let Some(run) = allocation.run(registration, &main_tasks) else {
                continue;
            };
            let kept = before.remove(&registration.id);
            let kept = kept.filter(|last| last.run.is_same(run));
            needs_poll |= kept.is_none();
            let mut health = kept.unwrap_or_else(|| RegistrationHealth {
                checks: self.saved.get(&registration.id).copied(),
                ..RegistrationHealth::default()
            });
            health.run = run;
            let id = registration.id.clone();
            known.registrations.insert(id, health);
        }
        // Nomad drops the checks of an allocation that it stops, which must not read as passing.
        if known.registrations.is_empty() || (allocation.is_stopping() && !disconnected) {
            self.polls.forget(id);
        } else if needs_poll {
            let registrations = catalog.registrations_of(id);
            let query = CheckQuery {
                namespace: allocation.namespace.clone(),
                disconnected,
                needs_tasks: known.main_tasks.is_none() && allocation.has_idle_task(),
                services: registrations.map(|one| one.service_name.clone()).collect(),
                previous: None,
            };
            self.polls.poll_soon(allocation, query, delay);
        }
        if known.main_tasks.is_some() || !known.registrations.is_empty() {
            self.known.insert(id.to_owned(), known);
        }
    }

    /// Waits for a poll or a probe to end, and returns the services that it changed.
    /// Safe to cancel.
    pub async fn next(&mut self, catalog: &Catalog) -> BTreeSet<String> {
        tokio::select! {
            biased;
            Some(outcome) = self.probes.next() => self.take_outcome(catalog, &outcome),
            polled = self.polls.next() => match polled {
                Some((id, report)) => self.take_report(catalog, &id, &report),
                None => BTreeSet::new(),
            },
        }
    }

    fn health(&self, registration: &Registration) -> Option<&RegistrationHealth> {
        let known = self.known.get(&registration.allocation)?;
        known.registrations.get(&registration.id)
    }

    fn take_outcome(&mut self, catalog: &Catalog, outcome: &ProbeOutcome) -> BTreeSet<String> {
        let known = self.known.get_mut(&outcome.allocation);
        if let Some(health) = known.and_then(|k| k.registrations.get_mut(&outcome.registration))
            && health.probing.as_ref().map(|one| one.serial) == Some(outcome.serial)
        {
            health.probes_pass = Some(outcome.failure.is_none());
            health.failing_probe.clone_from(&outcome.failure);
        }
        catalog.services_of(&outcome.allocation).cloned().collect()
    }

    fn take_report(
        &mut self,
        catalog: &Catalog,
        id: &str,
        report: &CheckReport,
    ) -> BTreeSet<String> {
        let mut changed = BTreeSet::new();
        if let Some(group) = &report.group
            && let Some(known) = self.known.get_mut(id)
            && known.main_tasks.is_none()
        {
            known.main_tasks = Some(group.main_tasks());
            self.review(catalog, id, Duration::ZERO);
            changed.extend(catalog.services_of(id).cloned());
        }
        let mut all_pass = true;
        for registration in catalog.registrations_of(id) {
            let known = self.known.get_mut(id);
            let Some(health) = known.and_then(|k| k.registrations.get_mut(&registration.id)) else {
                continue;
            };
            let before = health.published();
            let assessment = report.assess(registration, health.run);
            health.apply_update(assessment, registration, &mut self.probes);
            all_pass &= health.checks.is_some_and(CheckStatus::serves);
            if before != health.published() {
                changed.insert(registration.key());
            }
        }
        self.polls.schedule_next(id, all_pass);
        changed
    }
}

/// The status of an instance that was saved as serving.
fn saved_status(instance: &Instance) -> CheckStatus {
    if instance.check_grace_ends.is_some() {
        CheckStatus::Pending
    } else if instance.lacks_checks {
        CheckStatus::NoChecks
    } else {
        CheckStatus::Passing
    }
}
