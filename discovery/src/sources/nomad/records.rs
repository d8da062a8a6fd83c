//! Nomad's registrations and allocations, as its lists and its events carry them.
//!
//! Only the fields that tagway uses are read. [`Allocation::run`] decides whether the tasks behind
//! a registration are up.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use tagway_config::Address;

use crate::api::or_default;
use crate::feed;
use crate::model::{Instance, JobVersion, Source};

/// The name by which the rest of tagway knows a service.
pub(super) fn service_key(namespace: &str, name: &str) -> String {
    match namespace {
        "default" => name.to_lowercase(),
        _ => format!("{name}.{namespace}").to_lowercase(),
    }
}

/// An instance in Nomad's own service registry.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Registration {
    /// `_nomad-task-<allocation>-<task, or group-GROUP>-<service>-<port label>`
    #[serde(rename = "ID")]
    pub id: String,
    pub service_name: String,
    pub namespace: String,
    #[serde(rename = "JobID")]
    pub job: String,
    #[serde(rename = "AllocID")]
    pub allocation: String,
    #[serde(rename = "NodeID")]
    pub node: String,
    #[serde(deserialize_with = "or_default")]
    pub tags: Vec<String>,
    datacenter: String,
    address: String,
    port: i64,
    pub create_index: u64,
}

impl Registration {
    pub fn key(&self) -> String {
        service_key(&self.namespace, &self.service_name)
    }

    /// The namespace and the service's name, as registered.
    pub fn name(&self) -> (String, String) {
        (self.namespace.clone(), self.service_name.clone())
    }

    /// Whether the registration's `service` block is in `task`, rather than in another task or in
    /// the group.
    pub fn is_of_task(&self, task: &str) -> bool {
        let (allocation, name) = (&self.allocation, &self.service_name);
        self.id.contains(&format!("{allocation}-{task}-{name}-"))
    }

    /// A passing instance, or why it cannot be connected to.
    pub fn instance(&self) -> Result<Instance, String> {
        let (host, port) = (&self.address, self.port);
        let Ok(port @ 1..) = u16::try_from(port) else {
            return Err(format!("its port is {port}: give the service block a port"));
        };
        let address = Address::new(host, port).to_string().parse().map_err(|_| {
            format!("its address {host:?} is neither an IP address nor a host name")
        })?;
        Ok(Instance {
            node: self.node.clone(),
            datacenter: self.datacenter.clone(),
            tags: self.tags.clone(),
            registered: self.create_index,
            ..Instance::new(Source::Nomad, &self.service_name, &self.id, address)
        })
    }
}

/// A task group that Nomad has placed on a node.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    #[serde(rename = "NodeID")]
    pub node: String,
    node_name: String,
    #[serde(rename = "JobID")]
    pub job: String,
    /// Only lists have this.
    pub job_version: Option<u64>,
    /// The index of the last write to the allocation.
    pub modify_index: u64,
    /// The index of the scheduler's last write to it. Only events have this.
    pub alloc_modify_index: u64,
    client_status: String,
    desired_status: String,
    #[serde(deserialize_with = "or_default")]
    deployment_status: DeploymentStatus,
    #[serde(deserialize_with = "or_default")]
    task_states: BTreeMap<String, TaskState>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct DeploymentStatus {
    canary: bool,
    /// Read only so that a change to it counts as a change to the allocation.
    healthy: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TaskState {
    state: String,
    failed: bool,
    restarts: u64,
    #[serde(deserialize_with = "or_default")]
    events: Vec<TaskEvent>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct TaskEvent {
    r#type: String,
    /// In nanoseconds.
    time: i64,
}

/// An unbroken run of the tasks behind a registration.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct TaskRun {
    restarts: u64,
    /// The second in which the last restart ended, by the clock of the allocation's node.
    pub restarted_at: Option<i64>,
}

impl TaskRun {
    pub fn is_same(self, other: Self) -> bool {
        self.restarts == other.restarts
    }
}

impl Allocation {
    /// Whether the allocation runs, or did when Nomad last heard from its node.
    fn is_running(&self) -> bool {
        self.client_status == "running" || self.is_disconnected()
    }

    /// Whether the node has missed its heartbeats, while the group's `disconnect` block lets the
    /// allocation run on.
    pub fn is_disconnected(&self) -> bool {
        self.client_status == "unknown"
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.desired_status.as_str(), "stop" | "evict")
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    /// Whether two records of one allocation agree in all that both lists and events carry.
    pub fn has_same_state(&self, other: &Self) -> bool {
        self.client_status == other.client_status
            && self.desired_status == other.desired_status
            && self.deployment_status == other.deployment_status
            && self.task_states == other.task_states
    }

    pub fn facts(&self, job_version: Option<u64>) -> feed::Allocation {
        feed::Allocation {
            canary: self.deployment_status.canary,
            stopping: self.is_stopping(),
            job: job_version.map(|version| JobVersion {
                name: self.job.clone(),
                version,
            }),
            node_name: Some(self.node_name.clone()).filter(|name| !name.is_empty()),
        }
    }

    /// Whether some task is not running. Only the job then shows if the allocation is up: the task
    /// may be a main task that has yet to start, or one that is meant to run only before or after
    /// those.
    pub fn has_idle_task(&self) -> bool {
        self.task_states
            .values()
            .any(|task| task.state != "running")
    }

    /// The current run of the tasks behind `registration`, or `None` while one is down. Nomad calls
    /// an allocation running as soon as any one of its tasks is.
    pub fn run(
        &self,
        registration: &Registration,
        main_tasks: &BTreeSet<String>,
    ) -> Option<TaskRun> {
        let own = self
            .task_states
            .keys()
            .find(|name| registration.is_of_task(name));
        let tasks = || {
            self.task_states
                .iter()
                .filter(|(name, _)| own.is_none_or(|own| own == *name))
        };
        let is_down = |(name, task): (&String, &TaskState)| match task.state.as_str() {
            "running" => false,
            _ if own.is_some() || main_tasks.contains(name) => true,
            "pending" => task.restarts > 0,
            _ => task.failed,
        };
        let restarts = tasks()
            .filter(|(_, task)| task.restarts > 0)
            .flat_map(|(_, task)| &task.events)
            .filter(|event| event.r#type == "Started");
        (self.is_running() && !tasks().any(is_down)).then(|| TaskRun {
            restarts: tasks()
                .map(|(_, task)| task.restarts)
                .fold(0, u64::saturating_add),
            restarted_at: restarts.map(|event| event.time / 1_000_000_000).max(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn runs(owner: &str, app: Value, helper: Value) -> bool {
        let allocation =
            json!({"ClientStatus": "running", "TaskStates": {"app": app, "helper": helper}});
        let registration = json!({"ID": format!("_nomad-task-a1-{owner}-web-http"), "AllocID": "a1", "ServiceName": "web"});
        let allocation = Allocation::deserialize(allocation).unwrap();
        let registration = Registration::deserialize(registration).unwrap();
        allocation
            .run(&registration, &["app".to_owned()].into())
            .is_some()
    }

    #[test]
    fn a_group_service_needs_every_task_that_should_run() {
        let task = |state, restarts| json!({"State": state, "Restarts": restarts, "Events": null});
        let up = || task("running", 0);
        assert!(runs("group-g", up(), task("pending", 0)), "a poststop task");
        assert!(runs("group-g", up(), task("dead", 0)), "a prestart task");
        assert!(!runs("group-g", task("pending", 0), up()));
        assert!(!runs("group-g", up(), task("pending", 1)));
        assert!(runs("app", up(), task("pending", 1)));
        assert!(!runs("helper", up(), task("dead", 0)));
    }
}
