//! The parts of an allocation's job that describe its tasks, services and checks.
//!
//! Check results alone do not show which tasks are the main ones, or which checks Nomad skips as
//! duplicates. A poll reads the job when it needs to know.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::records::Registration;
use crate::api::or_default;

/// An allocation with its job, as `/v1/allocation/ID` gives it.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct AllocationWithJob {
    task_group: String,
    #[serde(deserialize_with = "or_default")]
    job: Job,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Job {
    version: u64,
    #[serde(deserialize_with = "or_default")]
    task_groups: Vec<Group>,
}

/// A task group in a job.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Group {
    name: String,
    #[serde(deserialize_with = "or_default")]
    services: Vec<Service>,
    #[serde(deserialize_with = "or_default")]
    tasks: Vec<Task>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Task {
    name: String,
    lifecycle: Option<serde::de::IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    services: Vec<Service>,
}

/// A `service` block.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Service {
    pub name: String,
    pub port_label: String,
    pub address: String,
    #[serde(deserialize_with = "or_default")]
    pub checks: Vec<CheckSpec>,
}

/// A `check` block.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct CheckSpec {
    #[serde(flatten)]
    pub identity: CheckIdentity,
    #[serde(deserialize_with = "or_default")]
    pub header: BTreeMap<String, Option<Vec<String>>>,
    pub body: String,
}

/// The fields that Nomad derives a check's id from. The service's name and port are not among
/// them, so of two checks in a group that agree in these, Nomad runs only one.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct CheckIdentity {
    pub name: String,
    task_name: String,
    pub r#type: String,
    /// Empty for the service's own port.
    pub port_label: String,
    on_update: String,
    address_mode: String,
    /// In nanoseconds.
    pub interval: u64,
    pub timeout: u64,
    pub protocol: String,
    pub path: String,
    pub method: String,
}

impl AllocationWithJob {
    pub fn job_version(&self) -> u64 {
        self.job.version
    }

    pub fn into_group(self) -> Group {
        let mut groups = self.job.task_groups.into_iter();
        let own = groups.find(|group| group.name == self.task_group);
        own.unwrap_or_default()
    }
}

impl Group {
    /// The tasks with no `lifecycle` block.
    pub fn main_tasks(&self) -> BTreeSet<String> {
        let main = self.tasks.iter().filter(|task| task.lifecycle.is_none());
        main.map(|task| task.name.clone()).collect()
    }

    /// The group's services and then its tasks', which is the order in which Nomad sets up checks.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        let of_tasks = self.tasks.iter().flat_map(|task| &task.services);
        self.services.iter().chain(of_tasks)
    }

    /// The `service` block that a registration comes from.
    pub fn service_of(&self, registration: &Registration) -> Option<&Service> {
        let mut tasks = self.tasks.iter();
        let task = tasks.find(|task| registration.is_of_task(&task.name));
        let services = task.map_or(&self.services, |task| &task.services);
        let on_port = || {
            services.iter().filter(|service| {
                let port = &service.port_label;
                has_variable(port) || registration.id.ends_with(&format!("-{port}"))
            })
        };
        on_port()
            .find(|service| service.name == registration.service_name)
            .or_else(|| on_port().find(|service| has_variable(&service.name)))
    }
}

impl Service {
    /// The label of the port that one of its checks is sent to.
    pub fn port_of<'a>(&'a self, check: &'a CheckSpec) -> &'a str {
        if check.identity.port_label.is_empty() {
            &self.port_label
        } else {
            &check.identity.port_label
        }
    }
}

/// Whether the node fills in a part of `text`, so that the job does not show the result.
pub(super) fn has_variable(text: &str) -> bool {
    text.contains("${")
}
