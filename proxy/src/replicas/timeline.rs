//! Tells the age of another replica's record, without trusting that replica's clock.
//!
//! The store's versions rise with every write to any key. So a record was written between the two
//! of this replica's own writes whose versions enclose its version.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Together, these make the timeline reach back further than the age at which records are swept.
const MIN_SPACING: Duration = Duration::from_secs(2);
const CAPACITY: usize = 2048;
/// How far apart two clocks are taken to be, where the timeline cannot tell.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(60);

/// The versions and times of this replica's own writes, oldest first.
pub struct Timeline<V = tagway_discovery::Version>(VecDeque<(V, Instant)>);

impl<V> Default for Timeline<V> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<V: Ord + Copy> Timeline<V> {
    pub fn record(&mut self, version: V, now: Instant) {
        match self.0.back() {
            // The store has lost its state, and counts from the start.
            Some((last, _)) if version < *last => self.0.clear(),
            Some((_, time)) if now < *time + MIN_SPACING => return,
            _ => {}
        }
        if self.0.len() == CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back((version, now));
    }

    /// The age that a record at `version` has for certain.
    pub fn least_age(&self, version: V, now: Instant) -> Duration {
        let next_write = self.0.iter().find(|(own, _)| *own > version);
        next_write.map_or(Duration::ZERO, |(_, time)| now.duration_since(*time))
    }

    /// The age of a record at `version`. `by_clock` is its age by its writer's clock, which counts
    /// only as far as the timeline allows.
    pub fn age(&self, version: V, by_clock: Duration, now: Instant) -> Duration {
        let write_before = self.0.iter().rev().find(|(own, _)| *own < version);
        let likely = match write_before {
            Some((_, time)) => by_clock.min(now.duration_since(*time)),
            None => by_clock.saturating_sub(CLOCK_TOLERANCE),
        };
        likely.max(self.least_age(version, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_clock_moves_an_age_by_at_most_one_heartbeat() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let mut timeline = Timeline::default();
        for (version, time) in [(100, 0), (200, 10), (300, 20)] {
            timeline.record(version, start + seconds(time));
        }
        let now = start + seconds(25);
        let age = |version, by_clock| timeline.age(version, seconds(by_clock), now).as_secs();
        assert_eq!([age(150, 18), age(150, 0), age(150, 9000)], [18, 15, 25]);
        assert_eq!([age(350, 0), age(350, 9000)], [0, 5]);
        // A record from before the first write has no upper bound.
        assert_eq!([age(50, 0), age(50, 70), age(50, 600)], [25, 25, 540]);

        timeline.record(7, now);
        assert_eq!(timeline.least_age(9, now + seconds(3)), Duration::ZERO);
    }
}
