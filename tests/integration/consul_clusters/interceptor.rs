//! A proxy in front of a real Consul. It rewrites responses to imitate the versions, editions and
//! faults that the tests cannot run.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Bytes, to_bytes};
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::IntoResponse;
use reqwest::Url;
use serde_json::Value;

use crate::support::*;

pub struct Interceptor(Backend);

/// A request that tagway has sent to Consul.
#[derive(Clone)]
pub struct Call {
    method: Method,
    pub path: String,
    pub query: BTreeMap<String, String>,
    pub body: Bytes,
    client: reqwest::Client,
}

#[derive(Clone)]
pub struct Answer {
    status: StatusCode,
    headers: HeaderMap,
    body: Bytes,
}

impl Interceptor {
    pub fn start<F>(handle: impl Fn(Call) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Answer> + Send + 'static,
    {
        let (handle, client) = (Arc::new(handle), client());
        let serve = move |request: Request| async move {
            let (head, body) = request.into_parts();
            let url = Url::parse(&format!("http://consul{}", head.uri)).unwrap();
            let call = Call {
                method: head.method,
                path: url.path().to_owned(),
                query: url.query_pairs().into_owned().collect(),
                body: to_bytes(body, usize::MAX).await.unwrap(),
                client,
            };
            let answer = handle(call).await;
            (answer.status, answer.headers, answer.body).into_response()
        };
        let routes = Router::new().route("/{*path}", axum::routing::any(serve));
        Self(Backend::with_routes("interceptor", routes))
    }

    pub fn launch(&self) -> Launch {
        Tagway::run().args(&["--consul", &self.0.address().to_string()])
    }
}

impl Call {
    pub fn is_watch_of(&self, path: &str) -> bool {
        self.path.starts_with(path) && self.query.contains_key("index")
    }

    pub fn wait(&self) -> Duration {
        tagway_config::parse_duration(&self.query["wait"]).unwrap()
    }

    /// Forwards the request to the Consul at `url`.
    pub async fn send(&self, url: &str) -> Answer {
        let request = self
            .client
            .request(self.method.clone(), format!("{url}{}", self.path));
        let request = request.query(&self.query).body(self.body.clone());
        let Ok(reply) = request.send().await else {
            return Answer::error("the agent has stopped");
        };
        let mut headers = reply.headers().clone();
        headers.remove("transfer-encoding");
        headers.remove("content-length");
        Answer {
            status: reply.status(),
            headers,
            body: reply.bytes().await.unwrap_or_default(),
        }
    }
}

impl Answer {
    pub fn error(message: &'static str) -> Self {
        Self {
            status: StatusCode::INTERNAL_SERVER_ERROR,
            headers: HeaderMap::new(),
            body: message.into(),
        }
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.insert(name, value.parse().unwrap());
        self
    }
}
