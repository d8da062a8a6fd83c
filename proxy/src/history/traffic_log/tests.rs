//! Tests the traffic log's limits, and how it adds up periods.

use super::*;

/// Records period number `index`, with 10 requests for each of these services.
fn record(log: &mut TrafficLog, index: u64, services: Range<usize>, latency: f64) {
    let row = |number: usize| Row(number.to_string(), "blue".into(), 10, 1, latency, latency);
    let period = Period {
        start: index * PERIOD_MILLIS,
        millis: PERIOD_MILLIS as u32,
        pools: services.map(row).collect(),
    };
    log.put(period, (index + 1) * PERIOD_MILLIS);
}

#[test]
fn two_thousand_busy_pools_keep_their_hour_and_more_pools_take_no_more_memory() {
    let bytes = |log: &TrafficLog| -> usize {
        let periods = log.periods.values();
        periods.map(|it| size_of_val(&*it.samples)).sum()
    };
    let mut log = TrafficLog::default();
    (0..370).for_each(|index| record(&mut log, index, 0..2000, 1.0));
    assert!((360..=366).contains(&log.periods.len()));
    assert!(bytes(&log) < 9 << 20);
    assert!(log.warnings(370 * PERIOD_MILLIS).is_empty());

    (370..390).for_each(|index| record(&mut log, index, 0..6000, 1.0));
    assert!(bytes(&log) < 9 << 20);
    assert_eq!(log.names.slots.len(), MAX_POOLS);
    assert_eq!(log.warnings(390 * PERIOD_MILLIS).len(), 2);

    // An hour later, the names of the pools that have left make room for new ones.
    record(&mut log, 800, 0..0, 1.0);
    record(&mut log, 801, 7000..7001, 1.0);
    assert_eq!(log.pool_count(&|_| true), 1);
    assert_eq!(log.pool_count(&|it| it == "7000"), 1);
    assert!(log.warnings(802 * PERIOD_MILLIS).is_empty());
}

#[test]
fn a_step_adds_up_its_periods_and_a_period_replaces_its_earlier_self() {
    let mut log = TrafficLog::default();
    for (index, latency) in [(0, 9.0), (0, 0.1), (1, 0.3), (2, 60_000.0)] {
        record(&mut log, index, 0..3, latency);
    }
    let steps = log.steps(0, 2 * PERIOD_MILLIS);
    let [first, second] = [0, 1].map(|at| log.merge(steps[at].clone(), &|it| it == "1").unwrap());
    assert_eq!(first.time, "1970-01-01T00:00:20.000Z");
    assert_eq!((first.seconds, first.pools.len()), (20.0, 1));
    let pool = &first.pools[0];
    assert_eq!((pool.requests, pool.errors), (20, 2));
    assert_eq!((pool.p50_ms, pool.p99_ms), (0.2, 0.3));
    assert!((second.pools[0].p99_ms - 60_000.0).abs() < 12.0);
    assert_eq!(log.steps(2 * PERIOD_MILLIS, 1).len(), 1);
}
