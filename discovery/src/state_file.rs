//! One file in the state folder: versioned, private, and replaced whole or not at all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tagway_config::Problem;
use tempfile::NamedTempFile;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Syntax {
    Json,
    /// For files that people edit.
    Toml,
}

/// Every method blocks.
#[derive(Debug, Clone)]
pub(crate) struct StateFile {
    folder: PathBuf,
    path: PathBuf,
    syntax: Syntax,
    format: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub(crate) struct StateError {
    path: PathBuf,
    cause: String,
}

impl StateError {
    /// `consequence` says what tagway does meanwhile.
    pub(crate) fn problem(&self, consequence: &str) -> Problem {
        Problem::new("state-file", format!("{self}; {consequence}"))
    }
}

#[derive(Deserialize)]
struct Header {
    format: u32,
}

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

    /// A missing file is `T::default()`. The file's `format` key is beside the fields of `T`.
    pub(crate) fn read<T: DeserializeOwned + Default>(&self) -> Result<T, StateError> {
        let text = match fs::read_to_string(&self.path) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(T::default()),
            Err(error) => return Err(self.error(format!("cannot be read: {error}"))),
        };
        let Header { format } = self.parse(&text)?;
        if format != self.format {
            let known = self.format;
            let cause = format!("has format {format}, and this tagway reads format {known}");
            return Err(self.error(cause));
        }
        self.parse(&text)
    }

    /// Once this returns, `content` survives a crash or a power cut.
    pub(crate) fn write(&self, content: &impl Serialize) -> Result<(), StateError> {
        let format = self.format;
        let versioned = Versioned { format, content };
        let text = match self.syntax {
            Syntax::Json => serde_json::to_string(&versioned).map_err(io::Error::other),
            Syntax::Toml => toml::to_string(&versioned).map_err(io::Error::other),
        };
        self.create_folder()?;
        text.and_then(|text| self.replace(&text)).map_err(|error| {
            // The temporary file's random name would make each failure look like a new one.
            let error = error.to_string();
            let cause = error.split(" at path ").next().unwrap_or_default();
            self.error(format!("cannot be written: {cause}"))
        })
    }

    pub(crate) fn modified(&self) -> Option<SystemTime> {
        fs::metadata(&self.path)
            .and_then(|file| file.modified())
            .ok()
    }

    /// Returns the time that the file then has, which its file system may have rounded.
    pub(crate) fn set_modified(&self, time: SystemTime) -> Option<SystemTime> {
        File::open(&self.path)
            .and_then(|file| file.set_modified(time))
            .ok();
        self.modified()
    }

    pub(crate) fn create_folder(&self) -> Result<(), StateError> {
        (DirBuilder::new().recursive(true).mode(0o700))
            .create(&self.folder)
            .map_err(|error| self.error(format!("its folder cannot be created: {error}")))
    }

    pub(crate) fn error(&self, cause: String) -> StateError {
        let path = self.path.clone();
        StateError { path, cause }
    }

    fn replace(&self, text: &str) -> io::Result<()> {
        // A temporary file is created with mode 0600.
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(&self.path)?;
        File::open(&self.folder)?.sync_all()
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
            assert_eq!(file.read::<Numbers>().unwrap(), Numbers::new());

            file.write(&Numbers::from([("one".into(), 1)])).unwrap();
            let expected = Numbers::from([("format".into(), 3), ("one".into(), 1)]);
            assert_eq!(file.read::<Numbers>().unwrap(), expected);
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
