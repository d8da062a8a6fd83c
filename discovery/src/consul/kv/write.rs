//! Changes a service's policy with check-and-set.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::{Store, Stored};
use crate::consul::client::Error;
use crate::{POLICY_KEYS, PolicyKeys, WriteError, backoff};

const ATTEMPTS: u32 = 8;

impl Store {
    pub async fn update(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String>,
    ) -> Result<PolicyKeys, WriteError> {
        if service.is_empty() || service.contains('/') {
            let refusal = format!("{service:?} cannot name a folder in Consul's KV store");
            return Err(WriteError::Refused(refusal));
        }
        let failed = |error: Error| WriteError::Store(error.to_string());
        for attempt in 1..=ATTEMPTS {
            let services = [service.to_owned()].into();
            let stored = self.read(&services).await.map_err(failed)?;
            // The edit starts from the policy in force, so a write restores what Consul lost.
            let lost = self.ledger.lock().lost(service);
            let mut policy = lost.clone();
            policy.extend((stored.iter()).map(|key| (key.name.to_owned(), key.value.clone())));
            policy.retain(|_, value| !value.is_empty());
            edit(&mut policy).map_err(WriteError::Refused)?;

            // Other replicas hold a lost key until they see it written, and would never see it
            // deleted. So it is cleared with an empty value, which stays for those that are away.
            let mut to_store = policy.clone();
            let blank = stored.iter().filter(|key| key.value.is_empty());
            for name in lost.into_keys().chain(blank.map(|key| key.name.to_owned())) {
                to_store.entry(name).or_default();
            }
            let operations = self.operations(service, &stored, &to_store);
            match self.client.transact(operations).await {
                Ok(_) => {
                    self.ledger.lock().written(service, &policy);
                    return Ok(policy);
                }
                Err(error) if is_lost_race(&error) => {
                    backoff::wait(backoff::pause_after(attempt) / 4).await;
                }
                Err(error) => return Err(failed(error)),
            }
        }
        Err(WriteError::Store(format!(
            "the policy of {service} kept changing while it was being written; try again"
        )))
    }

    /// Turns `stored` into `policy`, provided that none of the service's keys changed meanwhile.
    fn operations(&self, service: &str, stored: &[Stored], policy: &PolicyKeys) -> Vec<Value> {
        let operation = |verb: &str, path: &str, index: u64, value: Option<&String>| {
            let value = value.map(|value| BASE64_STANDARD.encode(value));
            json!({"Verb": verb, "Key": path, "Index": index, "Value": value})
        };
        let existing = stored.iter().map(|key| match policy.get(key.name) {
            None => operation("delete-cas", &key.path, key.modified, None),
            Some(same) if *same == key.value => {
                operation("check-index", &key.path, key.modified, None)
            }
            value => operation("cas", &key.path, key.modified, value),
        });
        let folder = match stored.last().and_then(|key| key.path.rsplit_once('/')) {
            Some((folder, _)) => folder.to_owned(),
            None => format!("{}{service}", self.prefix),
        };
        let is_absent = |name: &&str| stored.iter().all(|key| key.name != *name);
        let absent = POLICY_KEYS.into_iter().filter(is_absent).map(|name| {
            let path = format!("{folder}/{name}");
            match policy.get(name) {
                None => operation("check-not-exists", &path, 0, None),
                value => operation("cas", &path, 0, value),
            }
        });
        existing.chain(absent).collect()
    }
}

/// Consul answers 409 for a missing right as well.
pub(in crate::consul) fn is_lost_race(error: &Error) -> bool {
    error.is(StatusCode::CONFLICT) && !error.to_string().contains("Permission denied")
}
