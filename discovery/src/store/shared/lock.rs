//! A lock that is renewed for as long as it is held, and tells its holder when it is lost.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::backend::{LockLease, RecordStore, StoreError};

/// The store frees a lock that has not been renewed for this long, or up to twice as long.
pub(crate) const LOCK_TTL: Duration = Duration::from_secs(10);
/// How long the store then keeps others from taking it.
pub(crate) const LOCK_DELAY: Duration = Duration::from_secs(1);
/// Below the TTL, so that a holder who is cut off stops before another can begin.
const TRUSTED_FOR: Duration = Duration::from_secs(8);
const RENEWAL_PAUSE: Duration = Duration::from_secs(2);

/// Dropping it releases it in the background.
pub struct Lock {
    lost: CancellationToken,
    unwanted: DropGuard,
    keeper: JoinHandle<()>,
}

impl Lock {
    pub(super) async fn acquire(
        backend: &dyn RecordStore,
        path: &str,
    ) -> Result<Option<Self>, StoreError> {
        let asked = Instant::now();
        let lease = backend.lock(path).await?;
        Ok(lease.map(|lease| Self::keep(lease, asked)))
    }

    /// Returns once another may hold the lock. Work that relies on it must then stop.
    pub async fn lost(&self) {
        self.lost.cancelled().await;
    }

    /// If the store cannot be told, the lock expires instead.
    pub async fn release(self) {
        drop(self.unwanted);
        self.keeper.await.ok();
    }

    fn keep(lease: Box<dyn LockLease>, since: Instant) -> Self {
        let (lost, unwanted) = (CancellationToken::new(), CancellationToken::new());
        let (held, stop) = (lost.clone().drop_guard(), unwanted.clone());
        let keeper = tokio::spawn(async move {
            stop.run_until_cancelled(renew_until_lost(lease.as_ref(), since))
                .await;
            drop(held);
            lease.release().await;
        });
        Self {
            lost,
            unwanted: unwanted.drop_guard(),
            keeper,
        }
    }
}

/// Returns when the store says that the lock is lost, or has not confirmed it for [`TRUSTED_FOR`].
async fn renew_until_lost(lease: &dyn LockLease, mut confirmed: Instant) {
    loop {
        let renewal = async {
            sleep(RENEWAL_PAUSE).await;
            (Instant::now(), lease.renew().await)
        };
        match timeout_at(confirmed + TRUSTED_FOR, renewal).await {
            Ok((asked, Ok(true))) => confirmed = asked,
            Ok((_, Err(cause))) => tracing::debug!(%cause, "a lock was not renewed"),
            Ok((_, Ok(false))) | Err(_) => return,
        }
    }
}
