//! The real reconciler and table with no sources and no sockets, for the benchmarks.

use std::sync::Arc;
use std::time::Instant;

use tagway_config::Config;
use tagway_discovery::{Changes, Feed, Usage};
use tagway_engine::routing::{HashKey, Request, dispatch};
use tagway_engine::upstream::{Attempts, Picker};
use tokio::sync::watch;

use super::Reconciler;

/// No part of the stable API.
pub struct Fixture {
    reconciler: Reconciler,
    feed: Feed,
    headers: tagway_wire::Headers,
}

impl Fixture {
    pub fn new(config: Config) -> Self {
        let (_, config) = watch::channel(Arc::new(config));
        Self {
            reconciler: Reconciler::new(config, Usage::default()),
            feed: Feed::default(),
            headers: tagway_wire::Headers::default(),
        }
    }

    /// One whole turn of the reconciler.
    pub fn apply(&mut self, changes: Changes) {
        self.reconciler.apply(changes, &self.feed);
        self.reconciler.publish();
    }

    /// Whether a route matches.
    pub fn matches(&self, host: &str, path: &str) -> bool {
        let snapshot = self.reconciler.snapshots.load();
        snapshot
            .table
            .find(&Request::sample(host, path, &self.headers))
            .is_some()
    }

    /// Whether a request gets an instance.
    pub fn picks(&self, host: &str, path: &str, now: Instant) -> bool {
        let snapshot = self.reconciler.snapshots.load();
        let picker = &mut Picker {
            attempts: &Attempts::default(),
            settings: &snapshot.config.upstream,
            now,
            rng: fastrand::Rng::new(),
        };
        let (request, hash_key) = (
            Request::sample(host, path, &self.headers),
            HashKey(picker.rng.u64(..)),
        );
        dispatch(&snapshot.table, &request, None, hash_key, picker)
            .is_some_and(|sent| sent.instance.is_ok())
    }
}
