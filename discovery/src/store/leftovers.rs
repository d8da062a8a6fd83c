//! Removes the files that interrupted writes have left in the state folder.
//!
//! A writer locks its temporary file, so a file that is not locked belongs to a process that has
//! died.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::time::Duration;

use crate::files::state_file::{BACKUP_SUFFIX, TEMP_PREFIX, TEMP_RANDOM_LEN};
use crate::store::shared::LOCAL_FOLDER;

/// Removes the temporary files that no process is writing, and the backups of deleted records.
/// This function blocks.
///
/// Version 0.1.0 does not lock its temporary files. Where it may be running on the same folder,
/// give a `min_age` that is longer than a write takes.
pub fn remove_leftovers(state_dir: &Path, min_age: Duration) {
    sweep(state_dir, min_age, Folder::State);
    sweep(&state_dir.join(LOCAL_FOLDER), min_age, Folder::Records);
}

#[derive(Clone, Copy, PartialEq)]
enum Folder {
    /// The state folder itself. Its subfolders may not be tagway's, and its backups are all needed.
    State,
    /// A folder of shared records, which is swept with its subfolders.
    Records,
}

fn sweep(folder: &Path, min_age: Duration, kind: Folder) {
    let holds_records = kind == Folder::Records;
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (path, name) = (entry.path(), entry.file_name());
        let (Ok(metadata), Some(name)) = (entry.metadata(), name.to_str()) else {
            continue;
        };
        if metadata.is_dir() && holds_records {
            sweep(&path, min_age, Folder::Records);
        }
        let age = metadata.modified().ok().and_then(|at| at.elapsed().ok());
        if !metadata.is_file() || age.unwrap_or_default() < min_age {
            continue;
        }
        let is_orphan = holds_records && is_backup_of_deleted_record(folder, name);
        if is_orphan || is_temporary(name) {
            remove_unless_locked(&path);
        }
    }
}

fn is_backup_of_deleted_record(folder: &Path, name: &str) -> bool {
    name.strip_suffix(BACKUP_SUFFIX)
        .is_some_and(|record| matches!(folder.join(record).try_exists(), Ok(false)))
}

fn is_temporary(name: &str) -> bool {
    name.strip_prefix(TEMP_PREFIX).is_some_and(|random| {
        random.len() == TEMP_RANDOM_LEN && random.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}

fn remove_unless_locked(path: &Path) {
    let Ok(file) = File::open(path) else {
        return;
    };
    if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
        return;
    }
    if fs::remove_file(path).is_ok() {
        tracing::info!(file = %path.display(), "removed a leftover from the state folder");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::state_file::{StateFile, Syntax};

    #[test]
    fn only_files_that_nobody_needs_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        let leftovers = [
            ".tmpAb12Cd",
            "shared/a/.tmp000000",
            "shared/a/gone.json.last-good",
        ];
        let needed = [
            ".tmp-notes",
            "policy.toml.last-good",
            "shared/a/kept.json",
            "shared/a/kept.json.last-good",
            "other/.tmpAb12Cd",
        ];
        for name in leftovers.iter().chain(&needed) {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            fs::write(at(name), "x").unwrap();
        }
        let file = StateFile::new(folder.path(), "written", Syntax::Json, 1);
        let write_in_progress = file.stage("{}").unwrap();

        remove_leftovers(folder.path(), Duration::from_secs(3600));
        assert!(leftovers.iter().all(|name| at(name).exists()));
        remove_leftovers(folder.path(), Duration::ZERO);
        assert!(leftovers.iter().all(|name| !at(name).exists()));
        assert!(needed.iter().all(|name| at(name).exists()));
        write_in_progress.commit().unwrap();
    }
}
