//! `/v1/events`. Each stream compares what it last told with what is now, so no reader is waited for.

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
use tagway_config::Problem;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, broadcast};

use super::traffic::Sampler;
use super::views::PolicyView;
use super::{Admin, ApiError, Caller, Shared};
use crate::control::Snapshot;
use crate::rollout::Told;

pub const MEDIA_TYPE: &str = "text/event-stream";
/// Well below the limit on connections, so that streams leave room for probes.
const MAX_STREAMS: usize = 32;
const MAX_UNREAD_WRITES: usize = 1024;
/// Past this many changed services, reading everything again is cheaper.
const MAX_NAMED_SERVICES: usize = 100;
const PAUSE: Duration = Duration::from_millis(250);
const PAUSES_PER_SAMPLE: u64 = 4;
/// A reader that has taken nothing for this long has missed states in between.
const TOO_SLOW: Duration = Duration::from_secs(5);

pub struct Events {
    writes: broadcast::Sender<Event>,
    room: Arc<Semaphore>,
}

impl Default for Events {
    fn default() -> Self {
        Self {
            writes: broadcast::Sender::new(MAX_UNREAD_WRITES),
            room: Arc::new(Semaphore::new(MAX_STREAMS)),
        }
    }
}

impl Admin {
    /// Logs a write that has been made, and tells the event streams.
    pub(super) fn record_write(
        &self,
        caller: &Caller,
        action: &str,
        service: &str,
        detail: String,
    ) {
        let client = caller.address;
        tracing::info!(action, ?service, ?detail, %client, "admin write");
        let write =
            json!({"action": action, "service": service, "detail": detail, "client": client});
        self.events.writes.send(timed("write", write)).ok();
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
    let place = admin.events.room.clone().try_acquire_owned().map_err(|_| {
        let cause = format!("at most {MAX_STREAMS} event streams may be open; close one");
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    })?;
    let follower = Follower::new(admin, place);
    let hello = json!({
        "generation": follower.snapshot.generation,
        "version": env!("CARGO_PKG_VERSION"),
        "can_write": caller.can_write,
    });
    let news = stream::unfold(follower, |mut follower| async move {
        tokio::time::sleep(PAUSE).await;
        let stays = !follower.admin.engine.is_shutting_down() && follower.has_same_tokens();
        stays.then(|| (stream::iter(follower.news()), follower))
    });
    let all = stream::iter([event("hello", &hello)]).chain(news.flatten());
    let stream = Sse::new(all.map(Ok::<_, Infallible>));
    Ok(([(header::CONNECTION, "close")], stream))
}

/// What one stream has been told.
struct Follower {
    admin: Arc<Admin>,
    writes: broadcast::Receiver<Event>,
    snapshot: Arc<Snapshot>,
    problems: BTreeSet<Problem>,
    /// Service and id. A drain ends with no new snapshot.
    draining: BTreeSet<(Arc<str>, String)>,
    /// By service.
    rollouts: BTreeMap<String, Told>,
    sampler: Sampler,
    pauses: u64,
    told_at: Instant,
    _place: OwnedSemaphorePermit,
}

impl Follower {
    fn new(admin: Arc<Admin>, place: OwnedSemaphorePermit) -> Self {
        let snapshot = Arc::clone(&admin.snapshots.load());
        let mut follower = Self {
            writes: admin.events.writes.subscribe(),
            problems: admin.problems(&snapshot).into_iter().collect(),
            draining: draining(&admin),
            rollouts: BTreeMap::new(),
            sampler: Sampler::new(&snapshot),
            pauses: 0,
            told_at: Instant::now(),
            snapshot,
            admin,
            _place: place,
        };
        // What has happened before is no news.
        follower.tell_rollouts(&mut Vec::new());
        follower
    }

    /// A reader must show its token again once that may have been withdrawn.
    fn has_same_tokens(&self) -> bool {
        let (old, new) = (&self.snapshot.config, &self.admin.snapshots.load().config);
        (&old.admin_token, &old.admin_read_token) == (&new.admin_token, &new.admin_read_token)
    }

    fn news(&mut self) -> Vec<Event> {
        let mut news = Vec::new();
        let was_slow = std::mem::replace(&mut self.told_at, Instant::now()).elapsed() > TOO_SLOW;
        let missed_writes = self.tell_writes(&mut news);
        self.tell_changes(was_slow || missed_writes, &mut news);
        self.tell_rollouts(&mut news);
        self.tell_problems(&mut news);
        self.pauses += 1;
        if self.pauses.is_multiple_of(PAUSES_PER_SAMPLE) {
            news.push(event(
                "traffic",
                &json!(self.sampler.sample(&self.snapshot)),
            ));
        }
        news
    }

    /// True if some were lost.
    fn tell_writes(&mut self, news: &mut Vec<Event>) -> bool {
        let mut missed = false;
        loop {
            match self.writes.try_recv() {
                Ok(write) => news.push(write),
                Err(TryRecvError::Lagged(_)) => missed = true,
                Err(_) => return missed,
            }
        }
    }

    fn tell_changes(&mut self, fell_behind: bool, news: &mut Vec<Event>) {
        let old = std::mem::replace(&mut self.snapshot, Arc::clone(&self.admin.snapshots.load()));
        let was_draining = std::mem::replace(&mut self.draining, draining(&self.admin));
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
                    if policy != PolicyView::from(&*old.policy) {
                        news.push(timed("policy", json!({"service": name, "policy": policy})));
                    }
                    name
                }
            });
        }
        // The nameless service has the config file's routes that need no instance.
        let everything = fell_behind
            || names.len() > MAX_NAMED_SERVICES
            || names.contains("")
            || !Arc::ptr_eq(&old.config, &new.config);
        if everything || !names.is_empty() || old.loaded != new.loaded {
            let services = (!everything).then_some(names);
            let change = json!({"generation": new.generation, "services": services});
            news.push(event("change", &change));
        }
    }

    /// The reason may change with no new snapshot, as when a step begins to wait for traffic.
    fn tell_rollouts(&mut self, news: &mut Vec<Event>) {
        let mut before = std::mem::take(&mut self.rollouts);
        let services = self
            .snapshot
            .with_rollout
            .iter()
            .filter_map(|name| self.snapshot.services.get(name));
        for rollout in services.filter_map(|it| self.admin.rollouts.view(it)) {
            let mut told = before.remove(&rollout.service).unwrap_or_default();
            if told.update(&rollout) {
                news.push(timed("rollout", json!(rollout)));
            }
            self.rollouts.insert(rollout.service, told);
        }
    }

    fn tell_problems(&mut self, news: &mut Vec<Event>) {
        let now: BTreeSet<_> = self.admin.problems(&self.snapshot).into_iter().collect();
        let cleared = self.problems.difference(&now).map(|p| (p, "cleared"));
        let raised = now.difference(&self.problems).map(|p| (p, "raised"));
        for (problem, state) in cleared.chain(raised) {
            let mut fields = json!(problem);
            fields["state"] = state.into();
            news.push(timed("problem", fields));
        }
        self.problems = now;
    }
}

fn draining(admin: &Admin) -> BTreeSet<(Arc<str>, String)> {
    let drains = admin.snapshots.drains.list().into_iter();
    drains
        .map(|drain| (drain.service, drain.endpoint.key.id.clone()))
        .collect()
}

fn event(name: &str, fields: &Value) -> Event {
    Event::default().event(name).data(fields.to_string())
}

fn timed(name: &str, mut fields: Value) -> Event {
    fields["time"] = humantime::format_rfc3339_millis(SystemTime::now())
        .to_string()
        .into();
    event(name, &fields)
}
