//! The admin listener: health probes, metrics, the dashboard and the `/v1` API.
//!
//! The server builds one [`Admin`], and every handler gets it as axum's state. [`router`] lists the
//! routes. Only `/v1` is behind access control.

mod access;
mod certificates;
mod confinement;
mod connections;
mod dashboard;
mod deployment;
mod drain;
mod error;
mod events;
mod explain;
mod exposition;
mod history;
mod maintenance;
mod metrics;
mod openapi;
mod policy;
mod preview;
mod reads;
mod recent;
mod refusal;
mod registry;
mod replicas;
mod rollout;
pub mod views;
mod writes;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};
use tagway_config::Problem;
use tagway_discovery::{Feed, Registry};
use tagway_engine::listener::ConnectionLimiter;
use tagway_engine::state::Engine;
use tagway_engine::udp::Flows;
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::audit::AuditTrail;
use crate::certs::{Inventory, Renewals};
use crate::clock;
use crate::control::{PolicyStore, Snapshot, SnapshotStore};
use crate::history::History;
use crate::monitor::Monitor;
use crate::replicas::Replicas;
use crate::rollout::Rollouts;
use access::Caller;
pub use certificates::{CertificateState, CertificateView};
pub use connections::serve;
pub use deployment::DeploymentView;
pub use drain::DrainedView;
pub use drain::node::NodeDrainView;
use error::ApiError;
pub use explain::ExplainView;
pub use history::HistoryView;
pub use replicas::{FleetDrainsView, ReplicaDrainsView, ReplicaView};

const MAX_BODY_LEN: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// The parts of a running proxy that the admin handlers read and change.
pub struct Admin {
    /// The address that the admin listener is bound to.
    pub address: SocketAddr,
    pub started: Instant,
    pub snapshots: Arc<SnapshotStore>,
    pub feed: Feed,
    pub registry: Registry,
    pub policy: PolicyStore,
    pub replicas: Arc<Replicas>,
    pub engine: Arc<Engine>,
    pub limiter: Arc<ConnectionLimiter>,
    pub flows: Arc<Flows>,
    pub events: events::Events,
    pub monitor: Arc<Monitor>,
    pub history: Arc<History>,
    pub rollouts: Arc<Rollouts>,
    pub audit: Arc<AuditTrail>,
    pub inventory: Arc<Inventory>,
    pub renewals: Arc<Renewals>,
}

/// The extractor through which a handler gets [`Admin`].
type Shared = State<Arc<Admin>>;

impl Admin {
    fn is_ready(&self) -> bool {
        self.snapshots.load().loaded && !self.engine.is_shutting_down()
    }

    /// Returns the current problems of the sources, the routes and the drains, sorted.
    pub fn problems(&self, snapshot: &Snapshot) -> Vec<Problem> {
        let mut problems = self.feed.problems();
        problems.extend(snapshot.problems().cloned());
        problems.extend(self.snapshots.drains.problems(clock::now()));
        problems.sort();
        // A route clash is reported once for each listener.
        problems.dedup();
        problems
    }
}

pub fn router(admin: Arc<Admin>) -> Router {
    let v1 = OpenApiRouter::new()
        .routes(routes!(reads::status))
        .routes(routes!(reads::routes))
        .routes(routes!(reads::services))
        .routes(routes!(reads::service))
        .routes(routes!(reads::problems))
        .routes(routes!(explain::explain))
        .routes(routes!(events::events))
        .routes(routes!(history::history))
        .routes(routes!(
            drain::read_drain,
            drain::drain,
            drain::drain_by_post,
            drain::undrain
        ))
        .routes(routes!(
            drain::node::drain_node,
            drain::node::drain_node_by_post,
            drain::node::undrain_node
        ))
        .routes(routes!(replicas::replicas))
        .routes(routes!(replicas::drains))
        .routes(routes!(policy::split, policy::clear_split))
        .routes(routes!(policy::colors))
        .routes(routes!(policy::promote))
        .routes(routes!(policy::rollback))
        .routes(routes!(
            maintenance::begin_maintenance,
            maintenance::end_maintenance
        ))
        .routes(routes!(preview::preview))
        .routes(routes!(certificates::certificates))
        .routes(routes!(certificates::renew_certificate))
        .routes(routes!(rollout::read_rollout, rollout::steer_rollout))
        .routes(routes!(deployment::read_deployment))
        .routes(routes!(registry::register, registry::deregister))
        .route_layer(middleware::from_fn(finish_writes))
        .route_layer(middleware::from_fn_with_state(
            admin.clone(),
            access::authorize,
        ));
    let (router, api) = OpenApiRouter::with_openapi(openapi::BaseDocument::openapi())
        .routes(routes!(alive))
        .routes(routes!(ready))
        .routes(routes!(metrics::scrape))
        .merge(v1)
        .split_for_parts();
    let json = [(header::CONTENT_TYPE, "application/json")];
    router
        .route(
            "/openapi.json",
            get((json, Bytes::from(openapi::document(&api)))),
        )
        .merge(dashboard::router())
        .fallback(async || ApiError::not_found("no such path; try /v1/status"))
        .layer(middleware::map_response(error::as_problem_json))
        .layer(DefaultBodyLimit::max(MAX_BODY_LEN))
        .with_state(admin)
}

/// Reads a write's whole body, then runs its handler in a task of its own. The write is then made
/// and recorded even if its client disconnects.
async fn finish_writes(request: Request, next: Next) -> Result<Response, ApiError> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    let (head, body) = request.into_parts();
    let body = Bytes::from_request(Request::from_parts(head.clone(), body), &());
    let Ok(body) = tokio::time::timeout(BODY_TIMEOUT, body).await else {
        let cause = "the body did not arrive in time";
        return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, cause));
    };
    let body = body.map_err(|error| ApiError::new(error.status(), error.body_text()))?;
    let write = tokio::spawn(next.run(Request::from_parts(head, body.into())));
    write
        .await
        .map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the write failed"))
}

/// Whether the process runs
#[utoipa::path(get, path = "/healthz", tag = "probes", responses(
    (status = 200, description = "The process is running", body = String),
))]
async fn alive() -> &'static str {
    "ok\n"
}

/// Whether this replica should get traffic
#[utoipa::path(get, path = "/readyz", tag = "probes", responses(
    (status = 200, description = "The routes have loaded", body = String),
    (status = 503, description = "The replica is loading its routes, or is shutting down"),
))]
async fn ready(State(admin): Shared) -> Result<&'static str, ApiError> {
    if !admin.is_ready() {
        let cause = "tagway is still loading its routes, or is shutting down";
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause));
    }
    Ok("ready\n")
}
