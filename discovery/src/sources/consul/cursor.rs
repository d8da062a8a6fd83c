//! Follows one of Consul's URLs with blocking queries, and falls back to polling when those fail.
//!
//! The catalog, the list of all checks and the KV folders each have a [`Cursor`]. Beside the watch,
//! a cursor can poll a cheap probe URL, whose index shows a change that the watch has missed.

use std::pin::pin;
use std::time::Duration;

use reqwest::Url;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use super::client::{Client, ConsulResponse};
use super::watch_health::{DELIVERY_TIMEOUT, WatchHealth};
use crate::api::backoff::{self, TokenBucket};
use crate::api::{ApiError, Product};

const MAX_TOKENS_PER_READ: u32 = 10;
/// How often the probe is read while the watch is trusted.
const PROBE_INTERVAL: Duration = Duration::from_secs(2);
/// How often the probe is read while the watch is not trusted.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A position in the history of one URL, with its rate limit and backoff.
pub(super) struct Cursor {
    /// A name for the URL's content, for messages.
    subject: &'static str,
    url: Url,
    probe: Option<Url>,
    /// The probe's index when it last turned out to have moved for some other reason.
    probed_index: u64,
    index: Option<u64>,
    is_filtered: bool,
    is_not_found: bool,
    /// The client's epoch when the last read began.
    epoch: u64,
    rate_limit: TokenBucket,
    /// How many tokens of the rate limit a read costs.
    tokens: u32,
    failures: u32,
    retry_at: Instant,
    watch: WatchHealth,
}

impl Cursor {
    pub fn new(subject: &'static str, url: Url, rate_limit: TokenBucket) -> Self {
        Self {
            subject,
            url,
            probe: None,
            probed_index: 0,
            index: None,
            is_filtered: false,
            is_not_found: false,
            epoch: 0,
            rate_limit,
            tokens: 1,
            failures: 0,
            retry_at: Instant::now(),
            watch: WatchHealth::default(),
        }
    }

    /// Adds a probe, which shows when a silent watch may have missed a change. `probe` must be
    /// cheap to read, and its index must never be below that of the cursor's URL.
    pub fn with_probe(self, probe: Url) -> Self {
        Self {
            probe: Some(probe),
            ..self
        }
    }

    /// Makes a read cost more tokens as responses grow, so that constant change costs the same in a
    /// catalog of any size.
    pub fn scale_cost_by_size(&mut self, entries: usize, entries_per_token: usize) {
        self.tokens = u32::try_from(entries / entries_per_token)
            .map_or(MAX_TOKENS_PER_READ, |tokens| {
                tokens.clamp(1, MAX_TOKENS_PER_READ)
            });
    }

    /// The index of the last response. `None` after an error.
    pub fn index(&self) -> Option<u64> {
        self.index
    }

    /// Whether the last response left out what the token may not read.
    pub fn is_filtered(&self) -> bool {
        self.is_filtered
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// How many reads in a row have failed.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Makes the next read return at once.
    pub fn rewind(&mut self) {
        self.index = None;
    }

    /// The URL's content when it next changes, or after `wait`.
    pub async fn next<T>(&mut self, client: &Client, wait: Duration) -> Result<T, ApiError>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        loop {
            let epoch = client.epoch();
            if std::mem::replace(&mut self.epoch, epoch) != epoch {
                self.index = None;
                self.probed_index = 0;
                self.retry_at = Instant::now();
            }
            if let Some(state) = client.within_epoch(epoch, self.read(client, wait)).await {
                return state;
            }
        }
    }

    async fn read<T>(&mut self, client: &Client, wait: Duration) -> Result<T, ApiError>
    where
        T: DeserializeOwned + Default + Send + 'static,
    {
        let now = Instant::now();
        backoff::wait(
            self.rate_limit
                .reserve(self.tokens, now)
                .max(self.retry_at - now),
        )
        .await;
        // An error leaves no index: Consul may be back with a lower one, and a query with the old
        // one would sleep through changes.
        let response = match self.index.take() {
            Some(index) => self.wait_for_change(client, index, wait).await,
            None => self.fetch(client).await,
        };
        self.is_filtered = response.as_ref().is_ok_and(|response| response.is_filtered);
        self.is_not_found = response.as_ref().is_ok_and(ConsulResponse::is_not_found);
        match decode(response).await {
            Ok((index, value)) => {
                self.index = Some(index);
                self.failures = 0;
                Ok(value)
            }
            Err(error) => {
                self.failures = self.failures.saturating_add(1);
                self.retry_at = Instant::now() + backoff::retry_delay(self.failures);
                Err(error)
            }
        }
    }

    async fn fetch(&mut self, client: &Client) -> Result<ConsulResponse, ApiError> {
        let response = client.fetch(self.url.clone()).await;
        if response.is_err() {
            // Consul itself is in trouble, so earlier failures say nothing about watches.
            self.watch = WatchHealth::default();
        }
        response
    }

    /// Races a watch against the probe, and fetches instead if the watch lags or keeps failing.
    async fn wait_for_change(
        &mut self,
        client: &Client,
        index: u64,
        wait: Duration,
    ) -> Result<ConsulResponse, ApiError> {
        let url = self.url.clone();
        let pause = self.watch.pause();
        let wait = self.watch.wait(wait);
        let mut watch = pin!(async {
            backoff::wait(pause).await;
            client.watch(url, index, wait).await
        });
        let result = tokio::select! {
            biased;
            result = &mut watch => result,
            polled = self.poll(client, index) => {
                if !self.watch.is_trusted() {
                    return Ok(polled);
                }
                // The watch's response may be on its way.
                self.watch.mark_behind();
                match timeout(DELIVERY_TIMEOUT, watch).await {
                    Ok(result) => result,
                    Err(_) => {
                        self.report_lag(client);
                        return self.fetch(client).await;
                    }
                }
            }
        };
        match result {
            Ok(response) if response.index()? >= index => {
                self.watch.succeeded();
                Ok(response)
            }
            // Only the leader's response to a fetch may lower the index.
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

    /// Polls the probe, and returns a fetch's response once the content has moved on from `index`.
    async fn poll(&mut self, client: &Client, index: u64) -> ConsulResponse {
        let interval = if self.watch.is_trusted() {
            PROBE_INTERVAL
        } else {
            POLL_INTERVAL
        };
        loop {
            self.report_lag(client);
            sleep(interval).await;
            // An error here is left to the watch and the audit to report.
            if let Ok(Some(response)) = self.check_probe(client, index).await {
                return response;
            }
        }
    }

    /// Reads the probe, and fetches the content if the probe's index has moved. `None` if nothing
    /// has changed.
    async fn check_probe(
        &mut self,
        client: &Client,
        index: u64,
    ) -> Result<Option<ConsulResponse>, ApiError> {
        let Some(probe) = self.probe.clone() else {
            return Ok(None);
        };
        let probed = client.fetch(probe).await?.index()?;
        if probed == index || probed == self.probed_index {
            return Ok(None);
        }
        let response = client.fetch(self.url.clone()).await?;
        // An empty KV folder has the whole store's index, and current Consul keeps its watch asleep
        // for as long as it stays empty.
        let is_still_empty = response.is_not_found() && self.is_not_found;
        let has_changed = response.index()? > index && !is_still_empty;
        if has_changed || probed < index {
            return Ok(Some(response));
        }
        self.probed_index = probed;
        Ok(None)
    }

    fn report_lag(&self, client: &Client) {
        if let Some(cause) = self.watch.lag(self.subject) {
            client.watch_lag.record(cause);
        }
    }
}

/// Decodes off the runtime's threads, since a large catalog's checks run to megabytes.
pub(super) async fn decode<T>(
    response: Result<ConsulResponse, ApiError>,
) -> Result<(u64, T), ApiError>
where
    T: DeserializeOwned + Default + Send + 'static,
{
    let response = response?;
    let decoded =
        tokio::task::spawn_blocking(move || Ok((response.index()?, response.json()?))).await;
    decoded.unwrap_or_else(|error| Err(ApiError::malformed(Product::Consul, error.to_string())))
}
