//! The instances of one pool that can serve one route, and the choice between them.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fastrand::Rng;
use tagway_config::{PoolName, RouteSpec, UpstreamSettings};

use super::{Attempts, Endpoint};
use crate::telemetry::{CohortStats, Counters};

/// A new instance starts at this part of its weight.
const COLDEST: f64 = 0.1;

#[derive(Debug, Clone)]
pub struct WeightedEndpoint {
    pub endpoint: Arc<Endpoint>,
    /// Above zero.
    pub weight: u32,
    pub serving_since: Instant,
    /// Of its datacenter. In a pool, the nearest backends are at zero.
    pub distance: usize,
    /// The route as this instance declares it.
    pub spec: Arc<RouteSpec>,
}

impl WeightedEndpoint {
    /// When its next trial is due, if it is ejected for a failed connect.
    fn next_connect_trial(&self) -> Option<Instant> {
        let reachability = &self.endpoint.ejection.reachability;
        reachability.next_trial(&self.spec.forwarding)
    }

    fn is_reachable(&self) -> bool {
        self.next_connect_trial().is_none()
    }
}

#[derive(Debug, Clone)]
pub struct Pool {
    pub name: PoolName,
    pub counters: Arc<Counters>,
    /// Its side of a rollout that compares it on this route.
    pub cohort: Option<Arc<CohortStats>>,
    backends: Vec<WeightedEndpoint>,
    /// The sum of the weights up to and including each of the nearest backends, which come first.
    running_totals: Vec<u64>,
    /// The backends' positions, in the order of their affinity tokens. Few pools ever need it.
    by_token: OnceLock<Box<[usize]>>,
}

impl Pool {
    pub fn new(
        name: PoolName,
        mut backends: Vec<WeightedEndpoint>,
        counters: Arc<Counters>,
    ) -> Self {
        backends.sort_by_key(|backend| backend.distance);
        let least = backends.first().map_or(0, |nearest| nearest.distance);
        backends
            .iter_mut()
            .for_each(|backend| backend.distance -= least);
        let nearest = backends.iter().take_while(|backend| backend.distance == 0);
        let add = |total: &mut u64, backend: &WeightedEndpoint| {
            *total += u64::from(backend.weight);
            Some(*total)
        };
        Self {
            name,
            counters,
            cohort: None,
            running_totals: nearest.scan(0, add).collect(),
            by_token: OnceLock::new(),
            backends,
        }
    }

    pub fn backends(&self) -> &[WeightedEndpoint] {
        &self.backends
    }

    pub fn find(&self, affinity_token: u64) -> Option<&WeightedEndpoint> {
        let token_at = |position: &usize| self.backends[*position].endpoint.affinity_token;
        let positions = self.by_token.get_or_init(|| {
            let mut positions: Box<[_]> = (0..self.backends.len()).collect();
            positions.sort_by_key(token_at);
            positions
        });
        let found = positions.binary_search_by_key(&affinity_token, token_at);
        Some(&self.backends[positions[found.ok()?]])
    }

    pub fn is_empty(&self) -> bool {
        self.backends.is_empty()
    }

    /// Whether `backend` is ejected from this pool.
    pub fn ejects(&self, backend: &WeightedEndpoint) -> bool {
        self.next_trial(backend).is_some()
    }

    /// The other reachable backends at the endpoint's distance. Its answers are compared with theirs.
    pub(super) fn peers_of(
        &self,
        endpoint: &Arc<Endpoint>,
    ) -> impl Iterator<Item = &WeightedEndpoint> {
        let is_own = move |backend: &WeightedEndpoint| Arc::ptr_eq(&backend.endpoint, endpoint);
        self.tiers()
            .filter(move |tier| tier.iter().any(is_own))
            .flatten()
            .filter(move |backend| !is_own(backend) && backend.is_reachable())
    }

    /// The backends, grouped by distance.
    fn tiers(&self) -> impl Iterator<Item = &[WeightedEndpoint]> {
        self.backends.chunk_by(|a, b| a.distance == b.distance)
    }

    fn next_trial(&self, backend: &WeightedEndpoint) -> Option<Instant> {
        if !backend.endpoint.ejection.outlier.is_ejected() {
            return backend.next_connect_trial();
        }
        let mut trials = self.next_trials();
        trials.find(|(other, _)| std::ptr::eq(*other, backend))?.1
    }

    /// Each backend, with the time of its next trial if it is ejected from this pool.
    ///
    /// Outliers past half of a tier's reachable backends stay in service, so bad answers never send
    /// traffic to another tier. The cap is applied here too because an outlier may have been ejected
    /// on another route, or before its peers left.
    fn next_trials(&self) -> impl Iterator<Item = (&WeightedEndpoint, Option<Instant>)> {
        self.tiers().flat_map(|tier| {
            let mut allowance = tier.iter().filter(|it| it.is_reachable()).count() / 2;
            tier.iter().map(move |backend| {
                let mut next_trial = backend.next_connect_trial();
                if next_trial.is_none() && allowance > 0 {
                    next_trial = backend.endpoint.ejection.outlier.next_trial();
                    allowance -= usize::from(next_trial.is_some());
                }
                (backend, next_trial)
            })
        })
    }
}

/// What speaks against a backend, the weightiest first. The least is preferred.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt {
    ejected: bool,
    broke_this_request: bool,
    distance: usize,
}

/// Chooses an instance for one attempt of one request.
pub struct Picker<'a> {
    pub attempts: &'a Attempts,
    pub settings: &'a UpstreamSettings,
    pub now: Instant,
    pub rng: Rng,
}

impl Picker<'_> {
    /// The less loaded of two weighted random backends.
    pub fn pick<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let first = self.draw(pool)?;
        let second = self.draw(pool).unwrap_or(first);
        // Requests per unit of weight, cross-multiplied.
        let load = |of: &WeightedEndpoint, other: &WeightedEndpoint| {
            of.endpoint.in_flight() as u64 * u64::from(other.weight)
        };
        Some(if load(second, first) < load(first, second) {
            second
        } else {
            first
        })
    }

    /// Ejection only ranks a backend lower, so a pool whose backends are all ejected is still used.
    pub fn doubt(&self, pool: &Pool, backend: &WeightedEndpoint) -> Doubt {
        self.doubt_until(pool.next_trial(backend), backend)
    }

    fn doubt_until(&self, next_trial: Option<Instant>, backend: &WeightedEndpoint) -> Doubt {
        Doubt {
            // A retry is no time for a trial.
            ejected: next_trial.is_some_and(|due| self.attempts.is_retry() || self.now < due),
            broke_this_request: self.attempts.broke_on(&backend.endpoint),
            distance: backend.distance,
        }
    }

    fn draw<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let point = self.rng.u64(..*pool.running_totals.last()?);
        let drawn = &pool.backends[pool.running_totals.partition_point(|total| *total <= point)];
        if self.allows(drawn)
            && self.doubt(pool, drawn) == Doubt::default()
            && self.rng.f64() < self.warmth(drawn)
        {
            return Some(drawn);
        }
        self.scan(pool)
    }

    /// The slow way, for when the quick draw hit an unfit or cold backend. The odds are the same.
    fn scan<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let (mut chosen, mut least_doubt, mut total) = (None, None, 0.0);
        for (backend, next_trial) in pool.next_trials() {
            let doubt = self.doubt_until(next_trial, backend);
            if !self.allows(backend) || least_doubt.is_some_and(|least| doubt > least) {
                continue;
            }
            if least_doubt != Some(doubt) {
                (least_doubt, total) = (Some(doubt), 0.0);
            }
            let weight = f64::from(backend.weight) * self.warmth(backend);
            total += weight;
            if self.rng.f64() * total < weight {
                chosen = Some(backend);
            }
        }
        chosen
    }

    fn allows(&self, backend: &WeightedEndpoint) -> bool {
        backend.endpoint.in_flight() < self.settings.max_requests.get()
            && !self.attempts.rules_out(&backend.endpoint)
    }

    fn warmth(&self, backend: &WeightedEndpoint) -> f64 {
        match self.now.saturating_duration_since(backend.serving_since) {
            age if age >= self.settings.slow_start => 1.0,
            age => age.div_duration_f64(self.settings.slow_start).max(COLDEST),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::upstream::Outcome;

    /// Each backend has a weight and an age in seconds at the time returned.
    fn pool(backends: &[(u32, u64)]) -> (Pool, Instant) {
        let now = Instant::now() + Duration::from_secs(100);
        let backend = |(id, (weight, age)): (usize, &(u32, u64))| WeightedEndpoint {
            endpoint: Endpoint::sample(id),
            weight: *weight,
            serving_since: now - Duration::from_secs(*age),
            distance: 0,
            spec: Arc::default(),
        };
        let backends = backends.iter().enumerate().map(backend).collect();
        (
            Pool::new(PoolName::default(), backends, Arc::default()),
            now,
        )
    }

    #[track_caller]
    fn assert_first_gets(share: f64, (pool, now): &(Pool, Instant)) {
        let mut picker = Picker {
            attempts: &Attempts::default(),
            settings: &UpstreamSettings::default(),
            now: *now,
            rng: Rng::with_seed(1),
        };
        let picks = (0..10_000).filter(|_| picker.pick(pool).unwrap().endpoint.key.id == "0");
        let got = picks.count() as f64 / 10_000.0;
        assert!((got - share).abs() < 0.02, "{got}");
    }

    #[test]
    fn idle_backends_are_picked_by_weight_and_warmth() {
        assert_first_gets(0.75, &pool(&[(3, 60), (1, 60)]));
        assert_first_gets(0.75, &pool(&[(3, 0), (1, 0)]));
        assert_first_gets(1.0 / 11.0, &pool(&[(1, 0), (1, 60)]));
        assert_first_gets(1.0 / 3.0, &pool(&[(1, 5), (1, 60)]));
    }

    #[test]
    fn a_backend_is_found_by_its_affinity_token() {
        let (pool, _) = pool(&[(1, 0); 50]);
        for backend in pool.backends() {
            let found = pool.find(backend.endpoint.affinity_token).unwrap();
            assert_eq!(found.endpoint.key, backend.endpoint.key);
        }
        assert!(pool.find(0).is_none());
    }

    #[test]
    fn a_busy_backend_is_picked_only_when_drawn_twice() {
        let pool = pool(&[(1, 60), (1, 60)]);
        let lease = pool.0.backends[0].endpoint.lease_unjudged();
        assert_first_gets(0.25, &pool);
        drop(lease);
        assert_first_gets(0.5, &pool);
    }

    #[test]
    fn an_ejected_backend_is_avoided_unless_all_are() {
        let pool = pool(&[(1, 60), (1, 60)]);
        for (backend, share) in pool.0.backends.iter().zip([0.0, 0.5]) {
            let route = &backend.spec.forwarding;
            let mut lease = backend.endpoint.lease(route, pool.1);
            lease.record_failure(Outcome::Unreachable, route, &pool.0, pool.1);
            drop(lease);
            assert_first_gets(share, &pool);
        }
    }
}
