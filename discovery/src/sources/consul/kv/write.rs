//! Changes a service's policy in Consul's KV store.
//!
//! All of the service's keys are checked and written in one transaction, which is retried if
//! another writer got in between.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::{KvStore, ONCE_LOST_FLAG, StoredKey};
use crate::api::{ApiError, backoff};
use crate::model::{PolicyKeys, STORED_KEYS, WriteError};

impl KvStore {
    /// Reads the service's policy, applies `edit`, and writes the result.
    pub async fn update(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String>,
    ) -> Result<PolicyKeys, WriteError> {
        if service.is_empty() || service.contains('/') {
            let refusal = format!("{service:?} cannot name a folder in Consul's KV store");
            return Err(WriteError::Refused(refusal));
        }
        let failed = |error: ApiError| WriteError::Store(error.to_string());
        for attempt in 1..=backoff::MAX_CAS_ATTEMPTS {
            let services = [service.to_owned()].into();
            let stored = self.read(&services).await.map_err(failed)?;
            // The edit starts from the policy in force, so a write restores what Consul lost.
            let mut policy = self.cache.lock().lost(service);
            policy.extend(
                stored
                    .iter()
                    .map(|key| (key.name.to_owned(), key.value.clone())),
            );
            policy.retain(|_, value| !value.is_empty());
            edit(&mut policy).map_err(WriteError::Refused)?;

            // An empty value that was written by hand may have cleared a lost key too.
            let flagged = stored
                .iter()
                .filter(|key| key.was_lost || key.value.is_empty());
            let mut once_lost = self.cache.lock().once_lost(service);
            once_lost.extend(flagged.map(|key| key.name));
            let operations = self.operations(service, &stored, &policy, &once_lost);
            match self.client.transact(operations).await {
                Ok(_) => return Ok(policy),
                Err(error) if is_lost_race(&error) => {
                    backoff::wait_after_conflict(attempt).await;
                }
                Err(error) => return Err(failed(error)),
            }
        }
        Err(WriteError::kept_changing(service))
    }

    /// Turns `stored` into `policy`, provided that none of the service's keys changed meanwhile.
    /// The keys named in `once_lost` get [`ONCE_LOST_FLAG`], and are never deleted.
    fn operations(
        &self,
        service: &str,
        stored: &[StoredKey],
        policy: &PolicyKeys,
        once_lost: &BTreeSet<&str>,
    ) -> Vec<Value> {
        let new_value = |name: &str| {
            let cleared = once_lost.contains(name).then_some("");
            policy.get(name).map(String::as_str).or(cleared)
        };
        let operation =
            |verb: &str, path: &str, index: u64| json!({"Verb": verb, "Key": path, "Index": index});
        let write = |name: &str, path: &str, index: u64, value: &str| {
            let mut write = operation("cas", path, index);
            write["Value"] = BASE64_STANDARD.encode(value).into();
            if once_lost.contains(name) {
                write["Flags"] = ONCE_LOST_FLAG.into();
            }
            write
        };
        let existing = stored.iter().map(|key| match new_value(key.name) {
            None => operation("delete-cas", &key.path, key.modified),
            Some(same) if same == key.value => operation("check-index", &key.path, key.modified),
            Some(value) => write(key.name, &key.path, key.modified, value),
        });
        let folder = match stored.last().and_then(|key| key.path.rsplit_once('/')) {
            Some((folder, _)) => folder.to_owned(),
            None => format!("{}{service}", self.prefix),
        };
        let is_absent = |name: &&str| stored.iter().all(|key| key.name != *name);
        let absent = STORED_KEYS.into_iter().filter(is_absent).map(|name| {
            let path = format!("{folder}/{name}");
            match new_value(name) {
                None => operation("check-not-exists", &path, 0),
                Some(value) => write(name, &path, 0, value),
            }
        });
        existing.chain(absent).collect()
    }
}

/// Whether a transaction failed because another writer got in first. Consul answers 409 for a
/// missing right as well, and only its text tells the two apart.
pub(in crate::sources::consul) fn is_lost_race(error: &ApiError) -> bool {
    error.has_status(StatusCode::CONFLICT) && !error.to_string().contains("Permission denied")
}
