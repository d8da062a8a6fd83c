//! Tests of ejection, through a pool and a picker as requests use them.

use std::sync::Arc;

use fastrand::Rng;
use tagway_config::{PoolName, Protocol, RouteSpec, UpstreamSettings};

use super::Outcome::{BrokeOff, Failed, Served, Unreachable};
use super::*;
use crate::upstream::{Attempts, Endpoint, Picker, Pool, WeightedEndpoint};

/// A pool on one route, with the time under the test's control.
struct Route {
    pool: Pool,
    now: Instant,
    rng: Rng,
}

impl Route {
    /// The instances are numbered from 0, and the far ones come last.
    fn new(near: usize, far: usize) -> Self {
        let now = Instant::now();
        let candidate = |id| WeightedEndpoint {
            endpoint: Endpoint::sample(id),
            weight: 1,
            serving_since: now,
            distance: usize::from(id >= near),
            spec: Arc::default(),
        };
        Self::of((0..near + far).map(candidate).collect(), now)
    }

    fn of(endpoints: Vec<WeightedEndpoint>, now: Instant) -> Self {
        Self {
            pool: Pool::new(PoolName::default(), endpoints, Arc::default()),
            now,
            rng: Rng::with_seed(1),
        }
    }

    /// Another route to some of the same instances.
    fn sibling(&self, ids: &[usize], protocol: Protocol) -> Self {
        let mut spec = RouteSpec::default();
        spec.forwarding.protocol = protocol;
        let spec = Arc::new(spec);
        let candidate = |id: &usize| WeightedEndpoint {
            spec: spec.clone(),
            ..self.pool.endpoints()[*id].clone()
        };
        Self::of(ids.iter().map(candidate).collect(), self.now)
    }

    /// Sends requests to one instance, as a sticky cookie would.
    fn send(&self, position: usize, outcome: Outcome, count: usize) {
        let candidate = &self.pool.endpoints()[position];
        let forwarding = &candidate.spec.forwarding;
        for _ in 0..count {
            let mut lease = candidate.endpoint.lease(forwarding, self.now);
            if outcome != Unreachable {
                lease.record_connected(forwarding);
            }
            if matches!(outcome, Served | BrokeOff) {
                lease.record_response_head();
            }
            if outcome == Served {
                lease.record_success();
            } else {
                lease.record_failure(outcome, forwarding, &self.pool, self.now);
            }
        }
    }

    fn pick(&mut self) -> usize {
        let mut picker = Picker {
            attempts: &Attempts::default(),
            settings: &UpstreamSettings::default(),
            now: self.now,
            rng: self.rng.fork(),
        };
        let picked = picker.pick(&self.pool).unwrap();
        picked.endpoint.key.id.parse().unwrap()
    }

    /// The instances that get traffic.
    fn in_use(&mut self) -> Vec<usize> {
        let mut picks: Vec<_> = (0..300).map(|_| self.pick()).collect();
        picks.sort_unstable();
        picks.dedup();
        picks
    }

    fn ejected(&self) -> usize {
        let endpoints = self.pool.endpoints().iter();
        endpoints
            .filter(|it| it.endpoint.ejection.is_ejected())
            .count()
    }
}

#[test]
fn only_failures_in_a_row_eject() {
    for outcome in [Failed, BrokeOff] {
        let mut route = Route::new(2, 0);
        route.send(0, outcome, 4);
        route.send(0, Served, 1);
        route.send(0, outcome, 4);
        assert_eq!(route.in_use(), [0, 1]);
        route.send(0, outcome, 1);
        assert_eq!(route.in_use(), [1]);
    }
}

#[test]
fn a_lone_instance_is_never_ejected_for_its_responses() {
    let mut route = Route::new(1, 2);
    route.send(0, Failed, 50);
    route.send(0, BrokeOff, 50);
    assert_eq!((route.ejected(), route.in_use()), (0, vec![0]));
}

#[test]
fn instances_that_fail_alike_are_not_ejected() {
    let route = Route::new(3, 0);
    for turn in 0..300 {
        route.send(turn % 3, Failed, 1);
    }
    assert_eq!(route.ejected(), 0);
}

#[test]
fn a_broken_majority_is_ejected_up_to_the_cap() {
    let route = Route::new(4, 0);
    for _ in 0..10 {
        route.send(0, Served, 1);
        (1..4).for_each(|id| route.send(id, Failed, 1));
    }
    assert_eq!(route.ejected(), 2);
}

#[test]
fn a_bad_url_among_good_requests_seldom_ejects_and_a_broken_instance_still_does() {
    for bad_share in [0.05, 0.3, 0.6, 0.9] {
        let mut route = Route::new(3, 0);
        let request = |route: &mut Route, broken| {
            route.now += Duration::from_millis(100);
            let id = route.pick();
            let is_bad = broken == Some(id) || route.rng.f64() < bad_share;
            route.send(id, if is_bad { Failed } else { Served }, 1);
            route.ejected()
        };
        let short_handed: usize = (0..5000).map(|_| request(&mut route, None)).sum();
        assert!(short_handed < 250, "{short_handed} at {bad_share}");
        assert!((0..1000).any(|_| request(&mut route, Some(0)) == 1));
    }
}

#[test]
fn pinned_failures_eject_at_most_half_and_reach_no_other_datacenter() {
    for size in 1..=7 {
        let mut route = Route::new(size, 3);
        for id in 0..size {
            route.send(id, Failed, 20);
        }
        assert_eq!(route.ejected(), size / 2);
        assert_eq!(route.in_use(), Vec::from_iter(size / 2..size));
    }
}

#[test]
fn the_cap_holds_on_every_route_of_an_instance() {
    let route = Route::new(4, 1);
    route.send(0, Failed, 5);
    route.send(1, Failed, 5);
    assert_eq!(route.ejected(), 2);
    assert_eq!(route.sibling(&[0, 4], Protocol::Http).in_use(), [0]);
    assert_eq!(route.sibling(&[0, 1, 4], Protocol::Http).in_use(), [1]);
}

#[test]
fn an_outlier_serves_again_when_its_peers_cannot_be_reached() {
    let mut route = Route::new(2, 1);
    route.send(0, Failed, 5);
    route.send(1, Unreachable, 1);
    assert_eq!(route.in_use(), [0]);
    route.send(0, Unreachable, 1);
    assert_eq!(route.in_use(), [2]);
}

#[test]
fn a_failed_trial_ends_the_ejection_if_the_peers_now_fail_too() {
    let mut route = Route::new(2, 0);
    route.send(0, Failed, 5);
    route.send(1, Failed, 5);
    route.now += BASE_EJECTION_TIME;
    route.send(0, Failed, 1);
    assert_eq!(route.ejected(), 0);
}

#[test]
fn a_bad_response_does_not_keep_an_instance_unreachable() {
    let mut route = Route::new(1, 1);
    route.send(0, Unreachable, 1);
    route.now += BASE_EJECTION_TIME;
    route.send(0, Failed, 1);
    assert_eq!(route.in_use(), [0]);
}

#[test]
fn a_failed_handshake_ejects_only_from_routes_that_make_it() {
    let mut route = Route::new(1, 1);
    let mut tls = route.sibling(&[0, 1], Protocol::Https);
    tls.send(0, Unreachable, 1);
    route.send(0, Served, 1);
    assert_eq!((route.in_use(), tls.in_use()), (vec![0], vec![1]));

    route.now += BASE_EJECTION_TIME + BACKOFF_RESET_AFTER;
    route.send(0, Served, 1);
    assert_eq!(route.ejected(), 0);
}

#[test]
fn a_trial_whose_body_breaks_ejects_again_for_longer() {
    let mut route = Route::new(2, 0);
    route.send(0, BrokeOff, 5);
    route.now += BASE_EJECTION_TIME;
    route.send(0, BrokeOff, 1);
    route.now += BASE_EJECTION_TIME;
    assert_eq!(route.in_use(), [1]);
}

#[test]
fn the_ejection_time_doubles_until_a_trial_succeeds() {
    const MOMENT: Duration = Duration::from_millis(1);
    for outcome in [Unreachable, Failed] {
        let mut route = Route::new(2, 0);
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            // Last-resort requests do not lengthen the ejection.
            route.send(0, outcome, 7);
            route.now += Duration::from_secs(seconds) - MOMENT;
            assert_eq!(route.in_use(), [1]);
            route.now += MOMENT;
            assert_eq!(route.in_use(), [0, 1]);
        }
        route.send(0, Served, 1);
        assert_eq!(route.ejected(), 0);
    }
}
