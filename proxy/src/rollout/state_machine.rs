//! Decides the next transition of a rollout.
//!
//! The leader gathers the [`Inputs`], calls [`next`], and carries out the [`Transition`]; nothing
//! here does I/O. A good candidate goes from `Running`, step by step, to `Passed` and `Promoted`,
//! by way of `Promoting` if Nomad must be told. The watchdog, an operator or Nomad can fail it at
//! any time.

use std::collections::BTreeSet;

use tagway_config::{Phase, Rollout, RolloutPlan};
use tagway_discovery::Deployment;

use super::StepCounts;
use crate::control::{
    Service, ServiceInstance, candidates, fingerprint, fingerprints, has_baseline, has_colors_of,
};

/// The delay between storing a failure and telling Nomad, so that every replica has the share at 0
/// before Nomad stops the canaries.
const FAIL_DELAY_MILLIS: u64 = 1000;
/// With fewer requests than this, the baseline is too small to compare with.
const MIN_BASELINE_REQUESTS: u64 = 30;

/// All that one service's next transition depends on.
pub struct Inputs<'a> {
    pub service: &'a Service,
    /// The rollout's Nomad deployment, or else that of the service's canaries.
    pub deployment: Option<&'a Deployment>,
    /// The deployment's other services whose rollouts do not allow its promotion yet.
    pub blocking_services: Vec<&'a str>,
    pub step_counts: &'a [StepCounts],
    /// Unix time in milliseconds.
    pub now: u64,
}

/// The leader's next action. Each variant carries the rollout's new state.
#[derive(Debug, PartialEq)]
pub enum Transition {
    Wait,
    Store(Rollout),
    /// Store the state, and make the stage color live in the same transaction.
    RotateColors(Rollout),
    /// Promote the deployment in Nomad, and then store the state.
    PromoteDeployment(Rollout),
    /// Fail the deployment in Nomad, and then store the state.
    FailDeployment(Rollout),
}

/// The color that the rollout tries. `None` if it tries the canaries.
pub fn stage_of(rollout: &Rollout) -> Option<&str> {
    Some(&rollout.colors.as_ref()?.1)
}

/// The plan in the service's tags. A canary's tag wins, since the new version may bring a new plan.
pub fn tagged_plan(service: &Service) -> Option<&RolloutPlan> {
    let tagged = service
        .instances
        .iter()
        .filter(|it| it.tags.rollout.is_some());
    tagged
        .max_by_key(|instance| instance.is_canary())?
        .tags
        .rollout
        .as_ref()
}

/// Whether a tagged service has a canary, healthy or not, that waits for its rollout to begin.
pub fn has_untried_canary(service: &Service) -> bool {
    let mut canaries = candidates(&service.instances, None);
    if let Some(last) = &service.policy.rollout
        && (last.is_live() || !last.members.is_disjoint(&fingerprints(canaries.clone())))
    {
        return false;
    }
    canaries.next().is_some() && tagged_plan(service).is_some()
}

/// The plan to begin, if the service has a healthy canary that has not been tried, and a baseline.
fn due_plan(service: &Service) -> Option<&RolloutPlan> {
    if !has_untried_canary(service) {
        return None;
    }
    let mut canaries = candidates(&service.instances, None);
    if !has_baseline(&service.instances) || !canaries.any(ServiceInstance::serves) {
        return None;
    }
    tagged_plan(service)
}

/// Whether Nomad may still have to be told of a failure. This does not look at `deployment`, since
/// a rollout that was started by hand may fail before the leader has recorded that.
fn must_fail_deployment(rollout: &Rollout) -> bool {
    rollout.phase == Phase::Failed && !rollout.settled
}

/// The service's rollout, if it is live or if Nomad has yet to be told of its failure.
pub fn unfinished(service: &Service) -> Option<&Rollout> {
    service
        .policy
        .rollout
        .as_ref()
        .filter(|it| it.is_live() || must_fail_deployment(it))
}

pub fn needs_leader(service: &Service) -> bool {
    unfinished(service).is_some() || due_plan(service).is_some()
}

pub fn has_healthy_candidate(service: &Service, rollout: &Rollout) -> bool {
    candidates(&service.instances, stage_of(rollout)).any(ServiceInstance::serves)
}

/// Whether the service keeps `deployment` from being promoted.
pub fn blocks_promotion(service: &Service, deployment: &Deployment) -> bool {
    if let Some(rollout) = &service.policy.rollout
        && rollout
            .deployment
            .iter()
            .any(|(id, _)| *id == deployment.id)
    {
        if service.stop_reason().is_some() {
            return true;
        }
        return match rollout.phase {
            Phase::Passed => rollout.plan.confirm && !rollout.approved,
            Phase::Promoting | Phase::Promoted => false,
            _ => true,
        };
    }
    // The service has no rollout for this deployment yet, and blocks it if one is still to come.
    // None comes for a service that is new in the job, which has nothing to be compared with.
    let mut allocations =
        candidates(&service.instances, None).filter_map(|it| it.registration.allocation());
    service
        .instances
        .iter()
        .any(|instance| !instance.is_canary())
        && (tagged_plan(service).is_some() || unfinished(service).is_some())
        && allocations.any(|id| deployment.has_canary(id))
}

/// Says which requests the present step still lacks, if any. The candidate's failed requests do not
/// count, so no step passes during an outage of both sides.
pub fn shortfall(rollout: &Rollout, counts: &StepCounts) -> Option<String> {
    let served = counts.candidate.successes();
    let wanted = rollout.plan.min_requests;
    let compared = counts.baseline.attempts;
    let needed = wanted.min(MIN_BASELINE_REQUESTS);
    if served < wanted {
        return Some(format!(
            "it has served {served} of the {wanted} requests that this step needs"
        ));
    }
    (compared < needed && rollout.share().fraction() < 1.0).then(|| {
        format!(
            "the others have served {compared} of the {needed} requests needed to compare it with"
        )
    })
}

/// Decides what the leader does next for one service.
pub fn next(inputs: &Inputs<'_>) -> Transition {
    if let Some(rollout) = &inputs.service.policy.rollout {
        if rollout.is_live() {
            return inputs.advance_live(rollout);
        }
        if must_fail_deployment(rollout) {
            return inputs.finish_failure(rollout);
        }
    }
    match due_plan(inputs.service) {
        Some(plan) => Transition::Store(inputs.begin(plan)),
        None => Transition::Wait,
    }
}

/// A copy of `rollout` with `change` applied.
fn changed(rollout: &Rollout, change: impl FnOnce(&mut Rollout)) -> Rollout {
    let mut rollout = rollout.clone();
    change(&mut rollout);
    rollout
}

impl Inputs<'_> {
    fn begin(&self, plan: &RolloutPlan) -> Rollout {
        let instances = fingerprints(candidates(&self.service.instances, None));
        let mut rollout =
            Rollout::new(plan.clone(), instances, "a new canary is healthy", self.now);
        rollout.deployment = self.deployment_name();
        self.outcome_in_nomad(&rollout).unwrap_or(rollout)
    }

    /// The deployment's id and namespace, as a rollout stores them.
    fn deployment_name(&self) -> Option<(String, String)> {
        self.deployment
            .map(|it| (it.id.clone(), it.namespace.clone()))
    }

    /// Fails the deployment of a failed rollout, and then marks the rollout as settled.
    fn finish_failure(&self, rollout: &Rollout) -> Transition {
        let settled = changed(rollout, |it| it.settled = true);
        if self.deployment.is_none_or(|it| it.is_over()) {
            return Transition::Store(settled);
        }
        if rollout.deployment.is_none() {
            return self.record_deployment(rollout);
        }
        if self.now < rollout.since.saturating_add(FAIL_DELAY_MILLIS) {
            return Transition::Wait;
        }
        Transition::FailDeployment(settled)
    }

    fn record_deployment(&self, rollout: &Rollout) -> Transition {
        Transition::Store(changed(rollout, |it| {
            it.deployment = self.deployment_name()
        }))
    }

    /// Takes in what has happened in Nomad and the catalog first, and only then moves a phase on.
    fn advance_live(&self, rollout: &Rollout) -> Transition {
        if rollout.deployment.is_none() && self.deployment.is_some() {
            return self.record_deployment(rollout);
        }
        if let Some(ended) = self.outcome_in_nomad(rollout) {
            return Transition::Store(ended);
        }
        if let Some(ended) = self.outcome_in_catalog(rollout) {
            return Transition::Store(ended);
        }
        let newcomers = self.newcomers(rollout);
        if !newcomers.is_empty() {
            return Transition::Store(self.add_newcomers(rollout, newcomers));
        }
        if self.service.stop_reason().is_some() {
            // The watchdog stores the failure.
            return Transition::Wait;
        }
        let may_promote = self.blocking_services.is_empty()
            && self.deployment.is_some_and(Deployment::allows_promotion);
        match rollout.phase {
            Phase::Running => self.step(rollout),
            Phase::Passed => self.promote_if_ready(rollout),
            Phase::Promoting if may_promote => {
                let reason = "it passed, and the deployment is promoted";
                Transition::PromoteDeployment(rollout.moved(Phase::Promoted, reason, self.now))
            }
            _ => Transition::Wait,
        }
    }

    /// Adds new candidates to the rollout. Only a deployment shows that they are of the version
    /// that is being tried, so without one the rollout begins again.
    fn add_newcomers(&self, rollout: &Rollout, newcomers: BTreeSet<String>) -> Rollout {
        if rollout.deployment.is_some() {
            return changed(rollout, |it| it.members.extend(newcomers));
        }
        let instances = fingerprints(candidates(&self.service.instances, stage_of(rollout)));
        let reason = "a new instance has joined, so it begins again";
        let mut afresh = Rollout::new(
            rollout.plan.clone(),
            instances,
            reason,
            self.now.max(rollout.run.saturating_add(1)),
        );
        afresh.colors.clone_from(&rollout.colors);
        if rollout.phase == Phase::Paused {
            afresh.phase = Phase::Paused;
        }
        afresh
    }

    /// The rollout's final state, if its deployment has been ended or promoted directly in Nomad.
    fn outcome_in_nomad(&self, rollout: &Rollout) -> Option<Rollout> {
        rollout.deployment.as_ref()?;
        let own = self
            .service
            .instances
            .iter()
            .filter(|it| rollout.members.contains(&fingerprint(it)));
        let allocations: Vec<_> = own.filter_map(|it| it.registration.allocation()).collect();
        let (phase, reason) = match self.deployment {
            None => (Phase::Ended, "Nomad no longer knows its deployment".into()),
            Some(it) if it.status == "failed" => (
                Phase::Failed,
                format!("the deployment failed in Nomad: {}", it.status_description),
            ),
            Some(it) if it.is_promoted(&allocations) => (
                Phase::Promoted,
                "the deployment was promoted in Nomad".into(),
            ),
            Some(it) if it.is_over() => (
                Phase::Ended,
                format!("the deployment ended in Nomad: {}", it.status_description),
            ),
            Some(_) => return None,
        };
        Some(changed(&rollout.moved(phase, reason, self.now), |it| {
            it.settled = true
        }))
    }

    /// The rollout's final state, if its colors have been changed or its candidates have gone.
    fn outcome_in_catalog(&self, rollout: &Rollout) -> Option<Rollout> {
        // None of the instances has failed, so the list is cleared and each may be tried again.
        let end = |phase, reason: &str| {
            changed(&rollout.moved(phase, reason, self.now), |it| {
                it.members.clear()
            })
        };
        if !has_colors_of(&self.service.policy, rollout) {
            return Some(end(Phase::Ended, "the colors were changed by hand"));
        }
        let instances = &self.service.instances;
        let is_in_rollout = |it: &ServiceInstance| rollout.members.contains(&fingerprint(it));
        if rollout.deployment.is_some()
            || candidates(instances, stage_of(rollout)).any(is_in_rollout)
        {
            return None;
        }
        let is_retagged = instances
            .iter()
            .any(|it| is_in_rollout(it) && !it.is_canary());
        if rollout.colors.is_none() && is_retagged {
            return Some(end(
                Phase::Promoted,
                "its instances are no longer tagged as canaries",
            ));
        }
        Some(end(Phase::Ended, "its instances have left"))
    }

    /// The candidates that the rollout does not list yet. Canaries of another deployment are left
    /// out, and wait for a rollout of their own.
    fn newcomers(&self, rollout: &Rollout) -> BTreeSet<String> {
        let belongs = |instance: &&ServiceInstance| {
            let placed = self.deployment.zip(instance.registration.allocation());
            placed.is_none_or(|(deployment, id)| deployment.has_canary(id))
        };
        &fingerprints(candidates(&self.service.instances, stage_of(rollout)).filter(belongs))
            - &rollout.members
    }

    /// Passes the present step once it has had its time and its requests.
    fn step(&self, rollout: &Rollout) -> Transition {
        let counts = self
            .step_counts
            .get(rollout.step)
            .copied()
            .unwrap_or_default();
        let elapsed_millis = u128::from(self.now.saturating_sub(rollout.since));
        if elapsed_millis < rollout.plan.interval.as_millis()
            || shortfall(rollout, &counts).is_some()
            || !has_healthy_candidate(self.service, rollout)
        {
            return Transition::Wait;
        }
        if rollout.step + 1 == rollout.plan.steps.len() {
            let reason = self
                .promotion_blocker(rollout)
                .unwrap_or("every step has passed".into());
            return Transition::Store(rollout.moved(Phase::Passed, reason, self.now));
        }
        let reason = format!("the step at {}% has passed", rollout.share().number());
        let mut next = rollout.moved(Phase::Running, reason, self.now);
        next.step += 1;
        Transition::Store(next)
    }

    /// Says what a rollout that has passed still waits for. `None` if it can be promoted.
    fn promotion_blocker(&self, rollout: &Rollout) -> Option<String> {
        let waits_for = |what: &str| Some(format!("it has passed, and waits for {what}"));
        if rollout.plan.confirm && !rollout.approved {
            return waits_for("a person to run `tagway rollout promote`");
        }
        if !has_healthy_candidate(self.service, rollout) {
            return waits_for("a healthy instance");
        }
        if rollout.colors.is_some() {
            return None;
        }
        let Some(deployment) = self.deployment else {
            return waits_for("its instances to be retagged or replaced, and holds its share");
        };
        if !self.blocking_services.is_empty() {
            let services = self.blocking_services.join(" and ");
            return waits_for(&format!("{services} of the same deployment"));
        }
        if !deployment.allows_promotion() {
            return waits_for("Nomad to find every canary healthy");
        }
        None
    }

    /// Promotes a rollout that has passed, or stores what it waits for.
    fn promote_if_ready(&self, rollout: &Rollout) -> Transition {
        if let Some(reason) = self.promotion_blocker(rollout) {
            let waiting = changed(rollout, |it| it.reason = reason);
            if waiting == *rollout {
                return Transition::Wait;
            }
            return Transition::Store(waiting);
        }
        if let Some(stage) = stage_of(rollout) {
            let reason = format!("it passed, and {stage} was made live");
            return Transition::RotateColors(rollout.moved(Phase::Promoted, reason, self.now));
        }
        let reason = "it passed, and Nomad is being told";
        Transition::Store(rollout.moved(Phase::Promoting, reason, self.now))
    }
}
