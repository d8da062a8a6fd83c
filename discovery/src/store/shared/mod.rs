//! Small records and locks that replicas share, in Consul KV, Nomad Variables or the state folder.
//!
//! A key is made of letters, digits, `-`, `_` and `/`, and with its prefix has at most 128 of them.
//! No error here quotes a record, since any may hold a secret.

mod backend;
mod local;
mod lock;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) use self::backend::{LockLease, RecordStore, StoreFuture};
pub use self::backend::{StoreError, Version};
pub(crate) use self::local::LOCAL_FOLDER;
pub use self::lock::Lock;
pub(crate) use self::lock::{LOCK_DELAY, LOCK_TTL};

/// A value that a [`SharedStore`] can hold.
pub trait Record: Serialize + DeserializeOwned {
    /// The format number, which is stored with the record. Reading a record of another format is an
    /// error.
    const FORMAT: u32;
}

/// The records and locks under one prefix. Every write is a check-and-set.
#[derive(Clone)]
pub struct SharedStore {
    backend: Arc<dyn RecordStore>,
    /// Ends with a slash.
    prefix: String,
}

/// A record as it is stored. The field names are a stored format.
#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    value: T,
}

impl SharedStore {
    pub(crate) fn new(backend: impl RecordStore + 'static, prefix: &str) -> Self {
        let prefix = format!("{}/", prefix.trim_matches('/'));
        Self {
            backend: Arc::new(backend),
            prefix,
        }
    }

    /// Shared only by the processes that use `state_dir`. Without one, every call fails.
    pub fn local(state_dir: Option<&Path>, prefix: &str) -> Self {
        Self::new(local::LocalRecords::new(state_dir), prefix)
    }

    pub async fn get<T: Record>(&self, key: &str) -> Result<Option<(T, Version)>, StoreError> {
        let path = self.path(key);
        let Some((text, version)) = self.backend.get(&path).await? else {
            return Ok(None);
        };
        let damaged = |_| StoreError::Damaged(path.clone());
        let envelope: Envelope<_> = serde_json::from_str(&text).map_err(damaged)?;
        if envelope.format != T::FORMAT {
            return Err(StoreError::OtherFormat(path, envelope.format));
        }
        let record = serde_json::from_value(envelope.value).map_err(damaged)?;
        Ok(Some((record, version)))
    }

    /// The full keys and versions right under `folder`. Keys that the token may not read are left
    /// out.
    pub async fn list(&self, folder: &str) -> Result<BTreeMap<String, Version>, StoreError> {
        let path = self.path(&format!("{folder}/"));
        let listed = self.backend.list(&path).await?;
        let child = |(found, version): (String, Version)| {
            let name = found.strip_prefix(&path)?;
            (!name.is_empty() && !name.contains('/')).then(|| (format!("{folder}/{name}"), version))
        };
        Ok(listed.into_iter().filter_map(child).collect())
    }

    /// Returns the new version, or `None` if the key was not at the `expected` one.
    pub async fn put<T: Record>(
        &self,
        key: &str,
        value: &T,
        expected: Version,
    ) -> Result<Option<Version>, StoreError> {
        let path = self.path(key);
        let format = T::FORMAT;
        let text = serde_json::to_string(&Envelope { format, value })
            .map_err(|_| StoreError::Damaged(path.clone()))?;
        self.backend.put(&path, text, expected).await
    }

    /// Deletes a record. Returns false if the key exists at another version than the `expected`
    /// one.
    pub async fn delete(&self, key: &str, expected: Version) -> Result<bool, StoreError> {
        self.backend.delete(&self.path(key), expected).await
    }

    /// Names the right that the token lacks to read, write or delete `key`, if any. The check
    /// changes nothing in the store.
    pub async fn missing_right(&self, key: &str) -> Result<Option<String>, StoreError> {
        let path = self.path(key);
        self.backend.missing_right(&self.prefix, &path).await
    }

    /// Takes a lock, or returns `None` while another process holds it. `key` must not be that of a
    /// record.
    pub async fn try_lock(&self, key: &str) -> Result<Option<Lock>, StoreError> {
        Lock::acquire(self.backend.as_ref(), &self.path(key)).await
    }

    fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }
}
