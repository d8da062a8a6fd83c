//! Parses and runs Nomad jobs, and reads how far one version of a job has come.
//!
//! `tagway deploy` uses this with its caller's settings, and the admin API with the proxy's. Every
//! call reads from Nomad's leader, so no answer is older than a job that was run before the call.

mod lookup;
mod progress;
mod records;
mod state;

use std::sync::Arc;

use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub use progress::{AllocationProgress, DeployProgress, DeployState, DeployTarget, GroupProgress};

use super::client::Client;
use super::settings::{Namespaces, NomadSettings};
use crate::api::{ApiError, SettingError};
use records::{JobRecords, Registered};

/// Why a call about a job failed.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// Nomad did not answer, or could not. The same call may succeed later.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    NotFound(String),
}

impl From<ApiError> for JobError {
    fn from(error: ApiError) -> Self {
        let is_final = [StatusCode::BAD_REQUEST, StatusCode::FORBIDDEN];
        if is_final.into_iter().any(|status| error.has_status(status)) {
            return Self::Refused(error.to_string());
        }
        Self::Unavailable(error.to_string())
    }
}

/// Nomad's answer to a job that was run.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SubmittedJob {
    pub target: DeployTarget,
    /// Nomad had this very job already, so it made no new version.
    pub is_unchanged: bool,
    pub warnings: String,
}

/// A client for the jobs of some namespaces.
#[derive(Clone)]
pub struct NomadJobs {
    pub(super) client: Arc<Client>,
    pub(super) namespaces: Namespaces,
    /// Where jobs are parsed and run.
    pub(super) namespace: String,
}

impl NomadJobs {
    pub fn new(settings: NomadSettings) -> Result<Self, SettingError> {
        Ok(Self {
            namespaces: settings.watched(),
            namespace: settings.own_namespace().to_owned(),
            client: Arc::new(Client::new(settings)?),
        })
    }

    /// A client for the namespace and region that `job` names. As with `nomad job run`, those
    /// outrank the settings.
    pub fn for_job(mut settings: NomadSettings, job: &Value) -> Result<Self, SettingError> {
        let named = |field: &str| job[field].as_str().filter(|name| !name.is_empty());
        // Nomad writes `global` into a job that names no region.
        if let Some(region) = named("Region").filter(|region| *region != "global") {
            settings.region = Some(region.to_owned());
        }
        let namespace = named("Namespace").unwrap_or(settings.own_namespace());
        let namespace = namespace.to_owned();
        settings.namespaces = vec![namespace.clone()];
        Ok(Self {
            namespace,
            ..Self::new(settings)?
        })
    }

    /// Has Nomad turn HCL into a job. `variables` is in the syntax of a variable file.
    pub async fn parse(&self, hcl: &str, variables: &str) -> Result<Value, JobError> {
        let body = json!({"JobHCL": hcl, "Variables": variables});
        self.put(&["jobs", "parse"], &body).await
    }

    /// Runs `job`. `submission` is its source, in the form that Nomad keeps for its web UI.
    pub async fn run(&self, job: &Value, submission: &Value) -> Result<SubmittedJob, JobError> {
        let body = json!({"Job": job, "Submission": submission});
        let registered: Registered = self.put(&["jobs"], &body).await?;
        let mut target = DeployTarget::new(&self.namespace, job["ID"].as_str().unwrap_or_default());
        target.job_index = Some(registered.job_modify_index);
        Ok(SubmittedJob {
            target,
            // A new version and its evaluation are written at the same index.
            is_unchanged: registered.job_modify_index < registered.eval_create_index,
            warnings: registered.warnings,
        })
    }

    /// Reads how far the deploy that `target` names has come.
    pub async fn progress(&self, target: &DeployTarget) -> Result<DeployProgress, JobError> {
        let DeployTarget { namespace, job, .. } = target;
        // Nomad resolves `..` even in an escaped path.
        if !self.namespaces.includes(namespace) || job.split('/').any(|part| part == "..") {
            let cause = format!("no job {job:?} is known in the namespace {namespace:?}");
            return Err(JobError::NotFound(cause));
        }
        // The order matters: whatever a finished evaluation has made is in the lists after it.
        let records = JobRecords {
            job: self.read(namespace, &["job", job]).await?,
            evaluations: self.read(namespace, &["job", job, "evaluations"]).await?,
            deployments: self.read(namespace, &["job", job, "deployments"]).await?,
            allocations: self.read(namespace, &["job", job, "allocations"]).await?,
        };
        Ok(records.progress(target))
    }

    /// Returns the default value for something that Nomad does not have.
    async fn read<T>(&self, namespace: &str, path: &[&str]) -> Result<T, JobError>
    where
        T: DeserializeOwned + Default,
    {
        match self.client.get_in(namespace, path).await {
            Err(error) if error.has_status(StatusCode::NOT_FOUND) => Ok(T::default()),
            response => Ok(response?.json()?),
        }
    }

    async fn put<T>(&self, path: &[&str], body: &Value) -> Result<T, JobError>
    where
        T: DeserializeOwned + Default,
    {
        let query = [("namespace", self.namespace.as_str())];
        let url = self.client.url(path.iter().copied(), &query);
        match self.client.put(url, body).await {
            Ok(response) => Ok(response.json()?),
            // Nomad refuses an invalid job with status 500.
            Err(error @ ApiError::Status { .. }) => {
                let error = error.with_needed_right("submit-job", &self.namespace);
                Err(JobError::Refused(error.to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }
}
