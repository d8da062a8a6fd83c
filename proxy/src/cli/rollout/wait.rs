//! `rollout wait` and `rollout status --watch`: find what is newest for a service, and follow that.
//!
//! If Nomad runs the service, that is a deploy, which `cli/deploy` follows. Otherwise it is a
//! rollout, or a canary whose rollout is about to begin.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{bail, ensure};
use clap::Args;
use reqwest::Method;
use tagway_config::parse_duration;
use tagway_discovery::{DeployProgress, NomadJobs, NomadSettings};

use super::ServiceArgs;
use super::watch::POLL_INTERVAL;
use crate::admin::DeploymentView;
use crate::admin::views::{InstanceView, ServiceView};
use crate::cli::client::NotFound;
use crate::cli::deploy::{Follower, Outage, Source, WaitLimit, warn};
use crate::rollout::RolloutView;

const BLIND_TO_NOMAD: &str =
    "Nomad runs this service, but tagway runs without --nomad and NOMAD_ADDR is not set";

#[derive(Args)]
pub struct WaitArgs {
    #[command(flatten)]
    target: ServiceArgs,
    /// The Nomad deployment, by its id or the start of that; by default, the job's newest
    #[arg(long, value_name = "ID")]
    deployment: Option<String>,
    /// Stop waiting after this long, and exit 1; the deployment goes on
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

/// What is newest for a service.
enum Newest {
    Deploy(Source, Box<DeployProgress>),
    Rollout,
    /// Nomad runs the service and cannot be asked, so a newer deploy would go unnoticed.
    Unknown,
}

impl WaitArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut wait_limit = WaitLimit::new(self.timeout)?;
        let (target, deployment) = (&self.target, self.deployment.as_deref());
        match wait_limit.run(target.find_newest(deployment)).await?? {
            Newest::Deploy(source, progress) => {
                let follower = Follower::new(&target.client, source, progress.target);
                follower.follow(wait_limit).await
            }
            Newest::Unknown => bail!("{BLIND_TO_NOMAD}, so its deployment cannot be read"),
            Newest::Rollout => {
                ensure!(
                    deployment.is_none(),
                    "Nomad does not run this service, so it has no deployment"
                );
                target.watch_next_rollout(wait_limit).await
            }
        }
    }
}

impl ServiceArgs {
    /// Follows the service's rollout, which may be one that a deploy under way has yet to begin.
    pub(super) async fn watch_newest(&self) -> anyhow::Result<()> {
        let newest = self.find_newest(None).await?;
        let wait_limit = WaitLimit::new(None)?;
        match newest {
            Newest::Deploy(source, progress) => {
                let follower = Follower::new(&self.client, source, progress.target);
                let rollout = follower
                    .follow_to_rollout(&self.service, wait_limit)
                    .await?;
                rollout.map_or(Ok(()), |rollout| self.conclude(&rollout))
            }
            Newest::Unknown => {
                warn(&format!(
                    "{BLIND_TO_NOMAD}, so this may be an earlier deploy's rollout"
                ));
                self.watch_next_rollout(wait_limit).await
            }
            Newest::Rollout => self.watch_next_rollout(wait_limit).await,
        }
    }

    async fn find_newest(&self, deployment: Option<&str>) -> anyhow::Result<Newest> {
        let view = match self.read_deployment(deployment).await {
            // The service may be unknown to a proxy that does not read Nomad, or the proxy is older.
            Err(error)
                if error.is::<NotFound>() && (deployment.is_none() || has_nomad_address()) =>
            {
                DeploymentView::default()
            }
            view => view?,
        };
        let request = self
            .client
            .request(Method::GET, &["v1", "services", &self.service])?;
        let service: Option<ServiceView> = self.client.find(request).await?;
        let pools = service.iter().flat_map(|service| &service.pools);
        let instances: Vec<&InstanceView> = pools.flat_map(|pool| &pool.instances).collect();
        // Only the instance of an allocation has a short id of its own.
        let is_in_nomad = instances.iter().any(|it| it.short_id != it.id);

        let mut found = view
            .progress
            .map(|it| (Source::Proxy(self.service.clone()), it));
        if !view.reads_nomad && (is_in_nomad || service.is_none()) && has_nomad_address() {
            let jobs = NomadJobs::new(NomadSettings::from_env(None)?)?;
            let ids = Vec::from_iter(instances.iter().map(|it| (&*it.id, it.job.as_deref())));
            let name = self.service.trim().to_lowercase();
            let progress = jobs.deploy_of_service(&name, &ids, deployment).await?;
            found = progress.map(|it| (Source::Nomad(jobs), it));
        }
        let rollout = service.as_ref().and_then(|it| it.rollout.as_ref());
        Ok(match found {
            Some((_, progress))
                if deployment.is_none() && rollout.is_some_and(|it| came_after(it, &progress)) =>
            {
                Newest::Rollout
            }
            Some((source, progress)) => Newest::Deploy(source, Box::new(progress)),
            None if is_in_nomad && !view.reads_nomad => Newest::Unknown,
            None => Newest::Rollout,
        })
    }

    async fn read_deployment(&self, id: Option<&str>) -> anyhow::Result<DeploymentView> {
        let path = ["v1", "services", &self.service, "deployment"];
        let request = self.client.request(Method::GET, &path)?;
        self.client.ask(request.query(&[("deployment", id)])).await
    }

    /// Follows the latest rollout, but first waits for that of a canary which has had none.
    async fn watch_next_rollout(&self, mut wait_limit: WaitLimit) -> anyhow::Result<()> {
        let watch = async {
            // This is read first, since the canary's rollout may begin at any moment.
            let earlier: Option<RolloutView> = self.client.find(self.request(Method::GET)?).await?;
            if self.has_untried_canary().await? {
                eprintln!("A new canary waits for its rollout, which begins once it is healthy.");
                let mut outage = Outage::default();
                while outage.tolerate(self.has_untried_canary().await)? != Some(false) {
                    tokio::time::sleep(POLL_INTERVAL).await;
                }
                let rollout = self.read().await?;
                ensure!(
                    earlier.is_none_or(|it| it.started != rollout.started),
                    "the canary left before its rollout began"
                );
                return self.watch(rollout).await;
            }
            self.watch(self.read().await?).await
        };
        match wait_limit.run(watch).await {
            Ok(outcome) => outcome,
            Err(cause) => bail!(
                "{cause}\nhint: the rollout goes on; follow it with `tagway rollout wait {0}`, or abort it with `tagway rollout abort {0}`",
                self.service
            ),
        }
    }

    async fn has_untried_canary(&self) -> anyhow::Result<bool> {
        match self.read_deployment(None).await {
            Err(error) if error.is::<NotFound>() => Ok(false),
            view => Ok(view?.untried_canary),
        }
    }
}

fn has_nomad_address() -> bool {
    std::env::var_os("NOMAD_ADDR").is_some()
}

/// Whether the rollout is of no deployment, as one of colors is, and is newer than a finished deploy.
fn came_after(rollout: &RolloutView, deploy: &DeployProgress) -> bool {
    let submitted = UNIX_EPOCH + Duration::from_millis(deploy.submitted_millis);
    let started = humantime::parse_rfc3339(&rollout.started);
    rollout.deployment.is_none()
        && deploy.state.is_over()
        && started.is_ok_and(|started| started > submitted)
        && (rollout.live || rollout.candidate.name != "canary")
}
