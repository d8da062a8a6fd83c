//! Runs an order in the background, so that the rounds go on meanwhile.
//!
//! The task is never aborted. It is told to stop, and then removes its DNS records.

use anyhow::anyhow;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::host::PemPair;
use super::locks::OrderLocks;
use super::order::OrderRequest;

/// An order in progress. Dropping it stops the order.
pub struct RunningOrder {
    pub name: String,
    pub uses_dns: bool,
    stop: DropGuard,
    task: JoinHandle<(anyhow::Result<PemPair>, OrderLocks)>,
}

impl RunningOrder {
    pub fn start(request: OrderRequest, locks: OrderLocks) -> Self {
        let stop = CancellationToken::new();
        Self {
            name: request.name.clone(),
            uses_dns: request.validation.dns.is_some(),
            stop: stop.clone().drop_guard(),
            task: tokio::spawn(async move { (request.place(&locks, &stop).await, locks) }),
        }
    }

    pub fn is_finished(&self) -> bool {
        self.task.is_finished()
    }

    pub fn stop(&self) {
        self.stop.token().cancel();
    }

    /// Waits for the outcome. The caller releases the locks once it has stored that, or another
    /// replica could order the same certificate.
    pub async fn outcome(self) -> (anyhow::Result<PemPair>, Option<OrderLocks>) {
        match self.task.await {
            Ok((ordered, locks)) => (ordered, Some(locks)),
            Err(cause) => (Err(anyhow!(cause)), None),
        }
    }
}
