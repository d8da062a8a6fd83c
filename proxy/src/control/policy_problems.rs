//! Finds the cases in which a service's policy and its instances do not fit together.
//!
//! `ServiceState::compile` lists these as problems, and each function is named after the kind of
//! problem that it returns. They change no routing.

use std::collections::BTreeMap;

use tagway_config::{Policy, PoolName, Problem, Role};
use tagway_engine::routing::RouteKey;

use super::ServiceInstance;
use super::clash::RouteClaim;
use super::declarations::RouteDeclarations;

/// Whether the policy says which pools get the traffic, by a split or a live color.
pub fn names_a_pool(policy: &Policy) -> bool {
    policy.split.is_some() || policy.colors.contains_key(&Role::Live)
}

/// The policy sends the traffic to pools with no instance, while another pool could serve. The
/// commands refuse such a policy, but a key can be edited by hand, and a color can be stopped.
pub fn empty_live_pool(
    instances: &[ServiceInstance],
    policy: &Policy,
    shares: &BTreeMap<PoolName, f64>,
) -> Option<Problem> {
    if !names_a_pool(policy) || instances.iter().any(|it| shares.contains_key(&it.pool)) {
        return None;
    }
    let idle = instances.iter().find(|it| it.serves() && !it.is_canary())?;
    let message = format!(
        "the policy sends its traffic to {}, which has no instance, while {} has; choose with `tagway colors` or `tagway split`",
        shares.keys().next()?,
        idle.pool
    );
    Some(Problem::new("empty-live-pool", message))
}

/// The live color is also the stage or the last color. The commands store that only if told to.
pub fn color_clash(service: &str, policy: &Policy) -> impl Iterator<Item = Problem> {
    let harms = [
        (
            Role::Stage,
            "a deploy to the stage would overwrite production",
        ),
        (Role::Last, "a rollback has nowhere to go"),
    ];
    harms.into_iter().filter_map(move |(role, harm)| {
        let live = policy.colors.get(&Role::Live)?;
        (policy.colors.get(&role) == Some(live)).then(|| {
            let role = role.name();
            let message = format!(
                "{live} is both the live and the {role} color, so {harm}; name another with `tagway colors {service} --{role} COLOR`"
            );
            Problem::new("color-clash", message)
        })
    })
}

/// Nothing serves in the pool that has the traffic, and one of its instances is drained by hand.
/// Such a drain outlasts the instance's restarts, so it is easily forgotten.
pub fn drained_out(instances: &[ServiceInstance], incumbent: &PoolName) -> Option<Problem> {
    let mut pool = instances.iter().filter(|it| it.pool == *incumbent);
    let drained = pool.clone().find(|it| it.drained)?;
    if pool.any(ServiceInstance::serves) {
        return None;
    }
    let message = format!(
        "it is drained by hand, and nothing else serves in the pool {incumbent}; `tagway undrain` puts it back"
    );
    Some(Problem::new("drained-out", message).on_instance(&drained.registration.id))
}

/// Several base pools share a route, and nothing says which should have its traffic.
pub fn no_live_color(
    declared: &RouteDeclarations,
    claims: &BTreeMap<RouteKey, RouteClaim>,
    instances: &[ServiceInstance],
    policy: &Policy,
    fallback_order: &[PoolName],
) -> Option<Problem> {
    if names_a_pool(policy) {
        return None;
    }
    // The message names the pools of the route that has the most.
    let mut rivals = Vec::new();
    for (key, route) in declared {
        if route.spec.pool.is_some() || claims[key].target.by_instance {
            continue;
        }
        let is_on_route = |pool: &&PoolName| {
            route
                .instances
                .keys()
                .any(|at| instances[*at].pool == **pool)
        };
        let pools: Vec<_> = fallback_order
            .iter()
            .filter(is_on_route)
            .map(ToString::to_string)
            .collect();
        if pools.len() >= rivals.len() {
            rivals = pools;
        }
    }
    if rivals.len() < 2 {
        return None;
    }
    let message = format!(
        "the pools {} share a route and no live color is set, so {} keeps the traffic; choose with `tagway colors`",
        rivals.join(", "),
        rivals[0]
    );
    Some(Problem::new("no-live-color", message))
}
