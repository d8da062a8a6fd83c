//! Keeps TLS in step with the config and the files.
//!
//! The files are polled: a watch would miss the targets of links, and network file systems.

mod folder;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tagway_config::{Config, Problem, TlsSettings};
use tagway_discovery::Feed;
use tagway_engine::tls::{Clients, Tls, now};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use self::folder::{Folder, Stamp};
use super::ProblemSet;

const SCAN_PAUSE: Duration = Duration::from_secs(1);

pub struct CertReloader {
    tls: Arc<Tls>,
    folder: Folder,
    /// What the acceptor was built from.
    clients: Option<(Clients, Option<Stamp>)>,
    problems: ProblemSet,
}

impl CertReloader {
    /// Fails on settings that cannot work. A bad certificate is only listed.
    pub fn start(tls: Arc<Tls>, config: &Config, feed: Feed) -> anyhow::Result<Self> {
        let mut reloader = Self {
            tls,
            folder: Folder::default(),
            clients: None,
            problems: ProblemSet::new(feed, "tls"),
        };
        reloader.load_certificates(config)?;
        reloader.load_clients(&config.tls)?;
        reloader.list_problems(config, Vec::new());
        Ok(reloader)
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
            self.tls.set_files(Vec::new());
            return Ok(());
        };
        let changed = self
            .folder
            .scan(folder, settings.client_ca.as_deref())
            .with_context(|| format!("cannot read the certificates in {}", folder.display()))?;
        if changed {
            self.tls
                .set_files(self.folder.certificates().cloned().collect());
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
        match self.tls.accept(&clients) {
            Ok(()) => {
                self.clients = Some((clients, stamp));
                Ok(())
            }
            Err(cause) if in_force.is_some() => {
                Err(cause.context("the old client_ca stays in use"))
            }
            // The old terms may let in clients that the new ones are meant to keep out.
            Err(cause) => {
                self.tls.refuse_all_clients();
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
