//! Decides from Nomad's records where a deploy stands. Nothing here does I/O.
//!
//! A version with a deployment has that deployment's state. One without, such as a batch job, is
//! judged by its allocations.

use std::time::Duration;

use super::records::{Allocation, Deployment, Evaluation, Job, JobRecords};
use super::{DeployProgress, DeployState, DeployTarget, GroupProgress};

/// What triggers the evaluation of a new version: a run, a change of count, or `auto_revert`.
const RUN: &str = "job-register";
const SCALING: &str = "job-scaling";
const DEPLOYMENT_WATCHER: &str = "deployment-watcher";

impl JobRecords {
    pub fn progress(&self, target: &DeployTarget) -> DeployProgress {
        let mut progress = DeployProgress {
            target: target.clone(),
            ..DeployProgress::default()
        };
        let Some(job) = &self.job else {
            progress.state = DeployState::Failed;
            progress.reason = "Nomad no longer has the job".into();
            return progress;
        };
        let named = |it: &&Deployment| target.deployment.as_ref() == Some(&it.id);
        let named = self.deployments.iter().find(named);
        // For an unchanged job, Nomad answers with the index of its last write, which may be later
        // than that of its version.
        let asked = target.job_index.map(|it| it.min(job.job_modify_index));
        let index = named
            .map(|it| it.job_spec_modify_index)
            .or(asked)
            .unwrap_or_else(|| self.last_run_index(job));
        let deployment = named.or_else(|| self.deployment_of(index));

        progress.target.job_index = Some(index);
        progress.target.deployment = deployment.map(|it| it.id.clone());
        let current = (job.job_modify_index == index).then_some(job.version);
        progress.version = deployment.map(|it| it.job_version).or(current);
        (progress.state, progress.reason) = match deployment {
            Some(deployment) => self.state_of_deployment(job, deployment),
            None => self.state_without_deployment(job, index),
        };
        progress.submitted_millis = job.submit_time / 1_000_000;
        progress.services = job.service_names().into_iter().collect();
        progress.has_rollout_tag = job.has_rollout_tag();
        for (name, group) in deployment.iter().flat_map(|it| &it.task_groups) {
            let deadline = Duration::from_nanos(group.progress_deadline).as_secs();
            progress.progress_deadline_seconds = progress.progress_deadline_seconds.max(deadline);
            progress.groups.push(GroupProgress {
                name: name.clone(),
                desired: group.desired_total,
                placed: group.placed_allocs,
                healthy: group.healthy_allocs,
                unhealthy: group.unhealthy_allocs,
            });
        }
        let matters =
            |it: &&Allocation| Some(it.job_version) == progress.version || !it.has_ended();
        let allocations = self.allocations.iter().filter(matters);
        progress.allocations = allocations.map(Allocation::progress).collect();
        progress
    }

    /// The index of the version that someone ran last. The version that `auto_revert` makes is not
    /// one: its success would hide the failure before it.
    fn last_run_index(&self, job: &Job) -> u64 {
        let index = job.job_modify_index;
        let is_revert =
            |it: &Evaluation| it.create_index == index && it.triggered_by == DEPLOYMENT_WATCHER;
        let was_run_again = self
            .evaluations_since(index)
            .any(|it| it.triggered_by == RUN);
        if was_run_again || !self.evaluations.iter().any(is_revert) {
            return index;
        }
        let failed = self.deployments.iter().filter(|it| it.status == "failed");
        let failed = failed.map(|it| it.job_spec_modify_index);
        failed.filter(|it| *it < index).max().unwrap_or(index)
    }

    /// The version's newest deployment. One that is over does not count while a later run of the
    /// same version is being evaluated, since that may begin another.
    fn deployment_of(&self, index: u64) -> Option<&Deployment> {
        let deployments = self.deployments.iter();
        let own = deployments.filter(|it| it.job_spec_modify_index == index);
        let newest = own.max_by_key(|it| it.create_index)?;
        let is_run_again = self
            .evaluations_since(newest.create_index)
            .any(|it| it.status == "pending" && it.triggered_by == RUN);
        let is_over = matches!(&*newest.status, "successful" | "failed" | "cancelled");
        (!is_over || !is_run_again).then_some(newest)
    }

    fn evaluations_since(&self, index: u64) -> impl Iterator<Item = &Evaluation> {
        let evaluations = self.evaluations.iter();
        evaluations.filter(move |it| it.create_index >= index)
    }

    fn state_of_deployment(&self, job: &Job, deployment: &Deployment) -> (DeployState, String) {
        let index = deployment.job_spec_modify_index;
        let description = deployment.status_description.clone();
        match deployment.status.as_str() {
            "successful" => return (DeployState::Succeeded, description),
            "cancelled" if job.job_modify_index > index => return replaced_by(job),
            "failed" | "cancelled" => return (DeployState::Failed, description),
            "paused" => return (DeployState::Paused, description),
            _ => {}
        }
        if let Some(causes) = self.placement_failures(index) {
            return (DeployState::Blocked, causes);
        }
        let groups = deployment.task_groups.values();
        let on_trial: Vec<_> = groups
            .filter(|it| it.desired_canaries > 0 && !it.promoted)
            .collect();
        let are_healthy = on_trial
            .iter()
            .all(|it| it.healthy_allocs >= it.desired_canaries);
        if are_healthy && on_trial.iter().any(|it| !it.auto_promote) {
            return (
                DeployState::AwaitsPromotion,
                "the canaries are healthy".into(),
            );
        }
        (DeployState::Running, "the deployment is running".into())
    }

    fn state_without_deployment(&self, job: &Job, index: u64) -> (DeployState, String) {
        if job.job_modify_index > index || job.stop {
            return replaced_by(job);
        }
        let is_unread = |it: &Evaluation| {
            it.status == "pending"
                && [RUN, SCALING, DEPLOYMENT_WATCHER].contains(&&*it.triggered_by)
        };
        if self.evaluations_since(index).any(is_unread) {
            return (
                DeployState::Evaluating,
                "Nomad is evaluating the job".into(),
            );
        }
        if job.periodic.is_some() || job.parameterized_job.is_some() {
            let reason = "the job is registered, and runs when it is due or dispatched";
            return (DeployState::Succeeded, reason.into());
        }
        // With no deployment there is no deadline that would end the wait for a node.
        if let Some(causes) = self.placement_failures(index) {
            return (DeployState::Failed, format!("{causes}; Nomad keeps trying"));
        }
        self.state_of_allocations(job)
    }

    fn state_of_allocations(&self, job: &Job) -> (DeployState, String) {
        let wanted = self.allocations.iter().filter(|it| it.is_wanted());
        let (own, old): (Vec<&Allocation>, Vec<&Allocation>) =
            wanted.partition(|it| it.job_version == job.version);
        let count = |status: &str| own.iter().filter(|it| it.client_status == status).count();
        if count("failed") > 0 {
            return (DeployState::Failed, "an allocation has failed".into());
        }
        let is_batch = job.r#type.ends_with("batch");
        let outdated = old.iter().filter(|it| !it.has_ended()).count();
        // Nomad does not run a finished batch job again if its tasks are the same.
        let has_run = is_batch && !old.is_empty();
        if own.is_empty() && outdated == 0 && job.wants_allocations() && !has_run {
            let reason = "Nomad placed no allocation; check the job's datacenters and constraints";
            return (DeployState::Failed, reason.into());
        }
        let goal = if is_batch { "complete" } else { "running" };
        let (done, all) = (count(goal), own.len() + outdated);
        let reason =
            format!("the job has no deployment, and {done} of {all} allocations are {goal}");
        if done < all {
            return (DeployState::Running, reason);
        }
        (DeployState::Succeeded, reason)
    }

    /// Says why allocations of the version fit on no node, while an evaluation is blocked by that.
    fn placement_failures(&self, index: u64) -> Option<String> {
        self.evaluations_since(index)
            .find(|it| it.status == "blocked")?;
        let failed = self
            .evaluations_since(index)
            .filter(|it| !it.unplaced.is_empty());
        let groups = failed.max_by_key(|it| it.modify_index)?.unplaced.iter();
        let causes =
            groups.map(|(name, it)| format!("group {name:?} cannot be placed: {}", it.causes()));
        Some(Vec::from_iter(causes).join("; "))
    }
}

/// The state of a version that `job` has taken the place of.
fn replaced_by(job: &Job) -> (DeployState, String) {
    if job.stop {
        return (DeployState::Failed, "the job was stopped".into());
    }
    let reason = format!(
        "the newer version {} was run before it was done",
        job.version
    );
    (DeployState::Superseded, reason)
}
