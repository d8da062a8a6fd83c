//! The validated configuration, merged from flags, environment variables and the config file.
//!
//! The `file` module builds a [`Config`]. Its settings are grouped by when they are read: at
//! startup, when the routing table is built, or for each request.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::Deserialize;

use crate::text::unknown_name_error;
use crate::{
    AccessLogFormat, AcmeSettings, Colors, Dialect, ErrorPages, FabioSettings, FilterDefinition,
    FilterRef, FilterSpec, Limits, LogFormat, LogSettings, Matcher, NamedToken, Networks, Percent,
    Registration, RouteSpec, TlsSettings, TraefikSettings, UpstreamSettings, check_name,
};

/// The whole configuration. [`Config::load`] builds it at startup and at each reload.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    pub startup: StartupSettings,
    pub routing: RoutingSettings,
    pub traffic: TrafficSettings,
    pub limits: Limits,
    pub tls: TlsSettings,
    pub acme: Option<AcmeSettings>,
    pub vault: Option<crate::VaultSettings>,
    pub upstream: UpstreamSettings,
    pub error_pages: ErrorPages,
    /// The `[filter.NAME]` tables, by name in lower case.
    pub filter_definitions: BTreeMap<String, FilterDefinition>,
    /// Those of `filter_definitions` that are of a kind that [`FilterSpec`] has.
    pub filters: BTreeMap<String, FilterSpec>,
    /// The filters of each listener. They run before a route's own.
    pub listener_filters: BTreeMap<String, Vec<FilterRef>>,
    /// For each listener, the networks whose connections begin with a PROXY header.
    pub proxy_protocol: BTreeMap<String, Networks>,
    /// The URL that is told of rollouts. It is a secret, since it may hold a token.
    pub rollout_webhook: Option<Secret>,
    /// The token for reads and writes through the admin API.
    pub admin_token: Option<Secret>,
    /// The token for reads only.
    pub admin_read_token: Option<Secret>,
    /// The `[[token]]` tables.
    pub tokens: Vec<NamedToken>,
    /// The `[[service]]` tables of fixed instances: service, instance id and definition.
    pub instances: Vec<(String, String, Registration)>,
    /// The `[[service]]` tables that have `srv`.
    pub srv_services: Vec<crate::SrvService>,
    /// Messages about settings that are valid, but probably not intended.
    pub warnings: Vec<String>,
    /// The keys of Traefik's and Fabio's files that have no equivalent or work differently.
    pub findings: Vec<crate::Finding>,
    /// The files that `--traefik-config` and `--fabio-config` name.
    pub foreign_files: Vec<(Dialect, PathBuf)>,
}

/// Settings that only a restart changes.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct StartupSettings {
    pub listeners: Vec<Listener>,
    /// Whether each TLS listener also serves HTTP/3, on the same port of UDP.
    pub http3: bool,
    /// The address of the admin API.
    pub admin: SocketAddr,
    pub consul: Switch,
    /// The maximum number of connections to Consul.
    pub consul_connections: usize,
    /// Which of an instance's tagged addresses in Consul to connect to.
    pub consul_tagged_address: Option<String>,
    pub consul_api: crate::ApiSettings,
    pub nomad: Switch,
    pub nomad_api: crate::ApiSettings,
    /// The Nomad namespaces to read, or `*` for all. An empty list uses `NOMAD_NAMESPACE`.
    pub nomad_namespaces: Vec<String>,
    /// The local datacenter, if it was named.
    pub datacenter: Option<String>,
    /// The Nomad datacenter that runs tagway itself. Nomad's datacenters need not have the names of
    /// Consul's.
    pub nomad_datacenter: Option<String>,
    /// Other datacenters, in the order in which they are used.
    pub failover: Vec<String>,
    /// The prefix under which traffic policy is stored.
    pub kv_prefix: String,
    /// The prefix under which private keys are stored. It ends with a slash, and is never empty.
    pub secret_prefix: String,
    pub state_dir: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    /// Lets another process listen on the same ports.
    pub reuse_port: bool,
    /// The service name under which tagway registers itself in Consul.
    pub register_as: Option<String>,
    /// tagway's name in Consul Connect's mesh. `None` if it is no member.
    pub connect: Option<String>,
    /// How long instances are held after vanishing from a catalog that cannot be trusted.
    pub hold_grace: Duration,
    pub log: LogSettings,
    /// The URL of the collector that gets spans. It is a secret, since it may hold a password.
    pub otlp_endpoint: Option<Secret>,
}

/// Settings that shape the routing table.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RoutingSettings {
    /// The colors, listeners and filters that tags may name.
    pub known: Vocabulary,
    /// The listeners that serve a route with no `listener=`.
    pub default_listeners: Vec<String>,
    /// Whether services tagged `http` get a route for each role.
    pub color_routes: bool,
    /// The dialects whose tags are read beside tagway's own.
    pub dialects: Vec<Dialect>,
    pub fabio: FabioSettings,
    pub traefik: TraefikSettings,
    /// The folders that hold the files that tags may name. `None` allows any file.
    pub tag_file_dirs: Option<Vec<PathBuf>>,
    /// The canaries' share of traffic, unless a tag sets it.
    pub canary_percent: Percent,
    /// Whether the config sets `canary_percent`. Only then does it replace the shares that Fabio or
    /// Traefik would give.
    pub has_canary_percent: bool,
    /// The `[[route]]` tables by service. Routes that need no service are under the empty name.
    pub routes: BTreeMap<String, Vec<ConfigRoute>>,
    /// The `[[clash]]` tables.
    pub clashes: BTreeMap<Matcher, ClashRule>,
}

/// Settings read while serving a request.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TrafficSettings {
    /// The networks whose forwarding headers are trusted.
    pub trusted_proxies: Networks,
    /// The networks whose clients may send `Tagway-Pool`.
    pub pool_header_from: Networks,
    pub merge_slashes: bool,
    /// Whether listeners without TLS take HTTP/2 too.
    pub h2c: bool,
    /// The port that `Alt-Svc` names for HTTP/3, in place of the listener's own.
    pub http3_port: Option<NonZeroU16>,
    /// This setting is accepted, but has no effect.
    pub fast_path: bool,
    /// How long to wait for data from an instance, unless the route sets a timeout.
    pub timeout: Duration,
    /// How long to keep accepting connections after a stop signal.
    pub shutdown_delay: Duration,
    /// How long requests in flight get to finish at shutdown.
    pub drain_timeout: Duration,
}

/// One service's part in a `[[route]]` table.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ConfigRoute {
    pub spec: RouteSpec,
    /// The service's weight, relative to the route's other services.
    pub weight: f64,
}

/// The rule for a route that several services declare.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClashRule {
    /// This service gets the route.
    Owner(String),
    /// The services share the route equally.
    Share,
}

/// The names that tags may refer to.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Vocabulary {
    pub colors: Colors,
    /// The names of the listeners. `None` accepts any name, for checking a tag without its config.
    pub listeners: Option<Vec<String>>,
    /// The names of the filters, and whether each is a guard. `None` accepts any name.
    pub filters: Option<BTreeMap<String, bool>>,
    /// The full listeners, with their kinds and ports.
    pub(crate) sockets: Vec<Listener>,
    /// The listeners that serve only the routes that name them.
    pub(crate) private: BTreeSet<String>,
    /// The filters that need an HTTP request, and so cannot go on a TCP route.
    pub(crate) request_filters: BTreeSet<String>,
    /// The members of each chain, none of which is a chain itself.
    pub(crate) chains: BTreeMap<String, Vec<String>>,
    /// The filters that admit only known clients.
    pub(crate) access_filters: BTreeSet<String>,
    pub(crate) acme: Option<AcmeSettings>,
    pub(crate) tls_options: BTreeMap<String, std::sync::Arc<crate::TlsOptions>>,
}

impl Vocabulary {
    /// The filters that run for a `[filter.NAME]` table: a chain's members, or else the filter itself.
    pub(crate) fn expand_filter(&self, name: &str) -> Result<Vec<FilterRef>, String> {
        match self.chains.get(&name.trim().to_ascii_lowercase()) {
            Some(members) => members.iter().map(|member| self.filter(member)).collect(),
            None => Ok(vec![self.filter(name)?]),
        }
    }

    /// Resolves the name of a `[filter.NAME]` table. A route needs [`Self::expand_filter`] instead.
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
                unknown_name_error("filter", &name, &known)
            })?,
            None => true,
        };
        Ok(FilterRef::Named {
            name: name.into(),
            is_guard,
        })
    }

    /// Checks a listener's name, and returns it in lower case.
    pub(crate) fn listener(&self, name: &str) -> Result<String, String> {
        let name = name.trim().to_ascii_lowercase();
        match &self.listeners {
            Some(known) if !known.contains(&name) => {
                let known: Vec<_> = known.iter().map(String::as_str).collect();
                Err(unknown_name_error("listener", &name, &known))
            }
            _ => Ok(name),
        }
    }
}

/// The settings given by flags and environment variables, which take precedence over the config
/// file. `None` or an empty list leaves a setting to the file.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Overrides {
    pub listen: Vec<Listener>,
    pub listen_tls: Option<Vec<Listener>>,
    pub listen_tcp: Option<Vec<Listener>>,
    pub listen_udp: Option<Vec<Listener>>,
    pub cert_dir: Option<PathBuf>,
    pub error_pages: Option<PathBuf>,
    pub admin: Option<SocketAddr>,
    pub admin_token: Option<Secret>,
    pub admin_read_token: Option<Secret>,
    pub rollout_webhook: Option<Secret>,
    pub consul: Option<Switch>,
    pub connect: Option<Switch>,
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
    pub traefik_config: Option<PathBuf>,
    pub fabio_config: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub threads: Option<NonZeroUsize>,
    pub reuse_port: Option<bool>,
    pub http3: Option<bool>,
    pub http3_port: Option<NonZeroU16>,
    pub fast_path: Option<bool>,
    pub register_as: Option<String>,
    pub shutdown_delay: Option<Duration>,
    pub drain_timeout: Option<Duration>,
    pub log_format: Option<LogFormat>,
    pub access_log: Option<PathBuf>,
    pub access_log_format: Option<AccessLogFormat>,
    pub otlp_endpoint: Option<Secret>,
}

/// A socket that accepts clients, written as `[NAME=]ADDR`. Loading the config gives a name to each
/// listener that has none.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
#[non_exhaustive]
pub struct Listener {
    pub name: String,
    pub address: SocketAddr,
    /// Whether the listener accepts TLS.
    pub tls: bool,
    /// Whether the listener serves only TCP routes.
    pub tcp: bool,
    /// Whether the listener takes datagrams, for UDP routes.
    pub udp: bool,
}

impl Listener {
    /// Whether the listener serves HTTP routes, with or without TLS.
    pub fn serves_http(&self) -> bool {
        !self.tcp && !self.udp
    }

    /// The flag that declares a listener of this kind.
    pub fn flag(&self) -> &'static str {
        if self.tls {
            "--listen-tls"
        } else if self.tcp {
            "--listen-tcp"
        } else if self.udp {
            "--listen-udp"
        } else {
            "--listen"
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
            udp: false,
        })
    }
}

impl TryFrom<String> for Listener {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Whether a source such as Consul is used, and at which address.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum Switch {
    Off,
    /// The source is at this URL, or with `None` at the address in its usual environment variables.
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

/// Text that must stay out of logs and responses. Its `Debug` form hides it.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Secret(String);

impl Secret {
    /// Trims `text` and wraps it. Returns `None` for blank text, which must never be accepted as a
    /// token.
    pub fn new(text: &str) -> Option<Self> {
        Some(Self(text.trim().to_owned())).filter(|secret| !secret.0.is_empty())
    }

    /// Returns the text. The caller must not log or show it.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

/// Converts through `Value`, since serde's own type error would quote the secret.
impl TryFrom<toml::Value> for Secret {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        value
            .as_str()
            .and_then(Self::new)
            .ok_or("write the value as text in quotes, and do not leave it empty")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}
