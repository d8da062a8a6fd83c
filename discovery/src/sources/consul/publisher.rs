//! Publishes the follower's snapshots, problems and leases to the feed, in batches.
//!
//! A service's instances are kept back until its policy is published, since otherwise the wrong
//! color would serve.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use tagway_config::Problem;

use super::audit::{BOOKMARK, History};
use super::entries::{ServiceSnapshot, UnusableEntry};
use super::kv::PolicyLink;
use crate::feed::Feed;
use crate::feed::freshness::{Freshness, Lease, Renewal};
use crate::model::{Instance, Source};

/// The snapshots that wait to be published, and the progress of the first load.
pub(super) struct Publisher {
    feed: Feed,
    source: Source,
    policy: PolicyLink,
    services: HashMap<String, PublishedService>,
    /// The services that the first load still waits for. `None` before the first catalog.
    unread: Option<BTreeSet<String>>,
    pending: BTreeMap<String, Vec<Instance>>,
    /// The leases to renew once the next batch is out.
    renewals: Vec<Renewal>,
    loaded: bool,
    /// Why the reads may be stale, although Consul responds.
    pub stale_reason: Option<&'static str>,
}

#[derive(Default)]
struct PublishedService {
    /// Whether the saved catalog has the service, and so has its policy.
    saved: bool,
    /// The request for policy that first named this service.
    policy_request: u64,
    read: bool,
    /// How many problems are listed for the service.
    problems: usize,
}

impl Publisher {
    pub fn new(feed: Feed, source: Source, policy: PolicyLink) -> Self {
        Self {
            feed,
            source,
            policy,
            services: HashMap::new(),
            unread: None,
            pending: BTreeMap::new(),
            renewals: Vec::new(),
            loaded: false,
            stale_reason: None,
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Announces the services of the saved catalog, and asks for their policy.
    pub fn expect_saved(&mut self, services: Vec<String>) {
        let policy_request = self.policy.request(&services);
        for service in services {
            let published = self.services.entry(service).or_default();
            published.saved = true;
            published.policy_request = policy_request;
        }
    }

    /// Announces the services that a catalog has added, if any.
    pub fn expect(&mut self, services: Vec<String>) {
        let policy_request = self.policy.request(&services);
        for service in services {
            self.services.entry(service).or_default().policy_request = policy_request;
        }
        // A saved service may have been read before the catalog was.
        let unread = self
            .services
            .iter()
            .filter(|(_, published)| !published.read);
        self.unread
            .get_or_insert_with(|| unread.map(|(service, _)| service.clone()).collect());
    }

    /// Drops a service's unpublished snapshot, and has the first load wait for its next one.
    pub fn expect_again(&mut self, service: &str) {
        self.pending.remove(service);
        if let Some(published) = self.services.get_mut(service) {
            published.read = false;
        }
        if let Some(unread) = self.unread.as_mut().filter(|_| !self.loaded) {
            unread.insert(service.to_owned());
        }
    }

    pub fn record_tags(&self, services: Vec<(String, Vec<String>)>) {
        self.feed.record_tags(self.source, services);
    }

    /// Drops the unpublished snapshots, and has the feed hold the instances that the next ones
    /// lack.
    pub fn mark_reset(&mut self) {
        self.pending.clear();
        self.feed.mark_reset(self.source);
    }

    pub fn mark_suspect(&self, service: &str) {
        self.feed.mark_suspect(self.source, service);
    }

    pub fn bookmark(&self, history: &History) {
        self.feed.set_bookmark(self.source, BOOKMARK, history);
    }

    /// Records that Consul responds, so what is published is current.
    pub fn mark_current(&self) {
        if self.loaded && self.stale_reason.is_none() && self.policy.progress().failure.is_none() {
            self.feed.set_current(self.source);
        }
    }

    pub fn forget(&mut self, service: &str) {
        self.finish_read(service, Vec::new());
        self.services.remove(service);
        self.policy.withdraw(service);
    }

    /// Queues a service's snapshot for the next batch, and lists its problems.
    pub fn queue(&mut self, service: &str, mut snapshot: ServiceSnapshot) {
        if let Some(datacenter) = self.source.remote_datacenter() {
            for instance in &mut snapshot.instances {
                instance.source = self.source;
                instance.datacenter = datacenter.to_owned();
            }
        }
        let problem = |entry: UnusableEntry| {
            self.problem("bad-instance", entry.cause)
                .on_instance(&entry.instance.id)
        };
        let mut problems: Vec<_> = snapshot.unusable.into_iter().map(problem).collect();
        if snapshot.is_filtered {
            let message = "Consul hides some of its instances, so they get no traffic: the token \
                           lacks node:read for their nodes; add node_prefix \"\" { policy = \"read\" } \
                           to its policy";
            problems.push(self.problem("consul-filtered", message.to_owned()));
        }
        if snapshot.relies_on_sidecar {
            let message = "only its sidecar's tags send its route through the mesh, so an instance \
                           whose sidecar is missing may be reached in plain text: ask for the mesh \
                           in the service's own tags too";
            problems.push(self.problem("connect-sidecar-only", message.to_owned()));
        }
        self.finish_read(service, problems);
        self.pending.insert(service.to_owned(), snapshot.instances);
    }

    /// Says until when a service's last snapshot may be used. `None` sets no limit.
    pub fn renew(&mut self, freshness: Arc<Freshness>, lease: Option<Lease>) {
        self.renewals.push(Renewal {
            freshness,
            source: self.source,
            lease,
        });
    }

    /// Lists a service that keeps failing, and lets the first load go on without it.
    pub fn unreadable(&mut self, service: &str, cause: String) {
        self.finish_read(service, vec![self.problem("consul-unreadable", cause)]);
    }

    /// Counts a service as read for the first load, and replaces its problems.
    fn finish_read(&mut self, service: &str, problems: Vec<Problem>) {
        if let Some(unread) = &mut self.unread {
            unread.remove(service);
        }
        let Some(published) = self.services.get_mut(service) else {
            return;
        };
        published.read = true;
        let before = std::mem::replace(&mut published.problems, problems.len());
        let mut problems = problems.into_iter().map(|p| p.in_service(service));
        for position in 0..before.max(published.problems) {
            self.feed.set_problem(
                &format!("{}/service/{service}/{position}", self.source.name()),
                problems.next(),
            );
        }
    }

    pub fn set_problem(&self, kind: &'static str, message: Option<String>) {
        let problem = message.map(|message| self.problem(kind, message));
        self.feed
            .set_problem(&format!("{}/{kind}", self.source.name()), problem);
    }

    fn problem(&self, kind: &'static str, message: String) -> Problem {
        match self.source.remote_datacenter() {
            Some(datacenter) => Problem::new(kind, format!("in {datacenter}: {message}")),
            None => Problem::new(kind, message),
        }
    }

    /// Returns when policy has been read again, or has failed to be.
    pub async fn policy_progress(&mut self) {
        self.policy.changed().await;
    }

    /// Publishes all that is ready, as one batch.
    pub fn flush(&mut self, catalog_failure: Option<String>) {
        self.flush_snapshots(catalog_failure);
        if !self.renewals.is_empty() {
            self.feed.renew(std::mem::take(&mut self.renewals));
        }
    }

    /// Reports the source's status, and publishes the snapshots whose policy is known. The first
    /// load goes out as one batch, once every service has been read.
    fn flush_snapshots(&mut self, catalog_failure: Option<String>) {
        let progress = self.policy.progress();
        let complete = catalog_failure.is_none();
        let policy_fails = progress.failure.is_some();
        let remote = self.source.remote_datacenter().is_some();
        if remote {
            self.set_problem("datacenter-unreachable", catalog_failure.clone());
        }
        let failure = catalog_failure.or(progress.failure);
        let stale_reason = || self.stale_reason.map(str::to_owned);
        self.feed
            .set_failure(self.source, failure.or_else(stale_reason));
        if remote && !complete {
            self.feed.stop_waiting_for(self.source);
        }
        let has_policy =
            |service: &PublishedService| Some(service.policy_request) <= progress.answered;
        let all_read = complete && self.unread.as_ref().is_some_and(BTreeSet::is_empty);
        let all_ready =
            || all_read && progress.answered.is_some() && self.services.values().all(has_policy);
        let load = self.loaded || all_ready();
        // A saved list may be served before the first load is complete, so a fresh one replaces it
        // as soon as possible. If policy cannot be read, it does so with the saved policy.
        let replaces_saved = |service: &PublishedService| {
            service.saved && (policy_fails || (complete && has_policy(service)))
        };
        let is_ready = |key: &String, _: &mut _| match self.services.get(key) {
            Some(service) => (load && has_policy(service)) || replaces_saved(service),
            None => load || policy_fails || (complete && progress.answered.is_some()),
        };
        let ready: Vec<_> = self.pending.extract_if(.., is_ready).collect();
        if !ready.is_empty() {
            self.feed.publish(self.source, ready);
        }
        if load && !std::mem::replace(&mut self.loaded, true) {
            self.feed.set_loaded(self.source);
        }
    }
}
