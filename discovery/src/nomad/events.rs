//! Nomad's event stream: changes to registrations and allocations, in order.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{Response, StatusCode};
use serde::Deserialize;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::client::{Client, Error};
use super::records::{Allocation, Registration};
use super::settings::Namespaces;
use crate::cause::{excerpt, root_cause};
use crate::endpoint::or_default;

/// Nomad sends a heartbeat every 30 s.
const LONGEST_SILENCE: Duration = Duration::from_secs(40);
const LONGEST_LINE: usize = 256 << 20;
/// Each is a connection, of the 100 that Nomad allows a host.
const MOST_STREAMS: usize = 32;
const QUEUE: usize = 1024;

pub(super) enum Change {
    Registered(Registration),
    Deregistered(Registration),
    Allocation(Allocation),
}

pub(super) struct Event {
    pub index: u64,
    pub change: Change,
}

/// Dropping it closes the streams.
pub(super) struct Events {
    /// What the streams cover. Less than was asked for, if that was all and the token sees some.
    pub namespaces: Namespaces,
    queue: mpsc::Receiver<Event>,
    readers: JoinSet<Error>,
}

impl Events {
    /// Every change from now on is delivered. `visible` are the namespaces that the token sees.
    pub async fn open(
        client: &Arc<Client>,
        wanted: &Namespaces,
        visible: &[String],
    ) -> Result<Self, Error> {
        let (namespaces, streams) = subscribe_to_all(client, wanted, visible).await?;
        let (sender, queue) = mpsc::channel(QUEUE);
        let mut readers = JoinSet::new();
        for stream in streams {
            let (client, sender) = (client.clone(), sender.clone());
            readers.spawn(async move {
                let Err(error) = read(&client, stream, sender).await;
                error
            });
        }
        Ok(Self {
            namespaces,
            queue,
            readers,
        })
    }

    /// All the events that have arrived, and at least one. Safe to cancel.
    pub async fn next(&mut self) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        tokio::select! {
            biased;
            1.. = self.queue.recv_many(&mut events, QUEUE) => Ok(events),
            ended = self.readers.join_next() => Err(ended.and_then(Result::ok)
                .unwrap_or_else(|| Error::Garbled("its events could not be read".to_owned()))),
        }
    }
}

/// A stream is of one namespace or of all, and the latter takes a token that may read them all.
async fn subscribe_to_all(
    client: &Client,
    wanted: &Namespaces,
    visible: &[String],
) -> Result<(Namespaces, Vec<Response>), Error> {
    let mut names = wanted.names();
    let first = match &names[..] {
        [only] => only,
        _ => Namespaces::WILDCARD,
    };
    let refusal = match subscribe(client, first).await {
        Ok(stream) => return Ok((wanted.clone(), vec![stream])),
        Err(error) if first == Namespaces::WILDCARD && error.is(StatusCode::FORBIDDEN) => error,
        Err(error) => return Err(error),
    };
    let any_will_do = *wanted == Namespaces::All;
    if any_will_do {
        names = visible.to_vec();
    }
    if names.len() > MOST_STREAMS {
        return Err(refusal);
    }
    let (mut covered, mut streams) = (Vec::new(), Vec::new());
    for name in names {
        match subscribe(client, &name).await {
            Err(error) if any_will_do && error.is(StatusCode::FORBIDDEN) => continue,
            stream => streams.push(stream?),
        }
        covered.push(name);
    }
    match streams.is_empty() {
        true => Err(refusal),
        false => Ok((Namespaces::Named(covered.into_iter().collect()), streams)),
    }
}

async fn subscribe(client: &Client, namespace: &str) -> Result<Response, Error> {
    let query = [
        ("topic", "Service"),
        ("topic", "Allocation"),
        ("namespace", namespace),
    ];
    let stream = client.stream(client.url(["event", "stream"], &query)).await;
    stream.map_err(|error| match error {
        // The stream reports a refusal as an error of its own.
        Error::Refused { message, .. } if message.contains("Permission denied") => Error::Refused {
            status: StatusCode::FORBIDDEN,
            message,
        }
        .needing("read-job", namespace),
        error => error,
    })
}

async fn read(
    client: &Client,
    mut stream: Response,
    sender: mpsc::Sender<Event>,
) -> Result<std::convert::Infallible, Error> {
    let broken = |cause: String| client.unreachable(format!("the event stream broke: {cause}"));
    let mut line = Vec::new();
    loop {
        let chunk = async { stream.chunk().await.map_err(|e| broken(root_cause(&e))) };
        let Some(chunk) = client.within(LONGEST_SILENCE, chunk).await? else {
            // Nomad's last words are the reason, in plain text.
            return Err(broken(
                format!("Nomad closed it. {}", excerpt(&line))
                    .trim_end()
                    .into(),
            ));
        };
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > LONGEST_LINE {
                return Err(Error::Garbled("an event has no end".to_owned()));
            }
            if line.ends_with(b"\n") {
                for event in parse(&std::mem::take(&mut line))? {
                    sender
                        .send(event)
                        .await
                        .map_err(|e| broken(e.to_string()))?;
                }
            }
        }
    }
}

/// A heartbeat is a batch with no events.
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

fn parse(line: &[u8]) -> Result<Vec<Event>, Error> {
    let Batch { index, events } =
        serde_json::from_slice(line).map_err(|error| Error::Garbled(error.to_string()))?;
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
