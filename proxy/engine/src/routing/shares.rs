//! Computes the fraction of a route's traffic that each pool gets.
//!
//! The control plane calls [`shares`] when it builds a route. A route's `pool=` overrides the
//! policy's split, which overrides the live color. Canaries take their percentage from their base
//! pool.

use std::collections::BTreeMap;

use tagway_config::{Percent, Policy, PoolName, PoolRef, Role, Split};

type Weights = BTreeMap<PoolName, f64>;

/// The inputs that decide one route's shares.
pub struct ShareRules<'a> {
    /// The route's `pool=`.
    pub pin: Option<&'a PoolRef>,
    pub policy: &'a Policy,
    /// The base pool that serves when the policy names none.
    pub incumbent: &'a PoolName,
    pub canary_percent: Percent,
    /// The pools that have a healthy instance on this route.
    pub serving: &'a [PoolName],
}

/// Returns fractions that sum to 1, or nothing if the route is pinned to a role that is not set. A
/// share may go to a pool with no healthy instance, and those requests then have nowhere to go.
pub fn shares(rules: &ShareRules<'_>) -> Weights {
    let mut weights = match rules.pin {
        None => rules.unpinned(),
        Some(PoolRef::Pool(pool)) => rules.pinned(pool),
        Some(PoolRef::Role(role)) => match rules.policy.colors.get(role) {
            Some(color) => rules.with_canaries(only(color), Traffic::PinnedToRole),
            None => Weights::new(),
        },
    };
    weights.retain(|_, weight| *weight > 0.0);
    let total: f64 = weights.values().sum();
    weights.values_mut().for_each(|weight| *weight /= total);
    weights
}

/// The kind of route that canaries take their percentage from.
#[derive(Clone, Copy, PartialEq)]
enum Traffic {
    /// The route has no `pool=`, so the split and the uncolored canary apply.
    Unpinned,
    /// Only the canary of the role's own color gets a share.
    PinnedToRole,
}

fn only(pool: &PoolName) -> Weights {
    Weights::from([(pool.clone(), 1.0)])
}

impl ShareRules<'_> {
    fn serves(&self, pool: &PoolName) -> bool {
        self.serving.contains(pool)
    }

    fn is_empty_canary(&self, pool: &PoolName) -> bool {
        pool.is_canary() && !self.serves(pool)
    }

    fn live(&self) -> &PoolName {
        self.policy
            .colors
            .get(&Role::Live)
            .unwrap_or(self.incumbent)
    }

    fn unpinned(&self) -> Weights {
        let weights = match &self.policy.split {
            Some(split) => self.split(split),
            None => only(self.live()),
        };
        self.with_canaries(weights, Traffic::Unpinned)
    }

    /// The weights of a route that is pinned to `pool`. An empty canary pool hands its traffic back
    /// to its base pool, if that has a healthy instance.
    fn pinned(&self, pool: &PoolName) -> Weights {
        if !self.is_empty_canary(pool) {
            return only(pool);
        }
        let base = if pool.has_color() {
            only(&pool.with_canary(false))
        } else {
            self.unpinned()
        };
        if base.keys().any(|pool| self.serves(pool)) {
            base
        } else {
            only(pool)
        }
    }

    /// The weights of the policy's split, with the weight of empty pools moved to the others.
    fn split(&self, split: &Split) -> Weights {
        let mut weights = Weights::new();
        let mut handed_back = 0.0;
        for (pool, weight) in split.weights().iter().filter(|(_, weight)| **weight > 0.0) {
            if !self.is_empty_canary(pool) {
                *weights.entry(pool.clone()).or_default() += weight;
            } else if pool.has_color() {
                *weights.entry(pool.with_canary(false)).or_default() += weight;
            } else {
                handed_back += weight;
            }
        }
        if handed_back > 0.0 && weights.keys().all(PoolName::is_canary) {
            weights.insert(self.live().clone(), std::mem::take(&mut handed_back));
        }
        if weights.keys().any(|pool| self.serves(pool)) {
            weights.retain(|pool, _| self.serves(pool));
        }
        // The uncolored canary has no base of its own, so its weight is spread over all base pools.
        let base_total: f64 = weights
            .iter()
            .filter(|(p, _)| !p.is_canary())
            .map(|(_, w)| w)
            .sum();
        for (_, weight) in weights.iter_mut().filter(|(pool, _)| !pool.is_canary()) {
            *weight += handed_back * *weight / base_total;
        }
        weights
    }

    /// Gives canaries their percentage of each base pool's traffic, unless the split names them.
    fn with_canaries(&self, mut weights: Weights, traffic: Traffic) -> Weights {
        let is_unpinned = traffic == Traffic::Unpinned;
        let split = if is_unpinned {
            self.policy.split.as_ref()
        } else {
            None
        };
        let takes_percentage = |canary: &PoolName| {
            self.serves(canary) && split.is_none_or(|split| !split.weights().contains_key(canary))
        };
        for (base, weight) in weights.clone() {
            if base.is_canary() {
                continue;
            }
            let mut canaries = vec![base.with_canary(true)];
            if is_unpinned && base.has_color() {
                canaries.push(PoolName::default().with_canary(true));
            }
            canaries.retain(takes_percentage);
            let taken = (self.canary_percent.fraction() * canaries.len() as f64).min(1.0);
            weights.insert(base, weight * (1.0 - taken));
            for canary in &canaries {
                *weights.entry(canary.clone()).or_default() +=
                    weight * taken / canaries.len() as f64;
            }
        }
        weights
    }
}

#[cfg(test)]
mod tests {
    use tagway_config::Colors;

    use super::*;

    /// `setup` holds any of `pin:P`, `live:C`, `canary:N` and `POOL=WEIGHT`.
    fn percents(setup: &str, serving: &str) -> String {
        let colors = Colors::default();
        let value = |key| setup.split(' ').find_map(|word| word.strip_prefix(key));
        let split: Vec<_> = setup.split(' ').filter(|word| word.contains('=')).collect();
        let keys = BTreeMap::from([
            (Role::Live.key().into(), value("live:").unwrap_or("").into()),
            (Split::KEY.into(), split.join(" ")),
        ]);
        let serving: Vec<_> = serving
            .split_whitespace()
            .map(|p| colors.pool(p).unwrap())
            .collect();
        let shares = shares(&ShareRules {
            pin: value("pin:")
                .map(|pin| colors.pool_or_role(pin).unwrap())
                .as_ref(),
            policy: &Policy::read(&keys, &Policy::default(), &colors).0,
            incumbent: &PoolName::default(),
            canary_percent: value("canary:").unwrap_or("0").parse().unwrap(),
            serving: &serving,
        });
        let shares = shares
            .iter()
            .map(|(pool, share)| format!("{pool}={:.0}", share * 100.0));
        shares.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_pin_beats_a_split_which_beats_the_live_color() {
        let serving = "stable blue green yellow";
        assert_eq!(percents("", serving), "stable=100");
        assert_eq!(percents("live:blue", serving), "blue=100");
        assert_eq!(
            percents("live:blue green=3 yellow=1", serving),
            "green=75 yellow=25"
        );
        assert_eq!(percents("live:blue green=1 pin:live", serving), "blue=100");
        assert_eq!(
            percents("live:blue green=1 pin:yellow", serving),
            "yellow=100"
        );
        assert_eq!(percents("live:blue pin:stage", serving), "");
    }

    #[test]
    fn canaries_get_only_what_is_asked_and_it_never_compounds() {
        assert_eq!(percents("", "stable canary"), "stable=100");
        assert_eq!(
            percents("canary:10", "stable canary"),
            "stable=90 canary=10"
        );
        assert_eq!(percents("canary:10", "canary"), "stable=90 canary=10");
        assert_eq!(
            percents("canary:10 stable=75 canary=25", "stable canary"),
            "stable=75 canary=25"
        );
        assert_eq!(
            percents("canary:10 stable=1 canary=0", "stable canary"),
            "stable=100"
        );
        assert_eq!(
            percents("canary:10 pin:stable", "stable canary"),
            "stable=100"
        );
        assert_eq!(
            percents("canary:10 live:blue", "blue canary green-canary"),
            "canary=10 blue=90"
        );
        assert_eq!(
            percents("canary:10 blue=80 green=20", "blue green green-canary"),
            "blue=80 green=18 green-canary=2"
        );
    }

    #[test]
    fn an_empty_canary_hands_its_share_back_to_its_base() {
        assert_eq!(percents("canary:10", "stable"), "stable=100");
        assert_eq!(percents("stable=0 canary=100", "stable"), "stable=100");
        assert_eq!(percents("pin:canary", "stable"), "stable=100");
        assert_eq!(
            percents("blue=50 green=40 green-canary=10", "blue green"),
            "blue=50 green=50"
        );
        assert_eq!(
            percents("blue=60 green=20 canary=20", "blue green"),
            "blue=75 green=25"
        );
    }

    #[test]
    fn traffic_never_falls_over_to_a_color_with_no_weight() {
        assert_eq!(
            percents("blue=50 green=30 yellow=20", "green yellow"),
            "green=60 yellow=40"
        );
        assert_eq!(percents("live:green blue=100 green=0", "green"), "blue=100");
        assert_eq!(percents("live:blue", "green stable"), "blue=100");
    }
}
