//! Turns each route that a service declares into a target: pools of endpoints, each with its share
//! of the traffic.
//!
//! `ServiceState::compile` makes one [`TargetBuilder`] for the service. The engine picks a pool of
//! the target by share, and then an endpoint of that pool by weight.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tagway_config::{
    Action, Matcher, Percent, Policy, PoolName, PoolRef, RouteSpec, Sticky, strip_path_prefix,
};
use tagway_engine::routing::{
    HashSeed, RouteKey, Share, ShareRules, SharedObserver, Target, shares,
};
use tagway_engine::telemetry::Counters;
use tagway_engine::upstream::{Pool, RetryBudget, WeightedEndpoint};

use super::clash::RouteClaim;
use super::declarations::{RouteDeclaration, RouteDeclarations};
use super::instance::Availability;
use super::rollout_run::Comparison;
use super::{ServiceInstance, compat};

/// Holds the inputs that all targets of one service have in common.
pub struct TargetBuilder<'a> {
    pub service: &'a Arc<str>,
    pub instances: &'a [ServiceInstance],
    pub policy: &'a Arc<Policy>,
    /// Set while a rollout compares a candidate with the baseline.
    pub comparison: Option<&'a Comparison>,
    /// Base pools, in the order in which they serve when the policy names none. Never empty.
    pub fallback_order: &'a [PoolName],
    pub canary_percent: Percent,
    /// Whether a split, a live color, a canary share or a rollout says how to share the traffic.
    pub has_policy: bool,
    pub sticky: Option<&'a Sticky>,
    pub retry_budget: &'a Arc<RetryBudget>,
    pub observer: &'a SharedObserver,
    pub counters: &'a mut BTreeMap<Option<PoolName>, Arc<Counters>>,
}

/// The instances that a route leads to, each with its own version of the route.
type RouteInstances<'a> = Vec<(&'a ServiceInstance, &'a Arc<RouteSpec>)>;

/// A route's pools, and the share of the traffic for each pool that has one.
struct FilledPools {
    pools: BTreeMap<PoolName, Vec<WeightedEndpoint>>,
    fractions: BTreeMap<PoolName, f64>,
}

impl<'a> TargetBuilder<'a> {
    pub fn target(&mut self, route: &'a RouteDeclaration) -> Target {
        let mut on_route = self.declarers(route);
        let by_instance = compat::is_shared_by_instance(&route.spec, self.has_policy);
        if !route.only_canaries && !by_instance {
            on_route.extend(self.inheriting_canaries(route));
        }
        self.build(route, &route.spec, on_route, by_instance)
    }

    /// Builds the target for the URLs that both a canary-only route and another route cover.
    pub fn overlap(
        &mut self,
        canaries: &'a RouteDeclaration,
        others: &'a RouteDeclaration,
        wait_until: Option<Instant>,
    ) -> Target {
        let own = self.declarers(canaries);
        let mut on_route = [self.declarers(others), self.inheriting_canaries(others)].concat();
        let declares = |instance: &ServiceInstance| {
            canaries
                .instances
                .keys()
                .any(|index| std::ptr::eq(&self.instances[*index], instance))
        };
        on_route.retain(|(instance, _)| !declares(instance));
        on_route.extend(own);
        // A canary's `pool=` wins, unless the other route is shut.
        let overrides = canaries.spec.pool.is_some() && others.spec.action != Action::Shut;
        let spec = if overrides {
            &canaries.spec
        } else {
            &others.spec
        };
        let mut target = self.build(others, spec, on_route, false);
        if overrides {
            // The pool that the canaries ask for need not be their own.
            target.guards.extend_from_slice(&canaries.guards);
        }
        Target {
            wait_until,
            ..target
        }
    }

    /// The shares of a route that every instance declares and that has no `pool=`.
    pub fn service_shares(&self) -> BTreeMap<PoolName, f64> {
        let serving = self.instances.iter().filter(|instance| instance.serves());
        shares(&ShareRules {
            pin: None,
            policy: self.policy,
            incumbent: &self.fallback_order[0],
            canary_percent: self.canary_percent,
            serving: &serving
                .map(|instance| instance.pool.clone())
                .collect::<Vec<_>>(),
        })
    }

    /// The instances that declare the route, less those whose own version of it is shut.
    fn declarers(&self, route: &'a RouteDeclaration) -> RouteInstances<'a> {
        let open = route
            .instances
            .iter()
            .filter(|(_, spec)| spec.action != Action::Shut);
        open.map(|(position, spec)| (&self.instances[*position], spec))
            .collect()
    }

    /// The canaries that get the route without declaring it. Nomad's `canary_tags` replace `tags`,
    /// so a canary inherits each route, in its base pool's version if there is one.
    fn inheriting_canaries(&self, route: &'a RouteDeclaration) -> RouteInstances<'a> {
        let declarers = self.declarers(route);
        let inherited = |canary: &ServiceInstance| {
            let base = canary.pool.with_canary(false);
            let of_base = declarers.iter().find(|(instance, _)| instance.pool == base);
            of_base.map_or(&route.spec, |(_, spec)| spec)
        };
        let declares = |canary: &ServiceInstance| {
            let mut declarers = route
                .instances
                .keys()
                .map(|index| &self.instances[*index].registration);
            declarers.any(|it| {
                (&it.id, &it.node) == (&canary.registration.id, &canary.registration.node)
            })
        };
        self.instances
            .iter()
            .filter(|instance| {
                instance.is_canary() && !instance.is_extra_port && !declares(instance)
            })
            .map(|canary| (canary, inherited(canary)))
            .filter(|(canary, spec)| canary.can_carry(spec))
            .collect()
    }

    fn build(
        &mut self,
        route: &RouteDeclaration,
        spec: &Arc<RouteSpec>,
        on_route: RouteInstances<'_>,
        by_instance: bool,
    ) -> Target {
        let FilledPools { pools, fractions } = self.fill_pools(route, spec, &on_route, by_instance);
        let comparison = self.comparison_on(route, spec, &fractions);
        let share = |(name, endpoints): (PoolName, Vec<WeightedEndpoint>)| {
            let counters = self.counters.entry(Some(name.clone())).or_default();
            let mut pool = Pool::new(name.clone(), endpoints, counters.clone());
            pool.cohort = comparison.map(|it| it.cohort(&name));
            Share {
                seed: HashSeed::of(&format!("{}/{name}", self.service)),
                fraction: fractions.get(&name).copied().unwrap_or(0.0),
                pool,
            }
        };
        Target {
            shares: pools.into_iter().map(share).collect(),
            service: self.service.clone(),
            seed: HashSeed::of(self.service),
            weight: route.weight,
            by_instance,
            guards: route.guards.clone(),
            spec: spec.clone(),
            policy: self.policy.clone(),
            sticky: self.sticky.cloned(),
            wait_until: None,
            overlaps: Vec::new(),
            assets: None,
            counters: self.counters.entry(None).or_default().clone(),
            retry_budget: self.retry_budget.clone(),
            observer: self.observer.clone(),
        }
    }

    /// Puts the serving instances in their pools. While a pool with a share is empty, the empty
    /// pools take instances in reserve, and then those that fail open.
    fn fill_pools(
        &self,
        route: &RouteDeclaration,
        spec: &RouteSpec,
        on_route: &RouteInstances<'_>,
        by_instance: bool,
    ) -> FilledPools {
        let is_in_datacenter = |instance: &ServiceInstance| {
            let wanted = spec.datacenter.as_ref();
            wanted.is_none_or(|dc| dc.eq_ignore_ascii_case(&instance.registration.datacenter))
        };
        let mut pools = BTreeMap::<PoolName, Vec<WeightedEndpoint>>::new();
        let mut fractions = BTreeMap::new();
        for level in [
            Availability::Serving,
            Availability::Reserve,
            Availability::FailOpen,
        ] {
            let is_filled = |pool: &PoolName| pools.get(pool).is_some_and(|it| !it.is_empty());
            if !fractions.is_empty() && fractions.keys().all(is_filled) {
                break;
            }
            let unfilled: Vec<_> = on_route
                .iter()
                .filter(|(instance, _)| !is_filled(&instance.pool))
                .collect();
            for (instance, own_spec) in unfilled {
                let pool = pools.entry(instance.pool.clone()).or_default();
                // A canary that is not fully serving hands its share back to the base pool.
                let hands_back = instance.is_canary() && !instance.serves() && !route.only_canaries;
                if instance.availability == level && is_in_datacenter(instance) && !hands_back {
                    pool.extend(instance.weighted_endpoint(own_spec));
                }
            }
            fractions = if by_instance {
                // These shares are provisional. `compat::balance` sets the true ones, since they
                // depend on the route's other services too.
                even_shares(&pools)
            } else {
                self.fractions(route, spec, &pools)
            };
        }
        for pool in fractions.keys() {
            pools.entry(pool.clone()).or_default();
        }
        FilledPools { pools, fractions }
    }

    /// The rollout's comparison, if this route's requests count for it. Candidate and baseline are
    /// compared only on routes that split traffic at random, since only there is it alike for both.
    fn comparison_on(
        &self,
        route: &RouteDeclaration,
        spec: &RouteSpec,
        fractions: &BTreeMap<PoolName, f64>,
    ) -> Option<&'a Comparison> {
        let comparison = self.comparison?;
        if route.only_canaries || matches!(spec.pool, Some(PoolRef::Pool(_))) {
            return None;
        }
        let mut candidates = fractions
            .keys()
            .filter(|pool| comparison.is_candidate(pool));
        let is_split = candidates.any(|pool| spec.pool.is_none() || pool.is_canary());
        is_split.then_some(comparison)
    }

    /// Each pool's share of the route under the service's policy.
    fn fractions(
        &self,
        route: &RouteDeclaration,
        spec: &RouteSpec,
        pools: &BTreeMap<PoolName, Vec<WeightedEndpoint>>,
    ) -> BTreeMap<PoolName, f64> {
        if route.only_canaries && spec.pool.is_none() {
            return even_shares(pools);
        }
        let serving: Vec<_> = even_shares(pools).into_keys().collect();
        let on_route = self
            .fallback_order
            .iter()
            .find(|pool| pools.contains_key(pool));
        shares(&ShareRules {
            pin: spec.pool.as_ref(),
            policy: self.policy,
            incumbent: on_route.unwrap_or(&self.fallback_order[0]),
            canary_percent: self.canary_percent,
            serving: &serving,
        })
    }
}

/// The shares of the service's routes that follow its policy, if it has such routes and they agree.
pub fn common_shares(
    declared: &RouteDeclarations,
    claims: &BTreeMap<RouteKey, RouteClaim>,
) -> Option<BTreeMap<PoolName, f64>> {
    let open_to_all = declared.iter().filter(|(_, route)| !route.only_canaries);
    let mut targets = open_to_all
        .map(|(key, _)| &claims[key].target)
        .filter(|target| {
            target.spec.action == Action::Forward
                && target.spec.pool.is_none()
                && !target.by_instance
        });
    let shares_of = |target: &Target| -> BTreeMap<PoolName, f64> {
        let shares = target.weighted();
        shares
            .map(|it| (it.pool.name.clone(), it.fraction))
            .collect()
    };
    let first = shares_of(targets.next()?);
    targets
        .all(|target| shares_of(target) == first)
        .then_some(first)
}

/// Equal shares for the pools that have an endpoint.
fn even_shares(pools: &BTreeMap<PoolName, Vec<WeightedEndpoint>>) -> BTreeMap<PoolName, f64> {
    let serving = pools.iter().filter(|(_, endpoints)| !endpoints.is_empty());
    let even = 1.0 / serving.clone().count() as f64;
    serving.map(|(pool, _)| (pool.clone(), even)).collect()
}

/// Whether some URL could match both routes. Their other conditions are checked for each request.
pub fn may_overlap(a: &Matcher, b: &Matcher) -> bool {
    let covers_host = |a: &Matcher, b: &Matcher| a.host.matches(b.host.suffix());
    let covers_path = |a: &Matcher, b: &Matcher| strip_path_prefix(&b.path, &a.path).is_some();
    (a.tcp, a.udp) == (b.tcp, b.udp)
        && (covers_host(a, b) || covers_host(b, a))
        && (covers_path(a, b) || covers_path(b, a))
}
