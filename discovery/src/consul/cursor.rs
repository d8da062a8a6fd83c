//! Following one endpoint with blocking queries.

use std::time::Duration;

use reqwest::Url;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::client::{Client, Error, Reply};
use crate::backoff::{self, Pace};

const MOST_STEPS: u32 = 10;

pub(super) struct Cursor {
    url: Url,
    index: Option<u64>,
    /// The client's era when the last read began.
    era: u64,
    pace: Pace,
    /// How many of the pace's steps a read takes.
    steps: u32,
    short_answers: bool,
    failures: u32,
    retry_at: Instant,
}

impl Cursor {
    pub fn new(url: Url, pace: Pace) -> Self {
        Self {
            url,
            index: None,
            era: 0,
            pace,
            steps: 1,
            short_answers: false,
            failures: 0,
            retry_at: Instant::now(),
        }
    }

    /// Has answers decoded in place, which for a short one costs less than waking another thread.
    pub fn of_short_answers(self) -> Self {
        Self {
            short_answers: true,
            ..self
        }
    }

    /// Slows the pace as answers grow, so that a storm costs the same in a catalog of any size.
    pub fn pace_by_size(&mut self, entries: usize, entries_per_step: usize) {
        self.steps = u32::try_from(entries / entries_per_step)
            .map_or(MOST_STEPS, |steps| steps.clamp(1, MOST_STEPS));
    }

    /// The index of the last answer. `None` after an error.
    pub fn index(&self) -> Option<u64> {
        self.index
    }

    pub fn era(&self) -> u64 {
        self.era
    }

    /// How many reads in a row have failed.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Makes the next read return at once.
    pub fn rewind(&mut self) {
        self.index = None;
    }

    /// The endpoint's state when it next changes, or after `wait`.
    pub async fn next<T>(&mut self, client: &Client, wait: Duration) -> Result<T, Error>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        loop {
            let era = client.era();
            if std::mem::replace(&mut self.era, era) != era {
                (self.index, self.retry_at) = (None, Instant::now());
            }
            tokio::select! {
                biased;
                () = client.ended(era) => {}
                state = self.read(client, wait) => return state,
            }
        }
    }

    async fn read<T>(&mut self, client: &Client, wait: Duration) -> Result<T, Error>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        let now = Instant::now();
        backoff::wait(self.pace.spend(self.steps, now).max(self.retry_at - now)).await;
        // An error leaves no index: Consul may be back with a lower one, and a query with the old
        // one would sleep through changes.
        let reply = match self.index.take() {
            Some(index) => client.watch(self.url.clone(), index, wait).await,
            None => client.fetch(self.url.clone()).await,
        };
        let decoded = match self.short_answers {
            true => reply.and_then(|reply| Ok((reply.index()?, reply.json()?))),
            false => decode(reply).await,
        };
        match decoded {
            Ok((index, value)) => {
                (self.index, self.failures) = (Some(index), 0);
                Ok(value)
            }
            Err(error) => {
                self.failures = self.failures.saturating_add(1);
                self.retry_at = Instant::now() + backoff::pause_after(self.failures);
                Err(error)
            }
        }
    }
}

/// Decodes off the runtime's threads, since a large catalog's checks run to megabytes.
pub(super) async fn decode<T>(reply: Result<Reply, Error>) -> Result<(u64, T), Error>
where
    T: DeserializeOwned + Default + Send + 'static,
{
    let reply = reply?;
    let decoded = tokio::task::spawn_blocking(move || Ok((reply.index()?, reply.json()?))).await;
    decoded.unwrap_or_else(|error| Err(Error::Garbled(error.to_string())))
}
