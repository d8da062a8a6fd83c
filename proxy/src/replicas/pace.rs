//! How often a replica writes its record. The intervals grow with the fleet, so that the load on
//! the store hardly does.

use std::time::Duration;

/// How long a replica that works may take to report a change, in a fleet of any size.
pub const REPORT_ALLOWANCE: Duration = Duration::from_secs(10);
/// How often a replica compares its state with its record. The comparison makes no request.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// A record that has not been written for this long is deleted.
pub const SWEEP_AGE: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// The time between two writes while nothing changes.
    pub heartbeat: Duration,
    /// The longest wait before a change is written. Later changes go into the same write.
    pub debounce: Duration,
}

impl Pace {
    pub fn of_fleet(replicas: usize) -> Self {
        let replicas = replicas as u64;
        Self {
            heartbeat: Duration::from_secs(replicas.clamp(10, 60)),
            debounce: Duration::from_millis(50 * replicas.clamp(4, 100)),
        }
    }

    pub fn next_heartbeat(self) -> Duration {
        self.heartbeat.mul_f64(0.9 + fastrand::f64() / 5.0)
    }

    pub fn next_debounce(self) -> Duration {
        spread(self.debounce)
    }

    /// The silence after which a replica with `heartbeat` counts as not responding. This replica's
    /// own heartbeat is added, since that is how exactly it can tell a record's age.
    pub fn silence_limit(self, heartbeat: Duration) -> Duration {
        heartbeat.min(SWEEP_AGE).mul_f64(1.5) + self.heartbeat
    }
}

/// The pause after `failures` failed writes in a row, which doubles up to `limit`.
pub fn retry_delay(failures: u32, limit: Duration) -> Duration {
    let doubled = Duration::from_millis(500).saturating_mul(2u32.saturating_pow(failures));
    spread(doubled.min(limit))
}

/// Between half of `longest` and all of it, so that replicas do not write in step.
fn spread(longest: Duration) -> Duration {
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn up_to_a_hundred_replicas_write_little_and_still_report_in_time() {
        for replicas in 1..=100 {
            let pace = Pace::of_fleet(replicas);
            let per_second = |interval: Duration| replicas as f64 / interval.as_secs_f64();
            assert!(per_second(pace.heartbeat) < 1.7, "{replicas}");
            assert!(per_second(pace.debounce.mul_f64(0.75)) < 27.0, "{replicas}");
            assert!(CHECK_INTERVAL + pace.debounce < REPORT_ALLOWANCE.mul_f64(0.6));
        }
    }
}
