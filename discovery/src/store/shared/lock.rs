//! A distributed lock that is renewed for as long as it is held, and tells its holder when it is
//! lost.
//!
//! The holder gives the lock up before the store's TTL ends, so two replicas never both believe
//! that they hold it.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::backend::{LockLease, RecordStore, StoreError};

/// The store frees a lock that has not been renewed for this long, or up to twice as long.
pub(crate) const LOCK_TTL: Duration = Duration::from_secs(10);
/// How long the store then keeps others from taking it.
pub(crate) const LOCK_DELAY: Duration = Duration::from_secs(1);
/// The lock counts as lost this long after its last confirmed renewal. That is below the TTL, so a
/// holder that is cut off stops before another can begin.
const RENEWAL_DEADLINE: Duration = Duration::from_secs(8);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

/// A lock that this process holds. Dropping it releases the lock in the background.
pub struct Lock {
    lost: CancellationToken,
    stop_renewing: DropGuard,
    renewal_task: JoinHandle<()>,
}

impl Lock {
    pub(super) async fn acquire(
        backend: &dyn RecordStore,
        path: &str,
    ) -> Result<Option<Self>, StoreError> {
        let requested_at = Instant::now();
        let lease = backend.lock(path).await?;
        Ok(lease.map(|lease| Self::start_renewing(lease, requested_at)))
    }

    /// Returns once another may hold the lock. Work that relies on it must then stop.
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// Releases the lock. If the store cannot be reached, the lock expires instead.
    pub async fn release(self) {
        drop(self.stop_renewing);
        self.renewal_task.await.ok();
    }

    fn start_renewing(lease: Box<dyn LockLease>, since: Instant) -> Self {
        let lost = CancellationToken::new();
        let stop_renewing = CancellationToken::new();
        let held = lost.clone().drop_guard();
        let stop = stop_renewing.clone();
        let renewal_task = tokio::spawn(async move {
            stop.run_until_cancelled(renew_until_lost(lease.as_ref(), since))
                .await;
            drop(held);
            lease.release().await;
        });
        Self {
            lost,
            stop_renewing: stop_renewing.drop_guard(),
            renewal_task,
        }
    }
}

/// Returns when the store says that the lock is lost, or has not confirmed it for
/// [`RENEWAL_DEADLINE`].
async fn renew_until_lost(lease: &dyn LockLease, mut confirmed: Instant) {
    loop {
        let renewal = async {
            sleep(RENEWAL_INTERVAL).await;
            (Instant::now(), lease.renew().await)
        };
        match timeout_at(confirmed + RENEWAL_DEADLINE, renewal).await {
            Ok((requested_at, Ok(true))) => confirmed = requested_at,
            Ok((_, Err(cause))) => tracing::debug!(%cause, "a lock was not renewed"),
            Ok((_, Ok(false))) | Err(_) => return,
        }
    }
}
