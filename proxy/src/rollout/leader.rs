//! Elects the one replica that moves rollouts on, and carries out the state machine's transitions.
//!
//! The lock only spares the store and Nomad from a crowd of replicas. Safety does not depend on it:
//! check-and-set is what keeps two leaders from doing anything twice.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::OptionFuture;
use tagway_config::{Policy, Rollout};
use tagway_discovery::{Deployment, Lock, Placement, PolicyKeys, WriteError};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Rollouts;
use super::state_machine::{self, Inputs, Transition};
use crate::clock::unix_millis;
use crate::control::{Service, candidates, fingerprint};

const LOCK_NAME: &str = "leader";
const LOCK_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const ROUND_INTERVAL: Duration = Duration::from_millis(500);

/// Whether a write of the rollout also makes the stage color live.
#[derive(Clone, Copy, PartialEq)]
enum ColorChange {
    Keep,
    Rotate,
}

/// The allocation of a canary that Nomad has placed, and that `rollout` lists if there is one.
/// A rollout of colors has no deployment, so it has no such allocation.
fn canary_allocation<'s>(service: &'s Service, rollout: Option<&Rollout>) -> Option<&'s str> {
    if rollout.is_some_and(|it| it.colors.is_some()) {
        return None;
    }
    candidates(&service.instances, None)
        .filter(|instance| instance.registration.placement == Placement::Canary)
        .filter(|instance| rollout.is_none_or(|it| it.members.contains(&fingerprint(instance))))
        .find_map(|instance| instance.registration.allocation())
}

impl Rollouts {
    /// Tries for the lock, and leads while it has it. A replica tries only while there is work, so
    /// that a cluster with no rollouts needs no right to locks.
    pub(super) async fn run_election(&self, shutdown: &CancellationToken) {
        while !shutdown.is_cancelled() {
            if !self.has_work() {
                self.report("lock", None, Ok(()));
                self.until_any(|service| self.has_work_for(service)).await;
                continue;
            }
            let Some(store) = &self.shared else {
                // With local policy this is the only replica.
                self.lead(None, shutdown).await;
                continue;
            };
            match store.try_lock(LOCK_NAME).await {
                Ok(Some(lock)) => {
                    self.report("lock", None, Ok(()));
                    self.lead(Some(&lock), shutdown).await;
                    lock.release().await;
                }
                Ok(None) => {
                    self.report("lock", None, Ok(()));
                    sleep(LOCK_RETRY_INTERVAL).await;
                }
                Err(cause) => {
                    let message =
                        format!("no replica can lead the rollouts, so their shares hold: {cause}");
                    self.report("lock", None, Err(message));
                    sleep(LOCK_RETRY_INTERVAL).await;
                }
            }
        }
    }
    fn has_work(&self) -> bool {
        self.services().iter().any(|it| self.has_work_for(it))
    }

    fn has_work_for(&self, service: &Service) -> bool {
        state_machine::needs_leader(service) || self.needs_announcement(service)
    }

    /// Advances every rollout in rounds, until the work is done, the lock is lost or shutdown
    /// begins.
    async fn lead(&self, lock: Option<&Lock>, shutdown: &CancellationToken) {
        tracing::info!("leading the rollouts");
        self.is_leader.store(true, Ordering::Relaxed);
        let mut reported = BTreeSet::new();
        let rounds = async {
            while self.has_work() {
                let services = self.services();
                for service in &services {
                    let outcome = self.advance(service, &services).await;
                    reported.insert(service.name.clone());
                    self.report("step", Some(&service.name), outcome);
                }
                sleep(ROUND_INTERVAL).await;
            }
        };
        tokio::select! {
            () = rounds => {}
            () = self.announce() => {}
            () = shutdown.cancelled() => {}
            Some(()) = OptionFuture::from(lock.map(Lock::lost)) => tracing::warn!("lost the lead of the rollouts"),
        }
        self.is_leader.store(false, Ordering::Relaxed);
        for service in &reported {
            self.report("step", Some(service), Ok(()));
            self.report("webhook", Some(service), Ok(()));
        }
    }

    /// Makes the service's next transition, if one is due. `all` are the services that have
    /// rollouts.
    async fn advance(&self, service: &Service, all: &[Arc<Service>]) -> Result<(), String> {
        if !state_machine::needs_leader(service) {
            return Ok(());
        }
        let deployment = self.deployment(service).await?;
        let blocks_promotion = |other: &&Arc<Service>| {
            other.name != service.name
                && deployment
                    .iter()
                    .any(|it| state_machine::blocks_promotion(other, it))
        };
        // No step may pass on counts that have not been judged.
        let step_counts = self.step_counts(service);
        self.stop_if_regressed(service, &step_counts);
        let next = state_machine::next(&Inputs {
            service,
            deployment: deployment.as_ref(),
            blocking_services: all
                .iter()
                .filter(blocks_promotion)
                .map(|it| &*it.name)
                .collect(),
            step_counts: &step_counts,
            now: unix_millis(),
        });
        let written = self.carry_out(service, deployment.as_ref(), &next).await?;
        if let Some(Rollout {
            phase,
            step,
            reason,
            ..
        }) = written
        {
            tracing::info!(service = ?service.name, ?phase, step = step + 1, reason, "rollout");
        }
        Ok(())
    }

    /// Returns the state that was stored, if any was.
    async fn carry_out<'t>(
        &self,
        service: &Service,
        deployment: Option<&Deployment>,
        transition: &'t Transition,
    ) -> Result<Option<&'t Rollout>, String> {
        match transition {
            Transition::Wait => Ok(None),
            Transition::Store(next) => self.replace(service, next, ColorChange::Keep).await,
            Transition::RotateColors(next) => {
                self.replace(service, next, ColorChange::Rotate).await
            }
            Transition::PromoteDeployment(next) | Transition::FailDeployment(next) => {
                let (Some(nomad), Some(deployment), Some(current)) =
                    (&self.nomad, deployment, &service.policy.rollout)
                else {
                    return Ok(None);
                };
                // The snapshot may lag, so a write that changes nothing first confirms the state.
                if self
                    .replace(service, current, ColorChange::Keep)
                    .await?
                    .is_none()
                {
                    return Ok(None);
                }
                let result = match transition {
                    Transition::PromoteDeployment(_) => nomad.promote(deployment).await,
                    _ => nomad.fail(deployment).await,
                };
                result.map_err(|cause| format!("Nomad cannot be given the verdict: {cause}"))?;
                self.replace(service, next, ColorChange::Keep).await
            }
        }
    }

    /// Reads from Nomad the deployment that the rollout names, or else that of the canaries.
    async fn deployment(&self, service: &Service) -> Result<Option<Deployment>, String> {
        let rollout = state_machine::unfinished(service);
        let named = rollout.and_then(|it| it.deployment.as_ref());
        let found = match (&self.nomad, named) {
            (Some(nomad), Some((id, namespace))) => nomad.deployment(id, namespace).await,
            (Some(nomad), None) => match canary_allocation(service, rollout) {
                Some(allocation) => nomad.deployment_of(allocation).await,
                None => Ok(None),
            },
            (None, Some(_)) => Err("this replica was started without --nomad".into()),
            (None, None) => Ok(None),
        };
        found.map_err(|cause| {
            format!("the rollout holds, since its deployment cannot be read: {cause}")
        })
    }

    /// Stores `next`. Returns `None` if the stored rollout or colors are not those that `next` was
    /// derived from.
    async fn replace<'r>(
        &self,
        service: &Service,
        next: &'r Rollout,
        colors: ColorChange,
    ) -> Result<Option<&'r Rollout>, String> {
        let replace = |stored: &Policy, keys: &mut PolicyKeys| {
            if stored.rollout != service.policy.rollout || stored.colors != service.policy.colors {
                return Err("it has changed".into());
            }
            if colors == ColorChange::Rotate {
                stored.promote(keys)?;
            }
            Ok(next.clone())
        };
        match self.update(service, replace).await {
            Ok(()) => Ok(Some(next)),
            Err(WriteError::Refused(_)) => Ok(None),
            Err(cause) => Err(format!(
                "the rollout holds, since its state cannot be stored: {cause}"
            )),
        }
    }
}
