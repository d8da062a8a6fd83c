//! What DNS says of an instance that comes from an SRV record.
//!
//! Saved catalogs store it through serde, so its field names are a stored format.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The SRV record behind an instance, with its target's addresses.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SrvRecord {
    /// The name that was looked up.
    pub name: String,
    pub priority: u16,
    /// How many different priorities of this name are lower than the record's.
    pub tier: usize,
    pub weight: u16,
    /// The first address identifies the instance.
    pub(crate) ips: Vec<IpAddr>,
}
