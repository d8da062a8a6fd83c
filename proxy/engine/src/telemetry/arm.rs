//! How the attempts on one side of a rollout went.
//!
//! It counts each request's first attempt, so that a failure stays in sight when a retry hides it.

use std::ops::Add;
use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Count, Durations, Histogram};

#[derive(Debug, Default)]
pub struct Arm {
    attempts: Count,
    errors: Count,
    latency: Histogram,
}

/// An arm at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub attempts: u64,
    pub errors: u64,
    /// To the response's head. Attempts that failed before one are left out: failing fast is no merit.
    pub latency: Durations,
}

impl Arm {
    pub fn observe(self: &Arc<Self>) -> Observation {
        Observation {
            arm: self.clone(),
            began: Some(Instant::now()),
            failed: false,
        }
    }

    pub fn read(&self) -> Tally {
        let errors = self.errors.get();
        Tally {
            attempts: self.attempts.get().max(errors),
            errors,
            latency: self.latency.read().unwrap_or_default(),
        }
    }
}

/// One attempt. If it is dropped unanswered, the wait until then counts as its latency.
pub struct Observation {
    arm: Arc<Arm>,
    /// Taken when the attempt is counted.
    began: Option<Instant>,
    failed: bool,
}

impl Observation {
    pub fn answered(&mut self) {
        if let Some(began) = self.began.take() {
            self.arm.attempts.add(1);
            self.arm.latency.record(began.elapsed());
        }
    }

    /// It may follow `answered`, as a broken body or a gRPC status does.
    pub fn failed(&mut self) {
        if self.began.take().is_some() {
            self.arm.attempts.add(1);
        }
        if !self.failed {
            self.failed = true;
            self.arm.errors.add(1);
        }
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        self.answered();
    }
}

impl Tally {
    pub fn successes(&self) -> u64 {
        self.attempts.saturating_sub(self.errors)
    }
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            attempts: self.attempts.saturating_add(other.attempts),
            errors: self.errors.saturating_add(other.errors),
            latency: self.latency + other.latency,
        }
    }
}
