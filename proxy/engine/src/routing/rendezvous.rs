//! Weighted rendezvous hashing, which makes both the random and the sticky choices of service and
//! pool.
//!
//! Each option gets a score from the request's [`HashKey`] and its own [`HashSeed`], divided by its
//! weight, and the lowest score wins. Raising an option's weight only lowers its scores, so none of
//! its users move away.

use std::net::IpAddr;

use tagway_config::Sticky;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Request;
use crate::headers::cookie;

/// The input to a request's choices. It is drawn once, so that a request that waits or retries gets
/// no second chance at a canary.
#[derive(Debug, Clone, Copy)]
pub struct HashKey(pub u64);

/// The hash of an option's name. The hash function is fixed, so all replicas and releases agree.
#[derive(Debug, Clone, Copy)]
pub struct HashSeed(u64);

impl HashSeed {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

impl HashKey {
    /// The hash of the request's sticky value if it has one, or else this key.
    pub fn or_sticky(self, sticky: Option<&Sticky>, request: &Request<'_>) -> Self {
        let hash = |value: &[u8]| {
            if value.is_empty() {
                self
            } else {
                Self(xxh3_64(value))
            }
        };
        match sticky {
            None => self,
            Some(Sticky::Cookie(name)) => cookie(request.headers, name).map_or(self, hash),
            Some(Sticky::Header(name)) => request.headers.get(name).map_or(self, hash),
            Some(Sticky::Ip) => match request.client {
                IpAddr::V4(ip) => hash(&ip.octets()),
                IpAddr::V6(ip) => hash(&ip.octets()),
            },
        }
    }

    /// Picks one option. Each comes with its seed and a weight above zero.
    pub fn choose<T>(self, options: impl Iterator<Item = (T, HashSeed, f64)>) -> Option<T> {
        let score = |(_, seed, weight): &(T, HashSeed, f64)| {
            let hash = xxh3_64_with_seed(&self.0.to_le_bytes(), seed.0);
            let uniform = ((hash >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
            -uniform.ln() / weight
        };
        let lowest = options.min_by(|a, b| score(a).total_cmp(&score(b)));
        lowest.map(|(option, ..)| option)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn choose(hash_key: u64, weights: &[f64]) -> usize {
        let names = ["blue", "green", "yellow", "canary"];
        let options = weights
            .iter()
            .enumerate()
            .map(|(i, w)| (i, HashSeed::of(names[i]), *w));
        HashKey(hash_key).choose(options).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn shares_hold(weights in prop::collection::vec(1.0..100.0, 1..=4)) {
            let mut counts = vec![0.0; weights.len()];
            (0..4000).for_each(|hash_key| counts[choose(hash_key, &weights)] += 1.0 / 4000.0);
            let total: f64 = weights.iter().sum();
            for (count, weight) in counts.iter().zip(&weights) {
                prop_assert!((count - weight / total).abs() < 0.03);
            }
        }

        #[test]
        fn raising_a_share_moves_users_only_into_it(
            weights in prop::collection::vec(1.0..100.0, 2..=4),
            raised: prop::sample::Index,
            by in 0.1..200.0,
        ) {
            let (raised, mut after) = (raised.index(weights.len()), weights.clone());
            after[raised] += by;
            for user in 0..500 {
                let now = choose(user, &after);
                prop_assert!(now == choose(user, &weights) || now == raised);
            }
        }
    }
}
