//! Notices changes to one file, whether it is edited, renamed over or swapped by a symlink.
//!
//! The config file and `policy.toml` are followed this way. A wake-up only means that the file may
//! have changed, so the caller reads it and compares.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use notify::{Event, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;

/// The delay after an event, which lets an editor finish a save that takes several steps.
const DEBOUNCE: Duration = Duration::from_millis(50);

/// A running watch on a file. Dropping it ends the watch.
#[derive(Debug)]
pub struct FileWatch {
    path: PathBuf,
    folder: PathBuf,
    /// Where `path` leads, if it is a symlink to a file in another folder.
    target_folder: Option<PathBuf>,
    watcher: RecommendedWatcher,
    touched: Arc<Notify>,
    debouncing: bool,
}

/// Starts to watch a file. The file need not exist yet, but its folder must. Start the watch first,
/// then read the file.
///
/// The watch is on the folder: editors rename a new file over the old one, and Kubernetes swaps a
/// symlink beside it, and a watch on the file itself would see neither.
pub fn watch_file(path: &Path) -> io::Result<FileWatch> {
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path).canonicalize()?;
    let touched = Arc::new(Notify::new());
    let handler = wake_on_change(path.clone(), touched.clone());
    let mut watcher = notify::recommended_watcher(handler).map_err(io::Error::other)?;
    watcher
        .watch(&folder, RecursiveMode::NonRecursive)
        .map_err(io::Error::other)?;
    let mut watch = FileWatch {
        path,
        folder,
        target_folder: None,
        watcher,
        touched,
        debouncing: false,
    };
    watch.follow_symlink();
    Ok(watch)
}

impl FileWatch {
    /// Waits until the file may have changed. Cancelling the wait loses no change.
    pub async fn changed(&mut self) {
        if !self.debouncing {
            self.touched.notified().await;
            self.debouncing = true;
        }
        tokio::time::sleep(DEBOUNCE).await;
        self.debouncing = false;
        self.follow_symlink();
    }

    /// Moves the second watch to the folder that the path now resolves into.
    fn follow_symlink(&mut self) {
        let Ok(mut folder) = self.path.canonicalize() else {
            return;
        };
        folder.pop();
        if self.target_folder.as_ref() == Some(&folder) {
            return;
        }
        if let Some(old) = self.target_folder.take() {
            // Fails only if the folder has gone, and its watch with it.
            self.watcher.unwatch(&old).ok();
        }
        if folder != self.folder {
            match self.watcher.watch(&folder, RecursiveMode::NonRecursive) {
                Ok(()) => self.target_folder = Some(folder),
                Err(error) => tracing::warn!(?folder, %error, "cannot watch for changes"),
            }
        }
    }
}

/// The event handler, which ignores events about other files in the watched folders.
fn wake_on_change(path: PathBuf, touched: Arc<Notify>) -> impl FnMut(notify::Result<Event>) {
    let mut target = path.canonicalize().ok();
    move |event| {
        // Reading the file is an event too, and must not cause another read.
        if event.as_ref().is_ok_and(|event| event.kind.is_access()) {
            return;
        }
        let old_target = std::mem::replace(&mut target, path.canonicalize().ok());
        let is_the_file = |changed: &PathBuf| {
            changed.file_name() == path.file_name() || Some(changed) == target.as_ref()
        };
        let is_unrelated =
            |event: Event| !event.need_rescan() && !event.paths.iter().any(is_the_file);
        if target != old_target || !event.is_ok_and(is_unrelated) {
            touched.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::testing::in_time;

    #[tokio::test]
    async fn a_file_renamed_over_the_old_one_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let (path, draft) = (folder.path().join("a.toml"), folder.path().join("draft"));
        fs::write(&path, "old").unwrap();
        let mut watch = watch_file(&path).unwrap();
        for text in ["new", "newer"] {
            fs::write(&draft, text).unwrap();
            fs::rename(&draft, &path).unwrap();
            in_time(watch.changed()).await;
        }
    }

    #[tokio::test]
    async fn a_swapped_symlink_is_noticed_and_followed() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for version in ["v1", "v2"] {
            fs::create_dir(at(version)).unwrap();
            fs::write(at(version).join("a.toml"), version).unwrap();
        }
        symlink("v1", at("data")).unwrap();
        symlink("data/a.toml", at("a.toml")).unwrap();
        let mut watch = watch_file(&at("a.toml")).unwrap();

        symlink("v2", at("next")).unwrap();
        fs::rename(at("next"), at("data")).unwrap();
        in_time(watch.changed()).await;
        fs::write(at("v2/a.toml"), "edited").unwrap();
        in_time(watch.changed()).await;
    }
}
