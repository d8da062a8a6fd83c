//! The one route model. Tags, the config file and color routes all compile to it.

mod literals;
mod matcher;
mod options;
mod protocol;
mod rule;
mod sharing;
mod tcp;

use std::time::Duration;

use http::{HeaderValue, StatusCode};

pub(crate) use literals::Literals;
pub use matcher::{Condition, HostPattern, MAX_PATH_SEGMENTS, Matcher};
pub(crate) use options::{OPTIONS, is_option, looks_like_guard};
pub use protocol::Protocol;
pub use rule::{Ranked, Rule, Text};
pub use sharing::{HealthRule, Sharing, Weight};
pub use tcp::ProxyProtocol;
pub(crate) use tcp::port_of;

use crate::dialect::FABIO_GROUP_PREFIX;
use crate::{Dialect, FilterRef, PoolRef, Role};

#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct RouteSpec {
    /// The text that declared the route, for operators.
    pub origin: String,
    pub matcher: Matcher,
    /// Empty for the default listeners.
    pub listeners: Vec<String>,
    pub pool: Option<PoolRef>,
    /// Only instances there serve the route.
    pub datacenter: Option<String>,
    /// In the order in which they run.
    pub filters: Vec<FilterRef>,
    pub action: Action,
    pub forwarding: Forwarding,
    /// With nothing to send to, answer 502 as nginx does, in place of 503.
    pub bad_gateway_when_empty: bool,
    /// `None` for tagway's own way, by pools.
    pub sharing: Option<Sharing>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Forward,
    Respond(StatusCode),
    /// The location may hold `$host` and `$path`.
    Redirect(StatusCode, String),
    /// The route has a guard that cannot be understood, so nobody passes.
    Shut,
}

/// How a request is passed on. This follows the instance that was picked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forwarding {
    /// Path prefixes with no trailing slash; empty for none.
    pub strip: String,
    pub prepend: String,
    pub host: Option<HeaderValue>,
    /// The instance gets its own address as `Host`.
    pub own_host: bool,
    /// In place of the one that the instance registered.
    pub port: Option<u16>,
    /// On a TCP route, tagway ends TLS itself.
    pub ends_tls: bool,
    pub timeout: Option<Duration>,
    pub protocol: Protocol,
    /// `tls-verify=false`
    pub trust_any_certificate: bool,
    pub proxy_protocol: Option<ProxyProtocol>,
}

impl RouteSpec {
    /// The listeners that serve the route.
    pub fn listeners_or<'a>(&'a self, default: &'a [String]) -> &'a [String] {
        if self.listeners.is_empty() {
            default
        } else {
            &self.listeners
        }
    }

    /// Whose tags declared the route. `None` for tagway's own, and for the config file.
    pub fn dialect(&self) -> Option<Dialect> {
        if self.sharing.as_ref()?.group.starts_with(FABIO_GROUP_PREFIX) {
            Some(Dialect::Fabio)
        } else {
            Some(Dialect::Traefik)
        }
    }

    /// Whether the route keeps anyone out, so that it must not be dropped.
    pub(crate) fn is_guarded(&self) -> bool {
        self.action == Action::Shut || self.filters.iter().any(FilterRef::is_guard)
    }

    /// `/<service>/`, `/last-<service>/` and `/stage-<service>/`.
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
