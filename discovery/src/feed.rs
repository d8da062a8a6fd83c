//! Where the sources' updates meet: a latest-wins map, read by one consumer.
//!
//! A source that fails writes nothing, so the last good state stands: "empty" and "unknown" differ.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::Problem;
use tokio::sync::Notify;

use crate::{Instance, PolicyKeys, Source};

/// What changed since the consumer last looked. Service names are in lower case, and are
/// `name.namespace` outside the default namespace.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// A source's whole instance list for a service. Empty when the service has gone.
    pub instances: BTreeMap<(String, Source), Vec<Instance>>,
    pub policies: BTreeMap<String, PolicyKeys>,
    /// With these changes applied, every source has delivered its first full state.
    pub loaded: bool,
}

#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SourceStatus {
    pub source: Source,
    pub loaded: bool,
    /// Why the source cannot be read, and for how long that has been so.
    pub failure: Option<(String, Duration)>,
}

#[derive(Debug, Clone, Default)]
pub struct Feed(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    pending: Changes,
    sources: BTreeMap<Source, SourceState>,
    problems: BTreeMap<String, Problem>,
}

#[derive(Debug, Default)]
struct SourceState {
    loaded: bool,
    failure: Option<(String, Instant)>,
}

impl Feed {
    /// Waits for the next changes. Start every source first, so that `loaded` counts them all.
    pub async fn changes(&self) -> Changes {
        self.0.changed.notified().await;
        let mut state = self.0.state.lock();
        let mut changes = std::mem::take(&mut state.pending);
        changes.loaded = state.sources.values().all(|source| source.loaded);
        changes
    }

    pub fn sources(&self) -> Vec<SourceStatus> {
        let status = |(source, state): (&Source, &SourceState)| SourceStatus {
            source: *source,
            loaded: state.loaded,
            failure: (state.failure.clone()).map(|(cause, since)| (cause, since.elapsed())),
        };
        self.0.state.lock().sources.iter().map(status).collect()
    }

    pub fn problems(&self) -> Vec<Problem> {
        self.0.state.lock().problems.values().cloned().collect()
    }

    /// Lists `problem` under `key`, or with `None` withdraws it. Logs each new one once.
    pub fn set_problem(&self, key: &str, problem: Option<Problem>) {
        let problems = &mut self.0.state.lock().problems;
        match problem {
            Some(problem) if problems.get(key) != Some(&problem) => {
                tracing::warn!(kind = problem.kind, "{problem}");
                problems.insert(key.to_owned(), problem);
            }
            Some(_) => {}
            None => drop(problems.remove(key)),
        }
    }

    /// Declares a source that has yet to load.
    pub(crate) fn expect(&self, source: Source) {
        self.0.state.lock().sources.entry(source).or_default();
    }

    pub(crate) fn set_loaded(&self, source: Source) {
        self.change(|state| state.sources.entry(source).or_default().loaded = true);
    }

    /// Records why a source cannot be read, or with `None` that it can again.
    pub(crate) fn set_failure(&self, source: Source, cause: Option<String>) {
        let mut state = self.0.state.lock();
        let failure = &mut state.sources.entry(source).or_default().failure;
        let since = failure.take().map_or_else(Instant::now, |(_, since)| since);
        *failure = cause.map(|cause| (cause, since));
    }

    /// The consumer sees all of `services` in one batch.
    pub(crate) fn publish(
        &self,
        source: Source,
        services: impl IntoIterator<Item = (String, Vec<Instance>)>,
    ) {
        let keyed = (services.into_iter()).map(|(name, instances)| ((name, source), instances));
        self.change(|state| state.pending.instances.extend(keyed));
    }

    /// The consumer sees all of `policies` in one batch.
    pub(crate) fn publish_policies(
        &self,
        policies: impl IntoIterator<Item = (String, PolicyKeys)>,
    ) {
        self.change(|state| state.pending.policies.extend(policies));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_one();
    }
}
