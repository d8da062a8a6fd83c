//! A proxy in front of a real Consul, for the faults that Consul cannot be made to have.

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    RateLimit,
    /// Requests that are under way, or arrive, are never answered: not even after the fault.
    BlackHole,
    /// Only the KV store fails.
    Kv,
}

pub struct Front {
    server: Backend,
    fault: watch::Sender<Fault>,
}

impl Front {
    pub fn of(consul: &Consul) -> Self {
        let (url, client, fault) = (consul.url(), client(), watch::Sender::new(Fault::None));
        let faults = fault.clone();
        let handle = move |request: Request| {
            let is_kv = request.uri().path().starts_with("/v1/kv");
            let forwarded = client.get(format!("{url}{}", request.uri())).send();
            let mut faults = faults.subscribe();
            async move {
                let applies = |fault: &Fault| match fault {
                    Fault::None => false,
                    Fault::Kv => is_kv,
                    _ => true,
                };
                let fault = async { faults.wait_for(applies).await.map(|fault| *fault) };
                tokio::select! {
                    biased;
                    Ok(fault) = fault => fail(fault).await,
                    reply = forwarded => relay(reply.unwrap()).await,
                }
            }
        };
        let routes = Router::new().route("/{*path}", axum::routing::get(handle));
        let server = Backend::with_routes("front", routes);
        Self { server, fault }
    }

    pub fn launch(&self) -> Launch {
        Tagway::run().args(&["--consul", &self.server.address().to_string()])
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }
}

async fn fail(fault: Fault) -> Response {
    match fault {
        Fault::BlackHole => std::future::pending().await,
        _ => (StatusCode::TOO_MANY_REQUESTS, "rate limit exceeded").into_response(),
    }
}

async fn relay(reply: reqwest::Response) -> Response {
    let index = [("x-consul-index", reply.headers()["x-consul-index"].clone())];
    (reply.status(), index, reply.bytes().await.unwrap()).into_response()
}
