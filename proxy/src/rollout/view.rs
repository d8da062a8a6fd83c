//! A rollout as the API, the commands, events and the webhook show it.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tagway_config::{Evidence, Phase};
use utoipa::ToSchema;

use super::{Rollouts, counts, course, now};
use crate::control::{Member, Service, candidates};

pub(super) const WAITS_FOR_HEALTH: &str = "it waits for a healthy instance";
pub(super) const WAITS_FOR_TRAFFIC: &str = "it waits for more traffic";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolloutView {
    pub service: String,
    /// `running`, `paused`, `passed`, `promoting`, `promoted`, `failed` or `ended`.
    pub phase: String,
    /// Whether it has yet to end.
    pub live: bool,
    /// It has passed, and only a person can take it further.
    pub held: bool,
    /// Why it is in this phase, or what it waits for.
    pub reason: String,
    /// Counted from 1.
    pub step: usize,
    pub steps: Vec<f64>,
    /// The candidate's share now.
    pub percent: f64,
    /// Of the present step or phase.
    pub seconds: f64,
    pub interval_seconds: f64,
    /// What the candidate has served without error in the present step, on all replicas.
    pub step_requests: u64,
    pub min_requests: u64,
    /// As a tag would give it.
    pub plan: String,
    /// RFC 3339.
    pub started: String,
    /// Nomad's.
    pub deployment: Option<String>,
    pub candidate: SideView,
    pub baseline: SideView,
}

/// The evidence of all steps and replicas.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SideView {
    /// `canary`, `stable` or a color.
    pub name: String,
    /// Each counts by its first attempt.
    pub requests: u64,
    pub errors: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl Rollouts {
    /// The service's latest rollout, if it has had one.
    pub fn view(&self, service: &Service) -> Option<RolloutView> {
        let rollout = service.policy.rollout.as_ref()?;
        let periods = self.periods(service);
        let period = periods.get(rollout.step).copied().unwrap_or_default();
        let elapsed = Duration::from_millis(now().saturating_sub(rollout.since));
        let stopped = service.trial.as_ref().and_then(|it| it.stopped.get());
        let is_healthy =
            candidates(&service.members, course::stage_of(rollout)).any(Member::serves);
        let reason = match (rollout.phase, stopped, course::shortfall(rollout, &period)) {
            (_, Some(reason), _) => format!("this replica has stopped it: {reason}"),
            (Phase::Running, ..) if !is_healthy => WAITS_FOR_HEALTH.into(),
            (Phase::Running, _, Some(lack)) if elapsed >= rollout.plan.interval => {
                format!("{WAITS_FOR_TRAFFIC}: {lack}")
            }
            _ => rollout.reason.clone(),
        };
        let [candidate, baseline] = match rollout.is_live() {
            true => counts::evidence(&periods),
            false => rollout.evidence,
        };
        let (live, stage) = rollout
            .colors
            .clone()
            .unwrap_or(("stable".into(), "canary".into()));
        let needs_a_person = (rollout.plan.confirm && !rollout.approved)
            || (rollout.deployment.is_none() && rollout.colors.is_none());
        // The formatter panics past the year 9999, and the key may have been edited.
        let started = UNIX_EPOCH + Duration::from_millis(rollout.run.min(1 << 46));
        Some(RolloutView {
            service: service.name.to_string(),
            phase: format!("{:?}", rollout.phase).to_lowercase(),
            live: rollout.is_live(),
            held: rollout.phase == Phase::Passed && needs_a_person,
            reason,
            step: rollout.step + 1,
            steps: rollout.plan.steps.iter().map(|it| it.number()).collect(),
            percent: stopped.map_or(rollout.share().number(), |_| 0.0),
            seconds: elapsed.as_secs_f64(),
            interval_seconds: rollout.plan.interval.as_secs_f64(),
            step_requests: period.candidate.successes(),
            min_requests: rollout.plan.min_requests,
            plan: rollout.plan.to_string(),
            started: humantime::format_rfc3339_millis(started).to_string(),
            deployment: rollout.deployment.clone().map(|(id, _)| id),
            candidate: SideView::new(stage, candidate),
            baseline: SideView::new(live, baseline),
        })
    }
}

impl SideView {
    fn new(name: String, evidence: Evidence) -> Self {
        let milliseconds = |micros: u64| micros as f64 / 1e3;
        Self {
            name,
            requests: evidence.requests,
            errors: evidence.errors,
            p50_ms: evidence.p50_micros.map(milliseconds),
            p99_ms: evidence.p99_micros.map(milliseconds),
        }
    }
}
