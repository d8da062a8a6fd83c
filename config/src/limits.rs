//! The `[limits]` and `[upstream]` tables.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::file::schema::Size;
use crate::file::values::{Span, duration, size, timeout};
use crate::{CertificateFile, KeyFile};

/// What a client may do.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// Over all listeners.
    pub connections: NonZeroUsize,
    /// Requests at once on one HTTP/2 connection.
    pub http2_streams: NonZeroU32,
    /// The request line and headers together.
    #[serde(deserialize_with = "size")]
    #[schemars(with = "Size")]
    pub header_size: u64,
    /// Of a request.
    #[serde(deserialize_with = "size")]
    #[schemars(with = "Size")]
    pub body_size: u64,
    /// From a request's first byte to the end of its headers.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub header_timeout: Duration,
    /// Between requests.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub idle_timeout: Duration,
    /// The longest silence within a request body.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub read_timeout: Duration,
    /// The longest that a client may leave a response unread.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub write_timeout: Duration,
    /// The longest silence on a WebSocket, an event stream or a gRPC call.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub stream_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: const { NonZeroUsize::new(100_000).unwrap() },
            http2_streams: const { NonZeroU32::new(250).unwrap() },
            header_size: 64 << 10,
            body_size: 16 << 30,
            header_timeout: Duration::from_secs(10),
            idle_timeout: Duration::from_secs(90),
            read_timeout: Duration::from_secs(60),
            write_timeout: Duration::from_secs(60),
            stream_timeout: Duration::from_secs(3600),
        }
    }
}

/// How instances are treated.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UpstreamSettings {
    /// In flight to one instance, open streams included.
    pub max_requests: NonZeroUsize,
    /// For one attempt to connect.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub connect_timeout: Duration,
    /// Below the 2 s after which the most impatient common servers close an idle connection.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "Span")]
    pub idle_timeout: Duration,
    /// How long a new instance takes to reach its full weight.
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "Span")]
    pub slow_start: Duration,
    /// Send to critical instances when a route has no others.
    pub fail_open: bool,
    /// Trusted in place of the system's roots.
    pub ca: Option<CertificateFile>,
    /// Shown to instances that ask for one.
    pub client_cert: Option<CertificateFile>,
    /// The key of `client_cert`.
    pub client_key: Option<KeyFile>,
}

impl UpstreamSettings {
    pub(crate) fn checked(self) -> Result<Self, String> {
        match (&self.client_cert, &self.client_key) {
            (None, None) => {}
            (Some(chain), Some(key)) => chain.check_key(key).map_err(|cause| {
                format!("upstream.client_key does not fit upstream.client_cert: {cause}")
            })?,
            _ => return Err("set both upstream.client_cert and upstream.client_key".into()),
        }
        Ok(self)
    }
}

impl Default for UpstreamSettings {
    fn default() -> Self {
        Self {
            max_requests: const { NonZeroUsize::new(20_000).unwrap() },
            connect_timeout: Duration::from_secs(2),
            idle_timeout: Duration::from_millis(1500),
            slow_start: Duration::from_secs(10),
            fail_open: false,
            ca: None,
            client_cert: None,
            client_key: None,
        }
    }
}
