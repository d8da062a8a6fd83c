//! Works out which routes a service has, and which of its instances declare each.
//!
//! Instances may disagree, as during a deployment, and the config file may declare the same route.
//! [`declare_routes`] merges all that into one [`RouteDeclaration`] for each route, and never drops
//! a guard in doing so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{
    Action, ConfigRoute, FilterRef, Maintenance, PoolName, RouteSpec, RoutingSettings,
};
use tagway_engine::routing::RouteKey;

use super::ServiceInstance;
use super::instance::{Availability, RegistrationOrder};

/// How long a route outlives the instances that declared it.
const LINGER_PERIOD: Duration = Duration::from_secs(60);

/// Who declared a route. In a clash the lowest value wins: the config file, then the oldest
/// instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeclaredBy {
    Config,
    Instance(RegistrationOrder),
    /// The policy key `maintenance`, for a service whose routes this replica has never seen.
    Maintenance,
}

/// A route as the service as a whole declares it.
#[derive(Debug, Clone)]
pub struct RouteDeclaration {
    /// The version of the route that decides for all instances: its action and its `pool=`.
    pub spec: Arc<RouteSpec>,
    /// The guards of every instance that declares the route. Canaries count only if there is no
    /// other.
    pub guards: Vec<FilterRef>,
    pub declared_by: DeclaredBy,
    /// The service's weight on a route that several services share.
    pub weight: f64,
    /// Only canaries declare the route.
    pub only_canaries: bool,
    /// The deciding instance is unclassified, so it may yet turn out to be a canary.
    provisional: bool,
    /// Only fixed instances declare the route, so it goes only when an operator removes it.
    is_fixed: bool,
    /// The instances that declare the route, by index in the service's list, each with its own
    /// version of the route.
    pub instances: RouteVersions,
    /// When the route is dropped. Set once the instances that declared it have gone.
    pub expires: Option<Instant>,
}

pub type RouteDeclarations = BTreeMap<RouteKey, RouteDeclaration>;

/// Each instance's own version of one route, by the instance's index in the service's list.
type RouteVersions = BTreeMap<usize, Arc<RouteSpec>>;

/// Merges the routes in the instances' tags with those that the config file gives the service.
pub fn declare_routes(
    instances: &[ServiceInstance],
    configured: &[ConfigRoute],
    incumbent: &PoolName,
    settings: &RoutingSettings,
) -> RouteDeclarations {
    let mut declared: RouteDeclarations = tagged_routes(instances, settings)
        .into_iter()
        .filter_map(|(key, versions)| Some((key, from_tags(versions, instances, incumbent)?)))
        .collect();
    for route in configured {
        let spec = Arc::new(route.spec.clone());
        for key in keys(&spec, settings) {
            let tagged = declared.remove(&key);
            declared.insert(key, from_config(&spec, route.weight, tagged, instances));
        }
    }
    declared
}

/// Groups the routes in the instances' tags by key.
fn tagged_routes(
    instances: &[ServiceInstance],
    settings: &RoutingSettings,
) -> BTreeMap<RouteKey, RouteVersions> {
    let any_is_usable = instances.iter().any(ServiceInstance::is_usable);
    let mut by_key = BTreeMap::<RouteKey, RouteVersions>::new();
    for (index, instance) in instances.iter().enumerate() {
        // An unclassified instance's routes may be a canary's, and must not displace those of the
        // instances that serve. Only its shut routes count.
        let is_sidelined = any_is_usable
            && instance.is_unclassified()
            && instance.availability == Availability::Out;
        for spec in instance.routes.iter() {
            if is_sidelined && spec.action != Action::Shut {
                continue;
            }
            for key in keys(spec, settings) {
                let versions = by_key.entry(key).or_default();
                let own = versions.entry(index).or_insert(spec.clone());
                *own = guarded_by(own, spec);
            }
        }
    }
    by_key
}

/// A route of the config file, which leads to every instance's registered port or its port in the
/// mesh. It replaces the same route from tags, `tagged`, but keeps its guards and its `connect=true`.
fn from_config(
    spec: &Arc<RouteSpec>,
    weight: f64,
    tagged: Option<RouteDeclaration>,
    instances: &[ServiceInstance],
) -> RouteDeclaration {
    let mut spec = spec.clone();
    if tagged
        .as_ref()
        .is_some_and(|it| it.spec.forwarding.connect && !it.only_canaries)
    {
        Arc::make_mut(&mut spec).forwarding.connect = true;
    }
    let spec = &spec;
    let mut versions = RouteVersions::new();
    for (index, instance) in instances.iter().enumerate() {
        if instance.is_extra_port || !instance.can_carry(spec) {
            continue;
        }
        let version = match tagged.as_ref().and_then(|it| it.instances.get(&index)) {
            Some(own) if instance.is_canary() => guarded_by(spec, own),
            _ => spec.clone(),
        };
        versions.insert(index, version);
    }
    let mut deciding = spec.clone();
    let mut guards = Vec::new();
    if let Some(tagged) = tagged
        && !tagged.only_canaries
    {
        guards = tagged.guards;
        if tagged.spec.action == Action::Shut {
            deciding = tagged.spec;
        }
    }
    add_guards(&mut guards, spec);
    RouteDeclaration {
        spec: deciding,
        guards,
        declared_by: DeclaredBy::Config,
        weight,
        only_canaries: false,
        provisional: false,
        is_fixed: false,
        instances: versions,
        expires: None,
    }
}

/// Returns `spec` with the guards of `other`, another version of the route. If `other` is shut, it
/// is returned itself.
fn guarded_by(spec: &Arc<RouteSpec>, other: &Arc<RouteSpec>) -> Arc<RouteSpec> {
    if other.action == Action::Shut {
        return other.clone();
    }
    let mut spec = spec.clone();
    if other
        .filters
        .iter()
        .any(|filter| filter.is_guard() && !spec.filters.contains(filter))
    {
        add_guards(&mut Arc::make_mut(&mut spec).filters, other);
    }
    spec
}

fn add_guards(guards: &mut Vec<FilterRef>, spec: &RouteSpec) {
    for guard in spec.filters.iter().filter(|filter| filter.is_guard()) {
        if !guards.contains(guard) {
            guards.push(guard.clone());
        }
    }
}

/// A route has one key for each listener that it is on.
fn keys<'a>(spec: &'a RouteSpec, settings: &'a RoutingSettings) -> impl Iterator<Item = RouteKey> {
    let listeners = spec.listeners_or(&settings.default_listeners);
    listeners.iter().map(|listener| RouteKey {
        matcher: spec.matcher.clone(),
        listener: listener.as_str().into(),
    })
}

/// Merges the instances' versions of one route. Where they disagree, canaries have no say, one
/// instance's guard applies to all, and after that the oldest instance of the incumbent pool
/// decides.
fn from_tags(
    specs: RouteVersions,
    instances: &[ServiceInstance],
    incumbent: &PoolName,
) -> Option<RouteDeclaration> {
    let (decider, spec) = specs.iter().min_by_key(|(index, spec)| {
        let instance = &instances[**index];
        (
            instance.is_canary(),
            spec.action != Action::Shut,
            instance.is_unclassified(),
            instance.pool != *incumbent,
        )
    })?;
    let oldest = &instances[*specs.keys().next()?];
    let mut guards = Vec::new();
    for (index, spec) in &specs {
        if instances[*index].is_canary() == instances[*decider].is_canary() {
            add_guards(&mut guards, spec);
        }
    }
    Some(RouteDeclaration {
        spec: spec.clone(),
        guards,
        declared_by: DeclaredBy::Instance(oldest.registration_order()),
        weight: 1.0,
        only_canaries: instances[*decider].is_canary(),
        provisional: instances[*decider].is_unclassified(),
        is_fixed: specs
            .keys()
            .all(|index| instances[*index].registration.fixed),
        instances: specs,
        expires: None,
    })
}

/// Whether the stable instances have gone, or may have, and their successors do not have their
/// final tags yet. This is true of a service with no instance too.
fn is_mid_promotion(instances: &[ServiceInstance]) -> bool {
    let has_instances = |pool: PoolName| instances.iter().any(|it| it.pool == pool);
    let is_orphaned_canary = |it: &ServiceInstance| {
        it.is_canary() && it.pool.has_color() && !has_instances(it.pool.with_canary(false))
    };
    instances
        .iter()
        .all(|it| it.is_canary() || it.is_unclassified())
        || instances.iter().any(|it| it.awaits_tags_until.is_some())
        || instances.iter().any(is_orphaned_canary)
}

/// Keeps a route for a while after its instances have left, so that its requests reach neither a
/// broader route nor, unasked, the canaries. A route that the remaining instances have merely
/// stopped declaring goes at once, as does one that an operator has removed from the config or the
/// route commands. While the service is in maintenance, every route stays.
pub fn keep_lingering_routes(
    declared: &mut RouteDeclarations,
    previous: RouteDeclarations,
    instances: &[ServiceInstance],
    in_maintenance: bool,
    now: Instant,
) {
    let mid_promotion = is_mid_promotion(instances);
    for (key, old) in previous {
        if !matches!(old.declared_by, DeclaredBy::Instance(_)) {
            continue;
        }
        let lingers = match declared.get(&key) {
            Some(current) => current.only_canaries && !old.only_canaries && !old.provisional,
            None if in_maintenance => true,
            None if old.is_fixed => false,
            None if old.only_canaries => instances.is_empty(),
            None => mid_promotion,
        };
        let is_held = in_maintenance && !declared.contains_key(&key);
        let expires = (!is_held).then(|| old.expires.unwrap_or(now + LINGER_PERIOD));
        if lingers && expires.is_none_or(|expires| now < expires) {
            let canaries = declared.remove(&key).map(|current| current.instances);
            let kept = RouteDeclaration {
                instances: canaries.unwrap_or_default(),
                expires,
                ..old
            };
            declared.insert(key, kept);
        }
    }
}

/// Adds the routes that the key `maintenance` names, unless this replica knows the real ones. The
/// service must have no instance, since these stand-ins have no guards.
pub fn add_maintenance_routes(
    declared: &mut RouteDeclarations,
    maintenance: &Maintenance,
    settings: &RoutingSettings,
) {
    let is_from_tags = |it: &RouteDeclaration| matches!(it.declared_by, DeclaredBy::Instance(_));
    if declared.values().any(is_from_tags) {
        return;
    }
    for spec in &maintenance.routes {
        for key in keys(spec, settings) {
            declared.entry(key).or_insert_with(|| RouteDeclaration {
                spec: Arc::new(spec.clone()),
                guards: Vec::new(),
                declared_by: DeclaredBy::Maintenance,
                weight: 1.0,
                only_canaries: false,
                provisional: false,
                is_fixed: false,
                instances: RouteVersions::new(),
                expires: None,
            });
        }
    }
}
