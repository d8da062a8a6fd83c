//! A rollout's course and its effect on traffic, with no network and a clock of our own.

use serde_json::json;
use tagway_config::{Phase, Rollout};
use tagway_discovery::Deployment;

use super::Period;
use super::course::{self, Facts, Next};
use crate::control::tests::World;

const STABLE: &str = "1 route=/;rollout=10,50 interval=10s min-requests=5";

struct Stage {
    world: World,
    deployment: Option<Deployment>,
    laggards: Vec<&'static str>,
    /// On each side, in each step.
    served: u64,
    now: u64,
}

fn deployment(status: &str, healthy: u32, promoted: bool) -> Option<Deployment> {
    let group = json!({"DesiredCanaries": 1, "HealthyAllocs": healthy, "Promoted": promoted});
    serde_json::from_value(json!({"ID": "d", "Status": status, "TaskGroups": {"g": group}}))
        .unwrap()
}

impl Stage {
    fn new(deployment: Option<Deployment>) -> Self {
        let mut world = World::new("");
        world.set("a", &[STABLE, "2 canary;canary=90"]);
        Self {
            world,
            deployment,
            laggards: Vec::new(),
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

    /// Does what is due after `seconds`, and returns the deeds that were asked of Nomad.
    fn wait(&mut self, seconds: u64) -> Vec<&'static str> {
        self.now += seconds * 1000;
        let mut period = Period::default();
        (period.candidate.attempts, period.baseline.attempts) = (self.served, self.served);
        let mut deeds = Vec::new();
        loop {
            let (rollout, deed) = match course::next(&Facts {
                service: &self.world.service("a"),
                deployment: self.deployment.as_ref(),
                laggards: self.laggards.clone(),
                periods: &[period; 2],
                now: self.now,
            }) {
                Next::Wait => return deeds,
                Next::Become(rollout) | Next::RotateColors(rollout) => (rollout, None),
                Next::PromoteDeployment(rollout) => (rollout, Some("promote")),
                Next::FailDeployment(rollout) => (rollout, Some("fail")),
            };
            deeds.extend(deed);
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
    let mut stage = Stage::new(None);
    assert_eq!(stage.world.answers("/"), "#1");
    assert_eq!(stage.answers_after(0), "#1:90 #2:10");
    assert_eq!(stage.answers_after(9), "#1:90 #2:10");
    stage.served = 4;
    assert_eq!(stage.answers_after(1000), "#1:90 #2:10");
    stage.served = 5;
    assert_eq!(stage.answers_after(0), "#1:50 #2:50");
    assert_eq!(stage.answers_after(10), "#1:50 #2:50");
    assert_eq!(stage.rollout().phase, Phase::Passed);
    stage.world.set("a", &[STABLE, "2 route=/"]);
    stage.wait(0);
    assert_eq!(stage.rollout().phase, Phase::Promoted);
}

#[test]
fn a_promotion_waits_for_nomad_and_for_the_other_services_and_comes_once() {
    let mut stage = Stage::new(deployment("running", 0, false));
    stage.laggards = vec!["b"];
    assert!(
        [0, 10, 10]
            .iter()
            .all(|seconds| stage.wait(*seconds).is_empty())
    );
    assert!(stage.rollout().reason.contains("waits for b"));
    stage.laggards.clear();
    assert!(stage.wait(0).is_empty() && stage.rollout().reason.contains("waits for Nomad"));
    stage.deployment = deployment("running", 1, false);
    assert_eq!(stage.wait(0), ["promote"]);
    assert!(stage.wait(60).is_empty() && !course::needs_leader(&stage.world.service("a")));
}

#[test]
fn a_service_that_fails_at_the_last_moment_still_stops_the_promotion() {
    let mut stage = Stage::new(deployment("running", 1, false));
    stage.wait(0);
    stage.store(&stage.rollout().moved(Phase::Promoting, "", stage.now));
    stage.laggards = vec!["b"];
    assert!(stage.wait(1).is_empty());
    stage.laggards.clear();
    assert_eq!(stage.wait(1), ["promote"]);
}

#[test]
fn a_failure_takes_the_share_before_nomad_is_told_and_is_not_tried_again() {
    let mut stage = Stage::new(deployment("running", 1, false));
    stage.wait(0);
    stage.store(&stage.rollout().moved(Phase::Failed, "bad", stage.now));
    assert!(stage.wait(0).is_empty());
    assert_eq!(stage.world.answers("/"), "#1");
    assert_eq!(stage.wait(1), ["fail"]);
    assert_eq!(stage.answers_after(600), "#1");
    stage.world.set("a", &[STABLE, "3 canary"]);
    assert_eq!(stage.answers_after(0), "#1:90 #3:10");
}

#[test]
fn what_is_done_directly_in_nomad_ends_the_rollout() {
    for (status, promoted, phase) in [
        ("running", true, Phase::Promoted),
        ("failed", false, Phase::Failed),
        ("cancelled", false, Phase::Ended),
    ] {
        let mut stage = Stage::new(deployment("running", 1, false));
        stage.wait(0);
        stage.deployment = deployment(status, 1, promoted);
        assert!(stage.wait(5).is_empty());
        assert_eq!(
            (stage.rollout().phase, stage.world.answers("/")),
            (phase, "#1".into())
        );
    }
}

#[test]
fn the_next_version_never_inherits_this_ones_share() {
    let mut stage = Stage::new(None);
    stage.wait(0);
    assert_eq!(stage.answers_after(10), "#1:50 #2:50");
    stage.world.set("a", &[STABLE, "3 canary"]);
    assert_eq!(stage.world.answers("/"), "#1");
    assert_eq!(stage.answers_after(0), "#1:90 #3:10");
}

#[test]
fn a_newcomer_never_inherits_a_pass_and_a_passed_canary_may_be_left_alone() {
    let mut stage = Stage::new(None);
    [0, 10, 10]
        .into_iter()
        .for_each(|seconds| drop(stage.wait(seconds)));
    stage.world.set("a", &["2 canary;route=/"]);
    assert_eq!(stage.world.answers("/"), "#2");
    stage.world.set("a", &[STABLE, "2 canary", "3 canary"]);
    stage.wait(0);
    assert_eq!(
        (stage.rollout().phase, stage.rollout().step),
        (Phase::Running, 0)
    );
}

#[test]
fn a_canary_that_comes_back_is_tried_again_unless_it_has_failed() {
    for (has_failed, answers) in [(false, "#1:90 #2:10"), (true, "#1")] {
        let mut stage = Stage::new(None);
        stage.wait(0);
        if has_failed {
            stage.store(&stage.rollout().moved(Phase::Failed, "bad", stage.now));
        }
        stage.world.set("a", &[STABLE]);
        stage.wait(1);
        stage.world.set("a", &[STABLE, "2 canary"]);
        assert_eq!(stage.answers_after(1), answers);
    }
}

#[test]
fn a_canary_with_nothing_beside_it_is_listed_and_can_be_given_a_split() {
    let mut stage = Stage::new(None);
    stage.world.policy("a", "split", "canary=1");
    assert_eq!(stage.world.answers("/"), "#1");
    stage
        .world
        .set("a", &["1 down;route=/;rollout=10", "2 canary"]);
    assert_eq!(
        (stage.world.answers("/"), stage.world.problems()),
        ("#2".into(), vec!["rollout"])
    );
}

#[test]
fn a_damaged_state_keeps_the_last_good_one() {
    let mut stage = Stage::new(None);
    stage.wait(0);
    let beyond = stage
        .rollout()
        .to_string()
        .replace("\"step\":0", "\"step\":9");
    for text in ["{", "{\"format\":2}", &beyond] {
        stage.world.policy("a", Rollout::KEY, text);
        assert_eq!(stage.world.answers("/"), "#1:90 #2:10");
        assert_eq!(stage.world.problems(), ["bad-policy"]);
    }
}
