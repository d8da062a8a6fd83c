//! Limits how often a source sends requests to Consul or Nomad.
//!
//! Failures are retried with exponential backoff and jitter, and successful reads are rate-limited
//! by a [`TokenBucket`].

use std::time::Duration;

use tokio::time::Instant;

const BASE_RETRY_DELAY: Duration = Duration::from_millis(50);
/// The cap is short enough to catch up within two seconds of a source's return.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The delay after `failures` failures in a row. Jitter keeps replicas from retrying in step.
pub(crate) fn retry_delay(failures: u32) -> Duration {
    let doubled = BASE_RETRY_DELAY.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
    doubled
        .min(MAX_RETRY_DELAY)
        .mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// How often a check-and-set write is tried before it fails.
pub(crate) const MAX_CAS_ATTEMPTS: u32 = 8;

/// Waits before the next try of a check-and-set write that another writer has beaten.
pub(crate) async fn wait_after_conflict(attempt: u32) {
    wait(retry_delay(attempt) / 4).await;
}

/// A rate limit of one token per `interval`, with bursts of `burst`. A single change is read at
/// once, and a stream of changes at a steady rate.
#[derive(Debug, Clone)]
pub(crate) struct TokenBucket {
    interval: Duration,
    burst: u32,
    full_at: Instant,
}

impl TokenBucket {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst,
            full_at: Instant::now(),
        }
    }

    /// Takes `tokens`, in advance if need be, and returns how long to wait before using them.
    pub fn reserve(&mut self, tokens: u32, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + self.interval * tokens;
        (self.full_at - now).saturating_sub(self.interval * self.burst)
    }

    /// Takes one token if one is available without waiting.
    pub fn try_acquire(&mut self, now: Instant) -> bool {
        let is_available = self.clone().reserve(1, now).is_zero();
        if is_available {
            self.reserve(1, now);
        }
        is_available
    }
}

/// Sleeps for `pause`. Unlike `sleep`, a zero pause does not wait for the timer's next tick.
pub(crate) async fn wait(pause: Duration) {
    if !pause.is_zero() {
        tokio::time::sleep(pause).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_a_cap() {
        assert!(retry_delay(1) <= BASE_RETRY_DELAY);
        for failures in [6, 40, u32::MAX] {
            assert!((MAX_RETRY_DELAY / 2..=MAX_RETRY_DELAY).contains(&retry_delay(failures)));
        }
    }

    #[test]
    fn a_burst_is_free_and_then_the_rate_holds() {
        let mut rate_limit = TokenBucket::new(Duration::from_secs(1), 2);
        let now = Instant::now();
        let waits = [(); 4].map(|()| rate_limit.reserve(1, now).as_secs());
        assert_eq!(waits, [0, 0, 1, 2]);
        assert!(
            rate_limit
                .reserve(1, now + Duration::from_secs(9))
                .is_zero()
        );
    }
}
