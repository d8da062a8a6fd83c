//! Lists what Nomad has, follows its events, and starts over after any break.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::select_all;
use reqwest::StatusCode;
use serde::Deserialize;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::catalog::Catalog;
use super::client::{Client, Error};
use super::events::{Event, Events};
use super::health::{SETUP_TIME, Verdicts};
use super::publisher::Publisher;
use super::settings::Namespaces;
use crate::backoff::pause_after;
use crate::feed::Saved;
use crate::{Feed, Selector, Source};

/// The stream's own heartbeat is slow, and goes on at a server that has lost its leader.
const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENT_BEATS: u32 = 3;
/// How long a list waits for its verdicts: the first list, and those after a break.
const FIRST_VERDICTS: Duration = Duration::from_secs(3);
const LATER_VERDICTS: Duration = Duration::from_millis(500);
/// A stream that has lasted this long was no failed attempt.
const STEADY: Duration = Duration::from_secs(5);

pub(super) struct Follower {
    client: Arc<Client>,
    namespaces: Namespaces,
    feed: Feed,
    selector: watch::Receiver<Selector>,
    verdicts: Verdicts,
    publisher: Publisher,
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
        Self {
            verdicts: Verdicts::new(client.clone(), saved),
            publisher: Publisher::new(feed.clone(), saved),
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
            self.feed.set_failure(Source::Nomad, cause);
            self.client.renew();
            sleep(pause_after(failures)).await;
        }
    }

    /// Returns `Ok` when the namespaces have changed, since a stream covers only those it began with.
    async fn follow(&mut self) -> Result<(), Error> {
        let (client, wanted, feed) = (
            self.client.clone(),
            self.namespaces.clone(),
            self.feed.clone(),
        );
        let visible = visible_namespaces(&client, &wanted).await?;
        let published = AtomicBool::new(false);
        let heartbeat = async {
            loop {
                sleep(HEARTBEAT).await;
                if visible_namespaces(&client, &wanted).await? != visible {
                    return Ok(());
                }
                if published.load(Ordering::Relaxed) {
                    feed.set_current(Source::Nomad);
                }
            }
        };
        tokio::select! {
            ended = heartbeat => ended,
            Err(error) = self.list_and_stream(&visible, &published) => Err(error),
        }
    }

    async fn list_and_stream(
        &mut self,
        visible: &[String],
        published: &AtomicBool,
    ) -> Result<(), Error> {
        // Opened first, because Nomad replays only its last few events and does not say if some are missing.
        let mut events = Events::open(&self.client, &self.namespaces, visible).await?;
        let (mut catalog, remembered) = Catalog::list(&self.client, &events.namespaces).await?;
        let flags = (catalog.allocations.iter()).map(|(id, one)| (id.clone(), one.flags()));
        self.feed.replace_allocations(flags.collect());
        self.select_all(&mut catalog).await?;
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
                published.store(true, Ordering::Relaxed);
                self.patience = LATER_VERDICTS;
            }
            let changed = tokio::select! {
                batch = events.next() => self.apply(&mut catalog, batch?, &events.namespaces).await?,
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

    /// Returns the services that may have changed.
    async fn apply(
        &mut self,
        catalog: &mut Catalog,
        events: Vec<Event>,
        namespaces: &Namespaces,
    ) -> Result<BTreeSet<String>, Error> {
        let mut touched = catalog.apply(events, namespaces);
        for id in &touched.allocations {
            let flags = catalog.allocations.get(id).map(|one| one.flags());
            self.feed.update_allocation(id, flags);
        }
        self.select(catalog, &touched.services).await?;
        // An event does not say whether the tags that were listed are still there.
        let noticed = |key: &&String| self.feed.has_unread_tags(Source::Nomad, key);
        let noticed = touched.services.iter().filter(noticed).collect();
        catalog.read(&self.client, noticed).await?;
        (self.feed).list_tags(Source::Nomad, catalog.tags(&touched.services));
        for registration in touched.deregistered {
            self.verdicts.forget(&registration);
            touched.allocations.insert(registration.allocation);
        }
        let registered = touched
            .services
            .iter()
            .flat_map(|key| catalog.registrations(key));
        let unjudged = registered.filter(|one| self.verdicts.of(one).is_none());
        touched
            .allocations
            .extend(unjudged.map(|one| one.allocation.clone()));
        for id in &touched.allocations {
            self.verdicts.review(catalog, id, SETUP_TIME);
        }
        Ok(touched.services)
    }

    async fn select_all(&mut self, catalog: &mut Catalog) -> Result<BTreeSet<String>, Error> {
        let keys = catalog.service_keys();
        self.select(catalog, &keys).await?;
        self.feed.list_all_tags(Source::Nomad, catalog.tags(&keys));
        self.verdicts.review_all(catalog);
        Ok(keys)
    }

    async fn select(&self, catalog: &mut Catalog, keys: &BTreeSet<String>) -> Result<(), Error> {
        let selector = self.selector.borrow().clone();
        let was_followed = |key: &str| self.publisher.has(key);
        catalog
            .follow(&self.client, keys, &selector, was_followed)
            .await
    }
}

/// Those of the `wanted` that exist and that the token sees. While a request goes unanswered,
/// others follow it, since Nomad may return on new connections while the old ones stay silent.
pub(super) async fn visible_namespaces(
    client: &Client,
    wanted: &Namespaces,
) -> Result<Vec<String>, Error> {
    #[derive(Deserialize)]
    struct Namespace {
        #[serde(rename = "Name")]
        name: String,
    }
    let attempts = (0..SILENT_BEATS).map(|beat| {
        Box::pin(async move {
            sleep(HEARTBEAT * beat).await;
            client.get(client.url(["namespaces"], &[])).await
        })
    });
    let first = async { select_all(attempts).await.0 };
    let listed: Vec<Namespace> = match client.within(HEARTBEAT * SILENT_BEATS, first).await {
        // The stream's refusal says more.
        Err(error) if error.is(StatusCode::FORBIDDEN) => Vec::new(),
        reply => reply?.json()?,
    };
    let names = listed.into_iter().map(|namespace| namespace.name);
    Ok(names.filter(|name| wanted.includes(name)).collect())
}
