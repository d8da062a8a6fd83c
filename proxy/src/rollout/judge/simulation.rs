//! Measures the judge's error rates, by running whole rollouts of the default plan under seeded
//! random traffic. docs/rollout-judge.md has the results.

use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;
use tagway_config::{Rollout, RolloutPlan};
use tagway_engine::telemetry::{CohortCounts, Durations, Histogram};

use super::find_regression;
use crate::rollout::{StepCounts, state_machine};

const RATES: [f64; 4] = [10.0, 100.0, 1_000.0, 10_000.0];
const QUICK_RUNS: usize = 50;

/// In seconds, and the same as the watchdog's. To save time, the interval grows to a part of the
/// step's age.
const CHECK_INTERVAL: f64 = 0.02;
const INTERVAL_GROWTH: f64 = 0.05;

/// Latency is lognormal.
const MEDIAN_SECONDS: f64 = 0.05;
const SIGMA: f64 = 0.5;
const BASELINE_ERRORS: f64 = 0.001;

/// When the shared outage happens, in seconds. It spans the first change of share.
const OUTAGE: std::ops::Range<f64> = 30.0..90.0;
const OUTAGE_ERRORS: f64 = 0.5;

#[derive(Clone, Copy)]
enum Canary {
    Equal,
    InSharedOutage,
    /// Worse by just what is tolerated, on errors and on latency.
    Borderline,
    Failing(f64),
    TwiceAsSlow,
}

const ROWS: [(&str, Canary); 6] = [
    ("Equal", Canary::Equal),
    ("Equal, shared outage", Canary::InSharedOutage),
    ("At both tolerances", Canary::Borderline),
    ("5% errors", Canary::Failing(0.05)),
    ("30% errors", Canary::Failing(0.3)),
    ("Doubled latency", Canary::TwiceAsSlow),
];

struct Upstream {
    error_rate: f64,
    /// The buckets in use, and the part of the responses that falls in each.
    buckets: Vec<(usize, f64)>,
}

impl Upstream {
    fn new(error_rate: f64, slowdown: f64) -> Self {
        let (histogram, mut rng) = (Histogram::default(), Rng::with_seed(0));
        for _ in 0..100_000 {
            let seconds = MEDIAN_SECONDS * slowdown * (SIGMA * normal(&mut rng)).exp();
            histogram.record(Duration::from_secs_f64(seconds));
        }
        let shape: Durations = histogram.read().unwrap();
        let parts = shape.counts.map(|it| it as f64 / shape.count() as f64);
        let buckets = parts.into_iter().enumerate().filter(|it| it.1 > 0.0);
        Self {
            error_rate,
            buckets: buckets.collect(),
        }
    }

    /// Arrivals are Poisson, so each kind of outcome can be drawn by itself.
    fn serve(&self, expected: f64, is_out: bool, cohort: &mut CohortCounts, rng: &mut Rng) {
        let error_rate = if is_out {
            OUTAGE_ERRORS
        } else {
            self.error_rate
        };
        let errors = poisson(expected * error_rate, rng);
        cohort.errors += errors;
        cohort.attempts += errors;
        for (bucket, part) in &self.buckets {
            let answers = poisson(expected * (1.0 - error_rate) * part, rng);
            cohort.latency.counts[*bucket] += answers;
            cohort.attempts += answers;
        }
    }
}

fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

fn poisson(mean: f64, rng: &mut Rng) -> u64 {
    if mean > 50.0 {
        return (mean + mean.sqrt() * normal(rng)).round() as u64;
    }
    let (mut count, mut chance, mut left) = (0, (-mean).exp(), rng.f64());
    while left > chance && chance > 0.0 {
        left -= chance;
        count += 1;
        chance *= mean / count as f64;
    }
    count
}

struct Scenario {
    canary: Canary,
    candidate: Upstream,
    baseline: Upstream,
}

impl Scenario {
    fn new(canary: Canary) -> Self {
        let tolerance = RolloutPlan::default().tolerance;
        let (error_rate, slowdown) = match canary {
            Canary::Equal | Canary::InSharedOutage => (BASELINE_ERRORS, 1.0),
            Canary::Borderline => (
                BASELINE_ERRORS + tolerance.errors.fraction(),
                1.0 + tolerance.latency.fraction(),
            ),
            Canary::Failing(error_rate) => (error_rate, 1.0),
            Canary::TwiceAsSlow => (BASELINE_ERRORS, 2.0),
        };
        Self {
            canary,
            candidate: Upstream::new(error_rate, slowdown),
            baseline: Upstream::new(BASELINE_ERRORS, 1.0),
        }
    }

    /// The steps so far, if it is rolled back.
    fn run(&self, rate: f64, rng: &mut Rng) -> Option<Vec<StepCounts>> {
        let mut rollout = Rollout::new(RolloutPlan::default(), Default::default(), "", 0);
        let mut step_counts = vec![StepCounts::default(); rollout.plan.steps.len()];
        let (interval, mut now) = (rollout.plan.interval.as_secs_f64(), 0.0);
        for step in 0..step_counts.len() {
            rollout.step = step;
            let (share, mut age) = (rollout.share().fraction(), 0.0);
            while age < interval || state_machine::shortfall(&rollout, &step_counts[step]).is_some()
            {
                let mut pause = CHECK_INTERVAL.max(age * INTERVAL_GROWTH);
                if age < interval {
                    pause = pause.min(interval - age);
                }
                let is_out = matches!(self.canary, Canary::InSharedOutage) && OUTAGE.contains(&now);
                let (counts, requests) = (&mut step_counts[step], rate * pause);
                let (candidate, baseline) = (requests * share, requests * (1.0 - share));
                self.candidate
                    .serve(candidate, is_out, &mut counts.candidate, rng);
                self.baseline
                    .serve(baseline, is_out, &mut counts.baseline, rng);
                (age, now) = (age + pause, now + pause);
                if find_regression(&step_counts, &rollout.plan.tolerance).is_some() {
                    return Some(step_counts);
                }
            }
        }
        None
    }

    /// For each run that is rolled back, the requests that were hurt first, from few to many.
    fn rollbacks(&self, rate: f64, runs: usize, rng: &mut Rng) -> Vec<u64> {
        let hurt = |counts: &StepCounts| match self.canary {
            Canary::TwiceAsSlow => counts.candidate.attempts,
            _ => counts.candidate.errors,
        };
        let rolled_back = (0..runs).filter_map(|_| self.run(rate, rng));
        let mut all: Vec<u64> = rolled_back.map(|it| it.iter().map(hurt).sum()).collect();
        all.sort_unstable();
        all
    }
}

/// With `JUDGE_RUNS`, the number of runs in a cell, it prints the manual's table.
#[test]
fn good_canaries_pass_and_bad_ones_are_caught() {
    let runs = std::env::var("JUDGE_RUNS").map_or(QUICK_RUNS, |it| it.parse().unwrap());
    println!(
        "| Canary | {} |",
        RATES.map(|it| format!("{it}/s")).join(" | ")
    );
    println!("|---|---|---|---|---|");
    for (seed, (name, canary)) in (1..).zip(ROWS) {
        let (scenario, mut rng) = (Scenario::new(canary), Rng::with_seed(seed));
        let is_bad = matches!(canary, Canary::Failing(_) | Canary::TwiceAsSlow);
        let cells = RATES.map(|rate| scenario.rollbacks(rate, runs, &mut rng));
        let part = |cell: &[u64]| cell.len() as f64 / runs as f64;
        let texts = cells.each_ref().map(|cell| match cell.last() {
            Some(worst) if is_bad => {
                let median = cell[cell.len() / 2];
                format!("{:.2}% ({median}, {worst})", 100.0 * part(cell))
            }
            _ => format!("{:.2}%", 100.0 * part(cell)),
        });
        println!("| {name} | {} |", texts.join(" | "));
        for cell in &cells {
            let wrong = if is_bad {
                runs - cell.len()
            } else {
                cell.len()
            };
            // In a quick run, a single miss says nothing against 1%.
            assert!(wrong <= 1 || wrong * 100 < runs, "{name}: {texts:?}");
        }
    }
}
