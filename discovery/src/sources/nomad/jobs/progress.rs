//! Names one deploy of a job, and describes how far it has come.
//!
//! The admin API serves [`DeployProgress`] as JSON, so its field names are released.

use serde::{Deserialize, Serialize};

/// Names a deploy. With only a job, it stands for the version that was run last.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeployTarget {
    pub namespace: String,
    pub job: String,
    /// The version's `JobModifyIndex`. Unlike its number, this is not used again after a purge.
    pub job_index: Option<u64>,
    /// The id of the version's deployment, once it has one.
    pub deployment: Option<String>,
}

impl DeployTarget {
    pub fn new(namespace: &str, job: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            job: job.to_owned(),
            ..Self::default()
        }
    }
}

/// Where a deploy stands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeployState {
    /// The scheduler has yet to act on the job.
    #[default]
    Evaluating,
    /// Some allocations fit on no node.
    Blocked,
    /// The canaries are healthy, and Nomad will not promote them by itself.
    AwaitsPromotion,
    Paused,
    Succeeded,
    Failed,
    /// A newer version was run before this one was done.
    Superseded,
    /// Also stands for a state that only a newer tagway knows.
    #[serde(other)]
    Running,
}

impl DeployState {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Superseded)
    }
}

/// How far one version of a job has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeployProgress {
    /// Names this very deploy, whatever is run later.
    pub target: DeployTarget,
    /// `None` if the version was replaced before it had a deployment.
    pub version: Option<u64>,
    pub state: DeployState,
    /// Why the deploy is in this state, in words.
    pub reason: String,
    /// When the job's newest version was run, in Unix milliseconds.
    pub submitted_millis: u64,
    /// For how long the job lets a deployment make no progress. Zero means no limit.
    pub progress_deadline_seconds: u64,
    /// The names of the job's services, in lower case.
    pub services: Vec<String>,
    pub has_rollout_tag: bool,
    /// The deployment's groups. Empty if there is no deployment.
    pub groups: Vec<GroupProgress>,
    /// The allocations of this version, and those of other versions that have not ended.
    pub allocations: Vec<AllocationProgress>,
}

/// A deployment's counts of one group's allocations.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GroupProgress {
    pub name: String,
    pub desired: u64,
    pub placed: u64,
    pub healthy: u64,
    pub unhealthy: u64,
}

/// One allocation of the job.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AllocationProgress {
    pub id: String,
    pub group: String,
    pub node: String,
    pub version: u64,
    pub canary: bool,
    /// `healthy`, `unhealthy`, `stopping`, or Nomad's client status, such as `pending`.
    pub status: String,
    /// Whether its tasks run, and are meant to.
    pub runs: bool,
    /// What went wrong with one of its tasks.
    pub fault: Option<String>,
}
