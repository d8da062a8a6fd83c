//! Keeps a valid certificate for each host that a TLS route names.
//!
//! Every replica runs a round each second. The manager works out which CA each host belongs to,
//! and the [`Directory`] of that CA does the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{AcmeSettings, Config};
use tagway_discovery::{ProblemReporter, SharedStore};
use tagway_engine::tls::Tls;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::directory::Directory;
use crate::certs::Renewals;
use crate::certs::hosts::secure_hosts;
use crate::control::SnapshotStore;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);

/// The task that orders and renews certificates.
pub struct AcmeManager {
    store: SharedStore,
    local_copy: Option<SharedStore>,
    snapshots: Arc<SnapshotStore>,
    tls: Arc<Tls>,
    reporter: ProblemReporter,
    renewals: Arc<Renewals>,
    /// The CAs, by their directory's URL.
    directories: BTreeMap<String, Directory>,
}

impl AcmeManager {
    /// Installs the certificates that already exist. Nothing is ordered until [`Self::run`].
    pub async fn start(
        store: SharedStore,
        local_copy: Option<SharedStore>,
        snapshots: Arc<SnapshotStore>,
        tls: Arc<Tls>,
        reporter: ProblemReporter,
        renewals: Arc<Renewals>,
    ) -> Self {
        let config = snapshots.load().config.clone();
        let mut manager = Self {
            store,
            local_copy,
            snapshots,
            tls,
            reporter,
            renewals,
            directories: BTreeMap::new(),
        };
        manager.follow(&by_directory(&config)).await;
        manager
    }

    /// Runs rounds for ever. A request on `flushes` is handled between two rounds: unsaved records
    /// are written, and then the request is acknowledged.
    pub async fn run(mut self, mut flushes: mpsc::Receiver<oneshot::Sender<()>>) {
        loop {
            self.round().await;
            tokio::select! {
                () = sleep(ROUND_INTERVAL) => {}
                Some(done) = flushes.recv() => {
                    for directory in self.directories.values_mut() {
                        directory.flush().await;
                    }
                    done.send(()).ok();
                }
            }
        }
    }

    /// Opens the directories that are new in the config, and closes those that have left it.
    async fn follow(&mut self, configured: &BTreeMap<&str, Vec<&AcmeSettings>>) {
        for (url, tables) in configured {
            if !self.directories.contains_key(*url) {
                let (store, local_copy) = (self.store.clone(), self.local_copy.clone());
                let (tls, reporter) = (self.tls.clone(), self.reporter.clone());
                let renewals = self.renewals.clone();
                let opened =
                    Directory::open(tables, store, local_copy, tls, reporter, renewals).await;
                self.directories.insert((*url).to_owned(), opened);
            }
        }
        self.directories.retain(|url, directory| {
            let stays = configured.contains_key(url.as_str());
            if !stays {
                directory.close();
            }
            stays
        });
    }

    async fn round(&mut self) {
        let config = self.snapshots.load().config.clone();
        let configured = by_directory(&config);
        self.follow(&configured).await;
        let Some(acme) = &config.acme else {
            return;
        };
        let mut hosts = secure_hosts(&self.snapshots.load(), &self.tls);
        if let Some(vault) = &config.vault {
            hosts.retain(|host, _| !vault.issues_for(host));
        }
        for (url, tables) in &configured {
            let Some(directory) = self.directories.get_mut(*url) else {
                continue;
            };
            let mut wanted = BTreeSet::new();
            for (host, resolver) in &hosts {
                let is_wanted = match acme.authority_for(host, resolver.as_deref()) {
                    Some(authority) => authority.directory == *url,
                    // The host may rely on a wildcard or an alternative name that was imported.
                    None => tables.iter().any(|it| it.allows(host)) && directory.serves(host),
                };
                if is_wanted {
                    wanted.insert(host.clone());
                }
            }
            directory.round(tables, wanted).await;
        }
    }
}

/// `[acme]` and its resolvers, by their directory's URL. Those with one directory share an account.
fn by_directory(config: &Config) -> BTreeMap<&str, Vec<&AcmeSettings>> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for settings in config.acme.iter().flat_map(AcmeSettings::authorities) {
        let url = settings.directory.as_str();
        grouped.entry(url).or_default().push(settings);
    }
    grouped
}
