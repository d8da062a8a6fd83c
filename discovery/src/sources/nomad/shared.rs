//! Keeps shared records and locks in Nomad Variables, in tagway's own namespace.
//!
//! This is the backend of a `SharedStore` on Nomad. A record is one item of a Variable, and its
//! version is the Variable's `ModifyIndex`.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use reqwest::{StatusCode, Url};
use serde::Deserialize;
use serde_json::{Value, json};

use super::client::{Client, NomadResponse};
use crate::api::ApiError;
use crate::store::shared::{
    LOCK_DELAY, LOCK_TTL, LockLease, RecordStore, StoreError, StoreFuture, Version,
};

const RECORD_ITEM: &str = "record";

/// The backend for Nomad Variables.
#[derive(Clone)]
pub(super) struct NomadRecords {
    pub(super) client: Arc<Client>,
    pub(super) namespace: String,
}

/// A lock that this process holds on the Variable at `path`.
struct VariableLease {
    records: NomadRecords,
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

impl RecordStore for NomadRecords {
    fn get<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<(String, Version)>> {
        Box::pin(async move {
            let variable: Variable = match self.client.get(self.url(path, &[])).await {
                Err(error) if error.has_status(StatusCode::NOT_FOUND) => return Ok(None),
                response => self.explain_denial("read", path, response)?.json()?,
            };
            let text = variable
                .items
                .and_then(|mut items| items.remove(RECORD_ITEM));
            let text = text.ok_or(StoreError::Damaged(variable.path))?;
            Ok(Some((text, Version(variable.modify_index))))
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<(String, Version)>> {
        Box::pin(async move {
            let query = [("namespace", &*self.namespace), ("prefix", folder)];
            let response = self.client.get(self.client.url(["vars"], &query)).await;
            let response = self.explain_denial("read", folder, response)?;
            let listed = response.json::<Vec<Variable>>()?.into_iter();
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
            let response = self
                .client
                .put(url, &json!({"Items": {RECORD_ITEM: text}}))
                .await;
            let response = unless_conflict(self.explain_denial("write", path, response))?;
            let written = response
                .map(|response| response.json::<Variable>())
                .transpose()?;
            Ok(written.map(|variable| Version(variable.modify_index)))
        })
    }

    fn delete<'a>(&'a self, path: &'a str, expected: Version) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            let url = self.url(path, &[("cas", &expected.0.to_string())]);
            let response = self.client.delete(url).await;
            Ok(unless_conflict(self.explain_denial("destroy", path, response))?.is_some())
        })
    }

    fn missing_right<'a>(
        &'a self,
        prefix: &'a str,
        path: &'a str,
    ) -> StoreFuture<'a, Option<String>> {
        Box::pin(async move {
            let in_vain = self.url(path, &[("cas", &Version::IMPOSSIBLE.0.to_string())]);
            let items = json!({"Items": {RECORD_ITEM: "probe"}});
            let mut missing = Vec::new();
            if is_denial(self.client.get(self.url(path, &[])).await)? {
                missing.push("read");
            }
            if is_denial(self.client.put(in_vain.clone(), &items).await)? {
                missing.push("write");
            }
            if is_denial(self.client.delete(in_vain).await)? {
                missing.push("destroy");
            }
            Ok((!missing.is_empty()).then(|| {
                let namespace = &self.namespace;
                format!("the capabilities {missing:?} on the Variables {prefix}* in the namespace {namespace}")
            }))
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
            let response = self.client.put(url, &terms).await;
            let Some(response) = unless_conflict(self.explain_denial("write", path, response))?
            else {
                return Ok(None);
            };
            let too_old = || StoreError::Unavailable("locks need Nomad 1.7 or later".into());
            let locked: Value = response.json()?;
            let id = locked["Lock"]["ID"].as_str().ok_or_else(too_old)?;
            Ok(Some(Box::new(VariableLease {
                records: self.clone(),
                id: id.to_owned(),
                path: path.to_owned(),
            }) as Box<dyn LockLease>))
        })
    }
}

impl NomadRecords {
    /// Adds to a 403 which capability on `path` the token lacks.
    fn explain_denial(
        &self,
        capability: &str,
        path: &str,
        response: Result<NomadResponse, ApiError>,
    ) -> Result<NomadResponse, ApiError> {
        let right = format!("the right to {capability} the Variable {path}");
        response.map_err(|error| error.with_needed_right(&right, &self.namespace))
    }

    fn url(&self, path: &str, query: &[(&str, &str)]) -> Url {
        self.client.variable_url(&self.namespace, path, query)
    }
}

impl LockLease for VariableLease {
    fn renew(&self) -> StoreFuture<'_, bool> {
        Box::pin(async move {
            match self.apply("lock-renew").await {
                Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(false),
                response => Ok(unless_conflict(response)?.is_some()),
            }
        })
    }

    fn release(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.apply("lock-release").await.ok();
        })
    }
}

impl VariableLease {
    async fn apply(&self, operation: &str) -> Result<NomadResponse, ApiError> {
        let url = self.records.url(&self.path, &[(operation, "")]);
        let body = json!({"Lock": {"ID": self.id}});
        let response = self.records.client.put(url, &body).await;
        self.records.explain_denial("write", &self.path, response)
    }
}

/// Whether Nomad refused a request for lack of a right. A 404 or a 409 shows that the right is there.
fn is_denial(response: Result<NomadResponse, ApiError>) -> Result<bool, ApiError> {
    match unless_conflict(response) {
        Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(true),
        Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(false),
        response => response.map(|_| false),
    }
}

/// Turns a 409 into `None`. The body of a conflict holds the stored record, so it must not become
/// an error message.
fn unless_conflict(
    response: Result<NomadResponse, ApiError>,
) -> Result<Option<NomadResponse>, ApiError> {
    match response {
        Err(error) if error.has_status(StatusCode::CONFLICT) => Ok(None),
        response => response.map(Some),
    }
}
