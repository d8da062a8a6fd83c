//! The one way from Consul's answers into the feed.
//!
//! It passes on only real changes, and holds a service's instances back until its policy is out:
//! without that, the wrong color would serve.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tagway_config::Problem;

use super::entries::Reading;
use super::kv::PolicyLink;
use crate::{Feed, Instance, Source};

pub(super) struct Publisher {
    feed: Feed,
    policy: PolicyLink,
    services: HashMap<String, Published>,
    /// The services that the first load still waits for. `None` before the first catalog.
    unread: Option<BTreeSet<String>>,
    pending: BTreeMap<String, Vec<Instance>>,
    loaded: bool,
}

#[derive(Default)]
struct Published {
    instances: Vec<Instance>,
    /// The request for policy that first named this service.
    policy_request: u64,
    problems: usize,
}

impl Publisher {
    pub fn new(feed: Feed, policy: PolicyLink) -> Self {
        Self {
            feed,
            policy,
            services: HashMap::new(),
            unread: None,
            pending: BTreeMap::new(),
            loaded: false,
        }
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Announces the services that a catalog has added, if any.
    pub fn expect(&mut self, services: Vec<String>) {
        let policy_request = self.policy.request(&services);
        self.unread
            .get_or_insert_with(|| services.iter().cloned().collect());
        for service in services {
            self.services.entry(service).or_default().policy_request = policy_request;
        }
    }

    pub fn forget(&mut self, service: &str) {
        self.services.remove(service);
        self.policy.withdraw(service);
    }

    pub fn read(&mut self, service: &str, reading: Reading) {
        let problem =
            |(id, cause): (String, String)| Problem::new("bad-instance", cause).on_instance(&id);
        self.conclude(service, reading.unusable.into_iter().map(problem).collect());
        if let Some(published) = self.services.get_mut(service)
            && published.instances != reading.instances
        {
            published.instances.clone_from(&reading.instances);
            self.pending.insert(service.to_owned(), reading.instances);
        }
    }

    /// Lists a service that keeps failing, and lets the first load go on without it.
    pub fn unreadable(&mut self, service: &str, cause: String) {
        self.conclude(service, vec![Problem::new("consul-unreadable", cause)]);
    }

    fn conclude(&mut self, service: &str, problems: Vec<Problem>) {
        if let Some(unread) = &mut self.unread {
            unread.remove(service);
        }
        let Some(published) = self.services.get_mut(service) else {
            return;
        };
        let before = std::mem::replace(&mut published.problems, problems.len());
        let mut problems = problems.into_iter().map(|p| p.in_service(service));
        for place in 0..before.max(published.problems) {
            (self.feed).set_problem(
                &format!("consul/service/{service}/{place}"),
                problems.next(),
            );
        }
    }

    pub fn set_problem(&self, kind: &'static str, message: Option<String>) {
        (self.feed).set_problem(kind, message.map(|message| Problem::new(kind, message)));
    }

    /// Returns when policy has been read again, or has failed to be.
    pub async fn policy_progress(&mut self) {
        self.policy.changed().await;
    }

    /// Publishes all that is ready, as one batch.
    pub fn flush(&mut self, catalog_failure: Option<String>) {
        let progress = self.policy.progress();
        let complete = catalog_failure.is_none();
        (self.feed).set_failure(Source::Consul, catalog_failure.or(progress.failure));
        let Some(answered) = progress.answered else {
            return;
        };
        let has_policy = |service: &Published| service.policy_request <= answered;
        let all_read = complete && self.unread.as_ref().is_some_and(BTreeSet::is_empty);
        if !(self.loaded || all_read && self.services.values().all(has_policy)) {
            return;
        }
        let is_ready = |key: &String, _: &mut _| self.services.get(key).is_none_or(has_policy);
        let ready: Vec<_> = self.pending.extract_if(.., is_ready).collect();
        if !ready.is_empty() {
            self.feed.publish(Source::Consul, ready);
        }
        if !std::mem::replace(&mut self.loaded, true) {
            self.feed.set_loaded(Source::Consul);
        }
    }
}
