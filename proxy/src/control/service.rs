//! Everything known of one service, and its compilation into claims on routes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, Policy, PoolName, Problem, Role};
use tagway_discovery::{Instance, PolicyKeys, Source, UseMarker};
use tagway_engine::routing::{RouteKey, SharedObserver, Target};
use tagway_engine::upstream::RetryBudget;

use super::balance::balance;
use super::clash::Claim;
use super::declarations::{Author, Declarations, declare, keep_lingering};
use super::observer::Observer;
use super::readings::{Library, Readings};
use super::targets::{TargetBuilder, may_overlap};
use super::trial::{steer, stranded};
use super::{Member, Service, Trial};

/// A promotion arrives as separate updates, in any order, so requests wait out a short gap.
const WAIT_FOR_INSTANCE: Duration = Duration::from_secs(2);

/// Each pair of a canary-only route and another that it overlaps has pools of its own.
const MAX_OVERLAPS: usize = 4096;

pub struct ServiceState {
    pub instances: BTreeMap<Source, Vec<Arc<Instance>>>,
    pub readings: Readings,
    pub policy_keys: PolicyKeys,
    /// The base pool that last had the traffic.
    pub incumbent: Option<PoolName>,
    pub claims: BTreeMap<RouteKey, Claim>,
    pub compiled: Arc<Service>,
    declared: Declarations,
    next_deadline: Option<Instant>,
    retry_budget: Arc<RetryBudget>,
    observer: SharedObserver,
}

impl ServiceState {
    pub fn new(name: Arc<str>, observer: UseMarker) -> Self {
        Self {
            instances: BTreeMap::new(),
            readings: Readings::default(),
            policy_keys: PolicyKeys::new(),
            incumbent: None,
            claims: BTreeMap::new(),
            compiled: Arc::new(Service {
                name,
                members: Vec::new(),
                policy: Arc::default(),
                shares: BTreeMap::new(),
                counters: BTreeMap::new(),
                trial: None,
                problems: Vec::new(),
            }),
            declared: Declarations::new(),
            next_deadline: None,
            retry_budget: Arc::default(),
            observer: Arc::new(Observer(observer)),
        }
    }

    /// Whether there is anything to serve or show. A policy alone is not.
    pub fn is_present(&self) -> bool {
        !self.claims.is_empty() || !self.compiled.members.is_empty()
    }

    pub fn concerns_rollouts(&self) -> bool {
        let Service {
            members, policy, ..
        } = &*self.compiled;
        policy.rollout.is_some()
            || (members.iter().any(Member::is_canary)
                && members.iter().any(|m| m.tags.rollout.is_some()))
    }

    /// When the passing of time alone next changes the result of `compile`.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn read_tags(&mut self, config: &Config, library: &Library) {
        let instances = self.instances.values().flatten();
        self.readings.update(instances, &config.routing, library);
    }

    /// Call `read_tags` first.
    pub fn compile(&mut self, config: &Config, library: &Library, now: Instant) {
        let settings = &config.routing;
        let old = self.compiled.clone();
        let configured = settings
            .routes
            .get(&*old.name)
            .map_or(&[][..], Vec::as_slice);
        let ports = self.instances.values().flatten().flat_map(|instance| {
            self.readings
                .ports(instance, library, !configured.is_empty())
        });
        let (policy, policy_errors) =
            Policy::read(&self.policy_keys, &old.policy, &settings.known.colors);
        let policy = Arc::new(policy);
        let members = Member::all(ports, &old.members, &policy.drained, config, now);
        let succession = succession(&members, &policy, self.incumbent.take());

        let mut declared = declare(&members, configured, &succession[0], settings);
        keep_lingering(
            &mut declared,
            std::mem::take(&mut self.declared),
            &members,
            now,
        );

        // Counters retire with their service.
        let mut counters = if declared.is_empty() {
            BTreeMap::new()
        } else {
            old.counters.clone()
        };
        let trial = Trial::of(&policy, old.trial.as_ref());
        let steering = steer(&policy, &members, trial.as_ref());
        let asked = members.iter().filter_map(|m| m.tags.canary_percent).min();
        let asked = steering.canary_percent.or(asked);
        let has_policy =
            asked.is_some() || policy.split.is_some() || policy.colors.contains_key(&Role::Live);
        let mut builder = TargetBuilder {
            service: &old.name,
            members: &members,
            policy: &steering.policy,
            comparison: steering.comparison.as_ref(),
            succession: &succession,
            canary_percent: asked.unwrap_or(settings.canary_percent),
            has_policy,
            sticky: members
                .iter()
                .find_map(|member| member.tags.sticky.as_ref()),
            retry_budget: &self.retry_budget,
            observer: &self.observer,
            counters: &mut counters,
        };
        let (claims, too_many_overlaps) = claims(&declared, &mut builder, &self.claims, now);
        self.claims = claims;
        let shares = shares_by_instance(&self.claims).unwrap_or_else(|| builder.service_shares());

        let problems = members
            .iter()
            .flat_map(|member| member.problems(now))
            .chain(
                policy_errors
                    .into_iter()
                    .map(|error| Problem::new("bad-policy", error)),
            )
            .chain(undecided(
                &declared,
                &self.claims,
                &members,
                &policy,
                &succession,
            ))
            .chain(too_many_overlaps)
            .chain(stranded(&members, trial.as_ref()))
            .chain(misdirected(&members, &policy, &shares))
            .chain(drained_out(&members, &succession[0]))
            .map(|problem| problem.in_service(&old.name))
            .collect();
        self.incumbent = succession.into_iter().next();
        let overdue = members
            .iter()
            .filter_map(Member::overdue_at)
            .filter(|at| *at > now);
        self.next_deadline = declared
            .values()
            .filter_map(|route| route.expires)
            .chain(overdue)
            .chain(members.iter().filter_map(|member| member.awaits_tags_until))
            .min();
        self.declared = declared;
        self.compiled = Arc::new(Service {
            name: old.name.clone(),
            members,
            policy,
            shares,
            counters,
            trial,
            problems,
        });
    }
}

/// The base pools: the one that has the traffic, then the others by their first registration.
fn succession(members: &[Member], policy: &Policy, incumbent: Option<PoolName>) -> Vec<PoolName> {
    let weights = policy.split.iter().flat_map(|split| split.weights());
    let heaviest = weights
        .filter(|(pool, _)| !pool.is_canary())
        .max_by(|a, b| a.1.total_cmp(b.1));
    let chosen = heaviest
        .map(|(pool, _)| pool)
        .or(policy.colors.get(&Role::Live));
    let registered = || {
        members
            .iter()
            .map(|member| &member.pool)
            .filter(|pool| !pool.is_canary())
    };
    let mut pools = Vec::new();
    for pool in chosen.into_iter().chain(&incumbent).chain(registered()) {
        if !pools.contains(pool) && registered().any(|has_members| has_members == pool) {
            pools.push(pool.clone());
        }
    }
    // A pool that Nomad is stopping altogether has left, as soon as another can take over.
    let stopping = |pool: &PoolName| {
        members
            .iter()
            .all(|m| m.pool != *pool || m.instance.stopping)
    };
    if members
        .iter()
        .any(|member| member.serves() && !member.is_canary())
    {
        pools.sort_by_key(stopping);
    }
    if pools.is_empty() {
        pools.push(
            members
                .first()
                .map(|canary| canary.pool.with_canary(false))
                .unwrap_or_default(),
        );
    }
    pools
}

fn claims<'a>(
    declared: &'a Declarations,
    builder: &mut TargetBuilder<'a>,
    previous: &BTreeMap<RouteKey, Claim>,
    now: Instant,
) -> (BTreeMap<RouteKey, Claim>, Option<Problem>) {
    let mut routes: Vec<_> = declared.iter().collect();
    // Canary-only routes come last, since they refer to the others.
    routes.sort_by_cached_key(|(key, route)| (route.only_canaries, key.precedence()));
    let mut claims = BTreeMap::<RouteKey, Claim>::new();
    let (mut overlaps, mut problem) = (0, None);
    for (key, route) in &routes {
        let mut target = builder.target(route);
        target.wait_until = match previous.get(key).map(|claim| &claim.target) {
            Some(_) if target.is_supplied() => None,
            Some(old) if old.is_supplied() => Some(now + WAIT_FOR_INSTANCE),
            old => old.and_then(|old| old.wait_until),
        };
        let is_held_back = route.only_canaries && !target.by_instance;
        let shared = routes
            .iter()
            .take_while(|(_, other)| is_held_back && !other.only_canaries);
        for (other_key, other) in shared {
            if other_key.listener == key.listener && may_overlap(&other_key.matcher, &key.matcher) {
                overlaps += 1;
                if overlaps > MAX_OVERLAPS {
                    Arc::make_mut(&mut target.spec).action = Action::Shut;
                    let message = format!(
                        "the service is over its budget of at most {MAX_OVERLAPS} overlaps between its canaries' own routes and its others, so {} and later ones are shut",
                        key.matcher
                    );
                    problem.get_or_insert(Problem::new("bad-tag", message));
                    break;
                }
                let overlap = builder.overlap(route, other, claims[other_key].target.wait_until);
                target
                    .overlaps
                    .push((other_key.matcher.clone(), Arc::new(overlap)));
            }
        }
        let needs_no_instance =
            route.author == Author::Config && route.spec.action != Action::Forward;
        let claim = Claim {
            vacant: builder.members.is_empty() && !needs_no_instance,
            author: route.author,
            target: Arc::new(target),
        };
        claims.insert((*key).clone(), claim);
    }
    (claims, problem)
}

/// Those of the route with the most instances, if no route of the service goes by pools.
fn shares_by_instance(claims: &BTreeMap<RouteKey, Claim>) -> Option<BTreeMap<PoolName, f64>> {
    let targets = claims.values().map(|claim| &claim.target);
    let size = |target: &&Arc<Target>| -> usize {
        target.shares.iter().map(|s| s.pool.backends().len()).sum()
    };
    let largest = targets
        .clone()
        .all(|t| t.by_instance)
        .then(|| targets.max_by_key(size))??;
    let balanced = balance(std::slice::from_ref(largest));
    let shares = balanced[0].weighted();
    Some(shares.map(|s| (s.pool.name.clone(), s.fraction)).collect())
}

/// The commands refuse such a policy, but a key can be edited by hand, and a color can be stopped.
fn misdirected(
    members: &[Member],
    policy: &Policy,
    shares: &BTreeMap<PoolName, f64>,
) -> Option<Problem> {
    let is_chosen = policy.split.is_some() || policy.colors.contains_key(&Role::Live);
    if !is_chosen
        || members
            .iter()
            .any(|member| shares.contains_key(&member.pool))
    {
        return None;
    }
    let idle = members
        .iter()
        .find(|member| member.serves() && !member.pool.is_canary())?;
    let message = format!(
        "the policy sends its traffic to {}, which has no instance, while {} has; choose with `tagway colors` or `tagway split`",
        shares.keys().next()?,
        idle.pool
    );
    Some(Problem::new("empty-live-pool", message))
}

/// A drain outlasts its instance's restarts, so it is easily forgotten.
fn drained_out(members: &[Member], leading: &PoolName) -> Option<Problem> {
    let mut pool = members.iter().filter(|member| member.pool == *leading);
    let drained = pool.clone().find(|member| member.drained)?;
    let message = format!(
        "it is drained by hand, and nothing else serves in the pool {leading}; `tagway undrain` puts it back"
    );
    (!pool.any(Member::serves))
        .then(|| Problem::new("drained-out", message).on_instance(&drained.instance.id))
}

/// Several base pools share a route, and nothing says which should have its traffic.
fn undecided(
    declared: &Declarations,
    claims: &BTreeMap<RouteKey, Claim>,
    members: &[Member],
    policy: &Policy,
    succession: &[PoolName],
) -> Option<Problem> {
    if policy.split.is_some() || policy.colors.contains_key(&Role::Live) {
        return None;
    }
    let unpinned = declared
        .iter()
        .filter(|(key, route)| route.spec.pool.is_none() && !claims[*key].target.by_instance);
    let rivals = unpinned.map(|(_, route)| {
        let on_route = |pool: &&PoolName| route.members.keys().any(|p| members[*p].pool == **pool);
        succession
            .iter()
            .filter(on_route)
            .map(ToString::to_string)
            .collect::<Vec<_>>()
    });
    let rivals = rivals
        .max_by_key(Vec::len)
        .filter(|pools| pools.len() > 1)?;
    let message = format!(
        "the pools {} share a route and no live color is set, so {} keeps the traffic; choose with `tagway colors`",
        rivals.join(", "),
        rivals[0]
    );
    Some(Problem::new("no-live-color", message))
}
