//! The wait of `tagway drain --wait`, for any number of instances.
//!
//! The command polls only the replica that `--admin` names. That replica counts its own requests,
//! and reads the others' from their records in the store.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use reqwest::Method;
use tagway_config::Drained;

use super::fleet::{FleetWait, State};
use super::{drain_request, stays_drained};
use crate::admin::{DrainedView, FleetDrainsView};
use crate::cli::client::{ClientArgs, NotFound};
use crate::cli::progress::Progress;
use crate::cli::terminal::printable;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Each poll lists the records, so a large fleet is polled less often.
const POLL_INTERVAL_PER_REPLICA: Duration = Duration::from_millis(10);
/// After this long, a wait with no terminal says once whom it waits for.
const NOTICE_DELAY: Duration = Duration::from_secs(2);

/// Waits until no replica has a request in flight to any of `instances`, and keeps those up to
/// date. The caller must check [`FleetWait::failure`] of the result.
pub async fn wait(
    client: &ClientArgs,
    instances: &mut [DrainedView],
    limit: Option<Duration>,
) -> anyhow::Result<FleetWait> {
    let began = Instant::now();
    let progress = Progress::start("draining");
    let mut needs_notice = !std::io::stderr().is_terminal();
    let mut fleet = FleetWait::default();
    let mut lists_replicas = true;
    loop {
        if lists_replicas {
            match read_fleet(client, instances).await {
                Err(error) if error.is::<NotFound>() => lists_replicas = false,
                view => fleet.update(view?, instances, began.elapsed()),
            }
        }
        // The instances are read second, so that an undrain cannot pass for a confirmed drain.
        for instance in instances.iter_mut() {
            refresh(client, instance).await?;
        }
        let in_flight: usize = instances.iter().map(|it| it.in_flight).sum();
        if in_flight == 0 && fleet.is_over(began.elapsed()) {
            break;
        }

        let status = match fleet.awaited().join(", ") {
            awaited if awaited.is_empty() => format!("{in_flight} still in flight"),
            awaited => format!("{in_flight} still in flight here, and waiting for {awaited}"),
        };
        if limit.is_some_and(|limit| began.elapsed() >= limit) {
            drop(progress);
            warn_of_gaps(&fleet);
            bail!(
                "the wait timed out; {}, with {}",
                stays_drained(instances.len()),
                printable(&status)
            );
        }
        progress.set_message(format!("draining: {status}"));
        if needs_notice && began.elapsed() >= NOTICE_DELAY {
            eprintln!("draining: {}", printable(&status));
            needs_notice = false;
        }
        let replicas = fleet.standings().len() as u32;
        tokio::time::sleep(POLL_INTERVAL.max(POLL_INTERVAL_PER_REPLICA * replicas)).await;
    }
    drop(progress);
    if !lists_replicas {
        let warning = "this proxy is too old to list the replicas, so only it was waited for";
        fleet.warnings.push(warning.into());
    }
    warn_of_gaps(&fleet);
    Ok(fleet)
}

async fn read_fleet(
    client: &ClientArgs,
    instances: &[DrainedView],
) -> anyhow::Result<FleetDrainsView> {
    let services: BTreeSet<_> = instances.iter().map(|it| it.service.as_str()).collect();
    let services = Vec::from_iter(services).join(",");
    let request = client.request(Method::GET, &["v1", "drains"])?;
    client.ask(request.query(&[("services", services)])).await
}

/// Reads the instance's state on the replica that is asked. Fails if it has been put back.
async fn refresh(client: &ClientArgs, instance: &mut DrainedView) -> anyhow::Result<()> {
    // The id, node and service still find the instance if it leaves the catalog.
    let name = Drained::entry(&instance.id, &instance.node);
    let request = drain_request(
        client,
        Method::GET,
        ["instances", &name],
        Some(&instance.service),
    )?;
    match client.ask::<DrainedView>(request).await {
        // The proxy forgets a deregistered instance when its last request ends.
        Err(error) if error.is::<NotFound>() => instance.in_flight = 0,
        current => {
            let current = current?;
            ensure!(
                current.drained || current.deregistered,
                "{} is no longer drained: someone has put it back",
                printable(&instance.id)
            );
            instance.in_flight = current.in_flight;
        }
    }
    Ok(())
}

/// Says on standard error which replicas the wait could not include.
fn warn_of_gaps(fleet: &FleetWait) {
    for warning in &fleet.warnings {
        eprintln!("warning: {}", printable(warning));
    }
    for name in fleet.names(State::NotResponding) {
        let name = printable(name);
        eprintln!("warning: could not ask {name}, which was already not responding");
    }
}
