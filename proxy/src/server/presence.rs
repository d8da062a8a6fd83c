//! tagway's own entry in Consul, from when it is ready until it leaves.

use std::sync::Arc;

use tagway_config::Config;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::admin::Admin;
use crate::control::PolicyStore;

pub struct Presence {
    announced: CancellationToken,
    leaving: CancellationToken,
    task: JoinHandle<()>,
}

impl Presence {
    /// Announces the first public listener, if the config asks for it.
    pub fn start(admin: &Arc<Admin>, config: &Config) -> Option<Self> {
        let name = config.startup.register_as.clone()?;
        let PolicyStore::Consul(consul) = admin.policy.clone() else {
            return None;
        };
        let public = &config.routing.default_listeners;
        let listener = admin
            .engine
            .listeners
            .iter()
            .find(|l| public.contains(&l.name));
        let address = listener.or(admin.engine.listeners.first())?.address;
        let (announced, leaving) = (CancellationToken::new(), CancellationToken::new());
        let (admin, announcing, left) = (admin.clone(), announced.clone(), leaving.clone());
        let task = tokio::spawn(async move {
            let ready = left.run_until_cancelled(admin.snapshots.loaded());
            if ready.await.is_some() {
                let registration = consul.register_self(&name, address).await;
                announcing.cancel();
                left.cancelled().await;
                registration.deregister().await;
            }
        });
        Some(Self {
            announced,
            leaving,
            task,
        })
    }

    /// Waits for the first try at registering.
    pub async fn announced(&self) {
        self.announced.cancelled().await;
    }

    pub async fn withdraw(self) {
        self.leaving.cancel();
        let _ = self.task.await;
    }
}
