//! The task that writes this replica's record: at each heartbeat, and soon after a change.
//!
//! The task also counts the fleet, which sets its pace, and deletes the records that dead processes
//! have left. A replica that cannot write goes on routing, and lists the problem `replica-list`.

use std::time::{Duration, Instant};

use tagway_config::Problem;
use tagway_discovery::{SharedStore, StoreError, Version};
use tokio::time::{sleep, timeout};

use super::Replicas;
use super::pace::{self, CHECK_INTERVAL};
use super::record::ReplicaRecord;
use crate::clock;

/// How long the first write waits for the routes, which saves a second write at most starts.
const LOAD_WAIT: Duration = Duration::from_secs(2);
/// The pause before writing to a store that is back after an outage. The policy's follower tells
/// lost policy from deleted policy by the store's index, and must read that before a write moves it.
const RECOVERY_PAUSE: Duration = Duration::from_secs(3);
const MAX_OUTAGE_RETRY_DELAY: Duration = Duration::from_secs(3);
const MAX_DENIAL_RETRY_DELAY: Duration = Duration::from_secs(15);
/// The failures in a row after which they are a problem, if no source's failure explains them.
const FAILURES_TO_REPORT: u32 = 16;
/// How long a count of the fleet holds. Only a write for a change renews it, so that a fleet at
/// rest reads nothing.
const COUNT_LIFETIME: Duration = Duration::from_secs(300);

pub struct Reporter<'a> {
    replicas: &'a Replicas,
    store: &'a SharedStore,
    /// The version of this replica's record in the store.
    version: Version,
    /// Whether the token has been seen to have every right, since the last failure.
    has_rights: bool,
    is_denied: bool,
    failures: u32,
    /// The writes that no change caused. The first write is one of them.
    heartbeats: u64,
    counted: Instant,
}

/// The reason for a write.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Heartbeat,
    Change,
}

impl<'a> Reporter<'a> {
    pub fn new(replicas: &'a Replicas, store: &'a SharedStore) -> Self {
        Self {
            replicas,
            store,
            version: Version::ABSENT,
            has_rights: false,
            is_denied: false,
            failures: 0,
            heartbeats: 0,
            counted: clock::now(),
        }
    }

    /// Writes the record until the replica leaves, and then deletes it. A stop never interrupts a
    /// write, which could then land after the deletion.
    pub async fn run(mut self, count_problems: impl Fn() -> usize + Send + Sync) {
        let replicas = self.replicas;
        let leaving = &replicas.leaving;
        let loaded = timeout(LOAD_WAIT, replicas.snapshots.loaded());
        leaving.run_until_cancelled(loaded).await;
        let mut cause = Cause::Heartbeat;
        while !leaving.is_cancelled() {
            match self.report(cause, &count_problems).await {
                Ok(record) => {
                    self.failures = 0;
                    let heartbeat = Duration::from_millis(record.heartbeat_ms);
                    replicas.own_writes.lock().record(heartbeat, clock::now());
                    self.heartbeats += u64::from(cause == Cause::Heartbeat);
                    let next = leaving.run_until_cancelled(self.next_cause(&record));
                    cause = next.await.unwrap_or(cause);
                }
                Err(error) => {
                    let pause = self.note_failure(&error);
                    leaving.run_until_cancelled(sleep(pause)).await;
                }
            }
        }
        if self.version != Version::ABSENT
            && let Err(error) = self.remove().await
        {
            tracing::warn!(%error, "this replica stays listed for now");
        }
    }

    /// Waits until the record that was written as `stored` must be written again.
    async fn next_cause(&self, stored: &ReplicaRecord) -> Cause {
        // The record has promised its own heartbeat, which a new count must not lengthen.
        let pace = pace::Pace {
            heartbeat: Duration::from_millis(stored.heartbeat_ms),
            ..self.replicas.pace()
        };
        let has_news = || self.replicas.own_record(0).has_news_over(stored);
        let change = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                if has_news() {
                    sleep(pace.next_debounce()).await;
                    if has_news() {
                        break;
                    }
                }
            }
        };
        match timeout(pace.next_heartbeat(), change).await {
            Ok(()) => Cause::Change,
            Err(_) => Cause::Heartbeat,
        }
    }

    /// Writes the record, with the checks and the tidying that are due. Returns what it wrote.
    async fn report(
        &mut self,
        cause: Cause,
        count_problems: &(impl Fn() -> usize + Sync),
    ) -> Result<ReplicaRecord, StoreError> {
        if !self.has_rights {
            self.check_rights().await?;
        }
        // The second count finds the replicas that started at the same time as this one.
        let is_count_due = match cause {
            Cause::Heartbeat => self.heartbeats < 2,
            Cause::Change => clock::now() > self.counted + COUNT_LIFETIME,
        };
        if is_count_due {
            self.count_fleet().await?;
        }
        if let Some(record) = self.write(count_problems()).await? {
            return Ok(record);
        }
        // A write whose answer was lost has landed, or else the record has gone.
        self.version = self.stored_version().await?;
        if self.version == Version::ABSENT {
            self.pause_for_recovery().await;
        }
        let conflict = || StoreError::Unavailable("another writer keeps changing it".into());
        self.write(count_problems()).await?.ok_or_else(conflict)
    }

    /// Returns the record that was written, or `None` if the stored one had another version.
    async fn write(&mut self, problems: usize) -> Result<Option<ReplicaRecord>, StoreError> {
        let replicas = self.replicas;
        let record = replicas.own_record(problems);
        let put = self.store.put(&replicas.key.path, &record, self.version);
        let Some(version) = put.await? else {
            return Ok(None);
        };
        replicas.timeline.lock().record(version, clock::now());
        self.version = version;
        if self.has_rights {
            self.set_problem(None);
        }
        Ok(Some(record))
    }

    /// Lists the problem of a missing right. A token that may write but not read or delete
    /// would otherwise go unnoticed.
    async fn check_rights(&mut self) -> Result<(), StoreError> {
        let was_cut_off = self.failures > 0 && !self.is_denied;
        self.is_denied = false;
        let missing = self.store.missing_right(&self.replicas.key.path).await?;
        self.is_denied = missing.is_some();
        self.has_rights = !self.is_denied;
        if let Some(right) = missing {
            self.set_problem(Some(denial(&right)));
        } else if was_cut_off {
            self.pause_for_recovery().await;
        }
        Ok(())
    }

    async fn pause_for_recovery(&self) {
        let pause = sleep(RECOVERY_PAUSE);
        self.replicas.leaving.run_until_cancelled(pause).await;
    }

    /// Counts the records, and deletes those of the processes that this one replaces.
    async fn count_fleet(&mut self) -> Result<(), StoreError> {
        let key = &self.replicas.key;
        let mut listed = self.store.list(&key.fleet).await?;
        if self.heartbeats == 0 {
            let replaced: Vec<_> = listed
                .extract_if(.., |path, _| key.replaces(path))
                .collect();
            for (path, version) in replaced {
                // A missing right has its own problem, and must not keep this replica unlisted.
                self.store.delete(&path, version).await.ok();
            }
        }
        self.replicas.sweep_and_count(self.store, &mut listed);
        self.counted = clock::now();
        Ok(())
    }

    /// Counts a failure, and returns how long to pause before the next try.
    fn note_failure(&mut self, error: &StoreError) -> Duration {
        self.failures = self.failures.saturating_add(1);
        self.has_rights = false;
        if self.is_denied {
            return pace::retry_delay(self.failures, MAX_DENIAL_RETRY_DELAY);
        }
        let sources = self.replicas.feed.sources();
        let is_outage = sources.iter().any(|source| source.failure.is_some());
        let should_report = self.failures >= FAILURES_TO_REPORT && !is_outage;
        let cause = format!("this replica's record cannot be written: {error}");
        self.set_problem(should_report.then_some(cause));
        pace::retry_delay(self.failures, MAX_OUTAGE_RETRY_DELAY)
    }

    fn set_problem(&self, cause: Option<String>) {
        let problem = cause.map(|cause| {
            let effect = "`tagway replicas` and `tagway drain --wait` may miss replicas";
            Problem::new("replica-list", format!("{effect}, because {cause}"))
        });
        self.replicas.feed.set_problem("replicas", problem);
    }

    async fn stored_version(&self) -> Result<Version, StoreError> {
        let key = &self.replicas.key;
        let listed = self.store.list(&key.fleet).await?;
        Ok(listed.get(&key.path).copied().unwrap_or(Version::ABSENT))
    }

    async fn remove(&self) -> Result<(), StoreError> {
        let path = &self.replicas.key.path;
        if !self.store.delete(path, self.version).await? {
            let version = self.stored_version().await?;
            self.store.delete(path, version).await?;
        }
        Ok(())
    }
}

/// Words a missing right as the cause of a problem or of an incomplete list.
pub fn denial(right: &str) -> String {
    format!(
        "the token lacks {right}; add consul-fleet.hcl or nomad-fleet.hcl from deploy/acl to it"
    )
}
