//! An instance of the built-in registry, and its health checks.
//!
//! A registration comes from the body of a `PUT` to the admin API, or from a `[[service]]` table.
//! The doc comments here also appear in the OpenAPI description and the JSON Schema.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Address;
use crate::file::values::DurationValue;

const MAX_NAME_LEN: usize = 128;
const MAX_TAGS: usize = 256;
const MAX_CHECKS: usize = 8;
const MIN_PERIOD: Duration = Duration::from_millis(50);
const MAX_PERIOD: Duration = Duration::from_secs(30 * 24 * 3600);

/// An instance in the built-in registry.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    /// The instance's address, as `HOST:PORT`.
    #[schema(value_type = String, example = "10.0.0.5:8080")]
    pub address: Address,
    #[serde(default)]
    #[schema(max_items = 256)]
    pub tags: Vec<String>,
    #[serde(default = "default_weight")]
    pub weight: u32,
    #[serde(default)]
    #[schema(value_type = Vec<WrittenCheck>, max_items = 8)]
    pub checks: Vec<Check>,
    /// The registration is removed unless it is `PUT` again within this time.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "30s")]
    pub ttl: Option<Duration>,
}

pub(crate) fn default_weight() -> u32 {
    1
}

impl Registration {
    /// Checks the limits that the types do not express.
    pub fn validate(&self) -> Result<(), String> {
        check_counts(self.tags.len(), self.checks.len())?;
        self.ttl.map_or(Ok(()), |ttl| check_period("ttl", ttl))
    }
}

/// Checks the numbers of an instance's tags and checks.
pub(crate) fn check_counts(tags: usize, checks: usize) -> Result<(), String> {
    if tags > MAX_TAGS {
        return Err(format!("an instance may have at most {MAX_TAGS} tags"));
    }
    if checks > MAX_CHECKS {
        return Err(format!("an instance may have at most {MAX_CHECKS} checks"));
    }
    Ok(())
}

/// Checks that `name` is safe in a URL and as a key in a file, as the names of services, instances,
/// listeners and filters must be.
pub fn check_name(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.:".contains(c);
    let starts_well = name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
    if starts_well && name.len() <= MAX_NAME_LEN && name.chars().all(allowed) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a name: use up to {MAX_NAME_LEN} letters, digits and the characters - _ . : and begin with a letter, a digit or _"
    ))
}

/// An active health check that tagway runs.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenCheck", into = "WrittenCheck")]
pub struct Check {
    pub probe: Probe,
    pub interval: Duration,
    pub timeout: Duration,
}

/// How the instance's own address is probed.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Probe {
    /// The check passes if a `GET` of this path gets a 2xx response.
    Http(String),
    /// The check passes if a connection is accepted.
    Tcp,
}

/// A health check, by HTTP or by TCP.
#[derive(Serialize, Deserialize, JsonSchema, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Check)]
struct WrittenCheck {
    /// A path whose `GET` must get a 2xx response.
    #[serde(skip_serializing_if = "Option::is_none")]
    http: Option<String>,
    /// Check only that a connection is accepted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    tcp: bool,
    /// The time between probes.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationValue>")]
    #[schema(value_type = Option<String>, example = "2s")]
    interval: Option<Duration>,
    /// The time allowed for one probe.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationValue>")]
    #[schema(value_type = Option<String>, example = "2s")]
    timeout: Option<Duration>,
}

impl TryFrom<WrittenCheck> for Check {
    type Error = String;

    fn try_from(written: WrittenCheck) -> Result<Self, String> {
        let probe = match (written.http, written.tcp) {
            (Some(path), false) => Probe::http(&path)?,
            (None, true) => Probe::Tcp,
            _ => {
                return Err(
                    "a check needs either `http` (a path) or `tcp` (true), but not both".into(),
                );
            }
        };
        let interval = written.interval.unwrap_or(Duration::from_secs(5));
        let timeout = written.timeout.unwrap_or(Duration::from_secs(2));
        check_period("interval", interval)?;
        check_period("timeout", timeout)?;
        Ok(Self {
            probe,
            interval,
            timeout,
        })
    }
}

impl From<Check> for WrittenCheck {
    fn from(check: Check) -> Self {
        Self {
            tcp: check.probe == Probe::Tcp,
            http: match check.probe {
                Probe::Http(path) => Some(path),
                Probe::Tcp => None,
            },
            interval: Some(check.interval),
            timeout: Some(check.timeout),
        }
    }
}

impl Probe {
    pub(crate) fn http(path: &str) -> Result<Self, String> {
        let path = path.trim();
        if path.starts_with('/') && path.parse::<http::uri::PathAndQuery>().is_ok() {
            return Ok(Self::Http(path.to_owned()));
        }
        Err(format!(
            "{path:?} is not a path on the instance: write it like \"/health\""
        ))
    }
}

pub(crate) fn check_period(name: &str, period: Duration) -> Result<(), String> {
    if (MIN_PERIOD..=MAX_PERIOD).contains(&period) {
        return Ok(());
    }
    Err(format!("`{name}` must be between 50ms and 30 days"))
}
