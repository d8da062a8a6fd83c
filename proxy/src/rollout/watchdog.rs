//! Stops a clearly bad candidate at once.
//!
//! Every replica runs the watchdog, so a stop waits for no leader. The replica first sets the
//! candidate's share to 0 in its own table, and then stores the failure for the others to follow.

use std::time::Duration;

use tagway_config::{Phase, Policy};
use tagway_discovery::{PolicyKeys, WriteError};
use tokio::time::sleep;

use super::judge::find_regression;
use super::{Rollouts, StepCounts};
use crate::clock::unix_millis;
use crate::control::Service;

/// At 10,000 requests a second and a share of 5%, the candidate gets ten requests between two
/// checks.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const WRITE_RETRY_INTERVAL: Duration = Duration::from_millis(500);

impl Rollouts {
    /// Checks every live rollout, and stores each failure. It never returns.
    pub(super) async fn watchdog(&self) {
        let check = async {
            loop {
                self.until_any(|service| service.rollout_run.is_some())
                    .await;
                for service in self.services() {
                    self.stop_if_regressed(&service, &self.step_counts(&service));
                }
                sleep(CHECK_INTERVAL).await;
            }
        };
        // Storing is a loop of its own, so that a store that hangs does not hold up the checks.
        let store = async {
            loop {
                self.until_any(|service| unstored_failure(service).is_some())
                    .await;
                for service in self.services() {
                    self.store_failure(&service).await;
                }
                sleep(WRITE_RETRY_INTERVAL).await;
            }
        };
        tokio::join!(check, store);
    }

    /// Takes the candidate's traffic away on this replica if the counts show a regression.
    pub(super) fn stop_if_regressed(&self, service: &Service, step_counts: &[StepCounts]) {
        if let Some((rollout, rollout_run)) = service
            .policy
            .rollout
            .as_ref()
            .zip(service.rollout_run.as_ref())
            && rollout_run.stop_reason.get().is_none()
            && let Some(reason) = find_regression(step_counts, &rollout.plan.tolerance)
        {
            tracing::warn!(service = ?service.name, reason, "rollout stopped");
            rollout_run.stop_reason.set(reason).ok();
            self.refresh.send(service.name.clone()).ok();
        }
    }

    /// Stores the rollout as failed, unless it has ended or been replaced meanwhile.
    async fn store_failure(&self, service: &Service) {
        let Some((run, reason)) = unstored_failure(service) else {
            return;
        };
        let fail = |stored: &Policy, _: &mut PolicyKeys| {
            let rollout = stored
                .rollout
                .as_ref()
                .filter(|it| it.run == run && it.is_live());
            Ok(rollout
                .ok_or("it has ended")?
                .moved(Phase::Failed, reason, unix_millis()))
        };
        if let Err(WriteError::Store(cause)) = self.update(service, fail).await {
            tracing::debug!(service = ?service.name, cause, "only this replica has stopped the rollout");
        }
    }
}

/// The run's id and the reason, if this replica has stopped a rollout that is still stored as live.
fn unstored_failure(service: &Service) -> Option<(u64, &str)> {
    let rollout = service.policy.rollout.as_ref().filter(|it| it.is_live())?;
    Some((rollout.run, service.stop_reason()?))
}
