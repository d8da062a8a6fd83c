//! Selects the part of the history that someone has asked for.
//!
//! An answer's traffic is added up one step at a time, as the answer is sent. So an answer about
//! every pool takes little memory, and holds the recorder's lock only briefly.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::History;
use super::event::{Event, format_unix_millis};
use super::sampler::TrafficView;
use super::storage::Outcome;
use super::traffic_log::PERIOD_MILLIS;
use super::trail::Trail;
use crate::clock::unix_millis;

/// An answer has about this many figures for pools at most. A longer step keeps it within that.
const MAX_POINTS: usize = 40_000;
/// How long an answer waits, just after a start, for the stored history to be read.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Query {
    /// Says whether to include a service. Events of no single service have the empty name.
    pub is_wanted: Box<dyn Fn(&str) -> bool + Send + Sync>,
    /// In Unix milliseconds.
    pub since: u64,
    pub step: Option<Duration>,
    /// The most events to return. The newest are kept.
    pub limit: Option<usize>,
}

/// The events and the traffic that match a query, oldest first.
pub struct Answer {
    pub events: Vec<Arc<Event>>,
    pub traffic: Box<dyn Iterator<Item = TrafficView> + Send>,
    /// Sentences that say what the answer lacks.
    pub warnings: Vec<String>,
}

impl History {
    pub async fn answer(self: Arc<Self>, query: Query, trail: Trail) -> Answer {
        let mut warnings = Vec::from_iter(self.wait_until_restored().await);
        warnings.extend(trail.warning.clone());
        self.catch_up();
        let events = self.select_events(&query, trail, &mut warnings);
        let traffic = Box::new(self.select_traffic(query, &mut warnings));
        Answer {
            events,
            traffic,
            warnings,
        }
    }

    /// Returns a warning if the history lacks what the state folder holds.
    async fn wait_until_restored(&self) -> Option<String> {
        let mut last_save = self.last_save.subscribe();
        timeout(RESTORE_TIMEOUT, last_save.wait_for(Option::is_some))
            .await
            .ok();
        let warning = match *last_save.borrow() {
            None => "The history from before the last start is still being read.",
            Some(Outcome::FolderInUse) => {
                "Another tagway uses the same state folder, so this history will not outlast a restart."
            }
            Some(Outcome::Saved | Outcome::Failed) => return None,
        };
        Some(warning.into())
    }

    fn select_events(
        &self,
        query: &Query,
        trail: Trail,
        warnings: &mut Vec<String>,
    ) -> Vec<Arc<Event>> {
        let local = self.recorder.lock().events.events().cloned().collect();
        let mut events = trail.merge(local);
        let since = format_unix_millis(query.since);
        events.retain(|event| event.time >= since && (query.is_wanted)(&event.service));
        events.sort_by(|a, b| a.time.cmp(&b.time));
        let total = events.len();
        if let Some(limit) = query.limit.filter(|limit| *limit < total) {
            events.drain(..total - limit);
            warnings.push(format!(
                "Only the newest {limit} of {total} events are shown."
            ));
        }
        events
    }

    fn select_traffic(
        self: Arc<Self>,
        query: Query,
        warnings: &mut Vec<String>,
    ) -> impl Iterator<Item = TrafficView> + use<> {
        let recorder = self.recorder.lock();
        let log = &recorder.traffic;
        warnings.extend(log.warnings(unix_millis()));
        let pools = log.pool_count(&query.is_wanted);
        let asked = query.step.unwrap_or_default().as_millis() as u64;
        let asked = asked.max(1).next_multiple_of(PERIOD_MILLIS);
        let mut step = asked;
        let mut steps = log.steps(query.since, step);
        while steps.len() * pools > MAX_POINTS {
            step *= 2;
            steps = log.steps(query.since, step);
        }
        drop(recorder);
        if step > asked {
            let seconds = step / 1000;
            warnings.push(format!(
                "The traffic is in steps of {seconds} s, to keep the answer small. Ask for one service or a shorter time to see more detail."
            ));
        }
        steps.into_iter().filter_map(move |starts| {
            let recorder = self.recorder.lock();
            recorder.traffic.merge(starts, &query.is_wanted)
        })
    }
}
