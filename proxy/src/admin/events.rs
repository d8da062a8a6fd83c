//! Serves `/v1/events`, a stream of server-sent events.
//!
//! Each stream polls the snapshot, and sends how it differs from what that stream last saw. Nothing
//! ever waits for a slow reader: such a reader only misses the states in between.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::response::sse::{Event, Sse};
use futures::{StreamExt, stream};
use imbl::ordmap::DiffItem;
use serde_json::{Value, json};
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, broadcast};

use super::views::PolicyView;
use super::{Admin, ApiError, Caller, Shared};
use crate::control::{Snapshot, SnapshotStore};
use crate::history::{OpenProblems, Sampler, format_time};
use crate::rollout::EventDeduper;

pub const MEDIA_TYPE: &str = "text/event-stream";
/// This is well below the limit on admin connections, so that streams leave room for probes.
const MAX_STREAMS: usize = 32;
const MAX_UNREAD_WRITES: usize = 1024;
/// If more services than this have changed, the event names none, since reading everything again is
/// cheaper.
const MAX_NAMED_SERVICES: usize = 100;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const POLLS_PER_SAMPLE: u64 = 4;
/// A reader that has taken nothing for this long has missed states in between.
const SLOW_READER_LIMIT: Duration = Duration::from_secs(5);

/// The state that all event streams share.
pub struct Events {
    /// Each write's service and event.
    writes: broadcast::Sender<(String, Event)>,
    stream_slots: Arc<Semaphore>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            writes: broadcast::Sender::new(MAX_UNREAD_WRITES),
            stream_slots: Arc::new(Semaphore::new(MAX_STREAMS)),
        }
    }
}

impl Admin {
    /// Logs a write that has been made, and sends it to the event streams.
    pub(super) fn record_write(
        &self,
        caller: &Caller,
        action: &str,
        service: &str,
        detail: String,
    ) {
        let client = caller.address;
        let by = &caller.name;
        tracing::info!(action, ?service, ?detail, %client, ?by, "admin write");
        let write = json!({"action": action, "service": service, "detail": detail, "client": client, "by": by});
        self.events
            .writes
            .send((service.to_owned(), timestamped_event("write", write)))
            .ok();
    }
}

/// Follow changes, writes, rollouts, problems and traffic
///
/// The events are `hello`, `change`, `write`, `policy`, `rollout`, `problem` and `traffic`. Each has one line of JSON.
#[utoipa::path(get, path = "/v1/events", tag = "reads", responses(
    (status = 200, description = "Server-sent events, until shutdown", body = String, content_type = "text/event-stream"),
    (status = 503, description = "Too many streams are open"),
))]
pub async fn events(State(admin): Shared, caller: Caller) -> Result<impl IntoResponse, ApiError> {
    let permit = admin
        .events
        .stream_slots
        .clone()
        .try_acquire_owned()
        .map_err(|_| {
            let cause = format!("at most {MAX_STREAMS} event streams may be open; close one");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause)
        })?;
    let subscriber = Subscriber::new(admin, caller.clone(), permit);
    let hello = json!({
        "generation": subscriber.snapshot.generation,
        "version": env!("CARGO_PKG_VERSION"),
        "can_write": caller.can_write,
        "by": caller.name,
        "services": caller.services,
    });
    let pending = stream::unfold(subscriber, |mut subscriber| async move {
        tokio::time::sleep(POLL_INTERVAL).await;
        let stays = !subscriber.admin.engine.is_shutting_down() && subscriber.has_same_tokens();
        stays.then(|| (stream::iter(subscriber.poll()), subscriber))
    });
    let all = stream::iter([event("hello", &hello)]).chain(pending.flatten());
    let stream = Sse::new(all.map(Ok::<_, Infallible>));
    Ok(([(header::CONNECTION, "close")], stream))
}

/// The state that one stream has last reported.
struct Subscriber {
    admin: Arc<Admin>,
    caller: Caller,
    writes: broadcast::Receiver<(String, Event)>,
    snapshot: Arc<Snapshot>,
    problems: OpenProblems,
    /// The service and id of each draining instance. These are kept apart, since a drain ends with
    /// no new snapshot.
    draining: BTreeSet<(Arc<str>, String)>,
    /// The last view that was sent of each service's rollout.
    rollouts: BTreeMap<String, EventDeduper>,
    sampler: Sampler,
    polls: u64,
    last_poll: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Subscriber {
    fn new(admin: Arc<Admin>, caller: Caller, permit: OwnedSemaphorePermit) -> Self {
        let snapshot = Arc::clone(&admin.snapshots.load());
        let mut subscriber = Self {
            writes: admin.events.writes.subscribe(),
            problems: admin.open_problems(),
            draining: draining(&admin.snapshots),
            rollouts: BTreeMap::new(),
            sampler: Sampler::new(&snapshot),
            polls: 0,
            last_poll: Instant::now(),
            snapshot,
            admin,
            caller,
            _permit: permit,
        };
        // Record the rollouts' present state without sending it, so that only changes are sent.
        subscriber.push_rollouts(&mut Vec::new());
        subscriber
    }

    /// Whether the admin tokens are unchanged. If not, the stream ends, since the reader's token
    /// may have been withdrawn.
    fn has_same_tokens(&self) -> bool {
        self.caller
            .has_same_tokens(&self.admin.snapshots.load().config)
    }

    /// Returns the events since the last poll.
    fn poll(&mut self) -> Vec<Event> {
        let mut pending = Vec::new();
        let was_slow =
            std::mem::replace(&mut self.last_poll, Instant::now()).elapsed() > SLOW_READER_LIMIT;
        let missed_writes = self.push_writes(&mut pending);
        self.push_changes(was_slow || missed_writes, &mut pending);
        self.push_rollouts(&mut pending);
        self.push_problems(&mut pending);
        self.polls += 1;
        if self.polls.is_multiple_of(POLLS_PER_SAMPLE) {
            let mut traffic = self.sampler.sample(&self.snapshot);
            traffic.pools.retain(|it| self.caller.may_see(&it.service));
            pending.push(event("traffic", &json!(traffic)));
        }
        pending
    }

    /// Returns true if the reader was so slow that some writes were lost.
    fn push_writes(&mut self, pending: &mut Vec<Event>) -> bool {
        let mut missed = false;
        loop {
            match self.writes.try_recv() {
                Ok((service, write)) => {
                    pending.extend(self.caller.may_see(&service).then_some(write))
                }
                Err(TryRecvError::Lagged(_)) => missed = true,
                Err(_) => return missed,
            }
        }
    }

    /// Adds a `policy` event for each changed policy, and one `change` event that names the changed
    /// services.
    fn push_changes(&mut self, fell_behind: bool, pending: &mut Vec<Event>) {
        let old = std::mem::replace(&mut self.snapshot, Arc::clone(&self.admin.snapshots.load()));
        let was_draining = std::mem::replace(&mut self.draining, draining(&self.admin.snapshots));
        let drained = was_draining.symmetric_difference(&self.draining);
        let mut names: BTreeSet<&str> = drained.map(|(service, _)| &**service).collect();
        let new = &self.snapshot;
        for difference in old.services.diff(&new.services) {
            names.insert(match difference {
                DiffItem::Add(name, _) | DiffItem::Remove(name, _) => name,
                DiffItem::Update {
                    old: (_, old),
                    new: (name, new),
                } => {
                    let policy = PolicyView::from(&*new.policy);
                    if policy != PolicyView::from(&*old.policy) && self.caller.may_see(name) {
                        pending.push(timestamped_event(
                            "policy",
                            json!({"service": name, "policy": policy}),
                        ));
                    }
                    name
                }
            });
        }
        names.retain(|name| self.caller.may_see(name));
        // The nameless service has the config file's routes that need no instance.
        let everything = fell_behind
            || names.len() > MAX_NAMED_SERVICES
            || names.contains("")
            || !Arc::ptr_eq(&old.config, &new.config);
        if everything || !names.is_empty() || old.loaded != new.loaded {
            let services = (!everything).then_some(names);
            let change = json!({"generation": new.generation, "services": services});
            pending.push(event("change", &change));
        }
    }

    /// Checks every rollout, since its reason may change with no new snapshot, as when a step
    /// begins to wait for traffic.
    fn push_rollouts(&mut self, pending: &mut Vec<Event>) {
        let mut before = std::mem::take(&mut self.rollouts);
        let services = self
            .snapshot
            .with_rollout
            .iter()
            .filter(|name| self.caller.may_see(name))
            .filter_map(|name| self.snapshot.services.get(name));
        for rollout in services.filter_map(|it| self.admin.rollouts.view(it)) {
            let mut deduper = before.remove(&rollout.service).unwrap_or_default();
            if deduper.update(&rollout) {
                pending.push(timestamped_event("rollout", json!(rollout)));
            }
            self.rollouts.insert(rollout.service, deduper);
        }
    }

    fn push_problems(&mut self, pending: &mut Vec<Event>) {
        let now = self.admin.open_problems();
        for change in now.changes_since(&self.problems) {
            if !self.caller.may_see_problem(&change.view.problem) {
                continue;
            }
            let mut fields = json!(change.view);
            fields["state"] = change.state().into();
            pending.push(timestamped_event("problem", fields));
        }
        self.problems = now;
    }
}

fn draining(snapshots: &SnapshotStore) -> BTreeSet<(Arc<str>, String)> {
    let drains = snapshots.drains.list().into_iter();
    drains
        .map(|drain| (drain.service, drain.endpoint.key.id.clone()))
        .collect()
}

fn event(name: &str, fields: &Value) -> Event {
    Event::default().event(name).data(fields.to_string())
}

fn timestamped_event(name: &str, mut fields: Value) -> Event {
    fields["time"] = format_time(SystemTime::now()).into();
    event(name, &fields)
}
