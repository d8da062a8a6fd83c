//! The stored state of a service's latest rollout.
//!
//! The state is JSON in the policy key `rollout`, which all replicas read. The field names are the
//! stored format, so they must not change.

mod plan;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use plan::{RolloutPlan, Tolerance};

use crate::Percent;

const FORMAT: u32 = 1;

/// The state of one rollout, which compares a candidate with a baseline over rising shares of
/// traffic.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rollout {
    format: u32,
    /// When the rollout began, in Unix milliseconds. This also identifies it among the service's
    /// rollouts.
    pub run: u64,
    pub plan: RolloutPlan,
    /// The live and the stage color, if those are compared in place of the stable and canary pools.
    pub colors: Option<(String, String)>,
    /// A fingerprint of each of the candidate's instances.
    pub members: BTreeSet<String>,
    /// The id and namespace of the Nomad deployment, if there is one.
    pub deployment: Option<(String, String)>,
    pub phase: Phase,
    /// The index of the current step in the plan.
    pub step: usize,
    /// When the current phase or step began, in Unix milliseconds.
    pub since: u64,
    /// Why the rollout is in this phase, as text for people.
    pub reason: String,
    /// The statistics of the candidate and of the baseline, over all steps up to `since`.
    pub evidence: [Evidence; 2],
    /// Whether an operator has approved the promotion.
    pub approved: bool,
    /// Whether Nomad has been told of the failure.
    pub settled: bool,
    /// Whether the webhook has been told of this phase and step.
    pub announced: bool,
}

/// The phase of a rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Running,
    Paused,
    /// Every step has passed, and the candidate keeps the last step's share.
    Passed,
    Promoting,
    Promoted,
    Failed,
    /// The rollout ended without a result, because the candidate's instances are gone.
    Ended,
}

/// The request count, error count and latencies of one side of a rollout.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub requests: u64,
    pub errors: u64,
    pub p50_micros: Option<u64>,
    pub p99_micros: Option<u64>,
}

impl Rollout {
    /// The policy key that stores the rollout.
    pub const KEY: &str = "rollout";
    pub(crate) const MAX_LEN: usize = 32 << 10;

    /// Starts a rollout at its first step. `now` is in Unix milliseconds.
    pub fn new(plan: RolloutPlan, members: BTreeSet<String>, reason: &str, now: u64) -> Self {
        Self {
            format: FORMAT,
            run: now,
            plan,
            colors: None,
            members,
            deployment: None,
            phase: Phase::Running,
            step: 0,
            since: now,
            reason: reason.to_owned(),
            evidence: Default::default(),
            approved: false,
            settled: false,
            announced: false,
        }
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let not_ours = |_| "only tagway writes this key: delete it".to_owned();
        let stored: serde_json::Value = serde_json::from_str(text).map_err(not_ours)?;
        if let Some(format) = stored["format"]
            .as_u64()
            .filter(|it| *it != u64::from(FORMAT))
        {
            return Err(format!(
                "it has format {format}, which this tagway does not read"
            ));
        }
        let rollout = Self::deserialize(stored).map_err(not_ours)?;
        if rollout.step >= rollout.plan.steps.len() {
            return Err("its step is not in its plan".into());
        }
        Ok(rollout)
    }

    /// Returns a copy of the rollout that entered `phase` at `now`, and has not been announced.
    pub fn moved(&self, phase: Phase, reason: impl Into<String>, now: u64) -> Self {
        Self {
            phase,
            since: now,
            reason: reason.into(),
            announced: false,
            ..self.clone()
        }
    }

    /// Whether the rollout is still in progress.
    pub fn is_live(&self) -> bool {
        !matches!(self.phase, Phase::Promoted | Phase::Failed | Phase::Ended)
    }

    /// The candidate's share of traffic, which is zero once the rollout is over.
    pub fn share(&self) -> Percent {
        if self.is_live() {
            self.plan.steps[self.step]
        } else {
            Percent::default()
        }
    }
}

/// Formats the rollout as the JSON that is stored.
impl fmt::Display for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
