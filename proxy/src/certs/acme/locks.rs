//! The locks in the shared store that an order holds.
//!
//! Every order begins under the directory's main lock, which guards the account and the challenge
//! for the listeners. An order by DNS-01 also holds the lock for DNS, and gives up the main lock
//! before it waits for DNS. So slow DNS holds up only other orders by DNS.

use tagway_discovery::{Lock, SharedStore};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use super::StoreKeys;

pub struct OrderLocks {
    main: RwLock<Option<Lock>>,
    /// Cancelled once the order no longer needs the main lock.
    main_is_unneeded: CancellationToken,
    dns: Option<Lock>,
}

impl OrderLocks {
    /// Returns `None` while another order holds one of the locks.
    pub async fn try_take(
        store: &SharedStore,
        keys: &StoreKeys,
        uses_dns: bool,
    ) -> anyhow::Result<Option<Self>> {
        let mut dns = None;
        if uses_dns {
            dns = store.try_lock(&keys.dns_lock()).await?;
            if dns.is_none() {
                return Ok(None);
            }
        }
        let main = store.try_lock(&keys.lock()).await?;
        Ok(main.map(|main| Self {
            main: RwLock::new(Some(main)),
            main_is_unneeded: CancellationToken::new(),
            dns,
        }))
    }

    /// Releases the main lock.
    pub async fn let_others_order(&self) {
        self.main_is_unneeded.cancel();
        let main = self.main.write().await.take();
        if let Some(main) = main {
            main.release().await;
        }
    }

    /// Returns once a lock that the order still needs is lost.
    pub async fn lost(&self) {
        let main = async { lost(self.main.read().await.as_ref()).await };
        tokio::select! {
            Some(()) = self.main_is_unneeded.run_until_cancelled(main) => {}
            () = lost(self.dns.as_ref()) => {}
        }
    }

    pub async fn release(self) {
        for lock in [self.main.into_inner(), self.dns].into_iter().flatten() {
            lock.release().await;
        }
    }
}

async fn lost(lock: Option<&Lock>) {
    match lock {
        Some(lock) => lock.lost().await,
        None => std::future::pending().await,
    }
}
