//! Scans the certificate folder for pairs of a chain and a key.
//!
//! `CertReloader` scans once a second. A pair is parsed again only when its files change, and its
//! last good certificate stays in use while the files are broken or briefly missing.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use tagway_engine::tls::Certificate;

/// A missing pair stays in use for a few scans, since a tool may delete it before it writes the new
/// one.
const SCANS_UNTIL_REMOVAL: u8 = 3;

/// A file's metadata, which changes when the file is written or replaced, or a link to it is moved.
#[derive(PartialEq)]
pub struct FileStamp {
    inode: u64,
    len: u64,
    ctime: i64,
    ctime_nsec: i64,
}

impl FileStamp {
    /// Returns `None` if the file is missing or cannot be reached.
    pub fn of(file: &Path) -> Option<Self> {
        let metadata = fs::metadata(file).ok()?;
        Some(Self {
            inode: metadata.ino(),
            len: metadata.len(),
            ctime: metadata.ctime(),
            ctime_nsec: metadata.ctime_nsec(),
        })
    }
}

/// The paths of a certificate's chain and key. They may be one file, and may be missing.
struct PairPaths {
    chain: PathBuf,
    key: PathBuf,
}

/// The state of one pair between scans.
#[derive(Default)]
struct Entry {
    /// The stamps of the files from which `last_good` was loaded.
    stamps: Option<[Option<FileStamp>; 2]>,
    last_good: Option<Arc<Certificate>>,
    error: Option<String>,
    scans_missed: u8,
}

/// The folder's certificates, by name.
#[derive(Default)]
pub struct CertFolder(BTreeMap<String, Entry>);

impl CertFolder {
    /// Loads the pairs that have changed, except the file `skip`. Returns true if the set of
    /// certificates has changed.
    pub fn scan(&mut self, folder: &Path, skip: Option<&Path>) -> io::Result<bool> {
        let pairs = find_pairs(folder, skip)?;
        let before = self.0.len();
        self.0.retain(|name, entry| {
            entry.scans_missed = if pairs.contains_key(name) {
                0
            } else {
                entry.scans_missed + 1
            };
            entry.scans_missed < SCANS_UNTIL_REMOVAL
        });
        let mut changed = self.0.len() != before;
        for (name, PairPaths { chain, key }) in pairs {
            let stamps = Some([FileStamp::of(&chain), FileStamp::of(&key)]);
            let entry = self.0.entry(name.clone()).or_default();
            entry.error = None;
            if entry.stamps == stamps {
                continue;
            }
            match Certificate::load(&name, &chain, &key) {
                Ok(certificate) => {
                    tracing::info!(name, hosts = ?certificate.hosts, "certificate loaded");
                    entry.last_good = Some(Arc::new(certificate));
                    entry.stamps = stamps;
                    changed = true;
                }
                Err(cause) if entry.last_good.is_some() => {
                    entry.error = Some(format!(
                        "the old certificate {name:?} stays in use: {cause:#}"
                    ));
                }
                Err(cause) => {
                    entry.error = Some(format!("certificate {name:?} is not in use: {cause:#}"))
                }
            }
        }
        Ok(changed)
    }

    pub fn certificates(&self) -> impl Iterator<Item = &Arc<Certificate>> {
        self.0.values().filter_map(|entry| entry.last_good.as_ref())
    }

    pub fn errors(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|entry| entry.error.as_ref())
    }
}

/// Returns the pairs in `folder` by name. Hidden files and the file `skip` are left out.
fn find_pairs(folder: &Path, skip: Option<&Path>) -> io::Result<BTreeMap<String, PairPaths>> {
    if let Some(pair) = certbot_pair(folder) {
        return Ok([(lossy(folder.file_name()), pair)].into());
    }
    let skip = skip.and_then(|file| file.canonicalize().ok());
    let mut pairs = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let name = lossy(path.file_name());
        if name.starts_with('.') || (skip.is_some() && path.canonicalize().ok() == skip) {
            continue;
        }
        if let Some(pair) = certbot_pair(&path) {
            pairs.insert(name, pair);
        } else if name == "live" && path.is_dir() {
            pairs.append(&mut find_pairs(&path, None)?);
        } else if ["crt", "key", "pem"].contains(&lossy(path.extension()).as_str()) {
            pairs.insert(lossy(path.file_stem()), pair_by_extension(&path));
        }
    }
    Ok(pairs)
}

/// Returns the pair in `folder`, if either of certbot's two files is there.
fn certbot_pair(folder: &Path) -> Option<PairPaths> {
    let chain = folder.join("fullchain.pem");
    let key = folder.join("privkey.pem");
    let is_present = |file: &Path| file.is_symlink() || file.exists();
    (is_present(&chain) || is_present(&key)).then_some(PairPaths { chain, key })
}

/// Pairs `NAME.crt` with `NAME.key`. `NAME.pem` stands in for whichever of them is missing.
fn pair_by_extension(path: &Path) -> PairPaths {
    let [crt, key, pem] = ["crt", "key", "pem"].map(|extension| path.with_extension(extension));
    let (chain, key) = match (crt.exists(), key.exists()) {
        (false, false) => (pem.clone(), pem),
        (false, true) if pem.exists() => (pem, key),
        (true, false) if pem.exists() => (crt, pem),
        _ => (crt, key),
    };
    PairPaths { chain, key }
}

fn lossy(part: Option<&OsStr>) -> String {
    part.unwrap_or_default().to_string_lossy().into_owned()
}
