//! Shares the request counts of live rollouts between replicas.
//!
//! Each replica writes its own record to the shared store about once a second, and reads the
//! others'. So every replica judges a candidate by the traffic of all.

use std::collections::BTreeMap;

use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagway_config::Evidence;
use tagway_discovery::{Record, SharedStore, StoreError, Version};
use tagway_engine::telemetry::CohortCounts;
use tokio::time::sleep;

use super::Rollouts;
use crate::clock::unix_millis;
use crate::control::{RolloutRun, Service, StepCohorts};

const FOLDER: &str = "counts";
const SHARE_INTERVAL: Duration = Duration::from_secs(1);
/// A replica that has died leaves its record behind. That counts while its rollouts last, and is
/// then deleted once it is this old.
const RECORD_TTL_MILLIS: u64 = 600_000;

/// The attempts of one step. Both sides cover the same time and the same routes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StepCounts {
    pub candidate: CohortCounts,
    pub baseline: CohortCounts,
}

/// A replica's counts, as they are stored.
#[derive(Clone, Default, Serialize, Deserialize)]
struct ReplicaRecord {
    /// When the record was made, in Unix milliseconds.
    written: u64,
    /// For each service, the id of its run and the counts of each step.
    runs: BTreeMap<String, (u64, Vec<StepCounts>)>,
}

impl Record for ReplicaRecord {
    const FORMAT: u32 = 1;
}

/// The other replicas' records, by key.
#[derive(Default)]
pub struct PeerRecords(Mutex<BTreeMap<String, (ReplicaRecord, Version)>>);

impl StepCounts {
    fn plus(self, other: &Self) -> Self {
        Self {
            candidate: self.candidate + other.candidate,
            baseline: self.baseline + other.baseline,
        }
    }
}

fn own_step_counts(rollout_run: &RolloutRun) -> Vec<StepCounts> {
    let read = |step: &StepCohorts| StepCounts {
        candidate: step.candidate.read(),
        baseline: step.baseline.read(),
    };
    rollout_run.cohorts.iter().map(read).collect()
}

/// The candidate's totals and the baseline's, over all steps.
pub fn evidence(step_counts: &[StepCounts]) -> [Evidence; 2] {
    let total = step_counts
        .iter()
        .fold(StepCounts::default(), StepCounts::plus);
    [total.candidate, total.baseline].map(|cohort| {
        let micros = |quantile| Some(cohort.latency.quantile(quantile)?.as_micros() as u64);
        Evidence {
            requests: cohort.attempts,
            errors: cohort.errors,
            p50_micros: micros(0.5),
            p99_micros: micros(0.99),
        }
    })
}

impl Rollouts {
    /// The counts of each step of the service's live rollout: this replica's as of now, plus the
    /// others' as last read.
    pub(super) fn step_counts(&self, service: &Service) -> Vec<StepCounts> {
        let Some(rollout_run) = &service.rollout_run else {
            return Vec::new();
        };
        let mut step_counts = own_step_counts(rollout_run);
        let peers = self.peers.0.lock();
        let runs = peers
            .values()
            .filter_map(|(record, _)| record.runs.get(&*service.name));
        for (_, theirs) in runs.filter(|(run, _)| *run == rollout_run.id) {
            for (ours, theirs) in step_counts.iter_mut().zip(theirs) {
                *ours = ours.plus(theirs);
            }
        }
        step_counts
    }

    /// Exchanges counts with the other replicas while any rollout is live. It never returns.
    pub(super) async fn share_counts(&self) {
        let Some(store) = &self.shared else {
            return std::future::pending().await;
        };
        let key = format!("{FOLDER}/{:016x}", fastrand::u64(..));
        let mut written = ReplicaRecord::default();
        loop {
            self.until_any(|service| service.rollout_run.is_some())
                .await;
            sleep(SHARE_INTERVAL).await;
            let shared = self.exchange_counts(store, &key, &mut written).await;
            let is_needed = self.services().iter().any(|it| it.rollout_run.is_some());
            let outcome = match shared {
                Err(cause) if is_needed => {
                    Err(format!("the replicas cannot share their counts: {cause}"))
                }
                _ => Ok(()),
            };
            self.report("counts", None, outcome);
        }
    }

    /// Writes this replica's record if it differs from `written`, and then reads the others'.
    async fn exchange_counts(
        &self,
        store: &SharedStore,
        own_key: &str,
        written: &mut ReplicaRecord,
    ) -> Result<(), StoreError> {
        let services = self.services();
        let runs = services.iter().filter_map(|service| {
            let rollout_run = service.rollout_run.as_ref()?;
            Some((
                service.name.to_string(),
                (rollout_run.id, own_step_counts(rollout_run)),
            ))
        });
        let own = ReplicaRecord {
            written: unix_millis(),
            runs: runs.collect(),
        };
        let mut listed = store.list(FOLDER).await?;
        let version = listed.remove(own_key);
        if own.runs.is_empty() {
            if let Some(version) = version {
                store.delete(own_key, version).await?;
            }
        } else if version.is_none() || own.runs != written.runs {
            store
                .put(own_key, &own, version.unwrap_or(Version::ABSENT))
                .await?;
        }
        *written = own;
        self.read_peers(store, listed, written).await
    }

    /// Reads those of the `listed` records that have changed, and deletes those that have expired.
    async fn read_peers(
        &self,
        store: &SharedStore,
        listed: BTreeMap<String, Version>,
        own: &ReplicaRecord,
    ) -> Result<(), StoreError> {
        self.peers
            .0
            .lock()
            .retain(|key, _| listed.contains_key(key));
        for (key, version) in listed {
            let known = self.peers.0.lock().get(&key).cloned();
            let read = match known.filter(|(_, known)| *known == version) {
                None => store.get::<ReplicaRecord>(&key).await,
                known => Ok(known),
            };
            let (record, version) = match read {
                Ok(Some(record)) => record,
                Err(cause @ StoreError::Unavailable(_)) => return Err(cause),
                // A damaged record must not hide the others.
                _ => continue,
            };
            let is_ours = |(name, (run, _)): (&String, &(u64, _))| {
                own.runs.get(name).is_some_and(|(id, _)| id == run)
            };
            if !record.runs.iter().any(is_ours)
                && record.written.saturating_add(RECORD_TTL_MILLIS) < unix_millis()
            {
                store.delete(&key, version).await?;
            }
            self.peers.0.lock().insert(key, (record, version));
        }
        Ok(())
    }
}
