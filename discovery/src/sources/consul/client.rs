//! Sends requests to Consul's HTTP API, for one datacenter.
//!
//! A fetch is a plain read from the leader on a pooled connection, and a watch is a blocking query.
//! The client counts *epochs*: a new one cancels the followers' reads, so that no response from
//! before a reset or an outage is used after it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use reqwest::header::CONNECTION;
use reqwest::{RequestBuilder, StatusCode, Url, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tagway_config::ConnectSelector;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::connections::{self, Connections};
use super::lag::LagNotice;
use super::settings::ConsulSettings;
use crate::api::{
    ApiError, Product, SettingError, blocking_index, excerpt, parse_json, root_cause,
};
use crate::model::Source;

/// Longer than the 7 s for which Consul holds a request while it looks for a leader.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);

/// A 200 from Consul, or the 404 for a missing key.
pub(super) struct ConsulResponse {
    index: Option<u64>,
    /// `None` for the 404 with which Consul says that there is no such key.
    body: Option<Vec<u8>>,
    /// Whether Consul says that it left out what the token may not read.
    pub is_filtered: bool,
    /// False if the server that answered knows of no leader.
    pub knows_leader: bool,
}

impl ConsulResponse {
    pub fn is_not_found(&self) -> bool {
        self.body.is_none()
    }

    pub fn index(&self) -> Result<u64, ApiError> {
        blocking_index(Product::Consul, self.index)
    }

    pub fn json<T: DeserializeOwned + Default>(&self) -> Result<T, ApiError> {
        parse_json(Product::Consul, self.body.as_deref().unwrap_or(b"null"))
    }
}

/// The client for one datacenter, shared by its follower and, for the local one, the KV store.
pub(super) struct Client {
    settings: ConsulSettings,
    connections: Connections,
    source: Source,
    fetches: Semaphore,
    /// Whether the last fetch was answered over HTTP/2.
    multiplexed: AtomicBool,
    /// The watches that are taken from the services' budget for other uses.
    reserved_watches: AtomicUsize,
    /// Counts the times that all reads have been cancelled and begun again.
    epoch: watch::Sender<u64>,
    started: Instant,
    /// Whether any server may answer reads, since there is no leader.
    reads_stale: AtomicBool,
    /// Why changes come by polling, if a watch has failed or lagged lately.
    pub watch_lag: LagNotice,
}

impl Client {
    pub fn new(settings: ConsulSettings, source: Source) -> Result<Self, SettingError> {
        let connections = Connections::new(&settings)?;
        Ok(Self {
            fetches: Semaphore::new(connections.budget.fetches),
            connections,
            source,
            multiplexed: AtomicBool::new(false),
            reserved_watches: AtomicUsize::new(0),
            epoch: watch::Sender::new(0),
            started: Instant::now(),
            reads_stale: AtomicBool::new(false),
            watch_lag: LagNotice::default(),
            settings,
        })
    }

    /// Drops the pooled connections, and has every cursor drop its request and its index and read
    /// again at once.
    pub fn start_new_epoch(&self) {
        self.connections.renew(&self.settings);
        self.epoch.send_modify(|epoch| *epoch += 1);
    }

    pub fn epoch(&self) -> u64 {
        *self.epoch.borrow()
    }

    /// Returns when `epoch` is over.
    async fn ended(&self, epoch: u64) {
        self.epoch
            .subscribe()
            .wait_for(|now| *now != epoch)
            .await
            .ok();
    }

    /// Runs `work`, or returns `None` if `epoch` ends first.
    pub async fn within_epoch<T>(&self, epoch: u64, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.ended(epoch) => None,
            result = work => Some(result),
        }
    }

    pub fn reads_stale(&self) -> bool {
        self.reads_stale.load(Ordering::Relaxed)
    }

    pub fn set_reads_stale(&self, allowed: bool) {
        self.reads_stale.store(allowed, Ordering::Relaxed);
        self.start_new_epoch();
    }

    pub fn tagged_address(&self) -> Option<&str> {
        self.settings.tagged_address.as_deref()
    }

    pub fn connect_selector(&self) -> watch::Receiver<ConnectSelector> {
        self.settings.connect_selector.clone()
    }

    /// Identifies the agent, and the namespace and partition that are read there.
    pub fn scope(&self) -> String {
        self.settings.scope()
    }

    pub fn is_remote(&self) -> bool {
        self.source.remote_datacenter().is_some()
    }

    /// How many fetches may run at once.
    pub fn fetch_slots(&self) -> usize {
        self.connections.budget.fetches
    }

    /// How many watches on services may run at once.
    pub fn watch_slots(&self) -> usize {
        let budget = self.connections.budget;
        let all = budget.watches(self.multiplexed.load(Ordering::Relaxed));
        let reserved = self.reserved_watches.load(Ordering::Relaxed);
        all.saturating_sub(reserved).max(1)
    }

    pub fn reserve_watches(&self, count: usize) {
        self.reserved_watches.fetch_add(count, Ordering::Relaxed);
    }

    /// Whether another watch may begin, with `running` under way. Over HTTP/1, the limit grows with
    /// the process's age.
    pub fn ramp_allows(&self, running: usize) -> bool {
        self.multiplexed.load(Ordering::Relaxed)
            || running < connections::watches_at_age(self.started.elapsed())
    }

    /// The name by which the rest of tagway knows a service.
    pub fn service_key(&self, name: &str) -> String {
        match &self.settings.namespace {
            Some(namespace) => format!("{name}.{namespace}").to_lowercase(),
            None => name.to_lowercase(),
        }
    }

    /// The URL of `/v1/<segments>`, each of them escaped.
    pub fn url<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Url {
        let settings = &self.settings;
        let mut url = settings.api.url(segments);
        for (name, scope) in [
            ("dc", self.source.remote_datacenter()),
            ("ns", settings.namespace.as_deref()),
            ("partition", settings.partition.as_deref()),
        ] {
            if let Some(scope) = scope {
                url.query_pairs_mut().append_pair(name, scope);
            }
        }
        url
    }

    /// Reads from the leader, so that a response is never older than the one before it.
    pub async fn fetch(&self, url: Url) -> Result<ConsulResponse, ApiError> {
        let url = self.with_consistency(url);
        self.send_pooled(self.connections.pooled().get(url)).await
    }

    /// Like [`Self::fetch`], for when the pooled connections may all be dead.
    pub async fn fetch_on_new_connection(&self, url: Url) -> Result<ConsulResponse, ApiError> {
        self.get_on_new_connection(self.with_consistency(url)).await
    }

    /// Reads from any server, which may be behind the leader.
    pub async fn fetch_stale(&self, mut url: Url) -> Result<ConsulResponse, ApiError> {
        url.query_pairs_mut().append_key_only("stale");
        self.get_on_new_connection(url).await
    }

    async fn get_on_new_connection(&self, url: Url) -> Result<ConsulResponse, ApiError> {
        let request = self
            .connections
            .single_use
            .get(url)
            .timeout(RESPONSE_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    /// Adds the consistency mode. Without `?leader`, an agent with `discovery_max_stale` lets any
    /// server answer.
    fn with_consistency(&self, mut url: Url) -> Url {
        let mode = if self.reads_stale() {
            "stale"
        } else {
            "leader"
        };
        url.query_pairs_mut().append_key_only(mode);
        url
    }

    /// Runs KV operations as one transaction.
    pub async fn transact(&self, operations: Vec<Value>) -> Result<ConsulResponse, ApiError> {
        // This endpoint ignores `?ns=` and `?partition=`: each operation must name its own.
        let scoped = |mut operation: Value| {
            if let Some(namespace) = &self.settings.namespace {
                operation["Namespace"] = json!(namespace);
            }
            if let Some(partition) = &self.settings.partition {
                operation["Partition"] = json!(partition);
            }
            json!({"KV": operation})
        };
        let body: Vec<_> = operations.into_iter().map(scoped).collect();
        let url = self.with_consistency(self.url(["txn"]));
        self.send_pooled(self.connections.pooled().put(url).json(&body))
            .await
    }

    pub async fn put<'a>(
        &self,
        path: impl IntoIterator<Item = &'a str>,
        body: &impl Serialize,
    ) -> Result<ConsulResponse, ApiError> {
        let request = self.connections.pooled().put(self.url(path));
        self.send_pooled(request.json(body)).await
    }

    /// A blocking query. The caller keeps their number within the budget.
    ///
    /// Since Consul 1.10 the agent may answer one on a service from its own streamed view, which
    /// can be older than what [`Self::fetch`] has read.
    pub async fn watch(
        &self,
        mut url: Url,
        index: u64,
        wait: Duration,
    ) -> Result<ConsulResponse, ApiError> {
        let is_multiplexed = self.multiplexed.load(Ordering::Relaxed);
        let wait = if is_multiplexed {
            wait
        } else {
            wait.min(connections::wait_at_age(self.started.elapsed()))
        };
        url.query_pairs_mut()
            .append_pair("index", &index.to_string())
            .append_pair("wait", &format!("{}s", wait.as_secs()));
        let url = self.with_consistency(url);
        let stream;
        let request = if is_multiplexed {
            stream = self
                .connections
                .stream(&self.settings)
                .map_err(|e| self.unreachable(&e))?;
            stream.get(url)
        } else {
            self.connections
                .single_use
                .get(url)
                .header(CONNECTION, "close")
        };
        // Consul adds up to a sixteenth to the wait.
        let request = request.timeout(wait + wait / 16 + RESPONSE_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    async fn send_pooled(&self, request: RequestBuilder) -> Result<ConsulResponse, ApiError> {
        let exchange = async {
            let _slot = self.fetches.acquire().await;
            let response = self.send(request).await?;
            let multiplexed = response.version() == Version::HTTP_2;
            self.multiplexed.store(multiplexed, Ordering::Relaxed);
            self.read(response).await
        };
        let outcome = tokio::time::timeout(RESPONSE_TIMEOUT, exchange).await;
        outcome.map_err(|elapsed| self.unreachable(&elapsed))?
    }

    async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, ApiError> {
        let request = self.settings.credentials.add_to(request).await;
        let sent = self.settings.api.send(request).await;
        sent.map_err(|cause| ApiError::Unreachable {
            product: Product::Consul,
            address: self.settings.address(),
            cause,
        })
    }

    async fn read(&self, response: reqwest::Response) -> Result<ConsulResponse, ApiError> {
        let status = response.status();
        let header = |name| response.headers().get(name)?.to_str().ok();
        let index = header("X-Consul-Index").and_then(|index| index.parse().ok());
        let is_filtered = header("X-Consul-Results-Filtered-By-ACLs") == Some("true");
        let knows_leader = header("X-Consul-KnownLeader") != Some("false");
        let body = response.bytes().await.map_err(|e| self.unreachable(&e))?;
        let body = match status {
            StatusCode::OK => Some(body.into()),
            StatusCode::NOT_FOUND if index.is_some() => None,
            _ => {
                let message = excerpt(&body);
                return Err(ApiError::Status {
                    product: Product::Consul,
                    status,
                    message,
                });
            }
        };
        Ok(ConsulResponse {
            index,
            body,
            is_filtered,
            knows_leader,
        })
    }

    fn unreachable(&self, error: &dyn std::error::Error) -> ApiError {
        ApiError::Unreachable {
            product: Product::Consul,
            address: self.settings.address(),
            cause: root_cause(error),
        }
    }
}
