//! Tests the monitor's judgements second by second, with no clock and no network.

use std::time::Duration;

use tagway_engine::telemetry::{Cause, Reading};

use super::down::{self, DownPools};
use super::failing::{Evidence, Judge, Subject};
use super::hang::{Silence, SlowestAnswer};
use super::window::{RecentTraffic, Second, Window};
use crate::control::tests::World;

fn shop() -> Subject<'static> {
    Subject {
        service: "shop",
        label: "shop/blue".into(),
        culprit: None,
    }
}

/// The seconds at which the problem is raised or cleared, and how many wordings it has had.
/// `traffic` gives each second's requests and failures.
fn judged(traffic: impl Fn(Second) -> (u64, u64)) -> (Vec<Second>, usize) {
    let (mut judge, mut changes, mut messages) = (Judge::default(), Vec::new(), Vec::new());
    for now in 0..600 {
        let (requests, failed) = traffic(now);
        let evidence = Evidence {
            requests,
            failures: Vec::from_iter((failed > 0).then_some((Cause::Status(500), failed))),
            ..Evidence::default()
        };
        let was_listed = judge.notice.is_some();
        judge.add(now, &evidence, shop);
        changes.extend((judge.notice.is_some() != was_listed).then_some(now));
        messages.extend(judge.notice.as_ref().map(|it| it.problem.message.clone()));
    }
    messages.dedup();
    (changes, messages.len())
}

#[test]
fn an_outage_is_raised_once_and_clears_when_it_or_the_traffic_ends() {
    let outage = |now, rate| if (50..80).contains(&now) { rate } else { 0 };
    assert_eq!(judged(|now| (100, outage(now, 100))).0, [50, 91]);
    assert_eq!(judged(|now| (2, outage(now, 2))).0, [52, 91]);
    assert_eq!(judged(|now| (outage(now, 9), outage(now, 9))).0, [50, 91]);
}

#[test]
fn rare_requests_that_all_fail_are_one_lasting_problem() {
    let rare = |now: Second| u64::from(now.is_multiple_of(40) && now <= 400);
    assert_eq!(judged(|now| (rare(now), rare(now))), (vec![80, 482], 1));
}

#[test]
fn bursts_that_fail_are_one_lasting_problem_once_their_gap_is_known() {
    let burst = |now: Second| if now.is_multiple_of(20) { 6 } else { 0 };
    assert_eq!(judged(|now| (burst(now), burst(now))).0, [0, 12, 20]);
}

#[test]
fn a_quiet_pool_that_partly_fails_is_not_cleared_by_a_lucky_run() {
    let until = |end: Second| {
        move |now: Second| {
            let requests = u64::from(now.is_multiple_of(4));
            (requests, requests * u64::from(now < end && now / 4 % 9 < 3))
        }
    };
    assert_eq!(judged(until(600)).0, [8]);
    assert_eq!(judged(until(300)).0.len(), 2);
}

#[test]
fn stray_errors_raise_nothing() {
    assert!(
        judged(|now| ((now == 5).into(), (now == 5).into()))
            .0
            .is_empty()
    );
    assert!(judged(|now| (1, now.is_multiple_of(7).into())).0.is_empty());
    assert!(judged(|_| (1000, 30)).0.is_empty());
}

#[test]
fn a_share_that_swings_about_the_threshold_neither_flaps_nor_fills_the_log() {
    let (changes, _) = judged(|now| (100, if now % 40 < 20 { 13 } else { 7 }));
    assert_eq!(changes.len(), 1);
    let (changes, wordings) = judged(|now| (100, if now % 20 < 12 { 100 } else { 0 }));
    assert_eq!(changes.len(), 1);
    assert!(wordings < 20, "{wordings}");
}

#[test]
fn a_busy_pool_that_freezes_is_soon_said_to_fail_wholly() {
    let mut judge = Judge::default();
    for now in 0..30 {
        let evidence = Evidence {
            requests: if now < 10 { 100 } else { 0 },
            hanging: (now >= 17).then_some(4),
            ..Evidence::default()
        };
        judge.add(now, &evidence, shop);
    }
    let message = judge.notice.unwrap().problem.message;
    assert!(message.starts_with("100% of recent requests"), "{message}");
}

/// The first second at which the instance is held to hang.
fn hang_begins(reading: impl Fn(Second) -> Reading) -> Option<Second> {
    let (mut silence, mut slowest_answer) = (Silence::default(), SlowestAnswer::default());
    (0..200).find(|now| {
        silence.add(*now, &reading(*now), &mut slowest_answer);
        silence.is_hang
    })
}

#[test]
fn requests_that_pile_up_are_a_hang_unless_the_service_is_known_to_be_slow() {
    let piling = |now: Second| Reading {
        overdue: now as u32 + 1,
        newly_overdue: 1,
        ..Reading::default()
    };
    assert_eq!(hang_begins(piling), Some(5));
    let late_answer = || Reading {
        has_answered: true,
        longest_wait: Duration::from_secs(30),
        ..Reading::default()
    };
    let polls = |now: Second| {
        if now.is_multiple_of(30) {
            late_answer()
        } else {
            piling(now)
        }
    };
    assert_eq!(hang_begins(polls), None);
    let polls_that_end = |now| if now == 0 { late_answer() } else { piling(now) };
    assert_eq!(hang_begins(polls_that_end), Some(46));
    let one_batch = |now| Reading {
        overdue: 50,
        newly_overdue: if now == 0 { 50 } else { 0 },
        ..Reading::default()
    };
    assert_eq!(hang_begins(one_batch), None);
    let frozen = |now| Reading {
        newly_stalled: one_batch(now).newly_overdue,
        ..one_batch(now)
    };
    assert_eq!(hang_begins(frozen), Some(5));
}

#[test]
fn a_window_holds_ten_seconds_at_any_rate() {
    let reading = Reading {
        latency: vec![(3, 100_000), (40, 1)],
        errors: vec![(Cause::CutShort, 2)],
        ..Reading::default()
    };
    let mut window = Window::default();
    (250..262).for_each(|now| window.add(now, &reading));
    let traffic = RecentTraffic::of([&window]).unwrap();
    assert_eq!((traffic.seconds, traffic.latency.count()), (10, 1_000_010));
    assert_eq!(traffic.errors[&Cause::CutShort], 20);
    window.add(261 + 256, &Reading::default());
    assert!(window.is_empty());
}

/// The seconds in which `service-down` is listed, if shop has these instances in each second.
fn down_in(is_asked: bool, instances: impl Fn(Second) -> Vec<&'static str>) -> Vec<Second> {
    let (mut world, mut pools) = (World::new(""), DownPools::default());
    world.policy("shop", "color-live-pool", "blue");
    let is_listed = |now: &Second| {
        world.set("shop", &instances(*now));
        pools.set_findings(down::find(&world.snapshot));
        pools.advance(*now, &world.snapshot, |_| is_asked);
        pools.problems().count() > 0
    };
    (0..20).filter(is_listed).collect()
}

#[test]
fn a_route_is_down_only_after_a_grace_period_and_not_for_an_idle_color() {
    const UP: &str = "1 blue;route=a.com";
    const DOWN: &str = "1 blue;route=a.com;down";
    let during = |seconds: std::ops::Range<Second>| {
        move |now: Second| vec![if seconds.contains(&now) { DOWN } else { UP }]
    };
    assert_eq!(down_in(false, during(5..10)), [8, 9, 10, 11]);
    assert!(down_in(false, during(5..8)).is_empty());
    assert!(down_in(false, during(0..8)).is_empty());
    assert_eq!(down_in(true, during(0..8))[0], 3);

    let preview = |_| vec![UP, "2 green;route=a.com;route=b.com pool=green;down"];
    assert!(down_in(false, preview).is_empty());
    assert_eq!(down_in(true, preview)[0], 3);
    assert!(down_in(true, |_| vec!["1 blue;route=a.com respond=503;down"]).is_empty());
}
