//! Sends a successor the state that the state folder may lack, over a second Unix socket.
//!
//! The successor gets a `StateMessage` when it connects, and a last one when the old process
//! accepts no more changes. Each message is one line of JSON. Version 0.1.0 has no such socket, so
//! its successor reads the folder.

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
use super::{ROUTES_LOAD_TIMEOUT, handover};
use crate::control::SnapshotStore;

pub const STATE_SOCKET: &str = "state.sock";
/// This timeout is longer than the old process takes to end its admin connections and to flush.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(10);
/// Version 0.1.0 hangs up while its last writes may be under way, so its successor waits this long.
const LAST_WRITES_DELAY: Duration = Duration::from_millis(250);
const REBUILD_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The old process's state. The field names are a format that other versions read.
#[derive(Serialize, Deserialize)]
struct StateMessage {
    registrations: Registrations,
    registrations_are_saved: bool,
    unsaved_catalogs: Vec<Source>,
    /// systemd's watchdog timeout, which systemd tells only to the process that it started.
    watchdog: Option<Duration>,
}

/// The serving process's side of the transfer.
#[derive(Clone)]
pub struct StateSender {
    registry: Registry,
    feed: Feed,
    systemd: Arc<Systemd>,
    finished: CancellationToken,
    successors: TaskTracker,
}

impl StateSender {
    pub fn new(registry: Registry, feed: Feed, systemd: Arc<Systemd>) -> Self {
        Self {
            registry,
            feed,
            systemd,
            finished: CancellationToken::new(),
            successors: TaskTracker::new(),
        }
    }

    /// Accepts successors until [`Self::finish`] is called.
    pub async fn serve(self, socket: UnixListener) {
        while let Some(accepted) = self.finished.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok((successor, _)) => drop(
                    self.successors
                        .spawn(self.clone().serve_successor(successor)),
                ),
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Sends the last message. Returns true if a successor was there to get it.
    pub async fn finish(&self) -> bool {
        let has_successor = !self.successors.is_empty();
        self.finished.cancel();
        self.successors.close();
        timeout(TRANSFER_TIMEOUT, self.successors.wait())
            .await
            .is_ok()
            && has_successor
    }

    async fn serve_successor(self, mut successor: UnixStream) -> std::io::Result<()> {
        self.send(&mut successor).await?;
        // A successor sends nothing, so the read ends when it hangs up.
        let hangup = self.finished.run_until_cancelled(successor.read_u8()).await;
        if hangup.is_none() {
            self.send(&mut successor).await?;
        }
        Ok(())
    }

    async fn send(&self, successor: &mut UnixStream) -> std::io::Result<()> {
        let mut line = serde_json::to_vec(&StateMessage {
            registrations: self.registry.registrations(),
            registrations_are_saved: self.registry.is_saved(),
            unsaved_catalogs: self.feed.unsaved_catalogs(),
            watchdog: self.systemd.watchdog(),
        })?;
        line.push(b'\n');
        successor.write_all(&line).await
    }
}

/// The successor's side of the transfer.
pub struct StateReceiver {
    registry: Registry,
    /// The connection to the old process, or `None` if that process sends no messages.
    sender: Option<BufReader<UnixStream>>,
    folder_is_current: bool,
    pub watchdog: Option<Duration>,
}

impl StateReceiver {
    /// Adopts the old process's current registrations, and waits for a table that has them. Fails
    /// if taking over would lose some of the old process's state.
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
            Some(message) => {
                wait_until_read(feed, &message.unsaved_catalogs).await?;
                receiver.folder_is_current = message.registrations_are_saved;
                receiver.watchdog = message.watchdog;
                message.registrations
            }
            None => registry
                .read_saved()
                .await
                .map_err(|cause| anyhow!(cause))?,
        };
        let generation = snapshots.load().generation;
        if registry.adopt(registrations) {
            registry.first_checks().await;
            let deadline = Instant::now() + REBUILD_TIMEOUT;
            snapshots.newer_than(generation, deadline.into()).await;
        }
        Ok(receiver)
    }

    /// Adopts the last changes of the old process, which must have been told to drain.
    pub async fn finish(mut self) {
        let last = self.next().await;
        if last.is_none() {
            sleep(LAST_WRITES_DELAY).await;
        }
        // Read in either case, so that the registry knows what the file holds.
        let saved = self.registry.read_saved().await.ok();
        if let Some(last) = last {
            self.registry.adopt(last.registrations);
        } else if self.folder_is_current
            && let Some(saved) = saved
        {
            self.registry.adopt(saved);
        }
    }

    /// Reads the next message. After a failure, the connection is not used again.
    async fn next(&mut self) -> Option<StateMessage> {
        let mut sender = self.sender.take()?;
        let mut line = String::new();
        timeout(TRANSFER_TIMEOUT, sender.read_line(&mut line))
            .await
            .ok();
        let Ok(message) = serde_json::from_str(&line) else {
            tracing::warn!("the old process did not send its state, so the state folder is used");
            return None;
        };
        self.sender = Some(sender);
        Some(message)
    }
}

/// Waits until none of `sources` is failing. Their saved catalogs are out of date, and could send
/// traffic to a color that is not live any more.
async fn wait_until_read(feed: &Feed, sources: &[Source]) -> anyhow::Result<()> {
    let deadline = Instant::now() + ROUTES_LOAD_TIMEOUT;
    loop {
        let mut statuses = feed.sources().into_iter();
        let unread =
            statuses.find(|status| status.failure.is_some() && sources.contains(&status.source));
        let Some(unread) = unread else {
            return Ok(());
        };
        ensure!(
            Instant::now() < deadline,
            "{} cannot be read, and its saved catalog is out of date",
            unread.source.name()
        );
        sleep(RETRY_INTERVAL).await;
    }
}
