//! Which services get a watch of their own when there are too few for all.

use std::time::Duration;

use tokio::time::Instant;

const FASTEST_SWEEP_STEP: Duration = Duration::from_millis(40);
const FASTEST_SWEEP_ROUND: Duration = Duration::from_secs(10);
const HALF_LIFE: Duration = Duration::from_secs(15);
/// What is left of a single use after a minute.
const IN_USE: f64 = 1.0 / 16.0;
/// More than a stray request or two.
const BUSY: f64 = 2.5;

/// How much a service was used lately.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Heat(Option<(f64, Instant)>);

impl Heat {
    pub fn at(self, now: Instant) -> f64 {
        let cooled =
            |(heat, since): (f64, Instant)| heat / (now - since).div_duration_f64(HALF_LIFE).exp2();
        self.0.map_or(0.0, cooled)
    }

    pub fn in_use(self, now: Instant) -> bool {
        self.at(now) >= IN_USE
    }

    pub fn add_use(&mut self, now: Instant) {
        self.0 = Some((self.at(now) + 1.0, now));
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
    pub fn sweep_step(self) -> Duration {
        FASTEST_SWEEP_STEP.max(FASTEST_SWEEP_ROUND.div_f64(self.services.max(1) as f64))
    }

    /// How long the sweep takes to read every service.
    pub fn sweep_round(self) -> Duration {
        self.sweep_step().mul_f64(self.services as f64)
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
    fn one_use_counts_for_a_minute() {
        let (mut heat, now) = (Heat::default(), Instant::now());
        heat.add_use(now);
        assert!(heat.in_use(now + Duration::from_secs(59)));
        assert!(!heat.in_use(now + Duration::from_secs(61)));
    }
}
