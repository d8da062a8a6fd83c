//! The task that follows Nomad's services and allocations.
//!
//! The task opens the event streams, lists everything, and then applies events, audit repairs and
//! check results as they come. After any error it starts over with a new list.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::access::Access;
use super::audit::{Audit, AuditProgress};
use super::catalog::{Catalog, CatalogChanges};
use super::client::Client;
use super::health::{HealthTracker, SETUP_TIME};
use super::lag::LagMonitor;
use super::publisher::Publisher;
use super::settings::Namespaces;
use super::subscription::{Delivery, Subscription};
use super::versions::VersionReads;
use crate::api::ApiError;
use crate::api::backoff::retry_delay;
use crate::feed::{ALLOCATION_LIST_TIMEOUT, Feed, SavedCatalog};
use crate::model::{Selector, Source};

/// How long a list waits for the event streams to open.
const STREAM_OPEN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a list waits for its instances' health: the first list, and those after an error.
const FIRST_HEALTH_TIMEOUT: Duration = Duration::from_secs(3);
const LATER_HEALTH_TIMEOUT: Duration = Duration::from_millis(500);
/// An attempt that has lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(5);

pub(super) struct Follower {
    client: Arc<Client>,
    namespaces: Namespaces,
    feed: Feed,
    selector: watch::Receiver<Selector>,
    health_tracker: HealthTracker,
    publisher: Publisher,
    lag: Arc<LagMonitor>,
    health_timeout: Duration,
}

/// A full list that waits for its instances' health.
struct Unpublished {
    remembered: HashSet<String>,
    deadline: Instant,
}

impl Follower {
    pub fn new(
        client: Arc<Client>,
        namespaces: Namespaces,
        feed: &Feed,
        saved: &SavedCatalog,
        selector: watch::Receiver<Selector>,
    ) -> Self {
        // Once the feed stops waiting for the first list, a canary may serve unrecognised.
        let lag = LagMonitor::start(
            feed.problem_reporter(),
            "nomad/lag".into(),
            "Nomad's services".into(),
        );
        lag.expect_confirmation_within(ALLOCATION_LIST_TIMEOUT);
        Self {
            health_tracker: HealthTracker::new(client.clone(), saved),
            publisher: Publisher::new(feed.clone(), saved),
            lag,
            feed: feed.clone(),
            health_timeout: FIRST_HEALTH_TIMEOUT,
            client,
            namespaces,
            selector,
        }
    }

    pub async fn run(mut self) {
        let mut failures = 0;
        let mut logged = None;
        loop {
            let began = Instant::now();
            let Err(error) = self.follow().await else {
                continue;
            };
            if began.elapsed() >= STABLE_AFTER {
                failures = 0;
                logged = None;
            }
            failures += 1;
            let cause = Some(error.to_string());
            if logged != cause {
                tracing::warn!(%error, "cannot read Nomad");
                logged.clone_from(&cause);
            }
            self.lag.record_read_error(error.to_string());
            self.feed.set_failure(Source::Nomad, cause);
            self.client.renew();
            sleep(retry_delay(failures)).await;
        }
    }

    /// Returns `Ok` when the namespaces have changed, since a stream covers only those it began
    /// with.
    async fn follow(&mut self) -> Result<(), ApiError> {
        let client = self.client.clone();
        let access = Access::read(&client, &self.namespaces).await?;
        let readable = access.readable.clone();
        let mut streams = Subscription::start(client.clone(), self.namespaces.clone(), readable);
        let following = async {
            // The streams open first, because Nomad replays only its last few events and does not
            // say if some are missing. Without them, the audit keeps the list current.
            timeout(STREAM_OPEN_TIMEOUT, streams.next()).await.ok();
            loop {
                if let Err(error) = self.list_and_follow(&mut streams).await {
                    return error;
                }
            }
        };
        tokio::select! {
            biased;
            ended = access.changed(&client) => ended,
            error = following => Err(error),
        }
    }

    /// Returns `Ok` when everything must be listed again.
    async fn list_and_follow(&mut self, streams: &mut Subscription) -> Result<(), ApiError> {
        let (mut catalog, remembered) = self.list_all().await?;
        let listed = catalog.listed_indexes();
        let mut audit = Audit::start(self.client.clone(), self.namespaces.clone(), listed);
        let deadline = Instant::now() + self.health_timeout;
        let mut unpublished = Some(Unpublished {
            remembered,
            deadline,
        });
        let mut version_reads = VersionReads::default();
        loop {
            let is_ready = |list: &mut Unpublished| {
                self.health_tracker.has_tried_all() || Instant::now() >= list.deadline
            };
            if let Some(list) = unpublished.take_if(is_ready) {
                self.publisher
                    .publish_all(&catalog, &self.health_tracker, &list.remembered);
                self.feed.set_failure(Source::Nomad, None);
                self.health_timeout = LATER_HEALTH_TIMEOUT;
            }
            let (versions, allocations) = (&catalog.versions, &catalog.allocations);
            version_reads.start_due(&self.client, &self.feed, versions, allocations);
            let changed = tokio::select! {
                delivery = streams.next() => {
                    let Delivery::Events(events) = delivery else {
                        return Ok(());
                    };
                    audit.record_events(&events);
                    let touched = catalog.apply(events, &self.namespaces);
                    self.apply_update(&mut catalog, touched).await?
                }
                response = audit.next() => {
                    let delivered = if self.lag.has_fault() { None } else { streams.delivered() };
                    match audit.advance(response?, &mut catalog, delivered) {
                        AuditProgress::ListResponse => continue,
                        AuditProgress::Diverged => return Ok(()),
                        AuditProgress::Done(touched) => {
                            self.check_streams(streams, &mut audit);
                            if unpublished.is_none() {
                                self.feed.set_current(Source::Nomad);
                            }
                            self.apply_update(&mut catalog, touched).await?
                        }
                    }
                }
                changed = self.health_tracker.next(&catalog) => changed,
                Some((id, version)) = version_reads.next() => {
                    catalog.record_version(&id, version);
                    self.feed.update_allocation(&id, catalog.facts_of(&id));
                    continue;
                }
                Ok(()) = self.selector.changed() => self.select_all(&mut catalog).await?,
                () = sleep_until(deadline), if unpublished.is_some() => BTreeSet::new(),
            };
            self.feed
                .set_problem("nomad/checks", self.health_tracker.problem());
            if unpublished.is_none() {
                self.publisher
                    .publish(&catalog, &self.health_tracker, changed);
            }
        }
    }

    /// Lists everything, tells the feed of the allocations, and reads the selected services.
    /// Also returns the id of every allocation that Nomad remembers.
    async fn list_all(&mut self) -> Result<(Catalog, HashSet<String>), ApiError> {
        let (mut catalog, remembered) = Catalog::list(&self.client, &self.namespaces).await?;
        let ids = catalog.allocations.keys();
        let facts = ids.filter_map(|id| Some((id.clone(), catalog.facts_of(id)?)));
        self.feed.replace_allocations(facts.collect());
        // Canaries can be told apart from here on, however long the rest of the load takes.
        self.lag.confirm();
        self.select_all(&mut catalog).await?;
        self.lag.confirm();
        Ok((catalog, remembered))
    }

    /// Replaces streams that have missed a change, and reports on them. The audit has just ended a
    /// round, so plain reads work and any fault is the streams' own.
    fn check_streams(&self, streams: &mut Subscription, audit: &mut Audit) {
        self.lag.confirm();
        if audit.take_missed_change() && streams.delivered().is_some() {
            let error = ApiError::EventStream("has missed a change".to_owned());
            self.lag.record_fault(&error.to_string());
            streams.replace(&error);
        } else if let Some(cause) = streams.fault() {
            self.lag.record_fault(cause);
        }
    }

    /// Acts on changes to the catalog. Returns the services that may have changed.
    async fn apply_update(
        &mut self,
        catalog: &mut Catalog,
        mut touched: CatalogChanges,
    ) -> Result<BTreeSet<String>, ApiError> {
        for id in &touched.allocations {
            self.feed.update_allocation(id, catalog.facts_of(id));
        }
        self.select(catalog, &touched.services).await?;
        // An event does not say whether the tags that were listed are still there.
        let noticed = |key: &&String| self.feed.has_unread_tags(Source::Nomad, key);
        let noticed = touched.services.iter().filter(noticed).collect();
        catalog.read(&self.client, noticed).await?;
        self.feed
            .record_tags(Source::Nomad, catalog.tags(&touched.services));
        for registration in touched.deregistered {
            self.health_tracker.forget(&registration);
            touched.allocations.insert(registration.allocation);
        }
        for id in &touched.allocations {
            self.health_tracker.review_changed(catalog, id);
        }
        let registered = touched
            .services
            .iter()
            .flat_map(|key| catalog.registrations(key));
        let without_status = registered.filter(|one| self.health_tracker.of(one).is_none());
        let without_status: BTreeSet<_> = without_status.map(|one| &one.allocation).collect();
        for id in without_status {
            self.health_tracker.review(catalog, id, SETUP_TIME);
        }
        Ok(touched.services)
    }

    /// Applies the selector to every service, and returns their keys.
    async fn select_all(&mut self, catalog: &mut Catalog) -> Result<BTreeSet<String>, ApiError> {
        let keys = catalog.service_keys();
        self.select(catalog, &keys).await?;
        self.feed
            .record_all_tags(Source::Nomad, catalog.tags(&keys));
        self.health_tracker.review_all(catalog);
        Ok(keys)
    }

    async fn select(&self, catalog: &mut Catalog, keys: &BTreeSet<String>) -> Result<(), ApiError> {
        let selector = self.selector.borrow().clone();
        let was_followed = |key: &str| self.publisher.has(key);
        catalog
            .follow(&self.client, keys, &selector, was_followed)
            .await
    }
}
