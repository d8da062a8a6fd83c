//! Runs the real reconciler and route table with no sources and no sockets.
//!
//! The benchmarks use it, since they can reach only the crate's public items.

use std::sync::Arc;
use std::time::Instant;

use tagway_config::Config;
use tagway_discovery::{Changes, ProblemReporter, Usage};
use tagway_engine::routing::{HashKey, Request, dispatch};
use tagway_engine::upstream::{Attempts, Picker};
use tokio::sync::watch;

use super::Reconciler;

/// A control plane that the caller feeds by hand. It is not part of the stable API.
pub struct Fixture {
    reconciler: Reconciler,
    problems: ProblemReporter,
    headers: tagway_wire::Headers,
}

impl Fixture {
    pub fn new(config: Config) -> Self {
        let (_, config) = watch::channel(Arc::new(config));
        Self {
            reconciler: Reconciler::new(config, Usage::default()),
            problems: ProblemReporter::default(),
            headers: tagway_wire::Headers::default(),
        }
    }

    /// Applies `changes` and publishes the snapshot, as one pass of the reconciler's loop does.
    pub fn apply(&mut self, changes: Changes) {
        self.reconciler.apply(changes, &self.problems);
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
        let request = Request::sample(host, path, &self.headers);
        let hash_key = HashKey(picker.rng.u64(..));
        dispatch(&snapshot.table, &request, None, hash_key, picker)
            .is_some_and(|sent| sent.instance.is_ok())
    }
}
