//! The handlers of `/v1/replicas` and `/v1/drains`, which show every replica that shares the store.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::extract::{Query, State};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::views::SourceView;
use super::{Admin, Shared};
use crate::replicas::{Gap, InFlight, Listing, Replica};

/// The last time that RFC 3339 can express, at the end of the year 9999.
const MAX_UNIX_MILLIS: u64 = 253_402_300_799_999;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReplicaView {
    /// The host name and the admin port.
    pub name: String,
    pub version: String,
    pub started: String,
    pub ready: bool,
    pub sources: Vec<SourceView>,
    pub problems: usize,
    /// The replica is known to route by the policy that the store has now.
    pub policy_current: bool,
    /// The store's policy could be read. If not, `policy_current` is false for every replica.
    pub policy_known: bool,
    /// When the replica last wrote its record, by the clock of the replica that answers.
    pub last_seen: String,
    /// False once the replica has missed its heartbeat. The other fields are then its last word.
    pub responding: bool,
    /// This is the replica that answers.
    pub is_self: bool,
    /// Why the list may be incomplete. Only the entry with `is_self` has any.
    pub warnings: Vec<String>,
}

/// How far the replicas have got with the drains of some services.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct FleetDrainsView {
    /// The version of each service's drained list in the store. A later write has a higher one.
    pub versions: BTreeMap<String, u64>,
    pub replicas: Vec<ReplicaDrainsView>,
    /// False if the store did not answer in full. Nothing else here can then be relied on.
    pub fresh: bool,
    /// Why replicas may be missing.
    pub warnings: Vec<String>,
    /// The time within which a replica that works reports a change.
    pub report_seconds: f64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReplicaDrainsView {
    /// Differs for each process, whereas the old and the new process of an upgrade share a name.
    pub id: String,
    pub name: String,
    pub responding: bool,
    pub is_self: bool,
    /// The version of each drained list that the replica routes by, where that is known.
    pub versions: BTreeMap<String, u64>,
    /// The drained and deregistered instances to which it still has requests.
    pub in_flight: Vec<InFlight>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Services {
    /// The services, separated by commas.
    #[serde(default)]
    #[param(example = "shop")]
    services: String,
}

/// Every replica that shares the store, and whether it routes by the latest policy
#[utoipa::path(get, path = "/v1/replicas", tag = "reads", responses(
    (status = 200, description = "In order of name", body = Vec<ReplicaView>),
))]
pub async fn replicas(State(admin): Shared) -> Json<Vec<ReplicaView>> {
    let listing = admin.list_replicas().await;
    let view = |replica| ReplicaView::new(replica, &listing);
    Json(listing.replicas.iter().map(view).collect())
}

/// Which drains each replica routes by, and its requests in flight to drained instances
#[utoipa::path(get, path = "/v1/drains", tag = "reads", params(Services), responses(
    (status = 200, description = "As the replicas last reported it", body = FleetDrainsView),
))]
pub async fn drains(State(admin): Shared, Query(query): Query<Services>) -> Json<FleetDrainsView> {
    let names = query.services.split(',').map(str::trim);
    let names = names.filter(|name| !name.is_empty());
    let services: BTreeSet<_> = names.map(str::to_lowercase).collect();
    let listing = admin.list_replicas().await;
    let view = |replica: &Replica| {
        let version = |name: &String| Some((name.clone(), listing.drain_version(replica, name)?));
        let mut in_flight = replica.record.routing.in_flight.clone();
        in_flight.retain(|it| services.contains(&it.service));
        ReplicaDrainsView {
            id: replica.id.clone(),
            name: replica.record.name.clone(),
            responding: replica.is_responding,
            is_self: replica.is_self,
            versions: services.iter().filter_map(version).collect(),
            in_flight,
        }
    };
    let latest = |name: &String| (name.clone(), listing.latest_drain_version(name));
    let is_transient = |gap: &Gap| matches!(gap, Gap::Transient(_));
    Json(FleetDrainsView {
        versions: services.iter().map(latest).collect(),
        replicas: listing.replicas.iter().map(view).collect(),
        fresh: !listing.gaps.iter().any(is_transient),
        warnings: warnings(&listing),
        report_seconds: listing.report_delay.as_secs_f64(),
    })
}

impl Admin {
    pub fn count_problems(&self) -> usize {
        self.problems(&self.snapshots.load()).len()
    }

    async fn list_replicas(&self) -> Listing {
        self.replicas.list(self.count_problems()).await
    }
}

impl ReplicaView {
    fn new(replica: &Replica, listing: &Listing) -> Self {
        let record = &replica.record;
        let sources = record.sources.iter().map(|source| SourceView {
            name: source.name.clone(),
            loaded: source.loaded,
            healthy: source.error.is_none(),
            stale_seconds: source.stale_seconds,
            error: source.error.clone(),
        });
        let started = Duration::from_millis(record.started_ms.min(MAX_UNIX_MILLIS));
        let text = |time: SystemTime| humantime::format_rfc3339_millis(time).to_string();
        Self {
            name: record.name.clone(),
            version: record.version.clone(),
            started: text(UNIX_EPOCH + started),
            ready: record.ready,
            sources: sources.collect(),
            problems: record.problems,
            policy_current: replica.is_current == Some(true),
            policy_known: replica.is_current.is_some(),
            last_seen: text(replica.last_seen),
            responding: replica.is_responding || listing.follows_outage,
            is_self: replica.is_self,
            warnings: if replica.is_self {
                warnings(listing)
            } else {
                Vec::new()
            },
        }
    }
}

fn warnings(listing: &Listing) -> Vec<String> {
    let messages = listing.gaps.iter().map(Gap::message);
    messages.map(String::from).collect()
}
