//! The one replica that moves rollouts on. The lock only spares the store and Nomad a crowd:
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

use super::course::{self, Facts, Next};
use super::{Rollouts, now};
use crate::control::{Service, candidates, mark};

const LOCK: &str = "leader";
const BID_PAUSE: Duration = Duration::from_secs(1);
const ROUND_PAUSE: Duration = Duration::from_millis(500);

impl Rollouts {
    /// It bids only while there is work, so that those who use no rollouts need no right to locks.
    pub(super) async fn seek_the_lead(&self, leaving: &CancellationToken) {
        while !leaving.is_cancelled() {
            if !self.has_work() {
                self.report("lock", None, Ok(()));
                self.until_any(|service| self.has_work_for(service)).await;
                continue;
            }
            let bid = OptionFuture::from(self.shared.as_ref().map(|it| it.try_lock(LOCK))).await;
            let failure = bid.as_ref().and_then(|bid| bid.as_ref().err());
            let explain =
                |cause| format!("no replica can lead the rollouts, so their shares hold: {cause}");
            self.report(
                "lock",
                None,
                failure.map_or(Ok(()), |cause| Err(explain(cause))),
            );
            match bid {
                None => self.lead(None, leaving).await,
                Some(Ok(Some(lock))) => {
                    self.lead(Some(&lock), leaving).await;
                    lock.release().await;
                }
                Some(_) => sleep(BID_PAUSE).await,
            }
        }
    }

    fn has_work(&self) -> bool {
        self.services().iter().any(|it| self.has_work_for(it))
    }

    fn has_work_for(&self, service: &Service) -> bool {
        course::needs_leader(service) || self.has_news(service)
    }

    async fn lead(&self, lock: Option<&Lock>, leaving: &CancellationToken) {
        tracing::info!("leading the rollouts");
        self.leads.store(true, Ordering::Relaxed);
        let mut reported = BTreeSet::new();
        let rounds = async {
            while self.has_work() {
                let services = self.services();
                for service in &services {
                    let outcome = self.advance(service, &services).await;
                    reported.insert(service.name.clone());
                    self.report("step", Some(&service.name), outcome);
                }
                sleep(ROUND_PAUSE).await;
            }
        };
        tokio::select! {
            () = rounds => {}
            () = self.announce() => {}
            () = leaving.cancelled() => {}
            Some(()) = OptionFuture::from(lock.map(Lock::lost)) => tracing::warn!("lost the lead of the rollouts"),
        }
        self.leads.store(false, Ordering::Relaxed);
        for service in &reported {
            self.report("step", Some(service), Ok(()));
            self.report("webhook", Some(service), Ok(()));
        }
    }

    async fn advance(&self, service: &Service, all: &[Arc<Service>]) -> Result<(), String> {
        if !course::needs_leader(service) {
            return Ok(());
        }
        let deployment = self.deployment(service).await?;
        let lags = |other: &&Arc<Service>| {
            other.name != service.name && deployment.iter().any(|it| course::lags(other, it))
        };
        // No step may pass on counts that have not been judged.
        let periods = self.periods(service);
        self.judge(service, &periods);
        let next = course::next(&Facts {
            service,
            deployment: deployment.as_ref(),
            laggards: all.iter().filter(lags).map(|it| &*it.name).collect(),
            periods: &periods,
            now: now(),
        });
        let written = match &next {
            Next::Wait => None,
            Next::Become(rollout) => self.replace(service, rollout, false).await?,
            Next::RotateColors(rollout) => self.replace(service, rollout, true).await?,
            Next::PromoteDeployment(rollout) | Next::FailDeployment(rollout) => {
                let (Some(nomad), Some(deployment), Some(before)) =
                    (&self.nomad, &deployment, &service.policy.rollout)
                else {
                    return Ok(());
                };
                // Our view may lag, so the store first confirms that this is still wanted.
                if self.replace(service, before, false).await?.is_none() {
                    return Ok(());
                }
                let told = match next {
                    Next::PromoteDeployment(_) => nomad.promote(deployment).await,
                    _ => nomad.fail(deployment).await,
                };
                told.map_err(|cause| format!("Nomad cannot be given the verdict: {cause}"))?;
                self.replace(service, rollout, false).await?
            }
        };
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

    async fn deployment(&self, service: &Service) -> Result<Option<Deployment>, String> {
        let rollout = course::unfinished(service);
        let placed = candidates(&service.members, None)
            .filter(|member| member.instance.placement == Placement::Canary)
            .filter(|member| rollout.is_none_or(|it| it.members.contains(&mark(member))))
            .find_map(|member| member.instance.allocation())
            .filter(|_| rollout.is_none_or(|it| it.colors.is_none()));
        let found = match (
            &self.nomad,
            rollout.and_then(|it| it.deployment.as_ref()),
            placed,
        ) {
            (Some(nomad), Some((id, namespace)), _) => nomad.deployment(id, namespace).await,
            (Some(nomad), None, Some(allocation)) => nomad.deployment_of(allocation).await,
            (None, Some(_), _) => Err("this replica was started without --nomad".into()),
            _ => Ok(None),
        };
        found.map_err(|cause| {
            format!("the rollout holds, since its deployment cannot be read: {cause}")
        })
    }

    /// `None` if the stored rollout is no longer the one that `next` follows from.
    async fn replace<'r>(
        &self,
        service: &Service,
        next: &'r Rollout,
        rotate: bool,
    ) -> Result<Option<&'r Rollout>, String> {
        let replace = |stored: &Policy, keys: &mut PolicyKeys| {
            if (&stored.rollout, &stored.colors)
                != (&service.policy.rollout, &service.policy.colors)
            {
                return Err("it has changed".into());
            }
            if rotate {
                stored.promote(keys)?;
            }
            Ok(next.clone())
        };
        match self.update(service, replace).await {
            Ok(_) => Ok(Some(next)),
            Err(WriteError::Refused(_)) => Ok(None),
            Err(cause) => Err(format!(
                "the rollout holds, since its state cannot be stored: {cause}"
            )),
        }
    }
}
