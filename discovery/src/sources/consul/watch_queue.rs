//! The services that the follower follows, queued by what each needs next: a fetch, a watch or a
//! sweep.
//!
//! The queues are kept sorted, so the follower finds its next read without scanning every service.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::service::{FetchState, Service};
use super::slots::UsageScore;

/// The followed services and their queues. A service changes only through [`Self::update`] or
/// [`Self::update_all`], which keep the queues in step.
#[derive(Default)]
pub(super) struct WatchQueue {
    services: BTreeMap<String, Service>,
    queues: Queues,
}

#[derive(Default)]
struct Queues {
    fetching: usize,
    to_fetch: BTreeSet<(Reverse<FetchPriority>, Arc<str>)>,
    to_watch: BTreeSet<(Reverse<UsageScore>, Arc<str>)>,
    /// By when they were last read.
    to_sweep: BTreeSet<(Instant, Arc<str>)>,
}

/// The sort key of the fetch queue. Fields are compared in order, and the highest is fetched first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FetchPriority {
    has_waiting_request: bool,
    usage_score: UsageScore,
}

/// A service's sort key in each queue that it is in.
#[derive(Clone, Copy, Default, PartialEq)]
struct QueuePosition {
    is_fetching: bool,
    to_fetch: Option<FetchPriority>,
    to_watch: Option<UsageScore>,
    to_sweep: Option<Instant>,
}

impl WatchQueue {
    pub fn len(&self) -> usize {
        self.services.len()
    }

    pub fn fetching(&self) -> usize {
        self.queues.fetching
    }

    pub fn get(&self, key: &str) -> Option<&Service> {
        self.services.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Service> {
        self.services.values()
    }

    pub fn insert(&mut self, service: Service) {
        self.remove(&service.key);
        self.queues.enter(&service.key, QueuePosition::of(&service));
        self.services.insert(service.key.to_string(), service);
    }

    pub fn remove(&mut self, key: &str) -> Option<Service> {
        let service = self.services.remove(key)?;
        self.queues.leave(&service.key, QueuePosition::of(&service));
        Some(service)
    }

    pub fn update<T>(&mut self, key: &str, change: impl FnOnce(&mut Service) -> T) -> Option<T> {
        Some(self.queues.requeue(self.services.get_mut(key)?, change))
    }

    pub fn update_all(&mut self, mut change: impl FnMut(&mut Service)) {
        for service in self.services.values_mut() {
            self.queues.requeue(service, &mut change);
        }
    }

    /// The most urgent of the services that may have changed.
    pub fn next_to_fetch(&self) -> Option<Arc<str>> {
        self.queues.to_fetch.first().map(|(_, key)| key.clone())
    }

    /// The most used of the other services that have no watch.
    pub fn next_to_watch(&self) -> Option<(UsageScore, Arc<str>)> {
        let (Reverse(usage_score), key) = self.queues.to_watch.first()?;
        Some((*usage_score, key.clone()))
    }

    /// The service that was read longest ago, of those with no read due.
    pub fn next_to_sweep(&self) -> Option<Arc<str>> {
        self.queues.to_sweep.first().map(|(_, key)| key.clone())
    }
}

impl QueuePosition {
    fn of(service: &Service) -> Self {
        let mut position = Self::default();
        match service.fetch.state {
            FetchState::Running => position.is_fetching = true,
            FetchState::Parked => {}
            FetchState::Idle if service.stale => {
                position.to_fetch = Some(FetchPriority {
                    has_waiting_request: service.has_waiting_request,
                    usage_score: service.usage_score,
                });
            }
            FetchState::Idle => {
                position.to_watch = (!service.is_watched()).then_some(service.usage_score);
                position.to_sweep = Some(service.read_at);
            }
        }
        position
    }
}

impl Queues {
    /// Applies `change` to a service, and moves it to its new positions in the queues.
    fn requeue<T>(&mut self, service: &mut Service, change: impl FnOnce(&mut Service) -> T) -> T {
        let before = QueuePosition::of(service);
        let result = change(service);
        let after = QueuePosition::of(service);
        if before != after {
            self.leave(&service.key, before);
            self.enter(&service.key, after);
        }
        result
    }

    fn enter(&mut self, key: &Arc<str>, position: QueuePosition) {
        self.fetching += usize::from(position.is_fetching);
        if let Some(priority) = position.to_fetch {
            self.to_fetch.insert((Reverse(priority), key.clone()));
        }
        if let Some(usage_score) = position.to_watch {
            self.to_watch.insert((Reverse(usage_score), key.clone()));
        }
        if let Some(read_at) = position.to_sweep {
            self.to_sweep.insert((read_at, key.clone()));
        }
    }

    fn leave(&mut self, key: &Arc<str>, position: QueuePosition) {
        self.fetching -= usize::from(position.is_fetching);
        if let Some(priority) = position.to_fetch {
            self.to_fetch.remove(&(Reverse(priority), key.clone()));
        }
        if let Some(usage_score) = position.to_watch {
            self.to_watch.remove(&(Reverse(usage_score), key.clone()));
        }
        if let Some(read_at) = position.to_sweep {
            self.to_sweep.remove(&(read_at, key.clone()));
        }
    }
}
