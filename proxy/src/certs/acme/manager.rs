//! Keeps a valid certificate for each host that a TLS route names.
//!
//! Every replica runs a round each second. The manager plans which certificates each CA is to
//! keep, and the [`Directory`] of that CA does the rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tagway_config::{AcmeSettings, Config};
use tagway_discovery::{ProblemReporter, SharedStore};
use tagway_engine::tls::Tls;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::directory::Directory;
use super::plan::wanted_certificates;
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

    /// Runs rounds until the shutdown sends a request on `flushes`. Then the orders in progress are
    /// stopped, unsaved records are written, and the request is acknowledged.
    pub async fn run(mut self, mut flushes: mpsc::Receiver<oneshot::Sender<()>>) {
        let done = loop {
            self.round().await;
            tokio::select! {
                () = sleep(ROUND_INTERVAL) => {}
                Some(done) = flushes.recv() => break done,
            }
        };
        let flushed = Vec::from_iter(self.directories.values_mut().map(Directory::flush));
        join_all(flushed).await;
        done.send(()).ok();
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
        if config.acme.is_none() {
            return;
        }
        for (url, tables) in &configured {
            if let Some(directory) = self.directories.get_mut(*url) {
                directory.refresh_imports(tables);
            }
        }
        let mut hosts = secure_hosts(&self.snapshots.load(), &self.tls);
        if let Some(vault) = &config.vault {
            hosts.retain(|host, _| !vault.issues_for(host));
        }
        let mut wanted =
            wanted_certificates(&self.snapshots.load(), &self.tls, &self.directories, &hosts);
        for (url, tables) in &configured {
            let Some(directory) = self.directories.get_mut(*url) else {
                continue;
            };
            let wanted = wanted.remove(*url).unwrap_or_default();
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
