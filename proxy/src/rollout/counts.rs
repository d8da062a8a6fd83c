//! The counts of all replicas. Each writes its own record in the shared store, and reads the others'.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagway_config::Evidence;
use tagway_discovery::{Record, SharedStore, StoreError, Version};
use tagway_engine::telemetry::{CohortCounts, CohortStats};
use tokio::time::sleep;

use super::{Rollouts, now};
use crate::control::{Service, Trial};

const FOLDER: &str = "counts";
const PAUSE: Duration = Duration::from_secs(1);
/// In milliseconds. A replica that has died leaves its record, which counts while its rollouts last.
const KEPT_UNUSED: u64 = 600_000;

/// One step's attempts. Both sides cover the same time and the same routes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Period {
    pub candidate: CohortCounts,
    pub baseline: CohortCounts,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Counts {
    written: u64,
    /// By service: the run, and its steps.
    runs: BTreeMap<String, (u64, Vec<Period>)>,
}

impl Record for Counts {
    const FORMAT: u32 = 1;
}

/// The other replicas' records, by key.
#[derive(Default)]
pub struct Peers(Mutex<BTreeMap<String, (Counts, Version)>>);

impl Period {
    fn plus(self, other: &Self) -> Self {
        Self {
            candidate: self.candidate + other.candidate,
            baseline: self.baseline + other.baseline,
        }
    }
}

fn own_periods(trial: &Trial) -> Vec<Period> {
    let read = |[candidate, baseline]: &[Arc<CohortStats>; 2]| Period {
        candidate: candidate.read(),
        baseline: baseline.read(),
    };
    trial.arms.iter().map(read).collect()
}

pub fn evidence(periods: &[Period]) -> [Evidence; 2] {
    let total = periods.iter().fold(Period::default(), Period::plus);
    [total.candidate, total.baseline].map(|tally| {
        let micros = |quantile| Some(tally.latency.quantile(quantile)?.as_micros() as u64);
        Evidence {
            requests: tally.attempts,
            errors: tally.errors,
            p50_micros: micros(0.5),
            p99_micros: micros(0.99),
        }
    })
}

impl Rollouts {
    /// One for each step of the service's live rollout: our counts of this moment, and the others' last.
    pub(super) fn periods(&self, service: &Service) -> Vec<Period> {
        let Some(trial) = &service.trial else {
            return Vec::new();
        };
        let mut periods = own_periods(trial);
        let peers = self.peers.0.lock();
        let runs = peers
            .values()
            .filter_map(|(counts, _)| counts.runs.get(&*service.name));
        for (_, theirs) in runs.filter(|(run, _)| *run == trial.run) {
            for (ours, theirs) in periods.iter_mut().zip(theirs) {
                *ours = ours.plus(theirs);
            }
        }
        periods
    }

    pub(super) async fn share_counts(&self) {
        let Some(store) = &self.shared else {
            return std::future::pending().await;
        };
        let key = format!("{FOLDER}/{:016x}", fastrand::u64(..));
        let mut written = Counts::default();
        loop {
            self.until_any(|service| service.trial.is_some()).await;
            sleep(PAUSE).await;
            let shared = self.exchange_counts(store, &key, &mut written).await;
            let is_needed = self.services().iter().any(|it| it.trial.is_some());
            let outcome = match shared {
                Err(cause) if is_needed => {
                    Err(format!("the replicas cannot share their counts: {cause}"))
                }
                _ => Ok(()),
            };
            self.report("counts", None, outcome);
        }
    }

    async fn exchange_counts(
        &self,
        store: &SharedStore,
        own_key: &str,
        written: &mut Counts,
    ) -> Result<(), StoreError> {
        let services = self.services();
        let runs = services.iter().filter_map(|service| {
            let trial = service.trial.as_ref()?;
            Some((service.name.to_string(), (trial.run, own_periods(trial))))
        });
        let own = Counts {
            written: now(),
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

        self.peers
            .0
            .lock()
            .retain(|key, _| listed.contains_key(key));
        for (key, version) in listed {
            let known = self.peers.0.lock().get(&key).cloned();
            let read = match known.filter(|(_, known)| *known == version) {
                None => store.get::<Counts>(&key).await,
                known => Ok(known),
            };
            let (counts, version) = match read {
                Ok(Some(record)) => record,
                Err(cause @ StoreError::Unavailable(_)) => return Err(cause),
                // One damaged record must not hide the others.
                _ => continue,
            };
            let is_ours = |(name, (run, _)): (&String, &(u64, _))| {
                written.runs.get(name).is_some_and(|own| own.0 == *run)
            };
            if !counts.runs.iter().any(is_ours)
                && counts.written.saturating_add(KEPT_UNUSED) < now()
            {
                store.delete(&key, version).await?;
            }
            self.peers.0.lock().insert(key, (counts, version));
        }
        Ok(())
    }
}
