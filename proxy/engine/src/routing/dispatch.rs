//! Makes the whole routing decision for one attempt: route, then service, then pool, then instance.
//!
//! `Exchange::route` calls [`dispatch`] for each request, and again for each retry.

use std::sync::Arc;

use tagway_config::{Action, FilterRef, PoolRef, RouteSpec};

use super::{HashKey, Match, Request, Route, Table, Target};
use crate::telemetry::traces::Destination;
use crate::telemetry::{CohortStats, Counters};
use crate::upstream::{Endpoint, Picker, Pool, WeightedEndpoint};

/// The result of routing one attempt. It refers only to its own targets, so a long request does not
/// keep an old table alive.
pub struct Dispatch {
    /// The other guarded services on this route, and the targets of other dialects' guarded routes
    /// that also match. The request must pass all of their guards.
    other_guarded_targets: Vec<Arc<Target>>,
    /// The other services that a sticky cookie may name an instance of.
    sticky_targets: Vec<Arc<Target>>,
    pub target: Arc<Target>,
    /// The counters of the picked pool, or else of the service.
    pub counters: Arc<Counters>,
    pub instance: Result<Picked, NoInstance>,
}

impl Dispatch {
    /// The picked instance's own filters, then the guards of the whole route. A filter may appear
    /// twice.
    pub fn filters(&self) -> impl Iterator<Item = &FilterRef> {
        let spec = self
            .instance
            .as_ref()
            .map_or(&self.target.spec, |picked| &picked.spec);
        let guards = std::iter::once(&self.target)
            .chain(&self.other_guarded_targets)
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

    /// The route and pool, for a span. `instance` is the endpoint that was tried, if any was.
    pub fn destination<'a>(&'a self, instance: Option<&'a Endpoint>) -> Destination<'a> {
        let picked = self.instance.as_ref();
        Destination {
            route: &self.target.spec.matcher,
            service: &self.target.service,
            pool: self.pool().map(|pool| &pool.name),
            instance: instance.map(|it| (it.key.id.as_str(), it.addresses.preferred())),
            protocol: picked
                .map(|it| it.spec.forwarding.protocol)
                .unwrap_or_default(),
        }
    }

    /// Moves the pick to the endpoint with this affinity token, and returns true on success. The
    /// endpoint must be usable, and its pool must have a share of the traffic.
    ///
    /// If a trusted client has `requested` a pool, only that pool is searched.
    pub fn move_to_affinity(
        &mut self,
        affinity_token: u64,
        requested: Option<&PoolRef>,
        max_requests: usize,
    ) -> bool {
        let Ok(picked) = &mut self.instance else {
            return false;
        };
        let named = requested.and_then(|requested| self.target.named_pool(requested));
        let targets = std::iter::once(&self.target).chain(&self.sticky_targets);
        let weighted = targets
            .filter(|_| requested.is_none())
            .flat_map(|target| target.weighted().map(move |share| (target, &share.pool)));
        let named = named.map(|pool| (&self.target, pool));
        let found = named
            .into_iter()
            .chain(weighted)
            .find_map(|(target, pool)| Some((target, pool, pool.find(affinity_token)?)));
        let Some((target, pool, candidate)) = found else {
            return false;
        };
        let endpoint = &candidate.endpoint;
        // The filters of the first pick have already run, so the new pick must have the same ones.
        if pool.ejects(candidate)
            || endpoint.in_flight() >= max_requests
            || candidate.spec.filters != picked.spec.filters
        {
            return false;
        }
        *picked = Picked {
            endpoint: endpoint.clone(),
            spec: candidate.spec.clone(),
            cohort: pool.cohort.clone().filter(|_| requested.is_none()),
        };
        self.counters = pool.counters.clone();
        self.target = target.clone();
        true
    }
}

/// A picked instance. Picking has no side effects: only an attempt takes a lease on the endpoint,
/// and may use up an ejected endpoint's trial request.
pub struct Picked {
    pub endpoint: Arc<Endpoint>,
    /// The route as the picked instance declares it.
    pub spec: Arc<RouteSpec>,
    /// The statistics in which a rollout counts the attempt.
    pub cohort: Option<Arc<CohortStats>>,
}

/// Why a matching route has no instance for the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NoInstance {
    /// The pool is empty, or the route does not forward.
    Empty,
    /// Every instance is at its limit, or has been tried.
    Exhausted,
    /// The service is in maintenance, and does not let this request pass.
    Maintenance,
}

/// Routes one attempt. `requested` is a pool that a trusted client asked for. Returns `None` if no
/// route matches.
pub fn dispatch(
    table: &Table,
    request: &Request<'_>,
    requested: Option<&PoolRef>,
    hash_key: HashKey,
    picker: &mut Picker<'_>,
) -> Option<Dispatch> {
    let found = table.lookup(request)?;
    let route = found.route;
    let target = route.target(request, hash_key);
    target.observer.mark_used();
    let is_turned_away = target.turns_away(request);
    let pool = match requested {
        _ if is_turned_away || target.spec.action != Action::Forward => None,
        Some(requested) => target.named_pool(requested),
        None => target.pool(request, hash_key),
    };
    let mut choice = pool.and_then(|pool| Choice::pick(target, pool, picker));
    if pool.is_some() && requested.is_none() && picker.attempts.is_retry() {
        let others: Vec<_> = fallbacks(route, request, target, picker).collect();
        choice = choice
            .into_iter()
            .chain(others)
            .min_by_key(|choice| picker.penalty(choice.pool, choice.candidate));
    }
    let other_guarded_targets = guarded_targets_besides(target, &found, request);
    let Some(Choice {
        target,
        pool,
        candidate,
    }) = choice
    else {
        let reason = match pool {
            _ if is_turned_away => NoInstance::Maintenance,
            Some(pool) if !pool.is_empty() => NoInstance::Exhausted,
            _ => NoInstance::Empty,
        };
        return Some(Dispatch {
            other_guarded_targets,
            sticky_targets: Vec::new(),
            target: target.clone(),
            counters: pool.map_or(&target.counters, |pool| &pool.counters).clone(),
            instance: Err(reason),
        });
    };
    Some(Dispatch {
        other_guarded_targets,
        sticky_targets: sticky_targets(route, target, request),
        target: target.clone(),
        counters: pool.counters.clone(),
        instance: Ok(Picked {
            endpoint: candidate.endpoint.clone(),
            spec: candidate.spec.clone(),
            // Rollouts do not sample a request that chose its own pool.
            cohort: pool.cohort.clone().filter(|_| requested.is_none()),
        }),
    })
}

/// The other services on a route whose sticky cookie spans several, as a `weighted` one's does.
fn sticky_targets(route: &Route, chosen: &Target, request: &Request<'_>) -> Vec<Arc<Target>> {
    if route.targets.len() == 1 || !chosen.spec.filters.iter().any(FilterRef::is_sticky) {
        return Vec::new();
    }
    let others = route.targets.iter().map(|other| other.for_request(request));
    others
        .filter(|other| other.service != chosen.service && other.weight > 0.0)
        .filter(|other| other.spec.action == Action::Forward && !other.turns_away(request))
        .cloned()
        .collect()
}

/// An endpoint, with the pool and the target that it was picked from.
struct Choice<'r> {
    target: &'r Arc<Target>,
    pool: &'r Pool,
    candidate: &'r WeightedEndpoint,
}

impl<'r> Choice<'r> {
    fn pick(target: &'r Arc<Target>, pool: &'r Pool, picker: &mut Picker<'_>) -> Option<Self> {
        Some(Self {
            target,
            pool,
            candidate: picker.pick(pool)?,
        })
    }
}

/// The targets other than `chosen` whose guards the request must pass.
fn guarded_targets_besides(
    chosen: &Arc<Target>,
    found: &Match<'_>,
    request: &Request<'_>,
) -> Vec<Arc<Target>> {
    let mut guarded = Vec::new();
    if found.route.targets.len() > 1 {
        for other in &found.route.targets {
            let other = other.for_request(request);
            if !Arc::ptr_eq(other, chosen) && !other.guards.is_empty() {
                guarded.push(other.clone());
            }
        }
    }
    if !found.also_guarded_by.is_empty() {
        guarded.extend(found.guarding_targets(request).cloned());
    }
    guarded
}

/// The alternatives for a retry whose own pool has no good endpoint left: one endpoint from each pool
/// that has weight on the route. Canaries are left out, so that they get no more than their share.
fn fallbacks<'r>(
    route: &'r Route,
    request: &Request<'_>,
    chosen: &'r Arc<Target>,
    picker: &mut Picker<'_>,
) -> impl Iterator<Item = Choice<'r>> {
    let others = route
        .targets
        .iter()
        .map(|other| other.for_request(request))
        .filter(|other| other.service != chosen.service && other.weight > 0.0)
        .filter(|other| other.spec.action == Action::Forward && !other.turns_away(request));
    std::iter::once(chosen)
        .chain(others)
        .flat_map(|target| target.weighted().map(move |share| (target, &share.pool)))
        .filter(|(_, pool)| !pool.name.is_canary())
        .filter_map(|(target, pool)| Choice::pick(target, pool, picker))
}
