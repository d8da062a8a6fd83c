//! Tracks whether the watches (blocking queries) on one URL can be relied on.
//!
//! A watch can hang on a dead connection, be answered from a view that has frozen, or fail every
//! time, all while plain reads work. Only a current response from a watch restores trust in it.

use std::time::Duration;

use tokio::time::Instant;

/// How long a watch may take to report a change that a plain read has already shown.
pub(super) const DELIVERY_TIMEOUT: Duration = Duration::from_secs(1);
/// A watch that is not trusted waits this briefly, so that its recovery shows soon.
const UNTRUSTED_WATCH_WAIT: Duration = Duration::from_secs(2);
const FAILURES_BEFORE_PROBLEM: u32 = 3;
const BASE_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

/// The recent failures and lag of the watches on one URL.
#[derive(Debug, Default)]
pub(super) struct WatchHealth {
    /// Failures in a row. Plain reads that work do not reset this.
    failures: u32,
    last_failure: String,
    retry_at: Option<Instant>,
    /// When a plain read first showed a change that the watch has not.
    behind_since: Option<Instant>,
}

impl WatchHealth {
    pub fn succeeded(&mut self) {
        *self = Self::default();
    }

    /// The first failure is retried at once, and later ones after a growing pause.
    pub fn failed(&mut self, cause: String) {
        if self.failures > 0 {
            let doubled = BASE_RETRY_DELAY.saturating_mul(2_u32.saturating_pow(self.failures - 1));
            let pause = doubled
                .min(MAX_RETRY_DELAY)
                .mul_f64(0.5 + fastrand::f64() / 2.0);
            self.retry_at = Some(Instant::now() + pause);
        }
        self.failures = self.failures.saturating_add(1);
        self.last_failure = cause;
    }

    /// Records that a plain read has shown a change which the watch has not.
    pub fn mark_behind(&mut self) {
        self.behind_since.get_or_insert_with(Instant::now);
    }

    pub fn is_trusted(&self) -> bool {
        self.failures == 0 && self.behind_since.is_none()
    }

    pub fn has_missed_a_change(&self) -> bool {
        self.behind_since
            .is_some_and(|since| since.elapsed() >= DELIVERY_TIMEOUT)
    }

    /// The pause before the next watch.
    pub fn pause(&self) -> Duration {
        self.retry_at
            .map_or(Duration::ZERO, |at| at - Instant::now())
    }

    /// The `wait` of the next watch.
    pub fn wait(&self, usual: Duration) -> Duration {
        if self.is_trusted() {
            usual
        } else {
            usual.min(UNTRUSTED_WATCH_WAIT)
        }
    }

    /// The message for the operator about the watch on `subject`, if it lags or keeps failing.
    pub fn lag(&self, subject: &str) -> Option<String> {
        if self.has_missed_a_change() {
            Some(format!(
                "the watch on {subject} missed a change that a plain read shows: its connection may \
                 hang, or the agent's streamed view may lag"
            ))
        } else if self.failures >= FAILURES_BEFORE_PROBLEM {
            let cause = &self.last_failure;
            Some(format!("watches on {subject} keep failing: {cause}"))
        } else {
            None
        }
    }
}
