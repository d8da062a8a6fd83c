//! A proxy in front of Pebble that adds what Pebble lacks: rate limits, and renewal information
//! (RFC 9773). Pebble builds its URLs from the `Host` header, so they all lead back to the proxy.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::{Mutex, MutexGuard};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::pebble::{Pebble, trusting};

/// Refuses requests whose path and payload together contain `pattern`.
pub struct Refusal {
    pub pattern: &'static str,
    pub status: u16,
    pub retry_after: &'static str,
    pub times: usize,
}

/// What the proxy does, and what it has seen.
#[derive(Default)]
pub struct Script {
    pub refusals: Vec<Refusal>,
    /// The suggested window by certificate ID, where `*` stands for any other.
    pub windows: BTreeMap<String, [&'static str; 2]>,
    /// Whether an order with `replaces` is refused.
    pub is_already_replaced: bool,
    /// The path and payload of each request.
    pub requests: Vec<String>,
}

struct Shared {
    script: Mutex<Script>,
    address: SocketAddr,
    pebble: SocketAddr,
    client: reqwest::Client,
}

pub struct Front {
    shared: Arc<Shared>,
    _server: AbortOnDropHandle<()>,
}

impl Front {
    pub async fn start(pebble: &Pebble) -> Self {
        let [pem, key] =
            ["api.pem", "api.key"].map(|it| fs::read(pebble.folder().join(it)).unwrap());
        let client = trusting(reqwest::Certificate::from_pem(&pem).unwrap());
        let chain = vec![CertificateDer::from_pem_slice(&pem).unwrap()];
        #[allow(deprecated, reason = "the shared client has installed ring")]
        let config = ServerConfig::builder().with_no_client_auth();
        let config = config.with_single_cert(chain, PrivateKeyDer::from_pem_slice(&key).unwrap());
        let acceptor = TlsAcceptor::from(Arc::new(config.unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shared = Arc::new(Shared {
            script: Mutex::default(),
            address: listener.local_addr().unwrap(),
            pebble: pebble.api_address(),
            client: client.http1_only().build().unwrap(),
        });
        let router = Router::new().fallback(answer).with_state(shared.clone());
        let server = tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let (accept, router) = (acceptor.accept(socket), router.clone());
                tokio::spawn(async move {
                    let io = TokioIo::new(accept.await.ok()?);
                    let service = TowerToHyperService::new(router);
                    http1::Builder::new()
                        .serve_connection(io, service)
                        .await
                        .ok()
                });
            }
        });
        Self {
            shared,
            _server: AbortOnDropHandle::new(server),
        }
    }

    /// Pebble's `[acme]` table, with the proxy as the directory.
    pub fn table(&self, pebble: &Pebble) -> String {
        let [real, own] = [self.shared.pebble, self.shared.address].map(|it| it.to_string());
        pebble.table().replace(&real, &own)
    }

    pub fn script(&self) -> MutexGuard<'_, Script> {
        self.shared.script.lock()
    }

    pub fn refuse(
        &self,
        pattern: &'static str,
        status: u16,
        retry_after: &'static str,
        times: usize,
    ) {
        self.script().refusals.push(Refusal {
            pattern,
            status,
            retry_after,
            times,
        });
    }

    /// The requests so far that contain `pattern`.
    pub fn requests(&self, pattern: &str) -> Vec<String> {
        let mut requests = self.script().requests.clone();
        requests.retain(|request| request.contains(pattern));
        requests
    }
}

async fn answer(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let (path, payload) = (uri.path(), payload_of(&body).unwrap_or_default());
    let scripted = scripted_answer(&mut shared.script.lock(), path, &payload);
    if let Some(response) = scripted {
        return response;
    }
    let request = shared
        .client
        .request(method, format!("https://{}{path}", shared.pebble));
    let response = request.headers(headers).body(body).send().await.unwrap();
    let (status, mut headers) = (response.status(), response.headers().clone());
    let mut body = response.bytes().await.unwrap();
    let added = if path == "/dir" {
        Some((
            "renewalInfo",
            json!(format!("https://{}/renewal-info", shared.address)),
        ))
    } else {
        payload.get("replaces").map(|id| ("replaces", id.clone()))
    };
    if let Some((key, value)) = added {
        let mut object: Value = serde_json::from_slice(&body).unwrap();
        object[key] = value;
        body = object.to_string().into();
    }
    headers.remove("content-length");
    headers.remove("transfer-encoding");
    (status, headers, body).into_response()
}

fn payload_of(body: &[u8]) -> Option<Value> {
    let signed: Value = serde_json::from_slice(body).ok()?;
    let payload = BASE64_URL_SAFE_NO_PAD.decode(signed["payload"].as_str()?);
    serde_json::from_slice(&payload.ok()?).ok()
}

fn scripted_answer(script: &mut Script, path: &str, payload: &Value) -> Option<Response> {
    let request = format!("{path} {payload}");
    script.requests.push(request.clone());
    let mut refusals = script.refusals.iter_mut();
    if let Some(refusal) = refusals.find(|it| it.times > 0 && request.contains(it.pattern)) {
        refusal.times -= 1;
        let headers = [("retry-after", refusal.retry_after)];
        return Some((headers, problem(refusal.status, "rateLimited")).into_response());
    }
    if script.is_already_replaced && payload.get("replaces").is_some() {
        return Some(problem(409, "alreadyReplaced"));
    }
    let id = path.strip_prefix("/renewal-info/")?;
    let Some([start, end]) = script.windows.get(id).or(script.windows.get("*")) else {
        return Some(problem(404, "malformed"));
    };
    let info = json!({"suggestedWindow": {"start": start, "end": end}});
    Some(([("retry-after", "1")], axum::Json(info)).into_response())
}

fn problem(status: u16, name: &str) -> Response {
    let kind = format!("urn:ietf:params:acme:error:{name}");
    let body = json!({"type": kind, "detail": format!("the front says {name}")});
    (StatusCode::from_u16(status).unwrap(), axum::Json(body)).into_response()
}
