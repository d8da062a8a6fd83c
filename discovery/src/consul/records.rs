//! Shared records in Consul's KV store, and locks on its sessions.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Error};
use super::kv::is_lost_race;
use crate::shared::{LOCK_DELAY, LOCK_TTL, StoreError, Version};

#[derive(Clone)]
pub(crate) struct Records(pub(super) Arc<Client>);

/// A session that holds the key at `path`.
pub(crate) struct Lease {
    records: Records,
    path: String,
    session: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Pair {
    key: String,
    value: Option<String>,
    modify_index: u64,
    session: Option<String>,
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl Records {
    pub async fn get(&self, path: &str) -> Result<Option<(String, Version)>, StoreError> {
        let Some(pair) = self.read(self.url(path)).await?.pop() else {
            return Ok(None);
        };
        let bytes = BASE64_STANDARD.decode(pair.value.unwrap_or_default());
        let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let text = text.ok_or(StoreError::Damaged(pair.key))?;
        Ok(Some((text, Version(pair.modify_index))))
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<(String, Version)>, StoreError> {
        let mut url = self.url(folder);
        url.query_pairs_mut().append_key_only("recurse");
        let pairs = self.read(url).await?.into_iter();
        Ok(pairs.map(|p| (p.key, Version(p.modify_index))).collect())
    }

    pub async fn put(
        &self,
        path: &str,
        text: String,
        expected: Version,
    ) -> Result<Option<Version>, StoreError> {
        let value = BASE64_STANDARD.encode(text);
        let operation = json!({"Verb": "cas", "Key": path, "Index": expected.0, "Value": value});
        let Some(outcome) = self.attempt(operation).await? else {
            return Ok(None);
        };
        let index = outcome["Results"][0]["KV"]["ModifyIndex"].as_u64();
        let index = index.ok_or_else(|| Error::Garbled("it has no ModifyIndex".into()))?;
        Ok(Some(Version(index)))
    }

    pub async fn delete(&self, path: &str, expected: Version) -> Result<bool, StoreError> {
        let operation = json!({"Verb": "delete-cas", "Key": path, "Index": expected.0});
        Ok(self.attempt(operation).await?.is_some())
    }

    pub async fn lock(&self, path: String) -> Result<Option<Lease>, StoreError> {
        // Looking first spares Consul a session for each try.
        if self.holder(&path).await?.is_some() {
            return Ok(None);
        }
        let terms = json!({
            "Name": path,
            "TTL": format!("{}s", LOCK_TTL.as_secs()),
            "LockDelay": format!("{}s", LOCK_DELAY.as_secs()),
            // A failing node check would end the session before its holder expects it.
            "Checks": [],
            "NodeChecks": [],
        });
        let created: Value = self.0.put(["session", "create"], &terms).await?.json()?;
        let session = created["ID"].as_str();
        let session = session.ok_or_else(|| Error::Garbled("it has no session".into()))?;
        let lease = Lease {
            records: self.clone(),
            session: session.to_owned(),
            path,
        };
        match lease.apply("lock").await {
            Ok(true) => Ok(Some(lease)),
            refused => {
                lease.end_session().await;
                Ok(refused.map(|_| None)?)
            }
        }
    }

    async fn holder(&self, path: &str) -> Result<Option<String>, Error> {
        let pair = self.read(self.url(path)).await?.pop();
        Ok(pair.and_then(|pair| pair.session))
    }

    fn url(&self, path: &str) -> Url {
        self.0.url(["kv"].into_iter().chain(path.split('/')))
    }

    async fn read(&self, url: Url) -> Result<Vec<Pair>, Error> {
        self.0.fetch(url).await?.json()
    }

    /// `None` if the operation's condition did not hold.
    async fn attempt(&self, operation: Value) -> Result<Option<Value>, Error> {
        match self.0.transact(vec![operation]).await {
            Err(error) if is_lost_race(&error) => Ok(None),
            reply => reply?.json().map(Some),
        }
    }
}

impl Lease {
    pub async fn renew(&self) -> Result<bool, StoreError> {
        match self
            .records
            .0
            .put(["session", "renew", &self.session], &())
            .await
        {
            Err(error) if error.is(StatusCode::NOT_FOUND) => return Ok(false),
            renewed => renewed?,
        };
        // A session outlives the deletion of its key.
        Ok(self.records.holder(&self.path).await?.as_ref() == Some(&self.session))
    }

    pub async fn release(self) {
        // Ending the session alone would keep others waiting for the lock delay.
        self.apply("unlock").await.ok();
        self.end_session().await;
    }

    async fn apply(&self, verb: &str) -> Result<bool, Error> {
        let operation = json!({"Verb": verb, "Key": self.path, "Session": self.session});
        Ok(self.records.attempt(operation).await?.is_some())
    }

    async fn end_session(&self) {
        let path = ["session", "destroy", &self.session];
        self.records.0.put(path, &()).await.ok();
    }
}
