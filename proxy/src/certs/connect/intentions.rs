//! Lists a problem for each service in the mesh that intentions keep tagway from.
//!
//! A sidecar refuses a denied client only after the TLS 1.3 handshake, so to a request a denial
//! looks like any broken connection. Asking Consul names the cause, and does so before any request
//! has failed.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::Problem;
use tagway_discovery::{Connect, Denial, ProblemReporter};
use tokio::time::{Instant, sleep, sleep_until};

use super::DENIED_PROBLEM;
use crate::control::{Service, Snapshot, SnapshotStore};

/// The least time between two questions about one service.
const ROUND_INTERVAL: Duration = Duration::from_secs(2);
/// The pause after each question, which bounds the load on Consul in a mesh of any size.
const PAUSE: Duration = Duration::from_millis(200);

pub async fn report_denials(
    connect: Connect,
    snapshots: Arc<SnapshotStore>,
    problems: ProblemReporter,
) {
    snapshots.loaded().await;
    let mut last_round = BTreeMap::new();
    loop {
        let next_round = Instant::now() + ROUND_INTERVAL;
        let round = destinations(&snapshots.load());
        for gone in last_round.keys().filter(|it| !round.contains_key(*it)) {
            problems.set(&problem_key(gone), None);
        }
        for (service, destination) in &round {
            match connect.denial(destination).await {
                Ok(denial) => {
                    let message = denial.map(|it| describe(&it, connect.name(), destination));
                    let problem = message.map(|message| Problem::new(DENIED_PROBLEM, message));
                    let problem = problem.map(|it| it.in_service(service));
                    problems.set(&problem_key(service), problem);
                }
                // The last answer stands. The leaf's problem says that Consul cannot be read.
                Err(cause) => tracing::debug!(cause, destination, "cannot check intentions"),
            }
            sleep(PAUSE).await;
        }
        last_round = round;
        sleep_until(next_round).await;
    }
}

fn problem_key(service: &Arc<str>) -> String {
    format!("{DENIED_PROBLEM}/{service}")
}

/// Each service that is reached through the mesh, with the name that it has there.
fn destinations(snapshot: &Snapshot) -> BTreeMap<Arc<str>, String> {
    let destination = |service: &Arc<Service>| {
        let mut endpoints = service.endpoints();
        let name = endpoints.find_map(|(_, endpoint)| endpoint.key.mesh_service.clone())?;
        Some((service.name.clone(), name))
    };
    snapshot.services.values().filter_map(destination).collect()
}

fn describe(denial: &Denial, source: &str, destination: &str) -> String {
    let cause = match &denial.intention {
        Some((from, to)) => format!("the intention {from} => {to} denies {source} access"),
        None => format!("the mesh denies by default, and no intention allows {source} access"),
    };
    format!(
        "{cause} to {destination}, so new connections to it fail; allow them with `consul intention create -replace -allow {source} {destination}`"
    )
}
