//! What comes next in a rollout. It is pure: the leader brings the facts and does the deeds.

use std::collections::BTreeSet;

use tagway_config::{Phase, Rollout, RolloutPlan};
use tagway_discovery::Deployment;

use super::Period;
use crate::control::{Member, Service, candidates, has_baseline, has_colors_of, mark, marks};

/// In milliseconds. Every replica has the share at 0 before Nomad stops the canaries.
const HEAD_START: u64 = 1000;
/// With fewer, the baseline is no yardstick.
const ENOUGH_FOR_BASELINE: u64 = 30;

pub struct Facts<'a> {
    pub service: &'a Service,
    /// The rollout's own, or else that of the service's canaries.
    pub deployment: Option<&'a Deployment>,
    /// The deployment's other analysed services that may not be promoted yet.
    pub laggards: Vec<&'a str>,
    pub periods: &'a [Period],
    pub now: u64,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Wait,
    Become(Rollout),
    /// In the same transaction, stage becomes live.
    RotateColors(Rollout),
    /// Each is followed by its state, once Nomad has done it.
    PromoteDeployment(Rollout),
    FailDeployment(Rollout),
}

pub fn stage_of(rollout: &Rollout) -> Option<&str> {
    Some(&rollout.colors.as_ref()?.1)
}

/// The canaries' own, since the new version may bring a new plan.
pub fn tagged_plan(service: &Service) -> Option<&RolloutPlan> {
    let tagged = service.members.iter().filter(|m| m.tags.rollout.is_some());
    tagged
        .max_by_key(|member| member.is_canary())?
        .tags
        .rollout
        .as_ref()
}

/// The plan, if the service has a healthy canary that has had no trial, and something to compare it with.
fn due_plan(service: &Service) -> Option<&RolloutPlan> {
    let mut canaries = candidates(&service.members, None);
    let last = service.policy.rollout.as_ref();
    let is_fresh =
        last.is_none_or(|it| !it.is_live() && it.members.is_disjoint(&marks(canaries.clone())));
    tagged_plan(service)
        .filter(|_| is_fresh && has_baseline(&service.members) && canaries.any(Member::serves))
}

/// One that was started by hand may fail before the leader has noted its deployment.
fn owes_failure(rollout: &Rollout) -> bool {
    rollout.phase == Phase::Failed && !rollout.settled
}

/// The rollout that has yet to be seen through, in tagway or in Nomad.
pub fn unfinished(service: &Service) -> Option<&Rollout> {
    service
        .policy
        .rollout
        .as_ref()
        .filter(|it| it.is_live() || owes_failure(it))
}

pub fn needs_leader(service: &Service) -> bool {
    unfinished(service).is_some() || due_plan(service).is_some()
}

fn is_stopped(service: &Service) -> bool {
    service
        .trial
        .iter()
        .any(|trial| trial.stopped.get().is_some())
}

/// Whether the service keeps `deployment` from being promoted.
pub fn lags(service: &Service, deployment: &Deployment) -> bool {
    let own = service
        .policy
        .rollout
        .as_ref()
        .filter(|it| it.deployment.iter().any(|(id, _)| *id == deployment.id));
    let mut allocations =
        candidates(&service.members, None).filter_map(|m| m.instance.allocation());
    match own {
        Some(own) => match own.phase {
            _ if is_stopped(service) => true,
            Phase::Passed => own.plan.confirm && !own.approved,
            phase => !matches!(phase, Phase::Promoting | Phase::Promoted),
        },
        None => {
            // A service that is new in the job has nothing to be compared with.
            service.members.iter().any(|member| !member.is_canary())
                && (tagged_plan(service).is_some() || unfinished(service).is_some())
                && allocations.any(|id| deployment.has_canary(id))
        }
    }
}

/// What the present step still lacks. Failures do not count, so an outage of both sides passes nothing.
pub fn shortfall(rollout: &Rollout, period: &Period) -> Option<String> {
    let (served, wanted) = (period.candidate.successes(), rollout.plan.min_requests);
    let (compared, needed) = (period.baseline.attempts, wanted.min(ENOUGH_FOR_BASELINE));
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

pub fn next(facts: &Facts<'_>) -> Next {
    let service = facts.service;
    match (&service.policy.rollout, due_plan(service)) {
        (Some(rollout), _) if rollout.is_live() => facts.go_on(rollout),
        (Some(rollout), _) if owes_failure(rollout) => facts.settle(rollout),
        (_, Some(plan)) => Next::Become(facts.begin(plan)),
        _ => Next::Wait,
    }
}

fn changed(rollout: &Rollout, change: impl FnOnce(&mut Rollout)) -> Rollout {
    let mut rollout = rollout.clone();
    change(&mut rollout);
    rollout
}

impl Facts<'_> {
    fn begin(&self, plan: &RolloutPlan) -> Rollout {
        let members = marks(candidates(&self.service.members, None));
        let mut rollout = Rollout::new(plan.clone(), members, "a new canary is healthy", self.now);
        rollout.deployment = self.deployment_name();
        self.outcome_in_nomad(&rollout).unwrap_or(rollout)
    }

    fn deployment_name(&self) -> Option<(String, String)> {
        self.deployment
            .map(|it| (it.id.clone(), it.namespace.clone()))
    }

    fn settle(&self, rollout: &Rollout) -> Next {
        let settled = changed(rollout, |it| it.settled = true);
        match self.deployment.filter(|it| !it.is_over()) {
            None => Next::Become(settled),
            Some(_) if rollout.deployment.is_none() => Next::Become(changed(rollout, |it| {
                it.deployment = self.deployment_name()
            })),
            Some(_) if self.now < rollout.since.saturating_add(HEAD_START) => Next::Wait,
            Some(_) => Next::FailDeployment(settled),
        }
    }

    fn go_on(&self, rollout: &Rollout) -> Next {
        if rollout.deployment.is_none() && self.deployment.is_some() {
            return Next::Become(changed(rollout, |it| {
                it.deployment = self.deployment_name()
            }));
        }
        if let Some(ended) = self
            .outcome_in_nomad(rollout)
            .or_else(|| self.outcome_in_catalog(rollout))
        {
            return Next::Become(ended);
        }
        let newcomers = self.newcomers(rollout);
        if !newcomers.is_empty() {
            return Next::Become(self.admit(rollout, newcomers));
        }
        let may_promote =
            self.laggards.is_empty() && self.deployment.is_some_and(Deployment::allows_promotion);
        match rollout.phase {
            _ if is_stopped(self.service) => Next::Wait,
            Phase::Running => self.step(rollout),
            Phase::Passed => self.conclude(rollout),
            Phase::Promoting if may_promote => {
                let reason = "it passed, and the deployment is promoted";
                Next::PromoteDeployment(rollout.moved(Phase::Promoted, reason, self.now))
            }
            _ => Next::Wait,
        }
    }

    /// Only a deployment vouches that newcomers are of the version on trial.
    fn admit(&self, rollout: &Rollout, newcomers: BTreeSet<String>) -> Rollout {
        if rollout.deployment.is_some() {
            return changed(rollout, |it| it.members.extend(newcomers));
        }
        let members = marks(candidates(&self.service.members, stage_of(rollout)));
        let reason = "a new instance has joined, so it begins again";
        let mut afresh = Rollout::new(
            rollout.plan.clone(),
            members,
            reason,
            self.now.max(rollout.run.saturating_add(1)),
        );
        afresh.colors.clone_from(&rollout.colors);
        if rollout.phase == Phase::Paused {
            afresh.phase = Phase::Paused;
        }
        afresh
    }

    fn outcome_in_nomad(&self, rollout: &Rollout) -> Option<Rollout> {
        rollout.deployment.as_ref()?;
        let own = self
            .service
            .members
            .iter()
            .filter(|m| rollout.members.contains(&mark(m)));
        let allocations: Vec<_> = own.filter_map(|m| m.instance.allocation()).collect();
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

    fn outcome_in_catalog(&self, rollout: &Rollout) -> Option<Rollout> {
        let members = &self.service.members;
        let is_member = |member: &Member| rollout.members.contains(&mark(member));
        let (phase, reason) = if !has_colors_of(&self.service.policy, rollout) {
            (Phase::Ended, "the colors were changed by hand")
        } else if rollout.deployment.is_some()
            || candidates(members, stage_of(rollout)).any(is_member)
        {
            return None;
        } else if rollout.colors.is_none() && members.iter().any(|m| is_member(m) && !m.is_canary())
        {
            (
                Phase::Promoted,
                "its instances are no longer tagged as canaries",
            )
        } else {
            (Phase::Ended, "its instances have left")
        };
        // None of them has failed, so each may be tried again.
        Some(changed(&rollout.moved(phase, reason, self.now), |it| {
            it.members.clear()
        }))
    }

    /// Those of another deployment must wait for a rollout of their own.
    fn newcomers(&self, rollout: &Rollout) -> BTreeSet<String> {
        let belongs = |member: &&Member| {
            let placed = self.deployment.zip(member.instance.allocation());
            placed.is_none_or(|(deployment, id)| deployment.has_canary(id))
        };
        &marks(candidates(&self.service.members, stage_of(rollout)).filter(belongs))
            - &rollout.members
    }

    fn step(&self, rollout: &Rollout) -> Next {
        let period = self.periods.get(rollout.step).copied().unwrap_or_default();
        let is_due =
            u128::from(self.now.saturating_sub(rollout.since)) >= rollout.plan.interval.as_millis();
        if !is_due || shortfall(rollout, &period).is_some() || !self.is_healthy(rollout) {
            return Next::Wait;
        }
        if rollout.step + 1 == rollout.plan.steps.len() {
            return Next::Become(
                rollout.moved(
                    Phase::Passed,
                    self.wait_for(rollout)
                        .unwrap_or("every step has passed".into()),
                    self.now,
                ),
            );
        }
        let reason = format!("the step at {}% has passed", rollout.share().number());
        Next::Become(changed(
            &rollout.moved(Phase::Running, reason, self.now),
            |it| it.step += 1,
        ))
    }

    fn is_healthy(&self, rollout: &Rollout) -> bool {
        candidates(&self.service.members, stage_of(rollout)).any(Member::serves)
    }

    /// What stands between a rollout that has passed and its promotion.
    fn wait_for(&self, rollout: &Rollout) -> Option<String> {
        let awaited = match self.deployment {
            _ if rollout.plan.confirm && !rollout.approved => {
                "a person to run `tagway rollout promote`".into()
            }
            _ if !self.is_healthy(rollout) => "a healthy instance".into(),
            _ if rollout.colors.is_some() => return None,
            None => "its instances to be retagged or replaced, and holds its share".into(),
            Some(_) if !self.laggards.is_empty() => {
                format!("{} of the same deployment", self.laggards.join(" and "))
            }
            Some(it) if !it.allows_promotion() => "Nomad to find every canary healthy".into(),
            Some(_) => return None,
        };
        Some(format!("it has passed, and waits for {awaited}"))
    }

    fn conclude(&self, rollout: &Rollout) -> Next {
        let moved = |phase, reason: &str| rollout.moved(phase, reason, self.now);
        match (self.wait_for(rollout), stage_of(rollout)) {
            (Some(reason), _) if reason == rollout.reason => Next::Wait,
            (Some(reason), _) => Next::Become(changed(rollout, |it| it.reason = reason)),
            (None, Some(stage)) => Next::RotateColors(moved(
                Phase::Promoted,
                &format!("it passed, and {stage} is live"),
            )),
            (None, None) => Next::Become(moved(
                Phase::Promoting,
                "it passed, and Nomad is being told",
            )),
        }
    }
}
