//! The DNS SRV source: the instances of the `[[service]]` tables that have `srv`.
//!
//! A [`follower`] looks each name up, through [`resolvers`] and [`targets`]. This module joins the
//! followers' listings with the tables, as [`instances`], and publishes them. While no table has
//! `srv`, the source is not declared to the feed and looks nothing up.

mod follower;
mod instances;
mod resolvers;
mod targets;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tagway_config::{Problem, SrvService};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::follower::{Follower, Status, Subscription};
use crate::feed::{CatalogOrigin, Feed};
use crate::model::{Instance, Source};
use crate::sources::prober::Prober;

/// How long a start or a reload waits for the first lookups of its names.
const FIRST_LOOKUP_WAIT: Duration = Duration::from_secs(3);

/// Instances by their service's name in lower case.
type Services = BTreeMap<String, Vec<Instance>>;

/// The source. It follows its names until it is dropped.
///
/// A reload calls [`Self::prepare`], [`Self::update`] and [`Self::retain`], in that order.
#[derive(Debug)]
pub struct DnsSrv(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    feed: Feed,
    /// The tables in force, by their service's name in lower case, each with its place in the
    /// config.
    tables: BTreeMap<String, Vec<(u64, SrvService)>>,
    /// The followers of those tables, and of the tables of a reload that is being prepared.
    followers: HashMap<Subscription, Follower>,
    /// The followers' signal to the publisher.
    changed: Arc<Notify>,
    /// `None` until the first table has come.
    publisher: Option<AbortOnDropHandle<()>>,
    prober: Option<Prober>,
    is_loaded: bool,
    is_failing: bool,
    /// The services that the feed may have instances of.
    published: BTreeSet<String>,
    problems: BTreeSet<Problem>,
}

impl DnsSrv {
    pub fn start(feed: &Feed, tables: &[SrvService]) -> Self {
        let source = Self(Arc::new(Mutex::new(State {
            feed: feed.clone(),
            ..State::default()
        })));
        if tables.is_empty() {
            return source;
        }
        let first_results = {
            let mut state = source.0.lock();
            let saved = state.declare(Arc::downgrade(&source.0));
            let first_results = state.follow(tables, &saved);
            state.set_tables(tables);
            // The saved instances have the last run's tags, which must not be served.
            state.publish();
            first_results
        };
        let shared = Arc::downgrade(&source.0);
        tokio::spawn(async move {
            first_results.await;
            if let Some(shared) = shared.upgrade() {
                shared.lock().publish_as_loaded();
            }
        });
        source
    }

    /// Looks up the names that are new in `tables`, for a few seconds at most, and publishes
    /// nothing. So their instances are ready when they replace others.
    pub async fn prepare(&self, tables: &[SrvService]) {
        let first_results = self.0.lock().follow(tables, &Services::new());
        first_results.await;
    }

    /// Puts `tables` in force. The services that they do not name stay until [`Self::retain`], so
    /// that another source can take them over with no gap.
    pub fn update(&self, tables: &[SrvService]) {
        if tables.is_empty() {
            return;
        }
        let mut state = self.0.lock();
        if state.tables.is_empty() {
            state.declare(Arc::downgrade(&self.0));
        }
        drop(state.follow(tables, &Services::new()));
        state.set_tables(tables);
        state.publish_as_loaded();
    }

    /// Removes the services that `tables` do not name, and with the last one the source.
    pub fn retain(&self, tables: &[SrvService]) {
        let mut state = self.0.lock();
        if state.tables.is_empty() {
            return;
        }
        let wanted: HashSet<_> = tables.iter().map(Subscription::of).collect();
        let services: HashSet<_> = wanted.iter().map(|it| &it.service).collect();
        state.tables.retain(|name, _| services.contains(name));
        state.followers.retain(|key, _| wanted.contains(key));
        state.publish();
        if state.tables.is_empty() {
            state.is_loaded = false;
            state.feed.remove_source(Source::Srv);
        }
    }
}

impl State {
    /// Declares the source to the feed. The first call also starts the publisher, and returns the
    /// saved instances.
    fn declare(&mut self, shared: Weak<Mutex<Self>>) -> Services {
        if self.publisher.is_some() {
            self.feed.expect_source(Source::Srv);
            return Services::new();
        }
        let publisher = tokio::spawn(publish_changes(shared, self.changed.clone()));
        self.publisher = Some(AbortOnDropHandle::new(publisher));
        let origin = CatalogOrigin::default();
        let saved = self.feed.expect_saved(Source::Srv, origin).services;
        self.published.extend(saved.keys().cloned());
        saved
    }

    /// Starts the followers that `tables` lack. The future waits for their first lookups.
    fn follow(
        &mut self,
        tables: &[SrvService],
        saved: &Services,
    ) -> impl Future<Output = ()> + use<> {
        let mut first_results = Vec::new();
        for subscription in tables.iter().map(Subscription::of) {
            if self.followers.contains_key(&subscription) {
                continue;
            }
            let Subscription { service, name, .. } = &subscription;
            // A change of servers or checks does not cost a name its last good targets.
            let mut followers = self.followers.iter();
            let earlier = followers.find(|(key, _)| key.service == *service && key.name == *name);
            let known = match (earlier, saved.get(service)) {
                (Some((_, follower)), _) => follower.listing.borrow().targets(),
                (None, Some(saved)) => instances::saved_targets(saved, name),
                (None, None) => Vec::new(),
            };
            let prober = self.prober.get_or_insert_default().clone();
            let follower =
                Follower::start(subscription.clone(), known, prober, self.changed.clone());
            first_results.push(follower.first_result());
            self.followers.insert(subscription, follower);
        }
        async move {
            timeout(FIRST_LOOKUP_WAIT, join_all(first_results))
                .await
                .ok();
        }
    }

    /// Replaces the tables of the services that `tables` name.
    fn set_tables(&mut self, tables: &[SrvService]) {
        let mut by_service = BTreeMap::<String, Vec<_>>::new();
        for (order, table) in (0_u64..).zip(tables) {
            let service = table.service.to_ascii_lowercase();
            let of_service = by_service.entry(service).or_default();
            of_service.push((order, table.clone()));
        }
        self.tables.extend(by_service);
    }

    /// Publishes every service, and stops readiness from waiting for the source.
    fn publish_as_loaded(&mut self) {
        if self.tables.is_empty() {
            return;
        }
        let was_loaded = std::mem::replace(&mut self.is_loaded, true);
        self.publish();
        if !was_loaded {
            self.feed.set_loaded(Source::Srv);
        }
    }

    /// Publishes every service with its problems, and the source's status.
    fn publish(&mut self) {
        let before = std::mem::replace(&mut self.published, self.tables.keys().cloned().collect());
        let mut services: Services = before.into_iter().map(|it| (it, Vec::new())).collect();
        let (mut problems, mut failures) = (BTreeSet::new(), BTreeSet::new());
        let mut vanished = Vec::new();
        for (service, tables) in &self.tables {
            let list = services.entry(service.clone()).or_default();
            for (order, table) in tables {
                let listing = self.followers[&Subscription::of(table)].listing.borrow();
                list.extend(instances::instances(table, *order, &listing));
                let found = instances::problems(&table.name, &listing).into_iter();
                problems.extend(found.map(|problem| problem.in_service(service)));
                if let Status::Failed(cause) = &listing.status {
                    failures.insert(format!("cannot look up {}: {cause}", table.name));
                }
                if listing.has_vanished {
                    vanished.push(table);
                }
            }
            problems.extend(
                drop_repeats(list)
                    .into_iter()
                    .map(|it| it.in_service(service)),
            );
        }
        self.publish_instances(services, &vanished);
        self.set_problems(problems);
        // A failure would have the saved catalog served before its instances have been checked.
        if self.is_loaded {
            self.set_failures(&failures);
        }
    }

    /// Publishes `services`, and holds the instances of the tables whose records have `vanished`.
    /// A server gives the same answer whether it has lost the records or they were deleted.
    fn publish_instances(&self, services: Services, vanished: &[&SrvService]) {
        for table in vanished {
            let service = table.service.to_ascii_lowercase();
            self.feed.mark_suspect(Source::Srv, &service);
        }
        let tags = services.keys().map(|service| {
            let tables = self.tables.get(service).into_iter().flatten();
            let tags = tables.flat_map(|(_, table)| table.tags.clone());
            (service.clone(), tags.collect::<Vec<_>>())
        });
        self.feed.record_tags(Source::Srv, tags);
        self.feed.publish(Source::Srv, services);
        // A held instance keeps its tags, so it must not outlast a change of them, such as a guard.
        let is_from = |table: &SrvService, held: &Instance| {
            held.service == table.service
                && held.tags == table.tags
                && held.srv.as_ref().is_some_and(|it| it.name == table.name)
        };
        self.feed.end_holds(Source::Srv, |held| {
            !vanished.iter().any(|table| is_from(table, held))
        });
    }

    fn set_problems(&mut self, problems: BTreeSet<Problem>) {
        for problem in self.problems.symmetric_difference(&problems) {
            let key = format!("srv/{problem}");
            self.feed.set_problem(&key, problems.get(problem).cloned());
        }
        self.problems = problems;
    }

    fn set_failures(&mut self, failures: &BTreeSet<String>) {
        // Answers are current until a lookup fails, so an outage's age counts from that moment.
        if !self.is_failing {
            self.feed.set_current(Source::Srv);
        }
        self.is_failing = !failures.is_empty();
        let cause = failures.first().map(|first| match failures.len() {
            1 => first.clone(),
            count => format!("{first} (one of {count} names that fail)"),
        });
        self.feed.set_failure(Source::Srv, cause);
    }
}

/// Leaves a target that two tables of one service list to the first. Returns a problem for each that
/// loses tags by that.
fn drop_repeats(instances: &mut Vec<Instance>) -> Vec<Problem> {
    let (mut tags_by_id, mut problems) = (HashMap::new(), Vec::new());
    instances.retain(|instance| {
        let Some(first_tags) = tags_by_id.get(&instance.id) else {
            tags_by_id.insert(instance.id.clone(), instance.tags.clone());
            return true;
        };
        if *first_tags != instance.tags {
            let message = "two [[service]] tables list this target with different tags, and only \
                           the first one's count: give each table its own `id`";
            problems.push(Problem::new("bad-instance", message).on_instance(&instance.id));
        }
        false
    });
    problems
}

/// Publishes whenever a follower has news. News that comes meanwhile is published together.
async fn publish_changes(shared: Weak<Mutex<State>>, changed: Arc<Notify>) {
    loop {
        changed.notified().await;
        let Some(shared) = shared.upgrade() else {
            return;
        };
        shared.lock().publish();
    }
}
