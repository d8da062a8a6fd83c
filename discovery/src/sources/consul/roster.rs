//! The services that are followed, filed by what each waits for, so that no turn looks at them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::service::{FetchState, Service};
use super::slots::Heat;

/// A service changes only through [`Self::update`] or [`Self::update_all`], which file it anew.
#[derive(Default)]
pub(super) struct Roster {
    services: BTreeMap<String, Service>,
    queues: Queues,
}

#[derive(Default)]
struct Queues {
    fetching: usize,
    to_fetch: BTreeSet<(Reverse<Urgency>, Arc<str>)>,
    to_watch: BTreeSet<(Reverse<Heat>, Arc<str>)>,
    /// By when they were last read.
    to_sweep: BTreeSet<(Instant, Arc<str>)>,
}

/// Fields are compared in order, and the highest is fetched first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Urgency {
    has_waiting_request: bool,
    heat: Heat,
}

/// A service's sort key in each queue that it is in.
#[derive(Clone, Copy, Default, PartialEq)]
struct Place {
    is_fetching: bool,
    to_fetch: Option<Urgency>,
    to_watch: Option<Heat>,
    to_sweep: Option<Instant>,
}

impl Roster {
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
        self.queues.enter(&service.key, Place::of(&service));
        self.services.insert(service.key.to_string(), service);
    }

    pub fn remove(&mut self, key: &str) -> Option<Service> {
        let service = self.services.remove(key)?;
        self.queues.leave(&service.key, Place::of(&service));
        Some(service)
    }

    pub fn update<T>(&mut self, key: &str, change: impl FnOnce(&mut Service) -> T) -> Option<T> {
        Some(self.queues.refile(self.services.get_mut(key)?, change))
    }

    pub fn update_all(&mut self, mut change: impl FnMut(&mut Service)) {
        for service in self.services.values_mut() {
            self.queues.refile(service, &mut change);
        }
    }

    /// The most urgent of the services that may have changed.
    pub fn next_to_fetch(&self) -> Option<Arc<str>> {
        self.queues.to_fetch.first().map(|(_, key)| key.clone())
    }

    /// The most used of the other services that have no watch.
    pub fn next_to_watch(&self) -> Option<(Heat, Arc<str>)> {
        let (Reverse(heat), key) = self.queues.to_watch.first()?;
        Some((*heat, key.clone()))
    }

    /// The service that was read longest ago, of those with no read due.
    pub fn next_to_sweep(&self) -> Option<Arc<str>> {
        self.queues.to_sweep.first().map(|(_, key)| key.clone())
    }
}

impl Place {
    fn of(service: &Service) -> Self {
        let mut place = Self::default();
        match service.fetch.state {
            FetchState::Running => place.is_fetching = true,
            FetchState::Parked => {}
            FetchState::Idle if service.stale => {
                place.to_fetch = Some(Urgency {
                    has_waiting_request: service.has_waiting_request,
                    heat: service.heat,
                });
            }
            FetchState::Idle => {
                place.to_watch = (!service.is_watched()).then_some(service.heat);
                place.to_sweep = Some(service.read_at);
            }
        }
        place
    }
}

impl Queues {
    fn refile<T>(&mut self, service: &mut Service, change: impl FnOnce(&mut Service) -> T) -> T {
        let before = Place::of(service);
        let result = change(service);
        let after = Place::of(service);
        if before != after {
            self.leave(&service.key, before);
            self.enter(&service.key, after);
        }
        result
    }

    fn enter(&mut self, key: &Arc<str>, place: Place) {
        self.fetching += usize::from(place.is_fetching);
        if let Some(urgency) = place.to_fetch {
            self.to_fetch.insert((Reverse(urgency), key.clone()));
        }
        if let Some(heat) = place.to_watch {
            self.to_watch.insert((Reverse(heat), key.clone()));
        }
        if let Some(read_at) = place.to_sweep {
            self.to_sweep.insert((read_at, key.clone()));
        }
    }

    fn leave(&mut self, key: &Arc<str>, place: Place) {
        self.fetching -= usize::from(place.is_fetching);
        if let Some(urgency) = place.to_fetch {
            self.to_fetch.remove(&(Reverse(urgency), key.clone()));
        }
        if let Some(heat) = place.to_watch {
            self.to_watch.remove(&(Reverse(heat), key.clone()));
        }
        if let Some(read_at) = place.to_sweep {
            self.to_sweep.remove(&(read_at, key.clone()));
        }
    }
}
