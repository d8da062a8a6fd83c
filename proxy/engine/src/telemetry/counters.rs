//! The request metrics of one pool.
//!
//! A request reaches its [`Counters`] through its route, so recording needs no lookup by label.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{AssetOutcome, CauseCounts, Histogram, Meter};

#[derive(Debug, Default)]
pub struct Counters {
    /// Requests by status code. Each class of a hundred codes is allocated on first use.
    requests: [OnceLock<Box<[AtomicU64; 100]>>; 10],
    /// The time from a request head to its response head.
    pub latency: Histogram,
    /// Bytes from clients: request bodies, and everything that they send through tunnels.
    pub bytes_in: Count,
    pub bytes_out: Count,
    /// Attempts that failed in this pool and were retried.
    pub retries: Count,
    pub ejections: Count,
    /// Requests for assets that got a 404 in this pool, by [`AssetOutcome`].
    pub asset_fallbacks: [Count; AssetOutcome::ALL.len()],
    /// The pages that `errors` filters have sent, and those that they could not get.
    pub error_pages_served: Count,
    pub error_pages_failed: Count,
    pub tcp_relayed: Count,
    pub tcp_refused: Count,
    pub udp_relayed: Count,
    pub udp_refused: Count,
    /// Datagrams passed on from clients, and to them.
    pub datagrams_in: Count,
    pub datagrams_out: Count,
    /// Requests and TCP connections that failed, as their clients saw it, or that maintenance
    /// turned away.
    pub errors: CauseCounts,
    /// The latest requests and TCP connections, as their clients saw them.
    pub meter: Meter,
}

/// A counter that only goes up.
#[derive(Debug, Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn add(&self, amount: u64) {
        // Skip zero, so that requests with no body do not contend for the cache line.
        if amount > 0 {
            self.0.fetch_add(amount, Ordering::Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Counters {
    /// Counts one request with this status.
    pub fn count(&self, status: u16) {
        let status = usize::from(status.min(999));
        let zeros = || Box::new([const { AtomicU64::new(0) }; 100]);
        self.requests[status / 100].get_or_init(zeros)[status % 100]
            .fetch_add(1, Ordering::Relaxed);
    }

    pub fn is_used(&self) -> bool {
        self.tcp_relayed.get() > 0
            || self.datagrams_in.get() > 0
            || self.requests.iter().any(|codes| codes.get().is_some())
    }

    /// The TCP connections and UDP flows, whether relayed or refused.
    pub fn connections(&self) -> u64 {
        let tcp = self.tcp_relayed.get() + self.tcp_refused.get();
        tcp + self.udp_relayed.get() + self.udp_refused.get()
    }

    /// The status codes seen, each with its count.
    pub fn requests(&self) -> impl Iterator<Item = (usize, u64)> {
        let hundreds = self.requests.iter().enumerate();
        hundreds
            .filter_map(|(hundred, counts)| Some((hundred * 100..).zip(counts.get()?.iter())))
            .flatten()
            .map(|(status, count)| (status, count.load(Ordering::Relaxed)))
            .filter(|(_, count)| *count > 0)
    }
}
