//! Remembers the services that have left the catalog, with the routes that they had.
//!
//! A service that has left is soon in no snapshot, so nothing else could say why its URLs fail.
//! The reconciler records each departure, the engine reports the requests that found nothing, and
//! `explain` and the `service-gone` problem read the result.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use arc_swap::ArcSwap;
use tagway_engine::routing::{Request, Route, Table, Target};
use tagway_engine::telemetry::Count;

use super::Snapshot;

/// Beyond this many departures, the oldest are forgotten.
const MAX_DEPARTURES: usize = 1000;

/// A service whose last instance has left.
pub struct Departure {
    pub service: Arc<str>,
    pub at: Instant,
    pub time: SystemTime,
    /// Whether this replica had sent the service any request.
    pub had_traffic: bool,
    /// The requests for the service's routes that have failed since.
    pub missed_requests: Count,
    routes: Vec<Route>,
}

/// The departed services. Reading them takes no lock.
#[derive(Default)]
pub struct Departures(ArcSwap<DepartureIndex>);

#[derive(Default)]
struct DepartureIndex {
    by_service: BTreeMap<Arc<str>, Arc<Departure>>,
    /// The routes of all the services in `by_service`.
    table: Table,
}

impl Departures {
    pub fn list(&self) -> Vec<Arc<Departure>> {
        self.0.load().by_service.values().cloned().collect()
    }

    /// The departed service that `request` would have gone to, unless `current` has another
    /// service's route in its place.
    pub fn find(&self, request: &Request<'_>, current: &Table) -> Option<Arc<Departure>> {
        let index = self.0.load();
        if index.by_service.is_empty() {
            return None;
        }
        let old_route = index.table.find(request)?;
        let service = &old_route.targets.first()?.service;
        let is_replaced = current.find(request).is_some_and(|route| {
            let is_own = route.targets.iter().all(|it| it.service == *service);
            !is_own && !old_route.key.is_closer_than(&route.key)
        });
        if is_replaced {
            return None;
        }
        index.by_service.get(service).cloned()
    }

    /// Records which of the `changed` services have left between two snapshots, and forgets those
    /// that have come back.
    pub(super) fn update(
        &self,
        changed: &BTreeSet<Arc<str>>,
        old: &Snapshot,
        new: &Snapshot,
        now: Instant,
    ) {
        let index = self.0.load();
        let has_left = |name: &&Arc<str>| has_instances(old, name) && !has_instances(new, name);
        let left: Vec<_> = changed.iter().filter(has_left).collect();
        let is_back =
            |name: &Arc<str>| index.by_service.contains_key(name) && has_instances(new, name);
        if left.is_empty() && !changed.iter().any(is_back) {
            return;
        }
        let mut departures = self.list();
        departures.retain(|it| !is_back(&it.service));
        departures.extend(new_departures(&left, old, now).into_iter().map(Arc::new));
        departures.sort_by_key(|it| it.at);
        departures.drain(..departures.len().saturating_sub(MAX_DEPARTURES));

        let mut index = DepartureIndex::default();
        for departure in departures {
            for Route { key, targets } in &departure.routes {
                let route = Route {
                    key: key.clone(),
                    targets: targets.clone(),
                };
                index.table.set(key, Some(route));
            }
            let service = departure.service.clone();
            index.by_service.insert(service, departure);
        }
        self.0.store(Arc::new(index));
    }
}

fn has_instances(snapshot: &Snapshot, service: &str) -> bool {
    let service = snapshot.services.get(service);
    service.is_some_and(|service| !service.instances.is_empty())
}

/// The departures of those among `services` that had a route in `old`.
fn new_departures(services: &[&Arc<str>], old: &Snapshot, now: Instant) -> Vec<Departure> {
    let mut routes: BTreeMap<_, _> = services.iter().map(|name| (*name, Vec::new())).collect();
    for route in old.table.routes() {
        for target in &route.targets {
            let Some(of_service) = routes.get_mut(&target.service) else {
                continue;
            };
            // The pools are left out, so that a departure keeps no endpoint in memory.
            let target = Target {
                shares: Vec::new(),
                overlaps: Vec::new(),
                assets: None,
                ..Target::clone(target)
            };
            of_service.push(Route {
                key: route.key.clone(),
                targets: vec![Arc::new(target)],
            });
        }
    }
    routes.retain(|_, routes| !routes.is_empty());
    let departure = |(name, routes): (&Arc<str>, _)| {
        let service = old.services.get(name);
        let mut counters = service.iter().flat_map(|it| it.counters.values());
        Departure {
            service: name.clone(),
            at: now,
            time: SystemTime::now(),
            had_traffic: counters.any(|it| it.is_used()),
            missed_requests: Count::default(),
            routes,
        }
    };
    routes.into_iter().map(departure).collect()
}

impl Departure {
    /// When the service left, to the second.
    pub fn time_text(&self) -> String {
        humantime::format_rfc3339_seconds(self.time).to_string()
    }
}
