//! Which routes a service has, and which of its instances declare each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tagway_config::{Action, ConfigRoute, FilterRef, PoolName, RouteSpec, RoutingSettings};
use tagway_engine::routing::RouteKey;

use super::Member;
use super::member::{Seniority, Standing};

/// How long a route outlives the instances that declared it.
const LINGER: Duration = Duration::from_secs(60);

/// Who stands behind a route. In a clash the least wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Author {
    Config,
    Instance(Seniority),
}

/// A route as the service as a whole declares it.
#[derive(Debug, Clone)]
pub struct Declaration {
    /// Decides what instances cannot decide singly: the action and the `pool=`.
    pub spec: Arc<RouteSpec>,
    /// Those of all its instances but canaries, unless there are only canaries.
    pub guards: Vec<FilterRef>,
    pub author: Author,
    pub weight: f64,
    pub only_canaries: bool,
    /// Declared only by instances that may yet turn out to be canaries.
    provisional: bool,
    /// Positions in the member list, each with that member's own version of the route.
    pub members: BTreeMap<usize, Arc<RouteSpec>>,
    /// Set once the instances that declared it have gone.
    pub expires: Option<Instant>,
}

pub type Declarations = BTreeMap<RouteKey, Declaration>;

pub fn declare(
    members: &[Member],
    configured: &[ConfigRoute],
    incumbent: &PoolName,
    settings: &RoutingSettings,
) -> Declarations {
    let any_serves = members
        .iter()
        .any(|member| member.standing <= Standing::Reserve);
    let mut by_key = BTreeMap::<RouteKey, BTreeMap<usize, Arc<RouteSpec>>>::new();
    for (position, member) in members.iter().enumerate() {
        // Its routes may be a canary's, and must not displace those of the instances that serve.
        let is_sidelined = member.is_unclassified() && member.standing == Standing::Out;
        let keeps =
            |spec: &&Arc<RouteSpec>| !is_sidelined || !any_serves || spec.action == Action::Shut;
        for spec in member.routes.iter().filter(keeps) {
            for key in keys(spec, settings) {
                let own = by_key
                    .entry(key)
                    .or_default()
                    .entry(position)
                    .or_insert(spec.clone());
                *own = guarded_by(own, spec);
            }
        }
    }
    let mut declared: Declarations = by_key
        .into_iter()
        .filter_map(|(key, specs)| Some((key, from_tags(specs, members, incumbent)?)))
        .collect();
    for route in configured {
        let spec = Arc::new(route.spec.clone());
        for key in keys(&spec, settings) {
            let tags = declared.remove(&key);
            let version = |position: usize| {
                let own = tags.as_ref().and_then(|tags| tags.members.get(&position));
                own.filter(|_| members[position].is_canary())
                    .map_or(spec.clone(), |own| guarded_by(&spec, own))
            };
            let registered = (0..members.len()).filter(|p| !members[*p].is_extra_port);
            let versions = registered.map(|p| (p, version(p))).collect();
            let tags = tags.filter(|tags| !tags.only_canaries);
            let (of_tags, guards) = tags.map(|tags| (tags.spec, tags.guards)).unzip();
            let mut guards = guards.unwrap_or_default();
            add_guards(&mut guards, &spec);
            let declaration = Declaration {
                spec: of_tags
                    .filter(|tags| tags.action == Action::Shut)
                    .unwrap_or(spec.clone()),
                guards,
                author: Author::Config,
                weight: route.weight,
                only_canaries: false,
                provisional: false,
                members: versions,
                expires: None,
            };
            declared.insert(key, declaration);
        }
    }
    declared
}

/// `spec`, with the guards that another version of the route has.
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

fn keys<'a>(spec: &'a RouteSpec, settings: &'a RoutingSettings) -> impl Iterator<Item = RouteKey> {
    let listeners = spec.listeners_or(&settings.default_listeners);
    listeners.iter().map(|listener| RouteKey {
        matcher: spec.matcher.clone(),
        listener: listener.as_str().into(),
    })
}

/// Where instances disagree, canaries have no say, a guard applies to all, and after that the
/// oldest instance of the pool that serves decides.
fn from_tags(
    specs: BTreeMap<usize, Arc<RouteSpec>>,
    members: &[Member],
    incumbent: &PoolName,
) -> Option<Declaration> {
    let (leader, spec) = specs.iter().min_by_key(|(position, spec)| {
        let member = &members[**position];
        (
            member.is_canary(),
            spec.action != Action::Shut,
            member.is_unclassified(),
            member.pool != *incumbent,
        )
    })?;
    let oldest = &members[*specs.keys().next()?];
    let mut guards = Vec::new();
    for (position, spec) in &specs {
        if members[*position].is_canary() == members[*leader].is_canary() {
            add_guards(&mut guards, spec);
        }
    }
    Some(Declaration {
        spec: spec.clone(),
        guards,
        author: Author::Instance(oldest.seniority()),
        weight: 1.0,
        only_canaries: members[*leader].is_canary(),
        provisional: members[*leader].is_unclassified(),
        members: specs,
        expires: None,
    })
}

/// Keeps a route for a while after its instances have left, so that its requests reach neither a
/// broader route nor, unasked, the canaries. A route that the remaining instances have merely
/// stopped declaring goes at once.
pub fn keep_lingering(
    declared: &mut Declarations,
    previous: Declarations,
    members: &[Member],
    now: Instant,
) {
    let has_members = |pool: PoolName| members.iter().any(|member| member.pool == pool);
    let orphaned = |m: &Member| m.pool.has_color() && !has_members(m.pool.with_canary(false));
    let may_be_canary = |member: &Member| member.is_canary() || member.is_unclassified();
    let mid_promotion = members.iter().all(may_be_canary)
        || members.iter().any(|m| m.awaits_tags_until.is_some())
        || members
            .iter()
            .any(|member| member.is_canary() && orphaned(member));
    for (key, old) in previous {
        let lingers = match declared.get(&key) {
            _ if old.author == Author::Config => false,
            Some(current) => current.only_canaries && !old.only_canaries && !old.provisional,
            None if old.only_canaries => members.is_empty(),
            None => mid_promotion,
        };
        let expires = old.expires.unwrap_or(now + LINGER);
        if lingers && now < expires {
            let canaries = declared.remove(&key).map(|current| current.members);
            let kept = Declaration {
                members: canaries.unwrap_or_default(),
                expires: Some(expires),
                ..old
            };
            declared.insert(key, kept);
        }
    }
}
