//! Which services get a watch of their own when there are too few for all.

use std::time::Duration;

use tokio::time::Instant;

const FASTEST_SWEEP_STEP: Duration = Duration::from_millis(40);
const FASTEST_SWEEP_ROUND: Duration = Duration::from_secs(10);
/// While watches lag, the sweep is how a service with no requests is seen to change.
const POLLING_SWEEP_ROUND: Duration = Duration::from_secs(1);
/// While every service has a watch that works, the sweep only checks on the watches.
const CHECKING_SWEEP_STEP: Duration = Duration::from_millis(200);
const CHECKING_SWEEP_ROUND: Duration = Duration::from_secs(3);
const HALF_LIFE: Duration = Duration::from_secs(15);
/// What is left of a single use after a minute.
const IN_USE: f64 = 1.0 / 16.0;
/// More than a stray request or two.
const BUSY: f64 = 2.5;

/// How much a service was used lately.
///
/// It is kept as the time at which it cools to [`IN_USE`]. All cool at one rate, so the order of
/// those times is the order of heat at any moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Heat(Option<Instant>);

impl Heat {
    pub fn at(self, now: Instant) -> f64 {
        let half_lives = |span: Duration| span.div_duration_f64(HALF_LIFE);
        // Spans saturate, so one of the two is zero.
        let heat = |cool| IN_USE * (half_lives(cool - now) - half_lives(now - cool)).exp2();
        self.0.map_or(0.0, heat)
    }

    pub fn in_use(self, now: Instant) -> bool {
        self.0 >= Some(now)
    }

    pub fn add_use(&mut self, now: Instant) {
        let half_lives = ((self.at(now) + 1.0) / IN_USE).log2();
        self.0 = Some(now + HALF_LIFE.mul_f64(half_lives));
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Slots {
    pub total: usize,
    pub services: usize,
}

impl Slots {
    /// Kept for services that turn busy, since a watch cannot be taken back before its wait ends.
    fn spares(self) -> usize {
        self.total.div_ceil(8)
    }

    /// Whether some services must go without a watch.
    pub fn crowded(self) -> bool {
        self.services > self.total - self.spares()
    }

    /// The time between two reads of the sweep.
    pub fn sweep_step(self, watches_lag: bool) -> Duration {
        let (step, round) = if watches_lag {
            (FASTEST_SWEEP_STEP, POLLING_SWEEP_ROUND)
        } else if self.crowded() {
            (FASTEST_SWEEP_STEP, FASTEST_SWEEP_ROUND)
        } else {
            (CHECKING_SWEEP_STEP, CHECKING_SWEEP_ROUND)
        };
        step.max(round.div_f64(self.services.max(1) as f64))
    }

    /// How long the sweep takes to read every service.
    pub fn sweep_round(self) -> Duration {
        self.sweep_step(false).mul_f64(self.services as f64)
    }

    /// Whether a service this hot may start a watch while `taken` are running.
    pub fn admit(self, heat: f64, taken: usize) -> bool {
        let free = self.total.saturating_sub(taken);
        if !self.crowded() || heat >= BUSY {
            free > 0
        } else {
            heat >= IN_USE && free > self.spares()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_catalog_is_watched_whole() {
        let slots = |services| Slots {
            total: 48,
            services,
        };
        assert!(slots(42).admit(0.0, 41));
        assert!(!slots(43).admit(0.0, 0));
    }

    #[test]
    fn stray_requests_leave_the_spares_to_busy_services() {
        let slots = Slots {
            total: 48,
            services: 1000,
        };
        assert!(slots.admit(1.0, 41) && !slots.admit(1.0, 42));
        assert!(slots.admit(9.0, 47) && !slots.admit(9.0, 48));
    }

    #[test]
    fn heat_halves_with_time_and_keeps_its_order() {
        let ([mut busy, mut recent], start) = ([Heat::default(); 2], Instant::now());
        (0..8).for_each(|_| busy.add_use(start));
        let now = start + 2 * HALF_LIFE;
        recent.add_use(now);
        assert!((busy.at(now) - 2.0).abs() < 1e-6);
        assert!((recent.at(now + 5 * HALF_LIFE) - 1.0 / 32.0).abs() < 1e-6);
        assert!(busy > recent && recent > Heat::default());
    }

    #[test]
    fn one_use_counts_for_a_minute() {
        let (mut heat, now) = (Heat::default(), Instant::now());
        heat.add_use(now);
        assert!(heat.in_use(now + Duration::from_secs(59)));
        assert!(!heat.in_use(now + Duration::from_secs(61)));
    }
}
