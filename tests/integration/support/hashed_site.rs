//! A web app whose assets are named after its version, as a bundler names them by their hash.

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse};
use axum::routing::{any, get};

/// How many scripts the page loads. Each adds one to the page's variable `loaded`.
pub const SCRIPTS: usize = 12;

/// Serves the page at `/site`. Under `/assets`, it has every file whose name starts with `version`.
pub fn routes(version: &str) -> Router {
    let script = |number| format!("<script src='/assets/{version}.{number}.js'></script>");
    let scripts: String = (0..SCRIPTS).map(script).collect();
    let page = format!(
        "<!doctype html><link rel=icon href='data:,'><script>var loaded = 0, version = '{version}'</script>{scripts}"
    );
    let version = version.to_owned();
    let asset = async move |Path(file): Path<String>| {
        if !file.starts_with(&version) {
            return (StatusCode::NOT_FOUND, format!("{version} has no such file")).into_response();
        }
        let headers = [
            ("content-type", "text/javascript"),
            ("cache-control", "no-store"),
            ("set-cookie", "seen=1"),
        ];
        (headers, "loaded += 1").into_response()
    };
    Router::new()
        .route("/site", get(([("cache-control", "no-store")], Html(page))))
        .route("/assets/{file}", any(asset))
}
