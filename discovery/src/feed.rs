//! Where the sources' updates meet: a latest-wins map, read by one consumer.
//!
//! A source that fails writes nothing, so the last good state stands: "empty" and "unknown" differ.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::Problem;
use tokio::sync::Notify;

use crate::resolver::{Answer, Resolver};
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
    saving_stopped: AtomicBool,
}

#[derive(Debug, Default)]
struct State {
    pending: Changes,
    sources: BTreeMap<Source, SourceState>,
    problems: BTreeMap<String, Problem>,
    resolver: Resolver,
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
        let sources_loaded = state.sources.values().all(|source| source.loaded);
        changes.loaded = sources_loaded && state.resolver.has_first_answers();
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
        let state = self.0.state.lock();
        let listed = state.problems.values().cloned();
        listed.chain(state.resolver.problems()).collect()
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

    /// Reports a refused connect, which ends a hold on the instance at `socket`.
    pub fn refused(&self, service: &str, socket: SocketAddr) {
        tracing::debug!(service, %socket, "an instance refused a connection");
    }

    /// Leaves the state folder to the process that has taken over: nothing more is written to it.
    pub fn stop_saving(&self) {
        self.0.saving_stopped.store(true, Ordering::Relaxed);
    }

    pub(crate) fn may_save(&self) -> bool {
        !self.0.saving_stopped.load(Ordering::Relaxed)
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

    /// The consumer sees all of `services` in one batch, and again as their host names resolve.
    pub(crate) fn publish(
        &self,
        source: Source,
        services: impl IntoIterator<Item = (String, Vec<Instance>)>,
    ) {
        let feed = self.downgrade();
        self.change(|state| {
            let loaded = state.sources.get(&source).is_some_and(|s| s.loaded);
            for (name, mut instances) in services {
                let key = (name, source);
                state.resolver.track(&feed, &key, &mut instances, loaded);
                state.pending.instances.insert(key, instances);
            }
        });
    }

    /// The consumer sees all of `policies` in one batch.
    pub(crate) fn publish_policies(
        &self,
        policies: impl IntoIterator<Item = (String, PolicyKeys)>,
    ) {
        self.change(|state| state.pending.policies.extend(policies));
    }

    pub(crate) fn downgrade(&self) -> WeakFeed {
        WeakFeed(Arc::downgrade(&self.0))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_one();
    }
}

/// How the resolver's tasks, which the feed owns, report back to it.
#[derive(Clone)]
pub(crate) struct WeakFeed(Weak<Shared>);

impl WeakFeed {
    pub(crate) fn resolved(&self, host: &str, answer: Answer) {
        let Some(shared) = self.0.upgrade() else {
            return;
        };
        let mut state = shared.state.lock();
        let was_awaited = !state.resolver.has_first_answers();
        let changed = state.resolver.answer(host, answer);
        if was_awaited || !changed.is_empty() {
            state.pending.instances.extend(changed);
            shared.changed.notify_one();
        }
    }
}
