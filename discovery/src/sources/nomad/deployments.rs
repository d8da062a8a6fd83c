//! Reads, promotes and fails Nomad deployments.
//!
//! A rollout uses these calls to find the deployment of its canaries, and to end it either way.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::Nomad;
use crate::api::or_default;

/// A Nomad deployment, with the state of its canaries.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Deployment {
    #[serde(rename = "ID")]
    pub id: String,
    pub namespace: String,
    /// Such as `running`, `paused`, `successful`, `failed` or `cancelled`.
    pub status: String,
    pub status_description: String,
    #[serde(deserialize_with = "or_default")]
    task_groups: BTreeMap<String, Group>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Group {
    promoted: bool,
    desired_canaries: usize,
    healthy_allocs: usize,
    #[serde(deserialize_with = "or_default")]
    placed_canaries: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Allocation {
    #[serde(rename = "DeploymentID")]
    deployment_id: String,
    namespace: String,
}

impl Deployment {
    pub fn is_over(&self) -> bool {
        matches!(self.status.as_str(), "successful" | "failed" | "cancelled")
    }

    pub fn has_canary(&self, allocation: &str) -> bool {
        self.groups()
            .flat_map(|group| &group.placed_canaries)
            .any(|id| id == allocation)
    }

    /// Whether the groups of these allocations are promoted. If none of them is a canary of this
    /// deployment, every group with canaries must be.
    pub fn is_promoted(&self, allocations: &[&str]) -> bool {
        let is_named = |group: &&Group| {
            group
                .placed_canaries
                .iter()
                .any(|id| allocations.contains(&&**id))
        };
        let mut groups: Vec<_> = self.groups().filter(is_named).collect();
        if groups.is_empty() {
            groups.extend(self.groups());
        }
        !groups.is_empty() && groups.iter().all(|group| group.promoted)
    }

    /// Nomad refuses a promotion until every canary has been healthy for its `min_healthy_time`.
    pub fn allows_promotion(&self) -> bool {
        let is_ready =
            |group: &Group| group.promoted || group.healthy_allocs >= group.desired_canaries;
        self.status == "running" && self.groups().all(is_ready)
    }

    fn groups(&self) -> impl Iterator<Item = &Group> {
        self.task_groups
            .values()
            .filter(|group| group.desired_canaries > 0)
    }
}

/// Each error is a sentence for the operator.
impl Nomad {
    /// An allocation's deployment. `None` if it belongs to none, or Nomad has forgotten it.
    pub async fn deployment_of(&self, allocation: &str) -> Result<Option<Deployment>, String> {
        match self
            .read::<Allocation>("allocation", allocation, "*")
            .await?
        {
            Some(found) if !found.deployment_id.is_empty() => {
                self.deployment(&found.deployment_id, &found.namespace)
                    .await
            }
            _ => Ok(None),
        }
    }

    pub async fn deployment(
        &self,
        id: &str,
        namespace: &str,
    ) -> Result<Option<Deployment>, String> {
        self.read("deployment", id, namespace).await
    }

    /// Promotes the canaries of all groups.
    pub async fn promote(&self, deployment: &Deployment) -> Result<(), String> {
        self.send_command("promote", deployment).await
    }

    /// Marks the deployment as failed. With `auto_revert`, Nomad then goes back to the last stable
    /// version.
    pub async fn fail(&self, deployment: &Deployment) -> Result<(), String> {
        self.send_command("fail", deployment).await
    }

    async fn read<T>(&self, kind: &str, id: &str, namespace: &str) -> Result<Option<T>, String>
    where
        T: serde::de::DeserializeOwned + Default,
    {
        let client = &self.records.client;
        let response = client.get(client.url([kind, id], &[("namespace", namespace)]));
        match response.await.and_then(|response| response.json()) {
            Ok(found) => Ok(Some(found)),
            Err(error) if error.has_status(reqwest::StatusCode::NOT_FOUND) => Ok(None),
            Err(error) => Err(error.with_needed_right("read-job", namespace).to_string()),
        }
    }

    async fn send_command(&self, verb: &str, deployment: &Deployment) -> Result<(), String> {
        let client = &self.records.client;
        let Deployment { id, namespace, .. } = deployment;
        let url = client.url(["deployment", verb, id], &[("namespace", namespace)]);
        let done = client
            .put(url, &json!({"DeploymentID": id, "All": true}))
            .await;
        let right = format!("{verb}-deployment (before Nomad 1.11.2, submit-job)");
        done.map(drop)
            .map_err(|error| error.with_needed_right(&right, namespace).to_string())
    }
}
