//! Decides which services get a watch of their own when there are too few watches for all.
//!
//! The services with the highest [`UsageScore`] get them. A *sweep* fetches every service in turn,
//! which finds the changes that no watch reports.

use std::time::Duration;

use tokio::time::Instant;

const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(40);
const CROWDED_SWEEP_ROUND: Duration = Duration::from_secs(10);
/// While watches lag, the sweep is how a service with no requests is seen to change.
const POLLING_SWEEP_ROUND: Duration = Duration::from_secs(1);
/// While every service has a watch that works, the sweep only checks on the watches.
const CHECKING_SWEEP_INTERVAL: Duration = Duration::from_millis(200);
const CHECKING_SWEEP_ROUND: Duration = Duration::from_secs(3);
const HALF_LIFE: Duration = Duration::from_secs(15);
/// The score that is left of a single use after a minute.
const IN_USE_SCORE: f64 = 1.0 / 16.0;
/// The score of a service with more than a stray request or two.
const BUSY_SCORE: f64 = 2.5;

/// How much a service was used lately. Each use adds 1, and the score halves every [`HALF_LIFE`].
///
/// The value kept is the time at which the score decays to [`IN_USE_SCORE`]. All scores decay at
/// one rate, so those times are in the order of the scores at any moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct UsageScore(Option<Instant>);

impl UsageScore {
    pub fn at(self, now: Instant) -> f64 {
        let half_lives = |span: Duration| span.div_duration_f64(HALF_LIFE);
        // Spans saturate, so one of the two is zero.
        let usage_score =
            |idle_at| IN_USE_SCORE * (half_lives(idle_at - now) - half_lives(now - idle_at)).exp2();
        self.0.map_or(0.0, usage_score)
    }

    pub fn in_use(self, now: Instant) -> bool {
        self.0 >= Some(now)
    }

    pub fn add_use(&mut self, now: Instant) {
        let half_lives = ((self.at(now) + 1.0) / IN_USE_SCORE).log2();
        self.0 = Some(now + HALF_LIFE.mul_f64(half_lives));
    }
}

/// The number of watches that the budget allows, and of services that want one.
#[derive(Debug, Clone, Copy)]
pub(super) struct WatchSlots {
    pub total: usize,
    pub services: usize,
}

impl WatchSlots {
    /// The slots kept for services that turn busy, since a watch cannot be taken back before its
    /// wait ends.
    fn spares(self) -> usize {
        self.total.div_ceil(8)
    }

    /// Whether some services must go without a watch.
    pub fn is_crowded(self) -> bool {
        self.services > self.total - self.spares()
    }

    /// The time between two reads of the sweep.
    pub fn sweep_interval(self, watches_lag: bool) -> Duration {
        let (interval, round) = if watches_lag {
            (MIN_SWEEP_INTERVAL, POLLING_SWEEP_ROUND)
        } else if self.is_crowded() {
            (MIN_SWEEP_INTERVAL, CROWDED_SWEEP_ROUND)
        } else {
            (CHECKING_SWEEP_INTERVAL, CHECKING_SWEEP_ROUND)
        };
        interval.max(round.div_f64(self.services.max(1) as f64))
    }

    /// How long the sweep takes to read every service.
    pub fn sweep_round(self) -> Duration {
        self.sweep_interval(false).mul_f64(self.services as f64)
    }

    /// Whether a service with this score may start a watch while `taken` are running.
    pub fn admit(self, usage_score: f64, taken: usize) -> bool {
        let free = self.total.saturating_sub(taken);
        if !self.is_crowded() || usage_score >= BUSY_SCORE {
            free > 0
        } else {
            usage_score >= IN_USE_SCORE && free > self.spares()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_catalog_is_watched_whole() {
        let slots = |services| WatchSlots {
            total: 48,
            services,
        };
        assert!(slots(42).admit(0.0, 41));
        assert!(!slots(43).admit(0.0, 0));
    }

    #[test]
    fn stray_requests_leave_the_spares_to_busy_services() {
        let slots = WatchSlots {
            total: 48,
            services: 1000,
        };
        assert!(slots.admit(1.0, 41) && !slots.admit(1.0, 42));
        assert!(slots.admit(9.0, 47) && !slots.admit(9.0, 48));
    }

    #[test]
    fn the_score_halves_with_time_and_keeps_its_order() {
        let ([mut busy, mut recent], start) = ([UsageScore::default(); 2], Instant::now());
        (0..8).for_each(|_| busy.add_use(start));
        let now = start + 2 * HALF_LIFE;
        recent.add_use(now);
        assert!((busy.at(now) - 2.0).abs() < 1e-6);
        assert!((recent.at(now + 5 * HALF_LIFE) - 1.0 / 32.0).abs() < 1e-6);
        assert!(busy > recent && recent > UsageScore::default());
    }

    #[test]
    fn one_use_counts_for_a_minute() {
        let (mut usage_score, now) = (UsageScore::default(), Instant::now());
        usage_score.add_use(now);
        assert!(usage_score.in_use(now + Duration::from_secs(59)));
        assert!(!usage_score.in_use(now + Duration::from_secs(61)));
    }
}
