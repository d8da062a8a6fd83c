//! Builds the document at `/openapi.json`.
//!
//! Each handler describes itself in a `utoipa::path` attribute. This module adds what the
//! middleware does for all of them: the token, the shared error responses and the schema of an
//! error.

use serde_json::{Value, json};
use utoipa::OpenApi;

use super::error::ErrorView;
use super::{DrainedView, NodeDrainView};

/// `schemas` lists those that the handlers' descriptions refer to but do not bring along.
#[derive(OpenApi)]
#[openapi(
    info(
        title = "tagway admin API",
        description = "Reads a tagway replica's state, and changes traffic policy for all replicas."
    ),
    components(schemas(ErrorView, DrainedView, NodeDrainView))
)]
pub struct BaseDocument;

const ACCESS_ERRORS: [(&str, &str); 2] = [
    ("401", "The token is missing or wrong"),
    (
        "403",
        "The token only reads or is for other services, or the request came from another site or through a proxy",
    ),
];
const PARAMETER_ERRORS: [(&str, &str); 1] = [("400", "A parameter or the body is not valid")];
const WRITE_ERRORS: [(&str, &str); 2] = [
    ("408", "The body did not arrive in time"),
    ("413", "The body is larger than 64 KiB"),
];

/// Completes the handlers' descriptions, and returns the document as JSON.
pub fn document(api: &utoipa::openapi::OpenApi) -> String {
    let mut document = json!(api);
    document["components"]["securitySchemes"]["token"] = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "`admin_token`, `admin_read_token` or the secret of a `[[token]]`. If none is set, loopback clients need none.",
    });
    for (path, methods) in object_entries(&mut document["paths"]) {
        for (method, operation) in object_entries(methods) {
            add_shared_parts(path, method, operation);
        }
    }
    document.to_string()
}

/// Adds the token and the shared errors to one operation. A handler's own description of a status
/// is kept.
fn add_shared_parts(path: &str, method: &str, operation: &mut Value) {
    let mut errors = Vec::new();
    if path.starts_with("/v1/") {
        operation["security"] = json!([{"token": []}]);
        errors.extend(ACCESS_ERRORS);
    }
    if operation.get("parameters").is_some() {
        errors.extend(PARAMETER_ERRORS);
    }
    if method != "get" {
        errors.extend(WRITE_ERRORS);
    }
    let responses = &mut operation["responses"];
    for (status, description) in errors {
        if responses.get(status).is_none() {
            responses[status] = json!({"description": description});
        }
    }
    let schema = json!({"$ref": "#/components/schemas/ErrorView"});
    for (_, error) in object_entries(responses).filter(|(status, _)| status.starts_with(['4', '5']))
    {
        error["content"] = json!({"application/problem+json": {"schema": schema}});
    }
}

fn object_entries(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}
