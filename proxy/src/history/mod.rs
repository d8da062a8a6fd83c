//! The history is this replica's memory of the last hour of traffic, and of the latest events.
//!
//! The [`recorder`] polls what the proxy already keeps, so no request does any work for it. Traffic
//! goes from the [`sampler`] to the [`traffic_log`]. Events come from the [`changes`] between
//! snapshots and from the tracker of [`problems`], and go to the [`event_log`]. [`storage`] keeps
//! both logs in the state folder, and a [`query`] reads them and merges in the audit [`trail`].

mod changes;
mod event;
mod event_log;
mod journal;
mod problems;
mod query;
mod recorder;
mod sampler;
mod storage;
mod traffic_log;
mod trail;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tagway_config::Problem;
use tagway_discovery::ProblemReporter;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub use event::{Event, EventType, format_time};
pub use problems::{OpenProblems, ProblemView};
pub use query::{Answer, Query};
pub use sampler::{Sampler, TrafficView};
pub use trail::Trail;

use crate::clock::unix_millis;
use crate::control::SnapshotStore;
use problems::ProblemTracker;
use recorder::Recorder;
use storage::{Outcome, Save, Storage};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Snapshots that follow each other faster than this are compared as one.
const MIN_CHANGE_INTERVAL: Duration = Duration::from_millis(20);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// After a failed save, the next one waits this many times as long as the failure took. Each try
/// writes a whole journal, and must not keep a nearly full disk full.
const RETRY_PAUSE_FACTOR: u32 = 10;
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);

pub struct History {
    snapshots: Arc<SnapshotStore>,
    recorder: Mutex<Recorder>,
    tracker: Mutex<ProblemTracker>,
    /// `None` if there is no state folder, or this process has given it up. Only blocking threads
    /// take this lock.
    storage: Mutex<Option<Storage>>,
    /// How the last save ended. `None` until the first, which reads the stored history.
    last_save: watch::Sender<Option<Outcome>>,
}

impl History {
    /// Returns an empty history, which touches `state_dir` only from [`Self::keep_saved`] on.
    pub fn new(
        snapshots: Arc<SnapshotStore>,
        state_dir: Option<&Path>,
        problems: ProblemReporter,
    ) -> Self {
        Self {
            snapshots,
            recorder: Mutex::new(Recorder::new(unix_millis())),
            tracker: Mutex::default(),
            storage: Mutex::new(state_dir.map(|folder| Storage::new(folder, problems))),
            last_save: watch::Sender::new(None),
        }
    }

    /// Records an event of the process itself, such as its start.
    pub fn record(&self, event: EventType, message: &str) {
        let event = Event::new(SystemTime::now(), event, "", message.into());
        self.recorder.lock().events.push(event);
    }

    /// Returns the problems that `list` gives, each with its time, and records their changes.
    /// `list` runs under a lock, so that an older list never follows a newer one.
    pub fn track_problems(&self, list: impl FnOnce() -> Vec<Problem>) -> OpenProblems {
        let mut tracker = self.tracker.lock();
        let problems = list();
        // A change goes into the log before the problem that it has caused.
        self.record_changes();
        let now = SystemTime::now();
        let open = tracker.update(problems, now);
        self.recorder.lock().record_problems(open.clone(), now);
        open.clone()
    }

    /// Records changes and traffic, and the problems that `list` gives, until the task is dropped.
    pub async fn keep_recording(&self, list: impl Fn() -> Vec<Problem>) {
        let polling = async {
            loop {
                self.track_problems(&list);
                self.catch_up();
                sleep(POLL_INTERVAL).await;
            }
        };
        let following = async {
            loop {
                let seen = self.record_changes();
                sleep(MIN_CHANGE_INTERVAL).await;
                let is_newer = || self.snapshots.load().generation > seen;
                self.snapshots.until(is_newer).await;
            }
        };
        tokio::join!(polling, following);
    }

    /// Reads the stored history, and then saves what is new until the task is dropped.
    pub async fn keep_saved(self: Arc<Self>) {
        loop {
            let began = Instant::now();
            let outcome = self.save(Save::Routine).await;
            self.last_save.send_replace(Some(outcome));
            let mut pause = SAVE_INTERVAL;
            if outcome == Outcome::Failed {
                pause = (began.elapsed() * RETRY_PAUSE_FACTOR).clamp(pause, MAX_RETRY_PAUSE);
            }
            sleep(pause).await;
        }
    }

    /// Saves everything up to now, and leaves the state folder to the next process.
    pub async fn stop_saving(self: &Arc<Self>) {
        self.catch_up();
        let now = SystemTime::now();
        self.recorder.lock().record_problems_at_stop(now);
        if self.save(Save::Last).await == Outcome::Failed {
            tracing::error!("the latest history could not be saved");
        }
    }

    async fn save(self: &Arc<Self>, save: Save) -> Outcome {
        let history = self.clone();
        let saving = spawn_blocking(move || {
            let mut storage = history.storage.lock();
            let outcome = storage.as_mut().map(|it| it.save(&history.recorder, save));
            if save == Save::Last {
                *storage = None;
            }
            outcome.unwrap_or(Outcome::Saved)
        });
        saving.await.unwrap_or(Outcome::Failed)
    }

    /// Records what has happened since the last call.
    fn catch_up(&self) {
        self.record_changes();
        let mut recorder = self.recorder.lock();
        let snapshot = self.snapshots.load();
        recorder.record_ejections(&snapshot);
        recorder.record_traffic(&snapshot, unix_millis());
    }

    /// Records the newest snapshot's changes, and returns its generation.
    fn record_changes(&self) -> u64 {
        // The lock comes first, so that an older snapshot never follows a newer one.
        let mut recorder = self.recorder.lock();
        let snapshot = self.snapshots.load();
        recorder.record_changes(&snapshot, SystemTime::now());
        snapshot.generation
    }
}
