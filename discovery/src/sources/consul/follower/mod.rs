//! Decides which services to read from Consul, and when.
//!
//! One task owns all the state. Each read is a short task that returns its answer, and after each
//! batch of answers [`Follower::schedule`] starts the reads that are due.
//!
//! The catalog and the list of all checks only hint at what changed. Instances always come from
//! a service's own health endpoint: see [`reads`]. Answers that drop instances may first need an
//! audit: see [`trust`]. A request does not go out on a reading that is too old: see [`leases`].

mod leases;
mod reads;
mod trust;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::leases::Leases;
use self::reads::{FetchStart, Outcome, WatchStart};
use self::trust::Auditing;
use super::audit::{Audit, BOOKMARK};
use super::catalog::Catalog;
use super::checks::AllChecks;
use super::client::Client;
use super::cursor::Cursor;
use super::diagnosis;
use super::publisher::Publisher;
use super::roster::Roster;
use super::service::Service;
use super::slots::Slots;
use crate::api::ApiError;
use crate::api::backoff::Pace;
use crate::feed::{Saved, Usage};
use crate::model::Selector;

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
    Catalog(Box<Cursor>, Result<Catalog, ApiError>),
    Checks(Box<Cursor>, Result<AllChecks, ApiError>),
    Fetch(FetchStart, Outcome),
    Watch(WatchStart, Outcome),
    Audit(Result<Audit, ApiError>),
}

pub(super) struct Follower {
    client: Arc<Client>,
    publisher: Publisher,
    selector: watch::Receiver<Selector>,
    usage: Usage,
    reads: JoinSet<Answer>,
    services: Roster,
    /// Includes the watches that no service waits for any more.
    watches_running: usize,
    watches_begun: u64,
    leases: Leases,
    catalog: Option<Catalog>,
    catalog_index: u64,
    auditing: Auditing,
    /// Whether an audit has passed yet. Services are read only after that.
    audited: bool,
    /// While the catalog cannot be read, nothing else is tried.
    failure: Option<ApiError>,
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
        let checks = Cursor::new(
            "health checks",
            checks,
            Pace::new(Duration::from_secs(1), 2),
        );
        let mut services = Roster::default();
        saved
            .services
            .iter()
            .filter_map(|(key, instances)| Service::saved(&client, &usage, key, instances))
            .for_each(|service| services.insert(service));
        publisher.expect_saved(services.iter().map(|s| s.key.to_string()).collect());
        // Saved lists get a lease that ends at once, so a request has its service read first.
        let mut leases = Leases::new();
        for service in services.iter() {
            leases.mark_changed(&service.key);
        }
        Self {
            client,
            publisher,
            selector,
            usage,
            reads: JoinSet::new(),
            services,
            watches_running: 0,
            watches_begun: 0,
            leases,
            catalog: None,
            catalog_index: 0,
            auditing: Auditing::new(saved.bookmark(BOOKMARK)),
            audited: false,
            failure: None,
            checks: Some(Box::new(checks)),
        }
    }

    pub async fn run(mut self) {
        let url = self.client.url(["catalog", "services"]);
        let pace = Pace::new(Duration::from_millis(100), 3);
        // No node has this metadata, so the answer is empty, but it has the catalog's index.
        let mut probe = url.clone();
        probe
            .query_pairs_mut()
            .append_pair("node-meta", "tagway-index-probe:none");
        let cursor = Cursor::new("the list of services", url, pace).with_probe(probe);
        self.read_catalog(Box::new(cursor));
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
                Some(demand) = self.leases.demands.recv() => self.accept_demand(demand),
                Ok(()) = self.selector.changed() => self.select_again(),
                () = self.publisher.policy_progress() => {}
                () = sleep_until(audit_due.unwrap_or(next_diagnosis)), if audit_due.is_some() => {}
                () = used, if crowded => {
                    let step = USAGE_STEP_PER_SERVICE.mul_f64(self.note_usage() as f64);
                    next_usage = Instant::now() + step.clamp(USAGE_STEP, LONGEST_USAGE_STEP);
                }
                () = sleep_until(next_sweep), if self.publisher.is_loaded() => {
                    self.sweep();
                    let step = self.slots().sweep_step(self.leases.watches_lag);
                    next_sweep = (next_sweep + step).max(Instant::now());
                }
                () = sleep_until(next_diagnosis) => {
                    self.check_watches();
                    self.review_leases();
                    self.diagnose();
                    if !crowded {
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
            if self.failure.is_none() && self.audited {
                self.schedule();
            }
            self.renew_leases();
            self.publisher.caveat = self.client.reads_stale().then_some(diagnosis::NO_LEADER);
            let failure = self.failure.as_ref().map(ApiError::to_string);
            self.publisher
                .flush(failure.or_else(|| self.auditing.silence()));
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
            Answer::Fetch(start, outcome) => self.accept_fetch(start, outcome),
            Answer::Watch(start, outcome) => self.accept_watch(start, outcome),
            Answer::Audit(audit) => self.accept_audit(audit),
        }
    }

    fn accept_catalog(&mut self, index: u64, catalog: Result<Catalog, ApiError>) {
        let catalog = match catalog {
            Ok(catalog) => catalog,
            Err(error) => return self.fail(error),
        };
        match index < self.auditing.history.index {
            true => self.auditing.request(),
            false => self.auditing.history.index = index,
        }
        self.catalog_index = index;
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
                    service.stale = true;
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
                let mut service = Service::new(&self.client, &self.usage, name);
                service.listed = true;
                self.services.insert(service);
                added.push(key);
            }
        }
        self.publisher.expect(added);
    }

    fn accept_checks(&mut self, cursor: &Cursor, checks: Result<AllChecks, ApiError>) {
        let failure = checks
            .as_ref()
            .err()
            .filter(|_| cursor.failures() >= FAILURES_TO_LIST)
            .map(|error| format!("services without a watch follow by the sweep alone: {error}"));
        self.publisher.set_problem("consul-checks", failure);
        let Ok(checks) = checks else { return };
        self.services.update_all(|service| {
            if !checks.agree_with(&service.name, &service.fingerprint) {
                service.stale = true;
            }
        });
    }

    /// Returns how many services were used.
    fn note_usage(&mut self) -> usize {
        let (used, now) = (self.usage.take(), Instant::now());
        for key in &used {
            self.services.update(key, |service| {
                // A watch is checked on for as long as its service is in use.
                let needs_check = service.is_watched() || !service.heat.in_use(now);
                let is_due = now - service.read_at >= self.leases.verify_interval;
                if needs_check && is_due && !service.is_being_read() {
                    service.stale = true;
                }
                service.heat.add_use(now);
            });
        }
        used.len()
    }

    /// Finds what no hint shows: a new port or address, any change to an instance with no check,
    /// and whatever a watch has missed.
    fn sweep(&mut self) {
        if let Some(oldest) = self.services.next_to_sweep() {
            self.services
                .update(&oldest, |service| service.stale = true);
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
            self.begin_fetch(key);
        }
        while let Some((heat, key)) = self.services.next_to_watch()
            && slots.admit(heat.at(now), self.watches_running)
            && self.client.ramp_allows(self.watches_running)
        {
            self.begin_watch(key, wait);
        }
        if (slots.crowded() || self.leases.watches_lag) && self.publisher.is_loaded() {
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
        self.publisher
            .set_problem("consul-slower", diagnosis::slower(self.slots()));
        let lagging = diagnosis::lagging(&self.client, &self.leases.unconfirmed);
        self.publisher.set_problem("source-lagging", lagging);
    }
}
