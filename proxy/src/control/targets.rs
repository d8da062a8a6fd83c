//! Turns a service's declared routes into targets: pools of instances, each with its share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use tagway_config::{
    Action, Matcher, Percent, Policy, PoolName, PoolRef, RouteSpec, Sticky, strip_path_prefix,
};
use tagway_engine::routing::{HashSeed, Share, ShareRules, SharedObserver, Target, shares};
use tagway_engine::telemetry::Counters;
use tagway_engine::upstream::{Pool, RetryBudget, WeightedEndpoint};

use super::Member;
use super::declarations::Declaration;
use super::member::Standing;
use super::trial::Comparison;

pub struct TargetBuilder<'a> {
    pub service: &'a Arc<str>,
    pub members: &'a [Member],
    pub policy: &'a Arc<Policy>,
    pub comparison: Option<&'a Comparison>,
    /// Base pools, in the order in which they serve when the policy names none. Never empty.
    pub succession: &'a [PoolName],
    pub canary_percent: Percent,
    /// Whether someone has said how tagway is to share the service's traffic.
    pub has_policy: bool,
    pub sticky: Option<&'a Sticky>,
    pub retry_budget: &'a Arc<RetryBudget>,
    pub observer: &'a SharedObserver,
    pub counters: &'a mut BTreeMap<Option<PoolName>, Arc<Counters>>,
}

type Reached<'a> = Vec<(&'a Member, &'a Arc<RouteSpec>)>;

impl<'a> TargetBuilder<'a> {
    pub fn target(&mut self, route: &'a Declaration) -> Target {
        let mut reached = self.declarers(route);
        let by_instance = self.goes_by_instance(route);
        if !route.only_canaries && !by_instance {
            reached.extend(self.heirs(route));
        }
        self.build(route, &route.spec, reached, by_instance)
    }

    /// Another proxy's route shares traffic in that proxy's way, until the service has a policy.
    pub fn goes_by_instance(&self, route: &Declaration) -> bool {
        route.spec.sharing.is_some() && !self.has_policy
    }

    /// The target for URLs that both a canary-only route and a route of the others cover.
    pub fn overlap(
        &mut self,
        canaries: &'a Declaration,
        others: &'a Declaration,
        wait_until: Option<Instant>,
    ) -> Target {
        let own = self.declarers(canaries);
        let mut reached = [self.declarers(others), self.heirs(others)].concat();
        let declares = |member: &Member| {
            canaries
                .members
                .keys()
                .any(|p| std::ptr::eq(&self.members[*p], member))
        };
        reached.retain(|(member, _)| !declares(member));
        reached.extend(own);
        // A canary that asks for a pool gets it, but never past the others' guard.
        let overrides = canaries.spec.pool.is_some() && others.spec.action != Action::Shut;
        let spec = if overrides {
            &canaries.spec
        } else {
            &others.spec
        };
        let mut target = self.build(others, spec, reached, false);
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
        let serving = self.members.iter().filter(|member| member.serves());
        shares(&ShareRules {
            pin: None,
            policy: self.policy,
            incumbent: &self.succession[0],
            canary_percent: self.canary_percent,
            serving: &serving
                .map(|member| member.pool.clone())
                .collect::<Vec<_>>(),
        })
    }

    fn declarers(&self, route: &'a Declaration) -> Reached<'a> {
        let open = route
            .members
            .iter()
            .filter(|(_, spec)| spec.action != Action::Shut);
        open.map(|(position, spec)| (&self.members[*position], spec))
            .collect()
    }

    /// Nomad's `canary_tags` replace `tags`, so canaries take the routes that they do not declare.
    fn heirs(&self, route: &'a Declaration) -> Reached<'a> {
        let declarers = self.declarers(route);
        let inherited = |canary: &Member| {
            let base = canary.pool.with_canary(false);
            let of_base = declarers.iter().find(|(member, _)| member.pool == base);
            of_base.map_or(&route.spec, |(_, spec)| spec)
        };
        let declares = |canary: &Member| {
            let mut declarers = route.members.keys().map(|p| &self.members[*p].instance);
            declarers.any(|it| (&it.id, &it.node) == (&canary.instance.id, &canary.instance.node))
        };
        self.members
            .iter()
            .filter(|member| member.is_canary() && !member.is_extra_port && !declares(member))
            .map(|canary| (canary, inherited(canary)))
            .collect()
    }

    fn build(
        &mut self,
        route: &Declaration,
        spec: &Arc<RouteSpec>,
        reached: Reached<'_>,
        by_instance: bool,
    ) -> Target {
        let is_there = |member: &Member| {
            spec.datacenter
                .as_ref()
                .is_none_or(|dc| dc.eq_ignore_ascii_case(&member.instance.datacenter))
        };
        let mut pools = BTreeMap::<PoolName, Vec<WeightedEndpoint>>::new();
        let mut fractions = BTreeMap::new();
        for standing in [Standing::Serving, Standing::Reserve, Standing::FailOpen] {
            let filled = |pool: &PoolName| pools.get(pool).is_some_and(|b| !b.is_empty());
            if !fractions.is_empty() && fractions.keys().all(filled) {
                break;
            }
            // A canary in doubt hands its share back.
            let fits = |member: &Member| {
                member.standing == standing
                    && is_there(member)
                    && (member.serves() || !member.is_canary() || route.only_canaries)
            };
            let unfilled: Vec<_> = reached
                .iter()
                .filter(|(member, _)| !filled(&member.pool))
                .collect();
            for (member, spec) in unfilled {
                let backend = fits(member).then(|| member.backend(spec)).flatten();
                pools
                    .entry(member.pool.clone())
                    .or_default()
                    .extend(backend);
            }
            fractions = match by_instance {
                // The route's other services have a say too, so `balance` sets the true ones.
                true => even_shares(&pools),
                false => self.fractions(route, spec, &pools),
            };
        }
        for pool in fractions.keys() {
            pools.entry(pool.clone()).or_default();
        }
        // Only where chance picks the side is the traffic of the two alike.
        let is_shared = !route.only_canaries && !matches!(spec.pool, Some(PoolRef::Pool(_)));
        let comparison = self.comparison.filter(|it| {
            let mut tried = fractions.keys().filter(|pool| it.tries(pool));
            is_shared && tried.any(|pool| spec.pool.is_none() || pool.is_canary())
        });
        let share = |(name, backends): (PoolName, Vec<WeightedEndpoint>)| {
            let counters = self.counters.entry(Some(name.clone())).or_default();
            let mut pool = Pool::new(name.clone(), backends, counters.clone());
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
            counters: self.counters.entry(None).or_default().clone(),
            retry_budget: self.retry_budget.clone(),
            observer: self.observer.clone(),
        }
    }

    fn fractions(
        &self,
        route: &Declaration,
        spec: &RouteSpec,
        pools: &BTreeMap<PoolName, Vec<WeightedEndpoint>>,
    ) -> BTreeMap<PoolName, f64> {
        if route.only_canaries && spec.pool.is_none() {
            return even_shares(pools);
        }
        let serving: Vec<_> = even_shares(pools).into_keys().collect();
        let on_route = self.succession.iter().find(|pool| pools.contains_key(pool));
        shares(&ShareRules {
            pin: spec.pool.as_ref(),
            policy: self.policy,
            incumbent: on_route.unwrap_or(&self.succession[0]),
            canary_percent: self.canary_percent,
            serving: &serving,
        })
    }
}

/// Between the pools that have a backend.
fn even_shares(pools: &BTreeMap<PoolName, Vec<WeightedEndpoint>>) -> BTreeMap<PoolName, f64> {
    let serving = pools.iter().filter(|(_, backends)| !backends.is_empty());
    let even = 1.0 / serving.clone().count() as f64;
    serving.map(|(pool, _)| (pool.clone(), even)).collect()
}

/// Whether some URL could match both. Conditions are left to the request.
pub fn may_overlap(a: &Matcher, b: &Matcher) -> bool {
    let covers_host = |a: &Matcher, b: &Matcher| a.host.matches(b.host.suffix());
    let covers_path = |a: &Matcher, b: &Matcher| strip_path_prefix(&b.path, &a.path).is_some();
    a.tcp == b.tcp
        && (covers_host(a, b) || covers_host(b, a))
        && (covers_path(a, b) || covers_path(b, a))
}
