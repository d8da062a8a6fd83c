//! Tells from this replica's own writes whether the store has lately been down.
//!
//! An outage of the store silences every replica. So until they have had time to write again, their
//! silence does not show that they are dead.

use std::time::{Duration, Instant};

use super::pace::REPORT_ALLOWANCE;

#[derive(Default)]
pub struct OwnWrites {
    /// The time after which the next write is late.
    due: Option<Instant>,
    last_late_write: Option<Instant>,
}

impl OwnWrites {
    /// Records a write that has succeeded, and that promised another within `heartbeat`.
    pub fn record(&mut self, heartbeat: Duration, now: Instant) {
        if self.is_overdue(now) {
            self.last_late_write = Some(now);
        }
        self.due = Some(now + heartbeat.mul_f64(1.5));
    }

    pub fn show_recent_outage(&self, now: Instant) -> bool {
        let is_recent = |time| now < time + REPORT_ALLOWANCE;
        self.is_overdue(now) || self.last_late_write.is_some_and(is_recent)
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.due.is_some_and(|due| now > due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_shows_until_the_others_have_had_time_to_write() {
        let (start, mut writes) = (Instant::now(), OwnWrites::default());
        let shows_outage = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            if [0, 11, 50, 60, 70].contains(second) {
                writes.record(Duration::from_secs(10), now);
            }
            writes.show_recent_outage(now)
        };
        assert!((0..80).filter(shows_outage).eq(27..60));
    }
}
