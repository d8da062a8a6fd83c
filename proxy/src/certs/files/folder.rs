//! Follows pairs of a chain and a key: those in the certificate folder, or those that the config
//! lists.
//!
//! `CertReloader` scans once a second. A pair is parsed again only when its files change, and its
//! last good certificate stays in use while the files are broken or briefly missing.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use tagway_config::{ListedCertificate, PemSource};
use tagway_engine::tls::Certificate;

use crate::certs::{CertSource, CertStatus};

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

    /// Returns `None` for inline text too.
    pub fn of_source(source: &PemSource) -> Option<Self> {
        match source {
            PemSource::File(file) => Self::of(file),
            PemSource::Inline(_) => None,
        }
    }
}

/// A certificate's chain and key. They may be one file, and may be missing.
#[derive(Clone, PartialEq)]
pub struct Pair {
    chain: PemSource,
    key: PemSource,
    hosts: Hosts,
}

/// The hosts that a certificate is picked for.
#[derive(Clone, Copy, PartialEq)]
enum Hosts {
    AlternativeNames,
    /// The alternative names, or the common name if there are none.
    OrCommonName,
    /// The certificate is only the default.
    None,
}

impl Pair {
    fn load(&self, name: &str) -> anyhow::Result<Certificate> {
        let mut certificate = Certificate::load(name, &self.chain, &self.key)?;
        match self.hosts {
            Hosts::OrCommonName if certificate.hosts.is_empty() => {
                certificate.hosts.extend(certificate.common_name.clone());
            }
            Hosts::None => certificate.hosts.clear(),
            Hosts::AlternativeNames | Hosts::OrCommonName => {}
        }
        Ok(certificate)
    }
}

/// The state of one pair between scans.
#[derive(Default)]
struct Entry {
    /// The pair from which `last_good` was loaded, and the stamps of its files.
    loaded_from: Option<(Pair, [Option<FileStamp>; 2])>,
    last_good: Option<Arc<Certificate>>,
    error: Option<String>,
    scans_missed: u8,
}

/// A set of certificates, by name.
#[derive(Default)]
pub struct CertSet(BTreeMap<String, Entry>);

impl CertSet {
    /// Loads the pairs that have changed. Returns true if the set of certificates has changed.
    pub fn scan(&mut self, pairs: BTreeMap<String, Pair>) -> bool {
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
        for (name, pair) in pairs {
            let stamps = [&pair.chain, &pair.key].map(FileStamp::of_source);
            let source = Some((pair.clone(), stamps));
            let entry = self.0.entry(name.clone()).or_default();
            entry.error = None;
            if entry.loaded_from == source {
                continue;
            }
            match pair.load(&name) {
                Ok(certificate) => {
                    tracing::info!(name, hosts = ?certificate.hosts, "certificate loaded");
                    entry.last_good = Some(Arc::new(certificate));
                    entry.loaded_from = source;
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
        changed
    }

    pub fn certificates(&self) -> impl Iterator<Item = &Arc<Certificate>> {
        self.0.values().filter_map(|entry| entry.last_good.as_ref())
    }

    /// The status of each pair, including those that have never loaded.
    pub fn statuses(&self) -> impl Iterator<Item = CertStatus> {
        self.0.iter().map(|(name, entry)| {
            let mut status = match &entry.last_good {
                Some(certificate) => CertStatus::of(CertSource::File, certificate),
                None => CertStatus::missing(CertSource::File, name.clone(), Vec::new()),
            };
            status.last_error.clone_from(&entry.error);
            status
        })
    }

    pub fn errors(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|entry| entry.error.as_ref())
    }
}

/// Returns the pairs that the config lists. Each is named after its chain's file. Of several
/// defaults, the last is used.
pub fn listed_pairs(listed: &[ListedCertificate]) -> BTreeMap<String, Pair> {
    let named = |(index, listed): (usize, &ListedCertificate)| {
        let (name, hosts) = match &listed.cert {
            _ if listed.default => (Certificate::DEFAULT_NAME.to_owned(), Hosts::None),
            PemSource::File(file) => (file.display().to_string(), Hosts::OrCommonName),
            PemSource::Inline(_) => (format!("inline/{}", index + 1), Hosts::OrCommonName),
        };
        let chain = listed.cert.clone();
        let key = listed.key.as_ref().unwrap_or(&listed.cert).clone();
        (name, Pair { chain, key, hosts })
    };
    listed.iter().enumerate().map(named).collect()
}

/// Returns the pairs in `folder` by name. Hidden files and the file `skip` are left out.
pub fn folder_pairs(folder: &Path, skip: Option<&Path>) -> io::Result<BTreeMap<String, Pair>> {
    let pair = |(name, paths): (String, PairPaths)| {
        let (chain, key) = (PemSource::File(paths.chain), PemSource::File(paths.key));
        let hosts = Hosts::AlternativeNames;
        (name, Pair { chain, key, hosts })
    };
    Ok(find_pairs(folder, skip)?.into_iter().map(pair).collect())
}

/// The paths of a chain and its key in a folder.
struct PairPaths {
    chain: PathBuf,
    key: PathBuf,
}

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
        } else if let Some((stem, pair)) = fabio_pair(folder, &name) {
            pairs.insert(stem, pair);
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

/// Returns the pair `NAME-cert.pem` and `NAME-key.pem` with its name, if `file` is one of the two
/// and both are there.
fn fabio_pair(folder: &Path, file: &str) -> Option<(String, PairPaths)> {
    let endings = ["-cert.pem", "-key.pem"];
    let stem = endings.iter().find_map(|end| file.strip_suffix(end))?;
    let [chain, key] = endings.map(|end| folder.join(format!("{stem}{end}")));
    (chain.exists() && key.exists()).then(|| (stem.to_owned(), PairPaths { chain, key }))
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
