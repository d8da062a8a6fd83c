//! Keeps the history in the state folder, as one journal of events and one of traffic.
//!
//! A save appends what is new. A journal is written anew from memory once most of it is out of
//! date, and after any fault, which mends damage and catches up after a full disk alike. The
//! recorder is locked for one line at a time, and never during I/O. Every method blocks.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_config::Problem;
use tagway_discovery::ProblemReporter;

use super::event_log::EventLog;
use super::journal::{Journal, create_private};
use super::recorder::Recorder;
use super::traffic_log::Period;
use crate::clock::unix_millis;

/// The period under way is saved as it grows only if it has at most this many pools. A larger one
/// is saved once, when it has ended.
const MAX_POOLS_SAVED_EARLY: usize = 100;
/// A journal may hold twice what memory holds, and this many events or samples more.
const SPARE_EVENTS: usize = 1000;
const SPARE_SAMPLES: usize = 20_000;
/// Damage is mended at once, so its problem stays listed for this long to be seen.
const DAMAGE_LISTED_FOR: Duration = Duration::from_secs(60);
const DAMAGE_KEY: &str = "history damage";
const WRITE_KEY: &str = "history write";

pub struct Storage {
    folder: PathBuf,
    problems: ProblemReporter,
    /// Held from the first read on. Two replicas may be given the same state folder, and only one
    /// of them may append.
    lock: Option<File>,
    events: Journal,
    traffic: Journal,
    events_in_file: usize,
    samples_in_file: usize,
    damage_found: Option<Instant>,
}

/// How a save has ended.
#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Saved,
    Failed,
    /// Another process keeps its history in the folder.
    FolderInUse,
}

/// Whether a save is the process's last, which must leave nothing out.
#[derive(Clone, Copy, PartialEq)]
pub enum Save {
    Routine,
    Last,
}

impl Storage {
    pub fn new(state_dir: &Path, problems: ProblemReporter) -> Self {
        let folder = state_dir.join("history");
        Self {
            events: Journal::new(folder.join("events.jsonl")),
            traffic: Journal::new(folder.join("traffic.jsonl")),
            folder,
            problems,
            lock: None,
            events_in_file: 0,
            samples_in_file: 0,
            damage_found: None,
        }
    }

    /// Saves what is new. The first save that gets the folder reads the stored history before that.
    pub fn save(&mut self, recorder: &Mutex<Recorder>, save: Save) -> Outcome {
        let is_stale = |found: &mut Instant| found.elapsed() > DAMAGE_LISTED_FOR;
        if self.damage_found.take_if(is_stale).is_some() {
            self.problems.set(DAMAGE_KEY, None);
        }
        let outcome = self.try_save(recorder, save);
        let problem = outcome.as_ref().err().map(|cause| {
            let folder = self.folder.display();
            let message = format!(
                "{folder}: the history cannot be saved: {cause}; it is kept in memory until it can be"
            );
            Problem::new("state-file", message)
        });
        self.problems.set(WRITE_KEY, problem);
        outcome.unwrap_or(Outcome::Failed)
    }

    fn try_save(&mut self, recorder: &Mutex<Recorder>, save: Save) -> io::Result<Outcome> {
        if !self.folder.is_dir() {
            let mut private = DirBuilder::new();
            private.recursive(true).mode(0o700).create(&self.folder)?;
        }
        if self.lock.is_none() {
            let lock = create_private(&self.folder.join("lock"))?;
            // A file system without locks must still take the writes.
            if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
                return Ok(Outcome::FolderInUse);
            }
            self.lock = Some(lock);
            self.restore(recorder);
        }
        self.save_events(recorder)?;
        self.save_traffic(recorder, save)?;
        Ok(Outcome::Saved)
    }

    fn restore(&mut self, recorder: &Mutex<Recorder>) {
        let mut earlier = EventLog::default();
        let events = self.events.read(|event| {
            self.events_in_file += 1;
            earlier.push_saved(event);
        });
        recorder.lock().events.prepend(earlier);
        let traffic = self.traffic.read(|period: Period| {
            self.samples_in_file += period.pools.len();
            recorder.lock().traffic.put_saved(period, unix_millis());
        });

        let mut faults = Vec::new();
        for (journal, outcome) in [(&self.events, events), (&self.traffic, traffic)] {
            if let Err(cause) = outcome {
                let path = journal.path().display();
                faults.push(format!("{path}: cannot be read in full: {cause}"));
            }
        }
        if !faults.is_empty() {
            let faults = faults.join("; ");
            let message =
                format!("{faults}; that part of the history is lost, and the rest is kept");
            self.damage_found = Some(Instant::now());
            let problem = Problem::new("state-file", message);
            self.problems.set(DAMAGE_KEY, Some(problem));
        }
    }

    fn save_events(&mut self, recorder: &Mutex<Recorder>) -> io::Result<()> {
        let is_intact = self.events.is_intact();
        let mut recorder = recorder.lock();
        let unsaved = recorder.events.take_unsaved();
        if is_intact && self.events_in_file <= 2 * recorder.events.events().len() + SPARE_EVENTS {
            drop(recorder);
            if unsaved.is_empty() {
                return Ok(());
            }
            self.events_in_file += unsaved.len();
            return self.events.append(unsaved.iter());
        }
        let all: Vec<_> = recorder.events.events().cloned().collect();
        drop(recorder);
        self.events_in_file = all.len();
        self.events.rewrite(all.iter())
    }

    fn save_traffic(&mut self, recorder: &Mutex<Recorder>, save: Save) -> io::Result<()> {
        let is_intact = self.traffic.is_intact();
        let (starts, can_append) = {
            let mut recorder = recorder.lock();
            let under_way = recorder.period_start;
            let log = &mut recorder.traffic;
            let unsaved = log.take_unsaved(|start, pools| {
                save == Save::Last || start != under_way || pools <= MAX_POOLS_SAVED_EARLY
            });
            let is_compact = self.samples_in_file <= 2 * log.sample_count() + SPARE_SAMPLES;
            let can_append = is_intact && (is_compact || save == Save::Last);
            (if can_append { unsaved } else { log.starts() }, can_append)
        };
        if can_append && starts.is_empty() {
            return Ok(());
        }
        if !can_append {
            self.samples_in_file = 0;
        }
        let periods = starts
            .into_iter()
            .filter_map(|start| recorder.lock().traffic.period(start))
            .inspect(|period| self.samples_in_file += period.pools.len());
        if can_append {
            self.traffic.append(periods)
        } else {
            self.traffic.rewrite(periods)
        }
    }
}
