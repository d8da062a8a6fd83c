//! The last ten seconds of one pool's requests, or of one instance's attempts.
//!
//! A [`Window`] stores only the latency buckets and the causes that each second has used, at four
//! bytes for a bucket. An idle pool or instance has no window at all.

use std::collections::{BTreeMap, VecDeque};

use tagway_engine::telemetry::{Cause, Durations, Reading};

/// The monitor's time: whole seconds since it started.
pub type Second = u64;

/// The length of a window.
pub const WINDOW: Second = 10;

#[derive(Default)]
pub struct Window {
    /// The first second with traffic since the window was last empty.
    opened: Second,
    /// The second of the last `add`.
    now: Second,
    latency: VecDeque<BucketCount>,
    errors: VecDeque<(Second, Cause, u64)>,
}

/// Requests of one second that fell in one latency bucket.
struct BucketCount {
    /// The lowest byte of the second, which is enough to tell an age within a window.
    second: u8,
    bucket: u8,
    count: u16,
}

/// The sum of one or more windows.
#[derive(Default)]
pub struct RecentTraffic {
    /// The length of the period, which is shorter than a window if the traffic has just begun.
    pub seconds: u64,
    pub latency: Durations,
    pub errors: BTreeMap<Cause, u64>,
}

impl Window {
    /// Moves the window on to `now`, and adds that second's reading.
    pub fn add(&mut self, now: Second, reading: &Reading) {
        if now - self.now >= WINDOW {
            self.latency.clear();
        }
        let is_old = |it: &mut BucketCount| (now as u8).wrapping_sub(it.second) >= WINDOW as u8;
        while self.latency.pop_front_if(is_old).is_some() {}
        self.errors.retain(|(second, ..)| now - second < WINDOW);
        if self.is_empty() {
            self.opened = now;
        }
        self.now = now;

        // Doubling, as a queue grows by default, would waste up to half of the monitor's memory.
        self.latency.reserve_exact(reading.latency.len());
        for &(bucket, mut remaining) in &reading.latency {
            while remaining > 0 {
                let count = remaining.try_into().unwrap_or(u16::MAX);
                remaining -= u32::from(count);
                self.latency.push_back(BucketCount {
                    second: now as u8,
                    bucket,
                    count,
                });
            }
        }
        let errors = reading.errors.iter();
        self.errors
            .extend(errors.map(|&(cause, count)| (now, cause, count)));
    }

    pub fn is_empty(&self) -> bool {
        self.latency.is_empty() && self.errors.is_empty()
    }

    pub fn requests(&self) -> u64 {
        self.latency.iter().map(|it| u64::from(it.count)).sum()
    }

    /// Each second's count of each cause.
    pub fn errors(&self) -> impl Iterator<Item = (Second, Cause, u64)> {
        self.errors.iter().copied()
    }

    pub fn errors_of(&self, wanted: Cause) -> u64 {
        let errors = self.errors().filter(|(_, cause, _)| *cause == wanted);
        errors.map(|(.., count)| count).sum()
    }
}

impl RecentTraffic {
    /// Returns `None` if the windows hold no request.
    pub fn of<'w>(windows: impl IntoIterator<Item = &'w Window>) -> Option<Self> {
        let mut sum = Self::default();
        for window in windows.into_iter().filter(|window| !window.is_empty()) {
            sum.seconds = sum.seconds.max(WINDOW.min(window.now - window.opened + 1));
            for entry in &window.latency {
                sum.latency.counts[usize::from(entry.bucket)] += u64::from(entry.count);
            }
            for (_, cause, count) in window.errors() {
                *sum.errors.entry(cause).or_default() += count;
            }
        }
        (sum.latency.count() > 0).then_some(sum)
    }
}
