//! Decides which services to read from Consul, and when.
//!
//! One task owns all the state. Each read is a short task that returns its cursor with the answer,
//! and after each batch of answers [`Follower::schedule`] starts the reads that are due.
//!
//! The catalog and the list of all checks only hint at what changed. Instances always come from
//! a service's own health endpoint. Answers that drop instances may first need an audit: see [`trust`].

mod trust;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::trust::{Auditing, Parked};
use super::audit::{Audit, Catalog};
use super::checks::{AllChecks, Check};
use super::client::{Client, Error};
use super::cursor::Cursor;
use super::diagnosis;
use super::entries::{Entry, Reading};
use super::publisher::{BOOKMARK, Publisher};
use super::service::{Activity, Service};
use super::slots::Slots;
use crate::backoff::Pace;
use crate::feed::Saved;
use crate::{Selector, Usage};

const WAIT: Duration = Duration::from_secs(30);
/// For the catalog, whose index shows a reset, and for watches that others queue for.
const SHORT_WAIT: Duration = Duration::from_secs(10);
const USAGE_STEP: Duration = Duration::from_millis(25);
const DIAGNOSIS_STEP: Duration = Duration::from_millis(500);
const FAILURES_TO_LIST: u32 = 3;

enum Answer {
    Catalog(Box<Cursor>, Result<Catalog, Error>),
    Checks(Box<Cursor>, Result<AllChecks, Error>),
    Service(String, Box<Cursor>, Result<Vec<Entry>, Error>),
    Audit(Result<Audit, Error>),
}

pub(super) struct Follower {
    client: Arc<Client>,
    publisher: Publisher,
    selector: watch::Receiver<Selector>,
    usage: Usage,
    reads: JoinSet<Answer>,
    services: BTreeMap<String, Service>,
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
        let services: BTreeMap<_, _> = (saved.services.iter())
            .filter_map(|(key, instances)| Some((key.clone(), Service::saved(&client, instances)?)))
            .collect();
        publisher.expect_saved(services.keys().cloned().collect());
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
                Ok(()) = self.selector.changed() => self.apply_catalog(),
                () = self.publisher.policy_progress() => {}
                () = sleep_until(audit_due.unwrap_or(next_diagnosis)), if audit_due.is_some() => {}
                () = used, if crowded => {
                    self.note_usage();
                    next_usage = Instant::now() + USAGE_STEP;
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
            Answer::Catalog(cursor, catalog) => {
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
        if self.catalog.as_ref() != Some(&catalog) {
            self.catalog = Some(catalog);
            self.apply_catalog();
        }
    }

    fn apply_catalog(&mut self) {
        let Some(catalog) = &self.catalog else {
            return;
        };
        // Names that differ only in letter case are one service.
        let mut listed = BTreeMap::<String, (&str, Vec<String>)>::new();
        for (name, tags) in catalog {
            let key = self.client.service_key(name);
            let (_, all_tags) = listed.entry(key).or_insert((name, Vec::new()));
            all_tags.extend(tags.iter().flatten().cloned());
            all_tags.sort_unstable();
        }
        let tags = (listed.iter()).map(|(key, (_, tags))| (key.clone(), tags.clone()));
        self.publisher.list_tags(tags.collect());
        let mut added = Vec::new();
        for (key, (name, tags)) in &listed {
            if !self.services.contains_key(key) && self.selector.borrow().selects(key, tags) {
                (self.services).insert(key.clone(), Service::new(&self.client, name));
                added.push(key.clone());
            }
        }
        self.publisher.expect(added);
        // A service stays followed whatever its tags become: at a promotion, a canary with no
        // route of its own may be all that is left.
        for (key, service) in &mut self.services {
            let tags = listed.remove(key).map(|(_, tags)| tags);
            if service.tags != tags {
                service.tags = tags;
                service.suspect();
            }
        }
    }

    fn accept_checks(&mut self, cursor: &Cursor, checks: Result<AllChecks, Error>) {
        let failure = (checks.as_ref().err())
            .filter(|_| cursor.failures() >= FAILURES_TO_LIST)
            .map(|error| format!("services without a watch follow by the sweep alone: {error}"));
        self.publisher.set_problem("consul-checks", failure);
        let Ok(checks) = checks else { return };
        for (key, service) in &mut self.services {
            if !checks.agree_with(key, &service.fingerprint) {
                service.suspect();
            }
        }
    }

    fn accept_service(
        &mut self,
        key: String,
        cursor: Box<Cursor>,
        entries: Result<Vec<Entry>, Error>,
    ) {
        let Some(service) = self.services.get_mut(&key) else {
            return;
        };
        match entries {
            Ok(_) if self.failure.is_some() => self.read_again(&key, cursor),
            Ok(entries) => {
                let reading = Reading::new(entries, &service.proven);
                if service.needs_audit(&reading, cursor.index().unwrap_or_default()) {
                    service.activity = Activity::Parked;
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
        let Some(service) = self.services.get_mut(key) else {
            return;
        };
        service.note(&mut reading, cursor.index().unwrap_or_default());
        service.activity = Activity::Idle(cursor);
        self.publisher.read(key, reading);
        if service.is_gone() {
            self.services.remove(key);
            self.publisher.forget(key);
        }
    }

    fn note_usage(&mut self) {
        let now = Instant::now();
        for key in self.usage.take() {
            if let Some(service) = self.services.get_mut(&key) {
                if !service.heat.in_use(now) {
                    service.suspect();
                }
                service.heat.add_use(now);
            }
        }
    }

    /// Finds what no hint shows: a new port or address, and any change to an instance with no check.
    fn sweep(&mut self) {
        let resting = (self.services.values_mut()).filter(|s| s.is_idle() && !s.stale);
        if let Some(oldest) = resting.min_by_key(|service| service.read_at) {
            oldest.stale = true;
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
        let (mut fetching, mut watching, mut idle) = (0, 0, Vec::new());
        for (key, service) in &mut self.services {
            match service.activity {
                Activity::Fetching => fetching += 1,
                Activity::Watching => watching += 1,
                Activity::Parked => {}
                Activity::Idle(_) => {
                    let heat = service.heat.at(now);
                    if service.stale || slots.admit(heat, 0) {
                        idle.push((heat, key, service));
                    }
                }
            }
        }
        idle.sort_by(|a, b| b.0.total_cmp(&a.0));
        let wait = if slots.crowded() { SHORT_WAIT } else { WAIT };
        for (heat, key, service) in idle {
            let cursor = if service.stale && fetching < self.client.fetch_slots() {
                fetching += 1;
                service.begin(Activity::Fetching)
            } else if !service.stale && slots.admit(heat, watching) {
                watching += 1;
                service.begin(Activity::Watching)
            } else {
                None
            };
            let Some(mut cursor) = cursor else { continue };
            if std::mem::take(&mut service.stale) {
                cursor.rewind();
            }
            let (client, key) = (self.client.clone(), key.clone());
            self.reads.spawn(async move {
                let entries = cursor.next(&client, wait).await;
                Answer::Service(key, cursor, entries)
            });
        }
        if slots.crowded() && self.publisher.is_loaded() {
            self.read_checks();
        } else if let Some(checks) = &mut self.checks {
            checks.rewind();
        }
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
            let checks = cursor.next::<Vec<Check>>(&client, WAIT).await;
            let checks = checks.map(|all| AllChecks::new(&all, |name| client.service_key(name)));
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
