//! Consul's health checks, and digests of them that show which services have changed.
//!
//! When some services have no watch, the follower watches the list of all checks. A service whose
//! digest there differs from its [`CheckFingerprint`] is fetched again.

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::api::or_default;
use crate::model::{FailingCheck, Health, OwnChecks};

/// The checks, by node and id, that have been seen with a result.
pub(super) type ChecksWithResults = HashSet<(String, String)>;

/// A health check and its last result, as Consul sends it.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Check {
    #[serde(deserialize_with = "or_default")]
    node: String,
    #[serde(rename = "CheckID", deserialize_with = "or_default")]
    id: String,
    #[serde(deserialize_with = "or_default")]
    name: String,
    #[serde(deserialize_with = "or_default")]
    status: String,
    /// For maintenance, the reason that the operator gave.
    #[serde(deserialize_with = "or_default")]
    notes: String,
    #[serde(deserialize_with = "or_default")]
    output: String,
    /// Empty for a node's own check.
    #[serde(deserialize_with = "or_default")]
    service_name: String,
    #[serde(deserialize_with = "or_default")]
    service_tags: Vec<String>,
}

impl Check {
    pub fn health(&self) -> Health {
        let maintenance =
            self.id == "_node_maintenance" || self.id.starts_with("_service_maintenance:");
        if maintenance {
            return Health::Maintenance;
        }
        match self.status.as_str() {
            "passing" => Health::Passing,
            "warning" => Health::Warning,
            "maintenance" => Health::Maintenance,
            _ => Health::Critical,
        }
    }

    /// Whether the check is critical with no output, as every check is until it first runs.
    pub fn is_blank(&self) -> bool {
        self.health() == Health::Critical && self.output.is_empty()
    }

    pub fn key(&self) -> (String, String) {
        (self.node.clone(), self.id.clone())
    }

    fn digest(&self) -> u64 {
        let fields = [&self.node, &self.id, &self.status].into_iter();
        // A first run that fails changes only the output.
        fields
            .chain(&self.service_tags)
            .fold(self.is_blank().into(), |digest, field| {
                xxh3_64_with_seed(field.as_bytes(), digest)
            })
    }
}

/// Sums up an instance's own checks.
pub(super) fn own_checks(checks: &[Check]) -> OwnChecks {
    match own_health(checks) {
        Some((Health::Passing, _)) => OwnChecks::OnePasses,
        _ if checks.iter().all(|check| check.service_name.is_empty()) => OwnChecks::Absent,
        _ => OwnChecks::NonePasses,
    }
}

/// The best and the worst of an instance's own checks. `None` if it has none, is in maintenance, or
/// its agent is dead. Its node's other checks do not count.
pub(super) fn own_health(checks: &[Check]) -> Option<(Health, Health)> {
    let excludes = |check: &Check| match check.health() {
        Health::Maintenance => true,
        health => health == Health::Critical && check.id == "serfHealth",
    };
    if checks.iter().any(excludes) {
        return None;
    }
    let own = checks.iter().filter(|check| !check.service_name.is_empty());
    let healths = own.map(Check::health);
    healths.clone().min().zip(healths.max())
}

/// The worst check that does not pass. Among equals, a node's check comes first, since a dead node
/// explains the rest, and a check that has yet to run comes last.
pub(super) fn failing_check(checks: &[Check]) -> Option<FailingCheck> {
    let failing = checks.iter().filter(|it| it.health() != Health::Passing);
    let worst = failing.max_by_key(|&check| {
        let is_of_node = check.service_name.is_empty();
        (check.health(), !check.is_blank(), is_of_node, &check.id)
    })?;
    let name = if worst.name.is_empty() {
        &worst.id
    } else {
        &worst.name
    };
    let output = if worst.health() == Health::Maintenance && !worst.notes.is_empty() {
        &worst.notes
    } else {
        &worst.output
    };
    Some(FailingCheck::new(name, output))
}

/// A digest of the checks' ids, in any order.
pub(super) fn check_ids(checks: &[Check]) -> u64 {
    let digest = |check: &Check| xxh3_64_with_seed(check.id.as_bytes(), 0);
    checks.iter().map(digest).fold(0, u64::wrapping_add)
}

/// The checks that a service had when it was last read. Digests add up, so order does not matter.
#[derive(Debug, Default)]
pub(super) struct CheckFingerprint {
    /// The node of each instance, in lower case.
    nodes: Vec<String>,
    pub digest: u64,
}

impl CheckFingerprint {
    pub fn add_instance(&mut self, node: &str, checks: &[Check]) {
        self.nodes.push(node.to_lowercase());
        self.digest = checks
            .iter()
            .map(Check::digest)
            .fold(self.digest, u64::wrapping_add);
    }
}

/// Every check in the datacenter, digested by service and by node, with names in lower case.
#[derive(Debug, Default)]
pub(super) struct AllChecks {
    services: HashMap<String, u64>,
    nodes: HashMap<String, u64>,
}

impl AllChecks {
    /// Whether the service's checks are still those that `fingerprint` was made from.
    pub fn agree_with(&self, service: &str, fingerprint: &CheckFingerprint) -> bool {
        let of_nodes = fingerprint
            .nodes
            .iter()
            .filter_map(|node| self.nodes.get(node));
        let digests = of_nodes.chain(self.services.get(service));
        digests.copied().fold(0, u64::wrapping_add) == fingerprint.digest
    }

    fn add(&mut self, check: &Check) {
        let sum = match check.service_name.as_str() {
            "" => self.nodes.entry(check.node.to_lowercase()).or_default(),
            name => self.services.entry(name.to_lowercase()).or_default(),
        };
        *sum = sum.wrapping_add(check.digest());
    }
}

/// The list runs to megabytes, so each check is dropped as soon as it is digested.
impl<'de> Deserialize<'de> for AllChecks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for AllChecks {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of checks")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut checks: A) -> Result<Self, A::Error> {
        while let Some(check) = checks.next_element()? {
            self.add(&check);
        }
        Ok(self)
    }
}
