//! Passes a successor what the state folder may lack, over a second socket beside the hand-over's.
//!
//! A caller gets a `Snapshot` at once, and a last one when the old process takes no more changes.
//! Each is one line of JSON. Version 0.1.0 has no such socket, so its successor reads the folder.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use serde::{Deserialize, Serialize};
use tagway_discovery::{Feed, Registrations, Registry, Source};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::systemd::Systemd;
use super::{WAIT_FOR_TABLE, handover};
use crate::control::SnapshotStore;

pub const STATE_SOCKET: &str = "state.sock";
/// Longer than the old process takes to end its admin connections and to flush.
const PATIENCE: Duration = Duration::from_secs(10);
/// Version 0.1.0 hangs up while its last writes may be under way.
const LAST_WRITES: Duration = Duration::from_millis(250);
const WAIT_FOR_REBUILD: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Snapshot {
    registrations: Registrations,
    registrations_are_saved: bool,
    unsaved_catalogs: Vec<Source>,
    /// systemd tells only the process that it started.
    watchdog: Option<Duration>,
}

/// The side of the process that serves.
#[derive(Clone)]
pub struct StateSender {
    registry: Registry,
    feed: Feed,
    systemd: Arc<Systemd>,
    finished: CancellationToken,
    callers: TaskTracker,
}

impl StateSender {
    pub fn new(registry: Registry, feed: Feed, systemd: Arc<Systemd>) -> Self {
        Self {
            registry,
            feed,
            systemd,
            finished: CancellationToken::new(),
            callers: TaskTracker::new(),
        }
    }

    pub async fn serve(self, socket: UnixListener) {
        while let Some(accepted) = self.finished.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok((caller, _)) => drop(self.callers.spawn(self.clone().answer(caller))),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    /// Sends the last snapshot. True if a successor was there to get it.
    pub async fn finish(&self) -> bool {
        let has_caller = !self.callers.is_empty();
        self.finished.cancel();
        self.callers.close();
        timeout(PATIENCE, self.callers.wait()).await.is_ok() && has_caller
    }

    async fn answer(self, mut caller: UnixStream) -> std::io::Result<()> {
        self.send(&mut caller).await?;
        // A caller sends nothing, so the read ends when it hangs up.
        if self
            .finished
            .run_until_cancelled(caller.read_u8())
            .await
            .is_none()
        {
            self.send(&mut caller).await?;
        }
        Ok(())
    }

    async fn send(&self, caller: &mut UnixStream) -> std::io::Result<()> {
        let mut line = serde_json::to_vec(&Snapshot {
            registrations: self.registry.registrations(),
            registrations_are_saved: self.registry.is_saved(),
            unsaved_catalogs: self.feed.unsaved_catalogs(),
            watchdog: self.systemd.watchdog(),
        })?;
        line.push(b'\n');
        caller.write_all(&line).await
    }
}

/// The side of the successor.
pub struct StateReceiver {
    registry: Registry,
    /// `None` if the old process sends no snapshots.
    sender: Option<BufReader<UnixStream>>,
    folder_is_current: bool,
    pub watchdog: Option<Duration>,
}

impl StateReceiver {
    /// Routes by what the old process has now. Fails if taking over would lose some of its state.
    pub async fn catch_up(
        state_dir: &Path,
        registry: &Registry,
        feed: &Feed,
        snapshots: &SnapshotStore,
    ) -> anyhow::Result<Self> {
        let mut receiver = Self {
            registry: registry.clone(),
            sender: None,
            folder_is_current: true,
            watchdog: None,
        };
        let path = state_dir.join(handover::FOLDER).join(STATE_SOCKET);
        receiver.sender = UnixStream::connect(path).await.ok().map(BufReader::new);
        let registrations = match receiver.next().await {
            Some(snapshot) => {
                wait_until_read(feed, &snapshot.unsaved_catalogs).await?;
                receiver.folder_is_current = snapshot.registrations_are_saved;
                receiver.watchdog = snapshot.watchdog;
                snapshot.registrations
            }
            None => registry
                .read_saved()
                .await
                .map_err(|cause| anyhow!(cause))?,
        };
        let generation = snapshots.load().generation;
        if registry.adopt(registrations) {
            registry.first_checks().await;
            let deadline = Instant::now() + WAIT_FOR_REBUILD;
            snapshots.newer_than(generation, deadline.into()).await;
        }
        Ok(receiver)
    }

    /// Adopts the last changes of the old process, which must have been relieved.
    pub async fn finish(mut self) {
        let last = self.next().await;
        if last.is_none() {
            sleep(LAST_WRITES).await;
        }
        // Read in either case, so that the registry knows what the file holds.
        let saved = self.registry.read_saved().await.ok();
        let saved = saved.filter(|_| self.folder_is_current);
        if let Some(registrations) = last.map(|last| last.registrations).or(saved) {
            self.registry.adopt(registrations);
        }
    }

    async fn next(&mut self) -> Option<Snapshot> {
        let mut sender = self.sender.take()?;
        let mut line = String::new();
        timeout(PATIENCE, sender.read_line(&mut line)).await.ok();
        let Ok(snapshot) = serde_json::from_str(&line) else {
            tracing::warn!("the old process did not send its state, so the state folder is used");
            return None;
        };
        self.sender = Some(sender);
        Some(snapshot)
    }
}

/// An outdated saved catalog could send traffic to a color that is no longer live.
async fn wait_until_read(feed: &Feed, sources: &[Source]) -> anyhow::Result<()> {
    let deadline = Instant::now() + WAIT_FOR_TABLE;
    loop {
        let mut statuses = feed.sources().into_iter();
        let unread = statuses.find(|it| it.failure.is_some() && sources.contains(&it.source));
        let Some(unread) = unread else {
            return Ok(());
        };
        ensure!(
            Instant::now() < deadline,
            "{} cannot be read, and its saved catalog is out of date",
            unread.source.name()
        );
        sleep(RETRY_PAUSE).await;
    }
}
