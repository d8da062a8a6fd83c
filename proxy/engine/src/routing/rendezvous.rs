//! Weighted rendezvous hashing: one mechanism for random and for sticky choices.
//!
//! Each option draws a time from the ticket and its own name, scaled by its weight, and the
//! earliest wins. Raising one option's weight only makes its times earlier, so it loses nobody.

use tagway_config::Sticky;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Request;
use crate::headers::cookie;

/// Drawn once for a request, so that waiting or retrying is no second chance at a canary.
#[derive(Debug, Clone, Copy)]
pub struct HashKey(pub u64);

/// An option's name, hashed. The hash is fixed, so replicas and releases agree.
#[derive(Debug, Clone, Copy)]
pub struct HashSeed(u64);

impl HashSeed {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

impl HashKey {
    /// The user's own ticket if the request has the sticky key, else this one.
    pub fn for_user(self, sticky: Option<&Sticky>, request: &Request<'_>) -> Self {
        let hash = |key: &[u8]| (!key.is_empty()).then(|| xxh3_64(key));
        let user = sticky.and_then(|sticky| match (sticky, request.client) {
            (Sticky::Cookie(name), _) => hash(cookie(request.headers, name)?),
            (Sticky::Header(name), _) => hash(request.headers.get(name)?),
            (Sticky::Ip, std::net::IpAddr::V4(ip)) => hash(&ip.octets()),
            (Sticky::Ip, std::net::IpAddr::V6(ip)) => hash(&ip.octets()),
        });
        user.map_or(self, Self)
    }

    /// Each option comes with its salt and a weight above zero.
    pub fn choose<T>(self, options: impl Iterator<Item = (T, HashSeed, f64)>) -> Option<T> {
        let time = |(_, seed, weight): &(T, HashSeed, f64)| {
            let hash = xxh3_64_with_seed(&self.0.to_le_bytes(), seed.0);
            let uniform = ((hash >> 12) as f64 + 0.5) / (1u64 << 52) as f64;
            -uniform.ln() / weight
        };
        let earliest = options.min_by(|a, b| time(a).total_cmp(&time(b)));
        earliest.map(|(option, ..)| option)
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
