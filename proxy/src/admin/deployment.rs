//! The handler of `/v1/services/{name}/deployment`, which tells how a service's deploy in Nomad goes.
//!
//! Each request reads from Nomad. The snapshot would not do: just after `nomad job run`, it still
//! shows the deploy before.

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tagway_discovery::{DeployProgress, DeployTarget, JobError, NomadJobs};
use utoipa::{IntoParams, ToSchema};

use super::reads::ServiceName;
use super::{ApiError, Caller, Shared};
use crate::control::ServiceInstance;
use crate::rollout::has_untried_canary;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct WhichDeploy {
    /// A deployment's id, or the start of it. Without it, the newest deploy is read.
    deployment: Option<String>,
    /// With `namespace` and `job_index`, the `target` of an earlier response, to follow that deploy.
    job: Option<String>,
    namespace: Option<String>,
    #[param(format = "uint64")]
    job_index: Option<u64>,
}

/// A service's deploy.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct DeploymentView {
    /// Whether this replica runs with `--nomad`.
    pub reads_nomad: bool,
    /// Whether a canary waits for its rollout to begin, so that the latest rollout is not its own.
    pub untried_canary: bool,
    /// The deploy's `target`, `version`, `state`, `reason`, `groups` and `allocations`. Null unless
    /// Nomad runs the service.
    #[schema(value_type = Option<Object>)]
    pub progress: Option<DeployProgress>,
}

/// A service's newest deploy, as Nomad has it now
#[utoipa::path(
    get, path = "/v1/services/{name}/deployment", tag = "rollouts", params(ServiceName, WhichDeploy),
    responses(
        (status = 200, description = "As Nomad has it now", body = DeploymentView),
        (status = 400, description = "A parameter is malformed"),
        (status = 404, description = "No such service or deployment is known"),
        (status = 503, description = "Nomad cannot be read"),
    ),
)]
pub async fn read_deployment(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(which): Query<WhichDeploy>,
) -> Result<Json<DeploymentView>, ApiError> {
    // The service of a job's first version is not known until an instance has registered.
    let service = admin.service(&path.name);
    let instances = service.as_ref().map_or(&[][..], |it| &it.instances[..]);
    let name = path.name.trim().to_lowercase();
    let jobs = admin.rollouts.nomad_jobs();
    let progress = match jobs {
        Some(jobs) => which.read(jobs, &name, instances, &caller).await?,
        None => None,
    };
    let untried_canary = match service {
        Ok(service) => has_untried_canary(&service),
        Err(unknown) if progress.is_none() => return Err(unknown),
        Err(_) => false,
    };
    Ok(Json(DeploymentView {
        reads_nomad: jobs.is_some(),
        untried_canary,
        progress,
    }))
}

impl WhichDeploy {
    async fn read(
        self,
        jobs: &NomadJobs,
        service: &str,
        instances: &[ServiceInstance],
        caller: &Caller,
    ) -> Result<Option<DeployProgress>, JobError> {
        let registrations = instances.iter().map(|it| &it.registration);
        let Some((namespace, job)) = self.namespace.zip(self.job) else {
            let instances: Vec<_> = registrations
                .map(|it| (&*it.id, it.job.as_ref().map(|job| &*job.name)))
                .collect();
            let deployment = self.deployment.as_deref();
            return jobs
                .deploy_of_service(service, &instances, deployment)
                .await;
        };
        let mut target = DeployTarget::new(&namespace, &job);
        (target.job_index, target.deployment) = (self.job_index, self.deployment);
        let progress = jobs.progress(&target).await?;
        let mut allocations = registrations.filter_map(|it| it.allocation());
        let runs_service = progress.services.iter().any(|it| it == service)
            || allocations.any(|id| progress.allocations.iter().any(|it| it.id == id));
        // A confined token must not read another team's job by way of its own service.
        if !runs_service && !caller.sees_everything() {
            let cause = format!("the job {job:?} has no service {service:?}");
            return Err(JobError::NotFound(cause));
        }
        Ok(Some(progress))
    }
}

impl From<JobError> for ApiError {
    fn from(error: JobError) -> Self {
        match error {
            JobError::NotFound(cause) => Self::not_found(cause),
            other => Self::new(StatusCode::SERVICE_UNAVAILABLE, other.to_string()),
        }
    }
}
