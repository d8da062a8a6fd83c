//! A snapshot is one consistent version of the routes, pools, policies and settings.
//!
//! The reconciler swaps each new snapshot into the [`SnapshotStore`]. The admin API, rollouts and
//! ACME read it there, and the engine gets the part that requests need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use arc_swap::{ArcSwap, Guard};
use imbl::{OrdMap, OrdSet};
use tagway_config::{Config, Policy, PoolName, Problem};
use tagway_discovery::PolicyVersions;
use tagway_engine::routing::{RouteKey, SharedObserver, Table};
use tagway_engine::state::{RouteStore, Routes, Settings};
use tagway_engine::telemetry::{Counters, Histogram};
use tagway_engine::upstream::Endpoint;
use tokio::sync::watch;

use super::drains::Drains;
use super::{Departures, RolloutRun, ServiceInstance};
use crate::clock;

/// The control plane's whole output. A clone is cheap, since it shares the maps.
#[derive(Clone)]
pub struct Snapshot {
    /// Rises with every swap.
    pub generation: u64,
    /// Every source has reported. Until then, a missing route may only be late.
    pub loaded: bool,
    pub config: Arc<Config>,
    /// The filters and TLS settings that the engine has built from `config`.
    pub settings: Arc<Settings>,
    pub table: Table,
    pub services: OrdMap<Arc<str>, Arc<Service>>,
    /// The services that have gone and left a drained list behind, which `undrain --node` clears.
    pub absent_with_drains: OrdMap<Arc<str>, Arc<Service>>,
    /// For each route that a service has lost to another, the problem that says so.
    pub clashes: OrdMap<RouteKey, Problem>,
    /// The services that have had a rollout, or have canaries and a plan for one.
    pub with_rollout: OrdSet<Arc<str>>,
    /// The versions, in Consul or Nomad, of the policy that `table` follows.
    pub policy_versions: Arc<PolicyVersions>,
}

/// A compiled service, as the admin API and rollouts see it.
#[derive(Debug)]
pub struct Service {
    pub name: Arc<str>,
    /// In order of registration.
    pub instances: Vec<ServiceInstance>,
    pub policy: Arc<Policy>,
    /// How the traffic of a route with no `pool=` is shared.
    pub shares: BTreeMap<PoolName, f64>,
    /// The base pool that keeps the traffic unless the policy names another.
    pub(super) incumbent: PoolName,
    /// The request counters of each pool. The key `None` counts the requests that reached no pool.
    pub counters: BTreeMap<Option<PoolName>, Arc<Counters>>,
    /// This replica's state of the rollout that is under way, if there is one.
    pub rollout_run: Option<Arc<RolloutRun>>,
    pub problems: Vec<Problem>,
    pub(super) observer: SharedObserver,
}

/// Compares by identity. That is enough to diff two snapshots, since a service that changes is
/// compiled into a new allocation.
impl PartialEq for Service {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Service {
    /// Why this replica has stopped the candidate of the live rollout, if it has.
    pub fn stop_reason(&self) -> Option<&str> {
        Some(self.rollout_run.as_ref()?.stop_reason.get()?)
    }

    /// The pools that have an instance or a share.
    pub fn pools(&self) -> BTreeSet<&PoolName> {
        let of_instances = self.instances.iter().map(|instance| &instance.pool);
        of_instances.chain(self.shares.keys()).collect()
    }

    /// The instances whose address has resolved, each with its endpoint.
    pub fn endpoints(&self) -> impl Iterator<Item = (&ServiceInstance, &Arc<Endpoint>)> {
        self.instances
            .iter()
            .filter_map(|instance| Some((instance, instance.endpoint.as_ref()?)))
    }
}

/// Converts a share to a percentage with two decimals.
pub fn percent(fraction: f64) -> f64 {
    (fraction * 10_000.0).round() / 100.0
}

impl Snapshot {
    pub(super) fn empty(config: Arc<Config>) -> Self {
        Self {
            generation: 0,
            loaded: false,
            settings: Arc::new(Settings::new(config.clone())),
            config,
            table: Table::default(),
            services: OrdMap::new(),
            absent_with_drains: OrdMap::new(),
            clashes: OrdMap::new(),
            with_rollout: OrdSet::new(),
            policy_versions: Arc::default(),
        }
    }

    /// The part that requests read.
    fn routes(&self) -> Routes {
        Routes {
            generation: self.generation,
            loaded: self.loaded,
            settings: self.settings.clone(),
            table: self.table.clone(),
        }
    }

    pub fn problems(&self) -> impl Iterator<Item = &Problem> {
        let of_services = self.services.values().flat_map(|service| &service.problems);
        of_services.chain(self.clashes.values())
    }
}

/// Holds the newest snapshot. Reading it takes no lock.
pub struct SnapshotStore {
    pub routes: Arc<RouteStore>,
    current: ArcSwap<Snapshot>,
    generation: watch::Sender<u64>,
    /// The instances that are in no snapshot any more, but still have requests.
    pub drains: Drains,
    pub departures: Departures,
    /// How long each snapshot took to build.
    pub rebuilds: Histogram,
}

impl SnapshotStore {
    pub(super) fn new(first: Snapshot) -> Self {
        Self {
            generation: watch::Sender::new(first.generation),
            routes: Arc::new(RouteStore::new(first.routes())),
            drains: Drains::default(),
            departures: Departures::default(),
            rebuilds: Histogram::default(),
            current: ArcSwap::from_pointee(first),
        }
    }

    /// Do not hold the guard across an `await`: it would pin an old table.
    pub fn load(&self) -> Guard<Arc<Snapshot>> {
        self.current.load()
    }

    pub(super) fn swap(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let generation = snapshot.generation;
        // The engine's routes go first, so that whoever sees a snapshot knows that traffic follows
        // it.
        self.routes.store(snapshot.routes());
        let old = self.current.swap(Arc::new(snapshot));
        self.generation.send_replace(generation);
        old
    }

    /// Waits until every source has reported.
    pub async fn loaded(&self) {
        self.until(|| self.load().loaded).await;
    }

    /// Waits until `condition` is true, and checks it after every swap.
    pub async fn until(&self, condition: impl Fn() -> bool) {
        let mut swaps = self.generation.subscribe();
        while !condition() && swaps.changed().await.is_ok() {}
    }

    /// Waits for a generation after `seen`. Returns false if `deadline` comes first.
    pub async fn newer_than(&self, seen: u64, deadline: Instant) -> bool {
        let newer = self.until(|| self.load().generation > seen);
        clock::now() < deadline
            && tokio::time::timeout_at(deadline.into(), newer)
                .await
                .is_ok()
    }
}
