//! Nomad as a source of instances, and of each allocation's state: canary, regular or stopping.
//!
//! The [`follower`] keeps a [`catalog`] current from Nomad's [`events`], which an [`audit`] checks
//! against plain reads. Events say nothing of [`health`], which comes from [`polls`] of each
//! allocation's [`checks`], and from tagway's own [`probes`] where those are missing. Nor do they give
//! the [`versions`] of jobs.

mod access;
mod audit;
mod catalog;
mod checks;
mod client;
mod deployments;
mod events;
mod follower;
mod health;
mod job;
mod jobs;
mod lag;
mod polls;
mod probes;
mod publisher;
mod records;
mod settings;
mod shared;
mod subscription;
mod variables;
mod versions;

use std::sync::Arc;

use tokio::sync::watch;

pub use deployments::Deployment;
pub use jobs::{
    AllocationProgress, DeployProgress, DeployState, DeployTarget, GroupProgress, JobError,
    NomadJobs, SubmittedJob,
};
pub use settings::NomadSettings;

use self::shared::NomadRecords;
use crate::api::SettingError;
use crate::feed::{CatalogOrigin, Feed};
use crate::model::{PolicyKeys, PolicyVersions, Selector, Source, WriteError};
use crate::store::shared::{SharedStore, StoreError};

/// A running Nomad source.
#[derive(Clone)]
pub struct Nomad {
    policy: Option<Arc<variables::VariableStore>>,
    records: NomadRecords,
    jobs: NomadJobs,
}

impl Nomad {
    /// Follows the services that `selector` selects, for as long as the current runtime runs.
    /// Nomad need not be reachable yet.
    pub fn start(
        settings: NomadSettings,
        feed: &Feed,
        selector: watch::Receiver<Selector>,
    ) -> Result<Self, SettingError> {
        let origin = CatalogOrigin {
            address: settings.scope(),
            policy_prefix: settings.policy_prefix.clone(),
        };
        let prefix = settings.policy_prefix.clone();
        let namespaces = settings.watched();
        let namespace = settings.own_namespace().to_owned();
        let client = Arc::new(client::Client::new(settings)?);
        let jobs = NomadJobs {
            client: client.clone(),
            namespaces: namespaces.clone(),
            namespace: namespace.clone(),
        };
        let records = NomadRecords {
            client: client.clone(),
            namespace,
        };
        feed.expect_allocations();
        let saved = feed.expect_saved(Source::Nomad, origin);
        let follower =
            follower::Follower::new(client.clone(), namespaces.clone(), feed, &saved, selector);
        tokio::spawn(follower.run());
        let policy = prefix.map(|prefix| {
            variables::VariableStore::start(client, namespaces, &prefix, feed, &saved)
        });
        Ok(Self {
            policy,
            records,
            jobs,
        })
    }

    /// The jobs of the namespaces that this source follows.
    pub fn jobs(&self) -> &NomadJobs {
        &self.jobs
    }

    /// The records under `prefix` in the Variables of tagway's own namespace.
    pub fn shared_store(&self, prefix: &str) -> SharedStore {
        SharedStore::new(self.records.clone(), prefix)
    }

    /// Reads the versions that the policy has now, in every namespace that the token may read.
    pub async fn read_policy_versions(&self) -> Result<PolicyVersions, StoreError> {
        match &self.policy {
            Some(store) => Ok(store.read_versions().await?),
            None => Ok(PolicyVersions::default()),
        }
    }

    /// Applies `edit` to a service's policy with check-and-set, and returns the result.
    /// `edit` runs again if another writer got in between.
    pub async fn update_policy(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        let not_here = || WriteError::Refused("policy is not kept in Nomad".into());
        let store = self.policy.as_ref().ok_or_else(not_here)?;
        store.update(&service.to_lowercase(), edit).await
    }
}
