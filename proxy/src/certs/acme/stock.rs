//! The hosts of one directory: in memory, in the shared store, and copied to the state folder.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use tagway_discovery::{SharedStore, StoreError, Version};

use super::Keys;
use super::host::{Host, HostRecord};

pub struct Stock {
    pub keys: Keys,
    store: SharedStore,
    /// `None` where the store is itself in the state folder.
    copy: Option<SharedStore>,
    /// By key.
    entries: BTreeMap<String, Entry>,
    /// What is wrong with single records, by key.
    pub faults: BTreeMap<String, String>,
}

struct Entry {
    host: Host,
    /// In the shared store, when last seen.
    version: Version,
    /// Whether that version holds all that `host` does.
    is_stored: bool,
    is_copied: bool,
}

impl Stock {
    /// Begins with what the state folder has.
    pub async fn open(keys: Keys, store: SharedStore, copy: Option<SharedStore>) -> Self {
        let mut entries = BTreeMap::new();
        if let Some(copy) = &copy {
            let listed = copy.list(&keys.hosts()).await.unwrap_or_default();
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
            copy,
            entries,
            faults: BTreeMap::new(),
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

    /// Reads what has changed in the store. A certificate that it has lost is kept.
    pub async fn pull(&mut self) -> anyhow::Result<()> {
        let listed = self.store.list(&self.keys.hosts()).await?;
        self.faults.clear();
        self.entries.retain(|key, entry| {
            if !listed.contains_key(key) {
                // Deleting a record is how an operator ends a back-off.
                entry.host.record.retry_at = 0;
                (entry.version, entry.is_stored) = (Version::ABSENT, false);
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
                    known.inspect(|known| host.keep_newer(&known.host));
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
                    self.faults.insert(key, format!("{cause:#}"));
                }
            }
        }
        Ok(())
    }

    /// Changes a host in memory. `push` and `save_copy` write it.
    pub fn set(&mut self, host: Host) {
        let key = self.keys.host(&host.record.name);
        let mut entry = Entry::new(host);
        entry.version = self
            .entries
            .get(&key)
            .map_or(Version::ABSENT, |old| old.version);
        self.entries.insert(key, entry);
    }

    /// Writes what the store lacks. False if another replica got in between.
    pub async fn push(&mut self) -> anyhow::Result<bool> {
        let mut all_written = true;
        for (key, entry) in &mut self.entries {
            if entry.is_stored || self.faults.contains_key(key) {
                continue;
            }
            match self
                .store
                .put(key, &entry.host.record, entry.version)
                .await?
            {
                Some(version) => (entry.version, entry.is_stored) = (version, true),
                None => all_written = false,
            }
        }
        Ok(all_written)
    }

    pub async fn save_copy(&mut self) -> anyhow::Result<()> {
        let Some(copy) = &self.copy else {
            return Ok(());
        };
        let needs_copy = |entry: &Entry| !entry.is_copied && entry.host.certificate.is_some();
        if !self.entries.values().any(needs_copy) {
            return Ok(());
        }
        let listed = copy.list(&self.keys.hosts()).await?;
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
        if let Some(copy) = &self.copy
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

async fn read(
    store: &SharedStore,
    keys: &Keys,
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
