//! Orders certificates from an ACME certificate authority (CA), once for all replicas.
//!
//! The [`manager`] makes a [`plan`] of the certificates to keep, some of which need [`dns`].
//! It has a [`directory`] for each CA, which may [`import`] certificates from Traefik.
//! A directory keeps a record for each [`host`] in the [`cert_store`], which it syncs with the
//! shared store. The replica that holds the lock places an [`order`], and any replica responds to
//! its [`challenge`]. The CA's [`renewal_info`] says when to order again, and the [`throttle`]
//! when to leave it alone.

mod advice;
mod authority;
mod cert_store;
mod challenge;
mod client;
mod directory;
mod dns;
mod host;
mod import;
mod locks;
mod manager;
mod order;
mod plan;
mod renewal_info;
mod running;
mod status;
#[cfg(test)]
mod tests;
mod throttle;

use std::time::{Duration, UNIX_EPOCH};

use tagway_config::AcmeSettings;
use xxhash_rust::xxh3::xxh3_64;

pub use challenge::Challenges;
pub use manager::AcmeManager;

/// The keys of one ACME directory's records in the shared store. Each directory has its own prefix,
/// so that a change of CA starts afresh.
#[derive(Clone, PartialEq)]
struct StoreKeys(String);

impl StoreKeys {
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

    fn dns_lock(&self) -> String {
        format!("{}/dns-lock", self.0)
    }

    /// Each resolver has its own list of TXT records, since only its provider can remove them.
    fn dns_journal(&self, resolver: Option<&str>) -> String {
        let hash = xxh3_64(resolver.unwrap_or_default().as_bytes());
        format!("{}/dns/{hash:016x}", self.0)
    }

    fn challenge(&self) -> String {
        format!("{}/challenge", self.0)
    }

    fn throttle(&self) -> String {
        format!("{}/throttle", self.0)
    }

    fn hosts(&self) -> String {
        format!("{}/hosts", self.0)
    }

    /// The folder for wildcards and for certificates with several names. Version 0.1.0 would take
    /// those for damaged, so they stay out of the folder that it reads.
    fn shared_certs(&self) -> String {
        format!("{}/certs", self.0)
    }

    /// A key must be short and have no punctuation. The hash separates certificates whose shortened
    /// names are equal.
    fn host(&self, host: &str) -> String {
        let folder = if host.contains(['*', ',']) {
            self.shared_certs()
        } else {
            self.hosts()
        };
        let (name, hash) = (host.replace(['.', '*', ','], "_"), xxh3_64(host.as_bytes()));
        format!("{folder}/{name:.40}-{hash:016x}")
    }
}

/// Formats a Unix time for a message.
fn format_time(time: i64) -> String {
    // The time comes from the store or the CA, and formatting fails on one that is out of range.
    let since_epoch = Duration::from_secs(time.clamp(0, 1 << 36).cast_unsigned());
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}
