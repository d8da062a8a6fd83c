//! Keeps shared records in Consul's KV store, and takes locks with Consul sessions.
//!
//! This is the backend of a `SharedStore` on Consul. A record's version is its key's `ModifyIndex`.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::BoxFuture;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::Client;
use super::kv::is_lost_race;
use crate::api::{ApiError, Product};
use crate::store::shared::{
    LOCK_DELAY, LOCK_TTL, LockLease, RecordStore, StoreError, StoreFuture, Version,
};

/// The backend for Consul's KV store.
#[derive(Clone)]
pub(super) struct ConsulRecords(pub(super) Arc<Client>);

/// A session that holds the key at `path`.
struct SessionLease {
    records: ConsulRecords,
    path: String,
    session: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct KvPair {
    key: String,
    value: Option<String>,
    modify_index: u64,
    session: Option<String>,
}

impl RecordStore for ConsulRecords {
    fn get<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<(String, Version)>> {
        Box::pin(async move {
            let Some(pair) = self.read(self.url(path)).await?.pop() else {
                return Ok(None);
            };
            let bytes = BASE64_STANDARD.decode(pair.value.unwrap_or_default());
            let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
            let text = text.ok_or(StoreError::Damaged(pair.key))?;
            Ok(Some((text, Version(pair.modify_index))))
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<(String, Version)>> {
        Box::pin(async move {
            let mut url = self.url(folder);
            url.query_pairs_mut().append_key_only("recurse");
            let pairs = self.read(url).await?.into_iter();
            Ok(pairs.map(|p| (p.key, Version(p.modify_index))).collect())
        })
    }

    fn put<'a>(
        &'a self,
        path: &'a str,
        text: String,
        expected: Version,
    ) -> StoreFuture<'a, Option<Version>> {
        Box::pin(async move {
            let value = BASE64_STANDARD.encode(text);
            let operation =
                json!({"Verb": "cas", "Key": path, "Index": expected.0, "Value": value});
            let Some(outcome) = self.attempt(operation).await? else {
                return Ok(None);
            };
            let index = outcome["Results"][0]["KV"]["ModifyIndex"].as_u64();
            let index = index.ok_or_else(|| {
                ApiError::malformed(Product::Consul, "it has no ModifyIndex".into())
            })?;
            Ok(Some(Version(index)))
        })
    }

    fn delete<'a>(&'a self, path: &'a str, expected: Version) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let operation = json!({"Verb": "delete-cas", "Key": path, "Index": expected.0});
            Ok(self.attempt(operation).await?.is_some())
        })
    }

    fn missing_right<'a>(
        &'a self,
        prefix: &'a str,
        path: &'a str,
    ) -> StoreFuture<'a, Option<String>> {
        Box::pin(async move {
            // The right to write includes all the others.
            let index = Version::IMPOSSIBLE.0;
            let operation = json!({"Verb": "cas", "Key": path, "Index": index, "Value": ""});
            let Err(error) = self.attempt(operation).await else {
                return Ok(None);
            };
            // A conflict that is no lost race is a denial.
            if error.has_status(StatusCode::CONFLICT) || error.has_status(StatusCode::FORBIDDEN) {
                return Ok(Some(format!(
                    "key_prefix {prefix:?} {{ policy = \"write\" }}"
                )));
            }
            Err(error.into())
        })
    }

    fn lock<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<Box<dyn LockLease>>> {
        Box::pin(async move {
            // Looking first spares Consul a session for each try.
            if self.holder(path).await?.is_some() {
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
            let session = session
                .ok_or_else(|| ApiError::malformed(Product::Consul, "it has no session".into()))?;
            let lease = SessionLease {
                records: self.clone(),
                session: session.to_owned(),
                path: path.to_owned(),
            };
            match lease.apply("lock").await {
                Ok(true) => Ok(Some(Box::new(lease) as Box<dyn LockLease>)),
                refused => {
                    lease.end_session().await;
                    Ok(refused.map(|_| None)?)
                }
            }
        })
    }
}

impl ConsulRecords {
    /// The session that holds the lock at `path`, if any.
    async fn holder(&self, path: &str) -> Result<Option<String>, ApiError> {
        let pair = self.read(self.url(path)).await?.pop();
        Ok(pair.and_then(|pair| pair.session))
    }

    fn url(&self, path: &str) -> Url {
        self.0.url(["kv"].into_iter().chain(path.split('/')))
    }

    async fn read(&self, url: Url) -> Result<Vec<KvPair>, ApiError> {
        self.0.fetch(url).await?.json()
    }

    /// Runs one KV operation. Returns `None` if its condition did not hold.
    async fn attempt(&self, operation: Value) -> Result<Option<Value>, ApiError> {
        match self.0.transact(vec![operation]).await {
            Err(error) if is_lost_race(&error) => Ok(None),
            response => response?.json().map(Some),
        }
    }
}

impl LockLease for SessionLease {
    fn renew(&self) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            match self
                .records
                .0
                .put(["session", "renew", &self.session], &())
                .await
            {
                Err(error) if error.has_status(StatusCode::NOT_FOUND) => return Ok(false),
                renewed => renewed?,
            };
            // A session outlives the deletion of its key.
            Ok(self.records.holder(&self.path).await?.as_ref() == Some(&self.session))
        })
    }

    fn release(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            // Ending the session alone would keep others waiting for the lock delay.
            self.apply("unlock").await.ok();
            self.end_session().await;
        })
    }
}

impl SessionLease {
    async fn apply(&self, verb: &str) -> Result<bool, ApiError> {
        let operation = json!({"Verb": verb, "Key": self.path, "Session": self.session});
        Ok(self.records.attempt(operation).await?.is_some())
    }

    async fn end_session(&self) {
        let path = ["session", "destroy", &self.session];
        self.records.0.put(path, &()).await.ok();
    }
}
