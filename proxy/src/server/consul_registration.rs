//! Registers tagway itself as a Consul service, for `--register-as`.
//!
//! The registration begins once the routes have loaded, and ends early in the shutdown, so that
//! Consul lists only replicas that can serve.

use std::sync::Arc;

use tagway_config::{Config, Listener};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::control::{PolicyStore, SnapshotStore};

/// A handle to the task that registers this process, and later deregisters it.
pub struct ConsulRegistration {
    attempted: CancellationToken,
    stop: CancellationToken,
    task: JoinHandle<()>,
}

impl ConsulRegistration {
    /// Registers the first default listener, or else the first listener of all. Returns `None` if
    /// the config asks for no registration.
    pub fn start(
        config: &Config,
        policy: &PolicyStore,
        listeners: &[Listener],
        snapshots: Arc<SnapshotStore>,
    ) -> Option<Self> {
        let name = config.startup.register_as.clone()?;
        let PolicyStore::Consul(consul) = policy.clone() else {
            return None;
        };
        let defaults = &config.routing.default_listeners;
        let listener = listeners.iter().find(|l| defaults.contains(&l.name));
        let address = listener.or(listeners.first())?.address;
        let attempted = CancellationToken::new();
        let stop = CancellationToken::new();
        let task = tokio::spawn({
            let attempted = attempted.clone();
            let stop = stop.clone();
            async move {
                if stop.run_until_cancelled(snapshots.loaded()).await.is_none() {
                    return;
                }
                let registration = consul.register_self(&name, address).await;
                attempted.cancel();
                stop.cancelled().await;
                registration.deregister().await;
            }
        });
        Some(Self {
            attempted,
            stop,
            task,
        })
    }

    /// Waits until the first attempt to register has ended, in success or in failure.
    pub async fn first_attempt(&self) {
        self.attempted.cancelled().await;
    }

    pub async fn deregister(self) {
        self.stop.cancel();
        let _ = self.task.await;
    }
}
