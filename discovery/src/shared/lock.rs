//! A lock that is renewed for as long as it is held, and tells its holder when it is lost.

use std::fs::File;
use std::time::Duration;

use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Backend, StoreError};
use crate::{consul, nomad};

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

enum Lease {
    Consul(consul::Lease),
    Nomad(nomad::Lease),
    Local(File),
}

impl Lock {
    pub(super) async fn acquire(
        backend: &Backend,
        path: String,
    ) -> Result<Option<Self>, StoreError> {
        let asked = Instant::now();
        let lease = match backend {
            Backend::Consul(records) => records.lock(path).await?.map(Lease::Consul),
            Backend::Nomad(records) => records.lock(path).await?.map(Lease::Nomad),
            Backend::Local(records) => records.lock(&path).await?.map(Lease::Local),
        };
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

    fn keep(lease: Lease, since: Instant) -> Self {
        let (lost, unwanted) = (CancellationToken::new(), CancellationToken::new());
        let (held, stop) = (lost.clone().drop_guard(), unwanted.clone());
        let keeper = tokio::spawn(async move {
            stop.run_until_cancelled(lease.renew_until_lost(since))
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

impl Lease {
    async fn renew_until_lost(&self, mut confirmed: Instant) {
        loop {
            let renewal = async {
                sleep(RENEWAL_PAUSE).await;
                (Instant::now(), self.renew().await)
            };
            match timeout_at(confirmed + TRUSTED_FOR, renewal).await {
                Ok((asked, Ok(true))) => confirmed = asked,
                Ok((_, Err(cause))) => tracing::debug!(%cause, "a lock was not renewed"),
                Ok((_, Ok(false))) | Err(_) => return,
            }
        }
    }

    /// False if the store says that the lock is no longer ours.
    async fn renew(&self) -> Result<bool, StoreError> {
        Ok(match self {
            Self::Consul(lease) => lease.renew().await?,
            Self::Nomad(lease) => lease.renew().await?,
            Self::Local(_) => true,
        })
    }

    async fn release(self) {
        match self {
            Self::Consul(lease) => lease.release().await,
            Self::Nomad(lease) => lease.release().await,
            Self::Local(file) => drop(file),
        }
    }
}
