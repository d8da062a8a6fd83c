//! Keeps the engine's certificates and client CA equal to the files that the config names.
//!
//! The files are polled, because a file watch would miss changes to the targets of links and on
//! network file systems.

mod folder;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use tagway_config::{Config, Problem, TlsSettings};
use tagway_discovery::ProblemReporter;
use tagway_engine::tls::{ClientAuthSettings, Tls, now};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use self::folder::{CertFolder, FileStamp};
use super::ProblemSet;

const SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// The task that loads certificates from files, and reloads them when they change.
pub struct CertReloader {
    tls: Arc<Tls>,
    folder: CertFolder,
    client_auth: Option<AppliedClientAuth>,
    problems: ProblemSet,
}

/// The inputs from which the TLS acceptor was last built.
struct AppliedClientAuth {
    clients: ClientAuthSettings,
    ca_stamp: Option<FileStamp>,
}

impl CertReloader {
    /// Loads the files once. Settings that cannot work are an error, but a bad certificate is only
    /// reported as a problem.
    pub fn start(
        tls: Arc<Tls>,
        config: &Config,
        reporter: ProblemReporter,
    ) -> anyhow::Result<Self> {
        let mut reloader = Self {
            tls,
            folder: CertFolder::default(),
            client_auth: None,
            problems: ProblemSet::new(reporter, "tls"),
        };
        reloader.load_certificates(config)?;
        reloader.load_client_auth(&config.tls)?;
        reloader.report_problems(config, Vec::new());
        Ok(reloader)
    }

    pub async fn run(mut self, config: watch::Receiver<Arc<Config>>) {
        loop {
            sleep(SCAN_INTERVAL).await;
            let config = config.borrow().clone();
            block_in_place(|| {
                let loaded = [
                    self.load_certificates(&config),
                    self.load_client_auth(&config.tls),
                ];
                let errors = loaded.into_iter().filter_map(Result::err);
                self.report_problems(&config, errors.map(|cause| format!("{cause:#}")).collect());
            });
        }
    }

    fn load_certificates(&mut self, config: &Config) -> anyhow::Result<()> {
        let settings = &config.tls;
        let Some(folder) = &settings.cert_dir else {
            ensure!(
                config.acme.is_some() || !has_tls_listener(config),
                "--listen-tls needs --cert-dir, or an [acme] table"
            );
            self.folder = CertFolder::default();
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

    /// Rebuilds the TLS acceptor if the client authentication settings or the CA file have changed.
    fn load_client_auth(&mut self, settings: &TlsSettings) -> anyhow::Result<()> {
        let clients = ClientAuthSettings::of(settings);
        let ca_stamp = clients.authorities.as_deref().and_then(FileStamp::of);
        let applied = self.client_auth.as_ref();
        let same_settings = applied.is_some_and(|applied| applied.clients == clients);
        if same_settings && applied.is_some_and(|applied| applied.ca_stamp == ca_stamp) {
            return Ok(());
        }
        match self.tls.accept(&clients) {
            Ok(()) => {
                self.client_auth = Some(AppliedClientAuth { clients, ca_stamp });
                Ok(())
            }
            Err(cause) if same_settings => Err(cause.context("the old client_ca stays in use")),
            // Fail closed, since the old settings may admit clients that the new ones keep out.
            Err(cause) => {
                self.tls.refuse_all_clients();
                self.client_auth = None;
                Err(cause.context("no TLS client can connect until client_ca can be read"))
            }
        }
    }

    fn report_problems(&mut self, config: &Config, mut errors: Vec<String>) {
        errors.extend(self.folder.errors().cloned());
        let expired = self.folder.certificates().filter(|c| c.expires < now());
        errors.extend(expired.map(|c| format!("certificate {:?} has expired", c.name)));
        let expects_files = config.tls.cert_dir.is_some() || has_tls_listener(config);
        if expects_files && config.acme.is_none() && self.folder.certificates().next().is_none() {
            errors.push(
                "--cert-dir holds no certificate to use, so every TLS handshake fails".to_owned(),
            );
        }
        let problem = |message| Problem::new("bad-certificate", message);
        self.problems.replace(errors.into_iter().map(problem));
    }
}

/// A TLS listener needs certificates, whereas a TCP listener may go without.
fn has_tls_listener(config: &Config) -> bool {
    config.startup.listeners.iter().any(|listener| listener.tls)
}
