//! Runs one of a registered instance's HTTP or TCP checks at its interval.
//!
//! Each check is a task, which has the registry publish the service again when the result changes.

use tagway_config::{Address, Check};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use super::EntryHandle;
use crate::sources::prober::Prober;

/// Probes at once and then at each interval, until dropped.
#[derive(Debug)]
pub(super) struct RunningCheck {
    pub check: Check,
    passing: watch::Receiver<Option<bool>>,
    _task: AbortOnDropHandle<()>,
}

impl RunningCheck {
    pub fn start(
        prober: &Prober,
        address: &Address,
        check: &Check,
        passing: Option<bool>,
        entry: EntryHandle,
    ) -> Self {
        let (results, passing) = watch::channel(passing);
        let task = run(
            prober.clone(),
            address.clone(),
            check.clone(),
            results,
            entry,
        );
        Self {
            check: check.clone(),
            passing,
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }

    /// `None` until the first probe has answered.
    pub fn passing(&self) -> Option<bool> {
        *self.passing.borrow()
    }

    /// Waits for the first probe's result, or until the check is dropped.
    pub fn first_result(&self) -> impl Future<Output = ()> + use<> {
        let mut passing = self.passing.clone();
        async move { drop(passing.wait_for(Option::is_some).await) }
    }
}

async fn run(
    prober: Prober,
    address: Address,
    check: Check,
    results: watch::Sender<Option<bool>>,
    entry: EntryHandle,
) {
    let (service, instance) = &entry.key;
    let mut ticks = interval(check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let outcome = prober.probe(&address, &check).await;
        let passing = Some(outcome.is_ok());
        if results.send_replace(passing) != passing {
            match outcome {
                Ok(()) => tracing::info!(service, instance, "a check passes"),
                Err(cause) => tracing::warn!(service, instance, cause, "a check fails"),
            }
            entry.health_changed();
        }
    }
}
