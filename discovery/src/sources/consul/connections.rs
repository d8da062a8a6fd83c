//! The sockets at Consul, and how the budget for them is divided.
//!
//! Consul locks out a whole host that holds too many, and counts an abandoned blocking query until
//! its wait ends. So a watch keeps its place until Consul answers it, except after an outage.
//! A process that ends abandons all its watches, so a young one has few of them, with short waits.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::settings::ConsulSettings;
use crate::api::{SettingError, refuse};

/// Consul allows 250, but a proxy in front of it may allow only the 100 that RFC 9113 recommends.
const STREAMS_PER_CONNECTION: usize = 100;
/// The catalog, policy, Fabio's route commands and the health checks.
const SHARED_WATCHES: usize = 4;
const FEWEST_CONNECTIONS: usize = 8;

/// The longest wait for a process of this age. What it leaves behind when it ends is then gone after
/// a small part of its lifetime, so the watches of many short lives do not add up.
pub(super) fn wait_at_age(age: Duration) -> Duration {
    (age / 8).max(Duration::from_secs(1))
}

/// The most watches on services for a process of this age. It covers lives of under a second.
pub(super) fn watches_at_age(age: Duration) -> usize {
    4 + (age.as_secs_f64() * 40.0) as usize
}

/// Each datacenter's part of the budget. None can borrow, so one that hangs starves no other.
pub(super) fn share(total: usize, datacenters: usize) -> Result<usize, SettingError> {
    let needed = FEWEST_CONNECTIONS * datacenters;
    if total < needed {
        return refuse(format!(
            "consul_connections is {total}, but {datacenters} datacenters need at least {needed}: \
             raise it, or name fewer in --failover"
        ));
    }
    Ok(total / datacenters)
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Budget {
    /// How many requests that do not block may run at once.
    pub fetches: usize,
    watch_connections: usize,
}

impl Budget {
    fn new(max_connections: usize) -> Self {
        let fetches = (max_connections / 8).min(6);
        // A fetch may dial just as the last one's socket returns to the pool, so it counts twice.
        // One more is left for a socket that is still closing.
        let watch_connections = max_connections - SHARED_WATCHES - 2 * fetches - 1;
        Self {
            fetches,
            watch_connections,
        }
    }

    /// How many services can have a watch of their own.
    pub fn watches(self, multiplexed: bool) -> usize {
        match multiplexed {
            true => self
                .watch_connections
                .saturating_mul(STREAMS_PER_CONNECTION),
            false => self.watch_connections,
        }
    }
}

pub(super) struct Connections {
    pub budget: Budget,
    /// Keeps sockets between requests, and negotiates the HTTP version.
    pooled: Mutex<reqwest::Client>,
    /// Closes each socket with its answer, so that an ended watch holds none.
    pub single_use: reqwest::Client,
    /// One HTTP/2 connection each. Every clone of an `Arc` stands for a stream.
    multiplexed: Mutex<Vec<Arc<reqwest::Client>>>,
}

impl Connections {
    pub fn new(settings: &ConsulSettings) -> Result<Self, SettingError> {
        let budget = Budget::new(settings.max_connections);
        Ok(Self {
            budget,
            pooled: Mutex::new(settings.endpoint.client(budget.fetches)?),
            single_use: settings.endpoint.client(0)?,
            multiplexed: Mutex::default(),
        })
    }

    pub fn pooled(&self) -> reqwest::Client {
        self.pooled.lock().clone()
    }

    /// Gives up the kept connections, whose far end may have gone without a word.
    pub fn renew(&self, settings: &ConsulSettings) {
        self.multiplexed.lock().clear();
        if let Ok(pooled) = settings.endpoint.client(self.budget.fetches) {
            *self.pooled.lock() = pooled;
        }
    }

    /// An HTTP/2 connection with room for one more stream, which is taken until the `Arc` drops.
    pub fn stream(&self, settings: &ConsulSettings) -> reqwest::Result<Arc<reqwest::Client>> {
        let mut connections = self.multiplexed.lock();
        let has_room = |client: &&Arc<_>| Arc::strong_count(client) <= STREAMS_PER_CONNECTION;
        if let Some(client) = connections.iter().find(has_room) {
            return Ok(client.clone());
        }
        // Without prior knowledge, every request that finds no connection dials its own.
        let client = Arc::new(
            settings
                .endpoint
                .builder()
                .http2_prior_knowledge()
                .build()?,
        );
        connections.push(client.clone());
        Ok(client)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_loop_of_any_speed_stays_under_consuls_limit() {
        let slots = Budget::new(64).watches(false);
        for millis in (100..300_000).step_by(50) {
            let lifetime = Duration::from_millis(millis);
            let held = watches_at_age(lifetime).min(slots) + SHARED_WATCHES;
            let wait = wait_at_age(lifetime).min(Duration::from_secs(30));
            let dead_sets = (wait + wait / 16).div_duration_f64(lifetime).ceil() as usize;
            let total = held * (1 + dead_sets);
            assert!(total <= 160, "{total} connections at {lifetime:?}");
        }
    }
}
