//! Applies a service's rollout to its shares, and holds this replica's counters for that rollout.
//!
//! `rollout/` decides a rollout's steps, and stores them in the service's policy. This module
//! is the routing side: each compile derives an [`EffectivePolicy`] from the stored state.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use tagway_config::{Percent, Phase, Policy, PoolName, Problem, Role, Rollout, Split};
use tagway_engine::telemetry::CohortStats;
use xxhash_rust::xxh3::xxh3_64;

use super::ServiceInstance;

/// This replica's state of one live rollout. It lasts across compiles of the service.
#[derive(Debug)]
pub struct RolloutRun {
    /// The stored rollout's `run`.
    pub id: u64,
    /// The counters of each step.
    pub cohorts: Vec<StepCohorts>,
    /// Why this replica has stopped the candidate. The stop holds even if it cannot be stored.
    pub stop_reason: OnceLock<String>,
}

/// The counters that requests are recorded in during one step.
#[derive(Debug, Clone, Default)]
pub struct StepCohorts {
    pub candidate: Arc<CohortStats>,
    pub baseline: Arc<CohortStats>,
}

impl RolloutRun {
    /// The state for the policy's live rollout: `before` if that is the same run, or else a new one.
    pub(super) fn of(policy: &Policy, before: Option<&Arc<Self>>) -> Option<Arc<Self>> {
        let rollout = policy.rollout.as_ref().filter(|it| it.is_live())?;
        let steps = rollout.plan.steps.len();
        if let Some(before) = before
            && before.id == rollout.run
            && before.cohorts.len() == steps
        {
            return Some(before.clone());
        }
        Some(Arc::new(Self {
            id: rollout.run,
            cohorts: (0..steps).map(|_| StepCohorts::default()).collect(),
            stop_reason: OnceLock::new(),
        }))
    }
}
/// The instances that a rollout would try: those of the stage color, or else the canaries.
pub fn candidates<'it>(
    instances: &'it [ServiceInstance],
    stage: Option<&str>,
) -> impl Iterator<Item = &'it ServiceInstance> + Clone {
    let is_candidate = move |instance: &&ServiceInstance| match stage {
        Some(stage) => instance.pool.to_string() == stage,
        None => instance.is_canary(),
    };
    instances
        .iter()
        .filter(is_candidate)
        .filter(|instance| !instance.registration.stopping)
}

/// Whether an instance that is not a canary serves.
pub fn has_baseline(instances: &[ServiceInstance]) -> bool {
    instances
        .iter()
        .any(|instance| instance.serves() && !instance.is_canary())
}

/// A canary waits for a rollout that cannot begin, because nothing serves that it could be compared
/// with. That happens when the canary is the fix for an outage.
pub(super) fn untried_canary_problem(
    instances: &[ServiceInstance],
    rollout_run: Option<&Arc<RolloutRun>>,
) -> Option<Problem> {
    let is_stuck = has_rollout_tag(instances)
        && rollout_run.is_none()
        && !has_baseline(instances)
        && candidates(instances, None).any(ServiceInstance::serves);
    let message = "its canary is not being tried, and nothing else serves; to use it untried, promote it in Nomad or give it a split";
    is_stuck.then(|| Problem::new("rollout", message))
}

fn has_rollout_tag(instances: &[ServiceInstance]) -> bool {
    instances.iter().any(|it| it.tags.rollout.is_some())
}

/// Whether canaries get traffic only from a rollout, since the service's tags ask for one and there
/// is a baseline to compare them with.
pub fn awaits_rollout(instances: &[ServiceInstance]) -> bool {
    has_rollout_tag(instances) && has_baseline(instances)
}

/// Whether a canary that failed `rollout` is still registered. No canary gets traffic then.
pub fn has_failed_canary(rollout: &Rollout, instances: &[ServiceInstance]) -> bool {
    rollout.phase == Phase::Failed
        && rollout.colors.is_none()
        && candidates(instances, None).any(|it| rollout.members.contains(&fingerprint(it)))
}

/// Identifies an instance in `Rollout::members`. The value is stored, so the hash must not change.
pub fn fingerprint(instance: &ServiceInstance) -> String {
    let it = &instance.registration;
    format!(
        "{:016x}",
        xxh3_64(format!("{} {} {}", it.id, it.node, it.address).as_bytes())
    )
}

pub fn fingerprints<'it>(
    instances: impl Iterator<Item = &'it ServiceInstance>,
) -> BTreeSet<String> {
    instances.map(fingerprint).collect()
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

/// The stored policy with the rollout's share applied, which is what the service is routed by. A
/// rollout stores no split, so it leaves none behind.
pub(super) struct EffectivePolicy {
    pub policy: Arc<Policy>,
    /// Overrides the canary share in the tags and the config.
    pub canary_percent: Option<Percent>,
    pub comparison: Option<Comparison>,
}

/// Says which cohort of the present step each pool's requests are recorded in.
pub(super) struct Comparison {
    /// The candidate's pool. `None` if the candidates are the canaries.
    stage: Option<PoolName>,
    cohorts: StepCohorts,
}

impl Comparison {
    pub fn is_candidate(&self, pool: &PoolName) -> bool {
        self.stage
            .as_ref()
            .map_or(pool.is_canary(), |stage| stage == pool)
    }

    pub fn cohort(&self, pool: &PoolName) -> Arc<CohortStats> {
        if self.is_candidate(pool) {
            self.cohorts.candidate.clone()
        } else {
            self.cohorts.baseline.clone()
        }
    }
}

/// Applies the service's rollout, or its plan for one, to `policy`.
pub(super) fn effective_policy(
    policy: &Arc<Policy>,
    instances: &[ServiceInstance],
    rollout_run: Option<&Arc<RolloutRun>>,
) -> EffectivePolicy {
    let mut effective = EffectivePolicy {
        policy: policy.clone(),
        canary_percent: None,
        comparison: None,
    };
    // With a rollout tag, canaries get nothing until their rollout begins. A split can give them
    // traffic only while nothing else serves.
    if has_rollout_tag(instances) {
        effective.canary_percent = Some(Percent::default());
    }
    if let Some(split) = &policy.split
        && awaits_rollout(instances)
    {
        Arc::make_mut(&mut effective.policy).split = split.without_canaries();
    }
    if let Some(rollout) = &policy.rollout
        && has_colors_of(policy, rollout)
    {
        effective.apply_rollout(policy, rollout, instances, rollout_run);
    }
    effective
}

impl EffectivePolicy {
    /// Gives the candidate the share of the present step, or 0 if it may not have traffic.
    fn apply_rollout(
        &mut self,
        stored: &Policy,
        rollout: &Rollout,
        instances: &[ServiceInstance],
        rollout_run: Option<&Arc<RolloutRun>>,
    ) {
        let stage = rollout.colors.as_ref().and(stored.colors.get(&Role::Stage));
        let stage_name = stage.map(ToString::to_string);
        let tried = candidates(instances, stage_name.as_deref());
        let is_in_rollout = |it: &ServiceInstance| rollout.members.contains(&fingerprint(it));
        if !rollout.is_live() && !has_failed_canary(rollout, instances) {
            return;
        }

        // An instance that the rollout does not list may be the next version, which must not start
        // at this version's share.
        let mut serving = tried.filter(|it| it.serves()).peekable();
        let only_listed_serve = serving.peek().is_some() && serving.all(is_in_rollout);
        let active_run =
            rollout_run.filter(|it| only_listed_serve && it.stop_reason.get().is_none());
        let has_passed = matches!(rollout.phase, Phase::Passed | Phase::Promoting);
        let share = match active_run {
            None => Percent::default(),
            // The old instances are being replaced, and their share would have nowhere to go.
            Some(_) if has_passed && !has_baseline(instances) => Percent::ALL,
            Some(_) => rollout.share(),
        };

        let policy = Arc::make_mut(&mut self.policy);
        if let Some((stage, live)) = stage.zip(stored.colors.get(&Role::Live)) {
            policy.split = Some(Split::giving(stage, share, live));
            self.canary_percent = Some(Percent::default());
        } else {
            policy.split = stored.split.as_ref().and_then(Split::without_canaries);
            self.canary_percent = Some(share);
        }
        self.comparison = active_run.map(|run| Comparison {
            stage: stage.cloned(),
            cohorts: run.cohorts[rollout.step].clone(),
        });
    }
}
