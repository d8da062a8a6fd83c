//! The last hour of each pool's traffic, in a compact form.
//!
//! A period holds one [`Sample`] of 12 bytes for each pool that had requests in it. A sample names
//! its pool by a number, and a name is kept for as long as any sample uses it. Times are in Unix
//! milliseconds.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::event::format_unix_millis;
use super::sampler::{PoolTrafficView, TrafficView};

pub const PERIOD_MILLIS: u64 = 10_000;
const RETENTION_MILLIS: u64 = 61 * 60_000;
/// This many pools can have requests in every period, and still keep their whole hour.
const MAX_BUSY_POOLS: usize = 2048;
const MAX_SAMPLES: usize = MAX_BUSY_POOLS * (RETENTION_MILLIS / PERIOD_MILLIS) as usize;
/// The most pools that have any history.
const MAX_POOLS: usize = 5000;
/// A latency is kept as its logarithm times this, which is exact to 0.02%.
const LATENCY_SCALE: f64 = 3000.0;

/// One period with its pools' names, as it is recorded and stored.
#[derive(Serialize, Deserialize)]
pub struct Period {
    pub start: u64,
    pub millis: u32,
    pub pools: Vec<Row>,
}

/// A pool's service, name, requests, errors, p50 and p99. A tuple keeps the stored lines short.
#[derive(Serialize, Deserialize)]
pub struct Row(String, String, u64, u64, f64, f64);

impl From<PoolTrafficView> for Row {
    fn from(it: PoolTrafficView) -> Self {
        Self(
            it.service,
            it.pool,
            it.requests,
            it.errors,
            it.p50_ms,
            it.p99_ms,
        )
    }
}

#[derive(Default)]
pub struct TrafficLog {
    /// The periods that had requests, by their start.
    periods: BTreeMap<u64, CompactPeriod>,
    names: PoolNames,
    samples: usize,
    /// When a period was last dropped before its time.
    shortened_at: Option<u64>,
    /// When a pool was last left out.
    refused_at: Option<u64>,
}

struct CompactPeriod {
    millis: u32,
    samples: Box<[Sample]>,
    is_saved: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Sample {
    pool: u16,
    requests: Count,
    errors: Count,
    p50: u16,
    p99: u16,
}

/// A count in three bytes. Its highest value stands for 1.6 million requests a second.
#[derive(Clone, Copy, PartialEq)]
struct Count([u8; 3]);

impl Count {
    fn new(count: u64) -> Self {
        let [low, middle, high, ..] = count.min((1 << 24) - 1).to_le_bytes();
        Self([low, middle, high])
    }

    fn get(self) -> u64 {
        let [low, middle, high] = self.0;
        u32::from_le_bytes([low, middle, high, 0]).into()
    }
}

/// The numbers by which samples name their service and pool.
#[derive(Default)]
struct PoolNames {
    numbers: HashMap<Arc<(String, String)>, u16>,
    /// For each number, its name and how many samples use it.
    slots: Vec<(Arc<(String, String)>, u32)>,
    free: Vec<u16>,
}

impl PoolNames {
    /// Returns the number for one more sample of this pool, or `None` if there is no room.
    fn acquire(&mut self, name: (String, String)) -> Option<u16> {
        if let Some(&number) = self.numbers.get(&name) {
            self.slots[usize::from(number)].1 += 1;
            return Some(number);
        }
        if self.numbers.len() >= MAX_POOLS {
            return None;
        }
        let name = Arc::new(name);
        let number = self.free.pop().unwrap_or(self.slots.len() as u16);
        match self.slots.get_mut(usize::from(number)) {
            Some(slot) => *slot = (name.clone(), 1),
            None => self.slots.push((name.clone(), 1)),
        }
        self.numbers.insert(name, number);
        Some(number)
    }

    fn release(&mut self, number: u16) {
        let (name, uses) = &mut self.slots[usize::from(number)];
        *uses -= 1;
        if *uses == 0 {
            self.numbers.remove(&*name);
            self.free.push(number);
        }
    }

    fn get(&self, number: u16) -> &(String, String) {
        &self.slots[usize::from(number)].0
    }
}

impl TrafficLog {
    /// Adds a period, or replaces the one with the same start, and drops what is too old.
    pub fn put(&mut self, period: Period, now: u64) {
        self.insert(period, false, now);
    }

    /// Adds a period that has been read from the state folder.
    pub fn put_saved(&mut self, period: Period, now: u64) {
        self.insert(period, true, now);
    }

    fn insert(&mut self, period: Period, mut is_saved: bool, now: u64) {
        let mut samples = Vec::with_capacity(period.pools.len());
        for Row(service, pool, requests, errors, p50_ms, p99_ms) in period.pools {
            let Some(pool) = self.names.acquire((service, pool)) else {
                self.refused_at = Some(now);
                continue;
            };
            samples.push(Sample {
                pool,
                requests: Count::new(requests),
                errors: Count::new(errors),
                p50: pack_latency(p50_ms),
                p99: pack_latency(p99_ms),
            });
        }
        if let Some(replaced) = self.remove(period.start) {
            is_saved |= replaced.is_saved && *replaced.samples == *samples;
        }
        if !samples.is_empty() {
            self.samples += samples.len();
            let compact = CompactPeriod {
                millis: period.millis,
                samples: samples.into(),
                is_saved,
            };
            self.periods.insert(period.start, compact);
        }
        while let Some(&oldest) = self.periods.keys().next() {
            if now.saturating_sub(oldest) < RETENTION_MILLIS {
                if self.samples <= MAX_SAMPLES {
                    break;
                }
                self.shortened_at = Some(now);
            }
            self.remove(oldest);
        }
    }

    fn remove(&mut self, start: u64) -> Option<CompactPeriod> {
        let period = self.periods.remove(&start)?;
        self.samples -= period.samples.len();
        for sample in &period.samples {
            self.names.release(sample.pool);
        }
        Some(period)
    }

    pub fn sample_count(&self) -> usize {
        self.samples
    }

    /// The start of every period.
    pub fn starts(&self) -> Vec<u64> {
        self.periods.keys().copied().collect()
    }

    /// Returns the starts of the periods that have changed since the last call, and for which
    /// `is_due` holds. `is_due` gets a period's start and its number of pools.
    pub fn take_unsaved(&mut self, is_due: impl Fn(u64, usize) -> bool) -> Vec<u64> {
        let mut starts = Vec::new();
        for (&start, period) in &mut self.periods {
            if !period.is_saved && is_due(start, period.samples.len()) {
                period.is_saved = true;
                starts.push(start);
            }
        }
        starts
    }

    pub fn period(&self, start: u64) -> Option<Period> {
        let pools = self.merge(start..start.saturating_add(1), &|_| true)?.pools;
        Some(Period {
            start,
            millis: self.periods.get(&start)?.millis,
            pools: pools.into_iter().map(Row::from).collect(),
        })
    }

    /// Groups the periods that end after `since` into steps of this length. Returns the range of
    /// starts of each step.
    pub fn steps(&self, since: u64, step_millis: u64) -> Vec<Range<u64>> {
        let mut steps: Vec<Range<u64>> = Vec::new();
        for (&start, period) in &self.periods {
            if start.saturating_add(period.millis.into()) <= since {
                continue;
            }
            let end = start.saturating_add(1);
            match steps.last_mut() {
                Some(step) if step.start / step_millis == start / step_millis => step.end = end,
                _ => steps.push(start..end),
            }
        }
        steps
    }

    /// Returns the most pools that one step can have, of the services that are wanted.
    pub fn pool_count(&self, is_wanted: &dyn Fn(&str) -> bool) -> usize {
        let names = self.names.numbers.keys();
        names.filter(|name| is_wanted(&name.0)).count()
    }

    /// Adds up the periods that start in `starts`, or returns `None` if they had no requests.
    /// Quantiles cannot be added, so p50 is their mean by requests, and p99 is the highest.
    pub fn merge(
        &self,
        starts: Range<u64>,
        is_wanted: &dyn Fn(&str) -> bool,
    ) -> Option<TrafficView> {
        let mut sums: BTreeMap<u16, PoolTrafficView> = BTreeMap::new();
        let mut end = starts.start;
        for (start, period) in self.periods.range(starts.clone()) {
            end = end.max(start.saturating_add(period.millis.into()));
            for sample in &period.samples {
                let name = self.names.get(sample.pool);
                if is_wanted(&name.0) {
                    sample.add_to(sums.entry(sample.pool).or_insert_with(|| no_traffic(name)));
                }
            }
        }
        let mut pools: Vec<_> = sums.into_values().collect();
        pools.sort_by(|a, b| (&a.service, &a.pool).cmp(&(&b.service, &b.pool)));
        for pool in &mut pools {
            pool.p50_ms = (pool.p50_ms * 1e3).round() / 1e3;
            pool.p99_ms = (pool.p99_ms * 1e3).round() / 1e3;
        }
        (!pools.is_empty()).then(|| TrafficView {
            time: format_unix_millis(end),
            seconds: (end - starts.start) as f64 / 1e3,
            pools,
        })
    }

    /// Says what the limits have cost in the last hour.
    pub fn warnings(&self, now: u64) -> Vec<String> {
        let is_recent = |time: Option<u64>| time.is_some_and(|it| now < it + RETENTION_MILLIS);
        let mut warnings = Vec::new();
        if is_recent(self.shortened_at) {
            warnings.push(format!(
                "More than {MAX_BUSY_POOLS} pools have been busy, so the oldest traffic was dropped before it was an hour old."
            ));
        }
        if is_recent(self.refused_at) {
            warnings.push(format!(
                "The history has room for {MAX_POOLS} pools, so the traffic of further pools was left out."
            ));
        }
        warnings
    }
}

impl Sample {
    fn add_to(self, sum: &mut PoolTrafficView) {
        sum.requests += self.requests.get();
        sum.errors += self.errors.get();
        let weight = self.requests.get() as f64 / sum.requests.max(1) as f64;
        sum.p50_ms += (unpack_latency(self.p50) - sum.p50_ms) * weight;
        sum.p99_ms = sum.p99_ms.max(unpack_latency(self.p99));
    }
}

fn no_traffic((service, pool): &(String, String)) -> PoolTrafficView {
    PoolTrafficView {
        service: service.clone(),
        pool: pool.clone(),
        requests: 0,
        errors: 0,
        p50_ms: 0.0,
        p99_ms: 0.0,
    }
}

fn pack_latency(millis: f64) -> u16 {
    ((millis * 1e3).ln_1p() * LATENCY_SCALE).round() as u16
}

fn unpack_latency(packed: u16) -> f64 {
    (f64::from(packed) / LATENCY_SCALE).exp_m1() / 1e3
}
