//! What a pool or an endpoint has served since the control plane last looked.
//!
//! One task empties each [`Meter`] once a second. A meter is reset when it is read, so that task
//! keeps no copy of the earlier values.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::histogram::{BUCKETS, bucket_of};
use super::{Cause, CauseCounts};

/// Counts requests by latency, and errors by cause. The counts are allocated on first use.
#[derive(Debug, Default)]
pub struct Meter(OnceLock<Box<Counts>>);

#[derive(Debug)]
struct Counts {
    latency: [AtomicU32; BUCKETS],
    errors: CauseCounts,
    has_answered: AtomicBool,
    /// The hash of a URL that was answered lately. Zero if that answer was late.
    prompt_url: AtomicU64,
    overdue: AtomicU32,
    newly_overdue: AtomicU32,
    newly_stalled: AtomicU32,
    longest_wait_millis: AtomicU32,
}

/// The contents of a [`Meter`]. Only an endpoint's meter knows of answers and overdue requests.
#[derive(Debug, Default)]
pub struct Reading {
    /// The requests that have ended, by the index of their bucket in [`Durations`](super::Durations).
    pub latency: Vec<(u8, u32)>,
    pub errors: Vec<(Cause, u64)>,
    /// Whether any response head has arrived.
    pub has_answered: bool,
    /// The requests that are waiting for a response head now, and have been for a while.
    pub overdue: u32,
    /// The requests that have become overdue since the last reading.
    pub newly_overdue: u32,
    /// Those of them that ask for a URL which the endpoint has just answered promptly.
    pub newly_stalled: u32,
    /// The longest wait of an overdue request that then got a good response.
    pub longest_wait: Duration,
}

impl Reading {
    pub fn requests(&self) -> u64 {
        let counts = self.latency.iter().map(|(_, count)| u64::from(*count));
        counts.sum()
    }

    pub fn is_empty(&self) -> bool {
        self.latency.is_empty()
            && self.errors.is_empty()
            && !self.has_answered
            && self.overdue == 0
            && self.newly_overdue == 0
    }
}

impl Meter {
    fn counts(&self) -> &Counts {
        self.0.get_or_init(|| {
            Box::new(Counts {
                latency: [const { AtomicU32::new(0) }; _],
                errors: CauseCounts::default(),
                has_answered: AtomicBool::new(false),
                prompt_url: AtomicU64::new(0),
                newly_stalled: AtomicU32::new(0),
                overdue: AtomicU32::new(0),
                newly_overdue: AtomicU32::new(0),
                longest_wait_millis: AtomicU32::new(0),
            })
        })
    }

    /// Counts a request that has ended. `wait` is the time until its response head or its failure.
    pub fn record(&self, wait: Duration, error: Option<Cause>) {
        let counts = self.counts();
        counts.latency[bucket_of(wait.as_micros() as u64)].fetch_add(1, Relaxed);
        if let Some(cause) = error {
            counts.errors.add(cause);
        }
    }

    /// Notes a response head. Only the first one after a reading writes, and has its URL hashed.
    pub(crate) fn record_answer(&self, url_hash: impl FnOnce() -> u64) {
        let counts = self.counts();
        if !counts.has_answered.load(Relaxed) {
            counts.has_answered.store(true, Relaxed);
            counts.prompt_url.store(url_hash(), Relaxed);
        }
    }

    /// Counts a request as overdue, until `end_overdue` is called.
    pub(crate) fn begin_overdue(&self, url_hash: u64) {
        let counts = self.counts();
        counts.overdue.fetch_add(1, Relaxed);
        counts.newly_overdue.fetch_add(1, Relaxed);
        if counts.prompt_url.load(Relaxed) == url_hash {
            counts.newly_stalled.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn end_overdue(&self) {
        self.counts().overdue.fetch_sub(1, Relaxed);
    }

    /// Notes that an overdue request got a good response after `wait`.
    pub(crate) fn record_late_answer(&self, wait: Duration) {
        let millis = wait.as_millis().try_into().unwrap_or(u32::MAX);
        self.counts().longest_wait_millis.fetch_max(millis, Relaxed);
        self.counts().prompt_url.store(0, Relaxed);
    }

    pub fn is_used(&self) -> bool {
        self.0.get().is_some()
    }

    /// Returns what has happened since the last call.
    pub fn take(&self) -> Reading {
        let Some(counts) = self.0.get() else {
            return Reading::default();
        };
        let buckets = (0..).zip(&counts.latency);
        Reading {
            latency: buckets
                .filter(|(_, count)| count.load(Relaxed) > 0)
                .map(|(bucket, count)| (bucket, count.swap(0, Relaxed)))
                .collect(),
            errors: counts.errors.take(),
            has_answered: counts.has_answered.swap(false, Relaxed),
            overdue: counts.overdue.load(Relaxed),
            newly_overdue: counts.newly_overdue.swap(0, Relaxed),
            newly_stalled: counts.newly_stalled.swap(0, Relaxed),
            longest_wait: Duration::from_millis(counts.longest_wait_millis.swap(0, Relaxed).into()),
        }
    }
}
