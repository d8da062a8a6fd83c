//! Nomad's deployments with canaries, and the two ways to end them.

use serde_json::json;

use super::super::api::Reply;
use super::{Allocation, Store};

#[derive(Debug, Clone)]
pub struct Deployment {
    pub id: String,
    pub namespace: String,
    /// `running`, `successful` or `failed`.
    pub status: &'static str,
    pub is_promoted: bool,
    /// The ids of their allocations.
    pub canaries: Vec<String>,
}

impl Store {
    pub fn deployment(&self, id: &str) -> Option<&Deployment> {
        self.deployments.get(id)
    }

    pub fn put_deployment(&mut self, deployment: Deployment) {
        self.next_index();
        self.deployments.insert(deployment.id.clone(), deployment);
    }

    pub fn promote(&mut self, id: &str) -> Reply {
        let Some(deployment) = self.running(id) else {
            return Reply::text(500, "can't promote terminal deployment");
        };
        if self.healthy_canaries(&deployment) < deployment.canaries.len() {
            return Reply::text(500, "Task group \"web\" has too few healthy allocations");
        }
        for canary in &deployment.canaries {
            if let Some(allocation) = self.allocation(canary).cloned() {
                self.put_allocation(Allocation {
                    is_canary: false,
                    ..allocation
                });
            }
        }
        self.put_deployment(Deployment {
            is_promoted: true,
            ..deployment
        });
        Reply::text(200, "{}")
    }

    /// The canaries of a failed deployment stay marked as canaries.
    pub fn fail(&mut self, id: &str) -> Reply {
        let Some(deployment) = self.running(id) else {
            return Reply::text(500, "can't fail terminal deployment");
        };
        self.put_deployment(Deployment {
            status: "failed",
            ..deployment
        });
        Reply::text(200, "{}")
    }

    pub(super) fn get_deployment(&self, id: &str) -> Reply {
        let Some(deployment) = self.deployment(id) else {
            return Reply::text(404, "deployment not found");
        };
        let group = json!({
            "Promoted": deployment.is_promoted,
            "DesiredCanaries": deployment.canaries.len(),
            "HealthyAllocs": self.healthy_canaries(deployment),
            "PlacedCanaries": deployment.canaries,
        });
        let described = json!({
            "ID": id,
            "Namespace": deployment.namespace,
            "Status": deployment.status,
            "StatusDescription": format!("Deployment is {}", deployment.status),
            "TaskGroups": {"web": group},
        });
        Reply::json(200, described)
    }

    fn running(&self, id: &str) -> Option<Deployment> {
        let deployment = self.deployment(id)?;
        (deployment.status == "running").then(|| deployment.clone())
    }

    fn healthy_canaries(&self, deployment: &Deployment) -> usize {
        let canaries = deployment.canaries.iter();
        canaries
            .filter_map(|id| self.allocation(id))
            .filter(|allocation| allocation.check_status == "success")
            .count()
    }
}
