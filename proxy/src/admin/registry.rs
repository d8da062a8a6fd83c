//! Writes to the built-in registry.

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use tagway_discovery::RegistryError;

use super::error::parse_body;
use super::{ApiError, Shared};

type InstancePath = Path<(String, String)>;

pub async fn put(
    State(admin): Shared,
    Path((service, id)): InstancePath,
    body: Bytes,
) -> Result<StatusCode, ApiError> {
    let created = admin
        .registry
        .put(&service, &id, parse_body(&body)?)
        .await?;
    if created {
        tracing::info!(?service, ?id, "instance registered");
    }
    Ok(if created {
        StatusCode::CREATED
    } else {
        StatusCode::OK
    })
}

pub async fn delete(
    State(admin): Shared,
    Path((service, id)): InstancePath,
) -> Result<StatusCode, ApiError> {
    if !admin.registry.delete(&service, &id).await? {
        return Err(ApiError::not_found(format!(
            "{service:?} has no instance {id:?}"
        )));
    }
    tracing::info!(?service, ?id, "instance deregistered");
    Ok(StatusCode::NO_CONTENT)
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
