//! An HTTP server inside the test's process, to which tagway sends traffic.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};

use axum::extract::Request;
use axum::middleware::map_response;
use axum::response::Response;
use axum::serve::ListenerExt;
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::sync::oneshot;

pub(super) const NAME_HEADER: &str = "x-backend";

/// An HTTP server that stands in for an instance.
///
/// Puts its name on every reply, and answers with what it received:
/// `{"method": "GET", "target": "/path?query", "headers": {"host": "..."}, "body": ""}`.
///
/// Dropping it closes its port and all its connections at once, as a crash would.
#[derive(Debug)]
pub struct Backend {
    name: String,
    address: SocketAddr,
    replies: Arc<AtomicUsize>,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Backend {
    pub fn start(name: &str) -> Self {
        Self::with_routes(name, Router::new())
    }

    /// Echoes only the requests that `routes` does not match.
    pub fn with_routes(name: &str, routes: Router) -> Self {
        Self::on(([127, 0, 0, 1], 0).into(), name, routes)
    }

    /// Starts a backend on `address`. If it will stop while it is still registered, use a reserved
    /// `Port`, since the kernel may give any other port to the next test.
    pub fn on(address: SocketAddr, name: &str, routes: Router) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let address = listener.local_addr().unwrap();
        let replies = Arc::new(AtomicUsize::new(0));
        let (signature, count) = (name.to_owned(), replies.clone());
        let sign = move |mut response: Response| {
            count.fetch_add(1, Ordering::Relaxed);
            response
                .headers_mut()
                .insert(NAME_HEADER, signature.parse().unwrap());
            async { response }
        };
        let app = routes.fallback(echo).layer(map_response(sign));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || serve(listener, app, stopped));
        Self {
            name: name.to_owned(),
            address,
            replies,
            running: Some((stop, thread)),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How many requests it has answered.
    pub fn replies(&self) -> usize {
        self.replies.load(Ordering::Relaxed)
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

/// A runtime of its own, because ending one is the only way to end axum's connections.
#[tokio::main(flavor = "current_thread")]
async fn serve(listener: TcpListener, app: Router, stopped: oneshot::Receiver<()>) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    tokio::spawn(axum::serve(listener, app).into_future());
    stopped.await.ok();
}

async fn echo(request: Request) -> Json<Value> {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let joined = |name| {
        let values = head.headers.get_all(name).iter();
        let values: Vec<_> = values
            .map(|v| String::from_utf8_lossy(v.as_bytes()))
            .collect();
        values.join(", ")
    };
    let headers: BTreeMap<_, _> = head
        .headers
        .keys()
        .map(|name| (name.as_str(), joined(name)))
        .collect();
    Json(json!({
        "method": head.method.as_str(),
        "target": head.uri.to_string(),
        "headers": headers,
        "body": String::from_utf8_lossy(&body),
    }))
}
