//! The admin API's errors, as `application/problem+json` (RFC 9457).
//!
//! A handler returns an [`ApiError`], which becomes a plain-text response. [`as_problem_json`] then
//! wraps every error response, so that axum's own errors have the same form.

use axum::body::{Bytes, to_bytes};
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

/// An error, in the format of RFC 9457.
#[derive(Serialize, ToSchema)]
pub struct ErrorView {
    title: &'static str,
    status: u16,
    /// The cause, and what to do about it.
    detail: String,
}

/// A status, and a message that tells the client the cause.
pub struct ApiError {
    status: StatusCode,
    detail: String,
}

impl ApiError {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self {
            status,
            detail: detail.into(),
        }
    }

    pub fn invalid(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn not_found(detail: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    /// Adds a clause to the message.
    pub fn with_note(self, note: &str) -> Self {
        Self::new(self.status, format!("{}; {note}", self.detail))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, self.detail).into_response()
    }
}

/// Parses a JSON body. `Content-Type` is ignored, so that a plain `curl -d` works.
pub fn parse_body<T: DeserializeOwned>(body: &Bytes) -> Result<T, ApiError> {
    serde_json::from_slice(body)
        .map_err(|cause| ApiError::invalid(format!("bad JSON body: {cause}")))
}

/// Wraps the plain text of every error, whether ours or axum's.
pub async fn as_problem_json(response: Response) -> Response {
    if response.status().as_u16() < 400 {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let detail = to_bytes(body, usize::MAX).await.unwrap_or_default();
    let problem = serde_json::json!(ErrorView {
        title: head.status.canonical_reason().unwrap_or_default(),
        status: head.status.as_u16(),
        detail: String::from_utf8_lossy(&detail).into(),
    });
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.insert(
        header::CONTENT_TYPE,
        HeaderValue::from_static("application/problem+json"),
    );
    if head.status == StatusCode::UNAUTHORIZED {
        head.headers
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    Response::from_parts(head, problem.to_string().into())
}
