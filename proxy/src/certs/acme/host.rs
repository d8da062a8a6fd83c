//! A host's certificate and order history, and the rules for renewal and backoff.
//!
//! The backoff is part of the stored record, so it holds across replicas and restarts. All times
//! here are in seconds, and points in time are Unix times.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tagway_discovery::Record;
use tagway_engine::tls::{Certificate, now};

use super::advice::Advice;
use super::format_time;

/// A backoff that doubles from here stays within Let's Encrypt's limit of five failures an hour.
const INITIAL_BACKOFF: i64 = 120;
const MAX_BACKOFF: i64 = 6 * 3600;
/// An order that has no outcome after this long is taken to have died with its process.
const MAX_ORDER_DURATION: i64 = 600;
/// How long a record is kept after its certificate and its backoff have both run out.
const UNUSED_RETENTION: i64 = 7 * 24 * 3600;
/// How many serials of earlier certificates a record keeps.
const MAX_REPLACED: usize = 8;
const MAX_FAILURE_LEN: usize = 1000;

/// A certificate chain and its private key, in PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PemPair {
    pub chain: String,
    pub key: String,
}

/// A host's record in the shared store. The field names are the stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    /// The certificate's name: see [`dns_names`].
    pub name: String,
    /// Whether the first certificate was imported.
    #[serde(default)]
    pub is_imported: bool,
    /// How long the last order may wait for DNS.
    #[serde(default)]
    pub dns_wait: i64,
    pub pair: Option<PemPair>,
    /// The number of orders begun since the last successful one.
    pub attempts: u32,
    /// When the last order began.
    pub began: i64,
    /// The earliest time for the next order.
    pub retry_at: i64,
    /// Why the last order failed. `None` while one is in progress.
    pub failure: Option<String>,
    /// Why the order before the last one failed.
    #[serde(default)]
    pub earlier_failure: Option<String>,
    /// The time of the renewal request that stood when the last order began.
    #[serde(default)]
    pub request: Option<i64>,
    /// The serials of the certificates before this one, newest first.
    #[serde(default)]
    pub replaced: Vec<String>,
    /// When the CA's `Retry-After` ends. Unlike the backoff, it holds against a request to renew.
    #[serde(default)]
    pub retry_after: i64,
    #[serde(default)]
    pub advice: Advice,
}

impl Record for HostRecord {
    const FORMAT: u32 = 1;
}

/// A host's record together with its parsed certificate.
#[derive(Clone, Default)]
pub struct Host {
    pub record: HostRecord,
    /// The record's pair, parsed.
    pub certificate: Option<Arc<Certificate>>,
}

impl Host {
    pub fn named(name: &str) -> Self {
        let mut host = Self::default();
        host.record.name = name.to_owned();
        host
    }

    pub fn parse(record: HostRecord) -> anyhow::Result<Self> {
        let mut host = Self {
            record,
            certificate: None,
        };
        if let Some(pair) = host.record.pair.take() {
            host.install(pair)?;
        }
        Ok(host)
    }

    /// Makes `pair` the host's certificate, if it parses and covers the host.
    pub fn install(&mut self, pair: PemPair) -> anyhow::Result<()> {
        let name = &self.record.name;
        let certificate = Certificate::from_pem(&format!("acme/{name}"), &pair.chain, &pair.key)?;
        ensure!(
            dns_names(name).all(|host| certificate.covers(host)),
            "the certificate is for another host"
        );
        self.record.pair = Some(pair);
        if let Some(old) = self.certificate.replace(certificate.into()) {
            self.record.replaced.insert(0, old.serial.clone());
            self.record.replaced.truncate(MAX_REPLACED);
        }
        Ok(())
    }

    /// Whether `certificate` is one that this host's has replaced.
    pub fn has_replaced(&self, certificate: &Certificate) -> bool {
        self.record.replaced.contains(&certificate.serial)
    }

    /// Keeps the certificate of `other` if it is the newer one. A CA may backdate a certificate to
    /// the start of its predecessor or beyond, so the times decide only if neither replaced the other.
    pub fn keep_newer(&mut self, other: &Self) {
        let issued = |host: &Self| host.certificate.as_ref().map(|c| c.begins);
        let follows = |later: &Self, earlier: &Self| {
            let earlier = earlier.certificate.as_deref();
            earlier.is_some_and(|certificate| later.has_replaced(certificate))
        };
        if follows(other, self) || (issued(other) > issued(self) && !follows(self, other)) {
            self.record.replaced.clone_from(&other.record.replaced);
            self.record.pair.clone_from(&other.record.pair);
            self.certificate.clone_from(&other.certificate);
        }
    }

    /// Whether the host has no certificate, or one that is due for renewal.
    pub fn is_due(&self, renew_before: Option<Duration>, now: i64) -> bool {
        self.renews(renew_before).is_none_or(|time| now >= time)
    }

    /// Returns when the certificate is due for renewal, if there is one.
    pub fn renews(&self, renew_before: Option<Duration>) -> Option<i64> {
        let Certificate {
            begins, expires, ..
        } = **self.certificate.as_ref()?;
        Some(match self.advice() {
            Some(advice) => advice.renewal_time(begins, expires, renew_before),
            None => renewal_time(begins, expires, renew_before),
        })
    }

    /// The CA's advice, unless it is about an earlier certificate.
    pub fn advice(&self) -> Option<&Advice> {
        let serial = &self.certificate.as_ref()?.serial;
        Some(&self.record.advice).filter(|advice| advice.serial == *serial)
    }

    /// Installs a certificate that has just been ordered.
    pub fn install_ordered(&mut self, pair: PemPair, now: i64) -> anyhow::Result<()> {
        let old = self.advice().zip(self.certificate.as_ref());
        let early = old.map_or(0, |(advice, it)| {
            advice.early_renewals_at(it.begins, it.expires, now)
        });
        self.install(pair)?;
        if let Some(certificate) = &self.certificate {
            self.record.advice = Advice::new(&certificate.serial, now, early);
        }
        Ok(())
    }

    /// Records the CA's `Retry-After`. It extends the backoff, which is all that older replicas read.
    pub fn wait_until(&mut self, retry_after: i64) {
        self.record.retry_after = retry_after;
        self.record.retry_at = self.record.retry_at.max(retry_after);
    }

    /// Whether a renewal request lets the next order skip the backoff. Each request does so once,
    /// and only after the CA's `Retry-After`.
    pub fn is_hurried_by(&self, request: Option<i64>, now: i64) -> bool {
        request > self.record.request && self.record.retry_after <= now
    }

    /// Records the start of an order. The backoff is set in advance, so that a crash backs off too.
    pub fn begin_attempt(&mut self, now: i64) {
        let record = &mut self.record;
        record.retry_at = now + backoff(record.attempts);
        record.attempts = record.attempts.saturating_add(1);
        record.began = now;
        record.earlier_failure = record.failure.take();
    }

    /// Records that the order has failed. The backoff counts from now, since an order that waits for
    /// DNS can outlast it.
    pub fn fail_attempt(&mut self, cause: &str, now: i64) {
        let record = &mut self.record;
        record.retry_at = now + backoff(record.attempts.saturating_sub(1));
        record.failure = Some(cause.chars().take(MAX_FAILURE_LEN).collect());
    }

    /// The problem to list, from an order's failure until a later one succeeds.
    pub fn describe_failure(&self) -> Option<String> {
        let HostRecord {
            name,
            retry_at,
            attempts,
            ..
        } = &self.record;
        if let Some(failure) = self.failure(now()) {
            let retry_at = format_time(*retry_at);
            return Some(format!(
                "the order for {name} failed, and is tried again at {retry_at}: {failure}"
            ));
        }
        let failure = self
            .record
            .earlier_failure
            .as_ref()
            .filter(|_| *attempts > 0)?;
        Some(format!(
            "the order for {name} failed, and is being tried again: {failure}"
        ))
    }

    /// Returns why the last order failed, for a host that is due. Returns `None` while an order is
    /// in progress or has yet to begin.
    pub fn failure(&self, now: i64) -> Option<&str> {
        let record = &self.record;
        if let Some(failure) = &record.failure {
            return Some(failure);
        }
        let latest_end = record.began.saturating_add(record.dns_wait);
        let was_interrupted = record.attempts > 0 && latest_end < now - MAX_ORDER_DURATION;
        was_interrupted.then_some("its replica stopped")
    }

    /// Whether an order has failed since the last successful one. This stays true during a retry.
    pub fn is_failing(&self) -> bool {
        self.record.failure.is_some() || self.record.attempts > 1
    }

    /// Takes back the start of an order that a shutdown has stopped, so that another replica need
    /// not wait for the backoff.
    pub fn withdraw_attempt(&mut self) {
        self.record.attempts = self.record.attempts.saturating_sub(1);
        self.record.retry_at = 0;
    }

    /// Whether the record has been of no use to any replica for so long that it can be deleted.
    pub fn is_abandoned(&self, now: i64) -> bool {
        let expires = self.certificate.as_ref().map_or(0, |c| c.expires);
        expires.max(self.record.retry_at) < now - UNUSED_RETENTION
    }
}

/// The wait after an order that had `earlier_failures` before it.
fn backoff(earlier_failures: u32) -> i64 {
    (INITIAL_BACKOFF << earlier_failures.min(16)).min(MAX_BACKOFF)
}

/// Returns the hosts and wildcards in a certificate's name, which joins them with commas. Most
/// certificates have just one. A change of any of them thus makes another certificate.
pub fn dns_names(name: &str) -> std::str::Split<'_, char> {
    name.split(',')
}

/// The inverse of [`dns_names`].
pub fn certificate_name(dns_names: &[String]) -> String {
    dns_names.join(",")
}

/// Whether `name` is one wildcard, such as `*.example.com`.
pub fn is_wildcard(name: &str) -> bool {
    name.starts_with("*.") && !name.contains(',')
}

/// Returns when to renew: by default, with a third of the lifetime left. The time is never in the
/// first third, or a long `renew_before` would cause endless orders.
pub fn renewal_time(begins: i64, expires: i64, renew_before: Option<Duration>) -> i64 {
    let third = (expires - begins) / 3;
    let ahead = renew_before.map_or(third, |span| span.as_secs().cast_signed());
    expires - ahead.min(2 * third)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_neither_late_nor_endless() {
        let at = |ahead: Option<u64>| renewal_time(100, 190, ahead.map(Duration::from_secs));
        assert_eq!([None, Some(10), Some(500)].map(at), [160, 180, 130]);
    }

    #[test]
    fn an_order_without_an_outcome_fails_in_the_end() {
        let mut host = Host::named("shop.test");
        host.begin_attempt(0);
        assert!(host.failure(MAX_ORDER_DURATION).is_none());
        assert!(host.failure(MAX_ORDER_DURATION + 1).is_some());
    }

    #[test]
    fn a_backdated_successor_outranks_the_certificate_that_it_replaced() {
        let pair = |year| {
            let mut params = rcgen::CertificateParams::new(["shop.test".to_owned()]).unwrap();
            params.not_before = rcgen::date_time_ymd(year, 1, 1);
            let key = rcgen::KeyPair::generate().unwrap();
            PemPair {
                chain: params.self_signed(&key).unwrap().pem(),
                key: key.serialize_pem(),
            }
        };
        let mut old = Host::named("shop.test");
        old.install(pair(2020)).unwrap();
        for year in [2019, 2020] {
            let mut new = old.clone();
            new.install(pair(year)).unwrap();
            for (mut stored, known) in [(old.clone(), &new), (new.clone(), &old)] {
                stored.keep_newer(known);
                assert!(stored.record == new.record, "{year}");
            }
        }
    }

    #[test]
    fn a_slow_failure_is_backed_off_and_stays_listed_during_the_retry() {
        let mut host = Host::named("shop.test");
        host.begin_attempt(0);
        host.fail_attempt("no record", 500);
        assert_eq!(host.record.retry_at, 500 + INITIAL_BACKOFF);
        host.begin_attempt(now());
        assert!(host.describe_failure().unwrap().ends_with("no record"));
    }

    #[test]
    fn the_backoff_doubles_up_to_a_cap() {
        let mut host = Host::named("shop.test");
        let backoffs = [(); 100].map(|()| {
            host.begin_attempt(0);
            host.record.retry_at
        });
        assert_eq!(backoffs[..3], [120, 240, 480]);
        assert_eq!(backoffs[99], MAX_BACKOFF);
    }
}
