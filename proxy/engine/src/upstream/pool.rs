//! Load balancing within one pool.
//!
//! A [`Pool`] lists the endpoints that can serve one route. A [`Picker`] draws two of them by
//! weight and takes the less loaded one (power of two choices). It avoids ejected endpoints,
//! prefers the nearest datacenter, and ramps new endpoints up (slow start).

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use fastrand::Rng;
use tagway_config::{PoolName, RouteSpec, UpstreamSettings};

use super::{Attempts, Endpoint};
use crate::telemetry::{CohortStats, Counters};

/// A new instance starts at this fraction of its weight.
const MIN_SLOW_START_FACTOR: f64 = 0.1;

/// An endpoint as a member of one pool on one route.
#[derive(Debug, Clone)]
pub struct WeightedEndpoint {
    pub endpoint: Arc<Endpoint>,
    /// Always above zero.
    pub weight: u32,
    /// When slow start began.
    pub serving_since: Instant,
    /// The distance of the endpoint's datacenter. Within a pool, the nearest endpoints are at zero.
    pub distance: usize,
    /// The route as this instance declares it.
    pub spec: Arc<RouteSpec>,
}

impl WeightedEndpoint {
    /// When the next trial is due, if the endpoint is ejected for a failed connect.
    fn next_connect_trial(&self) -> Option<Instant> {
        let reachability = &self.endpoint.ejection.reachability;
        reachability.next_trial(&self.spec.forwarding)
    }

    fn is_reachable(&self) -> bool {
        self.next_connect_trial().is_none()
    }
}

/// The endpoints of one pool that can serve one route.
#[derive(Debug, Clone)]
pub struct Pool {
    pub name: PoolName,
    pub counters: Arc<Counters>,
    /// Where attempts are counted, if a rollout compares this pool on this route.
    pub cohort: Option<Arc<CohortStats>>,
    endpoints: Vec<WeightedEndpoint>,
    /// The cumulative weights of the nearest endpoints, which come first in the list.
    running_totals: Vec<u64>,
    /// The endpoints' positions, sorted by affinity token. Built on first use, since few pools need
    /// it.
    by_token: OnceLock<Box<[usize]>>,
}

impl Pool {
    pub fn new(
        name: PoolName,
        mut endpoints: Vec<WeightedEndpoint>,
        counters: Arc<Counters>,
    ) -> Self {
        endpoints.sort_by_key(|candidate| candidate.distance);
        let least = endpoints.first().map_or(0, |nearest| nearest.distance);
        for candidate in &mut endpoints {
            candidate.distance -= least;
        }
        let nearest = endpoints
            .iter()
            .take_while(|candidate| candidate.distance == 0);
        let add = |total: &mut u64, candidate: &WeightedEndpoint| {
            *total += u64::from(candidate.weight);
            Some(*total)
        };
        Self {
            name,
            counters,
            cohort: None,
            running_totals: nearest.scan(0, add).collect(),
            by_token: OnceLock::new(),
            endpoints,
        }
    }

    pub fn endpoints(&self) -> &[WeightedEndpoint] {
        &self.endpoints
    }

    /// The endpoint with this affinity token.
    pub fn find(&self, affinity_token: u64) -> Option<&WeightedEndpoint> {
        let token_at = |position: &usize| self.endpoints[*position].endpoint.affinity_token;
        let positions = self.by_token.get_or_init(|| {
            let mut positions: Box<[_]> = (0..self.endpoints.len()).collect();
            positions.sort_by_key(token_at);
            positions
        });
        let found = positions.binary_search_by_key(&affinity_token, token_at);
        Some(&self.endpoints[positions[found.ok()?]])
    }

    pub fn is_empty(&self) -> bool {
        self.endpoints.is_empty()
    }

    /// Whether `candidate` is ejected from this pool.
    pub fn ejects(&self, candidate: &WeightedEndpoint) -> bool {
        self.next_trial(candidate).is_some()
    }

    /// The other reachable endpoints at the same distance, which outlier detection compares with
    /// `endpoint`.
    pub(super) fn peers_of(
        &self,
        endpoint: &Arc<Endpoint>,
    ) -> impl Iterator<Item = &WeightedEndpoint> {
        let is_own = move |candidate: &WeightedEndpoint| Arc::ptr_eq(&candidate.endpoint, endpoint);
        self.tiers()
            .filter(move |tier| tier.iter().any(is_own))
            .flatten()
            .filter(move |candidate| !is_own(candidate) && candidate.is_reachable())
    }

    /// The endpoints, grouped by distance.
    fn tiers(&self) -> impl Iterator<Item = &[WeightedEndpoint]> {
        self.endpoints.chunk_by(|a, b| a.distance == b.distance)
    }

    /// When the next trial of `candidate` is due. `None` if it is not ejected from this pool.
    fn next_trial(&self, candidate: &WeightedEndpoint) -> Option<Instant> {
        if !candidate.endpoint.ejection.outlier.is_ejected() {
            return candidate.next_connect_trial();
        }
        let mut trials = self.next_trials();
        trials.find(|(other, _)| std::ptr::eq(*other, candidate))?.1
    }

    /// Each endpoint, with the time of its next trial if it is ejected from this pool.
    ///
    /// At most half of a tier's reachable endpoints count as outliers, so bad responses never send
    /// traffic to another tier. The cap is applied again here because an outlier may have been
    /// ejected on another route, or before its peers left.
    fn next_trials(&self) -> impl Iterator<Item = (&WeightedEndpoint, Option<Instant>)> {
        self.tiers().flat_map(|tier| {
            let mut allowance = tier.iter().filter(|it| it.is_reachable()).count() / 2;
            tier.iter().map(move |candidate| {
                let mut next_trial = candidate.next_connect_trial();
                // Bad HTTP responses say nothing about the instance's UDP port.
                if next_trial.is_none() && allowance > 0 && !candidate.spec.forwarding.udp {
                    next_trial = candidate.endpoint.ejection.outlier.next_trial();
                    allowance -= usize::from(next_trial.is_some());
                }
                (candidate, next_trial)
            })
        })
    }
}

/// The sort key for endpoints. The lowest wins, and the fields are compared in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Penalty {
    ejected: bool,
    /// A connection to this endpoint broke during an earlier attempt of this request.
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
    /// Picks the less loaded of two endpoints that are drawn at random by weight.
    pub fn pick<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let first = self.draw(pool)?;
        let second = self.draw(pool).unwrap_or(first);
        // Compare requests per unit of weight, cross-multiplied to avoid a division.
        let load = |of: &WeightedEndpoint, other: &WeightedEndpoint| {
            of.endpoint.in_flight() as u64 * u64::from(other.weight)
        };
        Some(if load(second, first) < load(first, second) {
            second
        } else {
            first
        })
    }

    /// Ranks an endpoint. Ejection only ranks it lower, so a pool whose endpoints are all ejected
    /// is still used.
    pub fn penalty(&self, pool: &Pool, candidate: &WeightedEndpoint) -> Penalty {
        self.penalty_given(pool.next_trial(candidate), candidate)
    }

    fn penalty_given(&self, next_trial: Option<Instant>, candidate: &WeightedEndpoint) -> Penalty {
        Penalty {
            // A retry is never used as a trial.
            ejected: next_trial.is_some_and(|due| self.attempts.is_retry() || self.now < due),
            broke_this_request: self.attempts.broke_on(&candidate.endpoint),
            distance: candidate.distance,
        }
    }

    /// Draws one endpoint by weight. This is a binary search, unless it hits an endpoint that is
    /// penalized, full or in slow start.
    fn draw<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let point = self.rng.u64(..*pool.running_totals.last()?);
        let drawn = &pool.endpoints[pool.running_totals.partition_point(|total| *total <= point)];
        if self.allows(drawn)
            && self.penalty(pool, drawn) == Penalty::default()
            && self.rng.f64() < self.slow_start_factor(drawn)
        {
            return Some(drawn);
        }
        self.scan(pool)
    }

    /// Draws by weight among the endpoints with the lowest penalty, in one pass over the pool. The
    /// odds are the same as for `draw`.
    fn scan<'p>(&mut self, pool: &'p Pool) -> Option<&'p WeightedEndpoint> {
        let mut chosen = None;
        let mut least_penalty = None;
        let mut total = 0.0;
        for (candidate, next_trial) in pool.next_trials() {
            let penalty = self.penalty_given(next_trial, candidate);
            if !self.allows(candidate) || least_penalty.is_some_and(|least| penalty > least) {
                continue;
            }
            if least_penalty != Some(penalty) {
                least_penalty = Some(penalty);
                total = 0.0;
            }
            let weight = f64::from(candidate.weight) * self.slow_start_factor(candidate);
            total += weight;
            if self.rng.f64() * total < weight {
                chosen = Some(candidate);
            }
        }
        chosen
    }

    /// Whether the endpoint is below `max_requests`, and this request has not failed to connect to
    /// it.
    fn allows(&self, candidate: &WeightedEndpoint) -> bool {
        candidate.endpoint.in_flight() < self.settings.max_requests.get()
            && !self.attempts.could_not_reach(&candidate.endpoint)
    }

    /// The fraction of its weight that an endpoint gets, which grows with its age.
    fn slow_start_factor(&self, candidate: &WeightedEndpoint) -> f64 {
        let age = self.now.saturating_duration_since(candidate.serving_since);
        if age >= self.settings.slow_start {
            return 1.0;
        }
        age.div_duration_f64(self.settings.slow_start)
            .max(MIN_SLOW_START_FACTOR)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::upstream::Outcome;

    /// Each endpoint is given as its weight, and its age in seconds at the time returned.
    fn pool(endpoints: &[(u32, u64)]) -> (Pool, Instant) {
        let now = Instant::now() + Duration::from_secs(100);
        let candidate = |(id, (weight, age)): (usize, &(u32, u64))| WeightedEndpoint {
            endpoint: Endpoint::sample(id),
            weight: *weight,
            serving_since: now - Duration::from_secs(*age),
            distance: 0,
            spec: Arc::default(),
        };
        let endpoints = endpoints.iter().enumerate().map(candidate).collect();
        (
            Pool::new(PoolName::default(), endpoints, Arc::default()),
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
    fn idle_endpoints_are_picked_by_weight_and_slow_start() {
        assert_first_gets(0.75, &pool(&[(3, 60), (1, 60)]));
        assert_first_gets(0.75, &pool(&[(3, 0), (1, 0)]));
        assert_first_gets(1.0 / 11.0, &pool(&[(1, 0), (1, 60)]));
        assert_first_gets(1.0 / 3.0, &pool(&[(1, 5), (1, 60)]));
    }

    #[test]
    fn an_endpoint_is_found_by_its_affinity_token() {
        let (pool, _) = pool(&[(1, 0); 50]);
        for candidate in pool.endpoints() {
            let found = pool.find(candidate.endpoint.affinity_token).unwrap();
            assert_eq!(found.endpoint.key, candidate.endpoint.key);
        }
        assert!(pool.find(0).is_none());
    }

    #[test]
    fn a_busy_endpoint_is_picked_only_when_drawn_twice() {
        let pool = pool(&[(1, 60), (1, 60)]);
        let lease = pool.0.endpoints[0].endpoint.lease_without_ejection();
        assert_first_gets(0.25, &pool);
        drop(lease);
        assert_first_gets(0.5, &pool);
    }

    #[test]
    fn an_ejected_endpoint_is_avoided_unless_all_are() {
        let pool = pool(&[(1, 60), (1, 60)]);
        for (candidate, share) in pool.0.endpoints.iter().zip([0.0, 0.5]) {
            let route = &candidate.spec.forwarding;
            let mut lease = candidate.endpoint.lease(route, pool.1);
            lease.record_failure(Outcome::Unreachable, route, &pool.0, pool.1);
            drop(lease);
            assert_first_gets(share, &pool);
        }
    }
}
