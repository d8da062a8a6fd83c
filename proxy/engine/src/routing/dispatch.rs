//! The whole decision for one attempt: route, service, pool, instance.

use std::sync::Arc;

use tagway_config::{Action, FilterRef, PoolRef, RouteSpec};

use super::{HashKey, Request, Route, Table, Target};
use crate::telemetry::{CohortStats, Counters};
use crate::upstream::{Endpoint, Picker, Pool, WeightedEndpoint};

/// It holds no part of the table but its own target, so a long request pins no old snapshot.
pub struct Dispatch {
    /// The services that share the route and have guards, and those of other dialects' guarded
    /// routes that match too. Each one's guards hold for all.
    sharers: Vec<Arc<Target>>,
    pub target: Arc<Target>,
    /// Of the pool that was picked, else of the service.
    pub counters: Arc<Counters>,
    pub instance: Result<Picked, NoInstance>,
}

impl Dispatch {
    /// The picked instance's own, then the guards of the whole route. Some may repeat.
    pub fn filters(&self) -> impl Iterator<Item = &FilterRef> {
        let spec = self
            .instance
            .as_ref()
            .map_or(&self.target.spec, |picked| &picked.spec);
        let guards = std::iter::once(&self.target)
            .chain(&self.sharers)
            .flat_map(|target| &target.guards);
        spec.filters.iter().chain(guards)
    }

    /// The name of the source that lists the picked instance.
    pub fn source(&self) -> Option<&str> {
        Some(&self.instance.as_ref().ok()?.endpoint.key.source)
    }

    /// The pool that was picked.
    pub fn pool(&self) -> Option<&Pool> {
        let mut pools = self.target.shares.iter().map(|share| &share.pool);
        pools.find(|pool| Arc::ptr_eq(&pool.counters, &self.counters))
    }

    /// Moves the pick to the instance with this affinity token, if that is sound and its pool has a share.
    /// `wanted` is a pool that a trusted client asked for, and then only that one counts.
    pub fn return_to(
        &mut self,
        affinity_token: u64,
        wanted: Option<&PoolRef>,
        max_requests: usize,
    ) -> bool {
        let Ok(picked) = &mut self.instance else {
            return false;
        };
        let named = wanted.and_then(|wanted| self.target.named_pool(wanted));
        let weighted = self.target.weighted().filter(|_| wanted.is_none());
        let mut pools = named.into_iter().chain(weighted.map(|share| &share.pool));
        let found = pools.find_map(|pool| Some((pool, pool.find(affinity_token)?)));
        let Some((pool, backend)) = found else {
            return false;
        };
        let endpoint = &backend.endpoint;
        // The filters that have run are those of the first pick.
        if pool.ejects(backend)
            || endpoint.in_flight() >= max_requests
            || backend.spec.filters != picked.spec.filters
        {
            return false;
        }
        *picked = Picked {
            endpoint: endpoint.clone(),
            spec: backend.spec.clone(),
            cohort: pool.cohort.clone().filter(|_| wanted.is_none()),
        };
        self.counters = pool.counters.clone();
        true
    }
}

/// A pick commits to nothing. Only an attempt takes a lease on the endpoint, and may use up its trial.
pub struct Picked {
    pub endpoint: Arc<Endpoint>,
    /// The route as the picked instance declares it.
    pub spec: Arc<RouteSpec>,
    /// Where a rollout counts the attempt.
    pub cohort: Option<Arc<CohortStats>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoInstance {
    /// The pool is empty, or the route does not forward.
    Empty,
    /// Every instance is at its limit, or has been tried.
    Exhausted,
}

/// `wanted` is a pool that a trusted client asked for. `None` if no route matches.
pub fn dispatch(
    table: &Table,
    request: &Request<'_>,
    wanted: Option<&PoolRef>,
    hash_key: HashKey,
    picker: &mut Picker<'_>,
) -> Option<Dispatch> {
    let found = table.lookup(request)?;
    let route = found.route;
    let target = route.target(request, hash_key);
    target.observer.mark();
    let pool = match wanted {
        _ if target.spec.action != Action::Forward => None,
        Some(wanted) => target.named_pool(wanted),
        None => target.pool(request, hash_key),
    };
    let mut choice = pool.and_then(|pool| Some((target, pool, picker.pick(pool)?)));
    if pool.is_some() && wanted.is_none() && picker.attempts.is_retry() {
        let others: Vec<_> = fallbacks(route, request, target, picker).collect();
        choice = choice
            .into_iter()
            .chain(others)
            .min_by_key(|(_, pool, backend)| picker.doubt(pool, backend));
    }
    let mut sharers = match route.targets.as_slice() {
        [_] => Vec::new(),
        targets => targets
            .iter()
            .map(|other| other.for_request(request))
            .filter(|other| !Arc::ptr_eq(other, target) && !other.guards.is_empty())
            .cloned()
            .collect(),
    };
    if !found.also_guarded_by.is_empty() {
        sharers.extend(found.guarding_targets(request).cloned());
    }
    Some(match choice {
        Some((target, pool, backend)) => Dispatch {
            sharers,
            target: target.clone(),
            counters: pool.counters.clone(),
            instance: Ok(Picked {
                endpoint: backend.endpoint.clone(),
                spec: backend.spec.clone(),
                // A tester who picks the pool is no sample of its traffic.
                cohort: pool.cohort.clone().filter(|_| wanted.is_none()),
            }),
        },
        None => Dispatch {
            sharers,
            target: target.clone(),
            counters: pool.map_or(&target.counters, |pool| &pool.counters).clone(),
            instance: Err(match pool {
                Some(pool) if !pool.is_empty() => NoInstance::Exhausted,
                _ => NoInstance::Empty,
            }),
        },
    })
}

/// Where a retry may go when its own pool has nothing sound left: to the pools that have weight on
/// the route. Never to a canary, which gets no more than its share.
fn fallbacks<'r>(
    route: &'r Route,
    request: &Request<'_>,
    chosen: &'r Arc<Target>,
    picker: &mut Picker<'_>,
) -> impl Iterator<Item = (&'r Arc<Target>, &'r Pool, &'r WeightedEndpoint)> {
    let others = route
        .targets
        .iter()
        .map(|other| other.for_request(request))
        .filter(|other| other.service != chosen.service && other.weight > 0.0)
        .filter(|other| other.spec.action == Action::Forward);
    std::iter::once(chosen)
        .chain(others)
        .flat_map(|target| target.weighted().map(move |share| (target, &share.pool)))
        .filter(|(_, pool)| !pool.name.is_canary())
        .filter_map(|(target, pool)| Some((target, pool, picker.pick(pool)?)))
}
