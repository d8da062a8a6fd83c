//! Serves the dashboard's files, which are built into the binary.
//!
//! `index.html` is served at `/`, and the other files of `dashboard/static/` under `/dashboard/`.
//! The files hold no data, so they need no token.

use axum::Router;
use axum::http::header;
use axum::routing::{MethodRouter, get};
use include_dir::{Dir, include_dir};

/// The page may load only tagway's own files and API, may not be framed, and may not turn a string
/// into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Cargo notices a change to one of these files, but not a new file: touch this module then.
static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/dashboard/static");

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for file in FILES.files() {
        let name = file.path().to_string_lossy();
        let Some(media_type) = media_type(&name) else {
            continue;
        };
        let path = match &*name {
            "index.html" => "/".to_owned(),
            name => format!("/dashboard/{name}"),
        };
        router = router.route(&path, serve(media_type, file.contents()));
    }
    router
}

/// Returns `None` for a file that is not to be served, such as an editor's backup.
fn media_type(name: &str) -> Option<&'static str> {
    if name.starts_with('.') {
        return None;
    }
    match name.rsplit_once('.')?.1 {
        "html" => Some("text/html; charset=utf-8"),
        "css" => Some("text/css; charset=utf-8"),
        "js" => Some("text/javascript; charset=utf-8"),
        "svg" => Some("image/svg+xml"),
        _ => None,
    }
}

fn serve<S: Clone + Send + Sync + 'static>(
    media_type: &'static str,
    content: &'static [u8],
) -> MethodRouter<S> {
    get(async move || {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            // An upgrade must not leave a browser with a mix of old and new modules.
            (header::CACHE_CONTROL, "no-cache"),
        ];
        (headers, content)
    })
}
