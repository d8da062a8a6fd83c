//! The entries of the routing table: a [`Route`], its [`Target`]s, and their [`Share`]s.
//!
//! The control plane builds them, and they do not change once published. The methods here pick a
//! target and a pool for a request.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use futures::future::BoxFuture;
use tagway_config::{FilterRef, Matcher, Policy, PoolRef, RouteSpec, Sticky};

use super::{Assets, HashKey, HashSeed, Request};
use crate::telemetry::Counters;
use crate::upstream::{Pool, RetryBudget};

/// Identifies a route in the table. A route on several listeners has one key for each.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteKey {
    pub matcher: Matcher,
    pub listener: Arc<str>,
}

/// A matcher on one listener, with the services that get its requests.
#[derive(Debug)]
pub struct Route {
    pub key: RouteKey,
    /// The services behind the route. There is always at least one.
    pub targets: Vec<Arc<Target>>,
}

/// One service behind a route, with its pools.
#[derive(Debug, Clone)]
pub struct Target {
    pub service: Arc<str>,
    pub seed: HashSeed,
    /// The service's weight relative to the route's other services.
    pub weight: f64,
    pub spec: Arc<RouteSpec>,
    /// The guards that apply whichever instance is picked.
    pub guards: Vec<FilterRef>,
    /// Every pool on the route, including those with no share.
    pub shares: Vec<Share>,
    /// Whether the shares follow from the instances' weights, as in the proxy whose tags declared
    /// the route.
    pub by_instance: bool,
    pub policy: Arc<Policy>,
    pub sticky: Option<Sticky>,
    /// Until this time, a request with nowhere to go waits for a new instance.
    pub wait_until: Option<Instant>,
    /// For a route that only canaries declare: the routes on which the service's other instances
    /// serve some of the same URLs, in order of precedence. On those URLs the canaries get only
    /// their share.
    pub overlaps: Vec<(Matcher, Arc<Target>)>,
    /// Set if the service has the tag `tagway.assets`.
    pub assets: Option<Arc<Assets>>,
    /// Counts the requests that reach no pool.
    pub counters: Arc<Counters>,
    pub retry_budget: Arc<RetryBudget>,
    pub observer: SharedObserver,
}

/// The engine's calls to service discovery about one service.
pub trait ServiceObserver: fmt::Debug + Send + Sync {
    /// Records that the service carries traffic, so that it is watched first. Called for every
    /// request.
    fn mark_used(&self);

    /// Whether a request that came at `arrival` may use the instances in the table. Called for every request.
    /// `source` names the source of the instance that was picked for it, if any.
    fn is_fresh(&self, arrival: Instant, source: Option<&str>) -> bool;

    /// Returns, within a bounded time, once `is_fresh` holds for `arrival`.
    fn wait_until_fresh(&self, arrival: Instant, source: Option<&str>) -> BoxFuture<'_, ()>;

    /// Reports a sign that the instances in the table are out of date.
    fn expire(&self);
}

pub type SharedObserver = Arc<dyn ServiceObserver>;

/// One pool, and the fraction of its target's traffic that it gets.
#[derive(Debug, Clone)]
pub struct Share {
    pub pool: Pool,
    pub seed: HashSeed,
    pub fraction: f64,
}

impl Route {
    /// Picks the service by weight. A service that has no instance, or is in maintenance, leaves
    /// its weight to the others.
    pub fn target(&self, request: &Request<'_>, hash_key: HashKey) -> &Arc<Target> {
        let target = match self.targets.as_slice() {
            [only] => only,
            _ => self.choose_among_targets(request, hash_key),
        };
        target.for_request(request)
    }

    fn choose_among_targets(&self, request: &Request<'_>, hash_key: HashKey) -> &Arc<Target> {
        for target in &self.targets {
            target.observer.mark_used();
        }
        let sticky = self
            .targets
            .iter()
            .find_map(|target| target.sticky.as_ref());
        let weighted = || self.targets.iter().filter(|target| target.weight > 0.0);
        let options = weighted()
            .filter(|target| target.can_serve() && !target.turns_away(request))
            .map(|target| (target, target.seed, target.weight));
        if let Some(chosen) = hash_key.or_sticky(sticky, request).choose(options) {
            return chosen;
        }
        if let Some(in_maintenance) = weighted().find(|target| target.turns_away(request)) {
            return in_maintenance;
        }
        // No service has an instance. Take the one that emptied last, where the request waits longest.
        let last_to_empty = weighted().max_by_key(|target| target.wait_until);
        last_to_empty.unwrap_or(&self.targets[0])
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

    /// Picks a pool by its share. The pool may be empty. Returns `None` if the route is pinned to a
    /// role that is not set.
    pub fn pool(&self, request: &Request<'_>, hash_key: HashKey) -> Option<&Pool> {
        let options = self
            .weighted()
            .map(|share| (&share.pool, share.seed, share.fraction));
        hash_key
            .or_sticky(self.sticky.as_ref(), request)
            .choose(options)
    }

    /// The pool with this name or role, whether or not it has a share.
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

    /// The shares that get traffic.
    pub fn weighted(&self) -> impl Iterator<Item = &Share> + Clone {
        self.shares.iter().filter(|share| share.fraction > 0.0)
    }

    /// Whether some pool that gets traffic has an instance.
    pub fn can_serve(&self) -> bool {
        self.weighted().any(|share| !share.pool.is_empty())
    }

    /// Whether every pool that gets traffic has an instance.
    pub fn all_shares_can_serve(&self) -> bool {
        self.can_serve() && self.weighted().all(|share| !share.pool.is_empty())
    }
}
