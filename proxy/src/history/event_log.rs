//! The latest events, bounded in number and in bytes.
//!
//! A full log does not simply drop its oldest events, or one flapping instance would soon be all
//! that it holds. An event ages faster for each later event that is like it.

use std::collections::HashMap;
use std::sync::Arc;

use super::event::Event;

const MAX_EVENTS: usize = 5000;
const MAX_BYTES: usize = 3 << 20;
/// A full log is trimmed to this percentage of its limits, so that the ranking is seldom done.
const TRIMMED_PERCENT: usize = 95;
/// Each later event adds 1 to an event's age. One of the same type adds this much more.
const SAME_TYPE_AGE: usize = 10;
/// A later event of the same type, service and instance adds this much on top.
const SAME_SUBJECT_AGE: usize = 100;

#[derive(Default)]
pub struct EventLog {
    /// In the order in which they were recorded.
    entries: Vec<Entry>,
    bytes: usize,
}

struct Entry {
    event: Arc<Event>,
    bytes: usize,
    is_saved: bool,
}

impl EventLog {
    pub fn push(&mut self, event: Event) {
        self.add(event, false);
    }

    /// Adds an event that has been read from the state folder.
    pub fn push_saved(&mut self, event: Event) {
        self.add(event, true);
    }

    /// Puts the events of `earlier` before this log's own.
    pub fn prepend(&mut self, mut earlier: Self) {
        earlier.entries.append(&mut self.entries);
        self.entries = earlier.entries;
        self.bytes += earlier.bytes;
        self.trim_if_full();
    }

    pub fn events(&self) -> impl ExactSizeIterator<Item = &Arc<Event>> {
        self.entries.iter().map(|entry| &entry.event)
    }

    /// Returns the events that no earlier call has returned.
    pub fn take_unsaved(&mut self) -> Vec<Arc<Event>> {
        let mut unsaved = Vec::new();
        for entry in self.entries.iter_mut().filter(|entry| !entry.is_saved) {
            entry.is_saved = true;
            unsaved.push(entry.event.clone());
        }
        unsaved
    }

    fn add(&mut self, mut event: Event, is_saved: bool) {
        let bytes = event.shrink();
        self.bytes += bytes;
        self.entries.push(Entry {
            event: Arc::new(event),
            bytes,
            is_saved,
        });
        self.trim_if_full();
    }

    fn trim_if_full(&mut self) {
        if self.entries.len() <= MAX_EVENTS && self.bytes <= MAX_BYTES {
            return;
        }
        let mut youngest_first: Vec<_> = self.ages().into_iter().zip(0..).collect();
        youngest_first.sort_unstable();
        let mut is_kept = vec![false; self.entries.len()];
        self.bytes = 0;
        youngest_first.truncate(MAX_EVENTS * TRIMMED_PERCENT / 100);
        for (_, index) in youngest_first {
            let entry: &Entry = &self.entries[index];
            if self.bytes + entry.bytes > MAX_BYTES * TRIMMED_PERCENT / 100 {
                break;
            }
            self.bytes += entry.bytes;
            is_kept[index] = true;
        }
        let mut is_kept = is_kept.into_iter();
        self.entries.retain(|_| is_kept.next() == Some(true));
    }

    /// Returns the age of each entry, by the events that follow it.
    fn ages(&self) -> Vec<usize> {
        let (mut of_type, mut of_subject) = (HashMap::new(), HashMap::new());
        let mut ages = Vec::with_capacity(self.entries.len());
        for (later, entry) in self.entries.iter().rev().enumerate() {
            let event = &*entry.event;
            let subject = (event.event, &event.service, &event.instance);
            let same_type: &mut usize = of_type.entry(event.event).or_default();
            let same_subject: &mut usize = of_subject.entry(subject).or_default();
            ages.push(later + *same_type * SAME_TYPE_AGE + *same_subject * SAME_SUBJECT_AGE);
            *same_type += 1;
            *same_subject += 1;
        }
        ages.reverse();
        ages
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::super::event::EventType;
    use super::*;

    fn event(event: EventType, service: &str, message: impl ToString) -> Event {
        Event::new(UNIX_EPOCH, event, service, message.to_string())
    }

    #[test]
    fn neither_a_flapping_instance_nor_a_flood_pushes_out_other_events() {
        let mut log = EventLog::default();
        log.push(event(EventType::Policy, "shop", "rare"));
        log.push(event(EventType::Health, "shop", "rare"));
        for number in 0..2 * MAX_EVENTS {
            log.push(event(EventType::Health, "flapping", number));
            log.push(event(EventType::Instance, &number.to_string(), number));
        }
        let messages: Vec<_> = log.events().map(|event| &event.message).collect();
        assert!((4000..=MAX_EVENTS).contains(&messages.len()));
        assert_eq!(messages[..2], ["rare", "rare"]);
        assert_eq!(messages[messages.len() - 2..], ["9999", "9999"]);
    }

    #[test]
    fn long_events_stay_within_the_limit_in_bytes() {
        let mut log = EventLog::default();
        for _ in 0..MAX_EVENTS {
            log.push(event(EventType::Problem, "shop", "é".repeat(5000)));
        }
        let size = |event: &Arc<Event>| size_of::<Event>() + event.message.capacity();
        assert!(log.events().map(size).sum::<usize>() <= MAX_BYTES);
        assert!(log.events().len() > 3000);
    }
}
