//! Tells systemd how the process is doing. Without `NOTIFY_SOCKET` nothing is sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tagway_config::Config;
use tagway_discovery::Feed;
use tokio::time::sleep;

use super::liveness::Liveness;
use crate::control::SnapshotStore;

const WAIT_FOR_NEW_TABLE: Duration = Duration::from_secs(5);
const STATUS_STEP: Duration = Duration::from_secs(1);
const PINGS_PER_TIMEOUT: u32 = 4;
const MAX_STATUS_LEN: usize = 500;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Another process speaks for the service: before a takeover, and after a hand-over.
    Silent,
    Starting,
    Ready,
    Reloading,
    Stopping,
}

pub struct Systemd {
    snapshots: Arc<SnapshotStore>,
    /// The end of a reload says READY, which is untrue before the first table or after a stop.
    phase: Mutex<Phase>,
    /// How long systemd waits for a ping, if it expects any.
    watchdog: Mutex<Option<Duration>>,
}

impl Systemd {
    /// A successor says nothing until `took_over`.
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

    /// `watchdog` is the old process's, and holds for this one too.
    pub fn took_over(&self, watchdog: Option<Duration>) {
        let watchdog = self.watchdog().or(watchdog);
        *self.watchdog.lock() = watchdog;
        let main = NotifyState::MainPid(std::process::id());
        self.advance(Phase::Silent, Phase::Starting, &[main]);
    }

    /// Has systemd follow the successor. `STOPPING=1` would have it stop both processes.
    pub fn handed_over(&self, successor: Option<u32>) {
        let mut phase = self.phase.lock();
        *phase = Phase::Silent;
        if let Some(pid) = successor {
            notify(&[NotifyState::MainPid(pid)]);
        }
    }

    /// Pings only after each proof of life, so that systemd restarts a process that is stuck.
    pub async fn feed_watchdog(self: Arc<Self>, liveness: Liveness) {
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
            sleep(STATUS_STEP).await;
            let status = status(&self.snapshots, &feed);
            let quiet = [Phase::Silent, Phase::Stopping];
            if status != reported && self.notify_unless(&quiet, NotifyState::Status(&status)) {
                reported = status;
            }
        }
    }

    pub async fn announce_ready(self: Arc<Self>) {
        self.snapshots.loaded().await;
        self.advance(Phase::Starting, Phase::Ready, &[NotifyState::Ready]);
    }

    /// Whether it was announced, so that `reloaded` must follow.
    pub fn reloading(&self) -> bool {
        let mut message = vec![NotifyState::Reloading];
        message.extend(NotifyState::monotonic_usec_now());
        self.advance(Phase::Ready, Phase::Reloading, &message)
    }

    /// Ends the reload once requests are routed by `config`.
    pub async fn reloaded(&self, config: &Config) {
        let deadline = Instant::now() + WAIT_FOR_NEW_TABLE;
        let outdated_generation = || {
            let snapshot = self.snapshots.load();
            (*snapshot.config != *config).then_some(snapshot.generation)
        };
        while let Some(seen) = outdated_generation()
            && self.snapshots.newer_than(seen, deadline).await
        {}
        self.advance(Phase::Reloading, Phase::Ready, &[NotifyState::Ready]);
    }

    pub fn stopping(&self) {
        *self.phase.lock() = Phase::Stopping;
        notify(&[NotifyState::Stopping]);
        notify(&[NotifyState::Status("Finishing the requests in flight")]);
    }

    /// True if `message` was sent.
    fn notify_unless(&self, quiet: &[Phase], message: NotifyState) -> bool {
        let phase = self.phase.lock();
        let applies = !quiet.contains(&phase);
        if applies {
            notify(&[message]);
        }
        applies
    }

    fn advance(&self, from: Phase, to: Phase, message: &[NotifyState]) -> bool {
        let mut phase = self.phase.lock();
        let applies = *phase == from;
        if applies {
            *phase = to;
            notify(message);
        }
        applies
    }
}

/// What the process is doing, and what keeps it from being ready or up to date. One line.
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
