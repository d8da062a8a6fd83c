//! Tracks how far each source has loaded, and whether it can be read.
//!
//! Sources report their state here. Readiness and the admin API read it through [`Feed::sources`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::{Feed, State, allocations};
use crate::model::Source;

/// The state of one source, for readiness and for operators.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SourceStatus {
    pub source: Source,
    pub loaded: bool,
    /// Whether its saved catalog is served while its first read, which has not failed, goes on.
    pub is_catching_up: bool,
    /// Why the source cannot be read, and the age of what is known of it.
    pub failure: Option<(String, Duration)>,
}

/// The feed's record of one source.
#[derive(Debug, Default)]
pub(super) struct SourceState {
    pub load_state: LoadState,
    failure: Option<Failure>,
    /// When what is known of the source was last seen to be current.
    pub current_at: Option<SystemTime>,
    pub bookmarks: BTreeMap<String, serde_json::Value>,
    /// The services that have changed since the last save. `None` before the first.
    pub unsaved: Option<BTreeSet<String>>,
    /// Whether readiness has stopped waiting for the source.
    pub is_optional: bool,
}

/// Why a source cannot be read, and when the outage began.
#[derive(Debug)]
struct Failure {
    cause: String,
    since: SystemTime,
}

/// Which catalog of a source the consumer has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum LoadState {
    #[default]
    Nothing,
    /// A saved catalog is restored but not yet served, since a fresh one may be moments away.
    SavedInReserve,
    SavedCatalog,
    Fresh,
}

impl SourceState {
    pub fn is_loaded(&self) -> bool {
        matches!(self.load_state, LoadState::SavedCatalog | LoadState::Fresh)
    }

    /// Why the consumer's catalog may be stale, and its age. `None` while the source is read
    /// normally.
    fn staleness(&self) -> Option<(String, Duration)> {
        let serves_saved = self.load_state == LoadState::SavedCatalog;
        let (mut cause, since) = match &self.failure {
            Some(failure) => (failure.cause.clone(), failure.since),
            None if serves_saved => ("still loading".to_owned(), self.current_at?),
            None => return None,
        };
        if serves_saved {
            cause.push_str("; serving the saved catalog");
        }
        let age = self
            .current_at
            .unwrap_or(since)
            .elapsed()
            .unwrap_or_default();
        Some((cause, age))
    }
}

impl Feed {
    pub fn sources(&self) -> Vec<SourceStatus> {
        let status = |(source, state): (&Source, &SourceState)| SourceStatus {
            source: *source,
            loaded: state.is_loaded(),
            is_catching_up: state.load_state == LoadState::SavedCatalog && state.failure.is_none(),
            failure: state.staleness(),
        };
        self.0.state.lock().sources.iter().map(status).collect()
    }

    /// Declares a source that has yet to load.
    pub(crate) fn expect_source(&self, source: Source) {
        self.0.state.lock().sources.entry(source).or_default();
    }

    /// Stops readiness from waiting for a source. Its saved catalog is served, if there is one.
    pub(crate) fn stop_waiting_for(&self, source: Source) {
        self.serve_saved(source);
        if let Some(source) = self.0.state.lock().sources.get_mut(&source)
            && !std::mem::replace(&mut source.is_optional, true)
        {
            self.0.changed.notify_one();
        }
    }

    /// Undoes [`Self::expect_source`], and withdraws the source's saved instances.
    pub(crate) fn remove_source(&self, source: Source) {
        let mut state = self.0.state.lock();
        state.sources.remove(&source);
        for key in state.holds.services_of(source) {
            let changed = state.holds.update(key, Vec::new(), Instant::now());
            self.queue_changes(&mut state, changed);
        }
        self.0.changed.notify_one();
    }

    /// Records that a source has published its first full state.
    pub(crate) fn set_loaded(&self, source: Source) {
        let mut state = self.0.state.lock();
        state.holds.set_loaded(source);
        state.sources.entry(source).or_default().current_at = Some(SystemTime::now());
        self.set_load_state(&mut state, source, LoadState::Fresh);
    }

    /// Records that all a source has published is current. Its age in an outage counts from here.
    pub(crate) fn set_current(&self, source: Source) {
        let mut state = self.0.state.lock();
        state.sources.entry(source).or_default().current_at = Some(SystemTime::now());
    }

    /// Records why a source cannot be read, or with `None` that it can again.
    pub(crate) fn set_failure(&self, source: Source, cause: Option<String>) {
        if cause.is_some() {
            self.serve_saved(source);
            if source == Source::Nomad {
                self.unblock_changes(allocations::FIRST_ALLOCATION_LIST);
            }
        }
        let mut state = self.0.state.lock();
        let failure = &mut state.sources.entry(source).or_default().failure;
        let since = failure
            .take()
            .map_or_else(SystemTime::now, |last| last.since);
        *failure = cause.map(|cause| Failure { cause, since });
    }

    /// Gives the consumer the source's saved catalog, if that is still in reserve.
    pub(super) fn serve_saved(&self, source: Source) {
        let mut state = self.0.state.lock();
        if state
            .sources
            .get(&source)
            .is_some_and(|s| s.load_state == LoadState::SavedInReserve)
        {
            tracing::warn!(source = source.name(), "starting from the saved catalog");
            self.set_load_state(&mut state, source, LoadState::SavedCatalog);
        }
    }

    fn set_load_state(&self, state: &mut State, source: Source, load_state: LoadState) {
        let before = &mut state.sources.entry(source).or_default().load_state;
        // The services are queued while the source counts as unloaded, so that readiness waits for
        // their host names.
        if std::mem::take(before) == LoadState::SavedInReserve {
            let services = state.holds.services_of(source);
            self.queue_changes(state, services);
        }
        state.sources.entry(source).or_default().load_state = load_state;
        if source == Source::Consul {
            let added = state.holds.services_of(Source::Fabio);
            self.queue_changes(state, added);
        }
        self.0.changed.notify_one();
    }
}
