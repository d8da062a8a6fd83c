//! The handlers that register and deregister instances in the built-in registry.
//!
//! The registry serves setups that have neither Consul nor Nomad. During an upgrade it is frozen,
//! and a write gets 503, so that the client tries again with the new process.

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use tagway_config::Registration;
use tagway_discovery::{Put, RegistryError};
use utoipa::IntoParams;

use super::error::parse_body;
use super::{Admin, ApiError, Caller, Shared};

const SAVED_HEADER: &str = "tagway-saved";

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct InstancePath {
    /// The service, in any letter case.
    service: String,
    /// The instance, unique within its service.
    id: String,
}

/// Register an instance, replace its definition or renew its TTL
#[utoipa::path(
    put, path = "/v1/registry/{service}/{id}", tag = "registry",
    params(InstancePath), request_body = Registration,
    responses(
        (status = 200, description = "Replaced or renewed"),
        (status = 201, description = "Registered"),
        (status = 409, description = "The config file defines the instance, or the registry is full"),
        (status = 503, description = "This process is shutting down; try again"),
    ),
)]
pub async fn register(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<InstancePath>,
    body: Bytes,
) -> Result<(StatusCode, HeaderMap), ApiError> {
    let InstancePath { service, id } = path;
    let registration: Registration = parse_body(&body)?;
    let detail = format!("{id} at {}", registration.address);
    let outcome = admin.registry.register(&service, &id, registration).await;
    let outcome = outcome.map_err(|error| api_error(&admin, error))?;
    if outcome != Put::Renewed {
        admin.record_write(&caller, "register", &service.to_lowercase(), detail);
    }
    let status = match outcome {
        Put::Created => StatusCode::CREATED,
        Put::Changed | Put::Renewed => StatusCode::OK,
    };
    Ok((status, saved_header(&admin)))
}

/// Remove an instance
#[utoipa::path(
    delete, path = "/v1/registry/{service}/{id}", tag = "registry",
    params(InstancePath),
    responses(
        (status = 204, description = "Removed"),
        (status = 404, description = "No such instance is registered"),
        (status = 409, description = "The config file defines the instance"),
        (status = 503, description = "This process is shutting down; try again"),
    ),
)]
pub async fn deregister(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<InstancePath>,
) -> Result<(StatusCode, HeaderMap), ApiError> {
    let InstancePath { service, id } = path;
    let existed = admin.registry.delete(&service, &id).await;
    if !existed.map_err(|error| api_error(&admin, error))? {
        return Err(ApiError::not_found(format!(
            "{service:?} has no instance {id:?}"
        )));
    }
    admin.record_write(&caller, "deregister", &service.to_lowercase(), id);
    Ok((StatusCode::NO_CONTENT, saved_header(&admin)))
}

/// Returns `tagway-saved: false` if the change is not on disk. The change is made all the same,
/// since a full disk must not keep traffic on an instance that is leaving.
fn saved_header(admin: &Admin) -> HeaderMap {
    let mut headers = HeaderMap::new();
    if !admin.registry.is_saved() {
        headers.insert(SAVED_HEADER, HeaderValue::from_static("false"));
    }
    headers
}

fn api_error(admin: &Admin, error: RegistryError) -> ApiError {
    if admin.registry.is_frozen() {
        return ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string());
    }
    error.into()
}

impl From<RegistryError> for ApiError {
    fn from(error: RegistryError) -> Self {
        let status = match error {
            RegistryError::Invalid(_) => StatusCode::BAD_REQUEST,
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, error.to_string())
    }
}
