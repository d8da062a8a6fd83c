//! Nomad's event stream.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::super::api::{Body, Call, Reply, block, text_of};
use super::{Nomad, Store, namespace_of};

const HEARTBEAT: Bytes = Bytes::from_static(b"{}\n");
const HEARTBEAT_STEP: Duration = Duration::from_secs(30);
/// Nomad closes a refused stream when Go's collector next runs, which takes seconds.
const REFUSED_STREAM_LASTS: Duration = Duration::from_secs(11);
/// A new stream begins with these latest events, and does not say that older ones are missing.
const REPLAYED: usize = 10;

#[derive(Default)]
pub(super) struct Buffer(VecDeque<Event>);

struct Event {
    index: u64,
    topic: &'static str,
    namespace: String,
    line: Bytes,
}

struct Subscription {
    nomad: Arc<Nomad>,
    token: Option<String>,
    namespace: String,
    topics: Vec<String>,
    /// The index of the last event that was sent or passed over.
    position: u64,
    next_heartbeat: Instant,
}

impl Store {
    /// Adds an event for the write that was just made.
    pub(super) fn publish(&mut self, topic: &'static str, kind: &str, subject: Value) {
        let index = self.raft_index;
        let namespace = text_of(&subject["Namespace"]);
        let event = json!({"Topic": topic, "Type": kind, "Payload": {topic: subject}});
        let line = format!("{}\n", json!({"Index": index, "Events": [event]}));
        self.events.0.push_back(Event {
            index,
            topic,
            namespace,
            line: line.into(),
        });
    }
}

impl Nomad {
    /// Nomad answers 200 before it looks at the token, so a refused stream is merely silent.
    pub(super) fn stream(self: &Arc<Self>, call: &Call) -> Reply {
        let last_forgotten = self.read(|store| {
            let event = store.events.0.iter().nth_back(REPLAYED);
            event.map_or(0, |event| event.index)
        });
        let subscription = Subscription {
            nomad: self.clone(),
            token: call.token.clone(),
            namespace: namespace_of(call).to_owned(),
            topics: call.params("topic").map(String::from).collect(),
            position: last_forgotten.max(call.number("index").unwrap_or(0).saturating_sub(1)),
            next_heartbeat: Instant::now(),
        };
        let lines = if subscription.is_allowed() {
            stream::unfold(subscription, Subscription::next).boxed()
        } else {
            let silence = stream::once(sleep(REFUSED_STREAM_LASTS));
            silence.filter_map(async |()| None).boxed()
        };
        Reply {
            status: 200,
            headers: Vec::new(),
            body: Body::Stream(lines.map(Ok).boxed()),
        }
    }
}

impl Subscription {
    /// A stream of all namespaces takes a token whose policy names `*`.
    fn is_allowed(&self) -> bool {
        let rights = self.nomad.rights_of(self.token.as_deref());
        rights.is_some_and(|rights| rights.read_jobs && rights.covers(&self.namespace))
    }

    async fn next(mut self) -> Option<(Bytes, Self)> {
        let wait = self.next_heartbeat - Instant::now();
        if !wait.is_zero() {
            let has_news = || self.next_event().is_some() || !self.is_allowed();
            block(&self.nomad.changed, wait, has_news).await;
        }
        if !self.is_allowed() {
            return None;
        }
        match self.next_event().filter(|_| !wait.is_zero()) {
            Some((index, line)) => {
                self.position = index;
                Some((line, self))
            }
            None => {
                self.next_heartbeat = Instant::now() + HEARTBEAT_STEP;
                Some((HEARTBEAT, self))
            }
        }
    }

    fn next_event(&self) -> Option<(u64, Bytes)> {
        let is_wanted = |event: &&Event| {
            let mut topics = self.topics.iter();
            topics.any(|topic| topic == "*" || topic == event.topic)
                && (self.namespace == "*" || self.namespace == event.namespace)
        };
        self.nomad.read(|store| {
            let events = &store.events.0;
            let first = events.partition_point(|event| event.index <= self.position);
            let event = events.range(first..).find(is_wanted)?;
            Some((event.index, event.line.clone()))
        })
    }
}
