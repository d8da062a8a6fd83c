//! What a service's rollout does to its shares, and where this replica counts its attempts.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use tagway_config::{Percent, Phase, Policy, PoolName, Problem, Role, Rollout, Split};
use tagway_engine::telemetry::CohortStats;
use xxhash_rust::xxh3::xxh3_64;

use super::Member;

/// This replica's side of one rollout.
#[derive(Debug)]
pub struct Trial {
    pub run: u64,
    /// For each step, the candidate's and the baseline's.
    pub arms: Vec<[Arc<CohortStats>; 2]>,
    /// Why this replica has stopped the candidate. That holds even if the store cannot be told.
    pub stopped: OnceLock<String>,
}

impl Trial {
    /// `None` once the rollout has ended.
    pub(super) fn of(policy: &Policy, before: Option<&Arc<Self>>) -> Option<Arc<Self>> {
        let rollout = policy.rollout.as_ref().filter(|it| it.is_live())?;
        let steps = rollout.plan.steps.len();
        let same = before.filter(|trial| (trial.run, trial.arms.len()) == (rollout.run, steps));
        Some(same.cloned().unwrap_or_else(|| {
            Arc::new(Self {
                run: rollout.run,
                arms: (0..steps).map(|_| Default::default()).collect(),
                stopped: OnceLock::new(),
            })
        }))
    }
}

/// The instances that a rollout would try: those of the stage color, or else the canaries.
pub fn candidates<'m>(
    members: &'m [Member],
    stage: Option<&str>,
) -> impl Iterator<Item = &'m Member> + Clone {
    let is_tried = move |member: &&Member| match stage {
        Some(stage) => member.pool.to_string() == stage,
        None => member.is_canary(),
    };
    members
        .iter()
        .filter(is_tried)
        .filter(|member| !member.instance.stopping)
}

pub fn has_baseline(members: &[Member]) -> bool {
    members
        .iter()
        .any(|member| member.serves() && !member.is_canary())
}

/// A canary that waits for a comparison that cannot be made, as when it is the fix for an outage.
pub(super) fn stranded(members: &[Member], trial: Option<&Arc<Trial>>) -> Option<Problem> {
    let is_tagged = members.iter().any(|m| m.tags.rollout.is_some());
    let message = "its canary is not being tried, and nothing else serves; to use it untried, promote it in Nomad or give it a split";
    (is_tagged
        && trial.is_none()
        && !has_baseline(members)
        && candidates(members, None).any(Member::serves))
    .then(|| Problem::new("rollout", message))
}

/// How a rollout knows an instance.
pub fn mark(member: &Member) -> String {
    let it = &member.instance;
    format!(
        "{:016x}",
        xxh3_64(format!("{} {} {}", it.id, it.node, it.address).as_bytes())
    )
}

pub fn marks<'m>(members: impl Iterator<Item = &'m Member>) -> BTreeSet<String> {
    members.map(mark).collect()
}

/// Whether the live and stage colors are still those that `rollout` compares.
pub fn has_colors_of(policy: &Policy, rollout: &Rollout) -> bool {
    let is = |role, color: &str| {
        policy
            .colors
            .get(&role)
            .is_some_and(|it| it.to_string() == color)
    };
    rollout
        .colors
        .iter()
        .all(|(live, stage)| is(Role::Live, live) && is(Role::Stage, stage))
}

/// The shares that a service is routed by. A rollout writes no split, so it leaves none behind.
pub(super) struct Steering {
    pub policy: Arc<Policy>,
    /// In place of what tags and the config ask for.
    pub canary_percent: Option<Percent>,
    pub comparison: Option<Comparison>,
}

pub(super) struct Comparison {
    /// `None` for the canaries.
    stage: Option<PoolName>,
    arms: [Arc<CohortStats>; 2],
}

impl Comparison {
    pub fn tries(&self, pool: &PoolName) -> bool {
        self.stage
            .as_ref()
            .map_or(pool.is_canary(), |stage| stage == pool)
    }

    pub fn cohort(&self, pool: &PoolName) -> Arc<CohortStats> {
        self.arms[usize::from(!self.tries(pool))].clone()
    }
}

pub(super) fn steer(
    policy: &Arc<Policy>,
    members: &[Member],
    trial: Option<&Arc<Trial>>,
) -> Steering {
    let is_tagged = members.iter().any(|m| m.tags.rollout.is_some());
    // Its canaries get nothing until their rollout has begun, unless by hand when nothing else serves.
    let mut steering = Steering {
        policy: policy.clone(),
        canary_percent: is_tagged.then(Percent::default),
        comparison: None,
    };
    if is_tagged && policy.split.is_some() && has_baseline(members) {
        Arc::make_mut(&mut steering.policy).split =
            policy.split.as_ref().and_then(Split::without_canaries);
    }
    let Some(rollout) = policy
        .rollout
        .as_ref()
        .filter(|it| has_colors_of(policy, it))
    else {
        return steering;
    };
    let stage = rollout.colors.as_ref().and(policy.colors.get(&Role::Stage));
    let stage_name = stage.map(ToString::to_string);
    let tried = candidates(members, stage_name.as_deref());
    let is_member = |member: &Member| rollout.members.contains(&mark(member));
    let is_refused =
        rollout.phase == Phase::Failed && stage.is_none() && tried.clone().any(is_member);
    if !rollout.is_live() && !is_refused {
        return steering;
    }
    // A newcomer may be the next version, which must not start at this one's share.
    let mut serving = tried.filter(|member| member.serves()).peekable();
    let is_sound = serving.peek().is_some() && serving.all(is_member);
    let trial = trial.filter(|trial| is_sound && trial.stopped.get().is_none());
    let has_passed = matches!(rollout.phase, Phase::Passed | Phase::Promoting);
    let share = match trial {
        None => Percent::default(),
        // The old instances are being replaced, and their share would have nowhere to go.
        Some(_) if has_passed && !has_baseline(members) => Percent::ALL,
        Some(_) => rollout.share(),
    };
    let effective = Arc::make_mut(&mut steering.policy);
    (effective.split, steering.canary_percent) = match stage.zip(policy.colors.get(&Role::Live)) {
        Some((stage, live)) => (
            Some(Split::giving(stage, share, live)),
            Some(Percent::default()),
        ),
        None => (
            policy.split.as_ref().and_then(Split::without_canaries),
            Some(share),
        ),
    };
    steering.comparison = trial.map(|trial| Comparison {
        stage: stage.cloned(),
        arms: trial.arms[rollout.step].clone(),
    });
    steering
}
