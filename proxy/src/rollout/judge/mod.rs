//! Whether a candidate is clearly worse than its baseline. It is pure, and may be asked at any time.
//!
//! Errors, the median and the tail each become a question about two proportions, which the
//! [`sequential`] test answers. docs/rollout-judge.md has the method and its measured error rates.

mod sequential;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tagway_config::Tolerance;

use super::Period;
use sequential::{Proof, Sample, Stratum, worse_since};
use tagway_engine::telemetry::CohortCounts;

const OF_ERRORS: Proof = Proof {
    level: 0.005,
    min_hits: 8.0,
};
/// For each quantile. It is stricter, since slow requests come in longer runs.
const OF_SLOWNESS: Proof = Proof {
    level: 0.001,
    min_hits: 30.0,
};

const QUANTILES: [(f64, &str); 2] = [(0.5, "median"), (0.9, "90th-percentile")];

/// A step at 100% still sees a few attempts on the baseline, from replicas that learn of it late.
const MAX_STRAGGLERS: u64 = 30;
const ATTEMPTS_PER_STRAGGLER: u64 = 20;

/// The reason in plain words, if the evidence of the steps so far condemns the candidate.
pub fn condemn(periods: &[Period], tolerance: &Tolerance) -> Option<String> {
    let compare = |periods: &[Period]| {
        let on_latency = |quantile| slowness(periods, quantile, tolerance);
        failures(periods, tolerance).or_else(|| QUANTILES.into_iter().find_map(on_latency))
    };
    compare(periods).or_else(|| Some(compare(&[with_earlier_baseline(periods)?])? + " earlier"))
}

/// The last step, if it has no baseline of its own, with that of the latest step that had one.
fn with_earlier_baseline(periods: &[Period]) -> Option<Period> {
    let (last, earlier) = periods.split_last()?;
    let stragglers = last.baseline.attempts;
    let is_alone = stragglers < MAX_STRAGGLERS
        && last.candidate.attempts >= (stragglers + 1) * ATTEMPTS_PER_STRAGGLER;
    let yardstick = earlier.iter().rfind(|it| it.baseline.attempts > 0)?;
    is_alone.then_some(Period {
        candidate: last.candidate,
        baseline: yardstick.baseline,
    })
}

fn failures(periods: &[Period], tolerance: &Tolerance) -> Option<String> {
    let stratum = |period: &Period| {
        let Sample { hits, of } = errors(&period.baseline);
        let hits = (hits + of * tolerance.errors.fraction()).min(of);
        Stratum {
            candidate: errors(&period.candidate),
            allowed: Sample { hits, of },
        }
    };
    let [ours, theirs] = damning(periods, stratum, OF_ERRORS)?.map(|it| errors(&it));
    Some(format!(
        "it failed {} of {} requests ({}%), against {} of {} ({}%) for the others",
        ours.hits,
        ours.of,
        percent(ours),
        theirs.hits,
        theirs.of,
        percent(theirs),
    ))
}

fn slowness(
    periods: &[Period],
    (fraction, name): (f64, &str),
    tolerance: &Tolerance,
) -> Option<String> {
    let stratum = |period: &Period| slow_requests(period, fraction, tolerance).unwrap_or_default();
    let [ours, theirs] = damning(periods, stratum, OF_SLOWNESS)?.map(|it| it.latency);
    Some(format!(
        "its {name} latency was {} ms over {} requests, against {} ms over {} for the others",
        millis(ours.quantile(fraction)?),
        ours.count(),
        millis(theirs.quantile(fraction)?),
        theirs.count(),
    ))
}

/// If the candidate's quantile is tolerable, it passes the limit no more often than the baseline
/// passes its own quantile.
fn slow_requests(period: &Period, fraction: f64, tolerance: &Tolerance) -> Option<Stratum> {
    let (ours, theirs) = (&period.candidate, &period.baseline);
    let usual = theirs.latency.quantile(fraction)?;
    let margin = usual.mul_f64(tolerance.latency.fraction());
    let limit = usual.saturating_add(margin.max(tolerance.latency_floor));
    // A baseline that fails more may be quick for that reason, which must not condemn its cure.
    let successes = |tally| 1.0 - rate(errors(tally));
    let allowance = (successes(ours) / successes(theirs)).max(1.0);
    let [answered, compared] = [ours, theirs].map(|it| it.latency.count() as f64);
    Some(Stratum {
        candidate: Sample {
            hits: ours.latency.count_above(limit).min(answered),
            of: answered,
        },
        allowed: Sample {
            hits: compared * ((1.0 - fraction) * allowance).min(1.0),
            of: compared,
        },
    })
}

/// The candidate's and the baseline's totals over the steps that condemn it, if any do.
fn damning(
    periods: &[Period],
    stratum: impl Fn(&Period) -> Stratum,
    proof: Proof,
) -> Option<[CohortCounts; 2]> {
    let strata: Vec<_> = periods.iter().map(stratum).collect();
    let since = worse_since(&strata, proof)?;
    let add = |[ours, theirs]: [CohortCounts; 2], it: &Period| {
        [ours + it.candidate, theirs + it.baseline]
    };
    Some(periods[since..].iter().fold(Default::default(), add))
}

fn errors(tally: &CohortCounts) -> Sample {
    Sample {
        hits: tally.errors.min(tally.attempts) as f64,
        of: tally.attempts as f64,
    }
}

fn rate(sample: Sample) -> f64 {
    sample.hits / sample.of.max(1.0)
}

fn percent(sample: Sample) -> f64 {
    rounded(100.0 * rate(sample))
}

fn millis(duration: Duration) -> f64 {
    rounded(1000.0 * duration.as_secs_f64())
}

/// As in 29, 4.5 and 0.12.
fn rounded(number: f64) -> f64 {
    let scale = match number {
        10.0.. => 1.0,
        1.0.. => 10.0,
        _ => 100.0,
    };
    (number * scale).round() / scale
}
