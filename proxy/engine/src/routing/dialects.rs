//! Chooses between the routes that different dialects (tagway, Fabio, Traefik) have for one
//! request.
//!
//! The closest route wins, but it takes a request from a guarded route only if it is narrower.
//! Otherwise a tag of one dialect could open a path that another dialect guards.

use std::sync::Arc;

use tagway_config::{FilterRef, FilterSpec};

use super::ambiguous_path::{is_guarded, refuses_everyone};
use super::scope::is_narrower;
use super::{Request, Route, Target};

/// The route that a request takes.
pub struct Match<'t> {
    pub route: &'t Arc<Route>,
    /// Other dialects' guarded routes that match too. The request must pass their guards as well.
    pub also_guarded_by: Vec<&'t Arc<Route>>,
}

impl<'t> Match<'t> {
    pub(super) fn of(route: &'t Arc<Route>) -> Self {
        Self {
            route,
            also_guarded_by: Vec::new(),
        }
    }

    /// The targets of `also_guarded_by`.
    pub fn guarding_targets(&self, request: &Request<'_>) -> impl Iterator<Item = &'t Arc<Target>> {
        let targets = self.also_guarded_by.iter().flat_map(|route| &route.targets);
        targets.map(|target| target.for_request(request))
    }
}

/// Chooses the route. `picks` has at most one route of each dialect, in the order that breaks ties.
pub(super) fn choose<'t>(
    picks: impl Iterator<Item = &'t Arc<Route>> + Clone,
    request: &Request<'_>,
) -> Option<Match<'t>> {
    let closest = picks.clone().min_by(|a, b| {
        let by_closeness = b.key.closeness().cmp(&a.key.closeness());
        by_closeness.then_with(|| is_guarded(b).cmp(&is_guarded(a)))
    })?;
    let guards_against = |rival: &Arc<Route>, route: &Arc<Route>| {
        !Arc::ptr_eq(rival, route)
            && is_guarded(rival)
            && !is_narrower(&route.key, &rival.key, request)
    };
    let mut winner = closest;
    for rival in picks.clone() {
        if !guards_against(rival, winner) || has_only_limit_guards(rival) {
            continue;
        }
        if !is_guarded(winner) || is_narrower(&rival.key, &winner.key, request) {
            winner = rival;
        }
    }
    let mut found = Match::of(winner);
    for rival in picks.filter(|rival| guards_against(rival, winner)) {
        // A route that refuses everyone has no filter that could run on another route.
        if refuses_everyone(rival) && !refuses_everyone(winner) {
            return Some(Match::of(rival));
        }
        found.also_guarded_by.push(rival);
    }
    Some(found)
}

/// Whether the route's only guards are limits on rate or concurrency. Such guards keep nobody out
/// of the route's service, so they are applied to the closest route and do not take its requests.
fn has_only_limit_guards(route: &Route) -> bool {
    let is_limit = |guard: &FilterRef| match guard {
        FilterRef::Inline(filter) => {
            matches!(
                filter.spec,
                FilterSpec::Rate(_) | FilterSpec::InFlight { .. }
            )
        }
        _ => false,
    };
    let route_guards = route.targets.iter().flat_map(|target| &target.guards);
    // A canary's own guard is not among its route's guards, but makes the route a guarded one.
    let shares = route.targets.iter().flat_map(|target| &target.shares);
    let endpoints = shares.flat_map(|share| share.pool.endpoints());
    let own_filters = endpoints.flat_map(|endpoint| &endpoint.spec.filters);
    let mut guards = route_guards.chain(own_filters.filter(|filter| filter.is_guard()));
    let has_overlaps = route
        .targets
        .iter()
        .any(|target| !target.overlaps.is_empty());
    !refuses_everyone(route) && !has_overlaps && guards.all(is_limit)
}
