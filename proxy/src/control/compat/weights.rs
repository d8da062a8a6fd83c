//! Splits a route's traffic as Fabio or Traefik would: by its instances' weights, over all services.
//!
//! An instance asks for a fixed fraction of the route, or has a relative weight. Fractions are
//! served first, and the relative weights divide what is left.

use std::collections::HashMap;
use std::sync::Arc;

use tagway_config::{RouteSpec, Weight};
use tagway_engine::routing::Target;
use tagway_engine::upstream::{Pool, WeightedEndpoint};

/// The integer weight of an endpoint that has all of a route's traffic.
const FULL_WEIGHT: f64 = 1e6;

/// Fabio and Traefik ignore the weight in the catalog, so an instance with only their routes does.
pub fn ignores_source_weight(routes: &[Arc<RouteSpec>]) -> bool {
    !routes.is_empty() && routes.iter().all(|route| route.sharing.is_some())
}

/// Whether a tag or a command asks for more or less than an equal share of the route.
pub fn has_own_weight(route: &RouteSpec) -> bool {
    tag_weight(route).is_some_and(|weight| weight != Weight::Relative(1))
}

/// Scales an instance's weight by the relative weight in its route's tag. `None` if that is 0.
pub fn weight_on_route(instance_weight: u32, route: &RouteSpec) -> Option<u32> {
    match tag_weight(route) {
        Some(Weight::Relative(0)) => None,
        Some(Weight::Relative(factor)) => Some(instance_weight.saturating_mul(factor)),
        _ => Some(instance_weight),
    }
}

/// Weighs the targets of one route, one for each service, by their instances' parts of the route.
/// A service with a policy gets the sum of its instances' parts, and splits that by its pools.
pub fn balance(targets: &[Arc<Target>]) -> Vec<Arc<Target>> {
    let scale = RouteScale::new(targets.iter().flat_map(|target| active_endpoints(target)));
    let mut balanced = targets.to_vec();
    for target in &mut balanced {
        if target.can_serve() {
            reweigh(Arc::make_mut(target), &scale);
        }
    }
    balanced
}

fn reweigh(target: &mut Target, scale: &RouteScale) {
    let total: f64 = active_endpoints(target).map(|it| scale.part(it)).sum();
    target.weight = total;
    if !target.by_instance {
        return;
    }
    for share in &mut target.shares {
        let pool = &share.pool;
        let nearest = pool.endpoints().iter().filter(|it| it.distance == 0);
        let of_pool: f64 = nearest.map(|it| scale.part(it)).sum();
        share.fraction = if total > 0.0 { of_pool / total } else { 0.0 };
        let reweighed = pool.endpoints().iter().map(|it| WeightedEndpoint {
            weight: (scale.part(it) * FULL_WEIGHT).ceil() as u32,
            ..it.clone()
        });
        let endpoints = reweighed.filter(|it| it.weight > 0).collect();
        share.pool = Pool::new(pool.name.clone(), endpoints, pool.counters.clone());
    }
}

/// The endpoints that get traffic: those of the nearest datacenter, in pools that have a share.
fn active_endpoints(target: &Target) -> impl Iterator<Item = &WeightedEndpoint> + Clone {
    let shares = target.shares.iter().filter(|share| share.fraction > 0.0);
    let endpoints = shares.flat_map(|share| share.pool.endpoints());
    endpoints.filter(|it| it.distance == 0)
}

/// Converts the fractions and relative weights on one route into parts that add up to 1.
#[derive(Default)]
struct RouteScale {
    /// For each `Weight::Divided` id, the number of endpoints that divide its fraction.
    divisors: HashMap<usize, f64>,
    per_fraction: f64,
    per_weight: f64,
}

impl RouteScale {
    fn new<'a>(endpoints: impl Iterator<Item = &'a WeightedEndpoint> + Clone) -> Self {
        let mut scale = Self::default();
        for endpoint in endpoints.clone() {
            if let Some(Weight::Divided { id, .. }) = tag_weight(&endpoint.spec) {
                *scale.divisors.entry(id).or_default() += 1.0;
            }
        }
        let mut fixed = 0.0;
        let mut relative = 0.0;
        for endpoint in endpoints {
            match scale.fixed_fraction(endpoint) {
                Some(fraction) => fixed += fraction,
                None => relative += f64::from(endpoint.weight),
            }
        }
        if fixed >= 1.0 || relative == 0.0 {
            // The fractions take the whole route, so they are scaled to add up to 1.
            scale.per_fraction = 1.0 / fixed;
        } else {
            scale.per_fraction = 1.0;
            scale.per_weight = (1.0 - fixed) / relative;
        }
        scale
    }

    /// The fraction that the endpoint asks for. `None` if its weight is relative.
    fn fixed_fraction(&self, endpoint: &WeightedEndpoint) -> Option<f64> {
        match tag_weight(&endpoint.spec)? {
            Weight::Relative(_) => None,
            Weight::Fraction(fraction) => Some(fraction),
            Weight::Divided { fraction, id } => {
                Some(fraction / self.divisors.get(&id).unwrap_or(&1.0))
            }
        }
    }

    /// The endpoint's part of the route's traffic.
    fn part(&self, endpoint: &WeightedEndpoint) -> f64 {
        match self.fixed_fraction(endpoint) {
            Some(fraction) => fraction * self.per_fraction,
            None => f64::from(endpoint.weight) * self.per_weight,
        }
    }
}

fn tag_weight(route: &RouteSpec) -> Option<Weight> {
    Some(route.sharing.as_ref()?.weight)
}
