//! Sends requests to Nomad's HTTP API.
//!
//! Plain reads and writes share pooled connections. Each blocking query and each event stream has a
//! connection of its own.

use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::ACCEPT_ENCODING;
use reqwest::{Method, RequestBuilder, Response, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::settings::NomadSettings;
use crate::api::{
    ApiError, Product, SettingError, blocking_index, excerpt, parse_json, root_cause,
};

/// Longer than the 5 s for which Nomad holds a request while it looks for a leader.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_CONNECTIONS: usize = 8;
/// How many reads of one batch run side by side.
pub(super) const MAX_CONCURRENT_READS: usize = 4;

/// A successful response from Nomad.
pub(super) struct NomadResponse {
    index: Option<u64>,
    body: Vec<u8>,
}

impl NomadResponse {
    pub fn index(&self) -> Result<u64, ApiError> {
        blocking_index(Product::Nomad, self.index)
    }

    pub fn json<T: DeserializeOwned + Default>(&self) -> Result<T, ApiError> {
        parse_json(Product::Nomad, &self.body)
    }
}

/// A client for one Nomad address. Its callers limit how many requests run at once.
pub(super) struct Client {
    settings: NomadSettings,
    pooled: Mutex<reqwest::Client>,
    /// Closes each socket after its response.
    single_use: reqwest::Client,
}

impl Client {
    pub fn new(settings: NomadSettings) -> Result<Self, SettingError> {
        Ok(Self {
            pooled: Mutex::new(settings.api.client(IDLE_CONNECTIONS)?),
            single_use: settings.api.client(0)?,
            settings,
        })
    }

    /// Drops the pooled connections, whose peer may have gone without closing them.
    pub fn renew(&self) {
        if let Ok(pooled) = self.settings.api.client(IDLE_CONNECTIONS) {
            *self.pooled.lock() = pooled;
        }
    }

    /// The URL of `/v1/<segments>?<query>`, all of it escaped.
    pub fn url<'a>(
        &self,
        segments: impl IntoIterator<Item = &'a str>,
        query: &[(&str, &str)],
    ) -> Url {
        let mut url = self.settings.api.url(segments);
        let region = self.settings.region.as_deref().map(|name| ("region", name));
        for (name, value) in query.iter().copied().chain(region) {
            url.query_pairs_mut().append_pair(name, value);
        }
        url
    }

    pub fn variable_url(&self, namespace: &str, path: &str, query: &[(&str, &str)]) -> Url {
        let query = [&[("namespace", namespace)], query].concat();
        self.url(["var"].into_iter().chain(path.split('/')), &query)
    }

    /// Reads from the leader, so that a response is never older than the one before it.
    pub async fn get(&self, url: Url) -> Result<NomadResponse, ApiError> {
        self.exchange(self.request(Method::GET, url)).await
    }

    /// Reads something of jobs, allocations or services, all of which take `read-job`.
    pub async fn get_in(&self, namespace: &str, path: &[&str]) -> Result<NomadResponse, ApiError> {
        let url = self.url(path.iter().copied(), &[("namespace", namespace)]);
        let response = self.get(url).await;
        response.map_err(|error| error.with_needed_right("read-job", namespace))
    }

    /// A blocking query, which is answered when the index passes `index` or `wait` is over.
    pub async fn watch(
        &self,
        mut url: Url,
        index: u64,
        wait: Duration,
    ) -> Result<NomadResponse, ApiError> {
        url.query_pairs_mut()
            .append_pair("index", &index.to_string())
            .append_pair("wait", &format!("{}s", wait.as_secs()));
        // Nomad adds up to a sixteenth to the wait.
        let limit = wait + wait / 16 + RESPONSE_TIMEOUT;
        self.exchange(self.single_use.get(url).timeout(limit)).await
    }

    pub async fn put(&self, url: Url, body: &impl Serialize) -> Result<NomadResponse, ApiError> {
        self.exchange(self.request(Method::PUT, url).json(body))
            .await
    }

    pub async fn delete(&self, url: Url) -> Result<NomadResponse, ApiError> {
        self.exchange(self.request(Method::DELETE, url)).await
    }

    /// Opens a streaming response, and returns once its head has arrived.
    pub async fn stream(&self, url: Url) -> Result<Response, ApiError> {
        // Compression would keep small events back.
        let request = self.single_use.get(url).header(ACCEPT_ENCODING, "identity");
        self.within(RESPONSE_TIMEOUT, self.send(request)).await
    }

    /// Runs `work`, and counts Nomad as unreachable if that takes longer than `limit`.
    pub async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let outcome = tokio::time::timeout(limit, work).await;
        outcome.map_err(|_| self.unreachable(format!("no answer in {} s", limit.as_secs())))?
    }

    pub fn unreachable(&self, cause: String) -> ApiError {
        let address = self.settings.api.address();
        ApiError::Unreachable {
            product: Product::Nomad,
            address,
            cause,
        }
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.pooled
            .lock()
            .request(method, url)
            .timeout(RESPONSE_TIMEOUT)
    }

    async fn exchange(&self, request: RequestBuilder) -> Result<NomadResponse, ApiError> {
        let response = self.send(request).await?;
        let index = response
            .headers()
            .get("X-Nomad-Index")
            .and_then(|index| index.to_str().ok()?.parse().ok());
        let body = response.bytes().await;
        let body = body.map_err(|e| self.unreachable(root_cause(&e)))?.into();
        Ok(NomadResponse { index, body })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, ApiError> {
        let request = self.settings.credentials.add_to(request).await;
        let sent = self.settings.api.send(request).await;
        let response = sent.map_err(|cause| self.unreachable(cause))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let message = excerpt(&response.bytes().await.unwrap_or_default());
        Err(ApiError::Status {
            product: Product::Nomad,
            status,
            message,
        })
    }
}
