//! A service's traffic policy: the roles of its colors, its split, its drained instances, its
//! rollout and its maintenance mode.
//!
//! The policy is stored as text keys in Consul KV, a Nomad Variable or a local file, and people may
//! edit them. A key with an invalid value keeps its last good one, so that a typo moves no traffic.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::text::split_words;
use crate::{Colors, Drained, Maintenance, Percent, PoolName, Role, Rollout};

const MAX_VALUE_LEN: usize = 1024;

/// A service's traffic policy, which all replicas share.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Policy {
    /// The pool that holds each role.
    pub colors: BTreeMap<Role, PoolName>,
    /// The weights that an operator has set for pools.
    pub split: Option<Split>,
    pub drained: Drained,
    /// The latest rollout, which may have ended.
    pub rollout: Option<Rollout>,
    /// Set while the service is in maintenance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maintenance: Option<Maintenance>,
}

impl Policy {
    /// The starts of the keys of the first release. [`Self::ALL_KEY_STARTS`] has the later ones too.
    pub const KEY_STARTS: [&str; 4] = ["color-", Split::KEY, Drained::KEY, Rollout::KEY];
    /// Every stored key begins with one of these.
    pub const ALL_KEY_STARTS: &[&str] = &[
        "color-",
        Split::KEY,
        Drained::KEY,
        Rollout::KEY,
        Maintenance::KEY,
    ];

    /// Parses the stored keys, and returns the policy with any errors. A key that cannot be parsed
    /// keeps its `previous` value.
    pub fn read(
        keys: &BTreeMap<String, String>,
        previous: &Self,
        colors: &Colors,
    ) -> (Self, Vec<String>) {
        let mut errors = Vec::new();
        let mut policy = Self::default();
        for role in Role::ALL {
            let pool = read_key(keys, role.key(), |text| colors.base_pool(text));
            let pool = pool.unwrap_or_else(|error| {
                errors.push(error);
                previous.colors.get(&role).cloned()
            });
            policy.colors.extend(pool.map(|pool| (role, pool)));
        }
        let split = read_key(keys, Split::KEY, |text| Split::parse(text, colors));
        policy.split = split.unwrap_or_else(|error| {
            errors.push(error);
            previous.split.clone()
        });
        let drained = read_key(keys, Drained::KEY, |text| Ok(Drained::parse(text)));
        policy.drained = drained
            .map(Option::unwrap_or_default)
            .unwrap_or_else(|error| {
                errors.push(error);
                previous.drained.clone()
            });
        policy.rollout = read_key(keys, Rollout::KEY, Rollout::parse).unwrap_or_else(|error| {
            errors.push(error);
            previous.rollout.clone()
        });
        let maintenance = read_key(keys, Maintenance::KEY, Maintenance::parse);
        policy.maintenance = maintenance.map(Option::flatten).unwrap_or_else(|error| {
            errors.push(error);
            previous.maintenance.clone()
        });
        (policy, errors)
    }

    /// Rotates the roles: stage becomes live, live becomes last, and last becomes stage. Writes the
    /// result to `keys`, which must hold this policy, removes the split, and returns the new live
    /// pool.
    ///
    /// Without a third color, the old live color becomes both last and stage, so that two colors
    /// alternate.
    pub fn promote(&self, keys: &mut BTreeMap<String, String>) -> Result<PoolName, String> {
        let [live, last, stage] = Role::ALL.map(|role| self.colors.get(&role));
        let promoted =
            stage.ok_or("no stage color is set; set one with `tagway colors --stage`")?;
        if stage == live {
            return Err(format!(
                "the stage color {promoted} is live already; set another with `tagway colors --stage`"
            ));
        }
        let next_stage = last.filter(|last| *last != promoted).or(live);
        for (role, pool) in Role::ALL.into_iter().zip([stage, live, next_stage]) {
            keys.remove(role.key());
            keys.extend(pool.map(|pool| (role.key().into(), pool.to_string())));
        }
        keys.remove(Split::KEY);
        Ok(promoted.clone())
    }
}

/// Parses one key. Returns `None` if it is missing or blank.
fn read_key<T>(
    keys: &BTreeMap<String, String>,
    key: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let blank = |c: char| c.is_whitespace() || c == '"' || c == '\u{feff}';
    let limit = match key {
        Drained::KEY => Drained::MAX_LEN,
        Rollout::KEY => Rollout::MAX_LEN,
        Maintenance::KEY => Maintenance::MAX_LEN,
        _ => MAX_VALUE_LEN,
    };
    let parsed = match keys.get(key).map_or("", |value| value.trim_matches(blank)) {
        "" => return Ok(None),
        value if value.len() > limit => Err(format!("longer than {limit} bytes")),
        value => parse(value),
    };
    parsed
        .map(Some)
        .map_err(|cause| format!("{key} keeps its last good value: {cause}"))
}

/// Relative weights of pools, at least one of them above zero.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Split(BTreeMap<PoolName, f64>);

impl Split {
    /// The policy key that stores the split.
    pub const KEY: &str = "split";

    /// Reads `blue=90 green=10`.
    fn parse(text: &str, colors: &Colors) -> Result<Self, String> {
        let pair = |word: &String| {
            word.split_once('=')
                .and_then(|(pool, weight)| {
                    Some((pool.to_owned(), weight.trim_end_matches('%').parse().ok()?))
                })
                .ok_or_else(|| format!("{word:?} is not POOL=WEIGHT, as in blue=90 green=10"))
        };
        let words = split_words(&text.replace([',', ';'], " "))?;
        Self::new(
            words.iter().map(pair).collect::<Result<Vec<_>, _>>()?,
            colors,
        )
    }

    /// Builds a split from pool names and weights, and validates both.
    pub fn new(
        pairs: impl IntoIterator<Item = (String, f64)>,
        colors: &Colors,
    ) -> Result<Self, String> {
        let mut weights = BTreeMap::new();
        for (pool, weight) in pairs {
            if !(0.0..=1e6).contains(&weight) {
                return Err(format!("{weight} is not a weight from 0 to 1000000"));
            }
            if weights.insert(colors.pool(&pool)?, weight).is_some() {
                return Err(format!("the pool {pool:?} is named twice"));
            }
        }
        if weights.values().all(|weight| *weight == 0.0) {
            return Err("a split needs a pool with a weight above 0".into());
        }
        Ok(Self(weights))
    }

    /// Builds a split that gives `share` to `pool`, and the rest to `other`.
    pub fn giving(pool: &PoolName, share: Percent, other: &PoolName) -> Self {
        let share = share.number();
        Self([(pool.clone(), share), (other.clone(), 100.0 - share)].into())
    }

    /// Returns the split without its canary pools, or `None` if no other pool has weight.
    pub fn without_canaries(&self) -> Option<Self> {
        let mut weights = self.0.clone();
        weights.retain(|pool, weight| !pool.is_canary() && *weight > 0.0);
        (!weights.is_empty()).then_some(Self(weights))
    }

    pub fn weights(&self) -> &BTreeMap<PoolName, f64> {
        &self.0
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self
            .0
            .iter()
            .map(|(pool, weight)| format!("{pool}={weight}"));
        f.write_str(&pairs.collect::<Vec<_>>().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)], previous: &Policy) -> (Policy, Vec<String>) {
        let keys = pairs.iter().map(|(k, v)| (k.to_string(), v.to_string()));
        Policy::read(&keys.collect(), previous, &Colors::default())
    }

    #[test]
    fn values_as_people_type_them_read_like_clean_ones() {
        let none = Policy::default();
        let clean = read(
            &[("color-live-pool", "blue"), ("split", "blue=90 green=10")],
            &none,
        );
        for split in [
            "Blue = 90\r\nGREEN=10\n",
            "green=10%, blue=90%",
            "\u{feff}blue=90,green=10",
        ] {
            assert_eq!(
                read(
                    &[("color-live-pool", " \"Blue\"\r\n"), ("split", split)],
                    &none
                ),
                clean
            );
        }
        assert_eq!(clean.0.split.unwrap().to_string(), "blue=90 green=10");
    }

    #[test]
    fn a_bad_value_keeps_the_last_good_one_and_a_missing_one_does_not() {
        let good = [("color-live-pool", "blue"), ("split", "blue=1")];
        let (before, _) = read(&good, &Policy::default());
        let (after, errors) = read(&[("color-live-pool", "gren")], &before);
        assert_eq!(after.colors, before.colors);
        assert_eq!(after.split, None);
        assert!(errors[0].contains("did you mean `green`"), "{errors:?}");
    }

    #[test]
    fn bad_splits_name_their_cause() {
        for (text, cause) in [
            ("blue", "POOL=WEIGHT"),
            ("blue=-1", "not a weight"),
            ("blue=NaN", "not a weight"),
            ("blue=0 green=0", "above 0"),
            ("blue=1 Blue=2", "twice"),
            ("red=1", "unknown pool"),
        ] {
            let error = Split::parse(text, &Colors::default()).unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
