//! The admin listener: probes, metrics and the `/v1` API.

mod access;
mod dashboard;
mod error;
mod metrics;
mod policy;
mod reads;
mod registry;
mod traffic;
pub mod views;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use axum::{Router, middleware};
use tagway_config::{Listener, Problem};
use tagway_discovery::{Feed, Registry};

use crate::control::{PolicyStore, Published, Snapshot};
use crate::http::Gate;
use crate::telemetry::{AccessLog, Counters};
use crate::tls::Tls;
use error::ApiError;

const MAX_BODY_LEN: usize = 64 << 10;

pub struct Admin {
    pub address: SocketAddr,
    /// With the ports that were really bound.
    pub listeners: Vec<Listener>,
    pub started: Instant,
    pub published: Arc<Published>,
    pub feed: Feed,
    pub registry: Registry,
    pub policy: PolicyStore,
    pub unrouted: Arc<Counters>,
    pub access_log: Option<Arc<AccessLog>>,
    pub gate: Arc<Gate>,
    pub tls: Arc<Tls>,
    pub leaving: Arc<AtomicBool>,
}

type Shared = State<Arc<Admin>>;

impl Admin {
    fn is_ready(&self) -> bool {
        self.published.load().loaded && !self.leaving.load(Ordering::Relaxed)
    }

    fn problems(&self, snapshot: &Snapshot) -> Vec<Problem> {
        let mut problems = self.feed.problems();
        problems.extend(snapshot.problems().cloned());
        problems.extend(self.published.drains.problems(Instant::now()));
        problems.sort();
        // A clash is found once on each listener.
        problems.dedup();
        problems
    }
}

pub fn router(admin: Arc<Admin>) -> Router {
    let v1 = Router::new()
        .route("/status", get(reads::status))
        .route("/routes", get(reads::routes))
        .route("/services", get(reads::services))
        .route("/services/{name}", get(reads::service))
        .route("/problems", get(reads::problems))
        .route(
            "/services/{name}/split",
            put(policy::split).delete(policy::clear_split),
        )
        .route("/services/{name}/colors", put(policy::colors))
        .route("/services/{name}/promote", post(policy::promote))
        .route("/services/{name}/rollback", post(policy::rollback))
        .route(
            "/registry/{service}/{id}",
            put(registry::put).delete(registry::delete),
        )
        .layer(middleware::from_fn_with_state(admin.clone(), access::guard));
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics::scrape))
        .nest("/v1", v1)
        .merge(dashboard::router())
        .fallback(async || ApiError::not_found("no such path; try /v1/status"))
        .layer(middleware::map_response(error::as_problem_json))
        .layer(DefaultBodyLimit::max(MAX_BODY_LEN))
        .with_state(admin)
}

async fn ready(State(admin): Shared) -> Result<&'static str, ApiError> {
    let cause = "tagway is still loading its routes, or is shutting down";
    (admin.is_ready().then_some("ready\n"))
        .ok_or(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause))
}
