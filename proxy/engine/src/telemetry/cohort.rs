//! How the attempts on one side of a rollout went.
//!
//! It counts each request's first attempt, so that a failure stays in sight when a retry hides it.

use std::ops::Add;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Count, Durations, Histogram};

#[derive(Debug, Default)]
pub struct CohortStats {
    attempts: Count,
    errors: Count,
    latency: Histogram,
}

/// An arm at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct CohortCounts {
    pub attempts: u64,
    pub errors: u64,
    /// To the response's head. Attempts that failed before one are left out: failing fast is no merit.
    pub latency: Durations,
}

impl CohortStats {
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

/// One attempt. If it is dropped unanswered, the wait until then counts as its latency.
pub struct Observation {
    cohort: Arc<CohortStats>,
    /// Taken when the attempt is counted.
    began: Option<Instant>,
    failed: bool,
}

impl Observation {
    pub fn answered(&mut self) {
        if let Some(began) = self.began.take() {
            self.cohort.attempts.add(1);
            self.cohort.latency.record(began.elapsed());
        }
    }

    /// It may follow `answered`, as a broken body or a gRPC status does.
    pub fn failed(&mut self) {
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
        self.answered();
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
