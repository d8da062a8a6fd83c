//! Waits for the list of Variables to change, with a blocking query.
//!
//! Plain reads of the index run beside the query. If they show a change that the query has missed,
//! the watch reports a fault and polls faster until a query is answered in time.

use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use tokio::time::{Instant, sleep, timeout};

use super::VariableStore;
use super::cache::Variable;
use crate::api::{ApiError, Product, backoff};
use crate::sources::nomad::client::NomadResponse;
use crate::sources::nomad::lag::LagMonitor;

/// The wait of a query. It is short, since a token that gains or loses a right wakes no query.
const WATCH_WAIT: Duration = Duration::from_secs(10);
/// After a fault, a short wait shows sooner whether queries are answered again.
const UNTRUSTED_WATCH_WAIT: Duration = Duration::from_secs(2);
/// How often the index is read beside the query: usually, and after a fault.
const INDEX_CHECK_INTERVAL: Duration = Duration::from_millis(1500);
const POLLING_INTERVAL: Duration = Duration::from_millis(500);
/// The time that a query gets to return once its response is due: usually, and after a fault.
const DELIVERY_TIMEOUT: Duration = Duration::from_millis(1500);
const POLLING_DELIVERY_TIMEOUT: Duration = Duration::from_millis(250);

/// The Variables under the prefix, without their items.
pub(super) struct Listing {
    /// The index of the latest write or deletion of any Variable, in any namespace.
    pub index: u64,
    pub variables: Vec<Variable>,
}

impl Listing {
    fn of(response: &NomadResponse) -> Result<Self, ApiError> {
        Ok(Self {
            index: response.index()?,
            variables: response.json()?,
        })
    }
}

/// The blocking queries on one namespace's Variables, and their record of faults.
pub(super) struct Watch<'a> {
    store: &'a VariableStore,
    namespace: &'a str,
    lag: Arc<LagMonitor>,
    /// Why blocking queries are not trusted, until one is answered in time.
    fault: Option<String>,
    /// How many blocking queries in a row have failed while plain reads worked.
    failures: u32,
}

impl<'a> Watch<'a> {
    pub fn new(store: &'a VariableStore, namespace: &'a str, lag: Arc<LagMonitor>) -> Self {
        Self {
            store,
            namespace,
            lag,
            fault: None,
            failures: 0,
        }
    }

    /// Returns when the list may differ from `last`, or at once without one.
    pub async fn next(&mut self, last: Option<&Listing>) -> Result<Listing, ApiError> {
        let listing = match last {
            Some(last) => self.wait_for_change(last).await,
            None => self.store.list(self.namespace).await,
        };
        if listing.is_err() {
            self.failures = 0;
        } else if let Some(fault) = &self.fault {
            self.lag.record_fault(fault);
        }
        listing
    }

    async fn wait_for_change(&mut self, last: &Listing) -> Result<Listing, ApiError> {
        let (wait, delivery_time) = if self.fault.is_some() {
            (UNTRUSTED_WATCH_WAIT, POLLING_DELIVERY_TIMEOUT)
        } else {
            (WATCH_WAIT, DELIVERY_TIMEOUT)
        };
        let store = self.store;
        let url = store.list_url(self.namespace, &[]);
        let query = store.client.watch(url, last.index, wait);
        tokio::pin!(query);
        let due = Instant::now() + wait + wait / 16 + DELIVERY_TIMEOUT;
        let response = tokio::select! {
            biased;
            response = &mut query => response,
            polled = self.poll_for_change(last) => {
                let polled = polled?;
                // After Nomad has lost its state, a query rightly waits for its old index.
                if polled.index < last.index {
                    return Ok(polled);
                }
                let Ok(response) = timeout(delivery_time, query).await else {
                    self.fault = Some("a blocking query has missed a change".to_owned());
                    return Ok(polled);
                };
                response
            }
        };
        match response.and_then(|response| Listing::of(&response)) {
            // A response that is older than the last one is discarded, whatever made it late.
            Ok(listing) if listing.index < last.index => {
                let error = ApiError::malformed(Product::Nomad, "its index has fallen".to_owned());
                self.list_instead(&error).await
            }
            Ok(listing) => {
                self.failures = 0;
                if Instant::now() <= due {
                    self.fault = None;
                }
                Ok(listing)
            }
            Err(error) => self.list_instead(&error).await,
        }
    }

    async fn list_instead(&mut self, error: &ApiError) -> Result<Listing, ApiError> {
        self.failures = self.failures.saturating_add(1);
        backoff::wait(backoff::retry_delay(self.failures)).await;
        let listing = self.store.list(self.namespace).await?;
        // A single failure may be no more than a restart of Nomad.
        if self.failures > 1 {
            self.fault = Some(format!("blocking queries fail: {error}"));
        }
        Ok(listing)
    }

    /// Polls until the listing differs from `last`. The Variables are listed only when the index
    /// has moved, which any Variable outside the prefix also causes.
    async fn poll_for_change(&self, last: &Listing) -> Result<Listing, ApiError> {
        let mut checked = last.index;
        loop {
            let polling = self.lag.has_fault();
            sleep(if polling {
                POLLING_INTERVAL
            } else {
                INDEX_CHECK_INTERVAL
            })
            .await;
            if self.store.index(self.namespace).await? != checked {
                let listing = self.store.list(self.namespace).await?;
                if listing.variables != last.variables || listing.index < last.index {
                    return Ok(listing);
                }
                checked = listing.index;
            }
            self.lag.confirm();
            if let Some(fault) = &self.fault {
                self.lag.record_fault(fault);
            }
        }
    }
}

impl VariableStore {
    /// The index that a [`Listing`] would have now.
    pub(super) async fn index(&self, namespace: &str) -> Result<u64, ApiError> {
        let url = self.list_url(namespace, &[("per_page", "1")]);
        self.client.get(url).await?.index()
    }

    pub(super) async fn list(&self, namespace: &str) -> Result<Listing, ApiError> {
        Listing::of(&self.client.get(self.list_url(namespace, &[])).await?)
    }

    fn list_url(&self, namespace: &str, more: &[(&str, &str)]) -> Url {
        let query = [&[("namespace", namespace), ("prefix", &self.prefix)], more].concat();
        self.client.url(["vars"], &query)
    }
}
