//! Holds a set of certificates from Vault, and keeps a copy of each in the state folder.
//!
//! The copies never go to Consul or Nomad, whose readers have no right to what Vault guards.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tagway_discovery::{Record, SharedStore, StoreError, VaultPair, Version};
use tagway_engine::tls::{Certificate, now};
use xxhash_rust::xxh3::xxh3_128;

use crate::certs::CertSource;

/// A certificate's record. The field names are the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedCert {
    /// The secret's name in its folder, or the host that it was issued for.
    pub name: String,
    /// The path in Vault that it came from.
    pub origin: String,
    /// When tagway received it, in Unix time.
    pub obtained: i64,
    chain: String,
    key: String,
}

impl Record for SavedCert {
    const FORMAT: u32 = 1;
}

/// A record together with its parsed certificate.
pub struct HeldCert {
    pub record: SavedCert,
    pub certificate: Arc<Certificate>,
}

impl HeldCert {
    pub fn new(
        source: CertSource,
        name: &str,
        origin: &str,
        pair: VaultPair,
    ) -> anyhow::Result<Self> {
        Self::parse(
            source,
            SavedCert {
                name: name.to_owned(),
                origin: origin.to_owned(),
                obtained: now(),
                chain: pair.chain,
                key: pair.key,
            },
        )
    }

    fn parse(source: CertSource, record: SavedCert) -> anyhow::Result<Self> {
        let name = certificate_name(source, &record.name);
        let mut certificate = Certificate::from_pem(&name, &record.chain, &record.key)?;
        ensure!(
            certificate.is_for_servers(),
            "its extended key usage does not allow TLS servers"
        );
        // Fabio picks a certificate by its common name too.
        if certificate.hosts.is_empty() {
            certificate.hosts.extend(certificate.common_name.clone());
        }
        Ok(Self {
            record,
            certificate: Arc::new(certificate),
        })
    }

    pub fn is_from(&self, origin: &str, pair: &VaultPair) -> bool {
        let record = &self.record;
        record.origin == origin && record.chain == pair.chain && record.key == pair.key
    }
}

/// A certificate's name in the expiry metric and in `tagway certs`.
pub fn certificate_name(source: CertSource, name: &str) -> String {
    format!("{}/{name}", source.name())
}

/// Certificates by name.
pub struct SavedCerts {
    store: SharedStore,
    source: CertSource,
    folder: &'static str,
    is_loaded: bool,
    held: BTreeMap<String, HeldCert>,
    /// The names whose copy is yet to be written or deleted.
    unsaved: BTreeSet<String>,
    save_error: Option<String>,
}

impl SavedCerts {
    pub fn new(store: SharedStore, source: CertSource, folder: &'static str) -> Self {
        Self {
            store,
            source,
            folder,
            is_loaded: false,
            held: BTreeMap::new(),
            unsaved: BTreeSet::new(),
            save_error: None,
        }
    }

    /// Reads the copies, unless that has been done.
    pub async fn load(&mut self) {
        if std::mem::replace(&mut self.is_loaded, true) {
            return;
        }
        let listed = self.store.list(self.folder).await.unwrap_or_else(|cause| {
            tracing::warn!("no saved certificate from Vault is used: {cause}");
            BTreeMap::new()
        });
        for key in listed.into_keys() {
            match self.read(&key).await {
                Ok(held) => self
                    .held
                    .extend(held.map(|it| (it.record.name.clone(), it))),
                Err(cause) => tracing::warn!(key, "a saved certificate is not used: {cause:#}"),
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&HeldCert> {
        self.held.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &HeldCert> {
        self.held.values()
    }

    pub fn insert(&mut self, held: HeldCert) {
        self.unsaved.insert(held.record.name.clone());
        self.held.insert(held.record.name.clone(), held);
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&HeldCert) -> bool) {
        for (name, held) in self.held.extract_if(.., |_, held| !keeps(held)) {
            tracing::info!(name = held.certificate.name, "certificate removed");
            self.unsaved.insert(name);
        }
    }

    /// Brings the copies up to date. What fails is tried again at the next call.
    pub async fn save(&mut self) {
        self.save_error = None;
        for name in self.unsaved.clone() {
            match self.write(&name).await {
                Ok(true) => {
                    self.unsaved.remove(&name);
                }
                Ok(false) => {}
                Err(cause) => {
                    self.save_error = Some(cause.to_string());
                    // Any other error concerns only this record.
                    if matches!(cause, StoreError::Unavailable(_)) {
                        return;
                    }
                }
            }
        }
    }

    /// The problem to report, if the last save failed.
    pub fn problem(&self) -> Option<String> {
        let cause = self.save_error.as_ref()?;
        Some(format!(
            "certificates from Vault cannot be saved, so a restart needs Vault: {cause}"
        ))
    }

    async fn read(&self, key: &str) -> anyhow::Result<Option<HeldCert>> {
        let stored = self.store.get::<SavedCert>(key).await?;
        stored
            .map(|(record, _)| HeldCert::parse(self.source, record))
            .transpose()
    }

    /// Returns false if another process wrote first, as one may during an upgrade.
    async fn write(&self, name: &str) -> Result<bool, StoreError> {
        let key = format!("{}/{:032x}", self.folder, xxh3_128(name.as_bytes()));
        let version = match self.store.get::<SavedCert>(&key).await {
            Ok(stored) => stored.map(|(_, version)| version),
            Err(StoreError::Damaged(_)) => self.store.list(self.folder).await?.remove(&key),
            Err(cause) => return Err(cause),
        };
        let version = version.unwrap_or(Version::ABSENT);
        match self.held.get(name) {
            Some(held) => Ok(self.store.put(&key, &held.record, version).await?.is_some()),
            None => self.store.delete(&key, version).await,
        }
    }
}
