//! The list of replicas: each keeps one record in the shared store, and any can read them all.
//!
//! The [`reporter`] writes this replica's [`record`] under its [`key`], at a [`pace`] that slows as
//! the fleet grows. A [`listing`] reads the others' records, only when someone asks, and the
//! [`timeline`] tells how old they are. Replicas never connect to each other.

mod key;
mod listing;
mod own_writes;
mod pace;
mod record;
mod reporter;
mod timeline;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tagway_discovery::{Feed, SharedStore};
use tagway_engine::state::Engine;
use tokio_util::sync::CancellationToken;

use crate::clock;
use crate::control::{PolicyStore, SnapshotStore};
pub use key::FolderUse;
use key::RecordKey;
pub use listing::{Gap, Listing, Replica};
use own_writes::OwnWrites;
use pace::Pace;
pub use pace::REPORT_ALLOWANCE;
pub use record::InFlight;
use record::ReplicaRecord;
use reporter::Reporter;
use timeline::Timeline;

/// How long a stop waits for the store to remove this replica's record.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// This replica's entry in the list, and its means to read the others'.
pub struct Replicas {
    name: String,
    key: RecordKey,
    started_ms: u64,
    /// `None` if policy is local, so that this replica is alone.
    store: Option<SharedStore>,
    policy: PolicyStore,
    snapshots: Arc<SnapshotStore>,
    feed: Feed,
    engine: Arc<Engine>,
    /// How many records the store had when this replica last looked.
    fleet_size: AtomicUsize,
    timeline: Mutex<Timeline>,
    own_writes: Mutex<OwnWrites>,
    reads: listing::Reads,
    leaving: CancellationToken,
    has_left: CancellationToken,
}

impl Replicas {
    pub fn new(
        name: String,
        folder: FolderUse,
        policy: PolicyStore,
        snapshots: Arc<SnapshotStore>,
        feed: Feed,
        engine: Arc<Engine>,
    ) -> Self {
        let config = snapshots.load().config.clone();
        let key = RecordKey::new(&config.startup, &name, folder);
        let prefix = match config.startup.kv_prefix.trim().trim_matches('/') {
            "" => "tagway-replicas".to_owned(),
            folder => format!("{folder}-replicas"),
        };
        Self {
            name,
            key,
            started_ms: clock::unix_millis(),
            store: policy.shared_store(&prefix),
            policy,
            snapshots,
            feed,
            engine,
            fleet_size: AtomicUsize::new(1),
            timeline: Mutex::default(),
            own_writes: Mutex::default(),
            reads: listing::Reads::default(),
            leaving: CancellationToken::new(),
            has_left: CancellationToken::new(),
        }
    }

    /// Keeps this replica's record current until [`Self::leave`] is called.
    pub async fn run(self: Arc<Self>, count_problems: impl Fn() -> usize + Send + Sync) {
        let _left = self.has_left.drop_guard_ref();
        match &self.store {
            Some(store) => Reporter::new(&self, store).run(count_problems).await,
            None => self.leaving.cancelled().await,
        }
    }

    /// Removes this replica's record. Call it once no request is in flight.
    pub async fn leave(&self) {
        self.leaving.cancel();
        let left = tokio::time::timeout(LEAVE_TIMEOUT, self.has_left.cancelled());
        if left.await.is_err() {
            tracing::warn!("the store did not answer, so this replica stays listed for now");
        }
    }

    fn pace(&self) -> Pace {
        Pace::of_fleet(self.fleet_size.load(Ordering::Relaxed))
    }

    /// This replica as it is now.
    fn own_record(&self, problems: usize) -> ReplicaRecord {
        let snapshot = self.snapshots.load();
        let sources = self.feed.sources().into_iter();
        ReplicaRecord {
            name: self.name.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            started_ms: self.started_ms,
            written_ms: clock::unix_millis(),
            heartbeat_ms: self.pace().heartbeat.as_millis() as u64,
            ready: snapshot.loaded && !self.engine.is_shutting_down(),
            sources: sources.map(Into::into).collect(),
            problems,
            routing: record::Routing::of(&snapshot, &self.snapshots.drains.list()),
        }
    }
}
