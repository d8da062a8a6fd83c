//! Keeps a token that names `services` to those services.
//!
//! Every `/v1` request passes here before its handler. A request whose service cannot be told is
//! refused, so a new route is closed to confined tokens until it is listed here.

use std::collections::{BTreeSet, HashMap};

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::StatusCode;
use axum::http::request::Parts;

use super::drain::NamedInstance;
use super::{ApiError, Caller};
use crate::control::SnapshotStore;

/// The reads that are about no service, or whose handlers leave out what the caller may not see.
const FILTERED_READS: [&str; 8] = [
    "/v1/status",
    "/v1/replicas",
    "/v1/services",
    "/v1/routes",
    "/v1/problems",
    "/v1/certificates",
    "/v1/history",
    "/v1/events",
];

type Parameters = HashMap<String, String>;

/// Refuses a request that goes beyond the caller's services.
pub async fn confine(
    caller: &Caller,
    request: &mut Parts,
    snapshots: &SnapshotStore,
) -> Result<(), ApiError> {
    let Some(services) = &caller.services else {
        return Ok(());
    };
    if request.method.is_safe()
        && (caller.sees_everything() || FILTERED_READS.contains(&request.uri.path()))
    {
        return Ok(());
    }
    let path = Path::<Parameters>::from_request_parts(request, &()).await;
    let mut path = path.map(|path| path.0).unwrap_or_default();
    let service = match request.uri.path().split('/').nth(2) {
        Some("services") => path.remove("name"),
        Some("registry") => path.remove("service"),
        Some("instances") => match path.get("id") {
            Some(id) => pin_service(request, id, services, snapshots)?,
            None => None,
        },
        // A node or a certificate may serve many services, so its handlers check each of those.
        Some("nodes" | "certificates") if !request.method.is_safe() => return Ok(()),
        _ => None,
    };
    let refused = match service {
        Some(service) if caller.is_allowed(&service) => return Ok(()),
        Some(service) => format!("the service {service:?}"),
        None => "this request".to_owned(),
    };
    let cause = format!(
        "the token {:?} is confined to {}, so it does not cover {refused}",
        caller.name,
        Vec::from_iter(services.iter().map(String::as_str)).join(", ")
    );
    Err(ApiError::new(StatusCode::FORBIDDEN, cause))
}

/// Returns the service of the instance that a request names, and sees to it that `?service=` names
/// it too. The handler then looks nowhere else, even if the catalog changes meanwhile.
///
/// The token's own services are searched first, since another team may use the same id or address.
fn pin_service(
    request: &mut Parts,
    id: &str,
    own: &BTreeSet<String>,
    snapshots: &SnapshotStore,
) -> Result<Option<String>, ApiError> {
    let query = Query::<Parameters>::try_from_uri(&request.uri);
    let mut query = query.map_err(|error| ApiError::invalid(error.body_text()))?;
    if let Some(service) = query.remove("service") {
        return Ok(Some(service));
    }
    let Some(service) = NamedInstance::service_among(snapshots, id, own)? else {
        return Ok(None);
    };
    let (path, query) = (request.uri.path(), request.uri.query().unwrap_or_default());
    let pinned = format!("{path}?service={service}&{query}").parse();
    request.uri = pinned.map_err(|_| ApiError::invalid("the URL is too long"))?;
    Ok(Some(service))
}
