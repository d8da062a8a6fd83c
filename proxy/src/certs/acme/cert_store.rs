//! Keeps the host records of one ACME directory in memory, and syncs them with two stores.
//!
//! The shared store passes certificates between replicas. A copy in the state folder lets a replica
//! start with its certificates while the shared store is unreachable.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use tagway_discovery::{SharedStore, StoreError, Version};

use super::StoreKeys;
use super::host::{Host, HostRecord};
use super::throttle::Throttle;

/// This replica's view of all hosts.
pub struct CertStore {
    pub keys: StoreKeys,
    store: SharedStore,
    /// The copy in the state folder, or `None` if there is no folder or `store` is itself in it.
    local_copy: Option<SharedStore>,
    /// The hosts, by store key.
    entries: BTreeMap<String, Entry>,
    /// Why a record cannot be read, by store key. Such a record is never overwritten.
    pub record_errors: BTreeMap<String, String>,
    /// The CA's own record. `push` writes a change to it.
    pub throttle: Throttle,
    /// The CA's record and its version in the shared store, when it was last seen.
    stored_throttle: (Throttle, Version),
}

/// A host, and how far each store is up to date with it.
struct Entry {
    host: Host,
    /// The record's version in the shared store, when it was last seen.
    version: Version,
    /// Whether that version holds all that `host` does.
    is_stored: bool,
    /// Whether the local copy holds all that `host` does.
    is_copied: bool,
}

impl CertStore {
    /// Loads the local copy. The shared store is not read until [`Self::pull`].
    pub async fn open(
        keys: StoreKeys,
        store: SharedStore,
        local_copy: Option<SharedStore>,
    ) -> Self {
        let mut entries = BTreeMap::new();
        if let Some(copy) = &local_copy {
            let listed = list(copy, &keys).await.unwrap_or_default();
            for key in listed.into_keys() {
                match read(copy, &keys, &key).await {
                    Ok(Some((host, _))) => {
                        entries.insert(key, Entry::new(host));
                    }
                    Ok(None) => {}
                    Err(cause) => tracing::warn!("a saved certificate is not used: {cause:#}"),
                }
            }
        }
        Self {
            keys,
            store,
            local_copy,
            entries,
            record_errors: BTreeMap::new(),
            throttle: Throttle::default(),
            stored_throttle: (Throttle::default(), Version::ABSENT),
        }
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.entries.values().map(|entry| &entry.host)
    }

    pub fn host(&self, name: &str) -> Option<&Host> {
        self.entries
            .get(&self.keys.host(name))
            .map(|entry| &entry.host)
    }

    /// Reads the records that have changed in the shared store. A certificate that the store has
    /// lost stays in memory, and the next `push` restores it.
    pub async fn pull(&mut self) -> anyhow::Result<()> {
        let listed = list(&self.store, &self.keys).await?;
        self.record_errors.clear();
        self.entries.retain(|key, entry| {
            if !listed.contains_key(key) {
                // Deleting a record is how an operator ends a backoff.
                entry.host.record.retry_at = 0;
                entry.host.record.retry_after = 0;
                entry.version = Version::ABSENT;
                entry.is_stored = false;
            }
            listed.contains_key(key) || entry.host.certificate.is_some()
        });
        for (key, version) in listed {
            let known = self.entries.get(&key);
            if known.is_some_and(|known| known.version == version) {
                continue;
            }
            match read(&self.store, &self.keys, &key).await {
                Ok(Some((mut host, version))) => {
                    let stored = host.record.clone();
                    if let Some(known) = known {
                        host.keep_newer(&known.host);
                    }
                    let entry = Entry {
                        version,
                        is_stored: host.record == stored,
                        ..Entry::new(host)
                    };
                    self.entries.insert(key, entry);
                }
                Ok(None) => {}
                Err(cause) if matches!(cause.downcast_ref(), Some(StoreError::Unavailable(_))) => {
                    return Err(cause);
                }
                Err(cause) => {
                    self.record_errors.insert(key, format!("{cause:#}"));
                }
            }
        }
        self.pull_throttle().await
    }

    async fn pull_throttle(&mut self) -> anyhow::Result<()> {
        let key = self.keys.throttle();
        match self.store.get::<Throttle>(&key).await {
            Ok(stored) => {
                let stored = stored.unwrap_or((Throttle::default(), Version::ABSENT));
                if stored != self.stored_throttle {
                    self.throttle = stored.0.clone();
                    self.stored_throttle = stored;
                }
            }
            Err(cause @ StoreError::Unavailable(_)) => return Err(cause.into()),
            Err(cause) => {
                self.record_errors.insert(key, cause.to_string());
            }
        }
        Ok(())
    }

    /// Changes a host in memory. `push` and `save_local_copy` write it.
    pub fn set(&mut self, host: Host) {
        let key = self.keys.host(&host.record.name);
        let mut entry = Entry::new(host);
        entry.version = self
            .entries
            .get(&key)
            .map_or(Version::ABSENT, |old| old.version);
        self.entries.insert(key, entry);
    }

    /// Writes the records that the shared store lacks. Returns false if another replica changed one
    /// of them first.
    pub async fn push(&mut self) -> anyhow::Result<bool> {
        let mut all_written = true;
        for (key, entry) in &mut self.entries {
            if entry.is_stored || self.record_errors.contains_key(key) {
                continue;
            }
            match self
                .store
                .put(key, &entry.host.record, entry.version)
                .await?
            {
                Some(version) => {
                    entry.version = version;
                    entry.is_stored = true;
                }
                None => all_written = false,
            }
        }
        let (key, (stored, version)) = (self.keys.throttle(), &self.stored_throttle);
        if self.throttle != *stored
            && !self.record_errors.contains_key(&key)
            && let Some(version) = self.store.put(&key, &self.throttle, *version).await?
        {
            self.stored_throttle = (self.throttle.clone(), version);
        }
        Ok(all_written)
    }

    /// Writes new certificates to the state folder.
    pub async fn save_local_copy(&mut self) -> anyhow::Result<()> {
        let Some(copy) = &self.local_copy else {
            return Ok(());
        };
        let needs_copy = |entry: &Entry| !entry.is_copied && entry.host.certificate.is_some();
        if !self.entries.values().any(needs_copy) {
            return Ok(());
        }
        let listed = list(copy, &self.keys).await?;
        for (key, entry) in &mut self.entries {
            if needs_copy(entry) {
                let version = listed.get(key).copied().unwrap_or(Version::ABSENT);
                entry.is_copied = copy.put(key, &entry.host.record, version).await?.is_some();
            }
        }
        Ok(())
    }

    pub async fn remove(&mut self, name: &str) -> anyhow::Result<()> {
        let key = self.keys.host(name);
        if let Some(entry) = self.entries.remove(&key) {
            self.store.delete(&key, entry.version).await?;
        }
        if let Some(copy) = &self.local_copy
            && let Some((_, version)) = copy.get::<HostRecord>(&key).await?
        {
            copy.delete(&key, version).await?;
        }
        Ok(())
    }
}

impl Entry {
    fn new(host: Host) -> Self {
        Self {
            host,
            version: Version::ABSENT,
            is_stored: false,
            is_copied: false,
        }
    }
}

/// Lists the records of all certificates.
async fn list(
    store: &SharedStore,
    keys: &StoreKeys,
) -> Result<BTreeMap<String, Version>, StoreError> {
    let mut listed = store.list(&keys.hosts()).await?;
    listed.extend(store.list(&keys.shared_certs()).await?);
    Ok(listed)
}

/// Reads and parses one record, and checks that it belongs under `key`.
async fn read(
    store: &SharedStore,
    keys: &StoreKeys,
    key: &str,
) -> anyhow::Result<Option<(Host, Version)>> {
    let Some((record, version)) = store.get::<HostRecord>(key).await? else {
        return Ok(None);
    };
    ensure!(
        keys.host(&record.name) == key,
        "the record {key} is another host's"
    );
    let host = Host::parse(record).with_context(|| format!("the record {key} is damaged"))?;
    Ok(Some((host, version)))
}
