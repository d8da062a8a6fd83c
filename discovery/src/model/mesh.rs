//! How an instance is reached through Consul Connect's mesh.
//!
//! Saved catalogs store a [`MeshPort`] through serde, so its field names are a stored format.

use serde::{Deserialize, Serialize};
use tagway_config::Address;

use super::failing_check::FailingCheck;
use super::instance::Health;

/// The port at which an instance takes mutual TLS: its sidecar's, or its own if it is native.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MeshPort {
    pub address: Address,
    /// The service that the certificate must name, in its exact letter case.
    pub service: String,
    /// The sidecar's health. The instance's own counts too.
    pub health: Health,
    pub failing_check: Option<FailingCheck>,
    /// The instance has no port of its own, so its address is the sidecar's.
    pub is_only_port: bool,
}

impl MeshPort {
    /// A port that passes its checks.
    pub fn new(service: &str, address: Address) -> Self {
        Self {
            address,
            service: service.to_owned(),
            health: Health::Passing,
            failing_check: None,
            is_only_port: false,
        }
    }
}
