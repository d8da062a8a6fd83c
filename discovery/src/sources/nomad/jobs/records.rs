//! The parts of Nomad's jobs, evaluations, deployments and allocations that tell how a deploy goes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::AllocationProgress;
use crate::api::or_default;
use crate::sources::nomad::job::has_variable;

/// The types of task events that tell why a task does not run.
const FAULTS: [&str; 7] = [
    "Terminated",
    "Driver Failure",
    "Setup Failure",
    "Failed Validation",
    "Failed Artifact Download",
    "Task hook failed",
    "Alloc Unhealthy",
];

/// What Nomad has of one job.
pub(super) struct JobRecords {
    pub job: Option<Job>,
    pub evaluations: Vec<Evaluation>,
    pub deployments: Vec<Deployment>,
    pub allocations: Vec<Allocation>,
}

/// The response to running a job.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Registered {
    pub job_modify_index: u64,
    pub eval_create_index: u64,
    pub warnings: String,
}

/// An allocation, evaluation or deployment, reduced to the job that it belongs to.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct JobReference {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "Namespace")]
    pub namespace: String,
    #[serde(rename = "JobID")]
    job: String,
}

impl JobReference {
    pub fn job_name(&self) -> (String, String) {
        (self.namespace.clone(), self.job.clone())
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Job {
    #[serde(rename = "ID")]
    id: String,
    name: String,
    pub r#type: String,
    pub version: u64,
    pub job_modify_index: u64,
    /// In Unix nanoseconds.
    pub submit_time: u64,
    pub stop: bool,
    pub periodic: Option<IgnoredAny>,
    pub parameterized_job: Option<IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    task_groups: Vec<GroupOrTask>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct GroupOrTask {
    name: String,
    count: u64,
    #[serde(deserialize_with = "or_default")]
    services: Vec<Service>,
    #[serde(deserialize_with = "or_default")]
    tasks: Vec<GroupOrTask>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Service {
    name: String,
    #[serde(deserialize_with = "or_default")]
    tags: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    canary_tags: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    connect: Connect,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Connect {
    #[serde(deserialize_with = "or_default")]
    sidecar_service: SidecarService,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct SidecarService {
    #[serde(deserialize_with = "or_default")]
    tags: Vec<String>,
}

impl Job {
    /// The names of its services in lower case, without those that only a node can fill in.
    pub fn service_names(&self) -> BTreeSet<String> {
        let filled_in = self.services().map(|(group, service)| {
            let name = service.name.replace("${NOMAD_JOB_NAME}", &self.name);
            let name = name.replace("${NOMAD_JOB_ID}", &self.id);
            name.replace("${NOMAD_GROUP_NAME}", group).to_lowercase()
        });
        filled_in.filter(|name| !has_variable(name)).collect()
    }

    pub fn has_rollout_tag(&self) -> bool {
        self.services()
            .flat_map(|(_, it)| [&it.tags, &it.canary_tags, &it.connect.sidecar_service.tags])
            .flatten()
            .any(|tag| tag.trim().to_lowercase().starts_with("tagway.rollout"))
    }

    pub fn wants_allocations(&self) -> bool {
        self.task_groups.iter().any(|group| group.count > 0)
    }

    /// Each service, with the name of its group.
    fn services(&self) -> impl Iterator<Item = (&str, &Service)> {
        self.task_groups.iter().flat_map(|group| {
            let of_tasks = group.tasks.iter().flat_map(|task| &task.services);
            let services = group.services.iter().chain(of_tasks);
            services.map(|service| (group.name.as_str(), service))
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Evaluation {
    pub status: String,
    pub triggered_by: String,
    pub create_index: u64,
    pub modify_index: u64,
    #[serde(rename = "FailedTGAllocs", deserialize_with = "or_default")]
    pub unplaced: BTreeMap<String, PlacementFailure>,
}

/// Why a group fits on no node. Each map counts nodes by cause.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct PlacementFailure {
    #[serde(deserialize_with = "or_default")]
    constraint_filtered: BTreeMap<String, u64>,
    #[serde(deserialize_with = "or_default")]
    dimension_exhausted: BTreeMap<String, u64>,
    #[serde(deserialize_with = "or_default")]
    quota_exhausted: Vec<String>,
}

impl PlacementFailure {
    pub fn causes(&self) -> String {
        let filtered = self.constraint_filtered.iter();
        let exhausted = self.dimension_exhausted.iter();
        let quotas = self.quota_exhausted.iter();
        let causes: Vec<_> = filtered
            .map(|(rule, nodes)| format!("the constraint {rule:?} excludes {nodes} node(s)"))
            .chain(exhausted.map(|(what, nodes)| format!("{what} is exhausted on {nodes} node(s)")))
            .chain(quotas.map(|quota| format!("the quota {quota:?} is reached")))
            .collect();
        if causes.is_empty() {
            return "no node is eligible in its datacenters and node pool".into();
        }
        causes.join(", ")
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Deployment {
    #[serde(rename = "ID")]
    pub id: String,
    pub status: String,
    pub status_description: String,
    pub job_version: u64,
    pub job_spec_modify_index: u64,
    pub create_index: u64,
    #[serde(deserialize_with = "or_default")]
    pub task_groups: BTreeMap<String, DeploymentGroup>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct DeploymentGroup {
    pub auto_promote: bool,
    pub promoted: bool,
    pub desired_canaries: u64,
    pub desired_total: u64,
    pub placed_allocs: u64,
    pub healthy_allocs: u64,
    pub unhealthy_allocs: u64,
    /// In nanoseconds.
    pub progress_deadline: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Allocation {
    #[serde(rename = "ID")]
    id: String,
    task_group: String,
    node_name: String,
    pub job_version: u64,
    pub client_status: String,
    desired_status: String,
    next_allocation: String,
    #[serde(deserialize_with = "or_default")]
    deployment_status: AllocationHealth,
    #[serde(deserialize_with = "or_default")]
    task_states: BTreeMap<String, TaskState>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct AllocationHealth {
    healthy: Option<bool>,
    canary: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TaskState {
    failed: bool,
    restarts: u64,
    #[serde(deserialize_with = "or_default")]
    events: Vec<TaskEvent>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TaskEvent {
    r#type: String,
    display_message: String,
}

impl Allocation {
    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    /// Whether Nomad has neither stopped nor replaced it.
    pub fn is_wanted(&self) -> bool {
        self.desired_status == "run" && self.next_allocation.is_empty()
    }

    pub fn progress(&self) -> AllocationProgress {
        let runs = self.is_wanted() && self.client_status == "running";
        let status = match self.deployment_status.healthy {
            _ if self.has_ended() => self.client_status.as_str(),
            Some(false) => "unhealthy",
            _ if !self.is_wanted() => "stopping",
            Some(true) if runs => "healthy",
            _ => self.client_status.as_str(),
        };
        AllocationProgress {
            id: self.id.clone(),
            group: self.task_group.clone(),
            node: self.node_name.clone(),
            version: self.job_version,
            canary: self.deployment_status.canary,
            status: status.to_owned(),
            runs,
            fault: self.fault(),
        }
    }

    fn fault(&self) -> Option<String> {
        let healthy = self.deployment_status.healthy;
        self.task_states.iter().find_map(|(name, task)| {
            let is_restarting = task.restarts > 0 && healthy.is_none();
            if !task.failed && !is_restarting && healthy != Some(false) {
                return None;
            }
            // The first fault is the cause. Later ones may come from Nomad stopping the task.
            let mut events = task.events.iter();
            let event = events.find(|it| FAULTS.contains(&it.r#type.as_str()))?;
            let (kind, message) = (&event.r#type, &event.display_message);
            Some(format!("task {name:?}: {kind}: {message}"))
        })
    }
}
