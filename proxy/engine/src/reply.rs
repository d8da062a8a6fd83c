//! Local replies: the responses that tagway writes itself.
//!
//! [`ProxyError`] lists every reason for which tagway fails a request, with its status and text. A
//! [`LocalReply`] is such an error, a redirect, or any other response that no instance sent.

use bytes::Bytes;
use http::StatusCode;
use tagway_wire::{ResponseHead, name};

use crate::telemetry::Cause;
use crate::telemetry::traces::SpanError;

/// Why a request was not served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct ProxyError {
    pub status: u16,
    pub cause: Cause,
    /// The error type for `Proxy-Status` (RFC 9209, section 2.3).
    pub kind: &'static str,
    pub text: &'static str,
}

macro_rules! proxy_errors {
    ($($name:ident = $status:literal, $cause:ident, $kind:literal, $text:literal;)*) => {
        impl ProxyError {
            $(pub const $name: Self = Self { status: $status, cause: Cause::$cause, kind: $kind, text: $text };)*
        }
    };
}

proxy_errors! {
    // The request is at fault.
    BAD_HOST = 400, BadRequest, "http_request_error", "the host is missing or malformed";
    BAD_PATH = 400, BadRequest, "http_request_error", "the path is malformed";
    BAD_POOL = 400, BadRequest, "http_request_error", "Tagway-Pool names no pool";
    AMBIGUOUS_PATH = 400, Denied, "http_request_denied", "the path can be read as that of a guarded route";
    REFUSED_ESCAPE = 400, Denied, "http_request_denied", "the path has an escape that this route refuses";
    BAD_BASE64 = 400, BadRequest, "http_request_error", "the body of the gRPC-Web call is not base64";
    EDIT_TOO_LONG = 414, BadRequest, "http_request_error", "a middleware made the URL longer than 64 KiB";
    UNAUTHORIZED = 401, Denied, "http_request_denied", "log in first";
    FORBIDDEN = 403, Denied, "http_request_denied", "not from your network";
    HOST_NOT_ALLOWED = 403, Denied, "http_request_denied", "not for this host";
    NO_ROUTE = 404, NoRoute, "destination_not_found", "no route matches";
    CONNECT = 405, Denied, "http_request_denied", "this is no forward proxy, so CONNECT is not served";
    HEAD_TOO_SLOW = 408, BadRequest, "http_request_error", "the headers came too slowly";
    BODY_TOO_SLOW = 408, BadRequest, "http_request_error", "the request came too slowly";
    BODY_TOO_LARGE = 413, BadRequest, "http_request_error", "the body is too large";
    MISDIRECTED = 421, Denied, "http_request_denied", "the connection was not made with this route's TLS options";
    TOO_MANY_REQUESTS = 429, Denied, "http_request_denied", "too many requests";
    CANCELLED = 499, ClientLeft, "http_request_error", "the client cancelled the request at once";
    LOOP = 508, Loop, "proxy_loop_detected", "the route leads back to the proxy";

    // The proxy has nowhere to send the request.
    AUTH_SERVICE_FAILED = 502, AuthServiceFailed, "proxy_internal_error", "the authentication service gave no usable answer";
    AUTH_RESPONSE_TOO_LARGE = 401, AuthServiceFailed, "proxy_internal_error", "the authentication service's answer is too large";
    NO_HEALTHY_INSTANCE_502 = 502, NoHealthyInstance, "destination_unavailable", "no healthy instance";
    NO_HEALTHY_INSTANCE = 503, NoHealthyInstance, "destination_unavailable", "no healthy instance";
    MAINTENANCE = 503, Maintenance, "destination_unavailable", "down for maintenance";
    LOADING = 503, Loading, "destination_unavailable", "routes are still loading";
    SHUT = 503, RouteShut, "proxy_configuration_error", "this route is shut";
    NOT_IN_MESH = 503, RouteShut, "proxy_configuration_error", "this route is shut, since the proxy has no Connect leaf certificate";
    OVERLOADED = 503, Overloaded, "connection_limit_reached", "every instance is at its limit";
    TOO_MANY_CONNECTIONS = 503, Overloaded, "connection_limit_reached", "too many clients";
    TOO_MANY_FLOWS = 503, Overloaded, "connection_limit_reached", "too many UDP flows";
    TOO_MANY_LOGINS = 503, Overloaded, "proxy_internal_response", "too many passwords are waiting to be checked";
    OUT_OF_SOCKETS = 503, OutOfSockets, "proxy_internal_error", "the proxy is out of sockets";
    INTERNAL = 500, Internal, "proxy_internal_error", "the proxy failed";

    // The instance failed.
    CONNECTION_REFUSED = 502, ConnectionRefused, "connection_refused", "the backend refused the connection";
    UNREACHABLE = 502, Unreachable, "destination_ip_unroutable", "the backend cannot be reached";
    BAD_CERTIFICATE = 502, BadCertificate, "tls_certificate_error", "the backend's certificate is not trusted for its name";
    WRONG_IDENTITY = 502, WrongIdentity, "tls_certificate_error", "the backend's certificate has another service's SPIFFE name";
    TLS_FAILED = 502, TlsFailed, "tls_protocol_error", "the TLS handshake with the backend failed";
    CONNECTION_CLOSED = 502, ConnectionClosed, "connection_terminated", "the backend closed the connection";
    BAD_RESPONSE = 502, BadResponse, "http_protocol_error", "the exchange with the backend failed";
    CONNECT_TIMEOUT = 504, ConnectTimeout, "connection_timeout", "the backend did not accept in time";
    RESPONSE_TIMEOUT = 504, ResponseTimeout, "http_response_timeout", "the backend did not answer in time";
}

impl ProxyError {
    pub fn with_status(self, status: StatusCode) -> Self {
        let status = status.as_u16();
        Self { status, ..self }
    }

    /// The error for a request that cannot be parsed.
    pub fn malformed(cause: tagway_wire::Error) -> Self {
        use tagway_wire::Error::{HeadTooLarge, TooManyHeaders, UnknownCoding, Version};
        let status = match cause {
            HeadTooLarge | TooManyHeaders => 431,
            UnknownCoding => 501,
            Version => 505,
            _ => 400,
        };
        Self {
            status,
            cause: Cause::BadRequest,
            kind: "http_request_error",
            text: cause.describe(),
        }
    }
}

impl From<ProxyError> for SpanError {
    fn from(ProxyError { kind, text, .. }: ProxyError) -> Self {
        Self { kind, text }
    }
}

/// A complete response that comes from no instance.
#[derive(Debug)]
pub struct LocalReply {
    pub head: Box<ResponseHead>,
    pub body: Bytes,
    /// The text of the error that the reply reports, for the access log.
    pub error: Option<&'static str>,
    /// Why the request failed, unless the reply is a redirect or the like.
    pub cause: Option<Cause>,
}

impl LocalReply {
    pub fn new(status: StatusCode) -> Self {
        Self {
            head: Box::new(ResponseHead::new(status)),
            body: Bytes::new(),
            error: None,
            cause: None,
        }
    }

    pub fn redirect(status: StatusCode, location: &str) -> Self {
        Self::new(status).with_header("Location", location)
    }

    pub fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.head.headers.set(name, value);
        self
    }

    pub fn with_body(mut self, content_type: &str, body: impl Into<Bytes>) -> Self {
        self.head.headers.set(name::CONTENT_TYPE, content_type);
        self.body = body.into();
        self
    }
}

impl From<ProxyError> for LocalReply {
    fn from(error: ProxyError) -> Self {
        let status =
            StatusCode::from_u16(error.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut reply = Self::new(status)
            .with_header("Proxy-Status", &format!("tagway; error={}", error.kind))
            .with_header("Cache-Control", "no-store")
            .with_body("text/plain; charset=utf-8", format!("tagway: {error}\n"));
        reply.error = Some(error.text);
        reply.cause = Some(error.cause);
        reply
    }
}
