//! The connections to Consul, and how their budget is divided between fetches and watches.
//!
//! Consul locks out a whole host that holds too many, and counts an abandoned blocking query until
//! its wait ends. So a watch keeps its slot until Consul answers it, except after an outage. A
//! process that ends abandons all its watches, so a new process has few of them, with short waits.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::settings::ConsulSettings;
use crate::api::{SettingError, invalid_setting};

/// Consul allows 250, but a proxy in front of it may allow only the 100 that RFC 9113 recommends.
const STREAMS_PER_CONNECTION: usize = 100;
/// The watches that belong to no one service: the catalog, policy, Fabio's route commands and the
/// health checks.
const SHARED_WATCHES: usize = 4;
const MIN_CONNECTIONS: usize = 8;

/// The longest wait of a watch for a process of this age. The watches that it abandons then end
/// after a small part of its lifetime, so those of a crash loop do not add up.
pub(super) fn wait_at_age(age: Duration) -> Duration {
    (age / 8).max(Duration::from_secs(1))
}

/// The most watches on services for a process of this age. This limit covers a process that lives
/// for under a second.
pub(super) fn watches_at_age(age: Duration) -> usize {
    4 + (age.as_secs_f64() * 40.0) as usize
}

/// Each datacenter's part of the budget. No datacenter can borrow, so one that hangs starves no
/// other.
pub(super) fn share(total: usize, datacenters: usize) -> Result<usize, SettingError> {
    let needed = MIN_CONNECTIONS * datacenters;
    if total < needed {
        return invalid_setting(format!(
            "consul_connections is {total}, but {datacenters} datacenters need at least {needed}: \
             raise it, or name fewer in --failover"
        ));
    }
    Ok(total / datacenters)
}

/// A datacenter's connections, divided by use.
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
        // A further slot is left for a socket that is still closing.
        let watch_connections = max_connections - SHARED_WATCHES - 2 * fetches - 1;
        Self {
            fetches,
            watch_connections,
        }
    }

    /// How many services can have a watch of their own.
    pub fn watches(self, multiplexed: bool) -> usize {
        if multiplexed {
            self.watch_connections
                .saturating_mul(STREAMS_PER_CONNECTION)
        } else {
            self.watch_connections
        }
    }
}

/// The HTTP clients through which a datacenter's requests go.
pub(super) struct Connections {
    pub budget: Budget,
    /// Keeps sockets between requests, and negotiates the HTTP version.
    pooled: Mutex<reqwest::Client>,
    /// Closes each socket after its response, so that an ended watch holds none.
    pub single_use: reqwest::Client,
    /// Each client is one HTTP/2 connection, and every clone of its `Arc` stands for a stream.
    multiplexed: Mutex<Vec<Arc<reqwest::Client>>>,
}

impl Connections {
    pub fn new(settings: &ConsulSettings) -> Result<Self, SettingError> {
        let budget = Budget::new(settings.max_connections);
        Ok(Self {
            budget,
            pooled: Mutex::new(settings.api.client(budget.fetches)?),
            single_use: settings.api.client(0)?,
            multiplexed: Mutex::default(),
        })
    }

    pub fn pooled(&self) -> reqwest::Client {
        self.pooled.lock().clone()
    }

    /// Drops the pooled connections, whose peer may have gone without closing them.
    pub fn renew(&self, settings: &ConsulSettings) {
        self.multiplexed.lock().clear();
        if let Ok(pooled) = settings.api.client(self.budget.fetches) {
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
        let client = Arc::new(settings.api.builder().http2_prior_knowledge().build()?);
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
