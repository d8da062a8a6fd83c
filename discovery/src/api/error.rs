//! The error of a request to Consul or Nomad, and helpers that word its cause for an operator.
//!
//! Callers branch on the variant and the status. The text goes into problems and logs.

use reqwest::StatusCode;

use super::product::Product;

/// Why a request to Consul or Nomad failed.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("cannot reach {product} at {address}: {cause}")]
    Unreachable {
        product: Product,
        address: String,
        cause: String,
    },
    /// The response has an error status.
    #[error("{product} answered {status}: {message}")]
    Status {
        product: Product,
        status: StatusCode,
        message: String,
    },
    #[error("the answer is not one of {product}'s: {cause}")]
    Malformed { product: Product, cause: String },
    /// Nomad's event stream did not open, or broke. The text completes the sentence.
    #[error("the event stream {0}")]
    EventStream(String),
}

impl ApiError {
    pub fn malformed(product: Product, cause: String) -> Self {
        Self::Malformed { product, cause }
    }

    pub fn has_status(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Status { status, .. } if *status == wanted)
    }

    /// Adds to a 403 the right that the token lacks. Other errors are unchanged.
    pub fn with_needed_right(mut self, right: &str, namespace: &str) -> Self {
        if let Self::Status {
            status: StatusCode::FORBIDDEN,
            message,
            ..
        } = &mut self
        {
            *message += &format!("; the token needs {right} in the namespace {namespace}");
        }
        self
    }
}

/// The innermost error, which names what went wrong. The outer ones only say where.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// The start of an error response's body, on one line.
pub(crate) fn excerpt(body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    let words = text.split_whitespace().collect::<Vec<_>>().join(" ");
    words.chars().take(300).collect()
}
