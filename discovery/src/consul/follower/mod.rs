//! Decides which services to read from Consul, and when.
//!
//! One task owns all the state. Each read is a short task that returns its cursor with the answer,
//! and after each batch of answers [`Follower::schedule`] starts the reads that are due.
//!
//! The catalog and the list of all checks only hint at what changed. Instances always come from
//! a service's own health endpoint. Answers that drop instances may first need an audit: see [`trust`].

mod trust;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::trust::{Auditing, Parked};
use super::audit::Audit;
use super::catalog::Catalog;
use super::checks::AllChecks;
use super::client::{Client, Error};
use super::cursor::Cursor;
use super::diagnosis;
use super::entries::{Entry, Reading};
use super::publisher::{BOOKMARK, Publisher};
use super::roster::Roster;
use super::service::{Activity, Service};
use super::slots::Slots;
use crate::backoff::Pace;
use crate::feed::Saved;
use crate::{Selector, Usage};

const WAIT: Duration = Duration::from_secs(30);
/// For the catalog, whose index shows a reset, and for watches that others queue for.
const SHORT_WAIT: Duration = Duration::from_secs(10);
const USAGE_STEP: Duration = Duration::from_millis(25);
/// Noting a use costs about a microsecond, which must not be added to every request.
const USAGE_STEP_PER_SERVICE: Duration = Duration::from_micros(500);
const LONGEST_USAGE_STEP: Duration = Duration::from_secs(2);
/// The watch on the list of services slows down by one step of its pace for this many. The one on
/// all checks never does: it must see an instance leave within its `shutdown_delay`.
const SERVICES_PER_STEP: usize = 1000;
const DIAGNOSIS_STEP: Duration = Duration::from_millis(500);
const FAILURES_TO_LIST: u32 = 3;

enum Answer {
    Catalog(Box<Cursor>, Result<Catalog, Error>),
    Checks(Box<Cursor>, Result<AllChecks, Error>),
    Service(Arc<str>, Box<Cursor>, Result<Vec<Entry>, Error>),
    Audit(Result<Audit, Error>),
}

pub(super) struct Follower {
    client: Arc<Client>,
    publisher: Publisher,
    selector: watch::Receiver<Selector>,
    usage: Usage,
    reads: JoinSet<Answer>,
    services: Roster,
    catalog: Option<Catalog>,
    auditing: Auditing,
    /// Whether an audit has passed yet. Services are read only after that.
    audited: bool,
    /// While the catalog cannot be read, nothing else is tried.
    failure: Option<Error>,
    /// `None` while a read has it.
    checks: Option<Box<Cursor>>,
}

impl Follower {
    pub fn new(
        client: Arc<Client>,
        mut publisher: Publisher,
        saved: &Saved,
        selector: watch::Receiver<Selector>,
        usage: Usage,
    ) -> Self {
        let checks = client.url(["health", "state", "any"]);
        let checks = Cursor::new(checks, Pace::new(Duration::from_secs(1), 2));
        let mut services = Roster::default();
        (saved.services.iter())
            .filter_map(|(key, instances)| Service::saved(&client, key, instances))
            .for_each(|service| services.insert(service));
        publisher.expect_saved(services.iter().map(|s| s.key.to_string()).collect());
        Self {
            client,
            publisher,
            selector,
            usage,
            reads: JoinSet::new(),
            services,
            catalog: None,
            auditing: Auditing::new(saved.bookmark(BOOKMARK)),
            audited: false,
            failure: None,
            checks: Some(Box::new(checks)),
        }
    }

    pub async fn run(mut self) {
        let url = self.client.url(["catalog", "services"]);
        let pace = Pace::new(Duration::from_millis(100), 3);
        self.read_catalog(Box::new(Cursor::new(url, pace)));
        let [mut next_usage, mut next_sweep, mut next_diagnosis] = [Instant::now(); 3];
        loop {
            let crowded = self.slots().crowded() && self.publisher.is_loaded();
            let used = async {
                sleep_until(next_usage).await;
                self.usage.marked().await;
            };
            let audit_due = self.auditing.due();
            tokio::select! {
                Some(Ok(answer)) = self.reads.join_next() => self.accept(answer),
                Ok(()) = self.selector.changed() => self.select_again(),
                () = self.publisher.policy_progress() => {}
                () = sleep_until(audit_due.unwrap_or(next_diagnosis)), if audit_due.is_some() => {}
                () = used, if crowded => {
                    let step = USAGE_STEP_PER_SERVICE.mul_f64(self.note_usage() as f64);
                    next_usage = Instant::now() + step.clamp(USAGE_STEP, LONGEST_USAGE_STEP);
                }
                () = sleep_until(next_sweep), if crowded => {
                    self.sweep();
                    next_sweep = (next_sweep + self.slots().sweep_step()).max(Instant::now());
                }
                () = sleep_until(next_diagnosis) => {
                    self.diagnose();
                    if !self.slots().crowded() {
                        // Uses that other datacenters' followers pass on would pile up.
                        self.note_usage();
                    }
                    next_diagnosis = Instant::now() + DIAGNOSIS_STEP;
                }
            }
            while let Some(Ok(answer)) = self.reads.try_join_next() {
                self.accept(answer);
            }
            if self.auditing.due().is_some_and(|due| due <= Instant::now()) {
                self.begin_audit();
            }
            let failure = self.failure.as_ref().map(Error::to_string);
            (self.publisher).flush(failure.or_else(|| self.auditing.silence()));
            if self.failure.is_none() && self.audited {
                self.schedule();
            }
        }
    }

    fn accept(&mut self, answer: Answer) {
        match answer {
            Answer::Catalog(mut cursor, catalog) => {
                cursor.pace_by_size(catalog.as_ref().map_or(0, Catalog::len), SERVICES_PER_STEP);
                if cursor.era() == self.client.era() {
                    self.accept_catalog(cursor.index().unwrap_or_default(), catalog);
                }
                self.read_catalog(cursor);
            }
            Answer::Checks(cursor, checks) => {
                self.accept_checks(&cursor, checks);
                self.checks = Some(cursor);
            }
            Answer::Service(key, cursor, entries) => self.accept_service(key, cursor, entries),
            Answer::Audit(audit) => self.accept_audit(audit),
        }
    }

    fn accept_catalog(&mut self, index: u64, catalog: Result<Catalog, Error>) {
        let catalog = match catalog {
            Ok(catalog) => catalog,
            Err(error) => return self.fail(error),
        };
        match index < self.auditing.history.index {
            true => self.auditing.request(),
            false => self.auditing.history.index = index,
        }
        let old = self.catalog.take().unwrap_or_default();
        let changed = catalog.changes_since(&old);
        let tags = |service: &&str| (self.client.service_key(service), catalog.tags(service));
        self.publisher.list_tags(changed.iter().map(tags).collect());
        // A service stays followed whatever its tags become: at a promotion, a canary with no
        // route of its own may be all that is left.
        for name in &changed {
            self.services
                .update(&self.client.service_key(name), |service| {
                    service.listed = catalog.lists(name);
                    service.suspect();
                });
        }
        self.select(&catalog, changed);
        self.catalog = Some(catalog);
    }

    fn select_again(&mut self) {
        if let Some(catalog) = self.catalog.take() {
            self.select(&catalog, catalog.services());
            self.catalog = Some(catalog);
        }
    }

    /// Begins to follow those of `services` that the selector wants.
    fn select<'a>(&mut self, catalog: &Catalog, services: impl IntoIterator<Item = &'a str>) {
        let mut added = Vec::new();
        for service in services {
            let key = self.client.service_key(service);
            if let Some(name) = catalog.name(service)
                && self.services.get(&key).is_none()
                && self.selector.borrow().selects(&key, &catalog.tags(service))
            {
                let mut service = Service::new(&self.client, name);
                service.listed = true;
                self.services.insert(service);
                added.push(key);
            }
        }
        self.publisher.expect(added);
    }

    fn accept_checks(&mut self, cursor: &Cursor, checks: Result<AllChecks, Error>) {
        let failure = (checks.as_ref().err())
            .filter(|_| cursor.failures() >= FAILURES_TO_LIST)
            .map(|error| format!("services without a watch follow by the sweep alone: {error}"));
        self.publisher.set_problem("consul-checks", failure);
        let Ok(checks) = checks else { return };
        self.services.update_all(|service| {
            if !checks.agree_with(&service.name, &service.fingerprint) {
                service.suspect();
            }
        });
    }

    fn accept_service(
        &mut self,
        key: Arc<str>,
        cursor: Box<Cursor>,
        entries: Result<Vec<Entry>, Error>,
    ) {
        let Some(service) = self.services.get(&key) else {
            return;
        };
        match entries {
            Ok(_) if self.failure.is_some() => self.read_again(&key, cursor),
            Ok(entries) => {
                let reading = Reading::new(entries, &service.proven);
                if service.needs_audit(&reading, cursor.index().unwrap_or_default()) {
                    (self.services).update(&key, |service| service.activity = Activity::Parked);
                    self.auditing.parked.push(Parked {
                        key,
                        cursor,
                        reading,
                    });
                } else {
                    self.accept_reading(&key, cursor, reading);
                }
            }
            Err(error) => {
                if cursor.failures() >= FAILURES_TO_LIST {
                    self.publisher.unreadable(&key, error.to_string());
                }
                self.read_again(&key, cursor);
            }
        }
    }

    fn accept_reading(&mut self, key: &str, cursor: Box<Cursor>, mut reading: Reading) {
        if cursor.era() != self.client.era() {
            return self.read_again(key, cursor);
        }
        let accept = |service: &mut Service| {
            service.note(&mut reading, cursor.index().unwrap_or_default());
            service.activity = Activity::Idle(cursor);
            service.is_gone()
        };
        let Some(is_gone) = self.services.update(key, accept) else {
            return;
        };
        self.publisher.read(key, reading);
        if is_gone {
            self.services.remove(key);
            self.publisher.forget(key);
        }
    }

    /// Returns how many services were used.
    fn note_usage(&mut self) -> usize {
        let (used, now) = (self.usage.take(), Instant::now());
        for key in &used {
            self.services.update(key, |service| {
                if !service.heat.in_use(now) {
                    service.suspect();
                }
                service.heat.add_use(now);
            });
        }
        used.len()
    }

    /// Finds what no hint shows: a new port or address, and any change to an instance with no check.
    fn sweep(&mut self) {
        if let Some(oldest) = self.services.next_to_sweep() {
            self.services.update(&oldest, Service::suspect);
        }
    }

    fn slots(&self) -> Slots {
        Slots {
            total: self.client.watch_slots(),
            services: self.services.len(),
        }
    }

    /// Fetches stale services and watches fresh ones, the most used first.
    fn schedule(&mut self) {
        let (slots, now) = (self.slots(), Instant::now());
        let wait = if slots.crowded() { SHORT_WAIT } else { WAIT };
        while self.services.fetching() < self.client.fetch_slots()
            && let Some(key) = self.services.next_to_fetch()
        {
            self.read_service(key, Activity::Fetching, wait);
        }
        while let Some((heat, key)) = self.services.next_to_watch()
            && slots.admit(heat.at(now), self.services.watching())
        {
            self.read_service(key, Activity::Watching, wait);
        }
        if slots.crowded() && self.publisher.is_loaded() {
            self.read_checks();
        } else if let Some(checks) = &mut self.checks {
            checks.rewind();
        }
    }

    fn read_service(&mut self, key: Arc<str>, activity: Activity, wait: Duration) {
        let begun = self
            .services
            .update(&key, |service| service.begin(activity));
        let Some(mut cursor) = begun.flatten() else {
            return;
        };
        let client = self.client.clone();
        self.reads.spawn(async move {
            let entries = cursor.next(&client, wait).await;
            Answer::Service(key, cursor, entries)
        });
    }

    fn read_catalog(&mut self, mut cursor: Box<Cursor>) {
        let client = self.client.clone();
        self.reads.spawn(async move {
            let catalog = cursor.next(&client, SHORT_WAIT).await;
            Answer::Catalog(cursor, catalog)
        });
    }

    fn read_checks(&mut self) {
        let Some(mut cursor) = self.checks.take() else {
            return;
        };
        let client = self.client.clone();
        self.reads.spawn(async move {
            let checks = cursor.next(&client, WAIT).await;
            Answer::Checks(cursor, checks)
        });
    }

    fn diagnose(&self) {
        if !self.slots().crowded() {
            self.publisher.set_problem("consul-checks", None);
        }
        let catalog = self.catalog.as_ref().filter(|_| self.failure.is_none());
        let hidden = catalog.and_then(diagnosis::hidden_services);
        self.publisher.set_problem("consul-no-services", hidden);
        let hidden = diagnosis::hidden_instances(&self.services).filter(|_| self.failure.is_none());
        self.publisher.set_problem("consul-no-instances", hidden);
        (self.publisher).set_problem("consul-slower", diagnosis::slower(self.slots()));
    }
}
