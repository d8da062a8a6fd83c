//! Supplies certificates from Vault.
//!
//! [`kv`] follows the certificates that operators store, and [`pki`] has one issued for each host of
//! a TLS route. Both keep theirs [`saved`] in the state folder, so that a restart needs no Vault.

mod kv;
mod pki;
mod saved;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Config, Problem, VaultAccess, VaultSettings};
use tagway_discovery::{ProblemReporter, SharedStore, Vault};
use tagway_engine::tls::Tls;
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::kv::KvReader;
use self::pki::PkiIssuer;
use super::{Inventory, ProblemSet, Renewals};
use crate::control::SnapshotStore;

/// The kind of every problem with Vault.
const PROBLEM: &str = "vault";
/// How long a start with no saved certificate waits for the first read of the KV store.
const FIRST_READ_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause before settings that cannot work are tried again. A file that they name may appear.
const SETTINGS_RETRY_DELAY: Duration = Duration::from_secs(2);

/// The parts of the server that certificates from Vault depend on, and go to.
#[derive(Clone)]
pub struct VaultContext {
    pub state_folder: SharedStore,
    pub snapshots: Arc<SnapshotStore>,
    pub tls: Arc<Tls>,
    pub inventory: Arc<Inventory>,
    pub renewals: Arc<Renewals>,
    pub reporter: ProblemReporter,
}

/// The task that follows `[vault]`.
pub struct VaultManager {
    kv: KvReader,
    pki: PkiIssuer,
    /// The client outlasts a reload of other keys, since a wrapped token can be unwrapped only once.
    client: Option<(VaultAccess, Arc<Vault>)>,
    problems: ProblemSet,
    /// Cancelled once the KV store has been read, with whatever result.
    first_read: CancellationToken,
}

impl VaultManager {
    /// Installs the saved certificates, and adds the task that keeps them current to `tasks`.
    pub async fn start(
        context: VaultContext,
        config: watch::Receiver<Arc<Config>>,
        tasks: &mut JoinSet<()>,
    ) {
        let first_read = CancellationToken::new();
        let mut manager = Self {
            kv: KvReader::new(context.clone()),
            pki: PkiIssuer::new(context.clone()),
            client: None,
            problems: ProblemSet::new(context.reporter, "vault"),
            first_read: first_read.clone(),
        };
        let settings = config.borrow().vault.clone();
        manager.apply(settings.as_ref()).await;
        tasks.spawn(manager.run(config));
        if settings.is_some_and(|it| !it.kv.is_empty()) && !context.tls.has_vault_kv() {
            timeout(FIRST_READ_TIMEOUT, first_read.cancelled())
                .await
                .ok();
        }
    }

    async fn run(mut self, mut config: watch::Receiver<Arc<Config>>) {
        loop {
            let settings = config.borrow_and_update().vault.clone();
            self.apply(settings.as_ref()).await;
            tokio::select! {
                () = self.follow(settings.as_ref()) => {}
                () = changed_from(settings.as_ref(), &mut config) => {}
            }
        }
    }

    /// Serves the certificates that tagway already has and that `settings` ask for, and no others.
    async fn apply(&mut self, settings: Option<&VaultSettings>) {
        self.kv.apply(settings).await;
        self.pki.apply(settings).await;
        if settings.is_none() {
            self.problems.replace([]);
        }
    }

    /// Runs until it is cancelled, unless the settings cannot work.
    async fn follow(&mut self, settings: Option<&VaultSettings>) {
        let Some(settings) = settings else {
            return pending().await;
        };
        let Some(vault) = self.connect(&settings.access) else {
            self.first_read.cancel();
            return sleep(SETTINGS_RETRY_DELAY).await;
        };
        let Self {
            kv,
            pki,
            problems,
            first_read,
            ..
        } = self;
        let first_read = &*first_read;
        let report = |message: Option<String>| {
            problems.replace(message.map(|it| Problem::new(PROBLEM, it)));
        };
        let issue = async {
            // A host that the KV store covers needs no certificate of its own.
            first_read.cancelled().await;
            pki.run(&vault, settings).await;
        };
        tokio::join!(
            vault.monitor(report),
            kv.run(&vault, settings, first_read),
            issue
        );
    }

    fn connect(&mut self, access: &VaultAccess) -> Option<Arc<Vault>> {
        if let Some((_, vault)) = self.client.as_ref().filter(|(known, _)| known == access) {
            return Some(vault.clone());
        }
        match block_in_place(|| Vault::new(access)) {
            Ok(vault) => {
                let vault = Arc::new(vault);
                self.client = Some((access.clone(), vault.clone()));
                Some(vault)
            }
            Err(cause) => {
                let message = format!("tagway cannot use Vault: {cause}");
                self.problems.replace([Problem::new(PROBLEM, message)]);
                None
            }
        }
    }
}

/// Waits for a reload that changes `[vault]`.
async fn changed_from(settings: Option<&VaultSettings>, config: &mut watch::Receiver<Arc<Config>>) {
    let differs = |config: &Arc<Config>| config.vault.as_ref() != settings;
    let is_closed = config.wait_for(differs).await.is_err();
    if is_closed {
        pending::<()>().await;
    }
}
