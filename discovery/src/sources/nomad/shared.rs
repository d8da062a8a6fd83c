//! Shared records and locks in Nomad Variables, in tagway's own namespace.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, Reply};
use crate::api::ApiError;
use crate::store::shared::{
    LOCK_DELAY, LOCK_TTL, LockLease, RecordStore, StoreError, StoreFuture, Version,
};

const ITEM: &str = "record";

#[derive(Clone)]
pub(super) struct Records {
    pub(super) client: Arc<Client>,
    pub(super) namespace: String,
}

struct Lease {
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

impl RecordStore for Records {
    fn get<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<(String, Version)>> {
        Box::pin(async move {
            let variable: Variable = match self.client.get(self.url(path, &[])).await {
                Err(error) if error.has_status(StatusCode::NOT_FOUND) => return Ok(None),
                reply => self.needing("read", path, reply)?.json()?,
            };
            let text = variable.items.and_then(|mut items| items.remove(ITEM));
            let text = text.ok_or(StoreError::Damaged(variable.path))?;
            Ok(Some((text, Version(variable.modify_index))))
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<(String, Version)>> {
        Box::pin(async move {
            let query = [("namespace", &*self.namespace), ("prefix", folder)];
            let reply = self.client.get(self.client.url(["vars"], &query)).await;
            let reply = self.needing("read", folder, reply)?;
            let listed = reply.json::<Vec<Variable>>()?.into_iter();
            Ok(listed.map(|v| (v.path, Version(v.modify_index))).collect())
        })
    }

    fn put<'a>(
        &'a self,
        path: &'a str,
        text: String,
        expected: Version,
    ) -> StoreFuture<'a, Option<Version>> {
        Box::pin(async move {
            let url = self.url(path, &[("cas", &expected.0.to_string())]);
            let reply = self.client.put(url, &json!({"Items": {ITEM: text}})).await;
            let reply = unless_conflict(self.needing("write", path, reply))?;
            let written = reply.map(|reply| reply.json::<Variable>()).transpose()?;
            Ok(written.map(|variable| Version(variable.modify_index)))
        })
    }

    fn delete<'a>(&'a self, path: &'a str, expected: Version) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let url = self.url(path, &[("cas", &expected.0.to_string())]);
            let reply = self.client.delete(url).await;
            Ok(unless_conflict(self.needing("destroy", path, reply))?.is_some())
        })
    }

    fn lock<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<Box<dyn LockLease>>> {
        Box::pin(async move {
            let terms = json!({
                "Items": {"lock": "tagway"},
                "Lock": {
                    "TTL": format!("{}s", LOCK_TTL.as_secs()),
                    "LockDelay": format!("{}s", LOCK_DELAY.as_secs()),
                },
            });
            let url = self.url(path, &[("lock-acquire", "")]);
            let reply = self.client.put(url, &terms).await;
            let Some(reply) = unless_conflict(self.needing("write", path, reply))? else {
                return Ok(None);
            };
            let too_old = || StoreError::Unavailable("locks need Nomad 1.7 or later".into());
            let locked: Value = reply.json()?;
            let id = locked["Lock"]["ID"].as_str().ok_or_else(too_old)?;
            Ok(Some(Box::new(Lease {
                records: self.clone(),
                id: id.to_owned(),
                path: path.to_owned(),
            }) as Box<dyn LockLease>))
        })
    }
}

impl Records {
    /// Adds to a 403 which capability on `path` the token lacks.
    fn needing(
        &self,
        capability: &str,
        path: &str,
        reply: Result<Reply, ApiError>,
    ) -> Result<Reply, ApiError> {
        let right = format!("the right to {capability} the Variable {path}");
        reply.map_err(|error| error.with_needed_right(&right, &self.namespace))
    }

    fn url(&self, path: &str, query: &[(&str, &str)]) -> Url {
        self.client.variable_url(&self.namespace, path, query)
    }
}

impl LockLease for Lease {
    fn renew(&self) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            match self.apply("lock-renew").await {
                Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(false),
                reply => Ok(unless_conflict(reply)?.is_some()),
            }
        })
    }

    fn release(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.apply("lock-release").await.ok();
        })
    }
}

impl Lease {
    async fn apply(&self, operation: &str) -> Result<Reply, ApiError> {
        let url = self.records.url(&self.path, &[(operation, "")]);
        let body = json!({"Lock": {"ID": self.id}});
        let reply = self.records.client.put(url, &body).await;
        self.records.needing("write", &self.path, reply)
    }
}

/// The body of a conflict holds the stored record, so it must not become an error message.
fn unless_conflict(reply: Result<Reply, ApiError>) -> Result<Option<Reply>, ApiError> {
    match reply {
        Err(error) if error.has_status(StatusCode::CONFLICT) => Ok(None),
        reply => reply.map(Some),
    }
}
