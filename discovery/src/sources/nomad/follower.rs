//! Lists what Nomad has, follows its events, and starts over after any break.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::access::Access;
use super::audit::{Audit, Progress};
use super::catalog::{Catalog, Touched};
use super::client::Client;
use super::health::{SETUP_TIME, Verdicts};
use super::lag::Lag;
use super::publisher::Publisher;
use super::settings::Namespaces;
use super::subscription::{Delivery, Subscription};
use crate::api::ApiError;
use crate::api::backoff::pause_after;
use crate::feed::{Feed, Saved, WAIT_FOR_FIRST_LIST};
use crate::model::{Selector, Source};

/// How long a list waits for the event streams to open.
const WAIT_FOR_STREAMS: Duration = Duration::from_secs(1);
/// How long a list waits for its verdicts: the first list, and those after a break.
const FIRST_VERDICTS: Duration = Duration::from_secs(3);
const LATER_VERDICTS: Duration = Duration::from_millis(500);
/// An attempt that has lasted this long was no failure.
const STEADY: Duration = Duration::from_secs(5);

pub(super) struct Follower {
    client: Arc<Client>,
    namespaces: Namespaces,
    feed: Feed,
    selector: watch::Receiver<Selector>,
    verdicts: Verdicts,
    publisher: Publisher,
    lag: Arc<Lag>,
    patience: Duration,
}

/// A full list that waits for its verdicts.
struct Unpublished {
    remembered: HashSet<String>,
    deadline: Instant,
}

impl Follower {
    pub fn new(
        client: Arc<Client>,
        namespaces: Namespaces,
        feed: &Feed,
        saved: &Saved,
        selector: watch::Receiver<Selector>,
    ) -> Self {
        // Once the feed stops waiting for the first list, a canary may serve unrecognised.
        let lag = Lag::start(
            feed.problem_reporter(),
            "nomad/lag".into(),
            "Nomad's services".into(),
        );
        lag.expect_confirmation_within(WAIT_FOR_FIRST_LIST);
        Self {
            verdicts: Verdicts::new(client.clone(), saved),
            publisher: Publisher::new(feed.clone(), saved),
            lag,
            feed: feed.clone(),
            patience: FIRST_VERDICTS,
            client,
            namespaces,
            selector,
        }
    }

    pub async fn run(mut self) {
        let (mut failures, mut logged) = (0, None);
        loop {
            let began = Instant::now();
            let Err(error) = self.follow().await else {
                continue;
            };
            if began.elapsed() >= STEADY {
                (failures, logged) = (0, None);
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
            sleep(pause_after(failures)).await;
        }
    }

    /// Returns `Ok` when the namespaces have changed, since a stream covers only those it began with.
    async fn follow(&mut self) -> Result<(), ApiError> {
        let client = self.client.clone();
        let access = Access::read(&client, &self.namespaces).await?;
        let readable = access.readable.clone();
        let mut streams = Subscription::start(client.clone(), self.namespaces.clone(), readable);
        let following = async {
            // The streams open first, because Nomad replays only its last few events and does not
            // say if some are missing. Without them, the audit keeps the list current.
            timeout(WAIT_FOR_STREAMS, streams.next()).await.ok();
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
        let (mut catalog, remembered) = Catalog::list(&self.client, &self.namespaces).await?;
        let flags = catalog
            .allocations
            .iter()
            .map(|(id, one)| (id.clone(), one.flags()));
        self.feed.replace_allocations(flags.collect());
        // Canaries can be told apart from here on, however long the rest of the load takes.
        self.lag.confirm();
        self.select_all(&mut catalog).await?;
        self.lag.confirm();
        let listed = catalog.listed_indexes();
        let mut audit = Audit::start(self.client.clone(), self.namespaces.clone(), listed);
        let deadline = Instant::now() + self.patience;
        let mut unpublished = Some(Unpublished {
            remembered,
            deadline,
        });
        loop {
            let is_ready = |list: &mut Unpublished| {
                self.verdicts.has_tried_all() || Instant::now() >= list.deadline
            };
            if let Some(list) = unpublished.take_if(is_ready) {
                self.publisher
                    .publish_all(&catalog, &self.verdicts, &list.remembered);
                self.feed.set_failure(Source::Nomad, None);
                self.patience = LATER_VERDICTS;
            }
            let changed = tokio::select! {
                delivery = streams.next() => {
                    let Delivery::Events(events) = delivery else {
                        return Ok(());
                    };
                    audit.note_events(&events);
                    let touched = catalog.apply(events, &self.namespaces);
                    self.take_in(&mut catalog, touched).await?
                }
                answer = audit.next() => {
                    let delivered = streams.delivered().filter(|_| !self.lag.has_fault());
                    match audit.advance(answer?, &mut catalog, delivered) {
                        Progress::Reading => continue,
                        Progress::Diverged => return Ok(()),
                        Progress::Done(touched) => {
                            self.judge_streams(streams, &mut audit);
                            if unpublished.is_none() {
                                self.feed.set_current(Source::Nomad);
                            }
                            self.take_in(&mut catalog, touched).await?
                        }
                    }
                }
                changed = self.verdicts.next(&catalog) => changed,
                Ok(()) = self.selector.changed() => self.select_all(&mut catalog).await?,
                () = sleep_until(deadline), if unpublished.is_some() => BTreeSet::new(),
            };
            self.feed
                .set_problem("nomad/checks", self.verdicts.problem());
            if unpublished.is_none() {
                self.publisher.publish(&catalog, &self.verdicts, changed);
            }
        }
    }

    /// Replaces streams that have missed a change, and reports on them. The audit has just ended a
    /// round, so plain reads work and any fault is the streams' own.
    fn judge_streams(&self, streams: &mut Subscription, audit: &mut Audit) {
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
    async fn take_in(
        &mut self,
        catalog: &mut Catalog,
        mut touched: Touched,
    ) -> Result<BTreeSet<String>, ApiError> {
        for id in &touched.allocations {
            let flags = catalog.allocations.get(id).map(|one| one.flags());
            self.feed.update_allocation(id, flags);
        }
        self.select(catalog, &touched.services).await?;
        // An event does not say whether the tags that were listed are still there.
        let noticed = |key: &&String| self.feed.has_unread_tags(Source::Nomad, key);
        let noticed = touched.services.iter().filter(noticed).collect();
        catalog.read(&self.client, noticed).await?;
        self.feed
            .list_tags(Source::Nomad, catalog.tags(&touched.services));
        for registration in touched.deregistered {
            self.verdicts.forget(&registration);
            touched.allocations.insert(registration.allocation);
        }
        for id in &touched.allocations {
            self.verdicts.review_changed(catalog, id);
        }
        let registered = touched
            .services
            .iter()
            .flat_map(|key| catalog.registrations(key));
        let unjudged = registered.filter(|one| self.verdicts.of(one).is_none());
        let unjudged: BTreeSet<_> = unjudged.map(|one| &one.allocation).collect();
        for id in unjudged {
            self.verdicts.review(catalog, id, SETUP_TIME);
        }
        Ok(touched.services)
    }

    async fn select_all(&mut self, catalog: &mut Catalog) -> Result<BTreeSet<String>, ApiError> {
        let keys = catalog.service_keys();
        self.select(catalog, &keys).await?;
        self.feed.list_all_tags(Source::Nomad, catalog.tags(&keys));
        self.verdicts.review_all(catalog);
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
