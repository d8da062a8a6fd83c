//! The handlers that put a service into maintenance, and take it out again.
//!
//! The mode is a policy key, so a write reaches every replica in the same way as a split.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use serde::{Deserialize, Serialize};
use tagway_config::{Maintenance, Policy, RouteSpec};
use tagway_discovery::PolicyKeys;
use utoipa::ToSchema;

use super::error::parse_body;
use super::reads::ServiceName;
use super::views::ServiceView;
use super::writes::Write;
use super::{Admin, ApiError, Caller, Shared};
use crate::audit::describe_maintenance;
use crate::clock;
use crate::control::{Service, Snapshot};

/// How a service answers while it is in maintenance.
#[derive(PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MaintenanceView {
    /// The networks whose clients are served as usual.
    pub allow: Vec<String>,
    /// The value of `Retry-After`.
    pub retry_after_seconds: u64,
}

impl From<&Maintenance> for MaintenanceView {
    fn from(maintenance: &Maintenance) -> Self {
        let allow = maintenance.allow.to_string();
        Self {
            allow: allow.split_terminator(',').map(String::from).collect(),
            retry_after_seconds: maintenance.retry_after.as_secs(),
        }
    }
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MaintenanceOptions {
    /// The networks whose clients are served as usual, in CIDR notation or as single addresses.
    #[serde(default)]
    allow: Vec<String>,
    /// The value of `Retry-After`, as a duration such as `10m`. The default is 5 minutes.
    retry_after: Option<String>,
}

/// Put the service into maintenance: its routes answer 503
#[utoipa::path(
    put, path = "/v1/services/{name}/maintenance", tag = "policy", params(ServiceName),
    request_body(content = Option<MaintenanceOptions>, example = json!({"allow": ["10.0.0.0/8"], "retry_after": "10m"})),
    responses(
        (status = 200, description = "Stored, and this replica routes by it", body = ServiceView),
        (status = 404, description = "No such service is known"),
        (status = 409, description = "The policy store has no place for this service"),
        (status = 503, description = "The policy store did not take the write"),
    ),
)]
pub async fn begin_maintenance(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    body: Bytes,
) -> Result<Json<ServiceView>, ApiError> {
    let mut options = MaintenanceOptions::default();
    if !body.is_empty() {
        // serde would read an array as a struct too, so the body is first read as an object.
        let fields: Option<serde_json::Map<_, _>> = parse_body(&body)?;
        options = serde_json::from_value(fields.unwrap_or_default().into())
            .map_err(|cause| ApiError::invalid(format!("bad JSON body: {cause}")))?;
    }
    let mut maintenance = Maintenance::new(&options.allow, options.retry_after.as_deref())
        .map_err(ApiError::invalid)?;
    let service = admin.service(&path.name)?;
    let left_out = maintenance.name_routes(tagged_routes(&admin.snapshots.load(), &service.name));
    if left_out > 0 {
        tracing::warn!(
            service = &*service.name,
            routes = left_out,
            "the maintenance key cannot name some routes, so a replica that starts while the service has no instance will not know them"
        );
    }
    admin
        .write_maintenance(&caller, &service, Some(maintenance))
        .await
}

/// Take the service out of maintenance
#[utoipa::path(
    delete, path = "/v1/services/{name}/maintenance", tag = "policy", params(ServiceName),
    responses(
        (status = 200, description = "Stored, and this replica routes by it", body = ServiceView),
        (status = 404, description = "No such service is known"),
        (status = 409, description = "The policy store has no place for this service"),
        (status = 503, description = "The policy store did not take the write"),
    ),
)]
pub async fn end_maintenance(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
) -> Result<Json<ServiceView>, ApiError> {
    let service = admin.service(&path.name)?;
    admin.write_maintenance(&caller, &service, None).await
}

/// The HTTP routes that `service` has to itself, and that it would lose with its instances.
fn tagged_routes<'s>(snapshot: &'s Snapshot, service: &str) -> Vec<&'s RouteSpec> {
    let configured = snapshot.config.routing.routes.get(service);
    let mut routes = Vec::new();
    for route in snapshot.table.routes() {
        let matcher = &route.key.matcher;
        if let [target] = route.targets.as_slice()
            && *target.service == *service
            && matcher.is_http()
            && (configured.into_iter().flatten()).all(|it| it.spec.matcher != *matcher)
        {
            routes.push(&*target.spec);
        }
    }
    routes.sort_by_key(|spec| &spec.matcher);
    routes.dedup();
    routes
}

impl Admin {
    /// Stores the mode, and responds once this replica routes by it.
    async fn write_maintenance(
        &self,
        caller: &Caller,
        service: &Arc<Service>,
        maintenance: Option<Maintenance>,
    ) -> Result<Json<ServiceView>, ApiError> {
        let edit = |keys: &mut PolicyKeys| {
            match &maintenance {
                Some(on) => keys.insert(Maintenance::KEY.into(), on.to_string()),
                None => keys.remove(Maintenance::KEY),
            };
            Ok(())
        };
        let change = self.policy.update(&service.name, edit).await?;
        let written = Policy::read(&change.new, &service.policy, &self.colors()).0;
        let detail = describe_maintenance(&written);
        self.record_policy_write(caller, Write::Maintenance, service, &change, detail)
            .await;
        // A service with no instance may leave the snapshot when its maintenance ends.
        let applied = self.wait_until_applied(service, &change.new).await;
        let service = applied.unwrap_or_else(|_| {
            service.preview(written, &self.snapshots.load().config, clock::now())
        });
        Ok(Json(self.service_view(&service)))
    }
}
