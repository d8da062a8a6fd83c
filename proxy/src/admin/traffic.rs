//! Computes the `traffic` event: what each pool has served since the last sample.
//!
//! The engine's counters only ever rise, so each event stream keeps a [`Sampler`] with their last
//! values, and reports the difference.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use serde::Serialize;
use tagway_config::PoolName;
use tagway_engine::telemetry::{Counters, Durations, milliseconds};

use crate::control::Snapshot;

/// The body of one `traffic` event.
#[derive(Debug, Clone, Serialize)]
pub struct TrafficView {
    /// When the sample was taken, in RFC 3339 format.
    pub time: String,
    /// The length of the period that ends at `time`.
    pub seconds: f64,
    /// The pools that had requests in the period.
    pub pools: Vec<PoolTrafficView>,
}

#[derive(Debug, Clone, Serialize)]
pub struct PoolTrafficView {
    pub service: String,
    /// Empty for the requests that reached no pool.
    pub pool: String,
    pub requests: u64,
    /// Requests answered with a status of 500 or above.
    pub errors: u64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

/// The counters of every service and pool, as of the last sample.
pub struct Sampler {
    taken: Instant,
    totals: HashMap<(Arc<str>, Option<PoolName>), PoolTotals>,
}

/// The values of one pool's counters at one moment.
struct PoolTotals {
    /// The counters that were read. A service that has left and come back has new ones, which start
    /// from zero.
    counters: Arc<Counters>,
    latency: Durations,
    errors: u64,
}

impl PoolTotals {
    /// `None` for a pool that has never had a request.
    fn of(counters: &Arc<Counters>) -> Option<Self> {
        let failed = counters.requests().filter(|(status, _)| *status >= 500);
        Some(Self {
            errors: failed.map(|(_, count)| count).sum(),
            latency: counters.latency.read()?,
            counters: counters.clone(),
        })
    }
}

impl Sampler {
    pub fn new(snapshot: &Snapshot) -> Self {
        let mut sampler = Self {
            taken: Instant::now(),
            totals: HashMap::new(),
        };
        sampler.sample(snapshot);
        sampler
    }

    /// Returns the traffic since the last call.
    pub fn sample(&mut self, snapshot: &Snapshot) -> TrafficView {
        let earlier = std::mem::take(&mut self.totals);
        let since = std::mem::replace(&mut self.taken, Instant::now());
        let mut pools = Vec::new();
        for service in snapshot
            .services
            .values()
            .filter(|service| !service.name.is_empty())
        {
            for (pool, counters) in &service.counters {
                let Some(now) = PoolTotals::of(counters) else {
                    continue;
                };
                let key = (service.name.clone(), pool.clone());
                let (latency, errors) = match earlier.get(&key) {
                    Some(then) if Arc::ptr_eq(&then.counters, counters) => {
                        (now.latency - then.latency, now.errors - then.errors)
                    }
                    _ => (now.latency, now.errors),
                };
                if let Some((p50, p99)) = latency.quantile(0.5).zip(latency.quantile(0.99)) {
                    pools.push(PoolTrafficView {
                        service: service.name.to_string(),
                        pool: pool.as_ref().map(ToString::to_string).unwrap_or_default(),
                        requests: latency.count(),
                        // A request that ends during the reading may be in one count and not the other.
                        errors: errors.min(latency.count()),
                        p50_ms: milliseconds(p50),
                        p99_ms: milliseconds(p99),
                    });
                }
                self.totals.insert(key, now);
            }
        }
        TrafficView {
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            seconds: (self.taken - since).as_secs_f64(),
            pools,
        }
    }
}
