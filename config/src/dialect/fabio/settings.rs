//! The `[fabio]` table: how Fabio's tags are read, and the settings of Fabio's that tagway's other
//! keys cannot express.
//!
//! The doc comments on the fields are the descriptions in the JSON Schema.

use std::net::IpAddr;

use http::{HeaderName, HeaderValue, StatusCode};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::FabioKeys;
use crate::filter::header_name;

/// The `[fabio]` table.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FabioSettings {
    /// The prefix of route tags.
    #[serde(deserialize_with = "prefix")]
    pub prefix: String,
    /// Where route commands live in Consul KV. Empty reads none.
    kv_path: String,
    /// Route commands, one on each line. They run before those in Consul KV.
    routes: String,
    /// How paths are matched.
    pub(super) matcher: PathMatcher,
    /// The worst status with which a check in Consul counts as passed.
    pub check_status: CheckStatus,
    /// Whether all of an instance's checks must pass. Otherwise one is enough.
    pub all_checks: bool,
    /// Whether tagway listens on port 8080 if `listen` is empty.
    pub(crate) default_listener: bool,
    /// The listeners that serve `HOST/ proto=tcp`. The default is every public TLS listener.
    pub(super) sni_listeners: Vec<String>,
    /// The ports on which tagway ends TLS for `:PORT proto=tcp`.
    pub(super) tls_ports: Vec<u16>,
    /// The status of the reply to a request that no route matches.
    #[serde(deserialize_with = "status")]
    #[schemars(with = "Option<u16>", range(min = 200, max = 999))]
    pub no_route_status: Option<StatusCode>,
    /// The HTML of the reply to a request that no route matches.
    pub no_route_html: Option<String>,
    /// The address that `Forwarded` gives as `by`.
    pub local_ip: Option<IpAddr>,
    /// A request header that gets the client's address.
    #[serde(deserialize_with = "header")]
    #[schemars(with = "Option<String>")]
    pub client_ip_header: Option<HeaderName>,
    /// A request header that gets the request's id.
    #[serde(deserialize_with = "header")]
    #[schemars(with = "Option<String>")]
    pub request_id_header: Option<HeaderName>,
    /// A request header that is set if the request came by TLS, and removed if not.
    #[serde(deserialize_with = "header")]
    #[schemars(with = "Option<String>")]
    pub tls_header: Option<HeaderName>,
    /// The value of `tls_header`.
    #[serde(deserialize_with = "header_value")]
    #[schemars(with = "Option<String>")]
    pub tls_header_value: Option<HeaderValue>,
}

/// Fabio's ways to match a path.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum PathMatcher {
    Prefix,
    IPrefix,
    Glob,
}

/// The status of a check in Consul.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CheckStatus {
    Passing,
    Warning,
    Critical,
}

impl Default for FabioSettings {
    fn default() -> Self {
        Self {
            prefix: "urlprefix-".into(),
            kv_path: "fabio/config".into(),
            routes: String::new(),
            matcher: PathMatcher::Prefix,
            check_status: CheckStatus::Passing,
            all_checks: false,
            default_listener: true,
            sni_listeners: Vec::new(),
            tls_ports: Vec::new(),
            no_route_status: None,
            no_route_html: None,
            local_ip: None,
            client_ip_header: None,
            request_id_header: None,
            tls_header: None,
            tls_header_value: None,
        }
    }
}

impl FabioSettings {
    /// The prefix of the Consul KV keys that hold route commands. `None` if commands are off.
    pub fn kv_path(&self) -> Option<&str> {
        Some(self.kv_path.trim().trim_start_matches('/')).filter(|path| !path.is_empty())
    }

    /// The route commands in `routes`, under a key that names them in problems. Its `[` sorts
    /// before every lower-case key of Consul's.
    pub fn commands(&self) -> FabioKeys {
        if self.routes.trim().is_empty() {
            return FabioKeys::new();
        }
        [("[fabio] routes".to_owned(), self.routes.clone())].into()
    }
}

fn prefix<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
    match String::deserialize(from)?.trim() {
        "" => Err(D::Error::custom("an empty prefix makes every tag a route")),
        prefix => Ok(prefix.to_owned()),
    }
}

fn status<'de, D: Deserializer<'de>>(from: D) -> Result<Option<StatusCode>, D::Error> {
    match StatusCode::from_u16(u16::deserialize(from)?) {
        Ok(status) if !status.is_informational() => Ok(Some(status)),
        _ => Err(D::Error::custom("the status must be from 200 to 999")),
    }
}

fn header<'de, D: Deserializer<'de>>(from: D) -> Result<Option<HeaderName>, D::Error> {
    let name = header_name(&String::deserialize(from)?);
    name.map(Some).map_err(D::Error::custom)
}

fn header_value<'de, D: Deserializer<'de>>(from: D) -> Result<Option<HeaderValue>, D::Error> {
    let mut value = HeaderValue::from_str(String::deserialize(from)?.trim())
        .map_err(|_| D::Error::custom("the value cannot go in a header"))?;
    // An instance may take the value as proof that the request came through the proxy.
    value.set_sensitive(true);
    Ok(Some(value))
}
