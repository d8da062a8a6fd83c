//! Lists the routed hosts whose clients fail their handshakes, because no certificate covers them.
//!
//! A route alone is no evidence, since its clients may all use plain HTTP. A handshake alone is
//! none either, since anyone can ask for any name.

use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;
use tagway_discovery::ProblemReporter;
use tagway_engine::tls::{Tls, now};
use tokio::time::sleep;

use super::hosts::ends_tls;
use super::{Inventory, ProblemSet, Usage};
use crate::control::{Snapshot, SnapshotStore};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How many seconds a host stays listed after its last failed handshake.
const LISTED_FOR: i64 = 60;

/// Keeps the list of problems equal to the routes whose clients have lately got no certificate.
pub async fn report_uncovered(
    tls: Arc<Tls>,
    inventory: Arc<Inventory>,
    snapshots: Arc<SnapshotStore>,
    reporter: ProblemReporter,
) {
    let mut problems = ProblemSet::new(reporter, "uncovered");
    let mut last_messages = Vec::new();
    loop {
        let mut hosts = tls.uncovered_hosts();
        hosts.retain(|(_, time)| now() - time < LISTED_FOR);
        let hosts = Vec::from_iter(hosts.into_iter().map(|(host, _)| host));
        let messages = describe(hosts, &inventory, &snapshots.load());
        // An issuer takes a moment to claim a new route's host, so one check proves nothing.
        let lasting = messages.iter().filter(|it| last_messages.contains(*it));
        problems.replace(lasting.map(|it| Problem::new("bad-certificate", it.clone())));
        last_messages = messages;
        sleep(CHECK_INTERVAL).await;
    }
}

/// One message for each host pattern, so that a wildcard route causes no flood.
fn describe(mut hosts: Vec<String>, inventory: &Inventory, snapshot: &Snapshot) -> Vec<String> {
    if hosts.is_empty() {
        return Vec::new();
    }
    // An issuer reports on the hosts that it is to obtain a certificate for.
    let usage = Usage::new(inventory.list(), snapshot);
    hosts.retain(|host| usage.position_for(host).is_none());
    let mut messages = Vec::new();
    for route in snapshot.table.routes() {
        let pattern = &route.key.matcher.host;
        let suffix = pattern.suffix();
        if suffix.is_empty()
            || !ends_tls(snapshot, route)
            || !hosts.iter().any(|host| pattern.matches(host))
        {
            continue;
        }
        messages.push(if pattern.is_exact() {
            format!(
                "clients of {suffix} fail their TLS handshakes, since no certificate covers it: supply one, or add the host to `domains`"
            )
        } else {
            format!(
                "clients of the route for *{suffix} fail their TLS handshakes, since no certificate covers their hosts: supply a wildcard certificate, or add it to `wildcards` in [acme]"
            )
        });
    }
    messages.sort();
    messages.dedup();
    messages
}
