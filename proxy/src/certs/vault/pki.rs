//! Keeps a certificate from Vault's PKI engine for each exact host of a TLS route within `domains`.
//!
//! Each replica has its own certificates, so no key leaves the replica that uses it. All points in
//! time here are Unix times.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tagway_config::{Problem, VaultSettings};
use tagway_discovery::{Vault, VaultError, VaultPair};
use tagway_engine::tls::{IssuedCert, now};
use tokio::time::{MissedTickBehavior, interval};

use super::saved::{HeldCert, SavedCerts, certificate_name};
use super::{PROBLEM, VaultContext};
use crate::certs::hosts::{ends_tls, secure_hosts};
use crate::certs::{CertSource, CertStatus, ProblemSet};
use crate::control::Snapshot;

const SOURCE: CertSource = CertSource::VaultPki;
/// The name under which this source publishes certificates, problems and its inventory.
const PUBLISHER: &str = "vault-pki";
const ROUND_INTERVAL: Duration = Duration::from_millis(500);
const PARALLEL_ORDERS: usize = 4;
/// The longest backoff in seconds for a host that Vault objects to, or issues wrongly for.
const MAX_HOST_BACKOFF: i64 = 60;
/// The longest backoff after any other failure. It is short, so that hosts follow Vault's return.
const MAX_OUTAGE_BACKOFF: i64 = 4;
const HOSTS_IN_A_PROBLEM: usize = 5;

/// The orders and certificates of all hosts.
pub struct PkiIssuer {
    context: VaultContext,
    certs: SavedCerts,
    /// The hosts that need a certificate.
    wanted: BTreeMap<String, Orders>,
    /// The wildcard routes that the log has already named.
    noted_wildcards: BTreeSet<String>,
    problems: ProblemSet,
}

/// What has become of one host's orders.
#[derive(Default)]
struct Orders {
    is_running: bool,
    /// The number of failures since the last success.
    failures: u32,
    retry_at: i64,
    last_error: Option<String>,
    /// The last request of `tagway certs renew` for which an order has ended.
    attempted_request: Option<i64>,
}

/// An order that has ended.
struct Outcome {
    host: String,
    request: Option<i64>,
    result: Result<VaultPair, VaultError>,
}

impl PkiIssuer {
    pub fn new(context: VaultContext) -> Self {
        Self {
            certs: SavedCerts::new(context.state_folder.clone(), SOURCE, "vault/pki"),
            wanted: BTreeMap::new(),
            noted_wildcards: BTreeSet::new(),
            problems: ProblemSet::new(context.reporter.clone(), PUBLISHER),
            context,
        }
    }

    /// Serves those of the certificates that are already here that `settings` allow. New settings
    /// end every backoff.
    pub async fn apply(&mut self, settings: Option<&VaultSettings>) {
        self.wanted.clear();
        if let Some(settings) = settings.filter(|it| it.pki.is_some()) {
            self.certs.load().await;
            self.follow_routes(settings);
            self.publish(settings);
        } else {
            self.context.tls.set_issued(PUBLISHER, Vec::new());
            self.context.inventory.replace(PUBLISHER, Vec::new());
            self.problems.replace([]);
        }
    }

    /// Orders and renews for ever, if `settings` have a role.
    pub async fn run(&mut self, vault: &Arc<Vault>, settings: &VaultSettings) {
        let Some(path) = settings.pki.as_deref() else {
            return;
        };
        let mut orders = FuturesUnordered::new();
        let mut rounds = interval(ROUND_INTERVAL);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            // After a failure that any host would meet, the next orders wait for the next round.
            let may_order = tokio::select! {
                _ = rounds.tick() => {
                    self.follow_routes(settings);
                    true
                }
                Some(outcome) = orders.next() => self.finish(path, outcome),
            };
            // Whatever a client has been shown must survive a crash.
            self.certs.save().await;
            self.publish(settings);
            if may_order {
                let room = PARALLEL_ORDERS - orders.len();
                for (host, request) in self.begin(settings, room) {
                    orders.push(order(vault, path, settings.ttl, host, request));
                }
            }
        }
    }

    fn follow_routes(&mut self, settings: &VaultSettings) {
        let snapshot = self.context.snapshots.load();
        let mut hosts = secure_hosts(&snapshot, &self.context.tls);
        hosts.retain(|host, _| settings.issues_for(host));
        self.wanted
            .retain(|host, orders| orders.is_running || hosts.contains_key(host));
        for host in hosts.into_keys() {
            self.wanted.entry(host).or_default();
        }
        // A host without a route keeps its certificate, since the route may be back in a moment.
        let (wanted, now) = (&self.wanted, now());
        self.certs.retain(|held| {
            let may_have_route = !snapshot.loaded || wanted.contains_key(&held.record.name);
            may_have_route || held.certificate.expires >= now
        });
        let wildcards = self.uncovered_wildcards(&snapshot, settings);
        for suffix in wildcards.difference(&self.noted_wildcards) {
            tracing::warn!(
                "Vault's PKI issues only for exact hosts, so the route for *{suffix} needs a wildcard certificate from another source"
            );
        }
        self.noted_wildcards = wildcards;
    }

    /// The suffixes of the wildcard routes on TLS listeners that lie within `domains`.
    fn uncovered_wildcards(
        &self,
        snapshot: &Snapshot,
        settings: &VaultSettings,
    ) -> BTreeSet<String> {
        let mut suffixes = BTreeSet::new();
        for route in snapshot.table.routes() {
            let suffix = route.key.matcher.host.suffix();
            if let Some(domain) = suffix.strip_prefix('.')
                && !route.key.matcher.tcp
                && ends_tls(snapshot, route)
                && settings.issues_for(domain)
                && !self.context.tls.has_supplied_for(&format!("*{suffix}"))
            {
                suffixes.insert(suffix.to_owned());
            }
        }
        suffixes
    }

    /// Marks up to `room` hosts as being ordered, and returns each with its request for renewal.
    /// Those that have failed least come first, so that no host holds up another.
    fn begin(&mut self, settings: &VaultSettings, room: usize) -> Vec<(String, Option<i64>)> {
        let now = now();
        let mut due = Vec::new();
        for (host, orders) in &self.wanted {
            if !orders.is_running && now >= self.next_order(settings, host, orders) {
                let expires = self.certs.get(host).map(|it| it.certificate.expires);
                due.push((orders.failures, expires, host.clone()));
            }
        }
        due.sort();
        let mut begun = Vec::new();
        for (_, _, host) in due.into_iter().take(room) {
            self.wanted.entry(host.clone()).or_default().is_running = true;
            let request = self.request_for(&host);
            begun.push((host, request));
        }
        begun
    }

    /// The time of a pending request of `tagway certs renew`.
    fn request_for(&self, host: &str) -> Option<i64> {
        let renewals = &self.context.renewals;
        match self.certs.get(host) {
            Some(held) => renewals.requested_at(&held.certificate),
            None => renewals.requested_at_for_missing(&certificate_name(SOURCE, host)),
        }
    }

    /// When the host's next order is due. A time in the past means at once.
    fn next_order(&self, settings: &VaultSettings, host: &str, orders: &Orders) -> i64 {
        let request = self.request_for(host);
        if request.is_some() && request != orders.attempted_request {
            return 0;
        }
        let is_of_role = |held: &&HeldCert| Some(&held.record.origin) == settings.pki.as_ref();
        match self.certs.get(host).filter(is_of_role) {
            Some(held) if request.is_none() => {
                let (obtained, expires) = (held.record.obtained, held.certificate.expires);
                renewal_time(obtained, expires, settings.renew_before).max(orders.retry_at)
            }
            _ => orders.retry_at,
        }
    }

    /// Records how an order ended. Returns false after a failure that other hosts would meet too.
    fn finish(&mut self, path: &str, outcome: Outcome) -> bool {
        let Outcome {
            host,
            request,
            result,
        } = outcome;
        let is_general = result.as_ref().is_err_and(|error| !error.is_bad_request());
        let held = result.map_err(anyhow::Error::from);
        let held = held.and_then(|pair| accept(&host, path, pair));
        let orders = self.wanted.entry(host.clone()).or_default();
        orders.is_running = false;
        orders.attempted_request = request.or(orders.attempted_request);
        match held {
            Ok(held) => {
                let serial = &held.certificate.serial;
                tracing::info!(host, serial, "Vault issued a certificate");
                (orders.failures, orders.retry_at, orders.last_error) = (0, 0, None);
                self.certs.insert(held);
            }
            Err(cause) => {
                let cap = if is_general {
                    MAX_OUTAGE_BACKOFF
                } else {
                    MAX_HOST_BACKOFF
                };
                let left = self
                    .certs
                    .get(&host)
                    .map(|it| it.certificate.expires - now());
                orders.retry_at = now() + backoff(orders.failures, cap, left);
                orders.failures = orders.failures.saturating_add(1);
                orders.last_error = Some(format!("{cause:#}"));
            }
        }
        !is_general
    }

    fn publish(&mut self, settings: &VaultSettings) {
        let mut issued = Vec::new();
        let mut statuses = Vec::new();
        for held in self.certs.iter() {
            let host = &held.record.name;
            if settings.issues_for(host) {
                let certificate = IssuedCert {
                    certificate: held.certificate.clone(),
                    is_renewed: self.wanted.contains_key(host),
                };
                if !certificate.is_renewed {
                    statuses.push(CertStatus::of(SOURCE, &held.certificate));
                }
                issued.push((host.clone(), certificate));
            }
        }
        for (host, orders) in &self.wanted {
            let status = match self.certs.get(host) {
                Some(held) => CertStatus::of(SOURCE, &held.certificate),
                None => {
                    CertStatus::missing(SOURCE, certificate_name(SOURCE, host), vec![host.clone()])
                }
            };
            statuses.push(CertStatus {
                renews: Some(self.next_order(settings, host, orders).max(now())),
                last_error: orders.last_error.clone(),
                attempted_request: orders.attempted_request,
                ..status
            });
        }
        self.context.tls.set_issued(PUBLISHER, issued);
        self.context.inventory.replace(PUBLISHER, statuses);
        let messages = self
            .describe_failures()
            .into_iter()
            .chain(self.certs.problem());
        self.problems
            .replace(messages.map(|it| Problem::new(PROBLEM, it)));
    }

    /// One message for all hosts with the same cause and effect, so that an outage is no flood.
    fn describe_failures(&self) -> Vec<String> {
        let mut groups = BTreeMap::<(&str, &str), Vec<&str>>::new();
        for (host, orders) in &self.wanted {
            let effect = match self.certs.get(host) {
                Some(held) if held.certificate.expires < now() => "the old one has expired",
                Some(_) => "the old one stays in use",
                None => "there is none yet",
            };
            if let Some(cause) = orders.last_error.as_deref() {
                groups.entry((effect, cause)).or_default().push(host);
            }
        }
        let mut messages = Vec::new();
        for ((effect, cause), hosts) in groups {
            let (named, others) = hosts.split_at(hosts.len().min(HOSTS_IN_A_PROBLEM));
            let more = if others.is_empty() { "" } else { " and others" };
            let named = named.join(", ");
            messages.push(format!(
                "Vault issued no certificate for {named}{more}, and {effect}: {cause}"
            ));
        }
        messages
    }
}

async fn order(
    vault: &Vault,
    path: &str,
    ttl: Option<Duration>,
    host: String,
    request: Option<i64>,
) -> Outcome {
    let result = vault.issue(path, &host, ttl).await;
    Outcome {
        host,
        request,
        result,
    }
}

/// Parses what Vault has issued, and checks that it is of use.
fn accept(host: &str, path: &str, pair: VaultPair) -> anyhow::Result<HeldCert> {
    let held = HeldCert::new(SOURCE, host, path, pair)?;
    ensure!(
        held.certificate.covers(host),
        "the certificate is for another host"
    );
    ensure!(
        held.certificate.expires > now(),
        "the certificate had expired when it came, so Vault's clock or this one is wrong"
    );
    Ok(held)
}

/// Returns when to renew: by default with a third of the lifetime left, and never in its first
/// third. The lifetime counts from the receipt, since Vault backdates a certificate by 30 s, which
/// would make a short one due at once.
fn renewal_time(obtained: i64, expires: i64, renew_before: Option<Duration>) -> i64 {
    let third = (expires - obtained + 2) / 3;
    let ahead = renew_before.map_or(third, |span| span.as_secs().try_into().unwrap_or(i64::MAX));
    expires.saturating_sub(ahead).max(obtained + third)
}

/// The seconds until the next try. It doubles up to `cap`, but leaves room for more tries in the
/// time that the old certificate has `left`.
fn backoff(failures: u32, cap: i64, left: Option<i64>) -> i64 {
    let room = left.filter(|left| *left > 0).map_or(cap, |left| left / 4);
    (1_i64 << failures.min(16)).min(cap).min(room).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_neither_late_nor_endless() {
        let at = |ahead: Option<u64>| renewal_time(100, 190, ahead.map(Duration::from_secs));
        assert_eq!([None, Some(10), Some(u64::MAX)].map(at), [160, 180, 130]);
        let short = [1, 2, 5].map(|lifetime| renewal_time(100, 100 + lifetime, None));
        assert_eq!(short, [101, 101, 103]);
    }

    #[test]
    fn the_backoff_doubles_but_does_not_outlast_the_certificate() {
        assert_eq!([0, 1, 2, 99].map(|n| backoff(n, 60, None)), [1, 2, 4, 60]);
        let by_time_left = [1000, 40, 2, -5].map(|left| backoff(99, 60, Some(left)));
        assert_eq!(by_time_left, [60, 10, 1, 60]);
    }
}
