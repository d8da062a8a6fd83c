//! Compiles one service: from its registrations and its policy to a claim on each of its routes.
//!
//! The model keeps a [`ServiceState`] for each service, and calls [`ServiceState::compile`] when
//! the service is dirty. Other services play no part here; `clash.rs` weighs their claims
//! afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, Config, ConfigRoute, FileRoutes, Policy, PoolName, Problem, Role};
use tagway_discovery::{Instance, PolicyKeys, Source, Usage, UseMarker};
use tagway_engine::routing::{AssetMemory, RouteKey, SharedObserver, Target};
use tagway_engine::upstream::RetryBudget;

use super::assets::AssetsBuilder;
use super::clash::RouteClaim;
use super::compat;
use super::declarations::{
    DeclaredBy, RouteDeclarations, add_maintenance_routes, declare_routes, keep_lingering_routes,
};
use super::mesh::{Reach, UndeclaredRoutes, shut_mesh_routes};
use super::observer::Observer;
use super::policy_problems::{
    color_clash, drained_out, empty_live_pool, names_a_pool, no_live_color,
};
use super::redirected::only_redirected;
use super::rollout_run::{effective_policy, has_baseline, untried_canary_problem};
use super::tag_cache::{SharedDefinitions, TagCache};
use super::targets::{TargetBuilder, common_shares, may_overlap};
use super::{RolloutRun, Service, ServiceInstance};

/// How long requests wait on a route that has just lost its last instance. A promotion arrives as
/// separate updates in any order, which can leave a short gap.
const INSTANCE_WAIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Limits a service's overlaps, since each pair of a canary-only route and another route that it
/// overlaps has pools of its own.
const MAX_OVERLAPS: usize = 4096;

/// A service's inputs, and the result of its last compile.
pub struct ServiceState {
    /// The instances as each source last reported them.
    pub registrations: BTreeMap<Source, Vec<Arc<Instance>>>,
    /// The policy as it is stored, before parsing.
    pub policy_keys: PolicyKeys,
    pub tag_cache: TagCache,
    /// The base pool that last had the traffic. It keeps it unless the policy names another.
    pub incumbent: Option<PoolName>,
    pub claims: BTreeMap<RouteKey, RouteClaim>,
    pub compiled: Arc<Service>,
    /// Kept so that the next compile can let a route outlive its instances.
    declared: RouteDeclarations,
    next_deadline: Option<Instant>,
    retry_budget: Arc<RetryBudget>,
    /// Set while the service has the tag `tagway.assets`.
    asset_memory: Option<Arc<AssetMemory>>,
    observer: SharedObserver,
}
impl ServiceState {
    pub fn new(name: Arc<str>, marker: UseMarker) -> Self {
        let observer: SharedObserver = Arc::new(Observer(marker));
        Self {
            registrations: BTreeMap::new(),
            tag_cache: TagCache::default(),
            policy_keys: PolicyKeys::new(),
            incumbent: None,
            claims: BTreeMap::new(),
            compiled: Arc::new(Service {
                name,
                instances: Vec::new(),
                policy: Arc::default(),
                shares: BTreeMap::new(),
                incumbent: PoolName::default(),
                counters: BTreeMap::new(),
                rollout_run: None,
                problems: Vec::new(),
                observer: observer.clone(),
            }),
            declared: RouteDeclarations::new(),
            next_deadline: None,
            retry_budget: Arc::default(),
            asset_memory: None,
            observer,
        }
    }

    /// Whether the service has a route or an instance, or is in maintenance. No other policy puts
    /// it in the snapshot.
    pub fn is_present(&self) -> bool {
        !self.claims.is_empty()
            || !self.compiled.instances.is_empty()
            || self.compiled.policy.maintenance.is_some()
            || (self.compiled.name.is_empty() && !self.compiled.problems.is_empty())
    }

    /// Whether the service has had a rollout, or has canaries and a plan for one.
    pub fn concerns_rollouts(&self) -> bool {
        let Service {
            instances, policy, ..
        } = &*self.compiled;
        policy.rollout.is_some()
            || (instances.iter().any(ServiceInstance::is_canary)
                && instances.iter().any(|it| it.tags.rollout.is_some()))
    }

    /// When the passing of time alone next changes the result of `compile`.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    pub fn parse_tags(&mut self, config: &Config, shared: &SharedDefinitions) {
        let registrations = self.registrations.values().flatten();
        self.tag_cache
            .update(registrations, &config.routing, shared);
        if self.compiled.name.is_empty() && self.tag_cache.file_routes.is_none() {
            let read = FileRoutes::read(&config.routing, &shared.definitions, &shared.files);
            self.tag_cache.file_routes = Some(read);
        }
    }

    /// Keeps the routes of Traefik's files from lingering, since a reload may have removed them on
    /// purpose.
    pub fn forget_file_routes(&mut self) {
        self.declared.retain(|_, route| !route.spec.is_from_files);
    }

    /// Computes `claims` and `compiled` anew. The tags must have been parsed by `parse_tags`.
    pub fn compile(&mut self, config: &Config, shared: &SharedDefinitions, now: Instant) {
        let settings = &config.routing;
        let old = self.compiled.clone();

        // 1. Parse the policy. A bad key keeps its last good value.
        let (policy, policy_errors) =
            Policy::read(&self.policy_keys, &old.policy, &settings.known.colors);

        // 2. Classify the instances. The config file's routes lead to the registered port.
        let undeclared = self.undeclared_routes(config);
        let registrations = self.registrations.values().flatten();
        let ports =
            registrations.flat_map(|it| self.tag_cache.ports(it, shared, undeclared, config));
        let instances =
            ServiceInstance::build_all(ports, &old.instances, &policy.drained, config, now);

        self.compile_routes(Arc::new(policy), policy_errors, instances, config, now);
    }

    fn undeclared_routes(&self, config: &Config) -> UndeclaredRoutes {
        let configured = configured_routes(config, &self.compiled.name);
        let tagged = self.tag_cache.reach(config);
        // A route may outlive the instances that declared it, and canaries then still inherit it.
        let former = Reach::of(self.declared.values().map(|route| &*route.spec));
        UndeclaredRoutes {
            configured: Reach::of(configured.iter().map(|route| &route.spec)),
            has_configured: !configured.is_empty(),
            inherited: Reach {
                direct: tagged.direct || former.direct,
                mesh: tagged.mesh || former.mesh,
            },
        }
    }

    /// The steps of `compile` that change no live state, so that a preview can take them too.
    fn compile_routes(
        &mut self,
        policy: Arc<Policy>,
        policy_errors: Vec<String>,
        instances: Vec<ServiceInstance>,
        config: &Config,
        now: Instant,
    ) {
        let settings = &config.routing;
        let old = self.compiled.clone();
        let file_routes = self.tag_cache.file_routes.as_ref();
        let of_files = file_routes.map_or(&[][..], |read| &read.routes);
        let configured = &[of_files, configured_routes(config, &old.name)].concat();
        let rollout_run = RolloutRun::of(&policy, old.rollout_run.as_ref());
        let fallback_order = fallback_order(&instances, &policy, self.incumbent.take());
        let incumbent = &fallback_order[0];

        // 3. Merge the instances' routes with the config file's.
        let mut declared = declare_routes(&instances, configured, incumbent, settings);
        keep_lingering_routes(
            &mut declared,
            std::mem::take(&mut self.declared),
            &instances,
            policy.maintenance.is_some(),
            now,
        );
        if let Some(maintenance) = policy.maintenance.as_ref().filter(|_| instances.is_empty()) {
            add_maintenance_routes(&mut declared, maintenance, settings);
        }

        // 4. Build a target for each route. A service with no route left drops its counters.
        let mut counters = if declared.is_empty() {
            BTreeMap::new()
        } else {
            old.counters.clone()
        };
        let effective = effective_policy(&policy, &instances, rollout_run.as_ref());
        let tagged_percent = instances
            .iter()
            .filter_map(|it| it.tags.canary_percent)
            .min();
        let canary_percent = effective.canary_percent.or(tagged_percent);
        let mut builder = TargetBuilder {
            service: &old.name,
            instances: &instances,
            policy: &effective.policy,
            comparison: effective.comparison.as_ref(),
            fallback_order: &fallback_order,
            canary_percent: canary_percent.unwrap_or(settings.canary_percent),
            has_policy: canary_percent.is_some()
                || names_a_pool(&policy)
                || compat::takes_default_canary_percent(&instances, settings),
            sticky: instances.iter().find_map(|it| it.tags.sticky.as_ref()),
            retry_budget: &self.retry_budget,
            observer: &self.observer,
            counters: &mut counters,
        };
        let assets = AssetsBuilder::new(&instances, &mut self.asset_memory, now);
        let (mut claims, too_many_overlaps) =
            build_claims(&declared, &mut builder, assets.as_ref(), &self.claims, now);
        if config.startup.connect.is_none() {
            shut_mesh_routes(&mut claims);
        }
        let shares = compat::service_shares(claims.values().map(|claim| &claim.target))
            .or_else(|| common_shares(&declared, &claims))
            .unwrap_or_else(|| builder.service_shares());

        // 5. List what an operator should fix.
        let problems = instances
            .iter()
            .flat_map(|instance| instance.problems(now))
            .chain(
                policy_errors
                    .into_iter()
                    .map(|error| Problem::new("bad-policy", error)),
            )
            .chain(no_live_color(
                &declared,
                &claims,
                &instances,
                &policy,
                &fallback_order,
            ))
            .chain(too_many_overlaps)
            .chain(only_redirected(&declared, config))
            .chain(untried_canary_problem(&instances, rollout_run.as_ref()))
            .chain(empty_live_pool(&instances, &policy, &shares))
            .chain(color_clash(&old.name, &policy))
            .chain(drained_out(&instances, incumbent))
            .map(|problem| problem.in_service(&old.name))
            .chain(file_routes.into_iter().flat_map(file_problems))
            .collect();

        self.incumbent = Some(incumbent.clone());
        self.next_deadline = earliest_deadline(&declared, &instances, now);
        self.declared = declared;
        self.claims = claims;
        self.compiled = Arc::new(Service {
            name: old.name.clone(),
            instances,
            policy,
            shares,
            incumbent: incumbent.clone(),
            counters,
            rollout_run,
            problems,
            observer: self.observer.clone(),
        });
    }
}

impl Service {
    /// The service as it would be compiled under `policy`. The result is only for showing: no
    /// request is routed by it.
    pub fn preview(self: &Arc<Self>, policy: Policy, config: &Config, now: Instant) -> Arc<Self> {
        let instances = self.instances.iter();
        let instances = instances.map(|it| it.with_drained(&policy.drained, config));
        let instances = instances.collect();
        let mut scratch = ServiceState {
            compiled: self.clone(),
            incumbent: Some(self.incumbent.clone()),
            ..ServiceState::new(self.name.clone(), Usage::default().marker(&self.name))
        };
        scratch.compile_routes(Arc::new(policy), Vec::new(), instances, config, now);
        scratch.compiled
    }
}

fn file_problems(read: &FileRoutes) -> impl Iterator<Item = Problem> {
    let refused = read.errors.iter().chain(&read.undefined);
    let refused = refused.map(|message| Problem::new("bad-key", message));
    let unsupported = read.unsupported.iter();
    refused.chain(unsupported.map(|message| Problem::new("unsupported-key", message)))
}

/// The routes that the config file gives `service`.
fn configured_routes<'c>(config: &'c Config, service: &str) -> &'c [ConfigRoute] {
    let routes = config.routing.routes.get(service);
    routes.map_or(&[], Vec::as_slice)
}

/// The next time at which a route stops lingering, or an instance has waited too long for its
/// classification, its sidecar or its new tags.
fn earliest_deadline(
    declared: &RouteDeclarations,
    instances: &[ServiceInstance],
    now: Instant,
) -> Option<Instant> {
    let expiries = declared.values().filter_map(|route| route.expires);
    let overdue = instances
        .iter()
        .flat_map(|it| it.overdue_at().into_iter().chain(it.sidecar_due_at))
        .filter(|at| *at > now);
    let retags = instances.iter().filter_map(|it| it.awaits_tags_until);
    expiries.chain(overdue).chain(retags).min()
}

/// The base (non-canary) pools, in the order in which they get the traffic: the policy's choice,
/// then the incumbent, then the others by their first registration. The list is never empty.
fn fallback_order(
    instances: &[ServiceInstance],
    policy: &Policy,
    incumbent: Option<PoolName>,
) -> Vec<PoolName> {
    let weights = policy.split.iter().flat_map(|split| split.weights());
    let heaviest = weights
        .filter(|(pool, _)| !pool.is_canary())
        .max_by(|a, b| a.1.total_cmp(b.1));
    let chosen = heaviest
        .map(|(pool, _)| pool)
        .or(policy.colors.get(&Role::Live));
    let registered = instances
        .iter()
        .map(|it| &it.pool)
        .filter(|pool| !pool.is_canary());

    let mut pools = Vec::new();
    for pool in chosen
        .into_iter()
        .chain(&incumbent)
        .chain(registered.clone())
    {
        if !pools.contains(pool) && registered.clone().any(|it| it == pool) {
            pools.push(pool.clone());
        }
    }
    // A pool that Nomad is stopping altogether goes last, as soon as another can take over.
    if has_baseline(instances) {
        pools.sort_by_key(|pool| {
            let mut of_pool = instances.iter().filter(|it| it.pool == *pool);
            of_pool.all(|it| it.registration.stopping)
        });
    }
    if pools.is_empty() {
        let base_of_canary = instances.first().map(|it| it.pool.with_canary(false));
        pools.push(base_of_canary.unwrap_or_default());
    }
    pools
}

/// Builds the claim on each declared route. The problem is set if there are too many overlaps.
fn build_claims<'a>(
    declared: &'a RouteDeclarations,
    builder: &mut TargetBuilder<'a>,
    assets: Option<&AssetsBuilder<'_>>,
    previous: &BTreeMap<RouteKey, RouteClaim>,
    now: Instant,
) -> (BTreeMap<RouteKey, RouteClaim>, Option<Problem>) {
    let mut routes: Vec<_> = declared.iter().collect();
    // Canary-only routes come last, since they refer to the others.
    routes.sort_by_cached_key(|(key, route)| (route.only_canaries, key.precedence()));
    let mut claims = BTreeMap::<RouteKey, RouteClaim>::new();
    let mut overlaps = 0;
    let mut problem = None;
    for (key, route) in &routes {
        let mut target = builder.target(route);
        let old = previous.get(key).map(|claim| &*claim.target);
        target.wait_until = old.and_then(|old| wait_deadline(old, &target, now));
        // A reload may move a router to a new service, whose host names take a moment to resolve.
        if old.is_none() && route.spec.is_from_files && !target.can_serve() {
            let is_resolving = builder.instances.iter().any(|it| it.endpoint.is_none());
            target.wait_until = is_resolving.then(|| now + INSTANCE_WAIT_TIMEOUT);
        }
        target.assets = assets.map(|assets| assets.build(&target, old));
        // A canary-only route must not take all the traffic of URLs that other routes cover too.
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
                let mut overlap =
                    builder.overlap(route, other, claims[other_key].target.wait_until);
                overlap.assets = assets.map(|assets| {
                    let mut old_overlaps = old.iter().flat_map(|old| &old.overlaps);
                    let same = old_overlaps.find(|(matcher, _)| *matcher == other_key.matcher);
                    assets.build(&overlap, same.map(|(_, old)| &**old))
                });
                target
                    .overlaps
                    .push((other_key.matcher.clone(), Arc::new(overlap)));
            }
        }
        let needs_no_instance =
            route.declared_by == DeclaredBy::Config && route.spec.action != Action::Forward;
        let claim = RouteClaim {
            vacant: builder.instances.is_empty() && !needs_no_instance,
            declared_by: route.declared_by,
            target: Arc::new(target),
        };
        claims.insert((*key).clone(), claim);
    }
    (claims, problem)
}

/// Until when requests wait for an instance. The wait begins when a route loses its last one.
fn wait_deadline(old: &Target, new: &Target, now: Instant) -> Option<Instant> {
    if new.all_shares_can_serve() {
        None
    } else if old.all_shares_can_serve() {
        Some(now + INSTANCE_WAIT_TIMEOUT)
    } else {
        old.wait_until
    }
}
