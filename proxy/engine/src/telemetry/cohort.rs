//! The statistics of one cohort of a rollout: its baseline or its candidate.
//!
//! Only each request's first attempt is counted, so a failure stays visible when a retry hides it
//! from the client.

use std::ops::Add;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Count, Durations, Histogram};

/// The live counters of one cohort.
#[derive(Debug, Default)]
pub struct CohortStats {
    attempts: Count,
    errors: Count,
    latency: Histogram,
}

/// A snapshot of [`CohortStats`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CohortCounts {
    pub attempts: u64,
    pub errors: u64,
    /// The time to the response head. Attempts that failed before a head are left out, so that
    /// failing fast does not look good.
    pub latency: Durations,
}

impl CohortStats {
    /// Starts to time one attempt.
    pub fn observe(self: &Arc<Self>) -> Observation {
        Observation {
            cohort: self.clone(),
            began: Some(Instant::now()),
            failed: false,
        }
    }

    pub fn read(&self) -> CohortCounts {
        let errors = self.errors.get();
        CohortCounts {
            attempts: self.attempts.get().max(errors),
            errors,
            latency: self.latency.read().unwrap_or_default(),
        }
    }
}

/// One attempt that is being timed. If it is dropped with no response, the wait until then counts
/// as its latency.
pub struct Observation {
    cohort: Arc<CohortStats>,
    /// `None` once the attempt has been counted.
    began: Option<Instant>,
    failed: bool,
}

impl Observation {
    /// Leaves the attempt uncounted.
    pub fn discard(mut self) {
        self.began = None;
    }

    /// Counts the attempt and its latency, when a good response head arrives.
    pub fn record_response(&mut self) {
        if let Some(began) = self.began.take() {
            self.cohort.attempts.add(1);
            self.cohort.latency.record(began.elapsed());
        }
    }

    /// Counts the attempt as an error, once. This may follow a good head, as a broken body or a
    /// gRPC status does.
    pub fn record_failure(&mut self) {
        if self.began.take().is_some() {
            self.cohort.attempts.add(1);
        }
        if !self.failed {
            self.failed = true;
            self.cohort.errors.add(1);
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        self.record_response();
    }
}

impl CohortCounts {
    pub fn successes(&self) -> u64 {
        self.attempts.saturating_sub(self.errors)
    }
}

impl Add for CohortCounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            attempts: self.attempts.saturating_add(other.attempts),
            errors: self.errors.saturating_add(other.errors),
            latency: self.latency + other.latency,
        }
    }
}
