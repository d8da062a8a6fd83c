//! How far each source has loaded, and whether it can be read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::{Feed, State, allocations};
use crate::model::Source;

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

#[derive(Debug, Default)]
pub(super) struct SourceState {
    pub standing: Standing,
    failure: Option<(String, SystemTime)>,
    /// When what is known of the source was last seen to be current.
    pub current_at: Option<SystemTime>,
    pub bookmarks: BTreeMap<String, serde_json::Value>,
    /// The services that have changed since the last save. `None` before the first.
    pub unsaved: Option<BTreeSet<String>>,
    /// Whether readiness has stopped waiting for it.
    pub excused: bool,
}

/// What the consumer has of a source.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Standing {
    #[default]
    Nothing,
    /// Nothing yet: a fresh catalog is better than the saved one, and may be moments away.
    SavedInReserve,
    Saved,
    Fresh,
}

impl SourceState {
    pub fn is_loaded(&self) -> bool {
        matches!(self.standing, Standing::Saved | Standing::Fresh)
    }

    fn staleness(&self) -> Option<(String, Duration)> {
        let (cause, since) = match (&self.failure, self.standing) {
            (Some((cause, since)), Standing::Saved) => {
                (format!("{cause}; serving the saved catalog"), *since)
            }
            (Some(failure), _) => failure.clone(),
            (None, Standing::Saved) => (
                "still loading; serving the saved catalog".into(),
                self.current_at?,
            ),
            (None, _) => return None,
        };
        Some((
            cause,
            self.current_at
                .unwrap_or(since)
                .elapsed()
                .unwrap_or_default(),
        ))
    }
}

impl Feed {
    pub fn sources(&self) -> Vec<SourceStatus> {
        let status = |(source, state): (&Source, &SourceState)| SourceStatus {
            source: *source,
            loaded: state.is_loaded(),
            is_catching_up: state.standing == Standing::Saved && state.failure.is_none(),
            failure: state.staleness(),
        };
        self.0.state.lock().sources.iter().map(status).collect()
    }

    /// Declares a source that has yet to load.
    pub(crate) fn expect(&self, source: Source) {
        self.0.state.lock().sources.entry(source).or_default();
    }

    /// Lets the consumer go ahead with what was saved of a source, or else without it.
    pub(crate) fn excuse(&self, source: Source) {
        self.serve_saved(source);
        if let Some(source) = self.0.state.lock().sources.get_mut(&source)
            && !std::mem::replace(&mut source.excused, true)
        {
            self.0.changed.notify_one();
        }
    }

    /// Takes back [`Self::expect`], and whatever was saved of the source.
    pub(crate) fn dismiss(&self, source: Source) {
        let mut state = self.0.state.lock();
        state.sources.remove(&source);
        for key in state.holds.services_of(source) {
            let changed = state.holds.update(key, Vec::new(), Instant::now());
            self.pass_on(&mut state, changed);
        }
        self.0.changed.notify_one();
    }

    pub(crate) fn set_loaded(&self, source: Source) {
        let mut state = self.0.state.lock();
        state.holds.set_loaded(source);
        state.sources.entry(source).or_default().current_at = Some(SystemTime::now());
        self.advance(&mut state, source, Standing::Fresh);
    }

    /// Records that all a source has published is current. Its age in an outage counts from here.
    pub(crate) fn set_current(&self, source: Source) {
        self.0
            .state
            .lock()
            .sources
            .entry(source)
            .or_default()
            .current_at = Some(SystemTime::now());
    }

    /// Records why a source cannot be read, or with `None` that it can again.
    pub(crate) fn set_failure(&self, source: Source, cause: Option<String>) {
        if cause.is_some() {
            self.serve_saved(source);
            if source == Source::Nomad {
                self.release(allocations::FIRST_LIST);
            }
        }
        let mut state = self.0.state.lock();
        let failure = &mut state.sources.entry(source).or_default().failure;
        let since = failure
            .take()
            .map_or_else(SystemTime::now, |(_, since)| since);
        *failure = cause.map(|cause| (cause, since));
    }

    pub(super) fn serve_saved(&self, source: Source) {
        let mut state = self.0.state.lock();
        if state
            .sources
            .get(&source)
            .is_some_and(|s| s.standing == Standing::SavedInReserve)
        {
            tracing::warn!(source = source.name(), "starting from the saved catalog");
            self.advance(&mut state, source, Standing::Saved);
        }
    }

    fn advance(&self, state: &mut State, source: Source, standing: Standing) {
        let before = &mut state.sources.entry(source).or_default().standing;
        // Passed on while the source counts as unloaded, so that readiness waits for host names.
        if std::mem::take(before) == Standing::SavedInReserve {
            let services = state.holds.services_of(source);
            self.pass_on(state, services);
        }
        state.sources.entry(source).or_default().standing = standing;
        if source == Source::Consul {
            let added = state.holds.services_of(Source::Fabio);
            self.pass_on(state, added);
        }
        self.0.changed.notify_one();
    }
}
