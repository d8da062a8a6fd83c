//! The services that are followed, filed by what each waits for, so that no turn looks at them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::time::Instant;

use super::service::{Activity, Service};
use super::slots::Heat;

type ByHeat = BTreeSet<(Reverse<Heat>, Arc<str>)>;

/// A service changes only through [`Self::update`] or [`Self::update_all`], which file it anew.
#[derive(Default)]
pub(super) struct Roster {
    services: BTreeMap<String, Service>,
    queues: Queues,
}

#[derive(Default)]
struct Queues {
    fetching: usize,
    watching: usize,
    stale: ByHeat,
    fresh: ByHeat,
    /// The fresh ones again, by when they were read.
    by_age: BTreeSet<(Instant, Arc<str>)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Stale(Heat),
    Fresh(Heat, Instant),
    Fetching,
    Watching,
    Parked,
}

impl Roster {
    pub fn len(&self) -> usize {
        self.services.len()
    }

    pub fn fetching(&self) -> usize {
        self.queues.fetching
    }

    pub fn watching(&self) -> usize {
        self.queues.watching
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

    pub fn remove(&mut self, key: &str) {
        if let Some(service) = self.services.remove(key) {
            self.queues.leave(&service.key, Place::of(&service));
        }
    }

    pub fn update<T>(&mut self, key: &str, change: impl FnOnce(&mut Service) -> T) -> Option<T> {
        Some(self.queues.refile(self.services.get_mut(key)?, change))
    }

    pub fn update_all(&mut self, mut change: impl FnMut(&mut Service)) {
        for service in self.services.values_mut() {
            self.queues.refile(service, &mut change);
        }
    }

    /// The most used of the idle services that may have changed.
    pub fn next_to_fetch(&self) -> Option<Arc<str>> {
        self.queues.stale.first().map(|(_, key)| key.clone())
    }

    /// The most used of the other idle services.
    pub fn next_to_watch(&self) -> Option<(Heat, Arc<str>)> {
        (self.queues.fresh.first()).map(|(Reverse(heat), key)| (*heat, key.clone()))
    }

    /// The one of those that was read longest ago.
    pub fn next_to_sweep(&self) -> Option<Arc<str>> {
        self.queues.by_age.first().map(|(_, key)| key.clone())
    }
}

impl Place {
    fn of(service: &Service) -> Self {
        match service.activity {
            Activity::Idle(_) if service.stale => Self::Stale(service.heat),
            Activity::Idle(_) => Self::Fresh(service.heat, service.read_at),
            Activity::Fetching => Self::Fetching,
            Activity::Watching => Self::Watching,
            Activity::Parked => Self::Parked,
        }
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
        match place {
            Place::Stale(heat) => _ = self.stale.insert((Reverse(heat), key.clone())),
            Place::Fresh(heat, read_at) => {
                self.fresh.insert((Reverse(heat), key.clone()));
                self.by_age.insert((read_at, key.clone()));
            }
            Place::Fetching => self.fetching += 1,
            Place::Watching => self.watching += 1,
            Place::Parked => {}
        }
    }

    fn leave(&mut self, key: &Arc<str>, place: Place) {
        match place {
            Place::Stale(heat) => _ = self.stale.remove(&(Reverse(heat), key.clone())),
            Place::Fresh(heat, read_at) => {
                self.fresh.remove(&(Reverse(heat), key.clone()));
                self.by_age.remove(&(read_at, key.clone()));
            }
            Place::Fetching => self.fetching -= 1,
            Place::Watching => self.watching -= 1,
            Place::Parked => {}
        }
    }
}
