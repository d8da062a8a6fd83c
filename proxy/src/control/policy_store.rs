//! Where traffic policy is written.

use tagway_discovery::{Consul, LocalPolicy, Nomad, PolicyKeys, SharedStore, WriteError};

#[derive(Clone)]
pub enum PolicyStore {
    Consul(Consul),
    Nomad(Nomad),
    Local(LocalPolicy),
}

impl PolicyStore {
    /// The records under `prefix` in the same cluster. `None` where policy is local.
    pub fn shared_store(&self, prefix: &str) -> Option<SharedStore> {
        match self {
            Self::Consul(consul) => Some(consul.shared_store(prefix)),
            Self::Nomad(nomad) => Some(nomad.shared_store(prefix)),
            Self::Local(_) => None,
        }
    }

    /// Applies `edit` to the stored keys as one transaction. It runs again if another writer won.
    pub async fn update(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        match self {
            Self::Consul(consul) => consul.update_policy(service, edit).await,
            Self::Nomad(nomad) => nomad.update_policy(service, edit).await,
            Self::Local(local) => local.update_policy(service, edit).await,
        }
    }
}
