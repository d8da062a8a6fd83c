//! Reports readiness, reloads, status and watchdog pings to systemd (see `sd_notify(3)`).
//!
//! During an upgrade two processes run, and only one may speak for the service. A `Phase` decides
//! which notifications this process sends. Without `NOTIFY_SOCKET`, nothing is sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tagway_config::Config;
use tagway_discovery::Feed;
use tokio::time::sleep;

use super::liveness::Liveness;
use crate::control::SnapshotStore;

const RELOAD_TIMEOUT: Duration = Duration::from_secs(5);
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
const PINGS_PER_TIMEOUT: u32 = 4;
const MAX_STATUS_LEN: usize = 500;

/// The state of the service, as this process has reported it.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Another process speaks for the service: before a takeover, and after a hand-over.
    Silent,
    Starting,
    Ready,
    Reloading,
    Stopping,
}

/// This process's notifications to systemd.
pub struct Systemd {
    snapshots: Arc<SnapshotStore>,
    /// The phase keeps the end of a reload from sending READY before the first table or after a
    /// stop.
    phase: Mutex<Phase>,
    /// How long systemd waits for a ping, if it expects any.
    watchdog: Mutex<Option<Duration>>,
}

impl Systemd {
    /// A successor sends nothing until [`Self::took_over`].
    pub fn new(snapshots: Arc<SnapshotStore>, is_successor: bool) -> Self {
        let phase = if is_successor {
            Phase::Silent
        } else {
            Phase::Starting
        };
        Self {
            snapshots,
            phase: Mutex::new(phase),
            watchdog: Mutex::new(sd_notify::watchdog_enabled().filter(|limit| !limit.is_zero())),
        }
    }

    pub fn watchdog(&self) -> Option<Duration> {
        *self.watchdog.lock()
    }

    /// Makes this process the service's main one. `watchdog` is the old process's timeout, which
    /// applies to this process too.
    pub fn took_over(&self, watchdog: Option<Duration>) {
        let watchdog = self.watchdog().or(watchdog);
        *self.watchdog.lock() = watchdog;
        let main = NotifyState::MainPid(std::process::id());
        self.transition(Phase::Silent, Phase::Starting, &[main]);
    }

    /// Makes the successor the service's main process. `STOPPING=1` is not sent, since systemd
    /// would then stop both processes.
    pub fn handed_over(&self, successor: Option<u32>) {
        let mut phase = self.phase.lock();
        *phase = Phase::Silent;
        if let Some(pid) = successor {
            notify(&[NotifyState::MainPid(pid)]);
        }
    }

    /// Pings the watchdog after each liveness check, so that systemd restarts a process that is
    /// stuck.
    pub async fn ping_watchdog(self: Arc<Self>, liveness: Liveness) {
        let Some(limit) = self.watchdog() else {
            return;
        };
        while liveness.check().await {
            self.notify_unless(&[Phase::Silent], NotifyState::Watchdog);
            sleep(limit / PINGS_PER_TIMEOUT).await;
        }
    }

    /// Keeps the line that `systemctl status` shows up to date.
    pub async fn report_status(self: Arc<Self>, feed: Feed) {
        let mut reported = String::new();
        loop {
            sleep(STATUS_INTERVAL).await;
            let status = status(&self.snapshots, &feed);
            let quiet = [Phase::Silent, Phase::Stopping];
            if status != reported && self.notify_unless(&quiet, NotifyState::Status(&status)) {
                reported = status;
            }
        }
    }

    pub async fn announce_ready(self: Arc<Self>) {
        self.snapshots.loaded().await;
        self.transition(Phase::Starting, Phase::Ready, &[NotifyState::Ready]);
    }

    /// Reports that a reload has begun. If this returns true, [`Self::reloaded`] must follow.
    pub fn reloading(&self) -> bool {
        let mut message = vec![NotifyState::Reloading];
        message.extend(NotifyState::monotonic_usec_now());
        self.transition(Phase::Ready, Phase::Reloading, &message)
    }

    /// Reports the end of the reload, once requests are routed by `config`.
    pub async fn reloaded(&self, config: &Config) {
        let deadline = Instant::now() + RELOAD_TIMEOUT;
        loop {
            let generation = {
                let snapshot = self.snapshots.load();
                if *snapshot.config == *config {
                    break;
                }
                snapshot.generation
            };
            if !self.snapshots.newer_than(generation, deadline).await {
                break;
            }
        }
        self.transition(Phase::Reloading, Phase::Ready, &[NotifyState::Ready]);
    }

    pub fn stopping(&self) {
        *self.phase.lock() = Phase::Stopping;
        notify(&[NotifyState::Stopping]);
        notify(&[NotifyState::Status("Finishing the requests in flight")]);
    }

    /// Sends `message` unless the phase is one of `quiet`. Returns true if it was sent.
    fn notify_unless(&self, quiet: &[Phase], message: NotifyState) -> bool {
        let phase = self.phase.lock();
        let applies = !quiet.contains(&phase);
        if applies {
            notify(&[message]);
        }
        applies
    }

    /// Moves to `to` and sends `message`, if the phase is `from`. Returns true if it was.
    fn transition(&self, from: Phase, to: Phase, message: &[NotifyState]) -> bool {
        let mut phase = self.phase.lock();
        let applies = *phase == from;
        if applies {
            *phase = to;
            notify(message);
        }
        applies
    }
}

/// Returns one line that says what the process is doing, and what keeps it from being ready or up
/// to date.
pub fn status(snapshots: &SnapshotStore, feed: &Feed) -> String {
    let snapshot = snapshots.load();
    let mut parts = vec![match snapshot.services.len() {
        _ if !snapshot.loaded => "Waiting for the routes to load".to_owned(),
        1 => "Serving 1 service".to_owned(),
        count => format!("Serving {count} services"),
    }];
    for status in feed.sources() {
        let name = status.source.name();
        parts.extend(match (status.failure, status.loaded) {
            (Some((cause, _)), true) => Some(format!("{name}: {cause}")),
            (Some((cause, _)), false) => Some(format!("{name} has no saved catalog: {cause}")),
            (None, false) => Some(format!("{name} is loading")),
            (None, true) => None,
        });
    }
    let problems = feed.problems().into_iter();
    let relevant = problems.filter(|problem| !snapshot.loaded || problem.kind == "state-file");
    parts.extend(relevant.map(|problem| problem.message));
    // A line break in a cause would begin another notification.
    let line = parts.join("; ").replace(char::is_control, " ");
    line.chars().take(MAX_STATUS_LEN).collect()
}

fn notify(message: &[NotifyState]) {
    if let Err(cause) = sd_notify::notify(message) {
        tracing::warn!(%cause, "systemd cannot be notified");
    }
}
