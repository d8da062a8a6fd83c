//! The validated configuration: flags, variables and the file, merged.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::words::unknown;
use crate::{
    AccessLogFormat, AcmeSettings, Colors, Dialect, FabioSettings, FilterRef, FilterSpec, Limits,
    LogFormat, LogSettings, Matcher, Networks, Percent, Registration, RouteSpec, TlsSettings,
    TraefikSettings, UpstreamSettings, check_name,
};

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    pub startup: StartupSettings,
    pub routing: RoutingSettings,
    pub traffic: TrafficSettings,
    pub limits: Limits,
    pub tls: TlsSettings,
    pub acme: Option<AcmeSettings>,
    pub upstream: UpstreamSettings,
    pub filters: BTreeMap<String, FilterSpec>,
    /// By listener. They run before a route's own.
    pub listener_filters: BTreeMap<String, Vec<FilterRef>>,
    /// By listener, the networks whose connections begin with a PROXY header.
    pub proxy_protocol: BTreeMap<String, Networks>,
    /// A URL, which may hold a token.
    pub rollout_webhook: Option<Secret>,
    pub admin_token: Option<Secret>,
    pub admin_read_token: Option<Secret>,
    /// The `[[service]]` tables: service, instance id and definition.
    pub instances: Vec<(String, String, Registration)>,
    /// What is valid, but is unlikely to be meant.
    pub warnings: Vec<String>,
}

/// Settings that only a restart changes.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct StartupSettings {
    pub listeners: Vec<Listener>,
    pub admin: SocketAddr,
    pub consul: Switch,
    pub consul_connections: usize,
    /// Which of an instance's tagged addresses in Consul to connect to.
    pub consul_tagged_address: Option<String>,
    pub nomad: Switch,
    /// Empty for the one that `NOMAD_NAMESPACE` gives. `*` stands for all.
    pub nomad_namespaces: Vec<String>,
    /// The local datacenter, if it was named.
    pub datacenter: Option<String>,
    /// Where Nomad runs tagway itself. Nomad's datacenters need not have the names of Consul's.
    pub nomad_datacenter: Option<String>,
    /// Other datacenters, in the order in which they are used.
    pub failover: Vec<String>,
    pub kv_prefix: String,
    /// Where private keys are stored. It ends with a slash, and is never empty.
    pub secret_prefix: String,
    pub state_dir: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    /// Lets another process listen on the same ports.
    pub reuse_port: bool,
    /// The service name under which tagway registers itself in Consul.
    pub register_as: Option<String>,
    /// How long instances are held after vanishing from a catalog that cannot be trusted.
    pub hold_grace: Duration,
    pub log: LogSettings,
}

/// Settings that shape the routing table.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RoutingSettings {
    pub known: Vocabulary,
    /// Where a route with no `listener=` is served.
    pub default_listeners: Vec<String>,
    pub color_routes: bool,
    /// Whose tags are read beside tagway's own.
    pub dialects: Vec<Dialect>,
    pub fabio: FabioSettings,
    pub traefik: TraefikSettings,
    /// The folders that hold the files that tags may name. `None` allows any file.
    pub tag_file_dirs: Option<Vec<PathBuf>>,
    pub canary_percent: Percent,
    /// The `[[route]]` tables by service. Those that need no service are under the empty name.
    pub routes: BTreeMap<String, Vec<ConfigRoute>>,
    pub clashes: BTreeMap<Matcher, ClashRule>,
}

/// Settings read while serving a request.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TrafficSettings {
    pub trusted_proxies: Networks,
    pub pool_header_from: Networks,
    pub merge_slashes: bool,
    /// Whether listeners without TLS take HTTP/2 too.
    pub h2c: bool,
    /// Has no effect.
    pub fast_path: bool,
    pub timeout: Duration,
    pub shutdown_delay: Duration,
    pub drain_timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ConfigRoute {
    pub spec: RouteSpec,
    /// Against the route's other services.
    pub weight: f64,
}

/// Who gets a route that several services declare.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClashRule {
    Owner(String),
    Share,
}

/// The names that tags may refer to.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Vocabulary {
    pub colors: Colors,
    /// `None` accepts any name, for checking a tag away from its config.
    pub listeners: Option<Vec<String>>,
    /// Whether each filter is a guard. `None` accepts any name, as for listeners.
    pub filters: Option<BTreeMap<String, bool>>,
    /// The listeners again, with their kinds and ports.
    pub(crate) sockets: Vec<Listener>,
    pub(crate) private: BTreeSet<String>,
    /// The filters that need a request to work on.
    pub(crate) request_filters: BTreeSet<String>,
    pub(crate) acme: Option<AcmeSettings>,
}

impl Vocabulary {
    pub(crate) fn filter(&self, name: &str) -> Result<FilterRef, String> {
        let name = name.trim().to_ascii_lowercase();
        let is_guard = match &self.filters {
            Some(known) if known.is_empty() => {
                return Err(format!(
                    "the config file has no [filter.{}]",
                    name.escape_debug()
                ));
            }
            Some(known) => *known.get(&name).ok_or_else(|| {
                let known: Vec<_> = known.keys().map(String::as_str).collect();
                unknown("filter", &name, &known)
            })?,
            None => true,
        };
        Ok(FilterRef::Named {
            name: name.into(),
            is_guard,
        })
    }

    pub(crate) fn listener(&self, name: &str) -> Result<String, String> {
        let name = name.trim().to_ascii_lowercase();
        match &self.listeners {
            Some(known) if !known.contains(&name) => {
                let known: Vec<_> = known.iter().map(String::as_str).collect();
                Err(unknown("listener", &name, &known))
            }
            _ => Ok(name),
        }
    }
}

/// What flags and variables say. It beats the file.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Overrides {
    pub listen: Vec<Listener>,
    pub listen_tls: Option<Vec<Listener>>,
    pub listen_tcp: Option<Vec<Listener>>,
    pub cert_dir: Option<PathBuf>,
    pub admin: Option<SocketAddr>,
    pub admin_token: Option<Secret>,
    pub admin_read_token: Option<Secret>,
    pub rollout_webhook: Option<Secret>,
    pub consul: Option<Switch>,
    pub consul_tagged_address: Option<String>,
    pub nomad: Option<Switch>,
    pub nomad_namespaces: Vec<String>,
    pub datacenter: Option<String>,
    pub nomad_datacenter: Option<String>,
    pub failover: Vec<String>,
    pub kv_prefix: Option<String>,
    pub secret_prefix: Option<String>,
    pub color_routes: Option<bool>,
    pub tags: Vec<String>,
    pub state_dir: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    pub reuse_port: Option<bool>,
    pub fast_path: Option<bool>,
    pub register_as: Option<String>,
    pub shutdown_delay: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub log_format: Option<LogFormat>,
    pub access_log: Option<PathBuf>,
    pub access_log_format: Option<AccessLogFormat>,
}

/// `[NAME=]ADDR`. Loading the config names those that have no name.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub struct Listener {
    pub name: String,
    pub address: SocketAddr,
    pub tls: bool,
    /// It takes TCP routes only.
    pub tcp: bool,
}

impl Listener {
    /// The flag that declares a listener of this kind.
    pub fn flag(&self) -> &'static str {
        match (self.tls, self.tcp) {
            (true, _) => "--listen-tls",
            (_, true) => "--listen-tcp",
            _ => "--listen",
        }
    }

    /// Reads `IP:PORT`, `localhost:PORT`, or `:PORT` for every interface.
    pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
        let text = text.trim();
        let address = match text.to_ascii_lowercase().rsplit_once(':') {
            Some(("", port)) => format!("{}:{port}", Ipv4Addr::UNSPECIFIED),
            Some(("localhost", port)) => format!("{}:{port}", Ipv4Addr::LOCALHOST),
            _ => text.to_owned(),
        };
        address.parse().map_err(|_| {
            format!("{text:?} is not an address to listen on: write IP:PORT, as in 0.0.0.0:8080")
        })
    }
}

impl FromStr for Listener {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, address) = text.split_once('=').unwrap_or(("", text));
        let name = name.trim().to_ascii_lowercase();
        if !name.is_empty() {
            check_name(&name)?;
        }
        let address = Self::parse_address(address)?;
        Ok(Self {
            name,
            address,
            tls: false,
            tcp: false,
        })
    }
}

impl TryFrom<String> for Listener {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// A source: off, on at the address that its usual variables give, or on at a URL.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Switch {
    Off,
    On(Option<String>),
}

impl From<&str> for Switch {
    fn from(text: &str) -> Self {
        match text.trim().to_ascii_lowercase().as_str() {
            "false" | "off" | "no" | "0" => Self::Off,
            "" | "true" | "on" | "yes" | "1" => Self::On(None),
            _ => Self::On(Some(text.trim().to_owned())),
        }
    }
}

impl TryFrom<toml::Value> for Switch {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        match value {
            toml::Value::Boolean(on) => Ok(if on { Self::On(None) } else { Self::Off }),
            toml::Value::String(text) => Ok(text.as_str().into()),
            _ => Err("expected true, false or a URL in quotes"),
        }
    }
}

/// Text that must stay out of logs and replies.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Secret(String);

impl Secret {
    /// `None` for blank text, which must never pass as a token.
    pub fn new(text: &str) -> Option<Self> {
        Some(Self(text.trim().to_owned())).filter(|secret| !secret.0.is_empty())
    }

    pub fn reveal(&self) -> &str {
        &self.0
    }
}

/// By way of `Value`, since serde's own type error would quote the secret.
impl TryFrom<toml::Value> for Secret {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        value
            .as_str()
            .and_then(Self::new)
            .ok_or("expected text in quotes, not empty")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
