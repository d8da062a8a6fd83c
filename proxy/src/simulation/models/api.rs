//! The parts that the HTTP APIs of Consul and Nomad share: calls, replies and blocking queries.

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use http::Method;
use serde_json::Value;
use tokio::sync::Notify;

const DEFAULT_WAIT: Duration = Duration::from_secs(300);

pub struct Call {
    pub method: Method,
    /// The path after `/v1/`.
    pub path: String,
    pub token: Option<String>,
    pub body: Vec<u8>,
    query: Vec<(String, String)>,
}

impl Call {
    pub fn new(request: &reqwest::Request) -> Self {
        let headers = request.headers();
        let token = headers
            .get("x-consul-token")
            .or(headers.get("x-nomad-token"));
        let body = request.body().and_then(reqwest::Body::as_bytes);
        Self {
            method: request.method().clone(),
            path: request.url().path().trim_start_matches("/v1/").to_owned(),
            token: token.map(|token| token.to_str().unwrap().to_owned()),
            body: body.unwrap_or_default().to_vec(),
            query: request.url().query_pairs().into_owned().collect(),
        }
    }

    pub fn params<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let named = self.query.iter().filter(move |(key, _)| key == name);
        named.map(|(_, value)| value.as_str())
    }

    pub fn param<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.params(name).next()
    }

    pub fn has(&self, name: &str) -> bool {
        self.param(name).is_some()
    }

    pub fn number(&self, name: &str) -> Option<u64> {
        self.param(name)?.parse().ok()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// The index that a blocking query waits to see passed.
    pub fn blocks_after(&self) -> Option<u64> {
        self.number("index").filter(|index| *index > 0)
    }

    /// Both servers add up to a sixteenth to the wait.
    pub fn wait(&self) -> Duration {
        let asked = self.param("wait").map_or(DEFAULT_WAIT, go_duration);
        asked + asked / 32
    }

    /// Fails the test, so that a new request of tagway's cannot pass for an outage.
    pub fn unmodelled(&self) -> ! {
        panic!("the model lacks {} /v1/{}", self.method, self.path)
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Body,
}

pub enum Body {
    Whole(String),
    Stream(BoxStream<'static, Result<Bytes, String>>),
}

impl Reply {
    pub fn text(status: u16, text: impl Into<String>) -> Self {
        Self {
            status,
            headers: Vec::new(),
            body: Body::Whole(text.into()),
        }
    }

    pub fn json(status: u16, value: impl Into<Value>) -> Self {
        Self::text(status, value.into().to_string())
    }

    pub fn denied() -> Self {
        Self::text(403, "Permission denied")
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn into_response(self) -> reqwest::Response {
        let mut response = http::Response::builder().status(self.status);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        let body = match self.body {
            Body::Whole(text) => reqwest::Body::from(text),
            Body::Stream(chunks) => reqwest::Body::wrap_stream(chunks.fuse()),
        };
        response.body(body).unwrap().into()
    }
}

/// Returns once `is_ready` holds, or after `wait`. It looks again whenever `changed` is notified.
pub async fn block(changed: &Notify, wait: Duration, is_ready: impl Fn() -> bool) {
    let ready = async {
        loop {
            let next_change = changed.notified();
            if is_ready() {
                return;
            }
            next_change.await;
        }
    };
    tokio::time::timeout(wait, ready).await.ok();
}

/// Reads a duration of one unit, such as `10s`.
pub fn go_duration(text: &str) -> Duration {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit());
    let count: u64 = text[..text.len() - unit.len()].parse().unwrap();
    match unit {
        "ms" => Duration::from_millis(count),
        "s" => Duration::from_secs(count),
        "m" => Duration::from_secs(60 * count),
        _ => panic!("the model cannot read the duration {text}"),
    }
}

/// An id in the form of a UUID.
pub fn uuid(kind: u32, number: u64) -> String {
    format!("{kind:08x}-0000-0000-0000-{number:012x}")
}

pub fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
