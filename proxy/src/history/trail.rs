//! Merges the audit trail with this replica's own events, so that each change is listed once.
//!
//! A write or a verdict reaches a replica twice: as an entry of the trail, which knows who made it,
//! and as a change of policy. The entry replaces the change that has its new value. A change that
//! is left over was not made through any tagway.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::changes::BY_ROLLOUT;
use super::event::{Event, EventType, format_time};
use crate::audit::{self, AuditEntry, AuditKind};

/// The most by which the times of an entry and its change may differ. This allows for a source that
/// lags, and for replicas whose clocks disagree.
const MAX_TIME_APART: Duration = Duration::from_secs(300);
const BY_HAND: &str =
    "No audit entry explains this, so it was probably edited by hand in the store.";
const BY_UNKNOWN: &str = "The audit trail is incomplete, so its author is not known.";

/// The audit trail as it could be read.
pub struct Trail {
    /// Oldest first.
    pub entries: Vec<AuditEntry>,
    /// Why entries may be missing.
    pub warning: Option<String>,
}

impl Trail {
    /// Returns the entries and the `local` events, in no order.
    pub(super) fn merge(self, local: Vec<Arc<Event>>) -> Vec<Arc<Event>> {
        let is_explained = self.find_explained(&local);
        let is_full = self.entries.len() >= audit::MIN_ENTRIES_KEPT;
        let oldest = self.entries.first().filter(|_| is_full);
        let complete_since = oldest.map(|it| format_time(it.time)).unwrap_or_default();
        let mut events = Vec::new();
        for (mut event, is_explained) in local.into_iter().zip(is_explained) {
            if is_explained {
                continue;
            }
            if event.event == EventType::Policy && event.action.as_deref() != Some(BY_ROLLOUT) {
                let is_covered = self.warning.is_none() && event.time >= complete_since;
                let author = if is_covered { BY_HAND } else { BY_UNKNOWN };
                Arc::make_mut(&mut event).message += &format!(" {author}");
            }
            events.push(event);
        }
        events.extend(self.entries.into_iter().map(event_of).map(Arc::new));
        events
    }

    /// Says for each event whether an entry stands for it. An entry stands for one event at most,
    /// which is the nearest in time.
    fn find_explained(&self, local: &[Arc<Event>]) -> Vec<bool> {
        let mut by_value: HashMap<_, Vec<_>> = HashMap::new();
        for (index, event) in local.iter().enumerate() {
            if matches!(event.event, EventType::Policy | EventType::Rollout)
                && let Ok(time) = humantime::parse_rfc3339(&event.time)
            {
                let value = (&event.service, &event.new);
                by_value.entry(value).or_default().push((index, time));
            }
        }
        let mut is_explained = vec![false; local.len()];
        for entry in self.entries.iter().filter(|entry| entry.old != entry.new) {
            let same_value = by_value.get(&(&entry.service, &entry.new));
            let candidates = same_value.into_iter().flatten().filter(|(index, _)| {
                // Of these events, only a drain has a detail, which names its instance.
                let mut instance = local[*index].detail.iter();
                !is_explained[*index] && instance.all(|it| *it == entry.detail)
            });
            let by_distance = candidates.map(|(index, time)| {
                let apart = time.duration_since(entry.time);
                (apart.unwrap_or_else(|earlier| earlier.duration()), *index)
            });
            if let Some((_, index)) = by_distance.min().filter(|it| it.0 <= MAX_TIME_APART) {
                is_explained[index] = true;
            }
        }
        is_explained
    }
}

fn event_of(entry: AuditEntry) -> Event {
    let (event, state) = match entry.kind {
        AuditKind::Write => (EventType::Write, None),
        AuditKind::Verdict => (EventType::Rollout, Some(entry.action.clone())),
    };
    Event {
        state,
        by: Some(entry.by),
        action: Some(entry.action),
        detail: Some(entry.detail),
        old: entry.old,
        new: entry.new,
        client: entry.client,
        replica: Some(entry.replica),
        ..Event::new(entry.time, event, &entry.service, entry.message)
    }
}
