//! Decides which services to read from Consul, and when.
//!
//! One task owns all the state. Each read is a short task that returns its cursor with the answer,
//! and after each batch of answers [`Follower::schedule`] starts the reads that are due.
//!
//! The catalog and the list of all checks only hint at what changed. Instances always come from
//! a service's own health endpoint.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::checks::{AllChecks, Check};
use super::client::{Client, Error};
use super::cursor::Cursor;
use super::diagnosis;
use super::entries::Reading;
use super::publisher::Publisher;
use super::service::{Activity, Service};
use super::slots::Slots;
use crate::backoff::Pace;
use crate::{Selector, Usage};

const WAIT: Duration = Duration::from_secs(30);
/// For the catalog, whose silence shows that Consul hangs, and for watches that others queue for.
const SHORT_WAIT: Duration = Duration::from_secs(10);
const USAGE_STEP: Duration = Duration::from_millis(25);
const DIAGNOSIS_STEP: Duration = Duration::from_millis(500);
const FAILURES_TO_LIST: u32 = 3;

/// Tags by service name.
type Catalog = BTreeMap<String, Option<Vec<String>>>;

enum Answer {
    Catalog(Box<Cursor>, Result<Catalog, Error>),
    Checks(Box<Cursor>, Result<AllChecks, Error>),
    Service(String, Box<Cursor>, Result<Reading, Error>),
}

pub(super) struct Follower {
    client: Arc<Client>,
    publisher: Publisher,
    selector: watch::Receiver<Selector>,
    usage: Usage,
    reads: JoinSet<Answer>,
    services: BTreeMap<String, Service>,
    catalog: Option<Catalog>,
    catalog_index: Option<u64>,
    /// While the catalog cannot be read, nothing else is tried.
    failure: Option<Error>,
    /// `None` while a read has it.
    checks: Option<Box<Cursor>>,
}

impl Follower {
    pub fn new(
        client: Arc<Client>,
        publisher: Publisher,
        selector: watch::Receiver<Selector>,
        usage: Usage,
    ) -> Self {
        let checks = client.url(["health", "state", "any"]);
        let checks = Cursor::new(checks, Pace::new(Duration::from_secs(1), 2));
        Self {
            client,
            publisher,
            selector,
            usage,
            reads: JoinSet::new(),
            services: BTreeMap::new(),
            catalog: None,
            catalog_index: None,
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
            tokio::select! {
                Some(Ok(answer)) = self.reads.join_next() => self.accept(answer),
                Ok(()) = self.selector.changed() => self.apply_catalog(),
                () = self.publisher.policy_progress() => {}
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
                    next_diagnosis = Instant::now() + DIAGNOSIS_STEP;
                }
            }
            while let Some(Ok(answer)) = self.reads.try_join_next() {
                self.accept(answer);
            }
            (self.publisher).flush(self.failure.as_ref().map(Error::to_string));
            if self.failure.is_none() {
                self.schedule();
            }
        }
    }

    fn accept(&mut self, answer: Answer) {
        match answer {
            Answer::Catalog(cursor, catalog) => {
                self.accept_catalog(cursor.index(), catalog);
                self.read_catalog(cursor);
            }
            Answer::Checks(cursor, checks) => {
                self.accept_checks(&cursor, checks);
                self.checks = Some(cursor);
            }
            Answer::Service(key, cursor, reading) => self.accept_service(&key, cursor, reading),
        }
    }

    fn accept_catalog(&mut self, index: Option<u64>, catalog: Result<Catalog, Error>) {
        let index_fell = index < std::mem::replace(&mut self.catalog_index, index);
        match catalog {
            Ok(catalog) => {
                let recovered = self.failure.take().is_some();
                if recovered {
                    tracing::info!("Consul answers again");
                }
                if recovered || index_fell {
                    (self.services.values_mut()).for_each(|service| service.stale = true);
                }
                if self.catalog.as_ref() != Some(&catalog) {
                    self.catalog = Some(catalog);
                    self.apply_catalog();
                }
            }
            Err(error) => {
                if self.failure.is_none() {
                    tracing::warn!("{error}; the last good state stands");
                }
                self.failure = Some(error);
            }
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

    fn accept_service(&mut self, key: &str, cursor: Box<Cursor>, reading: Result<Reading, Error>) {
        let Some(service) = self.services.get_mut(key) else {
            return;
        };
        match reading {
            Ok(mut reading) => {
                service.read_at = Instant::now();
                let empty_since = service.empty_since.unwrap_or(service.read_at);
                service.empty_since = reading.is_empty().then_some(empty_since);
                service.fingerprint = std::mem::take(&mut reading.fingerprint);
                self.publisher.read(key, reading);
            }
            Err(error) => {
                service.stale = true;
                if cursor.failures() >= FAILURES_TO_LIST {
                    self.publisher.unreadable(key, error.to_string());
                }
            }
        }
        service.activity = Activity::Idle(cursor);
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
                let reading = cursor.next(&client, wait).await.map(Reading::new);
                Answer::Service(key, cursor, reading)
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
        let hidden = diagnosis::hidden_instances(&self.services).filter(|_| self.failure.is_none());
        self.publisher.set_problem("consul-no-instances", hidden);
        (self.publisher).set_problem("consul-slower", diagnosis::slower(self.slots()));
    }
}
