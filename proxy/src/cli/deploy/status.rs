//! What one poll has shown of a deploy, and what follows from it. Nothing here does I/O.
//!
//! Nomad's side gives the verdict. tagway's side adds the rollouts' evidence, and what serves.

use std::collections::BTreeMap;

use serde::Serialize;
use tagway_discovery::{AllocationProgress, DeployProgress, DeployState};

use crate::admin::views::{InstanceView, ServiceView};
use crate::rollout::RolloutView;

/// A deploy, as Nomad and tagway showed it last.
#[derive(Default)]
pub struct DeployStatus {
    pub progress: DeployProgress,
    /// Those of the job's services that tagway knows. Empty while tagway cannot be read.
    pub services: Vec<ServiceView>,
    /// The rollouts of this deploy, by service. No earlier deploy's rollout gets in here.
    pub rollouts: BTreeMap<String, RolloutView>,
}

/// How a wait ended.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Succeeded,
    Failed,
    Superseded,
    /// The wait ended before the deploy did.
    Unknown,
}

/// The instances of one pool and job version that serve.
#[derive(Serialize)]
pub struct Serving {
    pub service: String,
    pub pool: String,
    /// The whole pool's share of the traffic.
    pub percent: f64,
    pub job_version: Option<u64>,
    pub instances: usize,
}

/// The start of an id, as Nomad's commands show it.
pub fn short(id: &str) -> &str {
    id.get(..8).unwrap_or(id)
}

impl DeployStatus {
    pub fn set_services(&mut self, services: Vec<ServiceView>) {
        for service in &services {
            if let Some(rollout) = &service.rollout
                && self.is_own(service, rollout)
            {
                self.rollouts.insert(service.name.clone(), rollout.clone());
            }
        }
        self.services = services;
    }

    fn is_own(&self, service: &ServiceView, rollout: &RolloutView) -> bool {
        if rollout.deployment.is_some() {
            return rollout.deployment == self.progress.target.deployment;
        }
        // A proxy without `--nomad` names no deployment, so the candidate's instances must tell.
        let known = self.rollouts.get(&service.name);
        let pools = service.pools.iter();
        let mut candidates = pools
            .filter(|pool| pool.name.ends_with(&rollout.candidate.name))
            .flat_map(|pool| &pool.instances)
            .filter_map(|instance| self.allocation_of(instance));
        known.is_some_and(|known| known.started == rollout.started)
            || (rollout.live && candidates.any(|it| it.canary && self.is_new(it)))
    }

    fn allocation_of(&self, instance: &InstanceView) -> Option<&AllocationProgress> {
        let mut allocations = self.progress.allocations.iter();
        allocations.find(|it| short(&it.id) == instance.short_id)
    }

    /// Whether the allocation is of the version that is being deployed.
    pub fn is_new(&self, allocation: &AllocationProgress) -> bool {
        Some(allocation.version) == self.progress.version
    }

    /// Names the deploy, as in `shop version 4 (deployment 8f3c21aa)`.
    pub fn title(&self) -> String {
        let mut title = self.progress.target.job.clone();
        title.extend(self.progress.version.map(|it| format!(" version {it}")));
        let deployment = self.progress.target.deployment.as_deref();
        title.extend(deployment.map(|id| format!(" (deployment {})", short(id))));
        title
    }

    /// The verdict and its reason, if the deploy has one.
    pub fn verdict(&self) -> Option<(Verdict, String)> {
        let DeployProgress { state, reason, .. } = &self.progress;
        let failed = self.rollouts.values().filter(|it| it.phase == "failed");
        // One service's failure fails the others too, so the cause is the one that failed first.
        if let Some(first) = failed.max_by(|a, b| a.seconds.total_cmp(&b.seconds)) {
            let mut text = format!("the rollout of {} failed: {}", first.service, first.reason);
            if !state.is_over() {
                text += &format!("; to end it in Nomad, run `{}`", self.nomad_command("fail"));
            } else if !first.reason.ends_with(reason) {
                text += &format!("; Nomad says: {reason}");
            }
            return Some((Verdict::Failed, self.with_fault(&text)));
        }
        match state {
            DeployState::Succeeded => Some((Verdict::Succeeded, reason.clone())),
            DeployState::Superseded => Some((Verdict::Superseded, reason.clone())),
            DeployState::Failed => Some((Verdict::Failed, self.with_fault(reason))),
            _ => None,
        }
    }

    /// Adds what went wrong in a task of the new version, if anything did.
    fn with_fault(&self, reason: &str) -> String {
        let allocations = self.progress.allocations.iter();
        let mut new = allocations.filter(|it| self.is_new(it));
        match new.find_map(|it| Some((short(&it.id), it.fault.as_ref()?))) {
            Some((id, fault)) => format!("{reason}; allocation {id}, {fault}"),
            None => reason.to_owned(),
        }
    }

    /// Whether Nomad and tagway have both acted on the verdict, so that what serves will stay.
    pub fn has_settled(&self) -> bool {
        if !self.progress.state.is_over() || self.rollouts.values().any(|it| it.live) {
            return false;
        }
        if self.progress.state != DeployState::Succeeded {
            return true;
        }
        let pools = self.services.iter().flat_map(|service| &service.pools);
        pools.flat_map(|pool| &pool.instances).all(|instance| {
            let allocation = self.allocation_of(instance);
            allocation.is_none_or(|it| instance.serving == it.runs || instance.drained)
        })
    }

    /// What the deploy is doing, with the command that moves it on if it waits for a person.
    pub fn summary(&self) -> String {
        let reason = &self.progress.reason;
        let with_service = |wanted: fn(&RolloutView) -> bool| {
            let found = self.rollouts.values().find(|it| wanted(it));
            found.map(|it| it.service.as_str())
        };
        let promote = self.nomad_command("promote");
        match self.progress.state {
            DeployState::Paused => {
                let resume = self.nomad_command("resume");
                format!("it is paused in Nomad, and waits for `{resume}`")
            }
            DeployState::AwaitsPromotion => {
                if let Some(service) = with_service(|it| it.phase == "paused") {
                    format!("it is paused, and waits for `tagway rollout resume {service}`")
                } else if let Some(service) = with_service(|it| it.held && it.deployment.is_some())
                {
                    format!("it has passed, and waits for `tagway rollout promote {service}`")
                } else if with_service(|it| it.held).is_some() {
                    format!("it has passed, and waits for `{promote}`, as tagway lacks --nomad")
                } else if !self.rollouts.is_empty() {
                    format!("{reason}, and tagway is judging them")
                } else if self.progress.has_rollout_tag {
                    format!(
                        "{reason}, and wait for their rollout; if none begins, see `tagway problems`"
                    )
                } else {
                    format!(
                        "{reason}, and wait for `{promote}`, as the job has neither tagway.rollout nor auto_promote"
                    )
                }
            }
            _ => reason.clone(),
        }
    }

    /// Says how to follow or end a deploy that goes on.
    pub fn ways_on(&self) -> String {
        let target = &self.progress.target;
        let Some(id) = target.deployment.as_deref().map(short) else {
            let job = format!("{}{}", self.namespace_flag(), target.job);
            return format!("the job goes on in Nomad; see `nomad job status {job}`");
        };
        let follow = match self.progress.services.first() {
            Some(service) => format!("tagway rollout wait {service} --deployment {id}"),
            None => self.nomad_command("status -monitor"),
        };
        let abort = match self
            .rollouts
            .values()
            .find(|it| it.live && it.deployment.is_some())
        {
            Some(rollout) => format!("tagway rollout abort {}", rollout.service),
            None => self.nomad_command("fail"),
        };
        format!("the deployment goes on; follow it with `{follow}`, or abort it with `{abort}`")
    }

    fn nomad_command(&self, verb: &str) -> String {
        let id = self
            .progress
            .target
            .deployment
            .as_deref()
            .unwrap_or_default();
        format!(
            "nomad deployment {verb} {}{}",
            self.namespace_flag(),
            short(id)
        )
    }

    fn namespace_flag(&self) -> String {
        match self.progress.target.namespace.as_str() {
            "default" => String::new(),
            namespace => format!("-namespace={namespace} "),
        }
    }

    /// What tagway sends traffic to.
    pub fn serving(&self) -> Vec<Serving> {
        let mut serving = Vec::new();
        for service in &self.services {
            for pool in service.pools.iter().filter(|pool| pool.percent > 0.0) {
                let mut counts = BTreeMap::new();
                for instance in pool.instances.iter().filter(|it| it.serving) {
                    let version = self.allocation_of(instance).map(|it| it.version);
                    *counts.entry(version.or(instance.job_version)).or_insert(0) += 1;
                }
                serving.extend(counts.into_iter().map(|(job_version, instances)| Serving {
                    service: service.name.clone(),
                    pool: pool.name.clone(),
                    percent: pool.percent,
                    job_version,
                    instances,
                }));
            }
        }
        serving
    }
}
