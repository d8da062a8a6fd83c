//! Keeps Nomad's event streams open, and reopens them with backoff after a break.
//!
//! New streams lack the events from before they opened, so the follower lists everything again when
//! it gets [`Delivery::Opened`].

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::client::Client;
use super::events::{Event, Events};
use super::settings::Namespaces;
use crate::api::ApiError;
use crate::api::backoff::retry_delay;

/// Streams that have lasted this long reset the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// Stretches the usual backoff, to 5 s at most, since new streams cost a full list.
const BACKOFF_FACTOR: u32 = 5;
/// A break that is mended within this time is not worth a problem.
const SHORT_BREAK: Duration = Duration::from_secs(1);

pub(super) enum Delivery {
    Events(Vec<Event>),
    /// New streams are open. They lack what happened before, so everything must be listed.
    Opened,
}

/// The open streams, or the attempt to open new ones.
pub(super) struct Subscription {
    client: Arc<Client>,
    wanted: Namespaces,
    readable: Vec<String>,
    events: Option<Events>,
    /// When the streams last opened or closed.
    since: Instant,
    opening: JoinSet<Result<Events, ApiError>>,
    failures: u32,
    last_error: String,
}

impl Subscription {
    pub fn start(client: Arc<Client>, wanted: Namespaces, readable: Vec<String>) -> Self {
        let mut subscription = Self {
            client,
            wanted,
            readable,
            events: None,
            since: Instant::now(),
            opening: JoinSet::new(),
            failures: 0,
            last_error: ApiError::EventStream("is slow to open".to_owned()).to_string(),
        };
        subscription.open_after(Duration::ZERO);
        subscription
    }

    /// The index up to which every change has been delivered. `None` while the streams are closed.
    pub fn delivered(&self) -> Option<u64> {
        self.events.as_ref().map(Events::delivered)
    }

    /// Why there are no streams, once that has lasted.
    pub fn fault(&self) -> Option<&str> {
        let lasting = self.events.is_none() && self.since.elapsed() >= SHORT_BREAK;
        lasting.then_some(self.last_error.as_str())
    }

    /// Waits for events, or for new streams to open. Safe to cancel.
    pub async fn next(&mut self) -> Delivery {
        if let Some(events) = &mut self.events {
            match events.next().await {
                Ok(batch) => return Delivery::Events(batch),
                Err(error) => self.replace(&error),
            }
        }
        loop {
            let attempt = self.opening.join_next().await.and_then(Result::ok);
            let unfinished = || Err(ApiError::EventStream("could not be opened".to_owned()));
            match attempt.unwrap_or_else(unfinished) {
                Ok(events) => {
                    self.events = Some(events);
                    self.since = Instant::now();
                    return Delivery::Opened;
                }
                Err(error) => self.retry(&error),
            }
        }
    }

    /// Closes the streams, if they are open, and starts to open new ones.
    pub fn replace(&mut self, error: &ApiError) {
        if self.events.take().is_none() {
            return;
        }
        tracing::info!(%error, "opening Nomad's event stream again");
        if self.since.elapsed() >= STABLE_AFTER {
            self.failures = 0;
        }
        self.since = Instant::now();
        self.retry(error);
    }

    fn retry(&mut self, error: &ApiError) {
        self.last_error = error.to_string();
        self.failures = self.failures.saturating_add(1);
        self.open_after(retry_delay(self.failures) * BACKOFF_FACTOR);
    }

    fn open_after(&mut self, pause: Duration) {
        let client = self.client.clone();
        let wanted = self.wanted.clone();
        let readable = self.readable.clone();
        self.opening.spawn(async move {
            sleep(pause).await;
            Events::open(&client, &wanted, &readable).await
        });
    }
}
