//! Runs one of an instance's HTTP or TCP checks at its interval.
//!
//! Each check is a task, which has its source publish the service again when the result changes.

use std::net::SocketAddr;

use tagway_config::{Address, Check, Probe};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;

use crate::model::FailingCheck;
use crate::sources::prober::Prober;

/// A probe's result. The error says why it fails.
pub(super) type Outcome = Result<(), String>;

/// The instance that a check probes.
pub(super) struct CheckedInstance {
    /// The service and the id are for the log.
    pub service: String,
    pub id: String,
    pub address: Address,
    /// The addresses of the host, if its source has resolved it.
    pub sockets: Option<Vec<SocketAddr>>,
}

/// Probes at once and then at each interval, until dropped.
#[derive(Debug)]
pub(super) struct RunningCheck {
    pub check: Check,
    outcome: watch::Receiver<Option<Outcome>>,
    _task: AbortOnDropHandle<()>,
}

impl RunningCheck {
    pub fn start(
        prober: &Prober,
        instance: CheckedInstance,
        check: &Check,
        outcome: Option<Outcome>,
        on_change: impl Fn() + Send + 'static,
    ) -> Self {
        let (results, outcome) = watch::channel(outcome);
        let task = run(prober.clone(), instance, check.clone(), results, on_change);
        Self {
            check: check.clone(),
            outcome,
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }

    /// `None` until the first probe has answered.
    pub fn outcome(&self) -> Option<Outcome> {
        self.outcome.borrow().clone()
    }

    /// `None` while the check passes. A check that has yet to run does not.
    pub fn failure(&self) -> Option<FailingCheck> {
        let cause = match self.outcome() {
            Some(outcome) => outcome.err()?,
            None => "it has yet to run".to_owned(),
        };
        let name = match &self.check.probe {
            Probe::Http(path) => format!("http {path}"),
            Probe::Tcp => "tcp".to_owned(),
        };
        Some(FailingCheck::new(&name, &cause))
    }

    /// Waits for the first probe's result, or until the check is dropped.
    pub fn first_result(&self) -> impl Future<Output = ()> + use<> {
        let mut outcome = self.outcome.clone();
        async move { drop(outcome.wait_for(Option::is_some).await) }
    }
}

async fn run(
    prober: Prober,
    checked: CheckedInstance,
    check: Check,
    results: watch::Sender<Option<Outcome>>,
    on_change: impl Fn(),
) {
    let (service, instance) = (&checked.service, &checked.id);
    let mut ticks = interval(check.interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        let sockets = checked.sockets.as_deref();
        let outcome = prober.probe_at(&checked.address, sockets, &check).await;
        let before = results.send_replace(Some(outcome.clone()));
        if before.as_ref().map(Result::is_ok) != Some(outcome.is_ok()) {
            match &outcome {
                Ok(()) => tracing::info!(service, instance, "a check passes"),
                Err(cause) => tracing::warn!(service, instance, cause, "a check fails"),
            }
        }
        if before != Some(outcome) {
            on_change();
        }
    }
}
