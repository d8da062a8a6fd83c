//! Rollouts: a candidate gets a rising share of the traffic, and is judged against the baseline.
//!
//! The state is a key of the service's policy, and every change of it is a check-and-set. Every
//! replica shares its [`counts`], and its [`guard`] fails a candidate that the [`judge`] condemns.
//! The one [`leader`] does the rest of what the [`course`] asks for, and people give [`commands`].

mod commands;
mod counts;
mod course;
mod guard;
mod judge;
mod leader;
#[cfg(test)]
mod tests;
mod told;
mod view;
mod webhook;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tagway_config::{Phase, Policy, Problem, Rollout, Split};
use tagway_discovery::{Feed, Nomad, PolicyKeys, SharedStore, WriteError};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use commands::Command;
use counts::{Peers, Period};
pub use told::Told;
pub use view::{RolloutView, SideView};

use crate::clock::unix_millis as now;
use crate::control::{PolicyStore, Service, SnapshotStore};

pub struct Rollouts {
    snapshots: Arc<SnapshotStore>,
    policy: PolicyStore,
    /// For the leader's lock and the counts. `None` where policy is local, so there is one replica.
    shared: Option<SharedStore>,
    nomad: Option<Nomad>,
    feed: Feed,
    /// Has a service's shares worked out again.
    refresh: mpsc::UnboundedSender<Arc<str>>,
    peers: Peers,
    leads: AtomicBool,
}

impl Rollouts {
    pub fn new(
        snapshots: Arc<SnapshotStore>,
        policy: PolicyStore,
        nomad: Option<Nomad>,
        feed: Feed,
        refresh: mpsc::UnboundedSender<Arc<str>>,
    ) -> Self {
        // Beside the policy and not under it, where each write would wake every replica's watch.
        let prefix = match snapshots.load().config.startup.kv_prefix.trim_matches('/') {
            "" => "tagway-rollouts".to_owned(),
            folder => format!("{folder}-rollouts"),
        };
        Self {
            shared: policy.shared_store(&prefix),
            snapshots,
            policy,
            nomad,
            feed,
            refresh,
            peers: Peers::default(),
            leads: AtomicBool::new(false),
        }
    }

    /// Once `leaving` is cancelled it hands the lead on, and goes on guarding.
    pub async fn run(self: Arc<Self>, leaving: CancellationToken) {
        self.snapshots.loaded().await;
        tokio::join!(
            self.guard(),
            self.share_counts(),
            self.seek_the_lead(&leaving)
        );
    }

    pub fn leads(&self) -> bool {
        self.leads.load(Ordering::Relaxed)
    }

    /// Those that have had a rollout, or are due for one.
    fn services(&self) -> Vec<Arc<Service>> {
        let snapshot = self.snapshots.load();
        let names = snapshot.with_rollout.iter();
        let services = names.filter_map(|name| snapshot.services.get(name));
        services.cloned().collect()
    }

    /// Waits until `wanted` holds for one of them.
    async fn until_any(&self, wanted: impl Fn(&Service) -> bool) {
        let holds = || self.services().iter().any(|service| wanted(service));
        self.snapshots.until(holds).await;
    }

    /// Stores what `edit` makes of the stored policy's rollout. It may change other keys too.
    async fn update(
        &self,
        service: &Service,
        edit: impl Fn(&Policy, &mut PolicyKeys) -> Result<Rollout, String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        let colors = self.snapshots.load().config.routing.known.colors.clone();
        let evidence = counts::evidence(&self.periods(service));
        let edit_keys = |keys: &mut PolicyKeys| {
            let (stored, faults) = Policy::read(keys, &service.policy, &colors);
            // It may be a newer tagway's record of a failure.
            if let Some(fault) = faults.into_iter().find(|it| it.starts_with(Rollout::KEY)) {
                return Err(fault);
            }
            let mut next = edit(&stored, keys)?;
            if next.colors.is_some() && next.phase == Phase::Failed && !next.settled {
                // Or the failed color would get its old share back.
                keys.remove(Split::KEY);
            }
            let place = |it: &Rollout| (it.run, it.phase, it.step);
            let is_counted = service.trial.iter().any(|trial| trial.run == next.run);
            if is_counted && stored.rollout.as_ref().map(place) != Some(place(&next)) {
                next.evidence = evidence;
            }
            keys.insert(Rollout::KEY.into(), next.to_string());
            Ok(())
        };
        self.policy.update(&service.name, edit_keys).await
    }

    /// Lists what keeps rollouts from going on, or with `Ok` withdraws that.
    fn report(&self, key: &str, service: Option<&str>, outcome: Result<(), String>) {
        let problem = outcome.err().map(|cause| match service {
            Some(service) => Problem::new("rollout", cause).in_service(service),
            None => Problem::new("rollout", cause),
        });
        let key = format!("rollout {key} {}", service.unwrap_or_default());
        self.feed.set_problem(&key, problem);
    }
}
