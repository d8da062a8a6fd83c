//! Reads the `healthcheck` keys of a Traefik service.
//!
//! A check that cannot be run as written is an error, since an approximation could fail a healthy
//! instance.

use std::time::Duration;

use http::header::HOST;
use http::{HeaderName, HeaderValue, Method};

use super::labels::{Fields, duration, flag, key_part, text, under};
use crate::registration::check_period;
use crate::{Check, Forwarding, HealthCheck, Probe, Protocol};

const GRPC_HEALTH: &str = "/grpc.health.v1.Health/Check";
const COMMON_KEYS: [&str; 4] = ["port", "interval", "unhealthyinterval", "timeout"];
const HTTP_KEYS: [&str; 7] = [
    "path",
    "scheme",
    "mode",
    "hostname",
    "method",
    "status",
    "followredirects",
];

/// `forwarding` says how the service's requests reach the instance.
pub(super) fn read(
    fields: &Fields,
    forwarding: &Forwarding,
    is_tcp: bool,
) -> Result<HealthCheck, String> {
    for key in fields.keys() {
        let is_for_http = HTTP_KEYS.contains(&key.as_str()) || key.starts_with("headers");
        if !COMMON_KEYS.contains(&key.as_str()) && (is_tcp || !is_for_http) {
            return Err(format!("healthcheck.{} is not supported", key_part(key)));
        }
    }
    let protocol = protocol(fields, forwarding.protocol)?;
    let probe = if is_tcp {
        Probe::Tcp
    } else if protocol.is_grpc() {
        Probe::http(GRPC_HEALTH)?
    } else {
        let path = text(fields, "path").trim_start_matches('/');
        Probe::http(&format!("/{path}"))?
    };
    let period = |key: &str| -> Result<Option<Duration>, String> {
        let period = duration(fields, key)?;
        period.map(|it| check_period(key, it)).transpose()?;
        Ok(period)
    };
    let method = match text(fields, "method").to_ascii_uppercase().as_str() {
        "" => Method::GET,
        name => name.parse().map_err(|_| invalid("method"))?,
    };
    Ok(HealthCheck {
        check: Check {
            probe,
            interval: period("interval")?.unwrap_or(Duration::from_secs(30)),
            timeout: period("timeout")?.unwrap_or(Duration::from_secs(5)),
        },
        forwarding: Forwarding {
            protocol,
            ..forwarding.clone()
        },
        port: unless_zero(fields, "port")?,
        method,
        headers: headers(fields)?,
        status: unless_zero(fields, "status")?,
        follows_redirects: flag(fields, "followredirects")?.unwrap_or(true),
        unhealthy_interval: period("unhealthyinterval")?,
    })
}

fn invalid(key: &str) -> String {
    format!("healthcheck.{key} is not valid")
}

/// Parses a number for which 0 means the default.
fn unless_zero<T: std::str::FromStr>(fields: &Fields, key: &str) -> Result<Option<T>, String> {
    match text(fields, key) {
        "" | "0" => Ok(None),
        written => written.parse().map(Some).map_err(|_| invalid(key)),
    }
}

fn protocol(fields: &Fields, of_requests: Protocol) -> Result<Protocol, String> {
    let protocol = match text(fields, "scheme").to_ascii_lowercase().as_str() {
        "" => of_requests,
        "http" | "insecure" => Protocol::Http,
        "https" => Protocol::Https,
        "h2c" => Protocol::H2c,
        _ => return Err("healthcheck.scheme must be http, https or h2c".into()),
    };
    match text(fields, "mode").to_ascii_lowercase().as_str() {
        "" | "http" => Ok(protocol),
        "grpc" if protocol.is_tls() => Ok(Protocol::Grpcs),
        "grpc" => Ok(Protocol::Grpc),
        _ => Err("healthcheck.mode must be http or grpc".into()),
    }
}

fn headers(fields: &Fields) -> Result<Vec<(HeaderName, HeaderValue)>, String> {
    let mut written = under(fields, "headers.");
    // As in Traefik, only `hostname` sets the host.
    written.remove(HOST.as_str());
    if !text(fields, "hostname").is_empty() {
        written.insert(HOST.to_string(), text(fields, "hostname").into());
    }
    let header = |(name, value): (String, String)| name.parse().ok().zip(value.parse().ok());
    let headers: Option<Vec<_>> = written.into_iter().map(header).collect();
    headers.ok_or_else(|| invalid("headers"))
}
