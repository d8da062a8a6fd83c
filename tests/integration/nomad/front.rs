//! A proxy in front of real Nomad that breaks one kind of request, as a network or a server can.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Nomad, client};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    /// Requests for checks get this status, as for a node that is cut off.
    Checks(u16),
    /// Event streams pass their first heartbeat and nothing more.
    StreamsHang,
    StreamsFail,
    /// Blocking queries are never answered.
    WatchesHang,
    WatchesFail,
    /// Reads of allocations and services repeat their last answer, so only events bring news.
    ListsFreeze,
}

pub struct Front {
    pub url: String,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<std::io::Result<()>>,
}

struct Shared {
    nomad: String,
    client: reqwest::Client,
    fault: Mutex<Option<Fault>>,
    last_answers: Mutex<HashMap<Uri, (StatusCode, HeaderMap, Bytes)>>,
    requests: Mutex<Vec<String>>,
}

impl Front {
    pub async fn of(nomad: &Nomad) -> Self {
        let shared = Arc::new(Shared {
            nomad: nomad.url(),
            client: client(),
            fault: Mutex::default(),
            last_answers: Mutex::default(),
            requests: Mutex::default(),
        });
        let handler = shared.clone();
        let pass = async move |uri: Uri, headers: HeaderMap| handler.pass(uri, headers).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let server = axum::serve(listener, axum::Router::new().fallback(pass));
        let _task = AbortOnDropHandle::new(tokio::spawn(server.into_future()));
        Self { url, shared, _task }
    }

    pub fn cause(&self, fault: Fault) {
        *self.shared.fault.lock() = Some(fault);
    }

    pub fn mend(&self) {
        *self.shared.fault.lock() = None;
    }

    /// How many requests so far have `text` in their target.
    pub fn asked(&self, text: &str) -> usize {
        let requests = self.shared.requests.lock();
        requests.iter().filter(|uri| uri.contains(text)).count()
    }

    /// Whether [`Fault::ListsFreeze`] would have an answer to repeat for a path with `text`.
    pub fn has_answered(&self, text: &str) -> bool {
        let answers = self.shared.last_answers.lock();
        answers.keys().any(|uri| uri.path().contains(text))
    }
}

impl Shared {
    fn has(&self, fault: Fault) -> bool {
        *self.fault.lock() == Some(fault)
    }

    async fn pass(self: Arc<Self>, uri: Uri, headers: HeaderMap) -> Response {
        self.requests.lock().push(uri.to_string());
        let path = uri.path();
        let is_stream = path.ends_with("/stream");
        let is_watch = uri.query().is_some_and(|query| query.contains("index="));
        let is_list = path.ends_with("/allocations") || path.starts_with("/v1/service");
        let fault = *self.fault.lock();
        match fault {
            Some(Fault::Checks(status)) if path.ends_with("/checks") => {
                return StatusCode::from_u16(status).unwrap().into_response();
            }
            Some(Fault::StreamsFail) if is_stream => {
                return StatusCode::INTERNAL_SERVER_ERROR.into_response();
            }
            Some(Fault::WatchesFail) if is_watch => {
                return StatusCode::INTERNAL_SERVER_ERROR.into_response();
            }
            Some(Fault::ListsFreeze) if is_list => {
                let last = self.last_answers.lock().get(&uri).cloned();
                return last.ok_or(StatusCode::BAD_GATEWAY).into_response();
            }
            _ => {}
        }

        let mut request = self.client.get(format!("{}{uri}", self.nomad));
        if let Some(token) = headers.get("x-nomad-token") {
            request = request.header("x-nomad-token", token);
        }
        let Ok(reply) = request.send().await else {
            return StatusCode::BAD_GATEWAY.into_response();
        };
        let (status, mut headers) = (reply.status(), HeaderMap::new());
        if let Some(index) = reply.headers().get("x-nomad-index") {
            headers.insert("x-nomad-index", index.clone());
        }
        if is_stream {
            let chunks = reply.bytes_stream().enumerate();
            let chunks = chunks.then(move |(position, chunk)| {
                let hangs = position > 0 && self.has(Fault::StreamsHang);
                async move { if hangs { pending().await } else { chunk } }
            });
            return (status, Body::from_stream(chunks)).into_response();
        }
        let answer = (status, headers, reply.bytes().await.unwrap_or_default());
        if is_watch && self.has(Fault::WatchesHang) {
            return pending().await;
        }
        if is_list {
            self.last_answers.lock().insert(uri, answer.clone());
        }
        answer.into_response()
    }
}
