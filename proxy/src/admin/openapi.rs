//! `/openapi.json`: what the handlers say of themselves, and what their layers add to all of them.

use serde_json::{Value, json};
use utoipa::OpenApi;

use super::error::ErrorView;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "tagway admin API",
        description = "Reads a tagway replica's state, and changes traffic policy for all replicas."
    ),
    components(schemas(ErrorView))
)]
pub struct Outline;

const OF_V1: [(&str, &str); 2] = [
    ("401", "The token is missing or wrong"),
    (
        "403",
        "The token only reads, or the request came from another site or through a proxy",
    ),
];
const OF_PARAMETERS: [(&str, &str); 1] = [("400", "A parameter or the body is not valid")];
const OF_WRITES: [(&str, &str); 2] = [
    ("408", "The body did not arrive in time"),
    ("413", "The body is larger than 64 KiB"),
];

pub fn document(api: &utoipa::openapi::OpenApi) -> String {
    let mut document = json!(api);
    document["components"]["securitySchemes"]["token"] = json!({
        "type": "http",
        "scheme": "bearer",
        "description": "`admin_token`, or for reads `admin_read_token`. If neither is set, loopback clients need none.",
    });
    for (path, methods) in members(&mut document["paths"]) {
        for (method, operation) in members(methods) {
            complete(path, method, operation);
        }
    }
    document.to_string()
}

fn complete(path: &str, method: &str, operation: &mut Value) {
    let is_guarded = path.starts_with("/v1/");
    if is_guarded {
        operation["security"] = json!([{"token": []}]);
    }
    let shared = [
        (is_guarded, &OF_V1[..]),
        (operation.get("parameters").is_some(), &OF_PARAMETERS),
        (method != "get", &OF_WRITES),
    ];
    let responses = &mut operation["responses"];
    for (_, errors) in shared.into_iter().filter(|(applies, _)| *applies) {
        for (status, description) in errors {
            if responses.get(status).is_none() {
                responses[status] = json!({"description": description});
            }
        }
    }
    let schema = json!({"$ref": "#/components/schemas/ErrorView"});
    for (_, error) in members(responses).filter(|(status, _)| status.starts_with(['4', '5'])) {
        error["content"] = json!({"application/problem+json": {"schema": schema}});
    }
}

fn members(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}
