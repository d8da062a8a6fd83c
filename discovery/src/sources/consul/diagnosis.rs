//! Words the problems that no response from Consul states, such as a token that lacks a right.
//!
//! The follower calls these functions twice a second. Each returns a message while its condition
//! holds.

use std::time::Duration;

use tokio::time::Instant;

use super::catalog::Catalog;
use super::client::Client;
use super::lag::LagNotice;
use super::service::Service;
use super::slots::WatchSlots;
use super::watch_queue::WatchQueue;

/// How long a service may be listed with no instances before a race between two responses cannot
/// explain it.
const EMPTY_TOO_LONG: Duration = Duration::from_secs(2);

pub(super) const NO_LEADER: &str = "Consul has no leader and no catalog was saved, so tagway routes \
                                    by another server's view, which may be old";

/// Why changes arrive late or only by polling. `unconfirmed` is about requests that got no fresh
/// list.
pub(super) fn lagging(client: &Client, unconfirmed: &LagNotice) -> Option<String> {
    if client.reads_stale() {
        return Some(NO_LEADER.to_owned());
    }
    let polling = client.watch_lag.cause();
    let polling = polling.map(|cause| format!("tagway polls Consul, since {cause}"));
    let unconfirmed = unconfirmed.cause().map(|cause| {
        format!("requests went out on lists of instances that may be out of date: {cause}")
    });
    let causes: Vec<_> = polling.into_iter().chain(unconfirmed).collect();
    (!causes.is_empty()).then(|| causes.join("; "))
}

/// Without `service:read`, Consul answers 200 with no services, not even its own.
pub(super) fn hidden_services(catalog: &Catalog) -> Option<String> {
    catalog.is_empty().then(|| {
        "Consul lists no service at all: the token is probably missing or lacks service:read; \
         add service_prefix \"\" { policy = \"read\" } to its policy"
            .to_owned()
    })
}

/// Without `node:read`, Consul lists a service and answers 200 with no instances.
pub(super) fn hidden_instances(services: &WatchQueue) -> Option<String> {
    let overdue = |since: Instant| since.elapsed() >= EMPTY_TOO_LONG;
    let is_hidden = |s: &&Service| s.listed && s.empty_since.is_some_and(overdue);
    let key = &services.iter().find(is_hidden)?.key;
    Some(format!(
        "Consul lists services such as {key} but shows no instance of them: the token probably \
         lacks node:read; add node_prefix \"\" {{ policy = \"read\" }} to its policy"
    ))
}

/// The message for a catalog that has more services than there are watches.
pub(super) fn too_few_watches(slots: WatchSlots) -> Option<String> {
    // Rounded up, so that the message does not change with every new service.
    let services = slots.services.next_multiple_of(250);
    let round = WatchSlots { services, ..slots }.sweep_round();
    slots.is_crowded().then(|| {
        format!(
            "there are too many services for {} watches, so a request to one of the others first \
             waits for a fresh read of it. With no request, its health is seen within about 2 s and \
             other changes within about {:.0} s. To watch them all, reach Consul over HTTPS or allow \
             tagway more connections",
            slots.total,
            round.as_secs_f64(),
        )
    })
}
