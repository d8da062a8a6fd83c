//! Keeps the engine's certificates and TLS options equal to the config and the files that it names.
//!
//! The files are polled, because a file watch would miss changes to the targets of links and on
//! network file systems.

mod acceptors;
mod folder;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use rcgen::{CertificateParams, DnType, KeyPair};
use tagway_config::{Config, Problem, TlsOptions, TlsSettings};
use tagway_discovery::ProblemReporter;
use tagway_engine::tls::{Certificate, Tls, now};
use tokio::sync::watch;
use tokio::task::block_in_place;
use tokio::time::sleep;

use self::acceptors::Acceptors;
pub(super) use self::folder::FileStamp;
use self::folder::{CertSet, folder_pairs, listed_pairs};
use super::{CertSource, CertStatus, Inventory, ProblemSet};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// The task that loads certificates from files, and reloads them when they change.
pub struct CertReloader {
    tls: Arc<Tls>,
    folder: CertSet,
    listed: CertSet,
    self_signed: Option<Arc<Certificate>>,
    acceptors: Acceptors,
    problems: ProblemSet,
    inventory: Arc<Inventory>,
}

impl CertReloader {
    /// Loads the files once. Settings that cannot work are an error, but a bad certificate is only
    /// reported as a problem.
    pub fn start(
        tls: Arc<Tls>,
        config: &Config,
        reporter: ProblemReporter,
        inventory: Arc<Inventory>,
    ) -> anyhow::Result<Self> {
        let mut reloader = Self {
            tls,
            folder: CertSet::default(),
            listed: CertSet::default(),
            self_signed: None,
            acceptors: Acceptors::default(),
            problems: ProblemSet::new(reporter, "tls"),
            inventory,
        };
        reloader.load_certificates(config)?;
        let errors = reloader.acceptors.refresh(&reloader.tls, &config.tls);
        if config.tls.client_ca.is_some()
            && let Some(error) = errors.get(TlsOptions::DEFAULT_NAME)
        {
            bail!("client_ca cannot be read, so {error}");
        }
        reloader.report_problems(config, errors.into_values().collect());
        reloader.publish_statuses();
        Ok(reloader)
    }

    pub async fn run(mut self, mut config: watch::Receiver<Arc<Config>>) {
        loop {
            tokio::select! {
                () = sleep(SCAN_INTERVAL) => {}
                Ok(()) = config.changed() => {}
            }
            let config = config.borrow_and_update().clone();
            block_in_place(|| {
                let unloaded = self.load_certificates(&config).err();
                let mut errors = Vec::from_iter(unloaded.map(|cause| format!("{cause:#}")));
                errors.extend(self.acceptors.refresh(&self.tls, &config.tls).into_values());
                self.report_problems(&config, errors);
                self.publish_statuses();
            });
        }
    }

    /// An error in the folder does not hold up the certificates that the config lists.
    fn load_certificates(&mut self, config: &Config) -> anyhow::Result<()> {
        let settings = &config.tls;
        let mut changed = self.listed.scan(listed_pairs(&settings.certificates));
        // A certificate from Vault makes a better default than one that no client trusts.
        let needs_self_signed = settings.self_signed && !self.tls.has_vault_kv();
        if needs_self_signed != self.self_signed.is_some() {
            self.self_signed = needs_self_signed.then(self_signed).transpose()?;
            changed = true;
        }
        let scanned = self.scan_folder(settings);
        if changed || matches!(scanned, Ok(true)) {
            self.tls.set_files(self.certificates());
        }
        scanned?;
        ensure!(
            has_files(settings) || has_other_source(config) || !has_tls_listener(config),
            "--listen-tls needs --cert-dir, or an [acme] table, or a [[tls.certificate]], or a [vault] table"
        );
        Ok(())
    }

    /// Returns true if the folder's certificates have changed.
    fn scan_folder(&mut self, settings: &TlsSettings) -> anyhow::Result<bool> {
        let Some(folder) = &settings.cert_dir else {
            let old = std::mem::take(&mut self.folder);
            let had_certificates = old.certificates().next().is_some();
            return Ok(had_certificates);
        };
        let pairs = folder_pairs(folder, settings.client_ca.as_deref())
            .with_context(|| format!("cannot read the certificates in {}", folder.display()))?;
        Ok(self.folder.scan(pairs))
    }

    /// All certificates. Only one is the default: the config's, the folder's, or the self-signed.
    fn certificates(&self) -> Vec<Arc<Certificate>> {
        let all = self.listed.certificates().chain(self.folder.certificates());
        let (defaults, mut others): (Vec<_>, Vec<_>) = all
            .chain(&self.self_signed)
            .cloned()
            .partition(|it| it.name == Certificate::DEFAULT_NAME);
        others.extend(defaults.into_iter().next());
        others
    }

    fn publish_statuses(&self) {
        let mut all = Vec::from_iter(self.listed.statuses().chain(self.folder.statuses()));
        let self_signed = self.self_signed.as_deref();
        all.extend(self_signed.map(|it| CertStatus::of(CertSource::File, it)));
        self.inventory.replace("files", all);
    }

    fn report_problems(&mut self, config: &Config, mut errors: Vec<String>) {
        errors.extend(self.folder.errors().chain(self.listed.errors()).cloned());
        let certificates = self.certificates();
        let expired = certificates.iter().filter(|c| c.expires < now());
        errors.extend(expired.map(|c| format!("certificate {:?} has expired", c.name)));
        let expects_files = config.tls.cert_dir.is_some() || has_tls_listener(config);
        if expects_files && !has_other_source(config) && certificates.is_empty() {
            let holder = if config.tls.certificates.is_empty() {
                "--cert-dir"
            } else {
                "[[tls.certificate]]"
            };
            errors.push(format!(
                "{holder} holds no certificate to use, so every TLS handshake fails"
            ));
        }
        let problem = |message| Problem::new("bad-certificate", message);
        self.problems.replace(errors.into_iter().map(problem));
    }
}

/// Makes a default certificate that names no host, and that no client trusts.
fn self_signed() -> anyhow::Result<Arc<Certificate>> {
    let mut params = CertificateParams::default();
    let subject = &mut params.distinguished_name;
    subject.push(DnType::CommonName, "tagway default certificate");
    let key = KeyPair::generate()?;
    let chain = params.self_signed(&key)?.pem();
    Certificate::from_pem(Certificate::DEFAULT_NAME, &chain, &key.serialize_pem()).map(Arc::new)
}

fn has_files(settings: &TlsSettings) -> bool {
    settings.cert_dir.is_some() || !settings.certificates.is_empty() || settings.self_signed
}

fn has_other_source(config: &Config) -> bool {
    config.acme.is_some() || config.vault.is_some()
}

/// A TLS listener needs certificates, whereas a TCP listener may go without.
fn has_tls_listener(config: &Config) -> bool {
    config.startup.listeners.iter().any(|listener| listener.tls)
}
