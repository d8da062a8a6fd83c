//! Certificates from an ACME authority, which replicas order once and share.
//!
//! The [`manager`] keeps the [`stock`] of each [`host`] in step with the shared store. The replica
//! with the lock places an [`order`], and any replica answers its [`challenge`].

mod authority;
mod challenge;
mod host;
mod manager;
mod order;
mod stock;
#[cfg(test)]
mod tests;

use tagway_config::AcmeSettings;
use xxhash_rust::xxh3::xxh3_64;

pub use challenge::Challenges;
pub use manager::Manager;

/// Where one directory's records lie in the store, so that a change of CA starts afresh.
#[derive(Clone, PartialEq)]
struct Keys(String);

impl Keys {
    fn of(settings: &AcmeSettings) -> Self {
        Self(format!(
            "acme/{:016x}",
            xxh3_64(settings.directory.as_bytes())
        ))
    }

    fn account(&self) -> String {
        format!("{}/account", self.0)
    }

    fn lock(&self) -> String {
        format!("{}/lock", self.0)
    }

    fn challenge(&self) -> String {
        format!("{}/challenge", self.0)
    }

    fn hosts(&self) -> String {
        format!("{}/hosts", self.0)
    }

    /// A key is short and has no dots; the hash keeps apart the hosts that this makes alike.
    fn host(&self, host: &str) -> String {
        let (name, hash) = (host.replace('.', "_"), xxh3_64(host.as_bytes()));
        format!("{}/{name:.40}-{hash:016x}", self.hosts())
    }
}
