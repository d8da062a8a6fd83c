//! Describes a rollout for the admin API, the event stream and the webhook.
//!
//! The view joins the stored rollout with the live counts. The command line reads it back as JSON,
//! perhaps from a server of another version, so a new field must be optional.

use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tagway_config::{Evidence, Phase, Role, Rollout};
use utoipa::ToSchema;

use super::{Rollouts, StepCounts, counts, state_machine};
use crate::clock::unix_millis;
use crate::control::{Service, percent};

/// Why a running step cannot pass yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum WaitReason {
    /// The candidate has no healthy instance.
    Health,
    /// The step's time is up, but it has had too few requests.
    Traffic,
    /// A reason that a newer server has given.
    #[serde(other)]
    Other,
}

/// A service's latest rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RolloutView {
    pub service: String,
    /// `running`, `paused`, `passed`, `promoting`, `promoted`, `failed` or `ended`.
    pub phase: String,
    /// Whether the rollout is still under way.
    pub live: bool,
    /// The rollout has passed, and only a person can take it further.
    pub held: bool,
    /// Why the rollout is in this phase, or what it waits for, in words.
    pub reason: String,
    /// Set while a running step waits for a healthy instance or for more traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<WaitReason>,
    /// The present step, counted from 1.
    pub step: usize,
    /// The candidate's share in each step, in percent.
    pub steps: Vec<f64>,
    /// The candidate's share now.
    pub percent: f64,
    /// How long the present step or phase has lasted.
    pub seconds: f64,
    pub interval_seconds: f64,
    /// The requests that the candidate has served without error in the present step, on all
    /// replicas.
    pub step_requests: u64,
    pub min_requests: u64,
    /// The plan, in the syntax of the rollout tag.
    pub plan: String,
    /// When the rollout began, in RFC 3339 format.
    pub started: String,
    /// The id of the Nomad deployment, if there is one.
    pub deployment: Option<String>,
    pub candidate: SideView,
    pub baseline: SideView,
}

/// The results of the candidate or of the baseline, over all steps and replicas.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SideView {
    /// `canary`, `stable` or a color.
    pub name: String,
    /// The number of requests. Only the first attempt of each counts.
    pub requests: u64,
    pub errors: u64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl Rollouts {
    /// The service's latest rollout, if it has had one.
    pub fn view(&self, service: &Service) -> Option<RolloutView> {
        let rollout = service.policy.rollout.as_ref()?;
        let step_counts = self.step_counts(service);
        let counts = step_counts.get(rollout.step).copied().unwrap_or_default();
        let elapsed = Duration::from_millis(unix_millis().saturating_sub(rollout.since));
        let (waits_for, reason) = current_reason(service, rollout, &counts, elapsed);
        let [candidate, baseline] = if rollout.is_live() {
            counts::evidence(&step_counts)
        } else {
            rollout.evidence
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
            waits_for,
            step: rollout.step + 1,
            steps: rollout.plan.steps.iter().map(|it| it.number()).collect(),
            percent: candidate_percent(service, rollout),
            seconds: elapsed.as_secs_f64(),
            interval_seconds: rollout.plan.interval.as_secs_f64(),
            step_requests: counts.candidate.successes(),
            min_requests: rollout.plan.min_requests,
            plan: rollout.plan.to_string(),
            started: humantime::format_rfc3339_millis(started).to_string(),
            deployment: rollout.deployment.clone().map(|(id, _)| id),
            candidate: SideView::new(stage, candidate),
            baseline: SideView::new(live, baseline),
        })
    }
}

/// The share that the candidate really gets. That is less than the step's while the candidate is
/// unhealthy or stopped, and more once the baseline has gone.
fn candidate_percent(service: &Service, rollout: &Rollout) -> f64 {
    if !rollout.is_live() || service.stop_reason().is_some() {
        return 0.0;
    }
    let stage = state_machine::stage_of(rollout);
    let mut fraction = 0.0;
    for (pool, share) in &service.shares {
        if stage.map_or(pool.is_canary(), |stage| pool.to_string() == stage) {
            fraction += share;
        }
    }
    percent(fraction)
}

/// Returns the step's wait, if it has one, and the reason to show. The stored reason is shown
/// unless this replica knows of a stop or a wait, or the promoted color is no longer live.
fn current_reason(
    service: &Service,
    rollout: &Rollout,
    counts: &StepCounts,
    elapsed: Duration,
) -> (Option<WaitReason>, String) {
    if let Some(reason) = service.stop_reason() {
        return (None, format!("this replica has stopped it: {reason}"));
    }
    if rollout.phase == Phase::Promoted
        && let Some(promoted) = state_machine::stage_of(rollout)
    {
        let live = service.policy.colors.get(&Role::Live);
        let live = live.map_or("no color".to_owned(), ToString::to_string);
        if live != promoted {
            return (
                None,
                format!("it passed and {promoted} was promoted, but {live} is live now"),
            );
        }
    }
    if rollout.phase == Phase::Running {
        if !state_machine::has_healthy_candidate(service, rollout) {
            return (
                Some(WaitReason::Health),
                "it waits for a healthy instance".into(),
            );
        }
        if elapsed >= rollout.plan.interval
            && let Some(shortfall) = state_machine::shortfall(rollout, counts)
        {
            return (
                Some(WaitReason::Traffic),
                format!("it waits for more traffic: {shortfall}"),
            );
        }
    }
    (None, rollout.reason.clone())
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
