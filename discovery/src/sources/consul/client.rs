//! One request to Consul's HTTP API.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::header::CONNECTION;
use reqwest::{RequestBuilder, StatusCode, Url, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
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
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Reply {
    index: Option<u64>,
    /// `None` for the 404 with which Consul says that there is no such key.
    body: Option<Vec<u8>>,
    /// Whether Consul says that it left out what the token may not read.
    pub is_filtered: bool,
    /// False if the server that answered knows of no leader.
    pub knows_leader: bool,
}

impl Reply {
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

pub(super) struct Client {
    settings: ConsulSettings,
    connections: Connections,
    source: Source,
    fetches: Semaphore,
    /// Whether the last fetch was answered over HTTP/2.
    multiplexed: AtomicBool,
    /// Counts the times that all reading has started over.
    era: watch::Sender<u64>,
    started: Instant,
    /// Whether any server may answer reads, since there is no leader.
    reads_stale: AtomicBool,
    /// Why changes come by polling, if a watch has let us down lately.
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
            era: watch::Sender::new(0),
            started: Instant::now(),
            reads_stale: AtomicBool::new(false),
            watch_lag: LagNotice::default(),
            settings,
        })
    }

    /// Has every cursor drop its request and its index, and read again at once.
    pub fn start_over(&self) {
        self.connections.renew(&self.settings);
        self.era.send_modify(|era| *era += 1);
    }

    pub fn era(&self) -> u64 {
        *self.era.borrow()
    }

    /// Returns when `era` is over.
    async fn ended(&self, era: u64) {
        self.era.subscribe().wait_for(|now| *now != era).await.ok();
    }

    /// Runs `work`, unless `era` ends first.
    pub async fn during<T>(&self, era: u64, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.ended(era) => None,
            result = work => Some(result),
        }
    }

    pub fn reads_stale(&self) -> bool {
        self.reads_stale.load(Ordering::Relaxed)
    }

    pub fn set_reads_stale(&self, allowed: bool) {
        self.reads_stale.store(allowed, Ordering::Relaxed);
        self.start_over();
    }

    pub fn tagged_address(&self) -> Option<&str> {
        self.settings.tagged_address.as_deref()
    }

    pub fn is_remote(&self) -> bool {
        self.source.remote_datacenter().is_some()
    }

    pub fn fetch_slots(&self) -> usize {
        self.connections.budget.fetches
    }

    pub fn watch_slots(&self) -> usize {
        self.connections
            .budget
            .watches(self.multiplexed.load(Ordering::Relaxed))
    }

    /// Whether so young a process may begin another watch, with `running` under way.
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
        let mut url = settings.endpoint.url(segments);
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

    /// Reads from the leader, so that an answer is never older than the one before it.
    pub async fn fetch(&self, url: Url) -> Result<Reply, ApiError> {
        let url = self.with_consistency(url);
        self.send_pooled(self.connections.pooled().get(url)).await
    }

    /// Like [`Self::fetch`], for when the pooled connections may all be dead.
    pub async fn fetch_anew(&self, url: Url) -> Result<Reply, ApiError> {
        self.get_on_new_connection(self.with_consistency(url)).await
    }

    /// Reads from any server, which may be behind the leader.
    pub async fn fetch_stale(&self, mut url: Url) -> Result<Reply, ApiError> {
        url.query_pairs_mut().append_key_only("stale");
        self.get_on_new_connection(url).await
    }

    async fn get_on_new_connection(&self, url: Url) -> Result<Reply, ApiError> {
        let request = self.connections.single_use.get(url).timeout(ANSWER_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    /// Without `?leader`, an agent with `discovery_max_stale` lets any server answer.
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
    pub async fn transact(&self, operations: Vec<Value>) -> Result<Reply, ApiError> {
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
    ) -> Result<Reply, ApiError> {
        let request = self.connections.pooled().put(self.url(path));
        self.send_pooled(request.json(body)).await
    }

    /// A blocking query. The caller keeps their number within the budget.
    ///
    /// Since Consul 1.10 the agent may answer one on a service from its own streamed view, which
    /// can be older than what [`Self::fetch`] has read.
    pub async fn watch(&self, mut url: Url, index: u64, wait: Duration) -> Result<Reply, ApiError> {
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
        let request = request.timeout(wait + wait / 16 + ANSWER_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    async fn send_pooled(&self, request: RequestBuilder) -> Result<Reply, ApiError> {
        let exchange = async {
            let _slot = self.fetches.acquire().await;
            let response = self.send(request).await?;
            let multiplexed = response.version() == Version::HTTP_2;
            self.multiplexed.store(multiplexed, Ordering::Relaxed);
            self.read(response).await
        };
        let outcome = tokio::time::timeout(ANSWER_TIMEOUT, exchange).await;
        outcome.map_err(|elapsed| self.unreachable(&elapsed))?
    }

    async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, ApiError> {
        let request = self.settings.credentials.add_to(request).await;
        let sent = self.settings.endpoint.send(request).await;
        sent.map_err(|cause| ApiError::Unreachable {
            product: Product::Consul,
            address: self.settings.address(),
            cause,
        })
    }

    async fn read(&self, response: reqwest::Response) -> Result<Reply, ApiError> {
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
        Ok(Reply {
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
