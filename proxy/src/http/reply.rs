//! The replies that tagway writes itself.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use pingora_core::protocols::http::ServerSession;
use pingora_core::{Error, ErrorSource, ErrorType, Result};
use pingora_http::ResponseHeader;

use super::grpc;
use super::headers::REQUEST_ID;

const LINGER: Duration = Duration::from_secs(2);

/// Why a request was not served: a status, an RFC 9209 error type, and words for people.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Refusal(u16, &'static str, &'static str);

impl Refusal {
    pub const BAD_HOST: Self = Self(
        400,
        "http_request_error",
        "the host is missing or malformed",
    );
    pub const NOT_HTTP: Self = Self(400, "http_request_error", "this port speaks plain HTTP");
    pub const HEAD_TOO_SLOW: Self = Self(408, "http_request_error", "the headers came too slowly");
    pub const HEAD_TOO_LARGE: Self = Self(431, "http_request_error", "the headers are too large");
    pub const TOO_MANY_CONNECTIONS: Self =
        Self(503, "connection_limit_reached", "too many clients");
    pub const BAD_PATH: Self = Self(400, "http_request_error", "the path is malformed");
    pub const BAD_POOL: Self = Self(400, "http_request_error", "Tagway-Pool names no pool");
    pub const AMBIGUOUS_FRAMING: Self = Self(
        400,
        "http_request_error",
        "the body has both a length and chunks",
    );
    pub const BODY_TOO_LARGE: Self = Self(413, "http_request_error", "the body is too large");
    pub const UNKNOWN_CODING: Self = Self(
        501,
        "http_request_error",
        "the only transfer coding known is chunked",
    );
    pub const OVERLOADED: Self = Self(
        503,
        "connection_limit_reached",
        "every instance is at its limit",
    );
    pub const LOOP: Self = Self(
        508,
        "proxy_loop_detected",
        "the route leads back to the proxy",
    );
    pub const AMBIGUOUS_PATH: Self = Self(
        400,
        "http_request_denied",
        "the path can be read as that of a guarded route",
    );
    pub const UNAUTHORIZED: Self = Self(401, "http_request_denied", "log in first");
    pub const FORBIDDEN: Self = Self(403, "http_request_denied", "not from your network");
    pub const OTHER_HOST: Self = Self(403, "http_request_denied", "not for this host");
    pub const TOO_MANY_REQUESTS: Self = Self(429, "http_request_denied", "too many requests");
    pub const TOO_MANY_LOGINS: Self = Self(
        503,
        "proxy_internal_response",
        "too many passwords are waiting to be checked",
    );
    pub const NO_VERDICT: Self = Self(
        502,
        "proxy_internal_error",
        "the authentication service gave no usable answer",
    );
    pub const NO_ROUTE: Self = Self(404, "destination_not_found", "no route matches");
    pub const EMPTY_COLOR: Self = Self(502, "destination_unavailable", "no healthy instance");
    pub const EMPTY: Self = Self(503, "destination_unavailable", "no healthy instance");
    pub const LOADING: Self = Self(503, "destination_unavailable", "routes are still loading");
    pub const SHUT: Self = Self(503, "proxy_configuration_error", "this route is shut");

    pub fn with_status(self, status: StatusCode) -> Self {
        Self(status.as_u16(), self.1, self.2)
    }

    /// `None` when the client has gone, and nobody is left to tell.
    pub fn of(error: &Error) -> Option<Self> {
        use ErrorSource::{Downstream, Upstream};
        use ErrorType::*;
        Some(match (error.esource(), error.etype()) {
            (_, SocketError) => Self(503, "proxy_internal_error", "the proxy is out of sockets"),
            (Upstream, ConnectTimedout) => Self(
                504,
                "connection_timeout",
                "the backend did not accept in time",
            ),
            (Upstream, ReadTimedout | WriteTimedout) => Self(
                504,
                "http_response_timeout",
                "the backend did not answer in time",
            ),
            (Upstream, ConnectRefused) => Self(
                502,
                "connection_refused",
                "the backend refused the connection",
            ),
            (Upstream, ConnectNoRoute | ConnectError) => Self(
                502,
                "destination_ip_unroutable",
                "the backend cannot be reached",
            ),
            (Upstream, ConnectionClosed | ReadError | WriteError) => Self(
                502,
                "connection_terminated",
                "the backend closed the connection",
            ),
            // Pingora keeps only the text of rustls's error.
            (Upstream, TLSHandshakeFailure) if error.to_string().contains("peer certificate") => {
                Self(
                    502,
                    "tls_certificate_error",
                    "the backend's certificate is not trusted for its name",
                )
            }
            (Upstream, TLSHandshakeFailure | InvalidCert) => Self(
                502,
                "tls_protocol_error",
                "the TLS handshake with the backend failed",
            ),
            (Upstream, _) => Self(
                502,
                "http_protocol_error",
                "the exchange with the backend failed",
            ),
            (Downstream, ConnectionClosed | ReadError | WriteError | WriteTimedout | H2Error) => {
                return None;
            }
            (Downstream, ReadTimedout) => {
                Self(408, "http_request_error", "the request came too slowly")
            }
            (Downstream, _) => Self(400, "http_request_error", "the request is malformed"),
            _ => Self(500, "proxy_internal_error", "the proxy failed"),
        })
    }
}

#[derive(Debug)]
pub enum Reply {
    Refusal(Refusal),
    Fixed(StatusCode),
    Redirect(StatusCode, String),
    Whole(Box<ResponseHeader>, Bytes),
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::Refusal(refusal)
    }
}

impl Reply {
    pub fn with_header(self, name: &'static str, value: &str) -> Self {
        self.edited(|head| head.insert_header(name, value))
    }

    pub fn edited(self, edit: impl FnOnce(&mut ResponseHeader) -> Result<()>) -> Self {
        let edited = self.render().and_then(|(mut head, body)| {
            edit(&mut head).map(|()| Self::Whole(Box::new(head), body))
        });
        edited.unwrap_or(Self::Fixed(StatusCode::INTERNAL_SERVER_ERROR))
    }

    pub async fn send(self, session: &mut ServerSession, request_id: &HeaderValue) -> Result<()> {
        let (mut head, body) = self.render()?;
        head.insert_header(REQUEST_ID, request_id)?;
        if grpc::is_call(session.req_header()) {
            return grpc::refuse(session, &head, &body).await;
        }
        let bodiless = body.is_empty() || session.req_header().method == Method::HEAD;
        session.write_response_header(Box::new(head)).await?;
        let body = if bodiless { Bytes::new() } else { body };
        session.write_response_body(body, true).await?;
        // Closing on an unread body resets the connection, which can destroy the reply.
        session.set_total_drain_timeout(Some(LINGER));
        let _ = session.drain_request_body().await;
        Ok(())
    }

    pub(super) fn render(self) -> Result<(ResponseHeader, Bytes)> {
        let (mut head, body) = match self {
            Self::Whole(head, body) => (*head, body),
            Self::Fixed(status) => (ResponseHeader::build(status, None)?, Bytes::new()),
            Self::Redirect(status, location) => {
                let mut head = ResponseHeader::build(status, None)?;
                head.insert_header(header::LOCATION, location)?;
                (head, Bytes::new())
            }
            Self::Refusal(Refusal(status, error, text)) => {
                let mut head = ResponseHeader::build(status, None)?;
                head.insert_header("Proxy-Status", format!("tagway; error={error}"))?;
                head.insert_header(header::CONTENT_TYPE, "text/plain; charset=utf-8")?;
                head.insert_header(header::CACHE_CONTROL, "no-store")?;
                (head, format!("tagway: {text}\n").into())
            }
        };
        if !matches!(head.status.as_u16(), 204 | 304) {
            head.insert_header(header::CONTENT_LENGTH, body.len())?;
        }
        Ok((head, body))
    }
}
