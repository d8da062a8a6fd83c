//! Reads and writes one file in the state folder.
//!
//! Each file carries a format number and is private to its owner. A write goes to a temporary file
//! that is then renamed, so the file is replaced whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tagway_config::Problem;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

/// A temporary file's name is this, and `TEMP_RANDOM_LEN` letters or digits.
pub(crate) const TEMP_PREFIX: &str = ".tmp";
pub(crate) const TEMP_RANDOM_LEN: usize = 6;
/// Follows a file's name in the name of its backup.
pub(crate) const BACKUP_SUFFIX: &str = ".last-good";

#[derive(Debug, Clone, Copy)]
pub(crate) enum Syntax {
    Json,
    /// For files that people edit.
    Toml,
}

/// The location, syntax and format number of a state file. Every method blocks.
#[derive(Debug, Clone)]
pub(crate) struct StateFile {
    folder: PathBuf,
    path: PathBuf,
    syntax: Syntax,
    format: u32,
}

/// New content that is on disk, but not yet in the file's place. Dropping it removes it.
pub(crate) struct StagedWrite<'a> {
    target: &'a StateFile,
    temp: NamedTempFile,
}

/// A hash of a file's content, which shows whether someone else has changed the file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checksum(u64);

impl Checksum {
    pub(crate) fn of(text: &str) -> Self {
        Self(xxh3_64(text.as_bytes()))
    }
}

/// A failure to read or write a state file.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub(crate) struct StateError {
    path: PathBuf,
    cause: String,
}

impl StateError {
    /// The error as a problem. `consequence` says what tagway does meanwhile.
    pub(crate) fn problem(&self, consequence: &str) -> Problem {
        Problem::new("state-file", format!("{self}; {consequence}"))
    }
}

/// The part of a file that is read first, to check its format number.
#[derive(Deserialize)]
struct Header {
    format: u32,
}

/// A file's content as it is written, with the format number beside its fields.
#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

impl StateFile {
    pub(crate) fn new(folder: &Path, name: &str, syntax: Syntax, format: u32) -> Self {
        Self {
            folder: folder.to_owned(),
            path: folder.join(name),
            syntax,
            format,
        }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The file beside this one that holds its last good content.
    pub(crate) fn backup(&self) -> Self {
        let mut path = self.path.clone().into_os_string();
        path.push(BACKUP_SUFFIX);
        Self {
            path: path.into(),
            ..self.clone()
        }
    }

    /// Reads and decodes the file, or returns `None` if it is missing. The file's `format` key is
    /// beside the fields of `T`.
    pub(crate) fn read<T: DeserializeOwned>(&self) -> Result<Option<T>, StateError> {
        let text = self.read_text()?;
        text.map(|text| self.decode(&text)).transpose()
    }

    /// `None` for a missing file.
    pub(crate) fn read_text(&self) -> Result<Option<String>, StateError> {
        match fs::read_to_string(&self.path) {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.error(format!("cannot be read: {error}"))),
        }
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, text: &str) -> Result<T, StateError> {
        let Header { format } = self.parse(text)?;
        if format != self.format {
            let known = self.format;
            let cause = format!("has format {format}, and this tagway reads format {known}");
            return Err(self.error(cause));
        }
        self.parse(text)
    }

    /// Whether another version of tagway wrote the file, in a format that this one does not read.
    pub(crate) fn has_other_format(&self) -> bool {
        let text = self.read_text().ok().flatten().unwrap_or_default();
        self.parse(&text)
            .is_ok_and(|Header { format }| format != self.format)
    }

    pub(crate) fn encode(&self, content: &impl Serialize) -> Result<String, StateError> {
        let format = self.format;
        let versioned = Versioned { format, content };
        let text = match self.syntax {
            Syntax::Json => serde_json::to_string(&versioned).map_err(io::Error::other),
            Syntax::Toml => toml::to_string(&versioned).map_err(io::Error::other),
        };
        text.map_err(|error| self.write_error(error))
    }

    /// Once this returns, `text` survives a crash or a power cut.
    pub(crate) fn write(&self, text: &str) -> Result<(), StateError> {
        self.stage(text)?.commit()
    }

    /// As `write`, but does nothing if the file holds `text` already.
    pub(crate) fn write_if_different(&self, text: &str) -> Result<(), StateError> {
        if self.holds(Checksum::of(text)) {
            return Ok(());
        }
        self.write(text)
    }

    /// Makes the backup hold `text`. If that fails the old backup is removed, which works on a
    /// full disk too, so that an outdated state is never restored as the last good one.
    pub(crate) fn back_up(&self, text: &str) -> Result<(), StateError> {
        let backup = self.backup();
        backup.write_if_different(text).inspect_err(|_| {
            fs::remove_file(&backup.path).ok();
        })
    }

    /// Writes `text` to a temporary file, which [`StagedWrite::commit`] puts in place.
    pub(crate) fn stage(&self, text: &str) -> Result<StagedWrite<'_>, StateError> {
        self.create_folder()?;
        let written = self.locked_temp_file().and_then(|mut temp| {
            temp.write_all(text.as_bytes())?;
            temp.as_file().sync_all()?;
            Ok(temp)
        });
        let temp = written.map_err(|error| self.write_error(error))?;
        Ok(StagedWrite { target: self, temp })
    }

    /// Whether the file's content has this checksum. The whole file is read, since damage can leave
    /// its time and size unchanged.
    pub(crate) fn holds(&self, expected: Checksum) -> bool {
        self.checksum().is_ok_and(|found| found == expected)
    }

    pub(crate) fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.path)
            .and_then(|file| file.modified())
            .ok()
    }

    pub(crate) fn set_modified(&self, time: SystemTime) {
        File::open(&self.path)
            .and_then(|file| file.set_modified(time))
            .ok();
    }

    pub(crate) fn create_folder(&self) -> Result<(), StateError> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.folder)
            .map_err(|error| self.error(format!("its folder cannot be created: {error}")))
    }

    pub(crate) fn error(&self, cause: String) -> StateError {
        let path = self.path.clone();
        StateError { path, cause }
    }

    fn write_error(&self, error: io::Error) -> StateError {
        // The temporary file's random name would make each failure look like a new one.
        let error = error.to_string();
        let cause = error.split(" at path ").next().unwrap_or_default();
        self.error(format!("cannot be written: {cause}"))
    }

    /// Creates a temporary file with mode 0600. The lock on it tells `remove_leftovers` that its
    /// writer is alive.
    fn locked_temp_file(&self) -> io::Result<NamedTempFile> {
        loop {
            let temp = tempfile::Builder::new()
                .prefix(TEMP_PREFIX)
                .rand_bytes(TEMP_RANDOM_LEN)
                .tempfile_in(&self.folder)?;
            // A file system without locks must still take the write.
            let locked = temp.as_file().lock().is_ok();
            let removed_before_lock = locked && temp.as_file().metadata()?.nlink() == 0;
            if !removed_before_lock {
                return Ok(temp);
            }
        }
    }

    fn checksum(&self) -> io::Result<Checksum> {
        let mut file = File::open(&self.path)?;
        let mut hasher = Xxh3::new();
        let mut buffer = vec![0; 64 << 10];
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(Checksum(hasher.digest())),
                len => hasher.update(&buffer[..len]),
            }
        }
    }

    fn parse<T: DeserializeOwned>(&self, text: &str) -> Result<T, StateError> {
        let parsed = match self.syntax {
            Syntax::Json => serde_json::from_str(text).map_err(|error| error.to_string()),
            Syntax::Toml => toml::from_str(text).map_err(|error| {
                let start = error.span().map_or(0, |span| span.start);
                let breaks = text.bytes().take(start).filter(|&byte| byte == b'\n');
                format!("line {}: {}", breaks.count() + 1, error.message())
            }),
        };
        parsed.map_err(|cause| self.error(cause))
    }
}

impl StagedWrite<'_> {
    /// Sets the time before the file is in place, so that no crash leaves it looking newer.
    pub(crate) fn modified_at(self, time: SystemTime) -> Self {
        self.temp.as_file().set_modified(time).ok();
        self
    }

    pub(crate) fn commit(self) -> Result<(), StateError> {
        let Self { target, temp } = self;
        temp.persist(&target.path)
            .map_err(|failure| failure.error)
            .and_then(|_| File::open(&target.folder)?.sync_all())
            .map_err(|error| target.write_error(error))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    type Numbers = BTreeMap<String, u32>;

    #[test]
    fn what_is_written_is_private_and_reads_back() {
        for syntax in [Syntax::Json, Syntax::Toml] {
            let root = tempfile::tempdir().unwrap();
            let folder = root.path().join("state");
            let file = StateFile::new(&folder, "numbers", syntax, 3);
            assert_eq!(file.read::<Numbers>().unwrap(), None);

            let text = file.encode(&Numbers::from([("one".into(), 1)])).unwrap();
            file.write(&text).unwrap();
            assert!(file.holds(Checksum::of(&text)));
            let expected = Numbers::from([("format".into(), 3), ("one".into(), 1)]);
            assert_eq!(file.read::<Numbers>().unwrap(), Some(expected));
            let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
            assert_eq!((mode(&*folder), mode(file.path())), (0o700, 0o600));
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
        }
    }

    #[test]
    fn an_unreadable_file_names_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        let file = StateFile::new(folder.path(), "numbers", Syntax::Toml, 1);
        for (text, cause) in [
            ("", "missing field `format`"),
            ("format = 2\none = 'one'", "has format 2"),
            ("format = 1\none = ", "line 2"),
        ] {
            fs::write(file.path(), text).unwrap();
            let error = file.read::<Numbers>().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
