//! Checks the event streams against plain reads, and stands in for them while they fail.
//!
//! Each round reads the indexes of Nomad's tables of allocations and of registrations, which is
//! cheap. An index that the streams have not reached is only a suspicion, since a table spans all
//! namespaces and garbage collection sends no event. The round then reads the table and repairs the
//! catalog. A stream that does not go on to deliver what was repaired has failed.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::catalog::{Catalog, CatalogChanges, Indexes, ReadPlan, ReadResults, ServiceName};
use super::client::Client;
use super::events::{Event, Subject};
use super::settings::Namespaces;
use crate::api::{ApiError, Product};

/// The pause before a round: while the streams are trusted, and while they are not.
const AUDIT_INTERVAL: Duration = Duration::from_millis(800);
const POLLING_INTERVAL: Duration = Duration::from_millis(250);
/// The time that a stream gets to reach an index before the table is read.
const STREAM_HEAD_START: Duration = Duration::from_millis(200);
/// The time that a stream gets to deliver a change that a read has found.
const DELIVERY_TIMEOUT: Duration = Duration::from_millis(1500);
/// Lists are spaced by their size, to 500 entries a second.
const PAUSE_PER_LISTED_ENTRY: Duration = Duration::from_millis(2);
/// Services with no sign of change are read from a token bucket: 5 a second, in bursts of 200.
const SWEEP_INTERVAL: Duration = Duration::from_millis(200);
const SWEEP_BURST: u32 = 200;
/// The name of a job and of a service that need not exist: any response has the table's index.
const PLACEHOLDER: &str = "tagway-index";

/// The result of a round's first step, which reads indexes, or of its second, which reads tables.
pub(super) enum AuditResponse {
    Indexes(Indexes),
    ReadResults(ReadResults),
}

pub(super) enum AuditProgress {
    /// The round goes on to read tables.
    ListResponse,
    /// The round is over, and has made these repairs, which are usually none.
    Done(CatalogChanges),
    /// Nomad has lost state, or hides some now. Only a full list can tell what to hold.
    Diverged,
}

#[derive(Clone, Copy, PartialEq)]
enum RoundMode {
    /// The streams are trusted, and the round only checks them.
    Checking,
    /// The round stands in for the streams, so it begins sooner and does not wait for them.
    Polling,
}

/// The rounds of plain reads that run beside the streams.
pub(super) struct Audit {
    client: Arc<Client>,
    namespaces: Namespaces,
    request: JoinSet<Result<AuditResponse, ApiError>>,
    /// The indexes that the last round read.
    latest: Indexes,
    /// The indexes at which the allocations and the names of the services were last listed.
    listed: Indexes,
    next_list_at: Instant,
    sweep_full_at: Instant,
    /// The services of jobs whose allocations were repaired. They are read whatever the budget.
    urgent: BTreeSet<ServiceName>,
    /// The index of each subject's latest event since the round's reads began.
    event_at: HashMap<Subject, u64>,
    /// The subjects that were repaired and have had no event since, each with the time of the
    /// repair.
    undelivered: HashMap<Subject, Instant>,
}

impl Audit {
    /// `listed` are the indexes of the full list that the catalog was made from.
    pub fn start(client: Arc<Client>, namespaces: Namespaces, listed: Indexes) -> Self {
        let mut audit = Self {
            client,
            namespaces,
            request: JoinSet::new(),
            latest: listed,
            listed,
            next_list_at: Instant::now(),
            sweep_full_at: Instant::now(),
            urgent: BTreeSet::new(),
            event_at: HashMap::new(),
            undelivered: HashMap::new(),
        };
        audit.begin_round(RoundMode::Polling);
        audit
    }

    /// Records what the streams have delivered.
    pub fn record_events(&mut self, events: &[Event]) {
        for event in events {
            let subject = event.subject();
            self.undelivered.remove(&subject);
            self.event_at.insert(subject, event.index);
        }
    }

    /// Whether a repaired change has gone undelivered for too long since the last call.
    pub fn take_missed_change(&mut self) -> bool {
        let is_overdue = |found_at: &Instant| found_at.elapsed() >= DELIVERY_TIMEOUT;
        let missed = self.undelivered.values().any(is_overdue);
        if missed {
            self.undelivered.clear();
        }
        missed
    }

    /// Waits for the round's current read. Pass its result to [`Self::advance`]. Safe to cancel.
    pub async fn next(&mut self) -> Result<AuditResponse, ApiError> {
        let response = self.request.join_next().await.and_then(Result::ok);
        response.unwrap_or_else(|| {
            Err(ApiError::malformed(
                Product::Nomad,
                "it could not be read".to_owned(),
            ))
        })
    }

    /// Takes the round one step on. `delivered` is the index that the streams have reached, or
    /// `None` if they are not trusted.
    pub fn advance(
        &mut self,
        response: AuditResponse,
        catalog: &mut Catalog,
        delivered: Option<u64>,
    ) -> AuditProgress {
        let touched = match response {
            AuditResponse::Indexes(indexes) => {
                if indexes.allocations < self.latest.allocations
                    || indexes.services < self.latest.services
                {
                    return AuditProgress::Diverged;
                }
                self.latest = indexes;
                self.event_at.clear();
                let plan = self.plan(catalog, delivered.unwrap_or(0));
                if !plan.is_empty() {
                    let client = self.client.clone();
                    let read =
                        async move { plan.read(&client).await.map(AuditResponse::ReadResults) };
                    self.request.spawn(read);
                    return AuditProgress::ListResponse;
                }
                CatalogChanges::default()
            }
            AuditResponse::ReadResults(results) => {
                let entries = u32::try_from(results.listed_entries()).unwrap_or(u32::MAX);
                if entries > 0 {
                    self.next_list_at = Instant::now() + PAUSE_PER_LISTED_ENTRY * entries;
                }
                let Some(repairs) = catalog.repair(results, &self.event_at) else {
                    return AuditProgress::Diverged;
                };
                self.urgent.extend(catalog.services_of_jobs(&repairs.jobs));
                for subject in repairs.subjects {
                    self.undelivered.entry(subject).or_insert_with(Instant::now);
                }
                repairs.touched
            }
        };
        let trusts_streams = delivered.is_some() && self.undelivered.is_empty();
        self.begin_round(if trusts_streams {
            RoundMode::Checking
        } else {
            RoundMode::Polling
        });
        AuditProgress::Done(touched)
    }

    /// Chooses the reads for the tables whose index is ahead of the streams, within the rate
    /// limits.
    fn plan(&mut self, catalog: &Catalog, delivered: u64) -> ReadPlan {
        let now = Instant::now();
        let mut plan = ReadPlan::default();
        if now >= self.next_list_at {
            if self.latest.allocations > self.listed.allocations.max(delivered) {
                plan.allocations_in = self.namespaces.names();
                self.listed.allocations = self.latest.allocations;
            }
            if self.latest.services > self.listed.services.max(delivered) {
                plan.names_in = self.namespaces.names();
                self.listed.services = self.latest.services;
            }
        }
        let urgent = std::mem::take(&mut self.urgent);
        if self.latest.services > delivered {
            self.sweep_full_at = self.sweep_full_at.max(now);
            for name in catalog.services_read_before(self.latest.services) {
                if urgent.contains(&name) {
                    plan.services.push(name);
                } else if self.sweep_full_at < now + SWEEP_INTERVAL * SWEEP_BURST {
                    self.sweep_full_at += SWEEP_INTERVAL;
                    plan.services.push(name);
                }
            }
        }
        plan
    }

    fn begin_round(&mut self, mode: RoundMode) {
        let polling = mode == RoundMode::Polling;
        let client = self.client.clone();
        let namespace = self.namespaces.names().swap_remove(0);
        self.request.spawn(async move {
            sleep(if polling {
                POLLING_INTERVAL
            } else {
                AUDIT_INTERVAL
            })
            .await;
            let indexes = Indexes {
                allocations: allocations_index(&client, &namespace).await?,
                services: services_index(&client, &namespace).await?,
            };
            if !polling {
                sleep(STREAM_HEAD_START).await;
            }
            Ok(AuditResponse::Indexes(indexes))
        });
    }
}

/// The index of the latest change to an allocation in any namespace. It takes `read-job`.
pub(super) async fn allocations_index(client: &Client, namespace: &str) -> Result<u64, ApiError> {
    let path = ["job", PLACEHOLDER, "allocations"];
    client.get_in(namespace, &path).await?.index()
}

async fn services_index(client: &Client, namespace: &str) -> Result<u64, ApiError> {
    let path = ["service", PLACEHOLDER];
    client.get_in(namespace, &path).await?.index()
}
