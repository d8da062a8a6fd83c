//! A lock-free latency histogram, for the metrics and for rollouts.
//!
//! The buckets run from 100 µs to 100 s, and each is about a fifth wider than the one before.
//! [`Histogram`] records, and [`Durations`] is a snapshot to compute with.

use std::ops::{Add, Sub};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The bounds within one decade, about four per doubling. They are round numbers, so that round
/// bounds can be exported.
const DECADE_BOUNDS: [u64; 13] = [
    100, 120, 140, 170, 200, 250, 300, 350, 400, 500, 600, 700, 850,
];

/// The upper bounds of the buckets, in microseconds. A bucket includes its upper bound.
const BOUNDS: [u64; 6 * DECADE_BOUNDS.len() + 1] = {
    let mut bounds = [0; _];
    let mut at = 0;
    while at < bounds.len() {
        bounds[at] =
            DECADE_BOUNDS[at % DECADE_BOUNDS.len()] * 10_u64.pow((at / DECADE_BOUNDS.len()) as u32);
        at += 1;
    }
    bounds
};

/// The number of buckets. The last has no upper bound.
pub(super) const BUCKETS: usize = BOUNDS.len() + 1;

/// The bounds that Prometheus gets. They are few because each costs a series. All are among
/// `BOUNDS`.
const EXPORTED_BOUNDS: [u64; 14] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 60_000_000,
];

/// A histogram that many threads record into. The buckets are allocated on first use.
#[derive(Debug, Default)]
pub struct Histogram(OnceLock<Box<Buckets>>);

#[derive(Debug)]
struct Buckets {
    counts: [AtomicU64; BUCKETS],
    sum_micros: AtomicU64,
}

impl Histogram {
    pub fn record(&self, duration: Duration) {
        let buckets = self.0.get_or_init(|| {
            Box::new(Buckets {
                counts: [const { AtomicU64::new(0) }; _],
                sum_micros: AtomicU64::new(0),
            })
        });
        let micros = duration.as_micros() as u64;
        buckets.counts[bucket_of(micros)].fetch_add(1, Relaxed);
        buckets.sum_micros.fetch_add(micros, Relaxed);
    }

    /// A snapshot, or `None` if nothing has been recorded.
    pub fn read(&self) -> Option<Durations> {
        self.0.get().map(|buckets| Durations {
            counts: buckets.counts.each_ref().map(|count| count.load(Relaxed)),
            sum_micros: buckets.sum_micros.load(Relaxed),
        })
    }
}

pub(super) fn bucket_of(micros: u64) -> usize {
    BOUNDS.partition_point(|bound| *bound < micros)
}

fn lower_bound(bucket: usize) -> u64 {
    bucket.checked_sub(1).map_or(0, |below| BOUNDS[below])
}

/// A histogram at one moment. Subtract an earlier one to get what happened in between.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Sparse", into = "Sparse")]
pub struct Durations {
    /// The count in each bucket, from the shortest durations to the longest.
    pub counts: [u64; BUCKETS],
    sum_micros: u64,
}

impl Durations {
    pub fn count(&self) -> u64 {
        self.counts.into_iter().fold(0, u64::saturating_add)
    }

    /// Estimates how many durations exceed `limit`, assuming an even spread within a bucket.
    pub fn count_above(&self, limit: Duration) -> f64 {
        let micros = limit.as_micros().try_into().unwrap_or(u64::MAX);
        let bucket = bucket_of(micros);
        let Some(upper) = BOUNDS.get(bucket) else {
            return 0.0;
        };
        let part = (upper - micros) as f64 / (upper - lower_bound(bucket)) as f64;
        let beyond = self.counts[bucket + 1..].iter().map(|count| *count as f64);
        beyond.sum::<f64>() + part * self.counts[bucket] as f64
    }

    pub fn sum(&self) -> Duration {
        Duration::from_micros(self.sum_micros)
    }

    /// Estimates a quantile, assuming an even spread within a bucket. Returns `None` if the
    /// histogram is empty.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let mut rank = fraction.clamp(0.0, 1.0) * self.count() as f64;
        for (bucket, count) in self.counts.iter().map(|count| *count as f64).enumerate() {
            if count > 0.0 && rank <= count {
                let lower = lower_bound(bucket);
                let width = BOUNDS.get(bucket).map_or(0, |upper| upper - lower);
                let within = (width as f64 * rank / count) as u64;
                return Some(Duration::from_micros(lower + within));
            }
            rank -= count;
        }
        None
    }

    /// Each exported bound in seconds, with the count of durations up to it.
    pub fn cumulative(&self) -> [(f64, u64); EXPORTED_BOUNDS.len()] {
        EXPORTED_BOUNDS.map(|bound| {
            (
                bound as f64 / 1e6,
                self.counts[..=bucket_of(bound)].iter().sum(),
            )
        })
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            counts: std::array::from_fn(|at| with(self.counts[at], other.counts[at])),
            sum_micros: with(self.sum_micros, other.sum_micros),
        }
    }
}

/// The serialized form: the sum, and each non-empty bucket as its bound and count. A release with
/// different bounds can therefore read it.
#[derive(Serialize, Deserialize)]
struct Sparse(u64, Vec<(u64, u64)>);

impl From<Durations> for Sparse {
    fn from(durations: Durations) -> Self {
        let buckets = BOUNDS.into_iter().chain([u64::MAX]).zip(durations.counts);
        Self(
            durations.sum_micros,
            buckets.filter(|(_, count)| *count > 0).collect(),
        )
    }
}

impl From<Sparse> for Durations {
    fn from(Sparse(sum_micros, buckets): Sparse) -> Self {
        let mut counts = [0; BUCKETS];
        for (bound, count) in buckets {
            // The cap is far above any real count, and low enough that no sum overflows.
            counts[bucket_of(bound)] = count.min(1 << 48);
        }
        Self { counts, sum_micros }
    }
}

impl Default for Durations {
    fn default() -> Self {
        Self {
            counts: [0; _],
            sum_micros: 0,
        }
    }
}

impl Add for Durations {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl Sub for Durations {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_micros(all: impl IntoIterator<Item = u64>) -> Durations {
        let histogram = Histogram::default();
        all.into_iter()
            .for_each(|micros| histogram.record(Duration::from_micros(micros)));
        histogram.read().unwrap_or_default()
    }

    #[test]
    fn an_exported_bucket_ends_exactly_at_its_bound() {
        for (at, bound) in EXPORTED_BOUNDS.into_iter().enumerate() {
            assert_eq!(of_micros([bound, bound + 1]).cumulative()[at].1, 1);
        }
    }

    #[test]
    fn quantiles_are_near_the_true_ones() {
        let even = of_micros((1..=1000).map(|millis| millis * 1000));
        for fraction in [0.1, 0.5, 0.99] {
            let found = even.quantile(fraction).unwrap().as_secs_f64();
            assert!((found / fraction - 1.0).abs() < 0.01, "{found}");
        }
        let beyond = of_micros([3_600_000_000]).quantile(0.5);
        assert_eq!(beyond, Some(Duration::from_secs(100)));
        assert_eq!(of_micros([]).quantile(0.5), None);
    }

    #[test]
    fn the_count_above_a_limit_takes_a_part_of_its_bucket() {
        let even = of_micros((1..=1000).map(|millis| millis * 1000));
        assert_eq!(even.count_above(Duration::from_millis(525)), 475.0);
        assert_eq!(even.count_above(Duration::ZERO), 1000.0);
        assert_eq!(even.count_above(Duration::MAX), 0.0);
    }

    #[test]
    fn readings_add_and_subtract() {
        let (first, second, both) = (of_micros([5]), of_micros([900]), of_micros([5, 900]));
        assert_eq!(first + second, both);
        assert_eq!(both - first, second);
    }
}
