//! Who writes the state folder. One process does at a time: a new one only reads it until it has
//! taken over, and the old one writes what is unsaved before it lets go.

use std::path::PathBuf;
use std::time::Duration;

use tagway_discovery::{Feed, Registry, remove_leftovers};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::control::PolicyStore;

/// Longer than any write takes, and the pause between two sweeps.
const LEFTOVER_AGE: Duration = Duration::from_secs(60);
/// A disk that hangs must not hold up a stop or an upgrade.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// ACME does not answer during an order, which can take minutes.
const ACME_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub struct StateFolder {
    pub feed: Feed,
    pub registry: Registry,
    pub policy: PolicyStore,
    pub acme_flush: Option<mpsc::Sender<oneshot::Sender<()>>>,
}

impl StateFolder {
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
                self.feed.flush_catalogs()
            );
            self.feed.stop_saving();
            // These write nothing now, but wait for a write that has begun meanwhile.
            tokio::join!(self.registry.flush(), self.sync_policy());
        };
        if timeout(FLUSH_TIMEOUT, flush).await.is_err() {
            self.feed.stop_saving();
            tracing::error!("the state folder does not answer, and may lack the latest changes");
        }
    }

    /// ACME's records have locks of their own, so this may follow `release`.
    pub async fn flush_acme(&self) {
        let Some(acme_flush) = &self.acme_flush else {
            return;
        };
        let flush = async {
            let (done, tried) = oneshot::channel();
            acme_flush.send(done).await.ok();
            tried.await.ok();
        };
        timeout(ACME_FLUSH_TIMEOUT, flush).await.ok();
    }

    /// Logs what the next start will lack.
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

/// Removes what interrupted writes have left. Beside another process, the newest files stay.
pub async fn sweep(state_dir: Option<PathBuf>, beside_another: bool) {
    let min_age = if beside_another {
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

/// The process that this one replaced, or one that failed to replace it, may crash at any time.
pub async fn keep_swept(state_dir: Option<PathBuf>) {
    loop {
        sleep(LEFTOVER_AGE).await;
        sweep(state_dir.clone(), true).await;
    }
}
