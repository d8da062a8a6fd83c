//! What is known of one host, and when to order for it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use serde::{Deserialize, Serialize};
use tagway_discovery::Record;
use tagway_engine::tls::Certificate;

/// In seconds. Doubling from here keeps within Let's Encrypt's five failures an hour.
const FIRST_PAUSE: i64 = 120;
const LONGEST_PAUSE: i64 = 6 * 3600;
/// An order with no outcome after this long ended with its process.
const LONGEST_ORDER: i64 = 600;
const KEPT_UNUSED: i64 = 7 * 24 * 3600;

/// In PEM.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    pub chain: String,
    pub key: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub name: String,
    pub pair: Option<Pair>,
    /// Orders begun since the last good one.
    pub attempts: u32,
    /// When the last one began, in Unix time.
    pub began: i64,
    /// In Unix time. No order begins before it.
    pub retry_at: i64,
    /// Why the last order failed. `None` while one is in progress.
    pub failure: Option<String>,
}

impl Record for HostRecord {
    const FORMAT: u32 = 1;
}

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

    pub fn install(&mut self, pair: Pair) -> anyhow::Result<()> {
        let name = &self.record.name;
        let certificate = Certificate::from_pem(&format!("acme/{name}"), &pair.chain, &pair.key)?;
        ensure!(
            certificate.hosts.contains(name),
            "the certificate is for another host"
        );
        (self.record.pair, self.certificate) = (Some(pair), Some(certificate.into()));
        Ok(())
    }

    /// Keeps the certificate of `other` if it is the newer one.
    pub fn keep_newer(&mut self, other: &Self) {
        let issued = |host: &Self| host.certificate.as_ref().map(|c| c.begins);
        if issued(other) > issued(self) {
            self.record.pair.clone_from(&other.record.pair);
            self.certificate.clone_from(&other.certificate);
        }
    }

    pub fn is_due(&self, renew_before: Option<Duration>, now: i64) -> bool {
        self.certificate
            .as_ref()
            .is_none_or(|c| now >= renewal_time(c.begins, c.expires, renew_before))
    }

    /// Counts as a failure until it is known to be none, so that a crash backs off too.
    pub fn begin_attempt(&mut self, now: i64) {
        let record = &mut self.record;
        record.retry_at = now + (FIRST_PAUSE << record.attempts.min(16)).min(LONGEST_PAUSE);
        record.attempts = record.attempts.saturating_add(1);
        (record.began, record.failure) = (now, None);
    }

    /// For a host that is due. `None` while its order is in progress, or yet to begin.
    pub fn failure(&self, now: i64) -> Option<&str> {
        let record = &self.record;
        let was_cut_off = record.attempts > 0 && record.began < now - LONGEST_ORDER;
        record
            .failure
            .as_deref()
            .or(was_cut_off.then_some("its replica stopped"))
    }

    /// Whether it has long been of no use to any replica.
    pub fn is_abandoned(&self, now: i64) -> bool {
        let expires = self.certificate.as_ref().map_or(0, |c| c.expires);
        expires.max(self.record.retry_at) < now - KEPT_UNUSED
    }
}

/// Never in the first third of the lifetime, or a long `renew_before` would order without end.
fn renewal_time(begins: i64, expires: i64, renew_before: Option<Duration>) -> i64 {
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
        assert!(host.failure(LONGEST_ORDER).is_none());
        assert!(host.failure(LONGEST_ORDER + 1).is_some());
    }

    #[test]
    fn pauses_double_up_to_a_cap() {
        let mut host = Host::named("shop.test");
        let pauses = [(); 100].map(|()| {
            host.begin_attempt(0);
            host.record.retry_at
        });
        assert_eq!(pauses[..3], [120, 240, 480]);
        assert_eq!(pauses[99], LONGEST_PAUSE);
    }
}
