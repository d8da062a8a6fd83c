//! Finds the deploy that belongs to a service.
//!
//! A service's instances lead to their jobs. A job that has no instance yet, or none left, is found
//! among Nomad's pending evaluations and newest deployments.

use std::collections::{BTreeMap, BTreeSet};

use super::records::{Job, JobReference};
use super::{DeployProgress, DeployTarget, JobError, NomadJobs};
use crate::model::allocation_in;

/// How many evaluations and how many deployments are searched in each namespace.
const SEARCH_DEPTH: &str = "32";

/// A job's namespace and id.
type JobName = (String, String);

impl NomadJobs {
    /// Reads the service's newest deploy, or the one whose deployment's id begins with
    /// `deployment`. `instances` are the ids of its instances, each with its job's id if that is
    /// known. Returns `None` if Nomad does not run the service.
    pub async fn deploy_of_service(
        &self,
        service: &str,
        instances: &[(&str, Option<&str>)],
        deployment: Option<&str>,
    ) -> Result<Option<DeployProgress>, JobError> {
        // A service that runs elsewhere must not depend on Nomad being up.
        let runs_elsewhere =
            !instances.is_empty() && instances.iter().all(|(id, _)| allocation_in(id).is_none());
        if runs_elsewhere && deployment.is_none() {
            return Ok(None);
        }
        let own = self.jobs_of(instances).await?;
        let mut candidates = own.clone();
        let named = match deployment {
            Some(prefix) => Some(self.find_deployment(prefix).await?),
            None => None,
        };
        match &named {
            Some(named) => candidates = BTreeSet::from([named.job_name()]),
            None => candidates.extend(self.recently_run_jobs().await?),
        }

        let mut found = Vec::new();
        for name in candidates {
            let job: Option<Job> = self.read(&name.0, &["job", &name.1]).await?;
            let Some(job) = job else { continue };
            if own.contains(&name) || job.service_names().contains(service) {
                found.push((!job.stop, job.job_modify_index, name));
            }
        }
        let Some((_, _, (namespace, job))) = found.into_iter().max() else {
            let Some(JobReference { id, .. }) = named else {
                return Ok(None);
            };
            let cause = format!("the job of deployment {id} has no service {service:?}");
            return Err(JobError::NotFound(cause));
        };
        let mut target = DeployTarget::new(&namespace, &job);
        target.deployment = named.map(|named| named.id);
        self.progress(&target).await.map(Some)
    }

    async fn jobs_of(
        &self,
        instances: &[(&str, Option<&str>)],
    ) -> Result<BTreeSet<JobName>, JobError> {
        let one_for_each_job: BTreeMap<_, _> = instances
            .iter()
            .filter_map(|(id, job)| Some((*job, allocation_in(id)?)))
            .collect();
        let mut jobs = BTreeSet::new();
        for id in one_for_each_job.into_values() {
            let found: Option<JobReference> = self.read("*", &["allocation", id]).await?;
            let found = found.filter(|it| self.namespaces.includes(&it.namespace));
            jobs.extend(found.map(|it| it.job_name()));
        }
        Ok(jobs)
    }

    async fn recently_run_jobs(&self) -> Result<BTreeSet<JobName>, JobError> {
        let newest = [("reverse", "true"), ("per_page", SEARCH_DEPTH)];
        let pending = [newest[0], newest[1], ("status", "pending")];
        let mut found = self.list("evaluations", &pending).await?;
        found.extend(self.list("deployments", &newest).await?);
        Ok(found.iter().map(JobReference::job_name).collect())
    }

    async fn find_deployment(&self, prefix: &str) -> Result<JobReference, JobError> {
        let prefix = prefix.trim().to_ascii_lowercase();
        // Nomad searches only by whole bytes of an id.
        let digits = prefix.bytes().take_while(u8::is_ascii_hexdigit).count();
        let searched = &prefix[..digits.min(8) / 2 * 2];
        let mut found = Vec::new();
        if !searched.is_empty() {
            found = self.list("deployments", &[("prefix", searched)]).await?;
        }
        found.retain(|it| it.id.starts_with(&prefix));
        match found.len() {
            1 => Ok(found.remove(0)),
            count => Err(JobError::NotFound(format!(
                "Nomad has {count} deployments whose id begins with {prefix:?}"
            ))),
        }
    }

    async fn list(
        &self,
        kind: &str,
        query: &[(&str, &str)],
    ) -> Result<Vec<JobReference>, JobError> {
        let mut all = Vec::new();
        for namespace in self.namespaces.names() {
            let query = [query, &[("namespace", namespace.as_str())]].concat();
            let response = self.client.get(self.client.url([kind], &query)).await;
            let response = response.map_err(|it| it.with_needed_right("read-job", &namespace))?;
            all.extend(response.json::<Vec<JobReference>>()?);
        }
        Ok(all)
    }
}
