//! Keeps TLS in step with the config and the files.
//!
//! The files are polled: a watch would miss the targets of links, and network file systems.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use tagway_config::{Config, Problem, TlsSettings};
use tagway_discovery::Feed;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::Tls;
use super::clients::Clients;
use super::folder::{Folder, Stamp};
use super::names::Names;

const SCAN_PAUSE: Duration = Duration::from_secs(1);

pub struct Keeper {
    tls: Arc<Tls>,
    feed: Feed,
    folder: Folder,
    /// What the acceptor was built from.
    clients: Option<(Clients, Option<Stamp>)>,
    listed: Vec<String>,
}

impl Keeper {
    /// Fails on settings that cannot work. A bad certificate is only listed.
    pub fn start(tls: Arc<Tls>, settings: &TlsSettings, feed: Feed) -> anyhow::Result<Self> {
        let mut keeper = Self {
            tls,
            feed,
            folder: Folder::default(),
            clients: None,
            listed: Vec::new(),
        };
        keeper.load_certificates(settings)?;
        keeper.load_clients(settings)?;
        keeper.list_problems(Vec::new());
        Ok(keeper)
    }

    pub async fn run(mut self, config: watch::Receiver<Arc<Config>>) {
        loop {
            sleep(SCAN_PAUSE).await;
            let config = config.borrow().clone();
            block_in_place(|| {
                let loaded = [
                    self.load_certificates(&config.tls),
                    self.load_clients(&config.tls),
                ];
                let faults = loaded.into_iter().filter_map(Result::err);
                self.list_problems(faults.map(|cause| format!("{cause:#}")).collect());
            });
        }
    }

    fn load_certificates(&mut self, settings: &TlsSettings) -> anyhow::Result<()> {
        let folder = (settings.cert_dir.as_ref()).context("--listen-tls needs --cert-dir")?;
        let changed = (self.folder.scan(folder, settings.client_ca.as_deref()))
            .with_context(|| format!("cannot read the certificates in {}", folder.display()))?;
        if changed {
            let names = Names::new(self.folder.certificates().cloned().collect());
            self.tls.resolver.0.store(names.into());
        }
        Ok(())
    }

    fn load_clients(&mut self, settings: &TlsSettings) -> anyhow::Result<()> {
        let clients = Clients::of(settings);
        let stamp = clients.authorities.as_deref().map(Stamp::of);
        let in_force = self.clients.as_ref().filter(|(old, _)| *old == clients);
        if in_force.is_some_and(|(_, old)| *old == stamp) {
            return Ok(());
        }
        match clients.acceptor(self.tls.resolver.clone()) {
            Ok(acceptor) => {
                self.tls.acceptor.store(Some(acceptor.into()));
                self.clients = Some((clients, stamp));
                Ok(())
            }
            Err(cause) if in_force.is_some() => {
                Err(cause.context("the old client_ca stays in use"))
            }
            // The old terms may let in clients that the new ones are meant to keep out.
            Err(cause) => {
                self.tls.acceptor.store(None);
                self.clients = None;
                Err(cause.context("no TLS client can connect until client_ca can be read"))
            }
        }
    }

    fn list_problems(&mut self, mut faults: Vec<String>) {
        faults.extend(self.folder.faults().cloned());
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let expired =
            (self.folder.certificates()).filter(|c| c.expires < now.as_secs().cast_signed());
        faults.extend(expired.map(|c| format!("certificate {:?} has expired", c.name)));
        if self.folder.certificates().next().is_none() {
            faults.push(
                "--cert-dir holds no certificate to use, so every TLS handshake fails".to_owned(),
            );
        }
        for mended in self.listed.iter().filter(|old| !faults.contains(old)) {
            self.feed.set_problem(&format!("tls/{mended}"), None);
        }
        for fault in &faults {
            let problem = Problem::new("bad-certificate", fault);
            self.feed
                .set_problem(&format!("tls/{fault}"), Some(problem));
        }
        self.listed = faults;
    }
}
