//! The route model, which tags, `[[route]]` tables and color routes all compile to.
//!
//! A [`RouteSpec`] has a matcher, filters, an action and forwarding settings. It names no
//! instances: the control plane combines the specs of all instances into the routing table.

mod built_in;
mod literals;
mod matcher;
mod options;
mod protocol;
mod rule;
mod sharing;
mod tcp;
mod tls;
mod udp;
mod upstream;

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, StatusCode};

pub use built_in::BuiltIn;
pub(crate) use literals::Literals;
pub use matcher::{Condition, HostPattern, MAX_PATH_SEGMENTS, Matcher};
pub(crate) use options::{OPTIONS, is_option, looks_like_guard};
pub use protocol::Protocol;
pub use rule::{Ranked, RouterFacts, Rule, Text};
pub use sharing::{HealthRule, Sharing, Weight};
pub use tcp::ProxyProtocol;
pub(crate) use tcp::port_of;
pub use upstream::{HealthCheck, ServersTransport, ServiceMirror};

use crate::dialect::FABIO_GROUP_PREFIX;
use crate::{Address, Dialect, FilterRef, PoolRef, Role};

/// A route, as an instance or the config file declares it.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct RouteSpec {
    /// The text that declared the route, for operators.
    pub origin: String,
    pub matcher: Matcher,
    /// The listeners that serve the route. An empty list means the default listeners.
    pub listeners: Vec<String>,
    /// The pool or role that gets all requests. `None` follows the service's policy.
    pub pool: Option<PoolRef>,
    /// The only datacenter whose instances serve the route.
    pub datacenter: Option<String>,
    /// The `[acme.resolver.NAME]` that orders the certificate for the host.
    pub cert_resolver: Option<String>,
    /// The names of each certificate that a Traefik router's `tls.domains` orders.
    pub tls_domains: Arc<[Vec<String>]>,
    /// The filters, in the order in which they run.
    pub filters: Vec<FilterRef>,
    pub action: Action,
    pub forwarding: Forwarding,
    /// Whether to respond 502 as nginx does, in place of 503, when there is no instance.
    pub bad_gateway_when_empty: bool,
    /// How another proxy would share the traffic. `None` for a native route, which shares it by
    /// pools.
    pub sharing: Option<Sharing>,
    /// The health check of the Traefik service that the route leads to.
    pub health_check: Option<Arc<HealthCheck>>,
    /// Whether the router or the service is in Traefik's files, so that a reload may remove it.
    pub is_from_files: bool,
    pub(crate) built_in: Option<BuiltIn>,
}

/// The way in which a route handles its requests.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Action {
    /// Forwards the request to an instance.
    #[default]
    Forward,
    /// Sends a local reply with this status.
    Respond(StatusCode),
    /// Redirects to this location, which may hold `$host` and `$path`.
    Redirect(StatusCode, String),
    /// Refuses every request. A route is shut when it has an error and a guard, since dropping it
    /// would hand its requests to a broader route.
    Shut,
}

/// How a request is forwarded. These settings come from the instance that was picked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forwarding {
    /// The prefix to remove from the path. It has no trailing slash, and is empty for none.
    pub strip: String,
    /// The prefix to add after stripping, in the same form.
    pub prepend: String,
    /// The `Host` to send in place of the client's.
    pub host: Option<HeaderValue>,
    /// Whether the instance gets its own address as `Host`.
    pub own_host: bool,
    /// The port to connect to, in place of the one that the instance registered.
    pub port: Option<u16>,
    /// The address to connect to, in place of the one that the instance registered.
    pub address: Option<Address>,
    /// The path of the server's URL. It goes before the request's path, after all other edits.
    pub base_path: String,
    pub transport: Option<Arc<ServersTransport>>,
    pub mirrors: Vec<ServiceMirror>,
    /// Whether tagway speaks TLS to the instance on a TCP route.
    pub starts_tls: bool,
    /// Whether the instance is reached by mutual TLS in Consul Connect's mesh, and in no other way.
    pub connect: bool,
    /// Whether tagway terminates TLS on a TCP route.
    pub ends_tls: bool,
    /// How long to wait for data from the instance, in place of the global `timeout`. On a UDP
    /// route, how long a flow may be idle.
    pub timeout: Option<Duration>,
    pub protocol: Protocol,
    /// Whether the instance takes datagrams. `protocol` is then [`Protocol::Tcp`], which stands for
    /// any bytes.
    pub udp: bool,
    /// Whether the instance's certificate goes unverified, as with `tls-verify=false`.
    pub trust_any_certificate: bool,
    /// The PROXY header to send on a TCP route.
    pub proxy_protocol: Option<ProxyProtocol>,
    /// Whether the instance gets a `Forwarded` header, as it does from Fabio.
    pub sends_forwarded: bool,
    /// Whether a redirect's `$path` stays empty when `strip` takes all of it. Otherwise it is `/`.
    pub keeps_empty_path: bool,
}

impl RouteSpec {
    /// The listeners that serve the route, or `default` if it names none.
    pub fn listeners_or<'a>(&'a self, default: &'a [String]) -> &'a [String] {
        if self.listeners.is_empty() {
            default
        } else {
            &self.listeners
        }
    }

    /// The dialect that declared the route. `None` for tagway's own tags and for the config file.
    pub fn dialect(&self) -> Option<Dialect> {
        if self.sharing.as_ref()?.group.starts_with(FABIO_GROUP_PREFIX) {
            Some(Dialect::Fabio)
        } else {
            Some(Dialect::Traefik)
        }
    }

    /// Whether the route has a guard, is shut or asks for the mesh, so that it must not be dropped.
    pub(crate) fn is_guarded(&self) -> bool {
        self.action == Action::Shut
            || self.forwarding.connect
            || self.filters.iter().any(FilterRef::is_guard)
    }

    /// Builds the routes of `--color-routes`: `/<service>/`, `/last-<service>/` and
    /// `/stage-<service>/`.
    pub(crate) fn color_routes(service: &str) -> Result<Vec<Self>, String> {
        let route = |role: Role| {
            let path = match role {
                Role::Live => format!("/{service}"),
                _ => format!("/{}-{service}", role.name()),
            };
            let matcher = Matcher::parse(&path)?;
            Ok(Self {
                origin: "--color-routes".into(),
                forwarding: Forwarding {
                    strip: matcher.path.clone(),
                    ..Forwarding::default()
                },
                matcher,
                pool: Some(PoolRef::Role(role)),
                bad_gateway_when_empty: true,
                ..Self::default()
            })
        };
        Role::ALL.into_iter().map(route).collect()
    }
}
