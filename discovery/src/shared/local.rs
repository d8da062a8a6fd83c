//! Shared records as private files in the state folder. Two processes use it during an upgrade.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::{StoreError, Version};
use crate::state_file::{StateError, StateFile, Syntax};

const ENDING: &str = ".json";

#[derive(Clone)]
pub(crate) struct Records {
    root: Option<PathBuf>,
}

/// The default stands for a missing file.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u64,
    record: String,
}

impl From<StateError> for StoreError {
    fn from(error: StateError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl Records {
    pub fn new(state_dir: Option<&Path>) -> Self {
        let root = state_dir.map(|folder| folder.join("shared"));
        Self { root }
    }

    pub async fn get(&self, path: &str) -> Result<Option<(String, Version)>, StoreError> {
        self.at(path, |place| {
            let Stored { version, record } = read(place)?;
            Ok(Some((record, Version(version))).filter(|(_, found)| *found != Version::ABSENT))
        })
        .await
    }

    pub async fn list(&self, folder: &str) -> Result<Vec<(String, Version)>, StoreError> {
        let prefix = folder.to_owned();
        self.at(folder, move |place| {
            let entries = match fs::read_dir(place) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries.map_err(failed(place))?,
            };
            let listed = entries.flatten().filter_map(|entry| {
                let name = entry.file_name();
                let name = name.to_str()?.strip_suffix(ENDING)?;
                // A damaged file is listed too, so that reading it reports the damage.
                let version = read(&place.join(name)).map_or(u64::MAX, |stored| stored.version);
                Some((format!("{prefix}{name}"), Version(version)))
            });
            Ok(listed.collect())
        })
        .await
    }

    pub async fn put(
        &self,
        path: &str,
        record: String,
        expected: Version,
    ) -> Result<Option<Version>, StoreError> {
        self.at(path, move |place| {
            let _turn = take_turn(place)?;
            if read(place)?.version != expected.0 {
                return Ok(None);
            }
            // A counter would repeat itself after a deletion.
            let version = fastrand::u64(1..u64::MAX);
            file(place).write(&Stored { version, record })?;
            Ok(Some(Version(version)))
        })
        .await
    }

    pub async fn delete(&self, path: &str, expected: Version) -> Result<bool, StoreError> {
        self.at(path, move |place| {
            let _turn = take_turn(place)?;
            match Version(read(place)?.version) {
                Version::ABSENT => Ok(true),
                found if found != expected => Ok(false),
                _ => (fs::remove_file(file(place).path()).map(|()| true)).map_err(failed(place)),
            }
        })
        .await
    }

    /// The lock lasts until the file is closed.
    pub async fn lock(&self, path: &str) -> Result<Option<File>, StoreError> {
        self.at(path, |place| {
            file(place).create_folder()?;
            let opened = (File::options().append(true).create(true).mode(0o600)).open(place);
            let opened = opened.map_err(failed(place))?;
            match opened.try_lock() {
                Ok(()) => Ok(Some(opened)),
                Err(TryLockError::WouldBlock) => Ok(None),
                Err(TryLockError::Error(error)) => Err(failed(place)(error)),
            }
        })
        .await
    }

    async fn at<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let nowhere =
            || StoreError::Unavailable("there is no state folder: set --state-dir".into());
        let place = self.root.as_ref().ok_or_else(nowhere)?.join(path);
        let done = spawn_blocking(move || work(&place)).await;
        done.map_err(|error| StoreError::Unavailable(error.to_string()))?
    }
}

fn file(place: &Path) -> StateFile {
    let name = place.file_name().unwrap_or_default().display();
    StateFile::new(folder(place), &format!("{name}{ENDING}"), Syntax::Json, 1)
}

fn folder(place: &Path) -> &Path {
    place.parent().unwrap_or(place)
}

/// The parser's own message may quote the record.
fn read(place: &Path) -> Result<Stored, StoreError> {
    let file = file(place);
    file.read().map_err(|_| match File::open(file.path()) {
        Ok(_) => StoreError::Damaged(file.path().display().to_string()),
        Err(error) => failed(file.path())(error),
    })
}

/// Keeps other writers out of the folder until the result is dropped.
fn take_turn(place: &Path) -> Result<File, StoreError> {
    file(place).create_folder()?;
    let turn = File::open(folder(place)).and_then(|folder| folder.lock().map(|()| folder));
    turn.map_err(failed(place))
}

fn failed(place: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Unavailable(format!("{}: {error}", place.display()))
}
