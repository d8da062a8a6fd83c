//! Reads every replica's record, and compares each with the policy that the store has now.
//!
//! The policy's versions are read afresh from the store, since this replica may be the one that is
//! behind. A record is fetched only if its version has changed since the last listing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tagway_config::Drained;
use tagway_discovery::{PolicyScope, PolicyVersions, SharedStore, StoreError, Version};
use tokio::time::timeout_at;

use super::Replicas;
use super::pace::SWEEP_AGE;
use super::record::ReplicaRecord;
use super::reporter::denial;
use crate::clock;

/// A listing answers within this time, with whatever it has.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Half of the fetches that Consul's connection budget allows at once, so discovery keeps the rest.
const CONCURRENT_READS: usize = 3;

/// All replicas, this one included, in order of name.
pub struct Listing {
    pub replicas: Vec<Replica>,
    pub gaps: Vec<Gap>,
    /// Whether the store was down so lately that a silent replica may well be alive.
    pub follows_outage: bool,
    /// The policy that the store has, if it could be read.
    latest: Option<Arc<PolicyVersions>>,
    /// The longest that a replica of this fleet waits before it writes a change.
    pub report_delay: Duration,
}

/// Why a listing may be incomplete, as a sentence.
#[derive(Clone)]
pub enum Gap {
    /// The store did not answer in full, and may at the next try.
    Transient(String),
    /// A right is missing or a record is unreadable, so trying again will not help.
    Lasting(String),
}

pub struct Replica {
    /// Tells apart the processes that have one name, as during an upgrade.
    pub id: String,
    pub record: ReplicaRecord,
    pub is_self: bool,
    pub last_seen: SystemTime,
    pub is_responding: bool,
    /// Whether it routes by the latest policy. `None` if that could not be read.
    pub is_current: Option<bool>,
}

/// A record, or why it is unreadable.
type ParsedRecord = Result<ReplicaRecord, String>;

/// The state that listings share.
#[derive(Default)]
pub(super) struct Reads {
    /// The other replicas' records, by key.
    records: Mutex<BTreeMap<String, (Version, ParsedRecord)>>,
    /// The last read, and when it began. The lock lets one read run at a time.
    last: tokio::sync::Mutex<Option<(Instant, Read)>>,
}

/// What one read of the store found, beside the records.
#[derive(Clone, Default)]
struct Read {
    latest: Option<Arc<PolicyVersions>>,
    gap: Option<Gap>,
}

impl Gap {
    pub fn message(&self) -> &str {
        match self {
            Self::Transient(message) | Self::Lasting(message) => message,
        }
    }
}

impl Listing {
    /// The version of the service's drained list in the store, or 0 if it has none.
    pub fn latest_drain_version(&self, service: &str) -> u64 {
        let versions = self.latest.iter().flat_map(|it| it.of_key(Drained::KEY));
        let mut of_service = versions.filter(|(name, _)| *name == service);
        of_service.next().map_or(0, |(_, version)| version)
    }

    /// The version of the service's drained list that `replica` is known to route by.
    pub fn drain_version(&self, replica: &Replica, service: &str) -> Option<u64> {
        let routing = &replica.record.routing;
        if routing.is_truncated {
            return None;
        }
        if replica.is_current == Some(true) || !routing.scope.includes(service) {
            return Some(self.latest_drain_version(service));
        }
        Some(routing.drain_versions.get(service).copied().unwrap_or(0))
    }
}

impl Replicas {
    /// Lists the replicas. This one's entry is its present state, with its count of `problems`.
    pub async fn list(&self, problems: usize) -> Listing {
        let Read { latest, gap } = match &self.store {
            Some(store) => self.read_in_time(store).await,
            None => Read {
                latest: Some(Arc::default()),
                gap: None,
            },
        };
        let is_current = |record: &ReplicaRecord| {
            let routing = &record.routing;
            Some(latest.as_ref()?.digest(&routing.scope) == routing.digest)
        };
        let own = self.own_record(problems);
        let mut replicas = vec![Replica {
            id: process_id(&self.key.path),
            is_self: true,
            last_seen: SystemTime::now(),
            is_responding: true,
            is_current: is_current(&own),
            record: own,
        }];
        let mut gaps = Vec::from_iter(gap);
        let pace = self.pace();
        for (path, (version, record)) in self.reads.records.lock().iter() {
            let record = match record {
                Ok(record) => record,
                Err(cause) => {
                    gaps.push(Gap::Lasting(format!(
                        "a replica is left out, because {cause}"
                    )));
                    continue;
                }
            };
            let age = self.age(record, *version);
            let limit = pace.silence_limit(Duration::from_millis(record.heartbeat_ms));
            replicas.push(Replica {
                id: process_id(path),
                is_self: false,
                last_seen: SystemTime::now() - age,
                is_responding: age < limit,
                is_current: is_current(record),
                record: record.clone(),
            });
        }
        replicas.sort_by_cached_key(|it| (it.record.name.clone(), it.record.started_ms));
        let is_alone = replicas.len() == 1;
        Listing {
            replicas,
            gaps,
            follows_outage: self.own_writes.lock().show_recent_outage(clock::now()),
            latest,
            report_delay: if is_alone {
                Duration::ZERO
            } else {
                pace.debounce + 2 * super::pace::CHECK_INTERVAL
            },
        }
    }

    fn age(&self, record: &ReplicaRecord, version: Version) -> Duration {
        let by_clock = clock::unix_millis().saturating_sub(record.written_ms);
        let by_clock = Duration::from_millis(by_clock);
        self.timeline.lock().age(version, by_clock, clock::now())
    }

    /// Reads the store, unless a read that began after this call has done so meanwhile.
    async fn read_in_time(&self, store: &SharedStore) -> Read {
        let asked = clock::now();
        let shared_read = async {
            let mut last = self.reads.last.lock().await;
            if let Some((began, read)) = &*last
                && *began > asked
            {
                return read.clone();
            }
            let began = clock::now();
            let read = self.read(store).await;
            *last = Some((began, read.clone()));
            read
        };
        let read = timeout_at((asked + TIMEOUT).into(), shared_read).await;
        read.unwrap_or_else(|_| Read {
            latest: None,
            gap: Some(unread("the store did not answer in time")),
        })
    }

    async fn read(&self, store: &SharedStore) -> Read {
        let gap = match self.read_records(store).await {
            Ok(true) => None,
            // A listing that the token may not read just looks empty.
            outcome => Some(match (store.missing_right(&self.key.path).await, outcome) {
                (Ok(Some(right)), _) => Gap::Lasting(incomplete(&denial(&right))),
                (Err(error), _) | (_, Err(error)) => unread(&error.to_string()),
                _ => Gap::Transient(incomplete("even this replica is not in the store yet")),
            }),
        };
        match self.policy.read_versions(&self.named_services()).await {
            Ok(latest) => Read {
                latest: Some(Arc::new(latest)),
                gap,
            },
            Err(error) => {
                let unknown = format!("the latest policy is unknown: {error}");
                Read {
                    latest: None,
                    gap: gap.or(Some(Gap::Transient(unknown))),
                }
            }
        }
    }

    /// Brings the cached records up to date. Returns whether this replica's own is in the store.
    async fn read_records(&self, store: &SharedStore) -> Result<bool, StoreError> {
        let cache = &self.reads.records;
        let mut listed = store.list(&self.key.fleet).await?;
        self.sweep_and_count(store, &mut listed);
        let has_own = listed.remove(&self.key.path).is_some();
        {
            let mut cache = cache.lock();
            cache.retain(|path, _| listed.contains_key(path));
            listed.retain(|path, version| cache.get(path).is_none_or(|known| known.0 != *version));
        }
        let fetch = |(path, listed_version): (String, Version)| async move {
            let entry = match store.get::<ReplicaRecord>(&path).await {
                Ok(found) => found.map(|(record, version)| (version, Ok(record))),
                Err(error @ StoreError::Unavailable(_)) => return Err(error),
                Err(unreadable) => Some((listed_version, Err(unreadable.to_string()))),
            };
            match entry {
                Some(entry) => cache.lock().insert(path, entry),
                None => cache.lock().remove(&path),
            };
            Ok(())
        };
        let fetches = stream::iter(listed).map(fetch);
        let fetches = fetches.buffer_unordered(CONCURRENT_READS);
        fetches.try_collect::<()>().await?;
        Ok(has_own)
    }

    /// The services of the replicas that read policy by name, which the store cannot list.
    fn named_services(&self) -> BTreeSet<String> {
        let snapshot = self.snapshots.load();
        let records = self.reads.records.lock();
        let others = records.values().flat_map(|(_, record)| record);
        let scopes = others.map(|record| &record.routing.scope);
        let mut names = BTreeSet::new();
        for scope in scopes.chain([snapshot.policy_versions.scope()]) {
            if let PolicyScope::Services(services) = scope {
                names.extend(services.iter().cloned());
            }
        }
        names
    }

    /// Takes the long dead out of `listed`, deletes their records in the background, and sets this
    /// replica's pace by the number of the rest.
    pub(super) fn sweep_and_count(
        &self,
        store: &SharedStore,
        listed: &mut BTreeMap<String, Version>,
    ) {
        let (timeline, now) = (self.timeline.lock(), clock::now());
        let is_dead = |path: &String, version: &mut Version| {
            *path != self.key.path && timeline.least_age(*version, now) > SWEEP_AGE
        };
        let dead: Vec<_> = listed.extract_if(.., is_dead).collect();
        self.fleet_size.store(listed.len(), Ordering::Relaxed);
        if dead.is_empty() {
            return;
        }
        let store = store.clone();
        tokio::spawn(async move {
            for (path, version) in dead {
                if let Err(error) = store.delete(&path, version).await {
                    tracing::warn!(%error, "the record of a dead replica stays for now");
                    return;
                }
            }
        });
    }
}

/// The last part of a record's key, which is different for every process.
fn process_id(path: &str) -> String {
    path.rsplit(['-', '/']).next().unwrap_or(path).to_owned()
}

fn incomplete(cause: &str) -> String {
    format!("the list of replicas may be incomplete, because {cause}")
}

fn unread(cause: &str) -> Gap {
    Gap::Transient(format!(
        "the list of replicas may be incomplete or out of date: {cause}"
    ))
}
