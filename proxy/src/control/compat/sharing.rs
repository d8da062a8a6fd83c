//! Who shares a route that comes from Fabio's or Traefik's tags.
//!
//! tagway gives a route to one service, and splits its traffic between pools by policy. Fabio and
//! Traefik have no pools: they spread the traffic over every instance that declares the route,
//! even across services. That is called sharing *by instance*; `weights.rs` has its arithmetic.

use std::collections::BTreeMap;
use std::sync::Arc;

use tagway_config::{Action, PoolName, RouteSpec, RoutingSettings};
use tagway_engine::routing::Target;

use super::weights::{balance, has_own_weight};
use crate::control::ServiceInstance;

/// Another proxy's route is shared by instance until its service gets a tagway policy.
pub fn is_shared_by_instance(route: &RouteSpec, service_has_policy: bool) -> bool {
    route.sharing.is_some() && !service_has_policy
}

/// Whether the config's `canary_percent` is a service's policy. It is only a default, so it yields
/// to a weight that a tag or a command gives the canaries.
pub fn takes_default_canary_percent(
    instances: &[ServiceInstance],
    settings: &RoutingSettings,
) -> bool {
    let canaries = || instances.iter().filter(|it| it.is_canary());
    let mut routes = canaries().flat_map(|canary| canary.routes.iter());
    settings.has_canary_percent
        && canaries().next().is_some()
        && !routes.any(|route| has_own_weight(route))
}

/// Services that claim a route with the same group share it, and do not clash.
pub fn sharing_group(target: &Target) -> Option<&str> {
    Some(&target.spec.sharing.as_ref()?.group)
}

/// Whether `target` keeps a route although `older` has the older instance. An unguarded tag of
/// another dialect must not take a guarded route.
pub fn keeps_guard_against(target: &Target, older: &Target) -> bool {
    is_guarded(target) && !is_guarded(older) && target.spec.dialect() != older.spec.dialect()
}

fn is_guarded(target: &Target) -> bool {
    !target.guards.is_empty() || target.spec.action == Action::Shut
}

/// The pool shares to show for a service whose routes are all shared by instance: those of its
/// route with the most endpoints. `None` for any other service.
pub fn service_shares<'t>(
    targets: impl Iterator<Item = &'t Arc<Target>> + Clone,
) -> Option<BTreeMap<PoolName, f64>> {
    if !targets.clone().all(|target| target.by_instance) {
        return None;
    }
    let largest = targets.max_by_key(|target| endpoint_count(target))?;
    let balanced = balance(std::slice::from_ref(largest));
    let shares = balanced[0].weighted();
    Some(
        shares
            .map(|it| (it.pool.name.clone(), it.fraction))
            .collect(),
    )
}

fn endpoint_count(target: &Target) -> usize {
    let pools = target.shares.iter().map(|share| &share.pool);
    pools.map(|pool| pool.endpoints().len()).sum()
}
