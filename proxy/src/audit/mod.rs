//! The audit trail: who changed which service's policy, and how each rollout ended.
//!
//! An [`entry`] first joins this replica's queue. One task moves the queue to the [`ring`] of pages
//! in the shared store, and tries again for as long as that fails. So the trail never fails a
//! policy write, and costs the store nothing while nobody writes or reads it.

mod entry;
mod ring;
#[cfg(test)]
mod tests;

use std::collections::{HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::{Problem, StartupSettings};
use tagway_discovery::{ProblemReporter, SharedStore, StoreError};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

pub use entry::{AuditEntry, AuditKind, describe_maintenance, describe_rollout, describe_traffic};
use ring::{PAGE_LEN, Ring};

use crate::control::PolicyStore;

/// A trail with fewer entries than this has dropped none.
pub const MIN_ENTRIES_KEPT: usize = (ring::SLOTS as usize - 1) * PAGE_LEN;

const PROBLEM_KIND: &str = "audit-trail";
const MAX_QUEUE_LEN: usize = 1000;
/// How long a policy write's response waits for its entry to be stored.
const WRITE_WAIT: Duration = Duration::from_secs(1);
const READ_WAIT: Duration = Duration::from_secs(2);
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);
/// A store that takes longer than this over one page is reported.
const SLOW_STORE_LIMIT: Duration = Duration::from_secs(3);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// This replica's access to the trail of all replicas.
pub struct AuditTrail {
    /// `None` if there is no store. The queue is then the whole trail.
    ring: Option<Ring>,
    /// A sentence that says what the store must allow.
    needs: String,
    replica: parking_lot::Mutex<String>,
    problems: ProblemReporter,
    queue: watch::Sender<Queue>,
    /// Tells the task to try now.
    wake: Notify,
}

/// The entries that are not in the store yet, oldest first.
#[derive(Default)]
struct Queue {
    entries: VecDeque<AuditEntry>,
    /// Counts the failed attempts, so that those who wait for an attempt learn of its end.
    failures: u64,
    /// Counts the entries for which the queue had no room.
    dropped: u64,
}

impl AuditTrail {
    /// A trail that lies beside the policy: in Consul, in Nomad or in the state folder.
    pub fn new(
        startup: &StartupSettings,
        policy: &PolicyStore,
        replica: String,
        problems: ProblemReporter,
    ) -> Self {
        let prefix = match startup.kv_prefix.trim_matches('/') {
            "" => "tagway-audit".to_owned(),
            folder => format!("{folder}-audit"),
        };
        let needs = match policy {
            PolicyStore::Consul(_) => format!(
                "Consul must be reachable, and the token needs key_prefix \"{prefix}/\" {{ policy = \"write\" }}"
            ),
            PolicyStore::Nomad(_) => format!(
                "Nomad must be reachable, and the token needs the rights to read and write the Variables {prefix}/*"
            ),
            PolicyStore::Local(_) => "The state folder must be writable".to_owned(),
        };
        let state_dir = startup.state_dir.as_deref();
        let local = state_dir.map(|folder| SharedStore::local(Some(folder), &prefix));
        let store = policy.shared_store(&prefix).or(local);
        Self {
            needs,
            ..Self::in_store(store, replica, problems)
        }
    }

    /// A trail in `store`, or with `None` in memory.
    pub fn in_store(
        store: Option<SharedStore>,
        replica: String,
        problems: ProblemReporter,
    ) -> Self {
        Self {
            ring: store.map(Ring::new),
            needs: String::new(),
            replica: replica.into(),
            problems,
            queue: watch::Sender::default(),
            wake: Notify::new(),
        }
    }

    /// Sets the name that entries carry, which is final only once the admin port is bound.
    pub fn set_replica(&self, name: String) {
        *self.replica.lock() = name;
    }

    /// Adds an entry. This replica shows it at once, and the others once it is stored.
    pub fn add(&self, mut entry: AuditEntry) {
        entry.replica.clone_from(&self.replica.lock());
        entry.shorten();
        self.queue.send_modify(|queue| {
            if queue.entries.len() == MAX_QUEUE_LEN {
                queue.entries.pop_front();
                queue.dropped += u64::from(self.ring.is_some());
            }
            queue.entries.push_back(entry);
        });
        self.wake.notify_one();
    }

    /// Waits, for a moment at most, until the entries added so far are stored.
    pub async fn wait_until_stored(&self) {
        self.flush(WRITE_WAIT).await;
    }

    /// Makes a last attempt to store the queue, and logs what is lost.
    pub async fn finish(&self) {
        self.flush(SHUTDOWN_WAIT).await;
        let entries = self.queue.borrow().entries.len();
        if entries > 0 && self.ring.is_some() {
            tracing::warn!(entries, "audit entries were never stored");
        }
    }

    /// Returns once the present entries are stored, an attempt has failed, or `limit` has passed.
    async fn flush(&self, limit: Duration) {
        let mut queue = self.queue.subscribe();
        let (newest, failures) = {
            let queue = queue.borrow();
            (queue.entries.back().map(|entry| entry.id), queue.failures)
        };
        if self.ring.is_none() || newest.is_none() {
            return;
        }
        self.wake.notify_one();
        let is_over = |queue: &Queue| {
            queue.failures != failures || queue.entries.iter().all(|it| Some(it.id) != newest)
        };
        timeout(limit, queue.wait_for(is_over)).await.ok();
    }

    /// Returns the whole trail, oldest first. If it may be incomplete, a sentence says why.
    pub async fn entries(&self) -> (Vec<AuditEntry>, Option<String>) {
        // The queue is read first, so that an entry which is stored meanwhile is not missed.
        let queued = self.queue.borrow().entries.clone();
        let (mut entries, warning) = match &self.ring {
            Some(ring) => self.stored_entries(ring).await,
            None => (Vec::new(), None),
        };
        entries.extend(queued);
        let mut seen = HashSet::new();
        entries.retain(|entry| seen.insert(entry.id));
        entries.sort_by_key(|entry| entry.time);
        (entries, warning)
    }

    async fn stored_entries(&self, ring: &Ring) -> (Vec<AuditEntry>, Option<String>) {
        let read = timeout(READ_WAIT, ring.read()).await;
        match read.unwrap_or_else(|_| Err(slow_store())) {
            Ok(contents) => {
                let warning = (contents.lost_pages > 0).then(|| {
                    let lost = contents.lost_pages * PAGE_LEN;
                    format!("The audit trail is damaged, so up to {lost} entries are missing.")
                });
                (contents.entries, warning)
            }
            Err(cause) => {
                let warning = format!(
                    "The audit trail cannot be read, so writes and verdicts may be missing: {cause}. {}.",
                    self.needs
                );
                (ring.last_copy(), Some(tagway_config::mask(&warning)))
            }
        }
    }

    /// Moves the queue to the store whenever it has entries. It never returns.
    pub async fn run(self: Arc<Self>) {
        let Some(ring) = &self.ring else {
            return std::future::pending().await;
        };
        let mut is_retry = false;
        loop {
            if self.queue.borrow().entries.is_empty() {
                self.report_recovery();
                self.wake.notified().await;
                continue;
            }
            let mut attempt = pin!(self.store_some(ring, is_retry));
            let outcome = match timeout(SLOW_STORE_LIMIT, &mut attempt).await {
                Ok(outcome) => outcome,
                Err(_) if is_retry => attempt.await,
                Err(_) => {
                    self.report(&slow_store());
                    attempt.await
                }
            };
            is_retry = outcome.is_err();
            if let Err(cause) = outcome {
                self.report(&cause);
                self.queue.send_modify(|queue| queue.failures += 1);
                timeout(RETRY_INTERVAL, self.wake.notified()).await.ok();
            }
        }
    }

    /// Stores the oldest entries of the queue, up to a page of them.
    async fn store_some(&self, ring: &Ring, is_retry: bool) -> Result<(), StoreError> {
        // The attempt that failed may have been stored all the same, with only its answer lost.
        if is_retry {
            self.dequeue(&ring.read().await?.entries);
        }
        let batch = Vec::from_iter(self.queue.borrow().entries.iter().take(PAGE_LEN).cloned());
        if !batch.is_empty() {
            let stored = ring.append(&batch).await?;
            self.dequeue(&batch[..stored]);
        }
        Ok(())
    }

    fn dequeue(&self, stored: &[AuditEntry]) {
        let stored: HashSet<_> = stored.iter().map(|entry| entry.id).collect();
        self.queue
            .send_modify(|queue| queue.entries.retain(|entry| !stored.contains(&entry.id)));
    }

    fn report(&self, cause: &StoreError) {
        let fate = if self.queue.borrow().dropped > 0 {
            "too many wait, so the oldest are being dropped"
        } else {
            "only this replica shows them"
        };
        let message = format!(
            "new entries of the audit trail cannot be stored, and {fate}: {cause}. {}",
            self.needs
        );
        let problem = Problem::new(PROBLEM_KIND, message);
        self.problems.set(PROBLEM_KIND, Some(problem));
    }

    fn report_recovery(&self) {
        self.problems.set(PROBLEM_KIND, None);
        self.queue.send_modify(|queue| {
            let entries = std::mem::take(&mut queue.dropped);
            if entries > 0 {
                tracing::warn!(entries, "audit entries were dropped while the store failed");
            }
        });
    }
}

fn slow_store() -> StoreError {
    StoreError::Unavailable("the store has not answered in time".into())
}
