//! Watches how services fare, and lists those that fail as problems.
//!
//! Once a second, [`Monitor::run`] empties the engine's meters into a [`window`] for each pool and
//! instance ([`traffic`]), which the admin API shows. [`failing`] and [`hang`] judge that traffic,
//! and [`down`] finds the routes that have no healthy instance. [`gone`] is a task of its own, for
//! the services that have left.

mod down;
mod failing;
mod gone;
mod hang;
mod notice;
#[cfg(test)]
mod tests;
mod traffic;
mod window;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tagway_config::Problem;
use tagway_discovery::ProblemReporter;
use tokio::time::MissedTickBehavior;

use self::down::{DownPools, PoolKey};
pub use self::gone::report_gone_services;
pub use self::traffic::ServiceTraffic;
pub use self::window::RecentTraffic;
use self::window::Second;
use crate::clock;
use crate::control::{Snapshot, SnapshotStore};

/// Holds the recent traffic of the services that have had any.
#[derive(Default)]
pub struct Monitor {
    services: Mutex<HashMap<Arc<str>, ServiceTraffic>>,
}

impl Monitor {
    /// Calls `read` with one service's recent traffic, which is empty for an idle service.
    pub fn with_traffic<T>(&self, service: &str, read: impl FnOnce(&ServiceTraffic) -> T) -> T {
        let services = self.services.lock();
        read(services.get(service).unwrap_or(&ServiceTraffic::default()))
    }

    /// Runs until the task is dropped.
    pub async fn run(self: Arc<Self>, snapshots: Arc<SnapshotStore>, reporter: ProblemReporter) {
        let started = clock::now();
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut down = DownPools::default();
        let mut searched_generation = None;
        let mut listed = BTreeMap::<String, Problem>::new();
        loop {
            ticks.tick().await;
            let now = (clock::now() - started).as_secs();
            let snapshot = snapshots.load();
            self.sample(now, &snapshot);
            if snapshot.loaded && searched_generation != Some(snapshot.generation) {
                searched_generation = Some(snapshot.generation);
                down.set_findings(down::find(&snapshot));
            }
            down.advance(now, &snapshot, |(service, pool): &PoolKey| {
                self.with_traffic(service, |traffic| traffic.lacked_instance(pool))
            });

            let problems = self.problems(&down);
            for key in listed.keys().filter(|key| !problems.contains_key(*key)) {
                reporter.set(key, None);
            }
            for (key, problem) in &problems {
                reporter.set(key, Some(problem.clone()));
            }
            listed = problems;
        }
    }

    fn sample(&self, now: Second, snapshot: &Snapshot) {
        let mut services = self.services.lock();
        // The nameless service has the config file's routes that need no instance.
        for service in snapshot.services.values().filter(|it| !it.name.is_empty()) {
            if let Some(traffic) = services.get_mut(&service.name) {
                traffic.sample(now, service);
                continue;
            }
            let mut traffic = ServiceTraffic::default();
            traffic.sample(now, service);
            if !traffic.is_empty(now) {
                services.insert(service.name.clone(), traffic);
            }
        }
        services.retain(|name, it| !it.is_empty(now) && snapshot.services.contains_key(name));
    }

    /// The problems to list, each under its key for the `ProblemReporter`.
    fn problems(&self, down: &DownPools) -> BTreeMap<String, Problem> {
        let mut problems = BTreeMap::new();
        for (service, traffic) in self.services.lock().iter() {
            for (pool, problem) in traffic.problems() {
                let pool = pool.as_ref().map(ToString::to_string).unwrap_or_default();
                problems.insert(format!("service-failing {service}/{pool}"), problem.clone());
            }
        }
        for ((service, pool), problem) in down.problems() {
            problems.insert(format!("service-down {service}/{pool}"), problem.clone());
        }
        problems
    }
}
