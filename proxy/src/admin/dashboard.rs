//! The dashboard's files. They hold no data, so they need no token.

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};

/// Only our own files and API, no framing, and no string that turns into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../dashboard/", $name)))),*]
    };
}

const PAGE: &str = include_str!("../../dashboard/index.html");
const ICON: &str = include_str!("../../dashboard/icon.svg");
const STYLES: &[(&str, &str)] = embed!["base.css", "layout.css", "panels.css"];
const SCRIPTS: &[(&str, &str)] = embed![
    "activity.js",
    "api.js",
    "charts.js",
    "controls.js",
    "dialog.js",
    "dom.js",
    "explain.js",
    "format.js",
    "header.js",
    "history.js",
    "instances.js",
    "list.js",
    "main.js",
    "pools.js",
    "rollout.js",
    "service.js",
    "store.js",
    "stream.js",
    "token.js",
    "widgets.js"
];

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new()
        .route("/", serve("text/html; charset=utf-8", PAGE))
        .route("/dashboard/icon.svg", serve("image/svg+xml", ICON));
    for (media_type, files) in [
        ("text/css; charset=utf-8", STYLES),
        ("text/javascript; charset=utf-8", SCRIPTS),
    ] {
        for (name, text) in files {
            router = router.route(&format!("/dashboard/{name}"), serve(media_type, text));
        }
    }
    router
}

fn serve<S: Clone + Send + Sync + 'static>(
    media_type: &'static str,
    text: &'static str,
) -> MethodRouter<S> {
    get(async move || {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // An upgrade must not leave a browser with a mix of old and new modules.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, text)
    })
}
