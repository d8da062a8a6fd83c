//! Watches the running proxy, and keeps what it sees in the event log and the traffic log.
//!
//! The [`Recorder`] does no I/O. [`History`](super::History) calls it on a timer, after each new
//! snapshot, and before each answer.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use tagway_engine::upstream::{EjectionRecord, EndpointKey};

use super::changes;
use super::event::{Event, EventType};
use super::event_log::EventLog;
use super::problems::OpenProblems;
use super::sampler::Sampler;
use super::traffic_log::{PERIOD_MILLIS, Period, Row, TrafficLog};
use crate::control::Snapshot;

/// Of the new instances, or the problems of one kind, that are seen at one moment, only this many
/// get an event each. A catalog that loads would otherwise fill the log.
const MAX_ALIKE_AT_ONCE: usize = 50;

pub struct Recorder {
    pub events: EventLog,
    pub traffic: TrafficLog,
    /// The start of the period under way, in Unix milliseconds.
    pub period_start: u64,
    sampler: Sampler,
    /// The last snapshot that was seen. `None` until the routes have loaded, since the first
    /// catalog is no change.
    snapshot: Option<Arc<Snapshot>>,
    /// The problems whose raising has been recorded.
    problems: OpenProblems,
    /// The latest ejection of each endpoint that has had one.
    ejections: HashSet<(EndpointKey, SystemTime)>,
}

impl Recorder {
    pub fn new(now: u64) -> Self {
        Self {
            events: EventLog::default(),
            traffic: TrafficLog::default(),
            period_start: now,
            sampler: Sampler::from_zero(),
            snapshot: None,
            problems: OpenProblems::default(),
            ejections: HashSet::new(),
        }
    }

    /// Records how `snapshot` differs from the last one.
    pub fn record_changes(&mut self, snapshot: &Arc<Snapshot>, now: SystemTime) {
        if !snapshot.loaded {
            return;
        }
        let Some(old) = self.snapshot.replace(snapshot.clone()) else {
            return;
        };
        let (arrivals, others): (Vec<_>, Vec<_>) = changes::between(&old, snapshot, now)
            .into_iter()
            .partition(|event| event.state.as_deref() == Some(changes::ADDED));
        self.push_burst(arrivals, now);
        for event in others {
            self.events.push(event);
        }
    }

    /// Records the problems that have been raised or cleared since the last call.
    pub fn record_problems(&mut self, mut open: OpenProblems, now: SystemTime) {
        if self.snapshot.is_none() {
            // The services' problems wait until the catalog has loaded, and then come as one burst.
            open.remove_those_of_services();
        }
        let changes = open.changes_since(&self.problems);
        let events = changes.iter().map(|change| change.event(now)).collect();
        self.push_burst(events, now);
        self.problems = open;
    }

    /// Records which problems are open as the process stops. The next one raises them anew.
    pub fn record_problems_at_stop(&mut self, now: SystemTime) {
        self.push_burst(self.problems.events_at_stop(now), now);
    }

    /// Records the ejections since the last call.
    pub fn record_ejections(&mut self, snapshot: &Snapshot) {
        let known = std::mem::take(&mut self.ejections);
        for service in snapshot.services.values() {
            for (instance, endpoint) in service.endpoints() {
                let Some(EjectionRecord { cause, time, .. }) = endpoint.last_ejection() else {
                    continue;
                };
                let ejection = (endpoint.key.clone(), time);
                if !known.contains(&ejection) {
                    let message = format!("{} was ejected: {cause}.", changes::name_of(instance));
                    self.events.push(Event {
                        instance: Some(instance.registration.id.clone()),
                        detail: Some(cause.to_string()),
                        ..Event::new(time, EventType::Ejection, &service.name, message)
                    });
                }
                self.ejections.insert(ejection);
            }
        }
    }

    /// Brings the period under way up to date, and ends it if its time is up. Periods end at round
    /// times, so that those of different replicas line up.
    pub fn record_traffic(&mut self, snapshot: &Snapshot, now: u64) {
        let start = self.period_start;
        let traffic = if now / PERIOD_MILLIS == start / PERIOD_MILLIS {
            self.sampler.peek(snapshot)
        } else {
            self.period_start = now;
            self.sampler.sample(snapshot)
        };
        let period = Period {
            start,
            millis: ((traffic.seconds * 1e3) as u32).max(1),
            pools: traffic.pools.into_iter().map(Row::from).collect(),
        };
        self.traffic.put(period, now);
    }

    /// Records the first events of each sort, and one more that counts the rest.
    fn push_burst(&mut self, events: Vec<Event>, now: SystemTime) {
        let mut counts = HashMap::new();
        for event in events {
            let sort = (event.event, event.kind.clone(), event.state.clone());
            let count: &mut usize = counts.entry(sort).or_default();
            *count += 1;
            if *count <= MAX_ALIKE_AT_ONCE {
                self.events.push(event);
            }
        }
        counts.retain(|_, count| *count > MAX_ALIKE_AT_ONCE);
        for ((event, kind, state), count) in counts {
            let subject = match event {
                EventType::Problem => format!("{} problems", kind.as_deref().unwrap_or_default()),
                _ => "instances".into(),
            };
            let verb = state.as_deref().unwrap_or_default();
            let message = format!(
                "{count} {subject} were {verb} at once, of which {MAX_ALIKE_AT_ONCE} are listed."
            );
            self.events.push(Event {
                kind,
                state,
                ..Event::new(now, event, "", message)
            });
        }
    }
}
