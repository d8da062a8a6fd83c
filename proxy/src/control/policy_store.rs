//! Writes traffic policy to whichever store holds it: Consul's KV store, Nomad's Variables, or this
//! replica alone.
//!
//! The admin API and rollouts write here. A write reaches the snapshot through the discovery feed,
//! like any other change.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tagway_discovery::{
    Consul, LocalPolicy, Nomad, PolicyKeys, PolicyVersions, SharedStore, StoreError, WriteError,
};

#[derive(Clone)]
pub enum PolicyStore {
    Consul(Consul),
    Nomad(Nomad),
    Local(LocalPolicy),
}

/// A service's keys as a check-and-set found them, and as it left them.
pub struct PolicyChange {
    pub old: PolicyKeys,
    pub new: PolicyKeys,
}

impl PolicyStore {
    /// The records under `prefix` in the cluster that holds the policy. `None` if policy is local.
    pub fn shared_store(&self, prefix: &str) -> Option<SharedStore> {
        match self {
            Self::Consul(consul) => Some(consul.shared_store(prefix)),
            Self::Nomad(nomad) => Some(nomad.shared_store(prefix)),
            Self::Local(_) => None,
        }
    }

    /// Reads from the store the versions that its policy has now. `services` are those to read
    /// where policy cannot be listed, which is on Consul with an empty prefix.
    pub async fn read_versions(
        &self,
        services: &BTreeSet<String>,
    ) -> Result<PolicyVersions, StoreError> {
        match self {
            Self::Consul(consul) => consul.read_policy_versions(services).await,
            Self::Nomad(nomad) => nomad.read_policy_versions().await,
            Self::Local(_) => Ok(PolicyVersions::default()),
        }
    }

    /// Applies `edit` to the service's keys with check-and-set. If another writer got there first,
    /// `edit` runs again on the new keys.
    pub async fn update(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyChange, WriteError> {
        let old = Mutex::new(PolicyKeys::new());
        let edit = |keys: &mut PolicyKeys| {
            old.lock().clone_from(keys);
            edit(keys)
        };
        let new = match self {
            Self::Consul(consul) => consul.update_policy(service, edit).await,
            Self::Nomad(nomad) => nomad.update_policy(service, edit).await,
            Self::Local(local) => local.update_policy(service, edit).await,
        }?;
        let old = old.into_inner();
        Ok(PolicyChange { old, new })
    }
}
