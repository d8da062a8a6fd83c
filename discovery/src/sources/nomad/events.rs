//! Reads Nomad's event stream: the changes to registrations and allocations, in order.
//!
//! [`Events`] opens one stream for all namespaces if the token allows that, and otherwise one for
//! each, and merges them into one queue.

use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use reqwest::Response;
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::client::Client;
use super::records::{Allocation, Registration};
use super::settings::Namespaces;
use crate::api::{ApiError, Product, excerpt, or_default, root_cause};

/// Nomad sends a heartbeat as soon as it has accepted a stream, and then every 30 s.
const FIRST_LINE_TIMEOUT: Duration = Duration::from_secs(2);
const IDLE_TIMEOUT: Duration = Duration::from_secs(40);
/// The wait for the stream of all namespaces, when a stream for each would do as well.
const WILDCARD_FIRST_LINE_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_LINE_BYTES: usize = 256 << 20;
/// Each stream takes one of the 100 connections that Nomad allows a host.
const MAX_STREAMS: usize = 32;
const QUEUE_CAPACITY: usize = 1024;

pub(super) enum Change {
    Registered(Registration),
    Deregistered(Registration),
    Allocation(Allocation),
}

/// A change, with the Raft index at which it was made.
pub(super) struct Event {
    pub index: u64,
    pub change: Change,
}

/// The subject of a change: an allocation by its id, or a service by its key.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Allocation(String),
    Service(String),
}

impl Event {
    pub fn subject(&self) -> Subject {
        match &self.change {
            Change::Registered(one) | Change::Deregistered(one) => Subject::Service(one.key()),
            Change::Allocation(one) => Subject::Allocation(one.id.clone()),
        }
    }
}

/// The open streams, which close when this is dropped.
pub(super) struct Events {
    /// Each event comes with the position of its stream.
    queue: mpsc::Receiver<(usize, Event)>,
    readers: JoinSet<ApiError>,
    /// The index of each stream's latest event.
    latest: Vec<u64>,
}

impl Events {
    /// Opens the streams, which deliver every later change. `readable` are the wanted namespaces
    /// that the token may read.
    pub async fn open(
        client: &Arc<Client>,
        wanted: &Namespaces,
        readable: &[String],
    ) -> Result<Self, ApiError> {
        let streams = subscribe_to_all(client, wanted, readable).await?;
        let latest = vec![0; streams.len()];
        let (sender, queue) = mpsc::channel(QUEUE_CAPACITY);
        let mut readers = JoinSet::new();
        for (position, stream) in streams.into_iter().enumerate() {
            readers.spawn(stream.forward(position, sender.clone()));
        }
        Ok(Self {
            queue,
            readers,
            latest,
        })
    }

    /// The index up to which every stream has delivered its changes.
    pub fn delivered(&self) -> u64 {
        self.latest.iter().copied().min().unwrap_or(0)
    }

    /// All the events that have arrived, and at least one. Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Event>, ApiError> {
        let mut arrived = Vec::new();
        tokio::select! {
            biased;
            1.. = self.queue.recv_many(&mut arrived, QUEUE_CAPACITY) => {}
            ended = self.readers.join_next() => {
                let unread = || ApiError::EventStream("could not be read".to_owned());
                return Err(ended.and_then(Result::ok).unwrap_or_else(unread));
            }
        }
        for (position, event) in &arrived {
            self.latest[*position] = event.index;
        }
        Ok(arrived.into_iter().map(|(_, event)| event).collect())
    }
}

/// Opens as few streams as possible. A stream covers one namespace or all, and the latter takes a
/// token that may read them all.
async fn subscribe_to_all(
    client: &Arc<Client>,
    wanted: &Namespaces,
    readable: &[String],
) -> Result<Vec<Stream>, ApiError> {
    if readable.is_empty() || readable.len() > MAX_STREAMS {
        let stream = Stream::open(client, Namespaces::WILDCARD, FIRST_LINE_TIMEOUT).await;
        return stream.map(|stream| vec![stream]).map_err(|error| {
            ApiError::EventStream(format!(
                "of all namespaces is needed for more than {MAX_STREAMS}, but {error}"
            ))
        });
    }
    if (*wanted == Namespaces::All || readable.len() > 1)
        && let Ok(stream) =
            Stream::open(client, Namespaces::WILDCARD, WILDCARD_FIRST_LINE_TIMEOUT).await
    {
        return Ok(vec![stream]);
    }
    let each = readable
        .iter()
        .map(|name| Stream::open(client, name, FIRST_LINE_TIMEOUT));
    try_join_all(each).await
}

/// An open event stream that has sent at least a line.
struct Stream {
    client: Arc<Client>,
    response: Response,
    unfinished_line: Vec<u8>,
    unsent: Vec<Event>,
}

impl Stream {
    /// Waits for the first line. The status proves nothing: since 1.11.2, Nomad answers 200 before
    /// it looks at the token, and then leaves a refused stream silent.
    async fn open(
        client: &Arc<Client>,
        namespace: &str,
        limit: Duration,
    ) -> Result<Self, ApiError> {
        let query = [
            ("topic", "Service"),
            ("topic", "Allocation"),
            ("namespace", namespace),
        ];
        let failed = |cause| ApiError::EventStream(format!("of the namespace {namespace} {cause}"));
        let opening = async {
            let response = client.stream(client.url(["event", "stream"], &query)).await;
            let mut stream = Self {
                client: client.clone(),
                response: response.map_err(|error| failed(format!("did not open: {error}")))?,
                unfinished_line: Vec::new(),
                unsent: Vec::new(),
            };
            stream.read_lines().await?;
            Ok(stream)
        };
        let opened = tokio::time::timeout(limit, opening).await;
        opened.map_err(|_| {
            let cause =
                "stays silent: something on the way buffers it, or the token lacks read-job";
            failed(cause.to_owned())
        })?
    }

    /// Passes events on until the stream breaks, and returns the cause.
    async fn forward(mut self, position: usize, sender: mpsc::Sender<(usize, Event)>) -> ApiError {
        loop {
            for event in std::mem::take(&mut self.unsent) {
                if sender.send((position, event)).await.is_err() {
                    return ApiError::EventStream("has no reader".to_owned());
                }
            }
            if let Err(error) = self.read_lines().await {
                return error;
            }
        }
    }

    /// Reads at least one whole line.
    async fn read_lines(&mut self) -> Result<(), ApiError> {
        let mut has_line = false;
        while !has_line {
            let broken = |error| ApiError::EventStream(format!("broke: {}", root_cause(&error)));
            let chunk = async { self.response.chunk().await.map_err(broken) };
            let Some(chunk) = self.client.within(IDLE_TIMEOUT, chunk).await? else {
                // The unfinished last line holds Nomad's reason, in plain text.
                let closed = format!("was closed by Nomad. {}", excerpt(&self.unfinished_line));
                return Err(ApiError::EventStream(closed.trim_end().to_owned()));
            };
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                self.unfinished_line.extend_from_slice(piece);
                if self.unfinished_line.len() > MAX_LINE_BYTES {
                    return Err(ApiError::EventStream("has an event with no end".to_owned()));
                }
                if piece.ends_with(b"\n") {
                    let line = std::mem::take(&mut self.unfinished_line);
                    self.unsent.extend(parse(&line)?);
                    has_line = true;
                }
            }
        }
        Ok(())
    }
}

/// A line of the stream. A heartbeat is a batch with no events.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Batch {
    index: u64,
    #[serde(deserialize_with = "or_default")]
    events: Vec<Entry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Entry {
    r#type: String,
    #[serde(deserialize_with = "or_default")]
    payload: Payload,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Payload {
    service: Option<Registration>,
    allocation: Option<Allocation>,
}

fn parse(line: &[u8]) -> Result<Vec<Event>, ApiError> {
    let Batch { index, events } = serde_json::from_slice(line)
        .map_err(|error| ApiError::malformed(Product::Nomad, error.to_string()))?;
    let event = |Entry { r#type, payload }| {
        let change = match payload.service {
            Some(service) if r#type == "ServiceRegistration" => Change::Registered(service),
            // The type names the write that caused the event, and several remove registrations.
            Some(service) => Change::Deregistered(service),
            None => Change::Allocation(payload.allocation?),
        };
        Some(Event { index, change })
    };
    Ok(events.into_iter().filter_map(event).collect())
}
