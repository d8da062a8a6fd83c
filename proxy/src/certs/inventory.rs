//! The list of certificates that `tagway certs` shows.
//!
//! Each source publishes the status of its own certificates, and of those that it has yet to obtain.
//! The list holds no key.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagway_engine::tls::Certificate;
use utoipa::ToSchema;

/// How long before its end a certificate counts as running out, in seconds.
const EXPIRY_WARNING: i64 = 7 * 24 * 3600;
/// The end of the year 9999, which is the latest time that RFC 3339 can express.
const LATEST_TIME: i64 = 253_402_300_799;

/// Where a certificate comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum CertSource {
    File,
    Acme,
    VaultKv,
    VaultPki,
    Connect,
}

impl CertSource {
    pub fn name(self) -> &'static str {
        match self {
            Self::File => "file",
            Self::Acme => "acme",
            Self::VaultKv => "vault-kv",
            Self::VaultPki => "vault-pki",
            Self::Connect => "connect",
        }
    }

    /// Whether tagway has these certificates issued, and so can replace one on request.
    pub fn is_issuer(self) -> bool {
        matches!(self, Self::Acme | Self::VaultPki)
    }
}

/// What is known of one certificate. Times are Unix times.
#[derive(Debug, Clone, PartialEq)]
pub struct CertStatus {
    /// The name in the expiry metric: the file's name, or else `SOURCE/NAME`.
    pub name: String,
    pub source: CertSource,
    /// The names that it covers, or will cover once it exists.
    pub hosts: Vec<String>,
    /// `None` while there is no certificate.
    pub serial: Option<String>,
    pub begins: Option<i64>,
    pub expires: Option<i64>,
    /// When tagway next tries to replace it.
    pub renews: Option<i64>,
    pub last_error: Option<String>,
    /// The time of the last renewal request for which an attempt has ended. If the attempt failed,
    /// `last_error` says why.
    pub attempted_request: Option<i64>,
}

impl CertStatus {
    pub fn of(source: CertSource, certificate: &Certificate) -> Self {
        Self {
            serial: Some(certificate.serial.clone()),
            begins: Some(certificate.begins),
            expires: Some(certificate.expires),
            ..Self::missing(source, certificate.name.clone(), certificate.hosts.clone())
        }
    }

    /// The status of a certificate that has not been obtained or loaded yet.
    pub fn missing(source: CertSource, name: String, hosts: Vec<String>) -> Self {
        Self {
            name,
            source,
            hosts,
            serial: None,
            begins: None,
            expires: None,
            renews: None,
            last_error: None,
            attempted_request: None,
        }
    }

    /// Whether tagway keeps it renewed, and so can replace it on request.
    pub fn is_renewable(&self) -> bool {
        self.source.is_issuer() && self.renews.is_some()
    }

    /// Whether it has expired, or will within a week. A short-lived certificate is left alone until
    /// the last quarter of its life, since tools renew one when a third is left.
    pub fn is_running_out(&self, now: i64) -> bool {
        let validity = self.begins.zip(self.expires);
        validity.is_some_and(|(begins, expires)| {
            now > expires - EXPIRY_WARNING.min((expires - begins) / 4)
        })
    }
}

/// Formats a Unix time by RFC 3339. A time from a certificate or a record may be out of range.
pub fn format_unix_time(time: i64) -> String {
    let since_epoch = Duration::from_secs(time.clamp(0, LATEST_TIME).cast_unsigned());
    humantime::format_rfc3339_seconds(UNIX_EPOCH + since_epoch).to_string()
}

/// The status of every certificate, by the task that published it.
#[derive(Default)]
pub struct Inventory(Mutex<BTreeMap<String, Vec<CertStatus>>>);

impl Inventory {
    /// Replaces all that `publisher` has published before.
    pub fn replace(&self, publisher: &str, all: Vec<CertStatus>) {
        self.0.lock().insert(publisher.to_owned(), all);
    }

    /// Every certificate, by source and name.
    pub fn list(&self) -> Vec<CertStatus> {
        let mut all: Vec<_> = self.0.lock().values().flatten().cloned().collect();
        all.sort_by(|a, b| (a.source, &a.name).cmp(&(b.source, &b.name)));
        all
    }

    /// Whether any certificate is one that can be renewed on request.
    pub fn has_issuer(&self) -> bool {
        let by_publisher = self.0.lock();
        let mut all = by_publisher.values().flatten();
        all.any(|status| status.source.is_issuer())
    }
}
