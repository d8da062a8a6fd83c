//! Tests the judge on fixed counts: what it must fail, what it must let pass, and how it words the
//! reason.

use tagway_config::RolloutPlan;
use tagway_engine::telemetry::Histogram;

use super::*;

fn failing(errors: u64, attempts: u64) -> CohortCounts {
    CohortCounts {
        attempts,
        errors,
        ..CohortCounts::default()
    }
}

/// Builds a cohort from pairs of a count and a latency in microseconds.
fn taking(groups: &[(u64, u64)]) -> CohortCounts {
    let histogram = Histogram::default();
    for (count, micros) in groups {
        (0..*count).for_each(|_| histogram.record(Duration::from_micros(*micros)));
    }
    let latency = histogram.read().unwrap();
    CohortCounts {
        latency,
        ..failing(0, latency.count())
    }
}

fn regression_under(plan: &str, steps: &[(CohortCounts, CohortCounts)]) -> Option<String> {
    let counts = |&(candidate, baseline): &(CohortCounts, CohortCounts)| StepCounts {
        candidate,
        baseline,
    };
    let step_counts: Vec<_> = steps.iter().map(counts).collect();
    find_regression(
        &step_counts,
        &plan.parse::<RolloutPlan>().unwrap().tolerance,
    )
}

fn regression(steps: &[(CohortCounts, CohortCounts)]) -> Option<String> {
    regression_under("", steps)
}

#[test]
fn a_candidate_that_fails_three_in_ten_is_stopped_after_a_few_errors() {
    for (others_for_each, most) in [(19, 8), (3, 8), (1, 15)] {
        let is_enough = |errors: &u64| {
            let attempts = errors * 10 / 3;
            let baseline = failing(0, attempts * others_for_each);
            regression(&[(failing(*errors, attempts), baseline)]).is_some()
        };
        let errors = (1..100).find(is_enough).unwrap();
        assert!((8..=most).contains(&errors), "{errors}");
    }
    assert_eq!(
        regression(&[(failing(9, 31), failing(0, 95)), Default::default()]).unwrap(),
        "it failed 9 of 31 requests (29%), against 0 of 95 (0%) for the others"
    );
}

#[test]
fn an_excess_of_errors_must_be_beyond_the_tolerance_however_certain_it_is() {
    let steps = [(failing(19_000, 1_000_000), failing(10_000, 1_000_000))];
    assert_eq!(regression_under("error-tolerance=1", &steps), None);
    assert!(regression_under("error-tolerance=0.5", &steps).is_some());
}

#[test]
fn an_outage_at_a_high_share_is_not_blamed_on_the_candidate() {
    let calm = (failing(0, 500), failing(0, 9_500));
    for errors in [2_500, 5_000] {
        let outage = (failing(errors, 5_000), failing(errors, 5_000));
        assert_eq!(regression(&[calm, outage]), None);
    }
    assert_eq!(regression(&[calm, (failing(9, 9), failing(0, 0))]), None);
}

#[test]
fn good_early_steps_do_not_excuse_a_bad_later_one() {
    let good = (failing(0, 1_000_000), failing(0, 19_000_000));
    let reason = regression(&[good, (failing(12, 40), failing(0, 120))]).unwrap();
    assert!(reason.starts_with("it failed 12 of 40 "), "{reason}");
}

#[test]
fn a_step_at_100_percent_is_compared_with_the_baseline_before_it() {
    let before = (failing(1, 500), failing(1, 500));
    for stragglers in [failing(0, 0), failing(0, 2)] {
        assert_eq!(regression(&[before, (failing(9, 5_000), stragglers)]), None);
        assert_eq!(
            regression(&[before, (failing(18, 60), stragglers)]).unwrap(),
            "it failed 18 of 60 requests (30%), against 1 of 500 (0.2%) for the others earlier"
        );
    }
}

#[test]
fn a_slow_median_and_a_slow_tail_are_each_named() {
    let baseline = taking(&[(1_000, 45_000)]);
    assert_eq!(
        regression(&[(taking(&[(40, 110_000)]), baseline)]).unwrap(),
        "its median latency was 110 ms over 40 requests, against 45 ms over 1000 for the others"
    );
    let tail = taking(&[(140, 45_000), (60, 900_000)]);
    let reason = regression(&[(tail, baseline)]).unwrap();
    assert!(reason.starts_with("its 90th-percentile "), "{reason}");
}

#[test]
fn latency_within_the_tolerance_or_the_floor_or_from_a_short_stall_is_let_pass() {
    for (candidate, baseline) in [
        ((10_000, 55_000), 45_000),
        ((10_000, 3_000), 300),
        ((29, 2_000_000), 300),
    ] {
        let step = (taking(&[candidate]), taking(&[(10_000, baseline)]));
        assert_eq!(regression(&[step]), None, "{candidate:?}");
    }
}

#[test]
fn a_baseline_that_fails_fast_does_not_condemn_its_cure() {
    for errors in [400, 900, 1_000] {
        let broken = CohortCounts {
            errors,
            ..taking(&[(errors, 500), (1_000 - errors, 45_000)])
        };
        assert_eq!(regression(&[(taking(&[(1_000, 45_000)]), broken)]), None);
    }
}

#[test]
fn nonsense_counts_never_panic_and_never_condemn_a_twin() {
    let numbers = [0, 1, 1_000, u64::MAX];
    let mut cohorts = Vec::new();
    for (errors, attempts) in numbers.into_iter().flat_map(|a| numbers.map(|b| (a, b))) {
        for count in numbers {
            let mut cohort = failing(errors, attempts);
            cohort.latency.counts[0] = count;
            *cohort.latency.counts.last_mut().unwrap() = count;
            cohorts.push(cohort);
        }
    }
    for candidate in &cohorts {
        for baseline in &cohorts {
            let reason = regression(&[(*candidate, *baseline); 2]);
            let is_twin = candidate == baseline && candidate.latency.count() < u64::MAX;
            assert!(!is_twin || reason.is_none(), "{reason:?}");
        }
    }
    assert_eq!(regression(&[]), None);
}
