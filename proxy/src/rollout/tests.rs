//! Tests the rollout state machine and its effect on traffic, with no network and a clock that the
//! test moves.

use serde_json::json;
use tagway_config::{Phase, Rollout};
use tagway_discovery::Deployment;

use super::StepCounts;
use super::state_machine::{self, Inputs, Transition};
use crate::control::tests::World;

const STABLE: &str = "1 route=/;rollout=10,50 interval=10s min-requests=5";

/// Plays the leader for the service `a`, which has one stable instance and one canary.
struct Harness {
    world: World,
    deployment: Option<Deployment>,
    blocking_services: Vec<&'static str>,
    /// The requests that each side has served in each step.
    served: u64,
    now: u64,
}

fn deployment(status: &str, healthy: u32, promoted: bool) -> Option<Deployment> {
    let group = json!({"DesiredCanaries": 1, "HealthyAllocs": healthy, "Promoted": promoted});
    serde_json::from_value(json!({"ID": "d", "Status": status, "TaskGroups": {"g": group}}))
        .unwrap()
}

impl Harness {
    fn new(deployment: Option<Deployment>) -> Self {
        let mut world = World::new("");
        world.set("a", &[STABLE, "2 canary;canary=90"]);
        Self {
            world,
            deployment,
            blocking_services: Vec::new(),
            served: 5,
            now: 1000,
        }
    }

    fn rollout(&self) -> Rollout {
        self.world.service("a").policy.rollout.clone().unwrap()
    }

    fn store(&mut self, rollout: &Rollout) {
        self.world.policy("a", Rollout::KEY, &rollout.to_string());
    }

    /// Makes the transitions that are due after `seconds`, and returns the calls to Nomad.
    fn wait(&mut self, seconds: u64) -> Vec<&'static str> {
        self.now += seconds * 1000;
        let mut counts = StepCounts::default();
        (counts.candidate.attempts, counts.baseline.attempts) = (self.served, self.served);
        let mut calls = Vec::new();
        loop {
            let (rollout, call) = match state_machine::next(&Inputs {
                service: &self.world.service("a"),
                deployment: self.deployment.as_ref(),
                blocking_services: self.blocking_services.clone(),
                step_counts: &[counts; 2],
                now: self.now,
            }) {
                Transition::Wait => return calls,
                Transition::Store(rollout) | Transition::RotateColors(rollout) => (rollout, None),
                Transition::PromoteDeployment(rollout) => (rollout, Some("promote")),
                Transition::FailDeployment(rollout) => (rollout, Some("fail")),
            };
            calls.extend(call);
            self.store(&rollout);
        }
    }

    fn answers_after(&mut self, seconds: u64) -> String {
        self.wait(seconds);
        self.world.answers("/")
    }
}

#[test]
fn a_step_needs_both_its_time_and_its_traffic() {
    let mut harness = Harness::new(None);
    assert_eq!(harness.world.answers("/"), "#1");
    assert_eq!(harness.answers_after(0), "#1:90 #2:10");
    assert_eq!(harness.answers_after(9), "#1:90 #2:10");
    harness.served = 4;
    assert_eq!(harness.answers_after(1000), "#1:90 #2:10");
    harness.served = 5;
    assert_eq!(harness.answers_after(0), "#1:50 #2:50");
    assert_eq!(harness.answers_after(10), "#1:50 #2:50");
    assert_eq!(harness.rollout().phase, Phase::Passed);
    harness.world.set("a", &[STABLE, "2 route=/"]);
    harness.wait(0);
    assert_eq!(harness.rollout().phase, Phase::Promoted);
}

#[test]
fn a_promotion_waits_for_nomad_and_for_the_other_services_and_comes_once() {
    let mut harness = Harness::new(deployment("running", 0, false));
    harness.blocking_services = vec!["b"];
    assert!(
        [0, 10, 10]
            .iter()
            .all(|seconds| harness.wait(*seconds).is_empty())
    );
    assert!(harness.rollout().reason.contains("waits for b"));
    harness.blocking_services.clear();
    assert!(harness.wait(0).is_empty() && harness.rollout().reason.contains("waits for Nomad"));
    harness.deployment = deployment("running", 1, false);
    assert_eq!(harness.wait(0), ["promote"]);
    assert!(
        harness.wait(60).is_empty() && !state_machine::needs_leader(&harness.world.service("a"))
    );
}

#[test]
fn a_service_that_fails_at_the_last_moment_still_stops_the_promotion() {
    let mut harness = Harness::new(deployment("running", 1, false));
    harness.wait(0);
    harness.store(&harness.rollout().moved(Phase::Promoting, "", harness.now));
    harness.blocking_services = vec!["b"];
    assert!(harness.wait(1).is_empty());
    harness.blocking_services.clear();
    assert_eq!(harness.wait(1), ["promote"]);
}

#[test]
fn a_failure_takes_the_share_before_nomad_is_told_and_is_not_tried_again() {
    let mut harness = Harness::new(deployment("running", 1, false));
    harness.wait(0);
    harness.store(&harness.rollout().moved(Phase::Failed, "bad", harness.now));
    assert!(harness.wait(0).is_empty());
    assert_eq!(harness.world.answers("/"), "#1");
    assert_eq!(harness.wait(1), ["fail"]);
    assert_eq!(harness.answers_after(600), "#1");
    harness.world.set("a", &[STABLE, "3 canary"]);
    assert_eq!(harness.answers_after(0), "#1:90 #3:10");
}

#[test]
fn what_is_done_directly_in_nomad_ends_the_rollout() {
    for (status, promoted, phase) in [
        ("running", true, Phase::Promoted),
        ("failed", false, Phase::Failed),
        ("cancelled", false, Phase::Ended),
    ] {
        let mut harness = Harness::new(deployment("running", 1, false));
        harness.wait(0);
        harness.deployment = deployment(status, 1, promoted);
        assert!(harness.wait(5).is_empty());
        assert_eq!(
            (harness.rollout().phase, harness.world.answers("/")),
            (phase, "#1".into())
        );
    }
}

#[test]
fn the_next_version_never_inherits_this_ones_share() {
    let mut harness = Harness::new(None);
    harness.wait(0);
    assert_eq!(harness.answers_after(10), "#1:50 #2:50");
    harness.world.set("a", &[STABLE, "3 canary"]);
    assert_eq!(harness.world.answers("/"), "#1");
    assert_eq!(harness.answers_after(0), "#1:90 #3:10");
}

#[test]
fn a_newcomer_never_inherits_a_pass_and_a_passed_canary_may_be_left_alone() {
    let mut harness = Harness::new(None);
    [0, 10, 10]
        .into_iter()
        .for_each(|seconds| drop(harness.wait(seconds)));
    harness.world.set("a", &["2 canary;route=/"]);
    assert_eq!(harness.world.answers("/"), "#2");
    harness.world.set("a", &[STABLE, "2 canary", "3 canary"]);
    harness.wait(0);
    assert_eq!(
        (harness.rollout().phase, harness.rollout().step),
        (Phase::Running, 0)
    );
}

#[test]
fn a_canary_that_comes_back_is_tried_again_unless_it_has_failed() {
    for (has_failed, answers) in [(false, "#1:90 #2:10"), (true, "#1")] {
        let mut harness = Harness::new(None);
        harness.wait(0);
        if has_failed {
            harness.store(&harness.rollout().moved(Phase::Failed, "bad", harness.now));
        }
        harness.world.set("a", &[STABLE]);
        harness.wait(1);
        harness.world.set("a", &[STABLE, "2 canary"]);
        assert_eq!(harness.answers_after(1), answers);
    }
}

#[test]
fn a_canary_with_nothing_beside_it_is_listed_and_can_be_given_a_split() {
    let mut harness = Harness::new(None);
    harness.world.policy("a", "split", "canary=1");
    assert_eq!(harness.world.answers("/"), "#1");
    harness
        .world
        .set("a", &["1 down;route=/;rollout=10", "2 canary"]);
    assert_eq!(
        (harness.world.answers("/"), harness.world.problems()),
        ("#2".into(), vec!["rollout"])
    );
}

#[test]
fn a_damaged_state_keeps_the_last_good_one() {
    let mut harness = Harness::new(None);
    harness.wait(0);
    let beyond = harness
        .rollout()
        .to_string()
        .replace("\"step\":0", "\"step\":9");
    for text in ["{", "{\"format\":2}", &beyond] {
        harness.world.policy("a", Rollout::KEY, text);
        assert_eq!(harness.world.answers("/"), "#1:90 #2:10");
        assert_eq!(harness.world.problems(), ["bad-policy"]);
    }
}
