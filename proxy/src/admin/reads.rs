//! The handlers that show status, routes, services and problems under `/v1`.
//!
//! Each loads the newest snapshot and turns it into the documents of `views.rs`. The service with
//! an empty name holds the config file's routes that need no instance, and is left out of lists.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use utoipa::IntoParams;

use super::views::{ListenerView, RouteView, ServiceView, StatusView};
use super::{Admin, ApiError, Caller, Shared};
use crate::control::{DrainingInstance, Service, Snapshot};
use crate::history::ProblemView;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct ServiceName {
    /// The service, in any letter case.
    #[param(example = "shop")]
    pub name: String,
}

/// Version, readiness, listeners and sources
#[utoipa::path(get, path = "/v1/status", tag = "reads", responses(
    (status = 200, description = "As this replica sees it now", body = StatusView),
))]
pub async fn status(State(admin): Shared) -> Json<StatusView> {
    let snapshot = admin.snapshots.load();
    let listeners = admin.engine.listeners.iter().map(|listener| ListenerView {
        name: listener.name.clone(),
        address: listener.address,
    });
    Json(StatusView {
        version: env!("CARGO_PKG_VERSION").into(),
        ready: admin.is_ready(),
        uptime_seconds: admin.started.elapsed().as_secs(),
        generation: snapshot.generation,
        listeners: listeners.collect(),
        sources: admin.feed.sources().into_iter().map(Into::into).collect(),
        services: snapshot
            .services
            .keys()
            .filter(|name| !name.is_empty())
            .count(),
        routes: snapshot.table.route_count(),
        problems: admin.problems(&snapshot).len(),
    })
}

/// The routes, in order of precedence
#[utoipa::path(get, path = "/v1/routes", tag = "reads", responses(
    (status = 200, description = "As this replica sees it now", body = Vec<RouteView>),
))]
pub async fn routes(State(admin): Shared, caller: Caller) -> Json<Vec<RouteView>> {
    let snapshot = admin.snapshots.load();
    let routes = snapshot.table.routes();
    let visible = routes.filter(|route| {
        caller.sees_everything()
            || route
                .targets
                .iter()
                .any(|it| caller.is_allowed(&it.service))
    });
    Json(RouteView::list(visible.collect()))
}

/// Every service, with its policy, pools and instances
#[utoipa::path(get, path = "/v1/services", tag = "reads", responses(
    (status = 200, description = "As this replica sees it now", body = Vec<ServiceView>),
))]
pub async fn services(State(admin): Shared, caller: Caller) -> Json<Vec<ServiceView>> {
    let mut services = admin.service_views(&admin.snapshots.load());
    services.retain(|service| caller.may_see(&service.name));
    Json(services)
}

/// One service, with its policy, pools and instances
#[utoipa::path(get, path = "/v1/services/{name}", tag = "reads", params(ServiceName), responses(
    (status = 200, description = "As this replica sees it now", body = ServiceView),
    (status = 404, description = "No such service is known"),
))]
pub async fn service(
    State(admin): Shared,
    Path(path): Path<ServiceName>,
) -> Result<Json<ServiceView>, ApiError> {
    Ok(Json(admin.service_view(&*admin.service(&path.name)?)))
}

/// What needs fixing
#[utoipa::path(get, path = "/v1/problems", tag = "reads", responses(
    (status = 200, description = "As this replica sees it now", body = Vec<ProblemView>),
))]
pub async fn problems(State(admin): Shared, caller: Caller) -> Json<Vec<ProblemView>> {
    let mut problems = admin.open_problems().sorted();
    problems.retain(|view| caller.may_see_problem(&view.problem));
    Json(problems)
}

impl Admin {
    pub(super) fn service_views(&self, snapshot: &Snapshot) -> Vec<ServiceView> {
        let drains = self.snapshots.drains.list();
        let services = snapshot.services.values().filter(|s| !s.name.is_empty());
        services
            .map(|s| self.view_with_drains(s, &drains))
            .collect()
    }

    pub(super) fn service_view(&self, service: &Service) -> ServiceView {
        self.view_with_drains(service, &self.snapshots.drains.list())
    }

    fn view_with_drains(&self, service: &Service, drains: &[DrainingInstance]) -> ServiceView {
        self.monitor.with_traffic(&service.name, |traffic| {
            ServiceView::new(service, drains, &self.rollouts, traffic)
        })
    }

    pub(super) fn service(&self, name: &str) -> Result<Arc<Service>, ApiError> {
        find_service(&self.snapshots.load(), name)
    }
}

/// Looks a service up by its name in any letter case, or returns a 404.
pub(super) fn find_service(snapshot: &Snapshot, name: &str) -> Result<Arc<Service>, ApiError> {
    let found = snapshot.services.get(&*name.trim().to_lowercase()).cloned();
    found.ok_or_else(|| {
        ApiError::not_found(format!(
            "no service {name:?} is known; `tagway pools` lists them"
        ))
    })
}
