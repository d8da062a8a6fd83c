//! Reads the htpasswd files that tags name.
//!
//! Reading a file may block, so it is a separate step from reading the tags. Any service can set
//! the path, so a file is limited in size, and must be inside `tag_file_dirs` if that is set.

use std::collections::BTreeMap;
use std::fs::{self, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use nix::libc::{O_NOCTTY, O_NONBLOCK};
use sha1::{Digest, Sha1};

use super::Htpasswd;

const MAX_LEN: u64 = 1 << 20;

/// Each file, or the reason why it is unusable, by its path as the tag gives it. A path with no
/// entry has not been read yet.
pub type UsersFiles = BTreeMap<String, Result<Arc<UsersFile>, String>>;

/// The parsed content of an htpasswd file that a tag names.
#[derive(Debug, PartialEq)]
pub struct UsersFile {
    pub(crate) users: Htpasswd,
    pub(crate) has_bad_line: bool,
    pub(crate) digest: [u8; 20],
}

/// A file's identity and change time. It differs whenever the file has been written, replaced or
/// given other permissions.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FileVersion {
    inode: (u64, u64),
    len: u64,
    changed: (i64, i64),
}

impl FileVersion {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: (metadata.dev(), metadata.ino()),
            len: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}

impl UsersFile {
    /// Returns the file's version without opening it. `folders` is the setting `tag_file_dirs`.
    pub fn version(path: &str, folders: Option<&[PathBuf]>) -> io::Result<FileVersion> {
        let metadata = fs::metadata(confined(Path::new(path), folders)?)?;
        if !metadata.is_file() || metadata.len() > MAX_LEN {
            return Err(io::Error::other(
                "it is not a regular file of at most 1 MiB",
            ));
        }
        Ok(FileVersion::of(&metadata))
    }

    /// Reads and parses the file. No error quotes its content.
    pub fn read(path: &str, folders: Option<&[PathBuf]>) -> io::Result<Self> {
        let version = Self::version(path, folders)?;
        // The path may have changed since the check. It may lead to a pipe, which must not block
        // the open, or out of the folders, which the comparison of versions detects.
        let file = OpenOptions::new()
            .read(true)
            .custom_flags(O_NONBLOCK | O_NOCTTY)
            .open(path)?;
        let opened = FileVersion::of(&file.metadata()?);
        let mut bytes = Vec::new();
        if opened == version {
            file.take(version.len).read_to_end(&mut bytes)?;
        }
        if opened != version || Self::version(path, folders)? != version {
            return Err(io::Error::new(
                io::ErrorKind::Interrupted,
                "it changed while it was read",
            ));
        }
        Ok(Self::parse(&String::from_utf8_lossy(&bytes)))
    }

    /// Reads each of `paths` on this thread, for commands that have nothing else to do meanwhile.
    pub fn read_all<'p>(
        paths: impl IntoIterator<Item = &'p String>,
        folders: Option<&[PathBuf]>,
    ) -> UsersFiles {
        let mut files = UsersFiles::new();
        for path in paths {
            let file = Self::read(path, folders).map_err(|cause| cause.to_string());
            files.insert(path.clone(), file.map(Arc::new));
        }
        files
    }

    fn parse(text: &str) -> Self {
        let mut users = BTreeMap::new();
        let mut has_bad_line = false;
        for (_, entry) in Htpasswd::entries(text) {
            let user = Htpasswd::user(entry);
            has_bad_line |= user.is_none();
            users.extend(user);
        }
        Self {
            users: Htpasswd(users),
            has_bad_line,
            digest: Sha1::digest(text).into(),
        }
    }
}

/// Resolves links and `..` in `path`, which must then be within one of `folders`.
fn confined(path: &Path, folders: Option<&[PathBuf]>) -> io::Result<PathBuf> {
    let Some(folders) = folders else {
        return Ok(path.to_owned());
    };
    let is_allowed = |resolved: &Path| {
        let mut folders = folders.iter().flat_map(fs::canonicalize);
        folders.any(|folder| resolved.starts_with(folder))
    };
    // A tag must not learn whether a file exists outside the folders.
    let is_missing_inside = || {
        let mut existing = path.ancestors().filter(|it| it.symlink_metadata().is_ok());
        let deepest = existing.next().and_then(|it| it.canonicalize().ok());
        !path.components().any(|part| part == Component::ParentDir)
            && deepest.is_some_and(|deepest| is_allowed(&deepest))
    };
    match path.canonicalize() {
        Ok(resolved) if is_allowed(&resolved) => Ok(resolved),
        Err(cause) if is_missing_inside() => Err(cause),
        _ => Err(io::Error::other(
            "it is outside the folders of tag_file_dirs",
        )),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    const USER: &str = "ann:{SHA}0nofEXcSAJSXFLGvmfBIpBb11vQ=";

    fn outcome(path: PathBuf, folders: Option<&[PathBuf]>) -> String {
        match UsersFile::read(path.to_str().unwrap(), folders) {
            Ok(file) => Vec::from_iter(file.users.0.into_keys()).join(","),
            Err(cause) => cause.to_string(),
        }
    }

    #[test]
    fn only_a_regular_file_within_the_limit_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("users");
        fs::write(&path, format!("# staff\r\n{USER}\r\n")).unwrap();
        assert_eq!(outcome(path.clone(), None), "ann");
        fs::write(&path, "#".repeat(2 << 20)).unwrap();
        assert!(outcome(path, None).contains("1 MiB"));
        assert!(outcome(dir.path().into(), None).contains("regular file"));
    }

    #[test]
    fn no_link_or_dots_lead_out_of_the_folders() {
        let dir = tempfile::tempdir().unwrap();
        let at = |path: &str| dir.path().join(path);
        for folder in ["in", "in-not"] {
            fs::create_dir(at(folder)).unwrap();
            fs::write(at(folder).join("users"), USER).unwrap();
        }
        symlink(at("in"), at("alias")).unwrap();
        symlink(at("in/users"), at("in/current")).unwrap();
        symlink(at("in-not/users"), at("in/link")).unwrap();
        symlink(at("in-not/none"), at("in/dangling")).unwrap();
        symlink(at("in-not"), at("in/folder")).unwrap();
        let read = |path| outcome(at(path), Some(&[at("alias")]));
        for path in ["in/users", "alias/users", "in/current", "in/../in/users"] {
            assert_eq!(read(path), "ann", "{path}");
        }
        assert!(read("in/none").contains("No such file"));
        for path in [
            "in-not/users",
            "in-not/none",
            "in/../in-not/users",
            "in/link",
            "in/dangling",
            "in/folder/users",
            "in/folder/none",
        ] {
            assert!(read(path).contains("tag_file_dirs"), "{path}");
        }
        assert!(outcome(at("in/users"), Some(&[])).contains("tag_file_dirs"));
    }
}
