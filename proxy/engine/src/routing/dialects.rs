//! Chooses between the routes that different dialects have picked for one request.
//!
//! The closest route wins, but it takes a request from a guarded route only if it is narrower.

use std::sync::Arc;

use super::evasion::{is_guarded, is_refusing};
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

/// `picks` has at most one route of each dialect, in the order that breaks ties.
pub(super) fn choose<'t>(
    picks: impl Iterator<Item = &'t Arc<Route>> + Clone,
    request: &Request<'_>,
) -> Option<Match<'t>> {
    let closest = picks.clone().min_by(|a, b| {
        let by_closeness = b.key.closeness().cmp(&a.key.closeness());
        by_closeness.then_with(|| is_guarded(b).cmp(&is_guarded(a)))
    })?;
    let mut found = Match::of(closest);
    for rival in picks {
        if Arc::ptr_eq(rival, closest)
            || !is_guarded(rival)
            || is_narrower(&found.route.key, &rival.key, request)
        {
            continue;
        }
        // A route that refuses everyone has no filter that could run on another route.
        if !is_guarded(found.route)
            || (is_refusing(rival) && !is_refusing(found.route))
            || is_narrower(&rival.key, &found.route.key, request)
        {
            found.route = rival;
        } else {
            found.also_guarded_by.push(rival);
        }
    }
    Some(found)
}
