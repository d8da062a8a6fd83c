//! The parts of a route that only a Traefik service sets: its transport, its mirrors and its health
//! check.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Method, StatusCode};

use super::Forwarding;
use crate::{CertificateFile, Check, KeyFile};

/// Settings for connections to one service's instances. Each that is set replaces its counterpart
/// in `[upstream]`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServersTransport {
    /// A hash of the TLS settings, so that a pooled connection is reused only under equal ones.
    pub tls_digest: u64,
    /// The name for SNI, which the instance's certificate must have.
    pub server_name: Option<String>,
    pub trust_any_certificate: bool,
    pub ca: Option<CertificateFile>,
    pub client_certificate: Option<(CertificateFile, KeyFile)>,
    pub connect_timeout: Option<Duration>,
}

/// A service that gets copies of a route's requests.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServiceMirror {
    pub service: String,
    /// The name that Traefik gives the service. It chooses among an instance's ports.
    pub traefik_service: String,
    pub percent: u8,
}

/// A health check with all of Traefik's options.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct HealthCheck {
    /// The path, the interval and the timeout.
    pub check: Check,
    /// The protocol and the TLS settings of the probe.
    pub forwarding: Forwarding,
    /// The port to probe, in place of the one that gets the requests.
    pub port: Option<u16>,
    pub method: Method,
    /// Headers that replace the probe's own, including `Host`.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The only status that passes. With `None`, 2xx and 3xx pass.
    pub status: Option<StatusCode>,
    /// Whether a redirect to another path of the instance is followed.
    pub follows_redirects: bool,
    /// The time between the probes of a failing instance.
    pub unhealthy_interval: Option<Duration>,
}
