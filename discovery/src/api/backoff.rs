//! How often a source may ask: pauses after failures, and a rate limit between successes.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Short enough to catch up within two seconds of a source's return.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The pause after `failures` failures in a row. Jitter keeps replicas from retrying in step.
pub(crate) fn pause_after(failures: u32) -> Duration {
    let doubled = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
    doubled
        .min(LONGEST_PAUSE)
        .mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// How often a check-and-set write is tried before it fails.
pub(crate) const MAX_CAS_ATTEMPTS: u32 = 8;

/// Waits before the next try of a check-and-set write that another writer has beaten.
pub(crate) async fn wait_after_conflict(attempt: u32) {
    wait(pause_after(attempt) / 4).await;
}

/// A token bucket: a lone change is followed at once, and a storm at a steady rate.
#[derive(Debug, Clone)]
pub(crate) struct Pace {
    interval: Duration,
    burst: u32,
    full_at: Instant,
}

impl Pace {
    pub fn new(interval: Duration, burst: u32) -> Self {
        Self {
            interval,
            burst,
            full_at: Instant::now(),
        }
    }

    /// Spends `tokens`, and returns how long to wait before using them.
    pub fn spend(&mut self, tokens: u32, now: Instant) -> Duration {
        self.full_at = self.full_at.max(now) + self.interval * tokens;
        (self.full_at - now).saturating_sub(self.interval * self.burst)
    }

    /// Spends one token, if one is there now.
    pub fn try_spend(&mut self, now: Instant) -> bool {
        let is_available = self.clone().spend(1, now).is_zero();
        if is_available {
            self.spend(1, now);
        }
        is_available
    }
}

/// Unlike `sleep`, does not wait for the timer's next tick when there is nothing to wait for.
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
        assert!(pause_after(1) <= FIRST_PAUSE);
        for failures in [6, 40, u32::MAX] {
            assert!((LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(&pause_after(failures)));
        }
    }

    #[test]
    fn a_burst_is_free_and_then_the_rate_holds() {
        let mut pace = Pace::new(Duration::from_secs(1), 2);
        let now = Instant::now();
        let waits = [(); 4].map(|()| pace.spend(1, now).as_secs());
        assert_eq!(waits, [0, 0, 1, 2]);
        assert!(pace.spend(1, now + Duration::from_secs(9)).is_zero());
    }
}
