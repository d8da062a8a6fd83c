//! The `[limits]` and `[upstream]` tables.
//!
//! `[limits]` applies to clients (downstream), and `[upstream]` to connections to instances. The
//! doc comments on their fields are the descriptions in the JSON Schema.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::file::schema::Size;
use crate::file::values::{DurationValue, duration, size, timeout};
use crate::{CertificateFile, KeyFile};

/// Limits and timeouts for clients.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Limits {
    /// The maximum number of client connections, over all listeners.
    pub connections: NonZeroUsize,
    /// The maximum number of concurrent requests on one HTTP/2 or HTTP/3 connection.
    pub http2_streams: NonZeroU32,
    /// The maximum number of UDP flows, over all listeners.
    pub udp_flows: NonZeroUsize,
    /// The maximum size of the request line and headers together.
    #[serde(deserialize_with = "size")]
    #[schemars(with = "Size")]
    pub header_size: u64,
    /// The maximum size of a request's body.
    #[serde(deserialize_with = "size")]
    #[schemars(with = "Size")]
    pub body_size: u64,
    /// The time allowed from a request's first byte to the end of its headers.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub header_timeout: Duration,
    /// How long a connection may be idle between requests.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub idle_timeout: Duration,
    /// How long to wait for more of a request's body.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub read_timeout: Duration,
    /// How long a client may leave a response unread.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub write_timeout: Duration,
    /// How long a WebSocket, an event stream or a gRPC call may be idle.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub stream_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: const { NonZeroUsize::new(100_000).unwrap() },
            http2_streams: const { NonZeroU32::new(250).unwrap() },
            udp_flows: const { NonZeroUsize::new(16_384).unwrap() },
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

/// Limits, timeouts and TLS for connections to instances.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct UpstreamSettings {
    /// The maximum number of requests in flight to one instance, including open streams.
    pub max_requests: NonZeroUsize,
    /// The time allowed for one attempt to connect.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub connect_timeout: Duration,
    /// How long an idle connection is kept. Some common servers close theirs after 2 s.
    #[serde(deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    pub idle_timeout: Duration,
    /// How long a new instance takes to reach its full weight.
    #[serde(deserialize_with = "duration")]
    #[schemars(with = "DurationValue")]
    pub slow_start: Duration,
    /// Send requests to critical instances when a route has no others.
    pub fail_open: bool,
    /// A PEM file of the CAs to trust in place of the system's roots.
    pub ca: Option<CertificateFile>,
    /// A PEM file of the client certificate for instances that ask for one.
    pub client_cert: Option<CertificateFile>,
    /// A PEM file of the private key of `client_cert`.
    pub client_key: Option<KeyFile>,
}

impl UpstreamSettings {
    /// Checks that the client certificate and its key are set together, and match.
    pub(crate) fn validated(self) -> Result<Self, String> {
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
