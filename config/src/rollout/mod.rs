//! A service's latest rollout, as its policy key `rollout` holds it for all replicas.

mod plan;

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use plan::{RolloutPlan, Tolerance};

use crate::Percent;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rollout {
    format: u32,
    /// When it began, in Unix milliseconds. That tells it from the service's other rollouts.
    pub run: u64,
    pub plan: RolloutPlan,
    /// The live and the stage color, if those are compared in place of stable and canaries.
    pub colors: Option<(String, String)>,
    /// A mark of each instance on trial.
    pub members: BTreeSet<String>,
    /// Nomad's id and namespace.
    pub deployment: Option<(String, String)>,
    pub phase: Phase,
    /// A position in the plan's steps.
    pub step: usize,
    /// When the phase or step began.
    pub since: u64,
    /// Why it is in this phase.
    pub reason: String,
    /// Of the candidate and the baseline, over all steps up to `since`.
    pub evidence: [Evidence; 2],
    /// A person has said to promote it.
    pub approved: bool,
    /// Nomad has been told of the failure.
    pub settled: bool,
    /// The webhook has been told of this phase and step.
    pub announced: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Running,
    Paused,
    /// Every step has passed, and the last share holds.
    Passed,
    Promoting,
    Promoted,
    Failed,
    /// With no verdict, since what was on trial has gone.
    Ended,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub requests: u64,
    pub errors: u64,
    pub p50_micros: Option<u64>,
    pub p99_micros: Option<u64>,
}

impl Rollout {
    pub const KEY: &str = "rollout";
    pub(crate) const MAX_LEN: usize = 32 << 10;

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
        (rollout.step < rollout.plan.steps.len())
            .then_some(rollout)
            .ok_or("its step is not in its plan".into())
    }

    /// The same rollout, gone on to `phase`.
    pub fn moved(&self, phase: Phase, reason: impl Into<String>, now: u64) -> Self {
        Self {
            phase,
            since: now,
            reason: reason.into(),
            announced: false,
            ..self.clone()
        }
    }

    /// Whether it has yet to end.
    pub fn is_live(&self) -> bool {
        !matches!(self.phase, Phase::Promoted | Phase::Failed | Phase::Ended)
    }

    pub fn share(&self) -> Percent {
        match self.is_live() {
            true => self.plan.steps[self.step],
            false => Percent::default(),
        }
    }
}

/// As it is stored.
impl fmt::Display for Rollout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| fmt::Error)?)
    }
}
