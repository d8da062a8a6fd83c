//! Tells systemd how the process is doing. Without `NOTIFY_SOCKET` nothing is sent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sd_notify::NotifyState;
use tagway_config::Config;

use crate::control::Published;

const WAIT_FOR_NEW_TABLE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Starting,
    Ready,
    Reloading,
    Stopping,
}

pub struct Systemd {
    published: Arc<Published>,
    /// The end of a reload says READY, which is untrue before the first table or after a stop.
    phase: Mutex<Phase>,
}

impl Systemd {
    pub fn new(published: Arc<Published>) -> Self {
        let phase = Mutex::new(Phase::Starting);
        Self { published, phase }
    }

    pub async fn announce_ready(self: Arc<Self>) {
        self.published.loaded().await;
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
            let snapshot = self.published.load();
            (*snapshot.config != *config).then_some(snapshot.generation)
        };
        while let Some(seen) = outdated_generation()
            && self.published.newer_than(seen, deadline).await
        {}
        self.advance(Phase::Reloading, Phase::Ready, &[NotifyState::Ready]);
    }

    pub fn stopping(&self) {
        *self.phase.lock() = Phase::Stopping;
        notify(&[NotifyState::Stopping]);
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

fn notify(message: &[NotifyState]) {
    if let Err(cause) = sd_notify::notify(message) {
        tracing::warn!(%cause, "systemd cannot be notified");
    }
}
