//! The versions of the policy Variables: those that this replica has read, and those in Nomad now.

use super::{Namespaces, VariableStore};
use crate::api::ApiError;
use crate::model::{PolicyScope, PolicyVersions};

impl VariableStore {
    /// Publishes the versions of the Variables in force, leaving out those that are only held.
    pub(super) fn publish_versions(&self) {
        let scope = match &self.namespaces {
            Namespaces::All => PolicyScope::All,
            Namespaces::Named(names) => {
                PolicyScope::Namespaces(names.iter().map(|name| name.to_lowercase()).collect())
            }
        };
        let mut versions = PolicyVersions::new(scope);
        // The lock is held to the end, since each namespace's task publishes.
        let cache = self.cache.lock();
        for (service, entry) in &cache.entries {
            if entry.hold.is_none() {
                versions.set_service(service.clone(), entry.variable.modify_index);
            }
        }
        self.feed.publish_policy_versions(versions);
    }

    /// Lists every namespace, since other replicas may follow others than this one does.
    pub async fn read_versions(&self) -> Result<PolicyVersions, ApiError> {
        let mut listed = self.list(Namespaces::WILDCARD).await?.variables;
        if listed.is_empty()
            && let Some(denial) = self.silent_denial(Namespaces::WILDCARD).await
        {
            return Err(denial);
        }
        // Of two paths that differ only in letter case, the one written last counts.
        listed.sort_by_key(|variable| variable.modify_index);
        let mut versions = PolicyVersions::default();
        for variable in &listed {
            if let Some(service) = self.service_of(variable) {
                versions.set_service(service, variable.modify_index);
            }
        }
        Ok(versions)
    }
}
