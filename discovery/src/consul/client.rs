//! One request to Consul's HTTP API.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use reqwest::header::CONNECTION;
use reqwest::{RequestBuilder, StatusCode, Url, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, watch};

use super::connections::Connections;
use super::settings::ConsulSettings;
use crate::Source;
use crate::cause::{excerpt, root_cause};
use crate::endpoint::SettingError;

/// Longer than the 7 s for which Consul holds a request while it looks for a leader.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot reach Consul at {address}: {cause}")]
    Unreachable { address: String, cause: String },
    #[error("Consul answered {status}: {message}")]
    Refused { status: StatusCode, message: String },
    #[error("the answer is not one of Consul's: {0}")]
    Garbled(String),
}

impl Error {
    pub fn is(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}

pub(super) struct Reply {
    index: Option<u64>,
    /// `None` for the 404 with which Consul says that there is no such key.
    body: Option<Vec<u8>>,
}

impl Reply {
    pub fn index(&self) -> Result<u64, Error> {
        // Index 0 would not block.
        let index = self.index.map(|index| index.max(1));
        index.ok_or_else(|| Error::Garbled("it has no X-Consul-Index".to_owned()))
    }

    pub fn json<T: DeserializeOwned + Default>(&self) -> Result<T, Error> {
        let parsed = serde_json::from_slice::<Option<T>>(self.body.as_deref().unwrap_or(b"null"));
        (parsed.map(Option::unwrap_or_default)).map_err(|error| Error::Garbled(error.to_string()))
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
    pub async fn ended(&self, era: u64) {
        self.era.subscribe().wait_for(|now| *now != era).await.ok();
    }

    pub fn is_remote(&self) -> bool {
        self.source.remote_datacenter().is_some()
    }

    pub fn fetch_slots(&self) -> usize {
        self.connections.budget.fetches
    }

    pub fn watch_slots(&self) -> usize {
        (self.connections.budget).watches(self.multiplexed.load(Ordering::Relaxed))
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
    pub async fn fetch(&self, url: Url) -> Result<Reply, Error> {
        self.send_pooled(self.connections.pooled().get(url)).await
    }

    /// Like [`Self::fetch`], for when the pooled connections may all be dead.
    pub async fn fetch_anew(&self, url: Url) -> Result<Reply, Error> {
        let request = self.connections.single_use.get(url).timeout(ANSWER_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    pub async fn transact(&self, operations: &impl Serialize) -> Result<Reply, Error> {
        self.put(["txn"], operations).await
    }

    pub async fn put<'a>(
        &self,
        path: impl IntoIterator<Item = &'a str>,
        body: &impl Serialize,
    ) -> Result<Reply, Error> {
        let request = self.connections.pooled().put(self.url(path));
        self.send_pooled(request.json(body)).await
    }

    /// A blocking query. The caller keeps their number within the budget.
    pub async fn watch(&self, mut url: Url, index: u64, wait: Duration) -> Result<Reply, Error> {
        url.query_pairs_mut()
            .append_pair("index", &index.to_string())
            .append_pair("wait", &format!("{}s", wait.as_secs()));
        let stream;
        let request = if self.multiplexed.load(Ordering::Relaxed) {
            stream = (self.connections.stream(&self.settings)).map_err(|e| self.unreachable(&e))?;
            stream.get(url)
        } else {
            (self.connections.single_use.get(url)).header(CONNECTION, "close")
        };
        // Consul adds up to a sixteenth to the wait.
        let request = request.timeout(wait + wait / 16 + ANSWER_TIMEOUT);
        self.read(self.send(request).await?).await
    }

    async fn send_pooled(&self, request: RequestBuilder) -> Result<Reply, Error> {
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

    async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, Error> {
        let request = self.settings.credentials.add_to(request).await;
        let sent = self.settings.endpoint.send(request).await;
        sent.map_err(|cause| Error::Unreachable {
            address: self.settings.address(),
            cause,
        })
    }

    async fn read(&self, response: reqwest::Response) -> Result<Reply, Error> {
        let status = response.status();
        let index = (response.headers().get("X-Consul-Index"))
            .and_then(|index| index.to_str().ok()?.parse().ok());
        let body = response.bytes().await.map_err(|e| self.unreachable(&e))?;
        let body = match status {
            StatusCode::OK => Some(body.into()),
            StatusCode::NOT_FOUND if index.is_some() => None,
            _ => {
                let message = excerpt(&body);
                return Err(Error::Refused { status, message });
            }
        };
        Ok(Reply { index, body })
    }

    fn unreachable(&self, error: &dyn std::error::Error) -> Error {
        Error::Unreachable {
            address: self.settings.address(),
            cause: root_cause(error),
        }
    }
}
