//! Lists the routes whose TLS options no handshake uses, because other routes of their host have
//! other options.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{FilterRef, Problem};
use tagway_discovery::ProblemReporter;
use tokio::time::sleep;

use super::ProblemSet;
use crate::control::{Snapshot, SnapshotStore};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Keeps the list of problems equal to the conflicts in the newest routes.
pub async fn report_conflicts(snapshots: Arc<SnapshotStore>, reporter: ProblemReporter) {
    let mut problems = ProblemSet::new(reporter, "tls-options");
    loop {
        let messages = conflicts(&snapshots.load());
        let problem = |message| Problem::new("tls-options", message);
        problems.replace(messages.into_iter().map(problem));
        sleep(CHECK_INTERVAL).await;
    }
}

fn conflicts(snapshot: &Snapshot) -> BTreeSet<String> {
    let mut messages = BTreeSet::new();
    if !snapshot.config.tls.has_named_options() {
        return messages;
    }
    for route in snapshot.table.routes() {
        let (matcher, listener) = (&route.key.matcher, &route.key.listener);
        if matcher.tcp || !matcher.host.is_exact() {
            continue;
        }
        let host = matcher.host.suffix();
        for target in &route.targets {
            let filters = target.guards.iter().chain(&target.spec.filters);
            for required in filters.filter_map(FilterRef::required_tls) {
                if snapshot.table.tls_options(listener, host) != required.name {
                    messages.insert(format!(
                        "the routes of {host} on {listener} have different TLS options, so handshakes use the default ones, and a request that falls short of {:?} gets 421",
                        required.name
                    ));
                }
            }
        }
    }
    messages
}
