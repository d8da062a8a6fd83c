//! Reads the files that make up a config, and remembers them so that a change can be noticed.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MAX_FILE_LEN: u64 = 16 << 20;
const MAX_TOTAL_LEN: usize = 64 << 20;
const MAX_FOLDER_ENTRIES: usize = 10_000;

/// The files and folders that loading a config has looked at, each as it was just before.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct InputFiles {
    /// `None` stands for a path at which nothing was.
    stamps: BTreeMap<PathBuf, Option<Stamp>>,
    /// For each file that was read, whether it said nothing.
    is_blank: BTreeMap<PathBuf, bool>,
    total_len: usize,
}

/// A path's metadata, which a write, a rename or a swapped symlink changes.
#[derive(Debug, Clone, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    len: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self {
            inode: metadata.ino(),
            len: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        })
    }
}

impl InputFiles {
    pub fn is_empty(&self) -> bool {
        self.stamps.is_empty()
    }

    /// Looks at the same paths again. The result differs from `self` if one of them has changed.
    pub fn now(&self) -> Self {
        let mut now = self.clone();
        for (path, stamp) in &mut now.stamps {
            *stamp = Stamp::of(path);
        }
        now
    }

    /// Returns a file that is blank, but was not in `earlier`. With no `earlier`, any blank file.
    pub fn emptied_since(&self, earlier: Option<&Self>) -> Option<&Path> {
        let had_content =
            |path: &Path| earlier.is_none_or(|it| it.is_blank.get(path) == Some(&false));
        let mut files = self.is_blank.iter();
        let emptied = files.find(|&(path, &is_blank)| is_blank && had_content(path));
        emptied.map(|(path, _)| path.as_path())
    }

    /// Leaves out a path that is followed in another way.
    pub fn ignore_changes_to(&mut self, path: &Path) {
        self.stamps.remove(path);
    }

    pub(crate) fn note(&mut self, path: &Path) {
        let entry = self.stamps.entry(path.to_owned());
        entry.or_insert_with(|| Stamp::of(path));
    }

    pub(super) fn note_blank(&mut self, path: &Path) {
        self.is_blank.insert(path.to_owned(), true);
    }

    pub(crate) fn append(&mut self, other: &mut Self) {
        self.stamps.append(&mut other.stamps);
        self.is_blank.append(&mut other.is_blank);
    }

    /// Reads a text file, without its byte order mark.
    pub(crate) fn read(&mut self, path: &Path) -> Result<String, String> {
        self.note(path);
        let (name, mut bytes) = (path.display(), Vec::new());
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_LEN + 1).read_to_end(&mut bytes))
            .map_err(|cause| format!("cannot read {name}: {cause}"))?;
        if bytes.len() as u64 > MAX_FILE_LEN {
            return Err(format!("{name} is larger than the limit of 16 MiB"));
        }
        self.total_len += bytes.len();
        if self.total_len > MAX_TOTAL_LEN {
            return Err(format!(
                "with {name}, the files together are larger than the limit of 64 MiB"
            ));
        }
        let text = str::from_utf8(&bytes)
            .map_err(|_| format!("cannot read {name}: it is not UTF-8, so save it as UTF-8"))?
            .trim_start_matches('\u{feff}');
        self.is_blank
            .insert(path.to_owned(), text.trim().is_empty());
        Ok(text.to_owned())
    }

    /// Returns a folder's entries in the order of their names, without pipes, sockets and devices.
    pub(crate) fn list(&mut self, folder: &Path) -> Result<Vec<PathBuf>, String> {
        self.note(folder);
        let name = folder.display();
        let mut paths: Vec<_> = fs::read_dir(folder)
            .and_then(|entries| {
                let entries = entries.take(MAX_FOLDER_ENTRIES + 1);
                entries.map(|entry| Ok(entry?.path())).collect()
            })
            .map_err(|cause| format!("cannot read the folder {name}: {cause}"))?;
        if paths.len() > MAX_FOLDER_ENTRIES {
            return Err(format!(
                "{name} has more than the limit of {MAX_FOLDER_ENTRIES} entries"
            ));
        }
        // A link that leads nowhere stays, so that reading it reports the fault.
        paths.retain(|path| path.is_file() || path.is_dir() || !path.exists());
        paths.sort();
        Ok(paths)
    }
}
