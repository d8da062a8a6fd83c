//! A rollout gives a candidate a rising share of a service's traffic, and fails it if it does
//! clearly worse than the baseline.
//!
//! The state is one key of the service's policy, and every change to that is a check-and-set. Every
//! replica shares its [`counts`] and runs a [`watchdog`], which stops a candidate in which the
//! [`judge`] finds a regression. One replica is the [`leader`]: it carries out what the
//! [`state_machine`] decides, and calls the [`webhook`]. Operators step in through [`commands`].

mod commands;
mod counts;
mod deduper;
mod judge;
mod leader;
mod state_machine;
#[cfg(test)]
mod tests;
mod view;
mod watchdog;
mod webhook;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tagway_config::{Colors, NamedToken, Phase, Policy, Problem, Rollout, Split};
use tagway_discovery::{Nomad, NomadJobs, PolicyKeys, ProblemReporter, SharedStore, WriteError};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub use commands::Command;
use counts::{PeerRecords, StepCounts};
pub use deduper::EventDeduper;
pub use state_machine::has_untried_canary;
pub use view::{RolloutView, SideView};

use crate::audit::{AuditEntry, AuditTrail};
use crate::control::{PolicyChange, PolicyStore, Service, SnapshotStore};

/// This replica's part in the rollouts of all services. The other files of this folder add its
/// methods.
pub struct Rollouts {
    snapshots: Arc<SnapshotStore>,
    policy: PolicyStore,
    /// Holds the leader's lock and the counts. `None` if policy is local, so that there is one
    /// replica.
    shared: Option<SharedStore>,
    nomad: Option<Nomad>,
    audit: Arc<AuditTrail>,
    problems: ProblemReporter,
    /// Asks the reconciler to compile a service again.
    refresh: mpsc::UnboundedSender<Arc<str>>,
    peers: PeerRecords,
    is_leader: AtomicBool,
}

/// Fails if the rollout's key cannot be parsed. Errors in the policy's other keys do not count.
fn check_rollout_key(keys: &PolicyKeys, colors: &Colors) -> Result<(), String> {
    let mut only_rollout = keys.clone();
    only_rollout.retain(|key, _| key == Rollout::KEY);
    let (_, mut errors) = Policy::read(&only_rollout, &Policy::default(), colors);
    errors.pop().map_or(Ok(()), Err)
}

impl Rollouts {
    pub fn new(
        snapshots: Arc<SnapshotStore>,
        policy: PolicyStore,
        nomad: Option<Nomad>,
        audit: Arc<AuditTrail>,
        problems: ProblemReporter,
        refresh: mpsc::UnboundedSender<Arc<str>>,
    ) -> Self {
        // The records go beside the policy and not under it, where each write would wake every
        // replica's watch.
        let prefix = match snapshots.load().config.startup.kv_prefix.trim_matches('/') {
            "" => "tagway-rollouts".to_owned(),
            folder => format!("{folder}-rollouts"),
        };
        Self {
            shared: policy.shared_store(&prefix),
            snapshots,
            policy,
            nomad,
            audit,
            problems,
            refresh,
            peers: PeerRecords::default(),
            is_leader: AtomicBool::new(false),
        }
    }

    /// Runs the watchdog, the sharing of counts and the election. Once `shutdown` is cancelled,
    /// this replica gives up the lead, and the other two go on.
    pub async fn run(self: Arc<Self>, shutdown: CancellationToken) {
        self.snapshots.loaded().await;
        tokio::join!(
            self.watchdog(),
            self.share_counts(),
            self.run_election(&shutdown)
        );
    }

    /// `None` if this replica runs without `--nomad`.
    pub fn nomad_jobs(&self) -> Option<&NomadJobs> {
        self.nomad.as_ref().map(Nomad::jobs)
    }

    /// Whether this replica is the leader.
    pub fn leads(&self) -> bool {
        self.is_leader.load(Ordering::Relaxed)
    }

    /// The services that have had a rollout, or are due for one.
    fn services(&self) -> Vec<Arc<Service>> {
        let snapshot = self.snapshots.load();
        let names = snapshot.with_rollout.iter();
        let services = names.filter_map(|name| snapshot.services.get(name));
        services.cloned().collect()
    }

    /// Waits until `wanted` is true of any of [`Self::services`].
    async fn until_any(&self, wanted: impl Fn(&Service) -> bool) {
        let holds = || self.services().iter().any(|service| wanted(service));
        self.snapshots.until(holds).await;
    }

    /// Stores a change that tagway has decided on, and adds its verdict, if any, to the audit trail.
    /// Only one replica's check-and-set can make the change, so the verdict is recorded once.
    async fn update(
        &self,
        service: &Service,
        edit: impl Fn(&Policy, &mut PolicyKeys) -> Result<Rollout, String> + Send + Sync,
    ) -> Result<(), WriteError> {
        let change = self.store(service, edit).await?;
        let colors = self.snapshots.load().config.routing.known.colors.clone();
        let [old, new] = [&change.old, &change.new]
            .map(|keys| Policy::read(keys, &service.policy, &colors).0.rollout);
        let verdict =
            |new| AuditEntry::verdict(&service.name, old.as_ref(), new, NamedToken::TAGWAY);
        if let Some(verdict) = new.as_ref().and_then(verdict) {
            self.audit.add(verdict);
        }
        Ok(())
    }

    /// Stores the rollout that `edit` returns, with check-and-set. `edit` gets the stored policy,
    /// and may change other keys too.
    async fn store(
        &self,
        service: &Service,
        edit: impl Fn(&Policy, &mut PolicyKeys) -> Result<Rollout, String> + Send + Sync,
    ) -> Result<PolicyChange, WriteError> {
        let colors = self.snapshots.load().config.routing.known.colors.clone();
        let evidence = counts::evidence(&self.step_counts(service));
        let edit_keys = |keys: &mut PolicyKeys| {
            // A key that cannot be parsed is not overwritten, since it may be a newer tagway's
            // record of a failure.
            check_rollout_key(keys, &colors)?;
            let (stored, _) = Policy::read(keys, &service.policy, &colors);
            let mut next = edit(&stored, keys)?;
            if next.colors.is_some() && next.phase == Phase::Failed && !next.settled {
                // The split goes, or else the failed color would get its old share back.
                keys.remove(Split::KEY);
            }
            // The evidence is stored at each change of step or phase, so it outlasts the counters.
            let progress = |it: &Rollout| (it.run, it.phase, it.step);
            let is_counted = service.rollout_run.iter().any(|run| run.id == next.run);
            if is_counted && stored.rollout.as_ref().map(progress) != Some(progress(&next)) {
                next.evidence = evidence;
            }
            keys.insert(Rollout::KEY.into(), next.to_string());
            Ok(())
        };
        self.policy.update(&service.name, edit_keys).await
    }

    /// Lists an `Err` as a problem under `key`. An `Ok` withdraws that problem.
    fn report(&self, key: &str, service: Option<&str>, outcome: Result<(), String>) {
        let problem = outcome.err().map(|cause| match service {
            Some(service) => Problem::new("rollout", cause).in_service(service),
            None => Problem::new("rollout", cause),
        });
        let key = format!("rollout {key} {}", service.unwrap_or_default());
        self.problems.set(&key, problem);
    }
}
