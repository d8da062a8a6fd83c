//! Traffic policy in the state folder, for use without Consul or Nomad.
//!
//! The policy is one file, `policy.toml`, which the admin API writes and people may edit. A task
//! watches the file, and [`store`] decides which values are in force.

mod file;
mod store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Colors;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use self::store::PolicyStore;
use crate::feed::{Feed, ProblemReporter};
use crate::files::file_watch::{FileWatch, watch_file};
use crate::files::state_file::{StateError, StateFile, Syntax};
use crate::model::{PolicyKeys, WriteError};

/// How often a failed read or write is tried again, and the backup is checked.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Follows edits to `policy.toml` until the last clone is dropped.
#[derive(Debug, Clone)]
pub struct LocalPolicy {
    store: Arc<Mutex<PolicyStore>>,
    _follower: Option<Arc<AbortOnDropHandle<()>>>,
}

impl LocalPolicy {
    /// Publishes what is stored before it returns. Without `state_dir`, policy lives in memory.
    ///
    /// If the file is bad and has no backup, the feed delivers nothing until the file is mended.
    pub fn start(feed: &Feed, state_dir: Option<&Path>) -> Self {
        Self::open(feed, state_dir, None)
    }

    /// As `start`, but also checks each value, so that the last good one outlives a restart.
    pub fn start_with_colors(
        feed: &Feed,
        state_dir: Option<&Path>,
        colors: watch::Receiver<Colors>,
    ) -> Self {
        Self::open(feed, state_dir, Some(colors))
    }

    fn open(
        feed: &Feed,
        state_dir: Option<&Path>,
        colors: Option<watch::Receiver<Colors>>,
    ) -> Self {
        let file = state_dir.map(|dir| StateFile::new(dir, "policy.toml", Syntax::Toml, 1));
        let watch = file
            .as_ref()
            .and_then(|file| start_watch(&feed.problem_reporter(), file));
        let store = Arc::new(Mutex::new(PolicyStore::open(feed, file, colors)));
        let follower = state_dir.map(|_| tokio::spawn(follow(watch, store.clone())));
        Self {
            store,
            _follower: follower.map(AbortOnDropHandle::new).map(Arc::new),
        }
    }

    /// Stores and publishes what `edit` makes of the service's keys, and returns that.
    /// If it cannot be stored, nothing changes.
    pub async fn update_policy(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        let service = service.to_lowercase();
        let mut store = self.store.clone().lock_owned().await;
        // Reading first keeps a hand edit that the watch has yet to report, and a broken file.
        let mut store = off_runtime(move || store.reload().map(|()| store)).await?;

        let mut policies = store.written().clone();
        let mut keys = policies.remove(&service).unwrap_or_default();
        edit(&mut keys).map_err(WriteError::Refused)?;
        if !keys.is_empty() {
            policies.insert(service, keys.clone());
        }
        off_runtime(move || store.save(policies)).await?;
        Ok(keys)
    }

    /// Waits for the writes under way, reads the file again, and brings its backup up to date.
    pub async fn sync(&self) {
        let mut store = self.store.clone().lock_owned().await;
        off_runtime(move || store.reload()).await.ok();
    }
}

fn start_watch(problems: &ProblemReporter, file: &StateFile) -> Option<FileWatch> {
    let watch = file.create_folder().and_then(|()| {
        watch_file(file.path()).map_err(|error| file.error(format!("cannot be watched: {error}")))
    });
    let problem = watch
        .as_ref()
        .err()
        .map(|e| e.problem("edits by hand need a restart"));
    problems.set("policy/watch", problem);
    watch.ok()
}

/// Reloads the file after each change, and retries failed reads and backups at intervals.
async fn follow(mut watch: Option<FileWatch>, store: Arc<Mutex<PolicyStore>>) {
    loop {
        let changed = async {
            match &mut watch {
                Some(watch) => watch.changed().await,
                None => std::future::pending().await,
            }
        };
        let has_changed = timeout(RETRY_INTERVAL, changed).await.is_ok();
        let mut store = store.clone().lock_owned().await;
        let work = move || {
            if has_changed {
                store.reload()
            } else {
                store.retry()
            }
        };
        off_runtime(work).await.ok();
    }
}

/// Runs file I/O on a blocking thread.
async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StateError> + Send + 'static,
) -> Result<T, WriteError> {
    match spawn_blocking(work).await {
        Ok(result) => result.map_err(|error| WriteError::Store(error.to_string())),
        Err(error) => Err(WriteError::Store(error.to_string())),
    }
}
