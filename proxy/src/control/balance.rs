//! Shares a route as another proxy would: by the weights of its instances, over all its services.

use std::collections::HashMap;
use std::sync::Arc;

use tagway_config::Weight;
use tagway_engine::routing::Target;
use tagway_engine::upstream::{Pool, WeightedEndpoint};

/// The whole route, in the units of a backend's weight.
const WHOLE: f64 = 1e6;

/// A service with a policy gets its instances' part of the route, and shares that by its pools.
pub fn balance(targets: &[Arc<Target>]) -> Vec<Arc<Target>> {
    let parts = Parts::of(targets.iter().flat_map(|target| nearest(target)));
    let balanced = |target: &Arc<Target>| {
        let mut target = target.clone();
        if !target.can_serve() {
            return target;
        }
        let weight: f64 = nearest(&target).map(|backend| parts.part(backend)).sum();
        let own = Arc::make_mut(&mut target);
        own.weight = weight;
        for share in own.shares.iter_mut().filter(|_| own.by_instance) {
            let pool = &share.pool;
            let of_pool = pool.backends().iter().filter(|b| b.distance == 0);
            let of_pool: f64 = of_pool.map(|backend| parts.part(backend)).sum();
            share.fraction = if weight > 0.0 { of_pool / weight } else { 0.0 };
            let reweighed = pool.backends().iter().map(|backend| WeightedEndpoint {
                weight: (parts.part(backend) * WHOLE).ceil() as u32,
                ..backend.clone()
            });
            let backends = reweighed.filter(|backend| backend.weight > 0).collect();
            share.pool = Pool::new(pool.name.clone(), backends, pool.counters.clone());
        }
        target
    };
    targets.iter().map(balanced).collect()
}

fn nearest(target: &Target) -> impl Iterator<Item = &WeightedEndpoint> + Clone {
    let shares = target.shares.iter().filter(|share| share.fraction > 0.0);
    let backends = shares.flat_map(|share| share.pool.backends());
    backends.filter(|backend| backend.distance == 0)
}

#[derive(Default)]
struct Parts {
    /// How many instances each divided fraction has.
    dividers: HashMap<usize, f64>,
    per_fraction: f64,
    per_weight: f64,
}

impl Parts {
    fn of<'a>(backends: impl Iterator<Item = &'a WeightedEndpoint> + Clone) -> Self {
        let mut parts = Self::default();
        for backend in backends.clone() {
            if let Some(Weight::Divided { id, .. }) = asked(backend) {
                *parts.dividers.entry(id).or_default() += 1.0;
            }
        }
        let (mut fixed, mut relative) = (0.0, 0.0);
        for backend in backends {
            match parts.fraction(backend) {
                Some(fraction) => fixed += fraction,
                None => relative += f64::from(backend.weight),
            }
        }
        (parts.per_fraction, parts.per_weight) = match fixed >= 1.0 || relative == 0.0 {
            true => (1.0 / fixed, 0.0),
            false => (1.0, (1.0 - fixed) / relative),
        };
        parts
    }

    fn fraction(&self, backend: &WeightedEndpoint) -> Option<f64> {
        match asked(backend)? {
            Weight::Relative(_) => None,
            Weight::Fraction(fraction) => Some(fraction),
            Weight::Divided { fraction, id } => {
                Some(fraction / self.dividers.get(&id).unwrap_or(&1.0))
            }
        }
    }

    fn part(&self, backend: &WeightedEndpoint) -> f64 {
        match self.fraction(backend) {
            Some(fraction) => fraction * self.per_fraction,
            None => f64::from(backend.weight) * self.per_weight,
        }
    }
}

fn asked(backend: &WeightedEndpoint) -> Option<Weight> {
    Some(backend.spec.sharing.as_ref()?.weight)
}
