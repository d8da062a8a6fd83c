//! Keeps shared records as private files in the state folder, which two processes use during an
//! upgrade.
//!
//! Each record has a backup, from which a damaged record is restored. A missing record counts as
//! deleted.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::backend::{LockLease, RecordStore, StoreError, StoreFuture, Version};
use crate::files::state_file::{Checksum, StateFile, Syntax};

pub(crate) const LOCAL_FOLDER: &str = "shared";
const EXTENSION: &str = ".json";
/// The version under which a damaged record with no backup is listed. A write that expects it
/// replaces the record.
const DAMAGED: Version = Version(u64::MAX);

/// The backend for the state folder. `root` is `None` if there is no state folder.
#[derive(Clone)]
pub(crate) struct LocalRecords {
    root: Option<PathBuf>,
}

/// The content of a record's file. The default stands for a missing file.
#[derive(Default, Serialize, Deserialize)]
struct StoredRecord {
    version: u64,
    record: String,
}

/// A lock in the state folder is a file lock. It needs no renewal, and lasts until the file closes.
impl LockLease for File {
    fn renew(&self) -> StoreFuture<'_, bool> {
        Box::pin(async { Ok(true) })
    }

    fn release(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { drop(self) })
    }
}

impl RecordStore for LocalRecords {
    fn get<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<(String, Version)>> {
        Box::pin(async move {
            self.run_blocking(path, |location| {
                let StoredRecord { version, record } = read_and_repair(location)?;
                if Version(version) == Version::ABSENT {
                    return Ok(None);
                }
                Ok(Some((record, Version(version))))
            })
            .await
        })
    }

    fn list<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<(String, Version)>> {
        Box::pin(async move {
            let prefix = folder.to_owned();
            self.run_blocking(folder, move |location| {
                let entries = match fs::read_dir(location) {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                    entries => entries.map_err(io_error(location))?,
                };
                let listed = entries.flatten().filter_map(|entry| {
                    let name = entry.file_name();
                    let name = name.to_str()?.strip_suffix(EXTENSION)?;
                    // A damaged file is listed too, so that reading it reports the damage.
                    let stored = read_and_repair(&location.join(name));
                    let version = stored.map_or(DAMAGED, |stored| Version(stored.version));
                    Some((format!("{prefix}{name}"), version))
                });
                Ok(listed.collect())
            })
            .await
        })
    }

    fn put<'a>(
        &'a self,
        path: &'a str,
        record: String,
        expected: Version,
    ) -> StoreFuture<'a, Option<Version>> {
        Box::pin(async move {
            self.run_blocking(path, move |location| {
                let _folder_lock = lock_folder(location)?;
                let file = file(location);
                let found = match read(location) {
                    Err(StoreError::Damaged(_))
                        if expected == DAMAGED && !file.has_other_format() =>
                    {
                        tracing::warn!(file = %file.path().display(), "replacing a damaged record");
                        DAMAGED
                    }
                    stored => Version(stored?.version),
                };
                if found != expected {
                    return Ok(None);
                }
                // The version is random, since a counter would repeat itself after a deletion.
                let version = fastrand::u64(1..u64::MAX);
                let text = file.encode(&StoredRecord { version, record })?;
                file.write(&text)?;
                // The record is stored, and the next read tries the backup again.
                if let Err(error) = file.back_up(&text) {
                    tracing::warn!("a record has no backup: {error}");
                }
                Ok(Some(Version(version)))
            })
            .await
        })
    }

    fn delete<'a>(&'a self, path: &'a str, expected: Version) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            self.run_blocking(path, move |location| {
                let _folder_lock = lock_folder(location)?;
                match Version(read(location)?.version) {
                    Version::ABSENT => Ok(true),
                    found if found != expected => Ok(false),
                    _ => {
                        fs::remove_file(file(location).path()).map_err(io_error(location))?;
                        fs::remove_file(file(location).backup().path()).ok();
                        Ok(true)
                    }
                }
            })
            .await
        })
    }

    /// The lock lasts until the file is closed.
    fn lock<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Option<Box<dyn LockLease>>> {
        Box::pin(async move {
            self.run_blocking(path, |location| {
                file(location).create_folder()?;
                let opened = File::options()
                    .append(true)
                    .create(true)
                    .mode(0o600)
                    .open(location);
                let opened = opened.map_err(io_error(location))?;
                match opened.try_lock() {
                    Ok(()) => Ok(Some(Box::new(opened) as Box<dyn LockLease>)),
                    Err(TryLockError::WouldBlock) => Ok(None),
                    Err(TryLockError::Error(error)) => Err(io_error(location)(error)),
                }
            })
            .await
        })
    }
}

impl LocalRecords {
    pub fn new(state_dir: Option<&Path>) -> Self {
        let root = state_dir.map(|folder| folder.join(LOCAL_FOLDER));
        Self { root }
    }

    /// Runs `work` on a blocking thread, with the file system path that `path` stands for.
    async fn run_blocking<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let nowhere =
            || StoreError::Unavailable("there is no state folder: set --state-dir".into());
        let location = self.root.as_ref().ok_or_else(nowhere)?.join(path);
        let done = spawn_blocking(move || work(&location)).await;
        done.map_err(|error| StoreError::Unavailable(error.to_string()))?
    }
}

fn file(location: &Path) -> StateFile {
    let name = location.file_name().unwrap_or_default().display();
    StateFile::new(
        folder(location),
        &format!("{name}{EXTENSION}"),
        Syntax::Json,
        1,
    )
}

fn folder(location: &Path) -> &Path {
    location.parent().unwrap_or(location)
}

/// The record, or its backup if it is damaged.
fn read(location: &Path) -> Result<StoredRecord, StoreError> {
    let file = file(location);
    // The parser's own message may quote the record, so it is dropped.
    if let Ok(stored) = file.read() {
        return Ok(stored.unwrap_or_default());
    }
    if !file.has_other_format()
        && let Ok(Some(stored)) = file.backup().read()
    {
        return Ok(stored);
    }
    Err(match File::open(file.path()) {
        Ok(_) => StoreError::Damaged(file.path().display().to_string()),
        Err(error) => io_error(file.path())(error),
    })
}

/// As `read`, and writes whichever of the record and its backup lacks the result.
/// A repair that fails is tried again at the next read.
fn read_and_repair(location: &Path) -> Result<StoredRecord, StoreError> {
    let (file, stored) = (file(location), read(location)?);
    let checksum = Checksum::of(&file.encode(&stored)?);
    let is_whole = file.holds(checksum) && file.backup().holds(checksum);
    if is_whole || stored.version == Version::ABSENT.0 {
        return Ok(stored);
    }
    let Ok(_folder_lock) = lock_folder(location) else {
        return Ok(stored);
    };
    // Another writer may have had the lock first.
    let stored = read(location)?;
    if stored.version == Version::ABSENT.0 {
        return Ok(stored);
    }
    let text = file.encode(&stored)?;
    if file.read::<StoredRecord>().is_ok() {
        file.back_up(&text).ok();
    } else {
        let restored = file.write(&text).is_ok();
        let file = file.path().display();
        tracing::warn!(%file, restored, "a record is damaged, so its backup is used");
    }
    Ok(stored)
}

/// Keeps other writers out of the folder until the result is dropped.
fn lock_folder(location: &Path) -> Result<File, StoreError> {
    file(location).create_folder()?;
    let folder_lock =
        File::open(folder(location)).and_then(|folder| folder.lock().map(|()| folder));
    folder_lock.map_err(io_error(location))
}

fn io_error(location: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Unavailable(format!("{}: {error}", location.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn one_record() -> (tempfile::TempDir, LocalRecords, PathBuf, Version) {
        let folder = tempfile::tempdir().unwrap();
        let records = LocalRecords::new(Some(folder.path()));
        let version = records.put("a/key", "text".into(), Version::ABSENT).await;
        let path = folder.path().join("shared/a/key.json");
        (folder, records, path, version.unwrap().unwrap())
    }

    #[tokio::test]
    async fn a_damaged_record_is_restored_and_a_deleted_one_is_not() {
        let (_folder, records, path, version) = one_record().await;
        let whole = fs::read(&path).unwrap();
        for damaged in [&b""[..], &whole[..20], b"\0\xff"] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(
                records.get("a/key").await.unwrap(),
                Some(("text".into(), version))
            );
            assert_eq!(fs::read(&path).unwrap(), whole);
        }
        assert_eq!(
            records.list("a/").await.unwrap(),
            [("a/key".into(), version)]
        );
        fs::remove_file(&path).unwrap();
        assert_eq!(records.get("a/key").await.unwrap(), None);
    }

    #[tokio::test]
    async fn a_damaged_record_with_no_backup_can_be_replaced_but_another_format_cannot() {
        let (_folder, records, path, _) = one_record().await;
        fs::write(&path, r#"{"format":2}"#).unwrap();
        assert!(records.get("a/key").await.is_err());
        assert!(records.put("a/key", "new".into(), DAMAGED).await.is_err());

        fs::write(&path, "").unwrap();
        fs::remove_file(path.with_extension("json.last-good")).unwrap();
        assert!(records.get("a/key").await.is_err());
        let listed = records.list("a/").await.unwrap()[0].1;
        records.put("a/key", "new".into(), listed).await.unwrap();
        assert_eq!(records.get("a/key").await.unwrap().unwrap().0, "new");
    }
}
