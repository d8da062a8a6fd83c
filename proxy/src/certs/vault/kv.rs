//! Keeps the engine's certificates from Vault's KV store equal to the secrets there.
//!
//! A certificate goes only when Vault says that its secret is gone. A secret that is broken, or
//! cannot be read, keeps its last good certificate.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use tagway_config::{Problem, VaultSettings};
use tagway_discovery::{Vault, VaultPair};
use tagway_engine::tls::{Certificate, now};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::saved::{HeldCert, SavedCerts, certificate_name};
use super::{PROBLEM, VaultContext};
use crate::certs::{CertSource, CertStatus, ProblemSet, format_unix_time};

const SOURCE: CertSource = CertSource::VaultKv;
/// The name under which this source publishes problems and its inventory.
const PUBLISHER: &str = "vault-kv";

/// The reader of the folders in `kv`.
pub struct KvReader {
    context: VaultContext,
    certs: SavedCerts,
    problems: ProblemSet,
}

/// What one read of all folders has found. Every folder's path here ends with a slash.
#[derive(Default)]
struct Findings {
    /// The names of the secrets that exist.
    names: BTreeSet<String>,
    /// Why a secret is not in use, by its name.
    bad_secrets: BTreeMap<String, String>,
    /// Why a folder or subfolder could not be listed, by its path.
    unread_folders: BTreeMap<String, String>,
    listed_folders: Vec<String>,
    has_empty_folder: bool,
    problems: Vec<String>,
}

impl Findings {
    /// Whether the certificate stays. One from a folder that has left the config stays until every
    /// folder has shown secrets, so that a typo or a move during an outage costs nothing.
    fn keeps(&self, held: &HeldCert) -> bool {
        let is_inside = |folder: &String| held.record.origin.starts_with(folder.as_str());
        let is_unknown = if self.listed_folders.iter().any(is_inside) {
            self.unread_folders.keys().any(is_inside)
        } else {
            let is_subfolder = |path: &String| {
                let mut listed = self.listed_folders.iter();
                listed.any(|folder| path.starts_with(folder.as_str()))
            };
            self.has_empty_folder || !self.unread_folders.keys().all(is_subfolder)
        };
        is_unknown || self.names.contains(&held.record.name)
    }

    fn error_of(&self, held: &HeldCert) -> Option<String> {
        let mut unread = self.unread_folders.iter();
        let folder = unread.find(|(path, _)| held.record.origin.starts_with(path.as_str()));
        let own = self.bad_secrets.get(&held.record.name);
        own.or(folder.map(|(_, cause)| cause)).cloned()
    }
}

impl KvReader {
    pub fn new(context: VaultContext) -> Self {
        Self {
            certs: SavedCerts::new(context.state_folder.clone(), SOURCE, "vault/kv"),
            problems: ProblemSet::new(context.reporter.clone(), PUBLISHER),
            context,
        }
    }

    /// Serves the certificates that are already here if `settings` have a folder, and else none.
    pub async fn apply(&mut self, settings: Option<&VaultSettings>) {
        if settings.is_some_and(|it| !it.kv.is_empty()) {
            self.certs.load().await;
            self.publish(&Findings::default());
        } else {
            self.context.tls.set_vault_kv(Vec::new(), "");
            self.context.inventory.replace(PUBLISHER, Vec::new());
            self.problems.replace([]);
        }
    }

    /// Reads the folders for ever, if there are any. Cancels `first_read` after the first time.
    pub async fn run(
        &mut self,
        vault: &Vault,
        settings: &VaultSettings,
        first_read: &CancellationToken,
    ) {
        if settings.kv.is_empty() {
            first_read.cancel();
            return;
        }
        loop {
            let mut findings = Findings::default();
            for (index, path) in settings.kv.iter().enumerate() {
                self.read_folder(vault, path, index == 0, &mut findings)
                    .await;
            }
            self.certs.retain(|held| findings.keeps(held));
            // Whatever a client has been shown must survive a crash.
            self.certs.save().await;
            self.publish(&findings);
            first_read.cancel();
            sleep(settings.refresh).await;
        }
    }

    /// Secrets in the first folder go by their names in it, and any others by their whole paths.
    async fn read_folder(
        &mut self,
        vault: &Vault,
        path: &str,
        is_first: bool,
        findings: &mut Findings,
    ) {
        let secrets = match vault.read_certificates(path).await {
            Ok(secrets) => secrets,
            Err(cause) => {
                // An outage has a problem of its own.
                if !(cause.is_outage() && vault.is_down()) {
                    findings
                        .problems
                        .push(describe_unread(path, &cause.to_string()));
                }
                findings
                    .unread_folders
                    .insert(format!("{path}/"), cause.to_string());
                return;
            }
        };
        findings.listed_folders.push(format!("{path}/"));
        if secrets.is_empty() {
            findings.has_empty_folder = true;
            findings.problems.push(format!(
                "Vault has no secret under {path}. In [vault], kv names a folder as `vault kv list` takes it"
            ));
        }
        for (name, read) in secrets {
            let origin = format!("{path}/{name}");
            let name = if is_first { name } else { origin.clone() };
            let installed = match read {
                Ok(pair) => self.install(&name, &origin, pair),
                Err(cause) if origin.ends_with('/') => {
                    findings
                        .problems
                        .push(describe_unread(&origin, &cause.to_string()));
                    findings.unread_folders.insert(origin, cause.to_string());
                    continue;
                }
                Err(cause) => Err(cause.into()),
            };
            if let Err(cause) = installed {
                findings.problems.push(match self.certs.get(&name) {
                    Some(_) => format!(
                        "the old certificate from {origin:?} in Vault stays in use: {cause:#}"
                    ),
                    None => format!("the secret {origin:?} in Vault is not in use: {cause:#}"),
                });
                findings
                    .bad_secrets
                    .insert(name.clone(), format!("{cause:#}"));
            }
            findings.names.insert(name);
        }
    }

    fn install(&mut self, name: &str, origin: &str, pair: VaultPair) -> anyhow::Result<()> {
        if self
            .certs
            .get(name)
            .is_some_and(|it| it.is_from(origin, &pair))
        {
            return Ok(());
        }
        ensure!(!pair.chain.is_empty(), "it has no text in the field `cert`");
        ensure!(!pair.key.is_empty(), "it has no text in the field `key`");
        let held = HeldCert::new(SOURCE, name, origin, pair)?;
        let is_valid = |held: &HeldCert| held.certificate.is_valid_at(now());
        ensure!(
            is_valid(&held) || !self.certs.get(name).is_some_and(is_valid),
            "the new one is valid only from {} to {}",
            format_unix_time(held.certificate.begins),
            format_unix_time(held.certificate.expires)
        );
        let Certificate { name, hosts, .. } = &*held.certificate;
        tracing::info!(name, ?hosts, "certificate loaded");
        self.certs.insert(held);
        Ok(())
    }

    fn publish(&mut self, findings: &Findings) {
        let certificates = Vec::from_iter(self.certs.iter().map(|it| it.certificate.clone()));
        let messages = findings
            .problems
            .iter()
            .cloned()
            .chain(self.certs.problem());
        let problems = messages.map(|it| Problem::new(PROBLEM, it));

        let mut statuses = Vec::from_iter(self.certs.iter().map(|held| CertStatus {
            last_error: findings.error_of(held),
            ..CertStatus::of(SOURCE, &held.certificate)
        }));
        for (name, cause) in &findings.bad_secrets {
            if self.certs.get(name).is_none() {
                statuses.push(CertStatus {
                    last_error: Some(cause.clone()),
                    ..CertStatus::missing(SOURCE, certificate_name(SOURCE, name), Vec::new())
                });
            }
        }

        let default_name = certificate_name(SOURCE, Certificate::DEFAULT_NAME);
        self.context.tls.set_vault_kv(certificates, &default_name);
        self.context.inventory.replace(PUBLISHER, statuses);
        self.problems.replace(problems);
    }
}

fn describe_unread(folder: &str, cause: &str) -> String {
    format!(
        "the folder {folder:?} in Vault cannot be read, so its certificates stay as they are: {cause}"
    )
}
