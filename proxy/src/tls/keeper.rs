//! Keeps TLS in step with the config and the files.
//!
//! The files are polled: a watch would miss the targets of links, and network file systems.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tagway_config::{Config, Problem, TlsSettings};
use tagway_discovery::Feed;
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use super::clients::Clients;
use super::folder::{Folder, Stamp};
use super::names::Names;
use super::{Listed, Tls, now};

const SCAN_PAUSE: Duration = Duration::from_secs(1);

pub struct Keeper {
    tls: Arc<Tls>,
    folder: Folder,
    /// What the acceptor was built from.
    clients: Option<(Clients, Option<Stamp>)>,
    problems: Listed,
}

impl Keeper {
    /// Fails on settings that cannot work. A bad certificate is only listed.
    pub fn start(tls: Arc<Tls>, config: &Config, feed: Feed) -> anyhow::Result<Self> {
        let mut keeper = Self {
            tls,
            folder: Folder::default(),
            clients: None,
            problems: Listed::new(feed, "tls"),
        };
        keeper.load_certificates(config)?;
        keeper.load_clients(&config.tls)?;
        keeper.list_problems(config, Vec::new());
        Ok(keeper)
    }

    pub async fn run(mut self, config: watch::Receiver<Arc<Config>>) {
        loop {
            sleep(SCAN_PAUSE).await;
            let config = config.borrow().clone();
            block_in_place(|| {
                let loaded = [
                    self.load_certificates(&config),
                    self.load_clients(&config.tls),
                ];
                let faults = loaded.into_iter().filter_map(Result::err);
                self.list_problems(&config, faults.map(|cause| format!("{cause:#}")).collect());
            });
        }
    }

    fn load_certificates(&mut self, config: &Config) -> anyhow::Result<()> {
        let settings = &config.tls;
        let Some(folder) = &settings.cert_dir else {
            ensure!(
                config.acme.is_some(),
                "--listen-tls needs --cert-dir, or an [acme] table"
            );
            self.folder = Folder::default();
            self.tls.resolver.files.store(Arc::default());
            return Ok(());
        };
        let changed = (self.folder.scan(folder, settings.client_ca.as_deref()))
            .with_context(|| format!("cannot read the certificates in {}", folder.display()))?;
        if changed {
            let names = Names::new(self.folder.certificates().cloned().collect());
            self.tls.resolver.files.store(names.into());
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

    fn list_problems(&mut self, config: &Config, mut faults: Vec<String>) {
        faults.extend(self.folder.faults().cloned());
        let expired = self.folder.certificates().filter(|c| c.expires < now());
        faults.extend(expired.map(|c| format!("certificate {:?} has expired", c.name)));
        if config.acme.is_none() && self.folder.certificates().next().is_none() {
            faults.push(
                "--cert-dir holds no certificate to use, so every TLS handshake fails".to_owned(),
            );
        }
        let problem = |fault| Problem::new("bad-certificate", fault);
        self.problems.replace(faults.into_iter().map(problem));
    }
}
