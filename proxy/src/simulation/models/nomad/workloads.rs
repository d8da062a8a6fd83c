//! Nomad's allocations, their checks, and the services that they register with Nomad itself.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::super::api::Reply;
use super::{Rights, Store};

/// One group with one task, and one service that has one check. The job has the service's name.
#[derive(Debug, Clone, PartialEq)]
pub struct Allocation {
    pub id: String,
    pub namespace: String,
    pub node: String,
    pub service: String,
    pub deployment: Option<String>,
    pub is_canary: bool,
    /// `pending`, `running` or `complete`.
    pub client_status: &'static str,
    /// `run` or `stop`.
    pub desired_status: &'static str,
    /// `pending`, `success` or `failure`.
    pub check_status: &'static str,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Registration {
    pub id: String,
    pub namespace: String,
    pub service: String,
    pub allocation: String,
    pub node: String,
    pub tags: Vec<String>,
    pub address: String,
    pub port: u16,
}

#[derive(Default)]
pub(super) struct Workloads {
    allocations: BTreeMap<String, Allocation>,
    registrations: BTreeMap<String, Registered>,
    pub allocations_index: u64,
    pub services_index: u64,
}

struct Registered {
    registration: Registration,
    created: u64,
}

impl Allocation {
    fn to_json(&self) -> Value {
        let state = match self.client_status {
            "complete" => "dead",
            status => status,
        };
        json!({
            "ID": self.id,
            "Namespace": self.namespace,
            "NodeID": self.node,
            "JobID": self.service, "TaskGroup": "web",
            "ClientStatus": self.client_status,
            "DesiredStatus": self.desired_status,
            "DeploymentStatus": {"Canary": self.is_canary},
            "TaskStates": {"app": {"State": state, "Failed": false, "Restarts": 0}},
        })
    }
}

impl Registered {
    fn to_json(&self) -> Value {
        let registration = &self.registration;
        json!({
            "ID": registration.id,
            "ServiceName": registration.service,
            "Namespace": registration.namespace,
            "JobID": registration.service, "AllocID": registration.allocation,
            "NodeID": registration.node,
            "Datacenter": "dc1",
            "Tags": registration.tags,
            "Address": registration.address,
            "Port": registration.port,
            "CreateIndex": self.created,
        })
    }
}

impl Store {
    pub fn allocation(&self, id: &str) -> Option<&Allocation> {
        self.workloads.allocations.get(id)
    }

    /// A check's result stays on the client, so a change to that alone moves no index and is no event.
    pub fn put_allocation(&mut self, allocation: Allocation) {
        let described = allocation.to_json();
        if self
            .allocation(&allocation.id)
            .map(Allocation::to_json)
            .as_ref()
            != Some(&described)
        {
            self.workloads.allocations_index = self.next_index();
            self.publish("Allocation", "AllocationUpdated", described);
        }
        let allocations = &mut self.workloads.allocations;
        allocations.insert(allocation.id.clone(), allocation);
    }

    pub fn register(&mut self, registration: Registration) {
        let index = self.next_index();
        let before = self.workloads.registrations.get(&registration.id);
        if before.is_some_and(|before| before.registration == registration) {
            return;
        }
        let registered = Registered {
            created: before.map_or(index, |before| before.created),
            registration,
        };
        self.publish("Service", "ServiceRegistration", registered.to_json());
        self.workloads.services_index = index;
        let id = registered.registration.id.clone();
        self.workloads.registrations.insert(id, registered);
    }

    pub fn deregister(&mut self, id: &str) {
        if let Some(registered) = self.workloads.registrations.remove(id) {
            self.workloads.services_index = self.next_index();
            self.publish("Service", "ServiceDeregistration", registered.to_json());
        }
    }

    pub(super) fn list_services(&self, asked: &str, rights: &Rights) -> Reply {
        let mut namespaces = BTreeMap::<&str, BTreeMap<&str, BTreeSet<&String>>>::new();
        for Registered { registration, .. } in self.workloads.registrations.values() {
            if rights.shows(asked, &registration.namespace) {
                let services = namespaces.entry(&registration.namespace).or_default();
                let tags = services.entry(&registration.service).or_default();
                tags.extend(&registration.tags);
            }
        }
        let listed = namespaces.into_iter().map(|(namespace, services)| {
            let describe = |(name, tags)| json!({"ServiceName": name, "Tags": tags});
            let services = Value::from_iter(services.into_iter().map(describe));
            json!({"Namespace": namespace, "Services": services})
        });
        Reply::json(200, Value::from_iter(listed))
    }

    pub(super) fn get_service(&self, namespace: &str, name: &str) -> Reply {
        let found = self.workloads.registrations.values().filter(|registered| {
            let registration = &registered.registration;
            registration.namespace == namespace && registration.service == name
        });
        Reply::json(200, Value::from_iter(found.map(Registered::to_json)))
    }

    pub(super) fn list_allocations(&self, asked: &str, rights: &Rights) -> Reply {
        let allocations = self.workloads.allocations.values();
        let shown = allocations.filter(|allocation| rights.shows(asked, &allocation.namespace));
        Reply::json(200, Value::from_iter(shown.map(Allocation::to_json)))
    }

    pub(super) fn list_allocations_of_job(&self, namespace: &str, job: &str) -> Reply {
        let allocations = self.workloads.allocations.values();
        let own = allocations.filter(|it| it.namespace == namespace && it.service == job);
        Reply::json(200, Value::from_iter(own.map(Allocation::to_json)))
    }

    pub(super) fn get_allocation(&self, id: &str) -> Reply {
        let Some(allocation) = self.allocation(id) else {
            return Reply::text(404, "alloc not found");
        };
        let mut described = allocation.to_json();
        described["DeploymentID"] = json!(allocation.deployment.as_deref().unwrap_or_default());
        // The job names no check, so tagway has nothing to probe by itself.
        described["Job"] = json!({"TaskGroups": [{"Name": "web", "Tasks": [{"Name": "app"}]}]});
        Reply::json(200, described)
    }

    /// Only an allocation that runs, and is meant to, has checks.
    pub(super) fn get_checks(&self, id: &str) -> Reply {
        let Some(allocation) = self.allocation(id) else {
            return Reply::text(404, "unknown allocation");
        };
        if allocation.client_status != "running" || allocation.desired_status != "run" {
            return Reply::text(200, "{}");
        }
        let check = json!({
            "Check": "health",
            "Service": allocation.service,
            "Status": allocation.check_status,
            "Timestamp": 1 + self.now.as_secs(),
        });
        Reply::json(200, json!({"check": check}))
    }
}
