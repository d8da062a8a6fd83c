//! The key of a replica's record, `FLEET/NAME-FOLDER-PROCESS`, in which each part is a hash.
//!
//! Each process has a key of its own, so an old process that is still draining neither overwrites
//! nor deletes its successor's record. The other parts let a process that starts after a crash
//! recognize the record that the crash left, even if its admin port has changed.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use tagway_config::StartupSettings;
use xxhash_rust::xxh3::xxh3_64;

/// Who else used the state folder when this process started.
#[derive(Clone, Copy, PartialEq)]
pub enum FolderUse {
    Alone,
    /// This process takes the folder over from one that is still running.
    Inherited,
    /// Another replica goes on using the folder.
    Shared,
}

pub struct RecordKey {
    /// The folder of the replicas that have this one's policy prefix. The store's prefix does not
    /// tell an empty one from the default.
    pub fleet: String,
    pub path: String,
    /// The parts of a key that only an earlier, dead process of this replica can have as well.
    exclusive_name: Option<String>,
    exclusive_folder: Option<String>,
}

impl RecordKey {
    pub fn new(startup: &StartupSettings, name: &str, folder_use: FolderUse) -> Self {
        let state_dir = startup.state_dir.as_deref();
        let own_folder = state_dir.filter(|_| folder_use != FolderUse::Shared);
        let folder = own_folder.and_then(folder_identity);
        let folder = folder.unwrap_or_else(random_part);
        let fleet = hash(startup.kv_prefix.trim().trim_matches('/'));
        let name = hash(name);
        let is_alone = folder_use == FolderUse::Alone;
        Self {
            path: format!("{fleet}/{name}-{folder}-{}", random_part()),
            fleet,
            // On a shared port, two processes that both run may have the same name.
            exclusive_name: (is_alone && !startup.reuse_port).then_some(name),
            exclusive_folder: is_alone.then_some(folder),
        }
    }

    /// Whether `path` is the key of a process that this one has replaced.
    pub fn replaces(&self, path: &str) -> bool {
        let mut parts = path.split(['/', '-']).skip(1);
        let is_next =
            |part: Option<&str>, own: &Option<String>| part.is_some() && part == own.as_deref();
        let has_same_name = is_next(parts.next(), &self.exclusive_name);
        let has_same_folder = is_next(parts.next(), &self.exclusive_folder);
        path != self.path && (has_same_name || has_same_folder)
    }
}

/// Identifies the folder itself, since replicas in containers have different folders at one path.
fn folder_identity(folder: &Path) -> Option<String> {
    let host = nix::unistd::gethostname().ok()?;
    // At the first start, nothing has been saved yet.
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(folder)
        .ok()?;
    let metadata = folder.metadata().ok()?;
    let (inode, created) = (metadata.ino(), metadata.created().ok());
    Some(hash(&format!("{host:?} {folder:?} {inode} {created:?}")))
}

fn hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

fn random_part() -> String {
    format!("{:016x}", fastrand::u64(..))
}
