//! The certificate folder: which files make a pair, and the last good state of each.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use tagway_engine::tls::Certificate;

/// A pair that is replaced by deleting it first must outlast the gap.
const SCANS_UNTIL_GONE: u8 = 3;

/// Changes when a file is written or replaced, or when a link to it is moved.
#[derive(PartialEq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(file: &Path) -> Self {
        let file = fs::metadata(file).ok();
        Self(file.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}

#[derive(Default)]
struct Entry {
    /// Of the files from which `good` came.
    stamps: Option<[Stamp; 2]>,
    good: Option<Arc<Certificate>>,
    fault: Option<String>,
    scans_missed: u8,
}

#[derive(Default)]
pub struct Folder(BTreeMap<String, Entry>);

impl Folder {
    /// Reads what has changed, except the file `skip`. True if the certificates are now others.
    pub fn scan(&mut self, folder: &Path, skip: Option<&Path>) -> io::Result<bool> {
        let pairs = pairs(folder, skip)?;
        let before = self.0.len();
        self.0.retain(|name, entry| {
            entry.scans_missed = if pairs.contains_key(name) {
                0
            } else {
                entry.scans_missed + 1
            };
            entry.scans_missed < SCANS_UNTIL_GONE
        });
        let mut changed = self.0.len() != before;
        for (name, [chain, key]) in pairs {
            let stamps = Some([Stamp::of(&chain), Stamp::of(&key)]);
            let entry = self.0.entry(name.clone()).or_default();
            entry.fault = None;
            if entry.stamps == stamps {
                continue;
            }
            match Certificate::load(&name, &chain, &key) {
                Ok(certificate) => {
                    tracing::info!(name, hosts = ?certificate.hosts, "certificate loaded");
                    (entry.good, entry.stamps) = (Some(Arc::new(certificate)), stamps);
                    changed = true;
                }
                Err(cause) if entry.good.is_some() => {
                    entry.fault = Some(format!(
                        "the old certificate {name:?} stays in use: {cause:#}"
                    ));
                }
                Err(cause) => {
                    entry.fault = Some(format!("certificate {name:?} is not in use: {cause:#}"))
                }
            }
        }
        Ok(changed)
    }

    pub fn certificates(&self) -> impl Iterator<Item = &Arc<Certificate>> {
        self.0.values().filter_map(|entry| entry.good.as_ref())
    }

    pub fn faults(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|entry| entry.fault.as_ref())
    }
}

/// The files with the chain and the key, by name. They may be one file, and may be missing.
fn pairs(folder: &Path, skip: Option<&Path>) -> io::Result<BTreeMap<String, [PathBuf; 2]>> {
    let certbot = |folder: &Path| {
        let pair = ["fullchain.pem", "privkey.pem"].map(|file| folder.join(file));
        pair.iter()
            .any(|file| file.is_symlink() || file.exists())
            .then_some(pair)
    };
    if let Some(pair) = certbot(folder) {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        return Ok([(name.into_owned(), pair)].into());
    }
    let skip = skip.and_then(|file| file.canonicalize().ok());
    let mut pairs = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let text = |part: Option<&std::ffi::OsStr>| {
            part.unwrap_or_default().to_string_lossy().into_owned()
        };
        let name = text(path.file_name());
        if name.starts_with('.') || skip.is_some() && path.canonicalize().ok() == skip {
            continue;
        }
        if let Some(pair) = certbot(&path) {
            pairs.insert(name, pair);
        } else if name == "live" && path.is_dir() {
            pairs.append(&mut self::pairs(&path, None)?);
        } else if ["crt", "key", "pem"].contains(&text(path.extension()).as_str()) {
            let [crt, key, pem] = ["crt", "key", "pem"].map(|ending| path.with_extension(ending));
            let pair = match (crt.exists(), key.exists(), pem.exists()) {
                (false, false, _) => [pem.clone(), pem],
                (false, true, true) => [pem, key],
                (true, false, true) => [crt, pem],
                _ => [crt, key],
            };
            pairs.insert(text(path.file_stem()), pair);
        }
    }
    Ok(pairs)
}
