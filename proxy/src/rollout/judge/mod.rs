//! Decides whether a candidate is clearly worse than its baseline. The watchdog and the leader may
//! ask at any time, and nothing here has state.
//!
//! Errors, the median latency and the tail latency each become a question about two proportions,
//! which the [`sequential`] test answers. docs/rollout-judge.md has the method and its measured
//! error rates.

mod sequential;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tagway_config::Tolerance;

use super::StepCounts;
use sequential::{Sample, Stratum, Threshold, worse_since};
use tagway_engine::telemetry::CohortCounts;

const ERROR_THRESHOLD: Threshold = Threshold {
    level: 0.005,
    min_hits: 8.0,
};
/// The threshold for each quantile. It is stricter than that for errors, since slow requests come
/// in longer runs.
const LATENCY_THRESHOLD: Threshold = Threshold {
    level: 0.001,
    min_hits: 30.0,
};

/// A point of the latency distribution that is compared, and its name in messages.
struct Quantile {
    fraction: f64,
    name: &'static str,
}

const QUANTILES: [Quantile; 2] = [
    Quantile {
        fraction: 0.5,
        name: "median",
    },
    Quantile {
        fraction: 0.9,
        name: "90th-percentile",
    },
];

/// A step at 100% still sees a few attempts on the baseline, from replicas that learn of it late.
const MAX_STRAGGLERS: u64 = 30;
const ATTEMPTS_PER_STRAGGLER: u64 = 20;

/// Says in plain words how the candidate is worse, if the steps so far show that it is.
pub fn find_regression(step_counts: &[StepCounts], tolerance: &Tolerance) -> Option<String> {
    if let Some(reason) = compare(step_counts, tolerance) {
        return Some(reason);
    }
    let last_step = with_earlier_baseline(step_counts)?;
    Some(compare(&[last_step], tolerance)? + " earlier")
}

fn compare(step_counts: &[StepCounts], tolerance: &Tolerance) -> Option<String> {
    if let Some(reason) = error_regression(step_counts, tolerance) {
        return Some(reason);
    }
    QUANTILES
        .into_iter()
        .find_map(|quantile| latency_regression(step_counts, quantile, tolerance))
}

/// If the last step has no baseline of its own, as at 100%, pairs its candidate with the baseline
/// of the latest step that had one.
fn with_earlier_baseline(step_counts: &[StepCounts]) -> Option<StepCounts> {
    let (last, earlier) = step_counts.split_last()?;
    let stragglers = last.baseline.attempts;
    let is_alone = stragglers < MAX_STRAGGLERS
        && last.candidate.attempts >= (stragglers + 1) * ATTEMPTS_PER_STRAGGLER;
    let earlier_step = earlier.iter().rfind(|it| it.baseline.attempts > 0)?;
    is_alone.then_some(StepCounts {
        candidate: last.candidate,
        baseline: earlier_step.baseline,
    })
}

fn error_regression(step_counts: &[StepCounts], tolerance: &Tolerance) -> Option<String> {
    let stratum = |counts: &StepCounts| {
        let Sample { hits, total } = errors(&counts.baseline);
        let hits = (hits + total * tolerance.errors.fraction()).min(total);
        Stratum {
            candidate: errors(&counts.candidate),
            allowed: Sample { hits, total },
        }
    };
    let [candidate, baseline] =
        regressed_totals(step_counts, stratum, ERROR_THRESHOLD)?.map(|it| errors(&it));
    Some(format!(
        "it failed {} of {} requests ({}%), against {} of {} ({}%) for the others",
        candidate.hits,
        candidate.total,
        percent(candidate),
        baseline.hits,
        baseline.total,
        percent(baseline),
    ))
}

fn latency_regression(
    step_counts: &[StepCounts],
    Quantile { fraction, name }: Quantile,
    tolerance: &Tolerance,
) -> Option<String> {
    let stratum =
        |counts: &StepCounts| slow_requests(counts, fraction, tolerance).unwrap_or_default();
    let [candidate, baseline] =
        regressed_totals(step_counts, stratum, LATENCY_THRESHOLD)?.map(|it| it.latency);
    Some(format!(
        "its {name} latency was {} ms over {} requests, against {} ms over {} for the others",
        millis(candidate.quantile(fraction)?),
        candidate.count(),
        millis(baseline.quantile(fraction)?),
        baseline.count(),
    ))
}

/// Turns one step's latency into two proportions. If the candidate's quantile is tolerable, its
/// requests exceed the limit no more often than the baseline's exceed their own quantile.
fn slow_requests(counts: &StepCounts, fraction: f64, tolerance: &Tolerance) -> Option<Stratum> {
    let (candidate, baseline) = (&counts.candidate, &counts.baseline);
    let usual = baseline.latency.quantile(fraction)?;
    let margin = usual.mul_f64(tolerance.latency.fraction());
    let limit = usual.saturating_add(margin.max(tolerance.latency_floor));
    // If the baseline fails more, it may be failing its slow requests. The candidate is allowed
    // that many more slow responses.
    let successes = |cohort| 1.0 - rate(errors(cohort));
    let allowance = (successes(candidate) / successes(baseline)).max(1.0);
    let [answered, compared] = [candidate, baseline].map(|it| it.latency.count() as f64);
    Some(Stratum {
        candidate: Sample {
            hits: candidate.latency.count_above(limit).min(answered),
            total: answered,
        },
        allowed: Sample {
            hits: compared * ((1.0 - fraction) * allowance).min(1.0),
            total: compared,
        },
    })
}

/// The candidate's and the baseline's totals over the steps that show a regression, if any do.
fn regressed_totals(
    step_counts: &[StepCounts],
    stratum: impl Fn(&StepCounts) -> Stratum,
    threshold: Threshold,
) -> Option<[CohortCounts; 2]> {
    let strata: Vec<_> = step_counts.iter().map(stratum).collect();
    let since = worse_since(&strata, threshold)?;
    let add = |[candidate, baseline]: [CohortCounts; 2], it: &StepCounts| {
        [candidate + it.candidate, baseline + it.baseline]
    };
    Some(step_counts[since..].iter().fold(Default::default(), add))
}

fn errors(cohort: &CohortCounts) -> Sample {
    Sample {
        hits: cohort.errors.min(cohort.attempts) as f64,
        total: cohort.attempts as f64,
    }
}

fn rate(sample: Sample) -> f64 {
    sample.hits / sample.total.max(1.0)
}

fn percent(sample: Sample) -> f64 {
    rounded(100.0 * rate(sample))
}

fn millis(duration: Duration) -> f64 {
    rounded(1000.0 * duration.as_secs_f64())
}

/// Rounds for a message, as in 29, 4.5 and 0.12.
fn rounded(number: f64) -> f64 {
    let scale = match number {
        10.0.. => 1.0,
        1.0.. => 10.0,
        _ => 100.0,
    };
    (number * scale).round() / scale
}
