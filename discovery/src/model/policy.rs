//! A service's traffic policy as it is stored: plain keys and values.
//!
//! Consul KV, Nomad Variables and `policy.toml` all hold these keys. The feed's consumer parses the
//! values.

use std::collections::BTreeMap;

use tagway_config::Maintenance;

/// The policy keys of the first release. Later releases store more.
pub const POLICY_KEYS: [&str; 6] = [
    "color-live-pool",
    "color-last-pool",
    "color-stage-pool",
    "split",
    "drain",
    "rollout",
];

/// The keys under `<prefix><service>/` that hold policy. Stores ignore all others. The order is part
/// of the replicas' digest, so a new key goes last.
pub(crate) const STORED_KEYS: [&str; 7] = {
    let [live, last, stage, split, drain, rollout] = POLICY_KEYS;
    [live, last, stage, split, drain, rollout, Maintenance::KEY]
};

/// A service's policy, by key. Empty when it has none.
pub type PolicyKeys = BTreeMap<String, String>;

/// Why a service's policy was not changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The caller's edit declined to make the change.
    #[error("{0}")]
    Refused(String),
    /// The store could not be read or written, or other writers kept winning.
    #[error("{0}")]
    Store(String),
}

impl WriteError {
    /// The error for a write that lost the check-and-set race on every attempt.
    pub(crate) fn kept_changing(service: &str) -> Self {
        Self::Store(format!(
            "the policy of {service} kept changing while it was being written; try again"
        ))
    }
}

#[cfg(test)]
mod tests {
    use tagway_config::Policy;

    use super::*;

    #[test]
    fn a_read_by_the_starts_of_keys_misses_none() {
        for key in STORED_KEYS {
            assert!(
                Policy::ALL_KEY_STARTS.iter().any(|it| key.starts_with(it)),
                "{key}"
            );
        }
    }
}
