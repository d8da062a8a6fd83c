//! Shared records and locks in Nomad Variables, in tagway's own namespace.

use std::collections::BTreeMap;
use std::sync::Arc;

use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Error, Reply};
use crate::shared::{LOCK_DELAY, LOCK_TTL, StoreError, Version};

const ITEM: &str = "record";

#[derive(Clone)]
pub(crate) struct Records {
    pub(super) client: Arc<Client>,
    pub(super) namespace: String,
}

pub(crate) struct Lease {
    records: Records,
    path: String,
    id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Variable {
    path: String,
    modify_index: u64,
    items: Option<BTreeMap<String, String>>,
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl Records {
    pub async fn get(&self, path: &str) -> Result<Option<(String, Version)>, StoreError> {
        let variable: Variable = match self.client.get(self.url(path, &[])).await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(None),
            reply => self.needing("read", path, reply)?.json()?,
        };
        let text = variable.items.and_then(|mut items| items.remove(ITEM));
        let text = text.ok_or(StoreError::Damaged(variable.path))?;
        Ok(Some((text, Version(variable.modify_index))))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<(String, Version)>, StoreError> {
        let query = [("namespace", &*self.namespace), ("prefix", folder)];
        let reply = self.client.get(self.client.url(["vars"], &query)).await;
        let reply = self.needing("read", folder, reply)?;
        let listed = reply.json::<Vec<Variable>>()?.into_iter();
        Ok(listed.map(|v| (v.path, Version(v.modify_index))).collect())
    }

    pub async fn put(
        &self,
        path: &str,
        text: String,
        expected: Version,
    ) -> Result<Option<Version>, StoreError> {
        let url = self.url(path, &[("cas", &expected.0.to_string())]);
        let reply = self.client.put(url, &json!({"Items": {ITEM: text}})).await;
        let reply = unless_conflict(self.needing("write", path, reply))?;
        let written = reply.map(|reply| reply.json::<Variable>()).transpose()?;
        Ok(written.map(|variable| Version(variable.modify_index)))
    }

    pub async fn delete(&self, path: &str, expected: Version) -> Result<bool, StoreError> {
        let url = self.url(path, &[("cas", &expected.0.to_string())]);
        let reply = self.client.delete(url).await;
        Ok(unless_conflict(self.needing("destroy", path, reply))?.is_some())
    }

    pub async fn lock(&self, path: String) -> Result<Option<Lease>, StoreError> {
        let terms = json!({
            "Items": {"lock": "tagway"},
            "Lock": {
                "TTL": format!("{}s", LOCK_TTL.as_secs()),
                "LockDelay": format!("{}s", LOCK_DELAY.as_secs()),
            },
        });
        let url = self.url(&path, &[("lock-acquire", "")]);
        let reply = self.client.put(url, &terms).await;
        let Some(reply) = unless_conflict(self.needing("write", &path, reply))? else {
            return Ok(None);
        };
        let too_old = || StoreError::Unavailable("locks need Nomad 1.7 or later".into());
        let locked: Value = reply.json()?;
        let id = locked["Lock"]["ID"].as_str().ok_or_else(too_old)?;
        Ok(Some(Lease {
            records: self.clone(),
            id: id.to_owned(),
            path,
        }))
    }

    /// Adds to a 403 which capability on `path` the token lacks.
    fn needing(
        &self,
        capability: &str,
        path: &str,
        reply: Result<Reply, Error>,
    ) -> Result<Reply, Error> {
        let right = format!("the right to {capability} the Variable {path}");
        reply.map_err(|error| error.needing(&right, &self.namespace))
    }

    fn url(&self, path: &str, query: &[(&str, &str)]) -> Url {
        self.client.variable_url(&self.namespace, path, query)
    }
}

impl Lease {
    pub async fn renew(&self) -> Result<bool, StoreError> {
        match self.apply("lock-renew").await {
            Err(error) if error.is(StatusCode::NOT_FOUND) => Ok(false),
            reply => Ok(unless_conflict(reply)?.is_some()),
        }
    }

    pub async fn release(self) {
        self.apply("lock-release").await.ok();
    }

    async fn apply(&self, operation: &str) -> Result<Reply, Error> {
        let url = self.records.url(&self.path, &[(operation, "")]);
        let body = json!({"Lock": {"ID": self.id}});
        let reply = self.records.client.put(url, &body).await;
        self.records.needing("write", &self.path, reply)
    }
}

/// The body of a conflict holds the stored record, so it must not become an error message.
fn unless_conflict(reply: Result<Reply, Error>) -> Result<Option<Reply>, Error> {
    match reply {
        Err(error) if error.is(StatusCode::CONFLICT) => Ok(None),
        reply => reply.map(Some),
    }
}
