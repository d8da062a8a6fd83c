//! Controls when this process may write to the state folder, and removes leftover files there.
//!
//! Only one process writes at a time. A new process only reads the folder until it has taken over,
//! and the old process flushes its unsaved changes before it lets go.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tagway_discovery::{Feed, Registry, remove_leftovers};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::control::PolicyStore;
use crate::history::History;

/// A temporary file of this age is abandoned, since no write takes so long. This is also the
/// interval between sweeps.
const LEFTOVER_AGE: Duration = Duration::from_secs(60);
/// A disk that hangs must not hold up a stop or an upgrade.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The time for an order to remove its DNS records, and for certificates to be saved.
const ACME_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// The parts that write to the state folder.
pub struct StateFolder {
    pub feed: Feed,
    pub registry: Registry,
    pub policy: PolicyStore,
    pub history: Arc<History>,
    pub acme_flush: Option<mpsc::Sender<oneshot::Sender<()>>>,
}

impl StateFolder {
    /// Allows writes, once no other process makes any.
    pub async fn acquire(&self) {
        self.feed.resume_saving();
        self.registry.unfreeze();
        // The first write through the API must find the old process's last one in force.
        timeout(FLUSH_TIMEOUT, self.sync_policy()).await.ok();
    }

    /// Refuses further changes, and makes a last try at every write that has failed or is due.
    pub async fn release(&self) {
        self.registry.freeze();
        let flush = async {
            tokio::join!(
                self.registry.flush(),
                self.sync_policy(),
                self.feed.flush_catalogs(),
                self.history.stop_saving()
            );
            self.feed.stop_saving();
            // These calls write nothing more. They only wait for a write that has begun meanwhile.
            tokio::join!(self.registry.flush(), self.sync_policy());
        };
        if timeout(FLUSH_TIMEOUT, flush).await.is_err() {
            self.feed.stop_saving();
            tracing::error!("the state folder does not answer, and may lack the latest changes");
        }
    }

    /// Stops ACME's orders, and saves unsaved certificates. ACME's records have their own locks, so
    /// this may follow `release`.
    pub async fn flush_acme(&self) {
        let Some(acme_flush) = &self.acme_flush else {
            return;
        };
        let flush = async {
            let (done, flushed) = oneshot::channel();
            acme_flush.send(done).await.ok();
            flushed.await.ok();
        };
        if timeout(ACME_FLUSH_TIMEOUT, flush).await.is_err() {
            tracing::warn!("ACME did not stop in time: the next order removes any DNS record left");
        }
    }

    /// Logs the changes that could not be saved, and that the next start will lack.
    pub fn report_unsaved(&self) {
        if !self.registry.is_saved() {
            tracing::error!("the latest registrations could not be saved, and are lost");
        }
        for source in self.feed.unsaved_catalogs() {
            tracing::error!(
                source = source.name(),
                "the latest catalog could not be saved"
            );
        }
    }

    async fn sync_policy(&self) {
        if let PolicyStore::Local(policy) = &self.policy {
            policy.sync().await;
        }
    }
}

/// Removes the files that interrupted writes have left. If another process uses the folder, recent
/// files stay, since their writes may still be under way.
pub async fn sweep(state_dir: Option<PathBuf>, folder_is_in_use: bool) {
    let min_age = if folder_is_in_use {
        LEFTOVER_AGE
    } else {
        Duration::ZERO
    };
    if let Some(state_dir) = state_dir {
        spawn_blocking(move || remove_leftovers(&state_dir, min_age))
            .await
            .ok();
    }
}

/// Sweeps for the life of the process, because a predecessor or a failed successor may crash in the
/// middle of a write at any time.
pub async fn sweep_periodically(state_dir: Option<PathBuf>) {
    loop {
        sleep(LEFTOVER_AGE).await;
        sweep(state_dir.clone(), true).await;
    }
}
