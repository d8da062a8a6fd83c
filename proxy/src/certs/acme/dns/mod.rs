//! Publishes the TXT records of DNS-01 challenges, and removes them again (RFC 8555, section 8.4).
//!
//! A record is set by a program ([`exec`]) or by a dynamic update ([`rfc2136`]), at the name that
//! [`lookup`] finds, and [`propagation`] waits until it is visible. The records are listed in the
//! shared store before they are set, so that the next order removes those that a crash has left.

mod exec;
mod lookup;
mod propagation;
mod rfc2136;

use std::fmt;

use anyhow::{Context, bail, ensure};
use hickory_proto::rr::Name;
use serde::{Deserialize, Serialize};
use tagway_config::{AcmeDns, DnsProvider};
use tagway_discovery::{Record, SharedStore, StoreError, Version};
use tokio::time::{sleep, timeout};

use lookup::Resolvers;

/// One value at one name. The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct TxtRecord {
    /// The fully qualified name, with its trailing dot.
    name: String,
    value: String,
}

impl TxtRecord {
    fn dns_name(&self) -> anyhow::Result<Name> {
        Ok(Name::from_ascii(&self.name)?)
    }
}

/// The records that may be in DNS, as the shared store lists them.
#[derive(Serialize, Deserialize)]
struct Journal(Vec<TxtRecord>);

impl Record for Journal {
    const FORMAT: u32 = 1;
}

/// What a provider does to a record. It displays as lego's word for it.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Present,
    Cleanup,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Present => "present",
            Self::Cleanup => "cleanup",
        })
    }
}

/// The records of one order. Its owner must hold the lock for DNS, and must call
/// [`Self::clean_up`] however [`Self::publish`] ends, even if it is cancelled.
pub struct DnsChallenges<'a> {
    settings: &'a AcmeDns,
    store: &'a SharedStore,
    journal_key: String,
    /// The version of the journal, once this order has written it.
    journal_version: Option<Version>,
    /// The records that the provider was asked for, whether or not it succeeded.
    presented: Vec<TxtRecord>,
}

impl<'a> DnsChallenges<'a> {
    pub fn new(settings: &'a AcmeDns, store: &'a SharedStore, journal_key: String) -> Self {
        Self {
            settings,
            store,
            journal_key,
            journal_version: None,
            presented: Vec::new(),
        }
    }

    /// Sets a record for each pair of a domain and a value, and waits until all are visible.
    pub async fn publish(&mut self, challenges: &[(String, String)]) -> anyhow::Result<()> {
        let settings = self.settings;
        let version = self.remove_leftovers().await?;
        let resolvers = Resolvers::of(settings).await?;
        let mut records = Vec::new();
        for (domain, value) in challenges {
            let name = Name::from_ascii(format!("_acme-challenge.{domain}."))?;
            records.push(TxtRecord {
                name: resolvers.follow_cnames(name).await?.to_ascii(),
                value: value.clone(),
            });
        }
        let journal = Journal(records.clone());
        self.journal_version = self.store.put(&self.journal_key, &journal, version).await?;
        ensure!(
            self.journal_version.is_some(),
            "another replica is ordering too"
        );
        for record in &records {
            self.presented.push(record.clone());
            let added = self.apply(Action::Present, record).await;
            added.with_context(|| format!("cannot add the TXT record {}", record.name))?;
        }
        sleep(settings.propagation_delay).await;
        if settings.propagation_check {
            propagation::wait(settings, &resolvers, &records).await?;
        }
        Ok(())
    }

    /// Removes this order's records. Those that cannot be removed stay in the journal.
    pub async fn clean_up(self) {
        let Some(version) = self.journal_version else {
            return;
        };
        let left = self.remove(&self.presented).await;
        let key = &self.journal_key;
        let written = if left.is_empty() {
            self.store.delete(key, version).await.map(drop)
        } else {
            self.store.put(key, &Journal(left), version).await.map(drop)
        };
        if let Err(cause) = written {
            tracing::warn!("the next order removes the same TXT records again: {cause}");
        }
    }

    /// Makes one more try at the records that an earlier order has left, and returns the journal's
    /// version.
    async fn remove_leftovers(&self) -> anyhow::Result<Version> {
        match self.store.get::<Journal>(&self.journal_key).await {
            Ok(Some((journal, version))) => {
                self.remove(&journal.0).await;
                Ok(version)
            }
            Ok(None) => Ok(Version::ABSENT),
            // A damaged journal is replaced, or it would block every order.
            Err(cause @ StoreError::Damaged(_)) => {
                tracing::warn!("old TXT records may be left in DNS: {cause}");
                let (folder, _) = self.journal_key.rsplit_once('/').unwrap_or_default();
                let version = self.store.list(folder).await?.remove(&self.journal_key);
                Ok(version.unwrap_or(Version::ABSENT))
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Returns the records that could not be removed.
    async fn remove(&self, records: &[TxtRecord]) -> Vec<TxtRecord> {
        let mut left = Vec::new();
        for record in records {
            if let Err(cause) = self.apply(Action::Cleanup, record).await {
                let TxtRecord { name, value } = record;
                tracing::warn!("cannot remove the TXT record {name} {value:?}: {cause:#}");
                left.push(record.clone());
            }
        }
        left
    }

    async fn apply(&self, action: Action, record: &TxtRecord) -> anyhow::Result<()> {
        let limit = self.settings.timeout;
        match &self.settings.provider {
            DnsProvider::Exec(program) => exec::run(program, action, record, limit).await,
            DnsProvider::Rfc2136(server) => {
                let updated = timeout(limit, rfc2136::update(server, action, record)).await;
                updated.with_context(|| format!("{} timed out", server.nameserver))?
            }
            _ => bail!("the DNS provider is unknown"),
        }
    }
}
