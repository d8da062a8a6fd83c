//! Follows one endpoint with blocking queries, and by polling when those let it down.

use std::pin::pin;
use std::time::Duration;

use reqwest::Url;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Client, Reply};
use super::watch_health::{GRACE, WatchHealth};
use crate::api::backoff::{self, Pace};
use crate::api::{ApiError, Product};

const MOST_STEPS: u32 = 10;
/// How often the probe is read while the watch is trusted.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How often it is read while the watch is not.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Cursor {
    /// What the endpoint holds, for messages.
    subject: &'static str,
    url: Url,
    probe: Option<Url>,
    /// The probe's index when it last turned out to have moved for some other reason.
    probed_index: u64,
    index: Option<u64>,
    is_filtered: bool,
    is_not_found: bool,
    /// The client's era when the last read began.
    era: u64,
    pace: Pace,
    /// How many of the pace's steps a read takes.
    steps: u32,
    failures: u32,
    retry_at: Instant,
    watch: WatchHealth,
}

impl Cursor {
    pub fn new(subject: &'static str, url: Url, pace: Pace) -> Self {
        Self {
            subject,
            url,
            probe: None,
            probed_index: 0,
            index: None,
            is_filtered: false,
            is_not_found: false,
            era: 0,
            pace,
            steps: 1,
            failures: 0,
            retry_at: Instant::now(),
            watch: WatchHealth::default(),
        }
    }

    /// `probe` is cheap to read, and its index is never below the endpoint's. It shows when a
    /// silent watch may have missed a change.
    pub fn with_probe(self, probe: Url) -> Self {
        Self {
            probe: Some(probe),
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

    /// Whether the last answer left out what the token may not read.
    pub fn is_filtered(&self) -> bool {
        self.is_filtered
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
    pub async fn next<T>(&mut self, client: &Client, wait: Duration) -> Result<T, ApiError>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        loop {
            let era = client.era();
            if std::mem::replace(&mut self.era, era) != era {
                self.index = None;
                self.probed_index = 0;
                self.retry_at = Instant::now();
            }
            if let Some(state) = client.during(era, self.read(client, wait)).await {
                return state;
            }
        }
    }

    async fn read<T>(&mut self, client: &Client, wait: Duration) -> Result<T, ApiError>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        let now = Instant::now();
        backoff::wait(self.pace.spend(self.steps, now).max(self.retry_at - now)).await;
        // An error leaves no index: Consul may be back with a lower one, and a query with the old
        // one would sleep through changes.
        let reply = match self.index.take() {
            Some(index) => self.wait_for_change(client, index, wait).await,
            None => self.fetch(client).await,
        };
        self.is_filtered = reply.as_ref().is_ok_and(|reply| reply.is_filtered);
        self.is_not_found = reply.as_ref().is_ok_and(Reply::is_not_found);
        match decode(reply).await {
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

    async fn fetch(&mut self, client: &Client) -> Result<Reply, ApiError> {
        let reply = client.fetch(self.url.clone()).await;
        if reply.is_err() {
            // Consul itself is in trouble, so earlier failures say nothing about watches.
            self.watch = WatchHealth::default();
        }
        reply
    }

    async fn wait_for_change(
        &mut self,
        client: &Client,
        index: u64,
        wait: Duration,
    ) -> Result<Reply, ApiError> {
        let url = self.url.clone();
        let (pause, wait) = (self.watch.pause(), self.watch.wait(wait));
        let mut watch = pin!(async {
            backoff::wait(pause).await;
            client.watch(url, index, wait).await
        });
        let answer = tokio::select! {
            biased;
            answer = &mut watch => answer,
            polled = self.poll(client, index) => {
                if !self.watch.is_trusted() {
                    return Ok(polled);
                }
                // The watch's answer may be on its way.
                self.watch.overtaken();
                match timeout(GRACE, watch).await {
                    Ok(answer) => answer,
                    Err(_) => {
                        self.report_lag(client);
                        return self.fetch(client).await;
                    }
                }
            }
        };
        match answer {
            Ok(reply) if reply.index()? >= index => {
                self.watch.succeeded();
                Ok(reply)
            }
            // Only the leader's plain answer may take the index back.
            Ok(_) => {
                self.watch.failed("their index goes back".to_owned());
                self.fetch(client).await
            }
            Err(error) => {
                self.watch.failed(error.to_string());
                // The first failures may be those of an outage, which the caller must know of.
                match self.watch.lag(self.subject) {
                    Some(_) => self.fetch(client).await,
                    None => Err(error),
                }
            }
        }
    }

    /// Returns a plain answer once the endpoint is no longer at `index`.
    async fn poll(&mut self, client: &Client, index: u64) -> Reply {
        let interval = if self.watch.is_trusted() {
            PROBE_INTERVAL
        } else {
            POLL_INTERVAL
        };
        loop {
            self.report_lag(client);
            sleep(interval).await;
            // An error here is left to the watch and the audit to report.
            if let Ok(Some(reply)) = self.check_probe(client, index).await {
                return reply;
            }
        }
    }

    async fn check_probe(
        &mut self,
        client: &Client,
        index: u64,
    ) -> Result<Option<Reply>, ApiError> {
        let Some(probe) = self.probe.clone() else {
            return Ok(None);
        };
        let probed = client.fetch(probe).await?.index()?;
        if probed == index || probed == self.probed_index {
            return Ok(None);
        }
        let reply = client.fetch(self.url.clone()).await?;
        // An empty KV folder has the whole store's index, and current Consul keeps its watch asleep
        // for as long as it stays empty.
        let is_still_empty = reply.is_not_found() && self.is_not_found;
        let has_changed = reply.index()? > index && !is_still_empty;
        if has_changed || probed < index {
            return Ok(Some(reply));
        }
        self.probed_index = probed;
        Ok(None)
    }

    fn report_lag(&self, client: &Client) {
        if let Some(cause) = self.watch.lag(self.subject) {
            client.watch_lag.note(cause);
        }
    }
}

/// Decodes off the runtime's threads, since a large catalog's checks run to megabytes.
pub(super) async fn decode<T>(reply: Result<Reply, ApiError>) -> Result<(u64, T), ApiError>
where
    T: DeserializeOwned + Default + Send + 'static,
{
    let reply = reply?;
    let decoded = tokio::task::spawn_blocking(move || Ok((reply.index()?, reply.json()?))).await;
    decoded.unwrap_or_else(|error| Err(ApiError::malformed(Product::Consul, error.to_string())))
}
