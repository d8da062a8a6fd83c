//! Traffic policy in Nomad Variables: one for each service, at `<prefix><name>` in its namespace.
//!
//! This file reads and writes single Variables. [`follow`] and [`watch`] notice changes, and
//! [`cache`] keeps the policy in force.

mod cache;
mod follow;
mod versions;
mod watch;

use std::sync::Arc;

use parking_lot::Mutex;
use reqwest::{StatusCode, Url};

use self::cache::{HoldReason, PolicyCache, Variable, policy_key};
use super::client::Client;
use super::settings::Namespaces;
use crate::api::{ApiError, backoff};
use crate::feed::{Feed, SavedCatalog};
use crate::model::{PolicyKeys, WriteError};

/// An item that keeps a restored Variable in being after its policy is cleared. A replica that
/// holds what Nomad lost cannot see a deletion, since to it the Variable is missing either way.
const RESTORED_ITEM: &str = "tagway-restored";

/// The Variables that hold policy.
pub(super) struct VariableStore {
    client: Arc<Client>,
    namespaces: Namespaces,
    /// Empty, or ending in a slash.
    prefix: String,
    feed: Feed,
    cache: Mutex<PolicyCache>,
}

impl VariableStore {
    pub fn start(
        client: Arc<Client>,
        namespaces: Namespaces,
        prefix: &str,
        feed: &Feed,
        saved: &SavedCatalog,
    ) -> Arc<Self> {
        let folder = prefix.trim().trim_matches('/');
        let store = Arc::new(Self {
            client,
            namespaces,
            prefix: if folder.is_empty() {
                String::new()
            } else {
                format!("{folder}/")
            },
            feed: feed.clone(),
            cache: Mutex::new(PolicyCache::new(feed.clone(), saved)),
        });
        store.follow(!saved.services.is_empty());
        store
    }

    /// Writes with check-and-set, and leaves items that are not policy as they are.
    pub async fn update(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String>,
    ) -> Result<PolicyKeys, WriteError> {
        let known = self.cache.lock().entries.get(service).cloned();
        let location = match &known {
            Some(known) => known.variable.clone(),
            None => self.location_for(service)?,
        };
        let lost = known.filter(|known| known.hold == Some(HoldReason::Lost));
        let failed = |error: ApiError| {
            let right = "the rights to read, write and destroy this Variable";
            WriteError::Store(
                error
                    .with_needed_right(right, &location.namespace)
                    .to_string(),
            )
        };
        for attempt in 1..=backoff::MAX_CAS_ATTEMPTS {
            let stored = self.read(&location).await.map_err(failed)?;
            // The edit starts from the policy in force, so a write restores what Nomad lost.
            let in_force = stored.as_ref().or(lost.as_ref().map(|lost| &lost.variable));
            let mut policy = in_force.map(Variable::policy).unwrap_or_default();
            edit(&mut policy).map_err(WriteError::Refused)?;

            let restores = stored.is_none() && lost.is_some();
            let (modify_index, mut items) = stored
                .map(|v| (v.modify_index, v.items))
                .unwrap_or_default();
            items.retain(|name, _| policy_key(name).is_none());
            items.extend(policy.clone());
            if restores {
                items.insert(RESTORED_ITEM.to_owned(), "true".to_owned());
            }
            let variable = Variable {
                modify_index,
                items,
                ..location.clone()
            };
            match self.write(&variable).await {
                Err(error) if error.has_status(StatusCode::CONFLICT) => {
                    backoff::wait_after_conflict(attempt).await
                }
                Err(error) => return Err(failed(error)),
                Ok(()) => return Ok(policy),
            }
        }
        Err(WriteError::kept_changing(service))
    }

    /// The namespace and path for a service's new Variable. Nomad allows no dot in a service's
    /// name, so whatever follows one is the namespace.
    fn location_for(&self, service: &str) -> Result<Variable, WriteError> {
        let (name, namespace) = service.split_once('.').unwrap_or((service, "default"));
        let spelled = self
            .namespaces
            .names()
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(namespace));
        let namespace = spelled.unwrap_or(namespace.to_owned());
        let fits = |c: char| c.is_ascii_alphanumeric() || "-_~".contains(c);
        if name.is_empty() || !name.chars().all(fits) {
            return Err(WriteError::Refused(format!(
                "{name:?} cannot name a Nomad Variable"
            )));
        }
        if !self.namespaces.includes(&namespace) {
            let refusal = format!(
                "its policy belongs in the namespace {namespace:?}, which is not in --nomad-namespaces"
            );
            return Err(WriteError::Refused(refusal));
        }
        Ok(Variable {
            namespace,
            path: format!("{}{name}", self.prefix),
            ..Variable::default()
        })
    }

    fn url(&self, variable: &Variable, query: &[(&str, &str)]) -> Url {
        let Variable {
            namespace, path, ..
        } = variable;
        self.client.variable_url(namespace, path, query)
    }

    /// `None` if there is no such Variable.
    async fn read(&self, location: &Variable) -> Result<Option<Variable>, ApiError> {
        match self.client.get(self.url(location, &[])).await {
            Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(None),
            response => response?.json().map(Some),
        }
    }

    async fn write(&self, variable: &Variable) -> Result<(), ApiError> {
        let url = self.url(variable, &[("cas", &variable.modify_index.to_string())]);
        // Nomad keeps no Variable without items.
        if !variable.items.is_empty() {
            self.client.put(url, variable).await?;
        } else if variable.modify_index != 0 {
            self.client.delete(url).await?;
        }
        Ok(())
    }
}
