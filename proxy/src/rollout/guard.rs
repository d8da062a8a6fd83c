//! Stops a clearly bad candidate at once. Every replica does, so that this waits for no leader.

use std::time::Duration;

use tagway_config::{Phase, Policy};
use tagway_discovery::{PolicyKeys, WriteError};
use tokio::time::sleep;

use super::judge::condemn;
use super::{Period, Rollouts, now};
use crate::control::Service;

/// At 10,000 requests a second and a share of 5%, the candidate gets ten between two looks.
const LOOK_PAUSE: Duration = Duration::from_millis(20);
const WRITE_PAUSE: Duration = Duration::from_millis(500);

impl Rollouts {
    pub(super) async fn guard(&self) {
        let look = async {
            loop {
                self.until_any(|service| service.trial.is_some()).await;
                for service in self.services() {
                    self.judge(&service, &self.periods(&service));
                }
                sleep(LOOK_PAUSE).await;
            }
        };
        // Apart from the looking, which a store that hangs must not hold up.
        let tell = async {
            loop {
                self.until_any(|service| untold_failure(service).is_some())
                    .await;
                for service in self.services() {
                    self.tell_failure(&service).await;
                }
                sleep(WRITE_PAUSE).await;
            }
        };
        tokio::join!(look, tell);
    }

    pub(super) fn judge(&self, service: &Service, periods: &[Period]) {
        if let Some((rollout, trial)) = service.policy.rollout.as_ref().zip(service.trial.as_ref())
            && trial.stopped.get().is_none()
            && let Some(reason) = condemn(periods, &rollout.plan.tolerance)
        {
            tracing::warn!(service = ?service.name, reason, "rollout stopped");
            trial.stopped.set(reason).ok();
            self.refresh.send(service.name.clone()).ok();
        }
    }

    async fn tell_failure(&self, service: &Service) {
        let Some((run, reason)) = untold_failure(service) else {
            return;
        };
        let fail = |stored: &Policy, _: &mut PolicyKeys| {
            let rollout = stored
                .rollout
                .as_ref()
                .filter(|it| it.run == run && it.is_live());
            Ok(rollout
                .ok_or("it has ended")?
                .moved(Phase::Failed, reason, now()))
        };
        if let Err(WriteError::Store(cause)) = self.update(service, fail).await {
            tracing::debug!(service = ?service.name, cause, "only this replica has stopped the rollout");
        }
    }
}

fn untold_failure(service: &Service) -> Option<(u64, &str)> {
    let rollout = service.policy.rollout.as_ref().filter(|it| it.is_live())?;
    Some((rollout.run, service.trial.as_ref()?.stopped.get()?))
}
