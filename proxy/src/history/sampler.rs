//! Computes what each pool has served since the last sample.
//!
//! The engine's counters only ever rise, so the history and each event stream keep a [`Sampler`]
//! with their last values, and report the difference.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};
use tagway_config::PoolName;
use tagway_engine::telemetry::{Counters, Durations, milliseconds};
use utoipa::ToSchema;

use super::event::format_time;
use crate::control::Snapshot;

/// The traffic of one period.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct TrafficView {
    /// When the period ended, in RFC 3339 format.
    pub time: String,
    /// The length of the period.
    pub seconds: f64,
    /// The pools that had requests in the period.
    pub pools: Vec<PoolTrafficView>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PoolTrafficView {
    pub service: String,
    /// Empty for the requests that reached no pool.
    pub pool: String,
    /// Requests and TCP connections.
    pub requests: u64,
    /// Those that failed, as their clients saw it.
    pub errors: u64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

/// The counters of every service and pool, as of the last sample.
pub struct Sampler {
    taken: Instant,
    /// A pool has several counters if its service has left and come back since the last sample.
    pools: BTreeMap<(Arc<str>, Option<PoolName>), Vec<Baseline>>,
}

/// One set of counters, and its values at the last sample.
struct Baseline {
    counters: Arc<Counters>,
    totals: Totals,
    /// Whether a snapshot has had these counters since the last sample.
    is_listed: bool,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    /// Counts the requests too.
    latency: Durations,
    /// TCP connections and UDP flows.
    connections: u64,
    errors: u64,
}

impl Totals {
    fn of(counters: &Counters) -> Self {
        let causes = counters.errors.read().into_iter();
        let failed = causes.filter(|(cause, _)| cause.is_error());
        Self {
            errors: failed.map(|(_, count)| count).sum(),
            connections: counters.connections(),
            latency: counters.latency.read().unwrap_or_default(),
        }
    }
}

impl Sampler {
    /// Returns a sampler that counts the traffic from now on.
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut sampler = Self::from_zero();
        sampler.sample(snapshot);
        sampler
    }

    /// Returns a sampler whose first sample has all the traffic since the process started.
    pub(super) fn from_zero() -> Self {
        Self {
            taken: Instant::now(),
            pools: BTreeMap::new(),
        }
    }

    /// Returns the traffic since the last sample, and begins a new period.
    pub fn sample(&mut self, snapshot: &Snapshot) -> TrafficView {
        let traffic = self.read(snapshot, |baseline, now| baseline.totals = now);
        self.taken = Instant::now();
        self.pools.retain(|_, baselines| {
            baselines.retain_mut(|baseline| std::mem::take(&mut baseline.is_listed));
            !baselines.is_empty()
        });
        traffic
    }

    /// Returns the traffic since the last sample, and lets the period go on.
    pub(super) fn peek(&mut self, snapshot: &Snapshot) -> TrafficView {
        self.read(snapshot, |_, _| {})
    }

    fn read(&mut self, snapshot: &Snapshot, on_read: fn(&mut Baseline, Totals)) -> TrafficView {
        self.follow_counters(snapshot);
        let mut pools = Vec::new();
        for ((service, pool), baselines) in &mut self.pools {
            let (mut latency, mut connections, mut errors) = (Durations::default(), 0, 0);
            for baseline in baselines {
                let now = Totals::of(&baseline.counters);
                latency = latency + (now.latency - baseline.totals.latency);
                connections += now.connections - baseline.totals.connections;
                errors += now.errors - baseline.totals.errors;
                on_read(baseline, now);
            }
            let requests = latency.count() + connections;
            if requests > 0 {
                let quantile = |fraction| latency.quantile(fraction).map_or(0.0, milliseconds);
                pools.push(PoolTrafficView {
                    service: service.to_string(),
                    pool: pool.as_ref().map(ToString::to_string).unwrap_or_default(),
                    requests,
                    // A request that ends during the reading may be in one count and not the other.
                    errors: errors.min(requests),
                    p50_ms: quantile(0.5),
                    p99_ms: quantile(0.99),
                });
            }
        }
        TrafficView {
            time: format_time(SystemTime::now()),
            seconds: self.taken.elapsed().as_secs_f64(),
            pools,
        }
    }

    /// Adds the snapshot's counters that have had a request. Counters stay for a whole period after
    /// their service has left, so that its last requests are counted.
    fn follow_counters(&mut self, snapshot: &Snapshot) {
        let services = snapshot.services.values();
        for service in services.filter(|service| !service.name.is_empty()) {
            for (pool, counters) in &service.counters {
                if !counters.is_used() && counters.connections() == 0 {
                    continue;
                }
                let key = (service.name.clone(), pool.clone());
                let baselines = self.pools.entry(key).or_default();
                let mut known = baselines.iter_mut();
                if let Some(baseline) = known.find(|it| Arc::ptr_eq(&it.counters, counters)) {
                    baseline.is_listed = true;
                    continue;
                }
                // A baseline is large, and nearly every pool has only one.
                baselines.reserve_exact(1);
                baselines.push(Baseline {
                    counters: counters.clone(),
                    totals: Totals::default(),
                    is_listed: true,
                });
            }
        }
    }
}
