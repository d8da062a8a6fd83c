//! Merges the sources' updates into a latest-wins map, which one consumer reads.
//!
//! A source that fails writes nothing, so the last good state stands: "empty" and "unknown" differ.
//! Each list of instances passes through the [`holds`], the [`allocations`] and the [`resolver`],
//! and [`saved`] keeps it over a restart.

mod allocations;
mod commands;
pub(crate) mod freshness;
mod holds;
mod problems;
mod renewals;
mod resolver;
mod saved;
mod sources;
#[cfg(test)]
pub(crate) mod testing;
mod unread;
mod usage;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tagway_config::{FabioKeys, Problem};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use self::allocations::Allocations;
pub(crate) use self::allocations::{ALLOCATION_LIST_TIMEOUT, Allocation};
pub use self::freshness::ListScope;
use self::holds::Holds;
pub use self::problems::ProblemReporter;
use self::resolver::{LookupResult, Resolver};
pub(crate) use self::saved::{CatalogOrigin, FIRST_LOAD_TIMEOUT, SavedCatalog};
pub use self::sources::SourceStatus;
use self::sources::{LoadState, SourceState};
pub use self::usage::{Usage, UseMarker};
use crate::model::{Instance, PolicyKeys, PolicyVersions, ServiceKey, Source};

/// The changes since the consumer's last call of [`Feed::changes`]. Service names are in lower
/// case, and are `name.namespace` outside the default namespace.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Changes {
    /// A source's whole instance list for a service. Empty when the service has gone.
    pub instances: BTreeMap<(String, Source), Vec<Instance>>,
    pub policies: BTreeMap<String, PolicyKeys>,
    /// The versions of all policy in Consul or Nomad, if any has changed. They never come before
    /// the policies that they describe.
    pub policy_versions: Option<Arc<PolicyVersions>>,
    /// All of Fabio's route commands, if any has changed.
    pub commands: Option<FabioKeys>,
    /// With these changes applied, every source has delivered a full state, fresh or saved.
    pub loaded: bool,
}

/// The meeting point of all sources and their one consumer. Clones share one state.
#[derive(Debug, Clone, Default)]
pub struct Feed(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: Mutex<State>,
    problems: ProblemReporter,
    changed: Notify,
    unblocked: Notify,
    saving_stopped: AtomicBool,
    savers: Mutex<saved::Savers>,
}

#[derive(Debug, Default)]
struct State {
    /// The changes that the consumer has yet to take.
    pending: Changes,
    sources: BTreeMap<Source, SourceState>,
    holds: Holds,
    allocations: Allocations,
    /// The reads that the consumer waits for before it gets any change, each with its deadline.
    blockers: BTreeMap<&'static str, Instant>,
    renewals: renewals::Renewals,
    resolver: Resolver,
    policies: BTreeMap<String, PolicyKeys>,
    policy_versions: Arc<PolicyVersions>,
    unread_tags: unread::UnreadTags,
    commands: commands::Commands,
    state_dir: Option<PathBuf>,
    /// Whether readiness waits for tagway's first leaf certificate in the mesh.
    awaits_leaf: bool,
    /// Rises with every change that is worth saving.
    revision: u64,
}

impl Feed {
    /// Sets how long a hold lasts, and where catalogs are saved. Call it before starting any
    /// source. Without `state_dir`, no catalog is saved.
    pub fn prepare_for_outages(&self, hold_grace: Duration, state_dir: Option<&Path>) {
        let mut state = self.0.state.lock();
        state.holds.set_grace(hold_grace);
        state.state_dir = state_dir.map(Path::to_owned);
    }

    /// Waits for the next changes. Start every source first, so that `loaded` counts them all.
    ///
    /// Call it again only when the last changes are in force: that releases the requests which
    /// wait for them in [`UseMarker::wait_until_fresh`](crate::feed::UseMarker::wait_until_fresh).
    pub async fn changes(&self) -> Changes {
        self.0.state.lock().renewals.batch_applied();
        while let Some(deadline) = self.blocked_until() {
            let _ = timeout_at(deadline, self.0.unblocked.notified()).await;
        }
        let expiry = self.0.state.lock().holds.next_expiry();
        match expiry {
            Some(expiry) => drop(timeout_at(expiry, self.0.changed.notified()).await),
            None => self.0.changed.notified().await,
        }
        let mut state = self.0.state.lock();
        let expired = state.holds.expire(Instant::now());
        self.queue_changes(&mut state, expired);
        let mut changes = std::mem::take(&mut state.pending);
        state.renewals.batch_taken();
        let sources_loaded = state
            .sources
            .values()
            .all(|s| s.is_loaded() || s.is_optional);
        changes.loaded = sources_loaded && state.resolver.has_first_results() && !state.awaits_leaf;
        changes
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.0.problems.list();
        let state = self.0.state.lock();
        problems.extend(state.unread_tags.problems.values().cloned());
        problems.extend(state.holds.problems());
        problems.extend(state.resolver.problems());
        problems
    }

    /// Lists `problem` under `key`, or with `None` withdraws it. Logs each new one once.
    pub fn set_problem(&self, key: &str, problem: Option<Problem>) {
        self.0.problems.set(key, problem);
    }

    /// A handle for a part that needs nothing of the feed but [`Self::set_problem`].
    pub fn problem_reporter(&self) -> ProblemReporter {
        self.0.problems.clone()
    }

    /// Reports a refused connect, which ends a hold on the instance at `socket`.
    pub fn refused(&self, service: &str, socket: SocketAddr) {
        let mut state = self.0.state.lock();
        let State {
            holds, resolver, ..
        } = &mut *state;
        let refuses = |instance: &Instance| {
            let of_sidecar = instance.mesh.as_ref().and_then(|it| it.address.literal());
            resolver.socket_of(instance) == Some(socket) || of_sidecar == Some(socket)
        };
        let released = holds.refused(service, refuses, Instant::now());
        self.queue_changes(&mut state, released);
    }

    /// Leaves the state folder to the process that has taken over: nothing more is written to it.
    pub fn stop_saving(&self) {
        self.0.saving_stopped.store(true, Ordering::Relaxed);
    }

    /// Takes back [`Self::stop_saving`], once the state folder is this process's own.
    pub fn resume_saving(&self) {
        self.0.saving_stopped.store(false, Ordering::Relaxed);
    }

    pub(crate) fn may_save(&self) -> bool {
        !self.0.saving_stopped.load(Ordering::Relaxed)
    }

    pub(crate) fn state_dir(&self) -> Option<PathBuf> {
        self.0.state.lock().state_dir.clone()
    }

    pub(crate) fn set_awaits_leaf(&self, awaits_leaf: bool) {
        self.0.state.lock().awaits_leaf = awaits_leaf;
        self.0.changed.notify_one();
    }

    /// Keeps all changes from the consumer until [`Self::unblock_changes`] is called with the same
    /// `reason`, or for at most `limit`.
    pub(crate) fn block_changes(&self, reason: &'static str, limit: Duration) {
        self.0
            .state
            .lock()
            .blockers
            .insert(reason, Instant::now() + limit);
    }

    pub(crate) fn unblock_changes(&self, reason: &'static str) {
        if self.0.state.lock().blockers.remove(reason).is_some() {
            self.0.unblocked.notify_one();
        }
    }

    fn blocked_until(&self) -> Option<Instant> {
        let latest = self.0.state.lock().blockers.values().max().copied();
        latest.filter(|deadline| Instant::now() < *deadline)
    }

    /// Records that a source has lost its state, so the instances that each service's next list
    /// lacks are held. The source must then publish every service again, and nothing that it read
    /// before.
    pub(crate) fn mark_reset(&self, source: Source) {
        let holds = &mut self.0.state.lock().holds;
        for key in holds.services_of(source) {
            holds.mark_suspect(key);
        }
    }

    /// Like [`Self::mark_reset`], for one service.
    pub(crate) fn mark_suspect(&self, source: Source, service: &str) {
        self.0
            .state
            .lock()
            .holds
            .mark_suspect((service.to_owned(), source));
    }

    /// Ends the holds on those of a source's instances that `ends` picks.
    pub(crate) fn end_holds(&self, source: Source, ends: impl Fn(&Instance) -> bool) {
        let mut state = self.0.state.lock();
        let released = state.holds.end(source, ends);
        self.queue_changes(&mut state, released);
    }

    /// Publishes the whole instance list of each of `services`. The consumer sees the lists that
    /// changed in one batch, and again as their host names resolve.
    pub(crate) fn publish(
        &self,
        source: Source,
        services: impl IntoIterator<Item = (String, Vec<Instance>)>,
    ) {
        let mut state = self.0.state.lock();
        let now = Instant::now();
        for (name, instances) in services {
            let changed = state.holds.update((name, source), instances, now);
            self.queue_changes(&mut state, changed);
        }
    }

    /// Publishes the policy of some services, which the consumer sees in one batch.
    pub(crate) fn publish_policies(
        &self,
        policies: impl IntoIterator<Item = (String, PolicyKeys)>,
    ) {
        let mut state = self.0.state.lock();
        for (service, keys) in policies {
            if keys.is_empty() {
                state.policies.remove(&service);
            } else {
                state.policies.insert(service.clone(), keys.clone());
            }
            state.pending.policies.insert(service, keys);
        }
        state.revision += 1;
        self.0.changed.notify_one();
    }

    /// Publishes the versions of the policy that has been published so far.
    pub(crate) fn publish_policy_versions(&self, versions: PolicyVersions) {
        let mut state = self.0.state.lock();
        if *state.policy_versions != versions {
            state.policy_versions = Arc::new(versions);
            state.pending.policy_versions = Some(state.policy_versions.clone());
            self.0.changed.notify_one();
        }
    }

    fn downgrade(&self) -> WeakFeed {
        WeakFeed(Arc::downgrade(&self.0))
    }

    /// Queues each service's current list for the consumer, with its holds, placements and resolved
    /// addresses, and marks the service as unsaved.
    fn queue_changes(&self, state: &mut State, services: impl IntoIterator<Item = ServiceKey>) {
        for key in services {
            if let Some(source) = state.sources.get_mut(&key.1)
                && let Some(unsaved) = &mut source.unsaved
            {
                unsaved.insert(key.0.clone());
            }
            let source = state.sources.get(&key.1);
            if source.is_some_and(|source| source.load_state == LoadState::SavedInReserve) {
                continue;
            }
            // Fabio's added routes wait for Consul's catalog, if Consul is used. Without it, an added
            // route would take the requests of the catalog's narrower routes.
            let has_catalog = state
                .sources
                .get(&Source::Consul)
                .is_none_or(SourceState::is_loaded);
            if key.1 == Source::Fabio && !has_catalog {
                continue;
            }
            let loaded = source.is_some_and(SourceState::is_loaded);
            let mut instances = state.allocations.annotate(state.holds.served(&key));
            state.allocations.track(&key, &instances);
            let feed = self.downgrade();
            let on_lookup = move |host: &str, result| feed.resolved(host, result);
            state
                .resolver
                .track(on_lookup, &key, &mut instances, loaded);
            state.pending.instances.insert(key, instances);
            state.revision += 1;
            self.0.changed.notify_one();
        }
    }
}

/// A handle through which the feed's own tasks reach it without keeping it alive.
#[derive(Clone)]
struct WeakFeed(Weak<Shared>);

impl WeakFeed {
    fn upgrade(&self) -> Option<Feed> {
        self.0.upgrade().map(Feed)
    }

    /// Takes in a DNS lookup's result, and queues the services whose addresses it changes.
    fn resolved(&self, host: &str, result: LookupResult) {
        let Some(shared) = self.0.upgrade() else {
            return;
        };
        let mut state = shared.state.lock();
        let was_awaited = !state.resolver.has_first_results();
        let changed = state.resolver.record_lookup(host, result);
        if was_awaited || !changed.is_empty() {
            state.pending.instances.extend(changed);
            shared.changed.notify_one();
        }
    }
}
