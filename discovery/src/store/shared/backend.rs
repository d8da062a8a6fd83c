//! The interface between [`SharedStore`](super::SharedStore) and the place that keeps its records.
//!
//! Consul KV, Nomad Variables and the state folder each implement it. A backend stores text under
//! a full path, with check-and-set, and knows nothing of the records' formats.

use futures::future::BoxFuture;

use crate::api::ApiError;
use crate::files::state_file::StateError;

/// The version of a record, which changes with each write to its key. In Consul and Nomad, a later
/// write to any key has a higher version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) u64);

impl Version {
    /// The version of a key that does not exist.
    pub const ABSENT: Self = Self(0);
    /// A version that no key has, so that a write which expects it changes nothing.
    pub(crate) const IMPOSSIBLE: Self = Self(i64::MAX as u64);
}

/// Why a record or a lock could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Unavailable(String),
    #[error("the record {0} is damaged")]
    Damaged(String),
    #[error("the record {0} has format {1}, which this tagway does not read")]
    OtherFormat(String, u32),
}

impl From<ApiError> for StoreError {
    fn from(error: ApiError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<StateError> for StoreError {
    fn from(error: StateError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

pub(crate) type StoreFuture<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// A backend for records and locks.
pub(crate) trait RecordStore: Send + Sync {
    /// The text and version of the record at `path`, if there is one.
    fn get<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<(String, Version)>>;

    /// The full path and version of each record in `folder`. Deeper records may be included.
    fn list<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<(String, Version)>>;

    /// Returns the new version, or `None` if the record was not at the `expected` one.
    fn put<'a>(
        &'a self,
        path: &'a str,
        text: String,
        expected: Version,
    ) -> StoreFuture<'a, Option<Version>>;

    /// Returns false if the record exists at another version than the `expected` one.
    fn delete<'a>(&'a self, path: &'a str, expected: Version) -> StoreFuture<'a, bool>;

    /// Names a right on `prefix` that the token lacks to read, write or delete `path`.
    fn missing_right<'a>(
        &'a self,
        _prefix: &'a str,
        _path: &'a str,
    ) -> StoreFuture<'a, Option<String>> {
        Box::pin(async { Ok(None) })
    }

    /// Tries to take the lock at `path`. Returns `None` while another process holds it.
    fn lock<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<Box<dyn LockLease>>>;
}

/// A backend's handle on a lock that this process holds.
pub(crate) trait LockLease: Send + Sync {
    /// Extends the lease. Returns false if the store says that the lock is lost.
    fn renew(&self) -> StoreFuture<'_, bool>;

    /// Frees the lock. If the store cannot be reached, the lock expires instead.
    fn release(self: Box<Self>) -> BoxFuture<'static, ()>;
}
