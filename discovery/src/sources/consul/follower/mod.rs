//! Decides which services to read from Consul, and when.
//!
//! One task owns all the state, and each read is a short task that returns its result. The catalog
//! and the list of all checks only hint at changes: instances come from a service's own health
//! endpoint ([`reads`]). A response that drops instances may need an audit first ([`audits`]), and
//! a request does not go out on a snapshot that is too old ([`leases`]). A service that asks for
//! Consul Connect has its sidecars read too ([`mesh`]).

mod audits;
mod leases;
mod mesh;
mod reads;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::ConnectSelector;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::audits::AuditState;
use self::leases::Leases;
use self::reads::{FetchStart, ReadOutcome, WatchStart};
use super::audit::{Audit, BOOKMARK};
use super::catalog::Catalog;
use super::checks::AllChecks;
use super::client::Client;
use super::cursor::Cursor;
use super::diagnosis;
use super::publisher::Publisher;
use super::service::Service;
use super::sidecars::MeshService;
use super::slots::WatchSlots;
use super::watch_queue::WatchQueue;
use crate::api::ApiError;
use crate::api::backoff::TokenBucket;
use crate::feed::{SavedCatalog, Usage};
use crate::model::Selector;

const WATCH_WAIT: Duration = Duration::from_secs(30);
/// The wait of the catalog's watch, whose index shows a reset, and of service watches while other
/// services queue for a slot.
const SHORT_WATCH_WAIT: Duration = Duration::from_secs(10);
const MIN_USAGE_INTERVAL: Duration = Duration::from_millis(25);
/// Recording a use costs about a microsecond, which must not be added to every request. So usage is
/// read less often as more services are in use.
const USAGE_INTERVAL_PER_SERVICE: Duration = Duration::from_micros(500);
const MAX_USAGE_INTERVAL: Duration = Duration::from_secs(2);
/// Each 1,000 services add one interval between reads of the service list. Reads of checks never
/// slow down: they must see an instance leave within its `shutdown_delay`.
const SERVICES_PER_TOKEN: usize = 1000;
const DIAGNOSIS_INTERVAL: Duration = Duration::from_millis(500);
const FAILURES_BEFORE_PROBLEM: u32 = 3;

/// The result of one of the follower's read tasks.
enum ReadResult {
    Catalog(Box<Cursor>, Result<Catalog, ApiError>),
    Checks(Box<Cursor>, Result<AllChecks, ApiError>),
    Fetch(FetchStart, ReadOutcome),
    Watch(WatchStart, ReadOutcome),
    Audit(Result<Audit, ApiError>),
}

/// The state of the task that follows one datacenter.
pub(super) struct Follower {
    client: Arc<Client>,
    publisher: Publisher,
    selector: watch::Receiver<Selector>,
    connect_selector: watch::Receiver<ConnectSelector>,
    /// The services whose sidecars are followed, by key.
    mesh: HashMap<String, MeshService>,
    usage: Usage,
    reads: JoinSet<ReadResult>,
    services: WatchQueue,
    /// Includes the watches that no service waits for any more.
    watches_running: usize,
    watches_begun: u64,
    leases: Leases,
    catalog: Option<Catalog>,
    catalog_index: u64,
    audit_state: AuditState,
    /// Whether an audit has passed yet. Services are read only after that.
    audited: bool,
    /// Why the catalog cannot be read. While this is set, no service is read.
    failure: Option<ApiError>,
    /// The cursor on all health checks. `None` while a read task has it.
    checks: Option<Box<Cursor>>,
}

impl Follower {
    pub fn new(
        client: Arc<Client>,
        mut publisher: Publisher,
        saved: &SavedCatalog,
        selector: watch::Receiver<Selector>,
        usage: Usage,
    ) -> Self {
        let checks = client.url(["health", "state", "any"]);
        let checks = Cursor::new(
            "health checks",
            checks,
            TokenBucket::new(Duration::from_secs(1), 2),
        );
        let mut services = WatchQueue::default();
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
        let mut follower = Self {
            connect_selector: client.connect_selector(),
            mesh: HashMap::new(),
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
            audit_state: AuditState::new(saved.bookmark(BOOKMARK)),
            audited: false,
            failure: None,
            checks: Some(Box::new(checks)),
        };
        for (key, instances) in &saved.services {
            follower.follow_sidecars_if_asked(key, &Vec::from_iter(instances));
        }
        follower
    }

    pub async fn run(mut self) {
        self.read_catalog(Box::new(self.catalog_cursor()));
        let [mut next_usage, mut next_sweep, mut next_diagnosis] = [Instant::now(); 3];
        loop {
            let is_crowded = self.slots().is_crowded() && self.publisher.is_loaded();
            let used = async {
                sleep_until(next_usage).await;
                self.usage.marked().await;
            };
            let audit_due = self.audit_state.due();
            tokio::select! {
                Some(Ok(result)) = self.reads.join_next() => self.accept(result),
                Some(signal) = self.leases.signals.recv() => self.on_refresh_signal(signal),
                Ok(()) = self.selector.changed() => self.select_again(),
                Ok(()) = self.connect_selector.changed() => self.select_mesh_again(),
                () = self.publisher.policy_progress() => {}
                () = sleep_until(audit_due.unwrap_or(next_diagnosis)), if audit_due.is_some() => {}
                () = used, if is_crowded => {
                    let used = self.record_usage();
                    next_usage = Instant::now() + usage_interval(used);
                }
                () = sleep_until(next_sweep), if self.publisher.is_loaded() => {
                    self.sweep();
                    let interval = self.slots().sweep_interval(self.leases.watches_lag);
                    next_sweep = (next_sweep + interval).max(Instant::now());
                }
                () = sleep_until(next_diagnosis) => {
                    self.check_watches();
                    self.review_leases();
                    self.diagnose();
                    if !is_crowded {
                        self.record_usage();
                    }
                    next_diagnosis = Instant::now() + DIAGNOSIS_INTERVAL;
                }
            }
            self.finish_turn();
        }
    }

    fn catalog_cursor(&self) -> Cursor {
        let url = self.client.url(["catalog", "services"]);
        let rate_limit = TokenBucket::new(Duration::from_millis(100), 3);
        // No node has this metadata, so the response is empty, but it has the catalog's index.
        let mut probe = url.clone();
        probe
            .query_pairs_mut()
            .append_pair("node-meta", "tagway-index-probe:none");
        Cursor::new("the list of services", url, rate_limit).with_probe(probe)
    }

    /// Accepts every other result that is ready, starts the reads that are due, and publishes.
    fn finish_turn(&mut self) {
        while let Some(Ok(result)) = self.reads.try_join_next() {
            self.accept(result);
        }
        if self
            .audit_state
            .due()
            .is_some_and(|due| due <= Instant::now())
        {
            self.begin_audit();
        }
        if self.failure.is_none() && self.audited {
            self.schedule();
        }
        self.renew_leases();
        self.publisher.stale_reason = self.client.reads_stale().then_some(diagnosis::NO_LEADER);
        let failure = self.failure.as_ref().map(ApiError::to_string);
        self.publisher
            .flush(failure.or_else(|| self.audit_state.unresponsive_message()));
    }

    fn accept(&mut self, result: ReadResult) {
        match result {
            ReadResult::Catalog(mut cursor, catalog) => {
                cursor.scale_cost_by_size(
                    catalog.as_ref().map_or(0, Catalog::len),
                    SERVICES_PER_TOKEN,
                );
                if cursor.epoch() == self.client.epoch() {
                    self.accept_catalog(cursor.index().unwrap_or_default(), catalog);
                }
                self.read_catalog(cursor);
            }
            ReadResult::Checks(cursor, checks) => {
                self.accept_checks(&cursor, checks);
                self.checks = Some(cursor);
            }
            ReadResult::Fetch(start, outcome) => self.accept_fetch(start, outcome),
            ReadResult::Watch(start, outcome) => self.accept_watch(start, outcome),
            ReadResult::Audit(audit) => self.accept_audit(audit),
        }
    }

    /// Marks the services that changed in the catalog as stale, and follows the new ones that are
    /// selected.
    fn accept_catalog(&mut self, index: u64, catalog: Result<Catalog, ApiError>) {
        let catalog = match catalog {
            Ok(catalog) => catalog,
            Err(error) => return self.fail(error),
        };
        if index < self.audit_state.history.index {
            self.audit_state.request();
        } else {
            self.audit_state.history.index = index;
        }
        self.catalog_index = index;
        let old = self.catalog.take().unwrap_or_default();
        let changed = catalog.changes_since(&old);
        let tags = |service: &&str| (self.client.service_key(service), catalog.tags(service));
        self.publisher
            .record_tags(changed.iter().map(tags).collect());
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

    /// Marks as stale each service whose checks differ from those of its last snapshot.
    fn accept_checks(&mut self, cursor: &Cursor, checks: Result<AllChecks, ApiError>) {
        let failure = match &checks {
            Err(error) if cursor.failures() >= FAILURES_BEFORE_PROBLEM => Some(format!(
                "services without a watch follow by the sweep alone: {error}"
            )),
            _ => None,
        };
        self.publisher.set_problem("consul-checks", failure);
        let Ok(checks) = checks else { return };
        self.services.update_all(|service| {
            if !checks.agree_with(&service.name, &service.fingerprint) {
                service.stale = true;
            }
        });
    }

    /// Raises the score of each service that requests have used, and has it fetched if its snapshot
    /// is due for verification. Returns how many services were used.
    fn record_usage(&mut self) -> usize {
        let (used, now) = (self.usage.take(), Instant::now());
        let in_mesh = used.iter().filter(|key| self.mesh.contains_key(*key));
        let sidecars: Vec<_> = in_mesh.map(|key| mesh::sidecars_key(key)).collect();
        for key in used.iter().chain(&sidecars) {
            self.services.update(key, |service| {
                // A watch is checked on for as long as its service is in use.
                let needs_check = service.is_watched() || !service.usage_score.in_use(now);
                let is_due = now - service.read_at >= self.leases.verify_interval;
                if needs_check && is_due && !service.is_being_read() {
                    service.stale = true;
                }
                service.usage_score.add_use(now);
            });
        }
        used.len()
    }

    /// Has the service that was read longest ago fetched again. This finds what no hint shows: a
    /// new port or address, any change to an instance with no check, and whatever a watch has
    /// missed.
    fn sweep(&mut self) {
        if let Some(oldest) = self.services.next_to_sweep() {
            self.services
                .update(&oldest, |service| service.stale = true);
        }
    }

    fn slots(&self) -> WatchSlots {
        WatchSlots {
            total: self.client.watch_slots(),
            services: self.services.len(),
        }
    }

    /// Fetches stale services and watches fresh ones, the most used first.
    fn schedule(&mut self) {
        let (slots, now) = (self.slots(), Instant::now());
        let wait = if slots.is_crowded() {
            SHORT_WATCH_WAIT
        } else {
            WATCH_WAIT
        };
        while self.services.fetching() < self.client.fetch_slots()
            && let Some(key) = self.services.next_to_fetch()
        {
            self.begin_fetch(key);
        }
        while let Some((usage_score, key)) = self.services.next_to_watch()
            && slots.admit(usage_score.at(now), self.watches_running)
            && self.client.ramp_allows(self.watches_running)
        {
            self.begin_watch(key, wait);
        }
        if (slots.is_crowded() || self.leases.watches_lag) && self.publisher.is_loaded() {
            self.read_checks();
        } else if let Some(checks) = &mut self.checks {
            checks.rewind();
        }
    }

    fn read_catalog(&mut self, mut cursor: Box<Cursor>) {
        let client = self.client.clone();
        self.reads.spawn(async move {
            let catalog = cursor.next(&client, SHORT_WATCH_WAIT).await;
            ReadResult::Catalog(cursor, catalog)
        });
    }

    fn read_checks(&mut self) {
        let Some(mut cursor) = self.checks.take() else {
            return;
        };
        let client = self.client.clone();
        self.reads.spawn(async move {
            let checks = cursor.next(&client, WATCH_WAIT).await;
            ReadResult::Checks(cursor, checks)
        });
    }

    /// Lists or withdraws the problems from [`diagnosis`].
    fn diagnose(&self) {
        if !self.slots().is_crowded() {
            self.publisher.set_problem("consul-checks", None);
        }
        let mut hidden_services = None;
        let mut hidden_instances = None;
        if self.failure.is_none() {
            hidden_services = self.catalog.as_ref().and_then(diagnosis::hidden_services);
            hidden_instances = diagnosis::hidden_instances(&self.services);
        }
        self.publisher
            .set_problem("consul-no-services", hidden_services);
        self.publisher
            .set_problem("consul-no-instances", hidden_instances);
        self.publisher
            .set_problem("consul-slower", diagnosis::too_few_watches(self.slots()));
        let lagging = diagnosis::lagging(&self.client, &self.leases.unconfirmed);
        self.publisher.set_problem("source-lagging", lagging);
    }
}

/// The time until usage is next read, after `used` services were found in use.
fn usage_interval(used: usize) -> Duration {
    USAGE_INTERVAL_PER_SERVICE
        .mul_f64(used as f64)
        .clamp(MIN_USAGE_INTERVAL, MAX_USAGE_INTERVAL)
}
