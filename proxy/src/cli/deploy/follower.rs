//! Polls one deploy until it has a verdict.
//!
//! The first poll fixes which version and deployment are meant, so that neither an earlier nor a
//! later deploy can lend its verdict. A failed read is tried again.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use futures::future::join_all;
use reqwest::Method;
use tagway_discovery::{DeployProgress, DeployState, DeployTarget, JobError, NomadJobs};

use super::display::{Display, warn};
use super::status::{DeployStatus, Verdict};
use super::wait_limit::{Outage, WaitLimit};
use crate::admin::DeploymentView;
use crate::admin::views::ServiceView;
use crate::cli::client::{ClientArgs, NotFound};
use crate::cli::terminal::printable;
use crate::rollout::RolloutView;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The services only add to Nomad's verdict, so a silent proxy must not hold that up for long.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a verdict waits for Nomad and tagway to act on it.
const SETTLE_LIMIT: Duration = Duration::from_secs(10);
/// With no deployment Nomad judges no health, and a task that crashes at once is `running` first.
const MIN_RUNNING_TIME: Duration = Duration::from_secs(5);

/// Where a deploy's progress is read.
pub enum Source {
    Nomad(NomadJobs),
    /// The admin API, by way of this service.
    Proxy(String),
}

/// Follows one deploy.
pub struct Follower<'a> {
    client: &'a ClientArgs,
    source: Source,
    status: DeployStatus,
    display: Display,
    /// A service whose rollout ends the wait as soon as it is over or held.
    watched: Option<String>,
    has_warned_of_proxy: bool,
}

impl<'a> Follower<'a> {
    pub fn new(client: &'a ClientArgs, source: Source, target: DeployTarget) -> Self {
        let mut status = DeployStatus::default();
        status.progress.target = target;
        Self {
            client,
            source,
            status,
            display: Display::new(client.json),
            watched: None,
            has_warned_of_proxy: false,
        }
    }

    /// Follows the deploy to its end, and reports it. Returns an error unless it succeeded.
    pub async fn follow(mut self, wait_limit: WaitLimit) -> anyhow::Result<()> {
        let (verdict, reason) = self.wait(wait_limit).await;
        self.report(verdict, &reason)
    }

    /// Follows the deploy until the service's rollout in it is over or held, and returns that
    /// rollout. A deploy that ends with no such rollout is reported as [`Self::follow`] does.
    pub async fn follow_to_rollout(
        mut self,
        service: &str,
        wait_limit: WaitLimit,
    ) -> anyhow::Result<Option<RolloutView>> {
        self.watched = Some(service.trim().to_lowercase());
        let (verdict, reason) = self.wait(wait_limit).await;
        match self.watched_rollout() {
            Some(rollout) => Ok(Some(rollout.clone())),
            None => self.report(verdict, &reason).map(|()| None),
        }
    }

    fn watched_rollout(&self) -> Option<&RolloutView> {
        let rollout = self.status.rollouts.get(self.watched.as_ref()?)?;
        // A rollout may have been promoted in a deployment that failed afterwards.
        let state = self.status.progress.state;
        let has_failed = state.is_over() && state != DeployState::Succeeded;
        let has_passed = rollout.held || rollout.phase == "promoted";
        if has_passed {
            return (!has_failed).then_some(rollout);
        }
        (!rollout.live).then_some(rollout)
    }

    async fn wait(&mut self, mut wait_limit: WaitLimit) -> (Verdict, String) {
        let cause = match wait_limit.run(self.poll_until_verdict()).await {
            Ok(Ok(verdict)) => return verdict,
            Ok(Err(error)) => format!("{error:#}"),
            Err(aborted) => aborted.to_string(),
        };
        match self.status.verdict() {
            Some(verdict) if self.status.progress.target.deployment.is_some() => verdict,
            _ if self.status.progress.reason.is_empty() => (Verdict::Unknown, cause),
            _ => (
                Verdict::Unknown,
                format!("{cause}; {}", self.status.summary()),
            ),
        }
    }

    fn report(&mut self, verdict: Verdict, reason: &str) -> anyhow::Result<()> {
        self.display.finish(&self.status, verdict, reason)?;
        let outcome = match verdict {
            Verdict::Succeeded => return Ok(()),
            Verdict::Failed => "failed",
            Verdict::Superseded => "was superseded",
            Verdict::Unknown => "has no verdict yet",
        };
        let message = printable(&format!("{} {outcome}: {reason}", self.status.title()));
        let state = self.status.progress.state;
        if verdict == Verdict::Unknown || state == DeployState::Blocked {
            bail!("{message}\nhint: {}", printable(&self.status.ways_on()));
        }
        bail!(message)
    }

    async fn poll_until_verdict(&mut self) -> anyhow::Result<(Verdict, String)> {
        let mut outage = Outage::default();
        let mut last_change = (None, Instant::now());
        loop {
            let read = self.read_progress().await;
            if let Err(error) = &read {
                self.display.clear();
                if is_final(error) {
                    bail!("{error:#}");
                }
            }
            if let Some(progress) = outage.tolerate(read)? {
                self.status.progress = progress;
                self.read_services().await;
                self.display.show(&self.status)?;
                let verdict = self.status.verdict().map(|(verdict, _)| verdict);
                let placed: u64 = self.status.progress.groups.iter().map(|it| it.placed).sum();
                let position = Some((self.status.progress.state, verdict, placed));
                if position != last_change.0 {
                    last_change = (position, Instant::now());
                }
                if let Some(verdict) = self.conclude(last_change.1.elapsed()) {
                    return Ok(verdict);
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// The verdict, if the wait is over. The deploy has stood as it does now for `unchanged`.
    fn conclude(&self, unchanged: Duration) -> Option<(Verdict, String)> {
        if let Some(rollout) = self.watched_rollout() {
            // The caller goes by the rollout itself.
            return Some((Verdict::Unknown, rollout.reason.clone()));
        }
        let progress = &self.status.progress;
        // Nomad's own deadline does not begin until it has placed an allocation.
        let deadline = Duration::from_secs(progress.progress_deadline_seconds);
        if progress.state == DeployState::Blocked && !deadline.is_zero() && unchanged > deadline {
            let reason = format!("its progress_deadline has passed, and {}", progress.reason);
            return Some((Verdict::Failed, reason));
        }
        let verdict = self.status.verdict()?;
        let is_unproven = verdict.0 == Verdict::Succeeded
            && progress.target.deployment.is_none()
            && progress.allocations.iter().any(|it| it.runs)
            && unchanged < MIN_RUNNING_TIME;
        let has_settled = self.status.has_settled() || unchanged > SETTLE_LIMIT;
        (has_settled && !is_unproven).then_some(verdict)
    }

    async fn read_progress(&self) -> anyhow::Result<DeployProgress> {
        let target = &self.status.progress.target;
        match &self.source {
            Source::Nomad(jobs) => Ok(jobs.progress(target).await?),
            Source::Proxy(service) => {
                let path = ["v1", "services", service, "deployment"];
                let request = self.client.request(Method::GET, &path)?.query(target);
                let view: DeploymentView = self.client.ask(request).await?;
                view.progress.context("this replica runs without --nomad")
            }
        }
    }

    async fn read_services(&mut self) {
        let mut names = self.status.progress.services.clone();
        if let Source::Proxy(service) = &self.source {
            names.push(service.trim().to_lowercase());
        }
        names.extend(self.watched.clone());
        names.sort();
        names.dedup();
        let reads = join_all(names.iter().map(|name| self.read_service(name))).await;
        let mut services = Vec::new();
        for read in reads {
            match read {
                Ok(service) => services.extend(service),
                Err(error) if !self.has_warned_of_proxy => {
                    self.has_warned_of_proxy = true;
                    self.display.clear();
                    warn(&format!(
                        "the verdict comes from Nomad, but tagway's evidence cannot be shown: {error:#}"
                    ));
                }
                Err(_) => {}
            }
        }
        self.status.set_services(services);
    }

    /// Returns `None` for a service that tagway does not know, or not yet.
    async fn read_service(&self, name: &str) -> anyhow::Result<Option<ServiceView>> {
        let request = self
            .client
            .request(Method::GET, &["v1", "services", name])?;
        let read = tokio::time::timeout(SERVICE_TIMEOUT, self.client.find(request)).await;
        read.map_err(|_| anyhow!("the admin listener does not answer"))?
    }
}

/// Whether trying the read again would be of no use.
fn is_final(error: &anyhow::Error) -> bool {
    let refusal = error.downcast_ref::<JobError>();
    error.is::<NotFound>() || refusal.is_some_and(|it| !matches!(it, JobError::Unavailable(_)))
}
