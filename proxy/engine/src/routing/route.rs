//! A route, and the way from it to a pool.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use futures::future::BoxFuture;
use tagway_config::{FilterRef, Matcher, Policy, PoolRef, RouteSpec, Sticky};

use super::{HashKey, HashSeed, Request};
use crate::telemetry::Counters;
use crate::upstream::{Pool, RetryBudget};

/// A route on several listeners has one key for each.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteKey {
    pub matcher: Matcher,
    pub listener: Arc<str>,
}

#[derive(Debug)]
pub struct Route {
    pub key: RouteKey,
    /// One for each service behind the route. Never empty.
    pub targets: Vec<Arc<Target>>,
}

/// One service's side of a route.
#[derive(Debug, Clone)]
pub struct Target {
    pub service: Arc<str>,
    pub seed: HashSeed,
    /// Against the route's other services.
    pub weight: f64,
    pub spec: Arc<RouteSpec>,
    /// They hold whichever instance is picked.
    pub guards: Vec<FilterRef>,
    /// Every pool on the route, including those with no share.
    pub shares: Vec<Share>,
    /// The shares follow from the instances' weights, as in the proxy whose tags these are.
    pub by_instance: bool,
    pub policy: Arc<Policy>,
    pub sticky: Option<Sticky>,
    /// Until then, a request with nowhere to go waits for a new instance.
    pub wait_until: Option<Instant>,
    /// On a route that only canaries declare: where their service's other instances serve some of
    /// the same URLs, in order of precedence. There the canaries get just their share.
    pub overlaps: Vec<(Matcher, Arc<Target>)>,
    /// Counts the requests that reach no pool.
    pub counters: Arc<Counters>,
    pub retry_budget: Arc<RetryBudget>,
    pub observer: SharedObserver,
}

/// A service's link to discovery.
pub trait ServiceObserver: fmt::Debug + Send + Sync {
    /// Notes that the service carries traffic, so that it is watched first. Called for every request.
    fn mark(&self);

    /// Whether a request that came at `arrival` may use the instances in the table. Called for every request.
    /// `source` names the source of the instance that was picked for it, if any.
    fn is_fresh(&self, arrival: Instant, source: Option<&str>) -> bool;

    /// Returns, within a bounded time, once `is_fresh` holds for `arrival`.
    fn wait_until_fresh(&self, arrival: Instant, source: Option<&str>) -> BoxFuture<'_, ()>;

    /// Reports a sign that the instances in the table are out of date.
    fn expire(&self);
}

pub type SharedObserver = Arc<dyn ServiceObserver>;

#[derive(Debug, Clone)]
pub struct Share {
    pub pool: Pool,
    pub seed: HashSeed,
    pub fraction: f64,
}

impl Route {
    /// Picks the service. One with nothing to send to leaves its weight to the others.
    pub fn target(&self, request: &Request<'_>, hash_key: HashKey) -> &Arc<Target> {
        let target = match self.targets.as_slice() {
            [only] => only,
            targets => {
                targets.iter().for_each(|target| target.observer.mark());
                let sticky = targets.iter().find_map(|target| target.sticky.as_ref());
                let serving = targets.iter().filter(|t| t.weight > 0.0 && t.can_serve());
                let chosen = hash_key
                    .for_user(sticky, request)
                    .choose(serving.map(|target| (target, target.seed, target.weight)));
                let weighted = targets.iter().filter(|target| target.weight > 0.0);
                let last_to_empty = || weighted.max_by_key(|target| target.wait_until);
                chosen.or_else(last_to_empty).unwrap_or(&targets[0])
            }
        };
        target.for_request(request)
    }
}

impl Target {
    /// The overlap that covers the request, or else this target.
    pub fn for_request<'t>(self: &'t Arc<Self>, request: &Request<'_>) -> &'t Arc<Self> {
        let overlap = self
            .overlaps
            .iter()
            .find(|(matcher, _)| request.matches(matcher));
        overlap.map_or(self, |(_, shared)| shared)
    }

    /// The pool may be empty. `None` for a role that is not set.
    pub fn pool(&self, request: &Request<'_>, hash_key: HashKey) -> Option<&Pool> {
        let options = self
            .weighted()
            .map(|share| (&share.pool, share.seed, share.fraction));
        hash_key
            .for_user(self.sticky.as_ref(), request)
            .choose(options)
    }

    pub fn named_pool(&self, wanted: &PoolRef) -> Option<&Pool> {
        let name = match wanted {
            PoolRef::Pool(name) => name,
            PoolRef::Role(role) => self.policy.colors.get(role)?,
        };
        self.shares
            .iter()
            .map(|share| &share.pool)
            .find(|pool| pool.name == *name)
    }

    pub fn weighted(&self) -> impl Iterator<Item = &Share> + Clone {
        self.shares.iter().filter(|share| share.fraction > 0.0)
    }

    pub fn can_serve(&self) -> bool {
        self.weighted().any(|share| !share.pool.is_empty())
    }

    /// Whether every request has somewhere to go.
    pub fn is_supplied(&self) -> bool {
        self.can_serve() && self.weighted().all(|share| !share.pool.is_empty())
    }
}
