//! Sends a script's requests to a model or a real server, and records the parts of each response
//! that matter to tagway.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Client, Method, Request, Response};
use serde_json::Value;
use tokio::time::timeout;

use super::models::api::Call;
use super::models::consul::Consul;
use super::models::nomad::Nomad;
use crate::support::{client, in_time};

/// How long to wait before concluding that a watch did not wake. A watch wakes before the write is
/// answered, so this only has to outlast a busy machine.
pub const SILENCE: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub enum Server {
    /// A real server, at this URL.
    Real(String),
    ConsulModel(Arc<Consul>),
    NomadModel(Arc<Nomad>),
}

pub struct Answer {
    pub status: u16,
    pub index: Option<u64>,
    /// The parsed body, or null if the body is not JSON.
    pub json: Value,
    pub text: String,
}

pub struct Transcript {
    pub token: String,
    server: Server,
    client: Client,
    /// The index of the last response for each path.
    indexes: HashMap<String, u64>,
    lines: Vec<String>,
}

impl Transcript {
    pub fn new(server: Server, token: &str) -> Self {
        // Building the shared client installs the crypto provider.
        client();
        // A connection for each request, so that a limit on connections counts requests.
        let client = Client::builder().no_proxy().pool_max_idle_per_host(0);
        Self {
            token: token.to_owned(),
            server,
            client: client.tls_certs_only([]).build().unwrap(),
            indexes: HashMap::new(),
            lines: Vec::new(),
        }
    }

    pub fn note(&mut self, step: impl Display, outcome: impl Display) {
        self.lines.push(format!("{step}: {outcome}"));
    }

    /// `None` if the server drops the connection. A text `body` is sent as it is, and others as JSON.
    pub async fn open(&self, method: Method, path: &str, body: &Value) -> Option<Response> {
        let request = self.request(method, path, body);
        let reply = match &self.server {
            Server::Real(_) => return self.client.execute(request).await.ok(),
            Server::ConsulModel(consul) => consul.answer(0, &Call::new(&request)).await,
            Server::NomadModel(nomad) => nomad.answer(&Call::new(&request)).await,
        };
        Some(reply.into_response())
    }

    /// Sends a request, and records nothing.
    pub async fn send(&self, method: Method, path: &str, body: &Value) -> Answer {
        let response = self.open(method, path, body).await.expect("an answer");
        let headers = response.headers();
        let index = headers
            .get("x-consul-index")
            .or(headers.get("x-nomad-index"));
        let index = index.map(|index| index.to_str().unwrap().parse().unwrap());
        let (status, text) = (response.status().as_u16(), response.text().await.unwrap());
        Answer {
            status,
            index,
            json: serde_json::from_str(&text).unwrap_or_default(),
            text,
        }
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.send(Method::GET, path, &Value::Null).await
    }

    /// Sends a write, and records its status under the name `step`.
    pub async fn write(&mut self, step: &str, method: Method, path: &str, body: Value) -> Answer {
        let answer = self.send(method, path, &body).await;
        self.note(step, answer.status);
        answer
    }

    /// Records the status, how the index moved since the last read of `path`, and the body's
    /// `fields`.
    pub async fn read(&mut self, path: &str, fields: &[&str]) -> Answer {
        let answer = self.get(path).await;
        let index = answer.index.filter(|_| matches!(answer.status, 200 | 404));
        let before = index.and_then(|index| self.indexes.insert(path.to_owned(), index));
        let movement = index.zip(before).map(|(now, before)| now.cmp(&before));
        let (status, body) = (answer.status, project(&answer.json, fields));
        self.note(path, format_args!("{status}, index {movement:?}, {body}"));
        answer
    }

    /// Records which of the watches on `paths` wake when `change` is made.
    pub async fn watch(&mut self, step: &str, paths: &[&str], change: impl AsyncFnOnce(&Self)) {
        let mut watched = Vec::new();
        for path in paths {
            let index = self.get(path).await.index.unwrap();
            let joint = if path.contains('?') { '&' } else { '?' };
            watched.push(format!("{path}{joint}index={index}&wait=60s"));
        }
        let mut watches = Vec::from_iter(watched.iter().map(|path| Box::pin(self.get(path))));
        for watch in &mut watches {
            let early = timeout(Duration::from_millis(50), watch).await;
            assert!(early.is_err(), "{step}: a watch did not block");
        }
        in_time(step, change(self)).await;
        let ends = watches.into_iter().map(|watch| timeout(SILENCE, watch));
        for (path, end) in paths.iter().zip(futures::future::join_all(ends).await) {
            self.note(format_args!("{step} wakes {path}"), end.is_ok());
        }
    }

    pub fn assert_matches(&self, real: &Self) {
        let pairs = self.lines.iter().zip(&real.lines).enumerate();
        let differences: Vec<_> = pairs
            .filter(|(_, (model, real))| model != real)
            .map(|(place, (model, real))| {
                format!("step {place}\n  model: {model}\n  real:  {real}")
            })
            .collect();
        assert!(differences.is_empty(), "{}", differences.join("\n"));
        assert_eq!(self.lines.len(), real.lines.len());
        assert!(!self.lines.is_empty());
    }

    fn request(&self, method: Method, path: &str, body: &Value) -> Request {
        let base = match &self.server {
            Server::Real(url) => url,
            _ => "http://model",
        };
        let request = self.client.request(method, format!("{base}/v1/{path}"));
        let request = request
            .header("x-consul-token", &self.token)
            .header("x-nomad-token", &self.token);
        let request = match body {
            Value::Null => request,
            Value::String(text) => request.body(text.clone()),
            json => request.json(json),
        };
        request.build().unwrap()
    }
}

/// The values at the JSON pointers `fields`, for each entry if `body` is a list. Order is ignored,
/// and an empty list counts as null, as it does for tagway.
pub fn project(body: &Value, fields: &[&str]) -> String {
    let show = |entry: &Value| {
        let values = fields.iter().map(|field| match entry.pointer(field) {
            Some(Value::Array(list)) if list.is_empty() => Value::Null,
            value => value.cloned().unwrap_or_default(),
        });
        Value::from_iter(values).to_string()
    };
    let mut entries = match body {
        Value::Array(entries) => entries.iter().map(show).collect(),
        Value::Null => Vec::new(),
        entry => vec![show(entry)],
    };
    entries.sort();
    entries.join(" ")
}
