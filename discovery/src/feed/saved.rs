//! Saves each source's last good catalog and policy in the state folder, and restores them at a
//! start.
//!
//! A saved catalog is served only if its source fails or is slow to load. One task per source
//! writes the file, whose modification time is when its content was last known to be current.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::{Feed, LoadState, State, WeakFeed};
use crate::files::state_file::{Checksum, StateError, StateFile, Syntax};
use crate::model::{Instance, PolicyKeys, Source};

/// How long a start waits for a source that has neither loaded nor failed.
pub(crate) const FIRST_LOAD_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The pause after a write. It does not grow with the catalog: a restart may serve the file, and
/// must not bring stopped instances back.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// How often an unchanged file is checked for damage, and its time brought up to date.
const VERIFY_INTERVAL: Duration = Duration::from_secs(2);

/// Where a catalog comes from. A catalog that was saved from another origin is never used.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CatalogOrigin {
    pub address: String,
    /// Set for the source that is also the store of policy.
    pub policy_prefix: Option<String>,
}

/// The content of a catalog file. The field names are a stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SavedCatalog<Services = BTreeMap<String, Vec<Instance>>> {
    origin: CatalogOrigin,
    pub services: Services,
    pub policies: BTreeMap<String, PolicyKeys>,
    bookmarks: BTreeMap<String, Value>,
}

impl SavedCatalog {
    /// The value that the source gave [`Feed::set_bookmark`], or the default if it cannot be read.
    pub fn bookmark<T: DeserializeOwned + Default>(&self, name: &str) -> T {
        let value = self.bookmarks.get(name);
        value
            .and_then(|value| T::deserialize(value).ok())
            .unwrap_or_default()
    }
}

/// The feed's view of its running savers.
#[derive(Debug, Default)]
pub(super) struct Savers {
    /// A channel to each saver. A message makes it write at once, and signal when it has tried.
    flushes: Vec<mpsc::Sender<oneshot::Sender<()>>>,
    failing: BTreeSet<Source>,
}

impl Feed {
    /// Writes each catalog that has changed, without the usual pause.
    pub async fn flush_catalogs(&self) {
        let flushes = self.0.savers.lock().flushes.clone();
        for flush in flushes {
            let (done, tried) = oneshot::channel();
            flush.send(done).await.ok();
            tried.await.ok();
        }
    }

    /// The sources whose saved catalog is out of date, because its last write failed.
    pub fn unsaved_catalogs(&self) -> Vec<Source> {
        self.0.savers.lock().failing.iter().copied().collect()
    }

    /// Declares a source whose catalog is saved, and returns what was saved before. That is served
    /// if the source is slow to load, so its first load must publish each of those services again.
    pub(crate) fn expect_saved(&self, source: Source, origin: CatalogOrigin) -> SavedCatalog {
        self.expect_source(source);
        let Some(folder) = self.0.state.lock().state_dir.clone() else {
            return SavedCatalog::default();
        };
        let mut saver = CatalogSaver::new(self, source, origin, &folder);
        let mut saved = saver.read().unwrap_or_else(|error| {
            let problem = error.problem("it is replaced once the catalog has been read");
            self.set_problem(&saver.problem_key(), Some(problem));
            None
        });
        // The policy for another datacenter's instances is saved with the local catalog.
        if source.remote_datacenter().is_some() && !self.has_local_consul_catalog() {
            saved = None;
        }
        if let Some(saved) = &saved {
            self.restore(source, saved, saver.file.modified());
        }
        let (flush, flushes) = mpsc::channel(1);
        self.0.savers.lock().flushes.push(flush);
        tokio::spawn(saver.run(flushes));
        saved.unwrap_or_default()
    }

    /// Saves `value` with the catalog, so that after a restart the source can tell whether it has
    /// found the same history again.
    pub(crate) fn set_bookmark(&self, source: Source, name: &str, value: &impl Serialize) {
        let value = serde_json::to_value(value).unwrap_or_default();
        let mut state = self.0.state.lock();
        let source = state.sources.entry(source).or_default();
        if source.bookmarks.get(name) != Some(&value) {
            source.bookmarks.insert(name.to_owned(), value);
            state.revision += 1;
        }
    }

    /// Whether a catalog of the agent's own datacenter is at hand, saved or fresh.
    fn has_local_consul_catalog(&self) -> bool {
        let state = self.0.state.lock();
        let local = state.sources.get(&Source::Consul);
        local.is_some_and(|local| local.load_state != LoadState::Nothing)
    }

    /// Loads a saved catalog into the holds. The consumer sees its instances only after
    /// [`Self::serve_saved`].
    fn restore(&self, source: Source, saved: &SavedCatalog, current_at: Option<SystemTime>) {
        self.publish_policies(saved.policies.clone());
        let mut state = self.0.state.lock();
        let status = state.sources.entry(source).or_default();
        status.load_state = LoadState::SavedInReserve;
        status.current_at = current_at;
        status.bookmarks.clone_from(&saved.bookmarks);
        for (name, instances) in &saved.services {
            let key = (name.clone(), source);
            let unheld = |instance: &Instance| Instance {
                held: false,
                ..instance.clone()
            };
            state.allocations.restore(instances);
            let list = instances.iter().map(unheld).collect();
            state.holds.update(key, list, Instant::now());
        }
        let age = current_at.and_then(|at| at.elapsed().ok());
        state
            .holds
            .discard_old_evidence(source, age, Instant::now());
        // A hold outlives the restart: the source has not listed those instances since.
        let has_vanished = |it: &Instance| it.held && it.check_grace_ends.is_none();
        for (name, instances) in &saved.services {
            if instances.iter().any(has_vanished) {
                state.holds.mark_suspect((name.clone(), source));
            }
        }
    }
}

/// The task that keeps one source's catalog file up to date.
struct CatalogSaver {
    feed: WeakFeed,
    source: Source,
    origin: CatalogOrigin,
    file: StateFile,
    /// Each service's instances as last saved, so that only those that change are encoded again.
    encoded: Arc<BTreeMap<String, Box<RawValue>>>,
    /// The file as it was read at the start, until the source has loaded.
    restored: Option<Arc<RestoredFile>>,
}

struct RestoredFile {
    text: String,
    current_at: SystemTime,
}

/// The feed's revision and the file's checksum at the saver's last write.
#[derive(Clone, Copy)]
struct OnDisk {
    revision: u64,
    checksum: Checksum,
}

impl CatalogSaver {
    fn new(feed: &Feed, source: Source, origin: CatalogOrigin, folder: &Path) -> Self {
        let name = format!("catalog-{}.json", source.name().replace(':', "-"));
        Self {
            feed: feed.downgrade(),
            source,
            origin,
            file: StateFile::new(folder, &name, Syntax::Json, 1),
            encoded: Arc::default(),
            restored: None,
        }
    }

    fn problem_key(&self) -> String {
        format!("{}/file", self.source.name())
    }

    fn read(&mut self) -> Result<Option<SavedCatalog>, StateError> {
        let Some(text) = self.file.read_text()? else {
            return Ok(None);
        };
        let saved: SavedCatalog = self.file.decode(&text)?;
        if saved.origin != self.origin {
            return Ok(None);
        }
        let current_at = self.file.modified();
        self.restored = current_at.map(|current_at| Arc::new(RestoredFile { text, current_at }));
        Ok(Some(saved))
    }

    async fn run(mut self, mut flushes: mpsc::Receiver<oneshot::Sender<()>>) {
        let started = Instant::now();
        let mut on_disk = None::<OnDisk>;
        let mut next_verify = started;
        let mut flush = None::<oneshot::Sender<()>>;
        while let Some(feed) = self.feed.upgrade() {
            if started.elapsed() >= FIRST_LOAD_TIMEOUT {
                feed.serve_saved(self.source);
            }
            let check_is_due = flush.is_some() || Instant::now() >= next_verify;
            if check_is_due {
                next_verify = Instant::now() + VERIFY_INTERVAL;
            }
            let mut pause = POLL_INTERVAL;
            if let Some((revision, current_at)) = self.fresh_revision(&feed) {
                self.restored = None;
                on_disk = on_disk.filter(|on_disk| on_disk.revision == revision);
                if check_is_due {
                    on_disk = self.verify_and_touch(on_disk, current_at).await;
                }
                if on_disk.is_none() {
                    on_disk = self.write(&feed, current_at).await;
                    pause = MIN_WRITE_INTERVAL;
                }
            } else if check_is_due && feed.may_save() {
                self.repair_restored(&feed).await;
            }
            drop(feed);
            if let Some(done) = flush {
                done.send(()).ok();
            }
            flush = tokio::select! {
                biased;
                Some(done) = flushes.recv() => Some(done),
                () = sleep(pause) => None,
            };
        }
    }

    /// The feed's revision, and when the source was last current. `None` while there is nothing
    /// fresh to save.
    fn fresh_revision(&self, feed: &Feed) -> Option<(u64, SystemTime)> {
        let state = feed.0.state.lock();
        let source = state.sources.get(&self.source)?;
        let fresh = source.load_state == LoadState::Fresh && feed.may_save();
        fresh.then_some((state.revision, source.current_at?))
    }

    /// The catalog to save, with only the services that have changed since the last call.
    fn unsaved_changes(&self, state: &mut State) -> SavedCatalog {
        let source = state.sources.get_mut(&self.source);
        let bookmarks = source.as_ref().map(|source| source.bookmarks.clone());
        let changed = match source.and_then(|source| source.unsaved.replace(BTreeSet::new())) {
            Some(names) => names.into_iter().map(|name| (name, self.source)).collect(),
            None => state.holds.services_of(self.source),
        };
        let served = |key: (String, Source)| {
            let instances = state.allocations.annotate(state.holds.served(&key));
            (key.0, instances)
        };
        let policies = if self.origin.policy_prefix.is_some() {
            state.policies.clone()
        } else {
            BTreeMap::new()
        };
        SavedCatalog {
            origin: self.origin.clone(),
            services: changed.into_iter().map(served).collect(),
            policies,
            bookmarks: bookmarks.unwrap_or_default(),
        }
    }

    async fn write(&mut self, feed: &Feed, current_at: SystemTime) -> Option<OnDisk> {
        let (revision, unsaved_changes) = {
            let mut state = feed.0.state.lock();
            (state.revision, self.unsaved_changes(&mut state))
        };
        let encoded = Arc::make_mut(&mut self.encoded);
        for (name, instances) in unsaved_changes.services {
            match to_raw_value(&instances) {
                Ok(json) if !instances.is_empty() => encoded.insert(name, json),
                _ => encoded.remove(&name),
            };
        }
        let content = SavedCatalog {
            origin: unsaved_changes.origin,
            services: self.encoded.clone(),
            policies: unsaved_changes.policies,
            bookmarks: unsaved_changes.bookmarks,
        };
        let file = self.file.clone();
        let write = move || {
            let text = file.encode(&content)?;
            file.stage(&text)?.modified_at(current_at).commit()?;
            Ok(Checksum::of(&text))
        };
        let written = spawn_blocking(write).await.ok()?;
        self.report(feed, written.as_ref().err());
        written.ok().map(|checksum| OnDisk { revision, checksum })
    }

    /// Checks the file's content and updates its modification time. Returns `None` if someone else
    /// has changed or removed the file, which is then written again.
    ///
    /// The modification time cannot show such a change, since setting it hides any change that came
    /// just before.
    async fn verify_and_touch(
        &self,
        on_disk: Option<OnDisk>,
        current_at: SystemTime,
    ) -> Option<OnDisk> {
        let on_disk = on_disk?;
        let file = self.file.clone();
        let verify_and_touch = move || {
            if !file.holds(on_disk.checksum) {
                let file = file.path().display();
                tracing::warn!(%file, "the saved catalog was changed or removed, and is written again");
                return None;
            }
            file.set_modified(current_at);
            Some(on_disk)
        };
        spawn_blocking(verify_and_touch).await.ok()?
    }

    /// Writes the catalog that was read at the start over a file that has been damaged since.
    /// Another valid catalog stays: the process that this one replaced may have saved it.
    async fn repair_restored(&self, feed: &Feed) {
        let Some(restored) = self.restored.clone() else {
            return;
        };
        let file = self.file.clone();
        let repair = move || {
            if file.holds(Checksum::of(&restored.text)) || file.read::<SavedCatalog>().is_ok() {
                return Ok(());
            }
            let staged = file.stage(&restored.text)?;
            staged.modified_at(restored.current_at).commit()?;
            let file = file.path().display();
            tracing::warn!(%file, "the saved catalog was damaged, and has been written again");
            Ok(())
        };
        if let Ok(repaired) = spawn_blocking(repair).await {
            self.report(feed, repaired.as_ref().err());
        }
    }

    fn report(&self, feed: &Feed, failure: Option<&StateError>) {
        let consequence = "a start during an outage would not have the latest catalog";
        let problem = failure.map(|error| error.problem(consequence));
        feed.set_problem(&self.problem_key(), problem);
        let failing = &mut feed.0.savers.lock().failing;
        if failure.is_some() {
            failing.insert(self.source);
        } else {
            failing.remove(&self.source);
        }
    }
}
