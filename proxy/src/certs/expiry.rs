//! Lists the certificates in use that are not valid yet, or run out while nothing renews them.
//!
//! An issuer reports its own failures, so this covers the certificates that are up to an operator.

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;
use tagway_discovery::ProblemReporter;
use tagway_engine::tls::now;
use tokio::time::sleep;

use super::ProblemSet;
use super::inventory::{CertSource, CertStatus, Inventory, format_unix_time};
use super::usage::Usage;
use crate::control::SnapshotStore;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Keeps the list of problems equal to the certificates that run out.
pub async fn report_expiries(
    inventory: Arc<Inventory>,
    snapshots: Arc<SnapshotStore>,
    reporter: ProblemReporter,
) {
    let mut problems = ProblemSet::new(reporter, "expiry");
    loop {
        let (all, now) = (inventory.list(), now());
        let mut messages = Vec::new();
        let is_suspect = |status| {
            describe(status, now)
                .or(describe_early(status, now))
                .is_some()
        };
        if all.iter().any(is_suspect) {
            let usage = Usage::new(all, &snapshots.load());
            for (index, status) in usage.certificates.iter().enumerate() {
                messages.extend(describe(status, now).filter(|_| usage.is_in_use(index)));
                // A certificate may wait for its time beside the one that it is to replace.
                let is_served = !usage.services(index).is_empty();
                messages.extend(describe_early(status, now).filter(|_| is_served));
            }
        }
        let problem = |message| Problem::new("bad-certificate", message);
        problems.replace(messages.into_iter().map(problem));
        sleep(CHECK_INTERVAL).await;
    }
}

fn describe_early(status: &CertStatus, now: i64) -> Option<String> {
    let begins = format_unix_time(status.begins.filter(|begins| *begins > now)?);
    let name = &status.name;
    Some(format!(
        "certificate {name:?} is in use, but is not valid until {begins}, so clients refuse it"
    ))
}

fn describe(status: &CertStatus, now: i64) -> Option<String> {
    if status.is_renewable() || !status.is_running_out(now) {
        return None;
    }
    let (name, expires) = (&status.name, status.expires?);
    let has_expired = expires < now;
    let remedy = match status.source {
        // `CertReloader` lists every file that has expired, and Consul renews the mesh's leaf.
        CertSource::File if has_expired => return None,
        CertSource::Connect => return None,
        CertSource::File => "replace or remove its files",
        CertSource::VaultKv => "write a new one to Vault",
        CertSource::Acme | CertSource::VaultPki => {
            "give its host a route of its own, within `domains`"
        }
    };
    let tense = if has_expired { "expired" } else { "expires" };
    let time = format_unix_time(expires);
    Some(format!(
        "certificate {name:?} {tense} at {time}, and tagway does not renew it: {remedy}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 3600;

    #[test]
    fn only_a_certificate_that_nothing_renews_is_listed_near_its_end() {
        let is_listed = |source, days, renews, now| {
            let status = CertStatus {
                begins: Some(0),
                expires: Some(days * DAY),
                renews,
                ..CertStatus::missing(source, "shop".into(), Vec::new())
            };
            describe(&status, now).is_some()
        };
        assert!(!is_listed(CertSource::File, 90, None, 82 * DAY));
        assert!(is_listed(CertSource::File, 90, None, 84 * DAY));
        assert!(!is_listed(CertSource::File, 1, None, DAY * 2 / 3));
        assert!(is_listed(CertSource::File, 1, None, DAY * 4 / 5));
        assert!(is_listed(CertSource::Acme, 90, None, 91 * DAY));
        assert!(!is_listed(CertSource::Acme, 90, Some(0), 84 * DAY));
    }
}
