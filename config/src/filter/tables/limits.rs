//! The tables of the filters that admit clients by address or host, and of those that set limits.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{FilterTable, header_list, status, texts};
use crate::file::schema::Size;
use crate::file::values::{DurationValue, List, duration, size, timeout};
use crate::filter::seconds;
use crate::{ClientKey, FilterDefinition, FilterSpec, Networks, Rate};

fn client_key<'de, D: Deserializer<'de>>(from: D) -> Result<ClientKey, D::Error> {
    ClientKey::parse(&String::deserialize(from)?).map_err(D::Error::custom)
}

fn by_client() -> ClientKey {
    ClientKey::Address
}

/// Allows only clients in these networks.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Allow {
    /// The networks, such as `10.0.0.0/8`.
    networks: Networks,
    /// The address to check: `client`, `peer`, `forwarded:N` or `forwarded-except:NETWORKS`.
    #[serde(default = "by_client", deserialize_with = "client_key")]
    #[schemars(with = "String")]
    by: ClientKey,
    /// The status of a refusal. The default is 403.
    #[serde(default, deserialize_with = "status")]
    #[schemars(with = "Option<u16>")]
    status: Option<StatusCode>,
    /// Whether the peer and every address in `X-Forwarded-For` must be in the networks.
    #[serde(default)]
    every_hop: bool,
}

impl FilterTable for Allow {
    fn compile(self) -> Result<FilterDefinition, String> {
        let networks = self.networks;
        if matches!(self.by, ClientKey::Header(_) | ClientKey::Host) {
            return Err("in an allow filter, `by` must choose an address".into());
        }
        let is_plain = self.by == ClientKey::Address && self.status.is_none();
        let spec = if is_plain && self.every_hop {
            let allow = true;
            FilterSpec::EveryHop { networks, allow }
        } else if is_plain {
            FilterSpec::Allow { networks }
        } else if self.every_hop {
            return Err("`every_hop` cannot be combined with `by` or `status`".into());
        } else {
            FilterSpec::AllowBy {
                key: self.by,
                networks,
                refusal: self.status.unwrap_or(StatusCode::FORBIDDEN),
            }
        };
        Ok(spec.into())
    }
}

/// Denies clients in these networks.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Deny {
    /// The networks, such as `10.0.0.0/8`.
    networks: Networks,
    /// Whether the peer and every address in `X-Forwarded-For` are checked too.
    #[serde(default)]
    every_hop: bool,
}

impl FilterTable for Deny {
    fn compile(self) -> Result<FilterDefinition, String> {
        let networks = self.networks;
        if self.every_hop {
            let allow = false;
            return Ok(FilterSpec::EveryHop { networks, allow }.into());
        }
        Ok(FilterSpec::Deny { networks }.into())
    }
}

/// Allows only requests for these hosts.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AllowHosts {
    /// The hosts, each with its port if requests name one.
    #[serde(deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    hosts: Vec<String>,
    /// The headers that name the host in place of `Host`.
    #[serde(default, deserialize_with = "texts")]
    #[schemars(with = "List<String>")]
    host_headers: Vec<String>,
    /// The status of a refusal. The default is 403.
    #[serde(default, deserialize_with = "status")]
    #[schemars(with = "Option<u16>")]
    status: Option<StatusCode>,
}

impl FilterTable for AllowHosts {
    fn compile(self) -> Result<FilterDefinition, String> {
        if self.hosts.is_empty() {
            return Err("`hosts` must list at least one host".into());
        }
        let spec = FilterSpec::AllowHosts {
            hosts: self.hosts,
            claims: header_list(&self.host_headers)?,
            refusal: self.status.unwrap_or(StatusCode::FORBIDDEN),
        };
        Ok(spec.into())
    }
}

/// Limits the rate of each client's requests.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    /// The number of requests allowed in each period.
    requests: NonZeroU32,
    /// The length of the period.
    #[serde(default = "seconds::<1>", deserialize_with = "timeout")]
    #[schemars(with = "DurationValue")]
    per: Duration,
    /// The number of requests allowed at once. The default is `requests`.
    burst: Option<NonZeroU32>,
    /// What to count by: `client`, `peer`, `host`, `header:NAME`, `forwarded:N` or `forwarded-except:NETWORKS`.
    #[serde(default = "by_client", deserialize_with = "client_key")]
    #[schemars(with = "String")]
    by: ClientKey,
    /// How long a request that comes too early may be delayed instead of refused.
    #[serde(default, deserialize_with = "duration")]
    #[schemars(with = "DurationValue")]
    max_wait: Duration,
}

impl FilterTable for RateLimit {
    fn compile(self) -> Result<FilterDefinition, String> {
        let spec = if self.by == ClientKey::Address && self.max_wait.is_zero() {
            FilterSpec::RateLimit {
                requests: self.requests,
                per: self.per,
                burst: self.burst,
            }
        } else {
            FilterSpec::Rate(Rate {
                key: self.by,
                interval: self.per / self.requests.get(),
                burst: self.burst.unwrap_or(self.requests),
                patience: self.max_wait,
            })
        };
        Ok(spec.into())
    }
}

/// Limits the requests that each client has in flight, or its connections on a TCP route.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct InFlightLimit {
    /// The number allowed at once.
    limit: NonZeroU64,
    /// What to count by: `client`, `peer`, `host`, `header:NAME`, `forwarded:N` or `forwarded-except:NETWORKS`.
    #[serde(default = "by_client", deserialize_with = "client_key")]
    #[schemars(with = "String")]
    by: ClientKey,
}

impl FilterTable for InFlightLimit {
    fn compile(self) -> Result<FilterDefinition, String> {
        let (key, limit) = (self.by, self.limit.get());
        Ok(FilterSpec::InFlight { key, limit }.into())
    }
}

/// Limits the size of a request's body.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BodyLimit {
    /// The largest body allowed.
    #[serde(deserialize_with = "size")]
    #[schemars(with = "Size")]
    size: u64,
}

impl FilterTable for BodyLimit {
    fn compile(self) -> Result<FilterDefinition, String> {
        Ok(FilterSpec::BodyLimit(self.size).into())
    }
}
