//! What a replica stores about itself. The field names are a stored format.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tagway_config::Drained;
use tagway_discovery::{PolicyScope, Record, SourceStatus};
use tagway_engine::upstream::Endpoint;
use utoipa::ToSchema;

use crate::control::{DrainingInstance, Snapshot};

/// These limits keep a record far below the 64 KiB that a Nomad Variable may hold.
const MAX_DRAIN_VERSIONS: usize = 32;
const MAX_BUSY_INSTANCES: usize = 128;

#[derive(Clone, Serialize, Deserialize)]
pub struct ReplicaRecord {
    pub name: String,
    pub version: String,
    pub started_ms: u64,
    pub written_ms: u64,
    /// The time within which the replica means to write again.
    pub heartbeat_ms: u64,
    pub ready: bool,
    pub sources: Vec<SourceState>,
    pub problems: usize,
    pub routing: Routing,
}

impl Record for ReplicaRecord {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SourceState {
    pub name: String,
    pub loaded: bool,
    pub stale_seconds: f64,
    pub error: Option<String>,
}

/// The policy that a replica routes by, and its requests to instances that should get no more.
#[derive(Clone, Serialize, Deserialize)]
pub struct Routing {
    pub scope: PolicyScope,
    /// A hash of the versions of all policy keys in `scope`.
    pub digest: u64,
    /// The version of each service's drained list, for the lists that were written last.
    pub drain_versions: BTreeMap<String, u64>,
    /// The drained and deregistered instances that still have requests.
    pub in_flight: Vec<InFlight>,
    /// Whether there are more such instances than `in_flight` has room for.
    pub is_truncated: bool,
}

/// The requests from one replica to one drained or deregistered instance.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct InFlight {
    pub service: String,
    pub id: String,
    pub node: String,
    pub requests: usize,
}

impl ReplicaRecord {
    /// Whether the two differ in a way that should not wait for the next heartbeat. Counts and
    /// error texts do wait, since they may change all the time.
    pub fn has_news_over(&self, stored: &Self) -> bool {
        let (new, old) = (&self.routing, &stored.routing);
        let sources = self.sources.iter().map(SourceState::summary);
        let busy = new.in_flight.iter().map(InFlight::instance);
        self.ready != stored.ready
            || sources.ne(stored.sources.iter().map(SourceState::summary))
            || (new.digest, &new.scope) != (old.digest, &old.scope)
            || new.is_truncated != old.is_truncated
            || busy.ne(old.in_flight.iter().map(InFlight::instance))
    }
}

impl SourceState {
    fn summary(&self) -> (&str, bool, bool) {
        (&self.name, self.loaded, self.error.is_some())
    }
}

impl From<SourceStatus> for SourceState {
    fn from(status: SourceStatus) -> Self {
        let (error, age) = status.failure.unzip();
        Self {
            name: status.source.name().into(),
            loaded: status.loaded,
            stale_seconds: age.unwrap_or_default().as_secs_f64(),
            error,
        }
    }
}

impl InFlight {
    fn instance(&self) -> [&str; 3] {
        [&self.service, &self.id, &self.node]
    }
}

impl Routing {
    pub fn of(snapshot: &Snapshot, leaving: &[DrainingInstance]) -> Self {
        let versions = &snapshot.policy_versions;
        let mut drain_versions: Vec<_> = versions.of_key(Drained::KEY).collect();
        drain_versions.sort_by_key(|(_, version)| Reverse(*version));
        let newest = drain_versions.into_iter().take(MAX_DRAIN_VERSIONS);

        let mut in_flight = busy_instances(snapshot, leaving);
        let is_truncated = in_flight.len() > MAX_BUSY_INSTANCES;
        in_flight.truncate(MAX_BUSY_INSTANCES);
        Self {
            scope: versions.scope().clone(),
            digest: versions.digest(versions.scope()),
            drain_versions: newest
                .map(|(service, version)| (service.to_owned(), version))
                .collect(),
            in_flight,
            is_truncated,
        }
    }
}

/// The drained instances and those that are leaving, if they have requests, in order of name.
fn busy_instances(snapshot: &Snapshot, leaving: &[DrainingInstance]) -> Vec<InFlight> {
    let mut endpoints: Vec<(&str, &Arc<Endpoint>)> = Vec::new();
    for service in snapshot.services.values() {
        if service.policy.drained.entries().next().is_some() {
            let drained = service.endpoints().filter(|(instance, _)| instance.drained);
            endpoints.extend(drained.map(|(_, endpoint)| (&*service.name, endpoint)));
        }
    }
    endpoints.extend(leaving.iter().map(|it| (&*it.service, &it.endpoint)));
    // An instance that Nomad is stopping may be both drained and leaving.
    endpoints.sort_by_key(|(_, endpoint)| Arc::as_ptr(endpoint));
    endpoints.dedup_by_key(|(_, endpoint)| Arc::as_ptr(endpoint));

    let mut totals = BTreeMap::<_, usize>::new();
    for (service, endpoint) in endpoints {
        let instance = (service, &endpoint.key.id, &endpoint.key.node);
        *totals.entry(instance).or_default() += endpoint.in_flight();
    }
    let busy = totals.into_iter().filter(|(_, requests)| *requests > 0);
    busy.map(|((service, id, node), requests)| InFlight {
        service: service.to_owned(),
        id: id.clone(),
        node: node.clone(),
        requests,
    })
    .collect()
}
