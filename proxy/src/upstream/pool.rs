//! The instances of one pool that can serve one route.

use std::sync::Arc;

use fastrand::Rng;
use tagway_config::{PoolName, RouteSpec};

use super::Endpoint;
use crate::telemetry::Counters;

#[derive(Debug, Clone)]
pub struct Backend {
    pub endpoint: Arc<Endpoint>,
    /// Above zero.
    pub weight: u32,
    /// The route as this instance declares it.
    pub spec: Arc<RouteSpec>,
}

#[derive(Debug)]
pub struct Pool {
    pub name: PoolName,
    pub counters: Arc<Counters>,
    backends: Vec<Backend>,
    /// The sum of the weights up to and including each backend.
    running_totals: Vec<u64>,
}

impl Pool {
    pub fn new(name: PoolName, backends: Vec<Backend>, counters: Arc<Counters>) -> Self {
        let add = |total: &mut u64, backend: &Backend| {
            *total += u64::from(backend.weight);
            Some(*total)
        };
        Self {
            name,
            counters,
            running_totals: backends.iter().scan(0, add).collect(),
            backends,
        }
    }

    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    pub fn is_empty(&self) -> bool {
        self.backends.is_empty()
    }

    /// The less loaded of two weighted random backends.
    pub fn pick(&self, rng: &mut Rng) -> Option<&Backend> {
        let (first, second) = (self.draw(rng)?, self.draw(rng)?);
        // Requests per unit of weight, cross-multiplied.
        let load = |of: &Backend, other: &Backend| {
            of.endpoint.in_flight() as u64 * u64::from(other.weight)
        };
        Some(if load(second, first) < load(first, second) {
            second
        } else {
            first
        })
    }

    fn draw(&self, rng: &mut Rng) -> Option<&Backend> {
        let point = rng.u64(..*self.running_totals.last()?);
        self.backends
            .get(self.running_totals.partition_point(|total| *total <= point))
    }
}

#[cfg(test)]
mod tests {
    use tagway_discovery::{Instance, Source};

    use super::*;
    use crate::upstream::EndpointKey;

    fn pool(weights: &[u32]) -> Pool {
        let backend = |(index, weight): (usize, &u32)| {
            let address = "127.0.0.1:1".parse().unwrap();
            let instance = Instance::new(Source::Registry, "s", &index.to_string(), address);
            Backend {
                endpoint: Arc::new(Endpoint::new(EndpointKey::of(&instance).unwrap())),
                weight: *weight,
                spec: Arc::default(),
            }
        };
        let backends = weights.iter().enumerate().map(backend).collect();
        Pool::new(PoolName::default(), backends, Arc::default())
    }

    fn share_of_first(pool: &Pool) -> f64 {
        let mut rng = Rng::with_seed(1);
        let picks = (0..10_000).filter(|_| pool.pick(&mut rng).unwrap().endpoint.key.id == "0");
        picks.count() as f64 / 10_000.0
    }

    #[test]
    fn idle_backends_are_picked_by_weight() {
        assert!((share_of_first(&pool(&[3, 1])) - 0.75).abs() < 0.02);
    }

    #[test]
    fn a_busy_backend_is_picked_only_when_drawn_twice() {
        let pool = pool(&[1, 1]);
        let lease = pool.backends[0].endpoint.lease();
        assert!((share_of_first(&pool) - 0.25).abs() < 0.02);
        drop(lease);
        assert!((share_of_first(&pool) - 0.5).abs() < 0.02);
    }
}
