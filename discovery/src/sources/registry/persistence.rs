//! Decides when the registry is saved, and hands it to the new process in an upgrade.
//!
//! Writes run one at a time on a blocking thread. During an upgrade the registry is frozen, so that
//! only one process takes changes.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_blocking};

use super::entry::Definition;
use super::saved::{Definitions, FileChange, SavedRegistrations, WriteOutcome, by_key, merge};
use super::{Registry, Shared, State};

/// How often a failed write is tried again, and the files are checked for damage.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A registry's content without the config file's instances, for another process to adopt.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Registrations {
    instances: Vec<Definition>,
}

#[derive(Clone, Copy, PartialEq)]
enum SaveMode {
    /// Touches the disk only if a change is unsaved.
    IfChanged,
    /// Also reads the file and its backup, and repairs them if they are damaged.
    CheckFiles,
}

impl Registry {
    /// False while a restart would lose a change, because the state folder cannot be written.
    pub fn is_saved(&self) -> bool {
        !self.0.state.lock().save_failed
    }

    /// Writes what is unsaved, and repairs the files if they are damaged.
    pub async fn flush(&self) {
        self.spawn_save(SaveMode::CheckFiles).await.ok();
    }

    /// Refuses changes and lets no TTL lapse, because another process has the registry or is about
    /// to get it.
    pub fn freeze(&self) {
        self.0.state.lock().frozen = true;
    }

    pub fn is_frozen(&self) -> bool {
        self.0.state.lock().frozen
    }

    /// Ends a freeze. Each TTL starts afresh, since its last renewal went to the other process.
    pub fn unfreeze(&self) {
        let mut state = self.0.state.lock();
        state.frozen = false;
        // The other process may have been unable to save what this one has adopted.
        state.unsaved = true;
        let definitions = state.definitions();
        self.replace(&mut state, definitions);
        self.spawn_save(SaveMode::CheckFiles);
    }

    pub fn registrations(&self) -> Registrations {
        let instances = self.0.state.lock().definitions().into_values().collect();
        Registrations { instances }
    }

    /// Replaces all registrations. True if that changed any.
    pub fn adopt(&self, registrations: Registrations) -> bool {
        self.replace(&mut self.0.state.lock(), by_key(registrations.instances))
    }

    /// Reads the state folder again, which another process may have written since the start.
    /// The error says why the file cannot be read.
    pub async fn read_saved(&self) -> Result<Registrations, String> {
        let Some(saved) = self.0.saved.clone() else {
            return Ok(self.registrations());
        };
        let mut saved = saved.lock_owned().await;
        let read = spawn_blocking(move || {
            let instances = saved.load().into_values().collect();
            match saved.unreadable() {
                Some(error) => Err(error.to_string()),
                None => Ok(Registrations { instances }),
            }
        });
        read.await.map_err(|error| error.to_string())?
    }

    /// Writes what is unsaved, if anything. Callers that queue behind one write share the next.
    pub(super) fn save(&self) -> JoinHandle<()> {
        self.spawn_save(SaveMode::IfChanged)
    }

    /// Flushes now and then, for as long as the registry exists.
    pub(super) fn keep_saved(&self) {
        let shared: Weak<Shared> = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(RETRY_INTERVAL).await;
                match shared.upgrade() {
                    Some(shared) => Self(shared).flush().await,
                    None => return,
                }
            }
        });
    }

    /// Makes `definitions` the only instances besides the config file's. True if any changed.
    pub(super) fn replace(&self, state: &mut State, definitions: Definitions) -> bool {
        let mut changed = BTreeSet::new();
        state.entries.retain(|key, entry| {
            let stays = entry.definition.is_fixed() || definitions.contains_key(key);
            if !stays {
                changed.insert(key.0.clone());
            }
            stays
        });
        for (key, definition) in definitions {
            if state.dynamic_entry(&key).is_ok() && self.insert(state, definition) {
                changed.insert(key.0);
            }
        }
        let has_changed = !changed.is_empty();
        state.unsaved |= has_changed;
        self.publish(state, changed);
        has_changed
    }

    /// Starts a save. The task runs to its end even if its caller is dropped.
    fn spawn_save(&self, mode: SaveMode) -> JoinHandle<()> {
        let registry = self.clone();
        tokio::spawn(async move {
            let Some(saved) = registry.0.saved.clone() else {
                return;
            };
            let mut saved = saved.lock_owned().await;
            let is_needed = mode == SaveMode::CheckFiles || registry.0.state.lock().unsaved;
            if is_needed && registry.0.feed.may_save() {
                spawn_blocking(move || registry.write(&mut saved))
                    .await
                    .ok();
            }
        })
    }

    fn write(&self, saved: &mut SavedRegistrations) {
        let change = saved.inspect();
        let mut state = self.0.state.lock();
        match change {
            FileChange::Nothing if !state.unsaved => return,
            FileChange::Nothing | FileChange::NeedsWrite => {}
            FileChange::Repaired { base, file } => {
                let merged = merge(&base, state.definitions(), file);
                self.replace(&mut state, merged);
            }
        }
        state.unsaved = false;
        let definitions = state.definitions();
        drop(state);

        let stored = saved.store(definitions);
        let mut state = self.0.state.lock();
        state.unsaved |= stored != WriteOutcome::Fully;
        state.save_failed = stored == WriteOutcome::Nowhere;
    }
}
