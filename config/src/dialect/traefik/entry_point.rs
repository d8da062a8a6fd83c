//! The `[traefik.entry_points.NAME]` tables, which make the listener NAME act as an entry point.
//!
//! `entry_point_routes` applies them to routers. The engine reads the settings that concern
//! connections.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::TraefikSettings;
use crate::file::values::DurationValue;
use crate::{Config, Networks};

/// The entry point on which Traefik serves its own pages. It gets only the routers that name it.
pub(crate) const INTERNAL_ENTRY_POINT: &str = "traefik";

/// What a listener adds to the Traefik routers on it, and whom it trusts.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct EntryPoint {
    /// If any entry point has this, only those that have it get the routers that name none.
    pub(super) as_default: bool,
    /// The middlewares that run before each router's own.
    pub(super) middlewares: Vec<String>,
    /// The TLS settings of the routers that have none.
    pub(super) tls: Option<RouterTls>,
    /// Redirects requests to another scheme or port.
    pub(super) redirect: Option<Redirect>,
    /// Serve `/ping`.
    pub(super) ping: bool,
    /// Serve `/metrics`.
    pub(super) metrics: bool,
    /// Shuts every router, and says why.
    pub(super) shut: Option<String>,
    /// The networks whose forwarding headers are trusted, in place of the global `trusted_proxies`.
    trusted_proxies: Option<Networks>,
    /// The networks whose PROXY header is believed. A connection need not have one.
    pub proxy_protocol: Option<Networks>,
    /// The UDP port at which clients reach this listener's HTTP/3, unless `http3_port` is set.
    pub http3_port: Option<NonZeroU16>,
    /// The escapes, such as `%2F`, for which a path is refused.
    refused_escapes: Vec<String>,
    /// How long the flows of UDP routers may be idle. The default is 3s.
    pub(super) udp_timeout: Option<DurationValue>,
}

/// The TLS settings that an entry point gives its routers.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RouterTls {
    /// The name of the TLS options.
    pub options: String,
    /// Any name here has ACME order the routers' certificates.
    pub cert_resolver: String,
    /// The certificates to order, as in a router's `tls.domains`.
    pub domains: Vec<TlsDomain>,
}

/// The names of one certificate.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TlsDomain {
    /// The first name, which may be a wildcard.
    pub main: String,
    /// The other names.
    pub sans: Vec<String>,
}

/// An entry point's redirection.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Redirect {
    /// The scheme to redirect to.
    pub scheme: String,
    /// The port to redirect to. The default is that of the scheme.
    pub port: Option<NonZeroU16>,
    /// Whether the status is 301 or 308, and not 302 or 307.
    pub permanent: bool,
    /// Routers with a higher priority are served. By default none is.
    pub priority: i64,
    /// Leaves `/.well-known/acme-challenge/` to the routers.
    pub except_acme: bool,
}

impl Redirect {
    const DEFAULT_PRIORITY: i64 = i64::MAX - 1;
}

impl Default for Redirect {
    fn default() -> Self {
        Self {
            scheme: "https".into(),
            port: None,
            permanent: true,
            priority: Self::DEFAULT_PRIORITY,
            except_acme: false,
        }
    }
}

impl EntryPoint {
    /// Whether the redirection takes the requests of a router with this priority.
    pub fn redirects(&self, priority: i64) -> bool {
        let redirect = self.redirect.as_ref();
        redirect.is_some_and(|it| it.priority > priority)
    }

    /// Whether a path has one of the refused escapes.
    pub fn refuses(&self, path: &str) -> bool {
        self.refused_escapes.iter().any(|escape| {
            let mut triples = path.as_bytes().windows(3);
            triples.any(|triple| triple.eq_ignore_ascii_case(escape.as_bytes()))
        })
    }
}

impl TraefikSettings {
    /// Whether the listener gets the routers that name no entry point.
    pub(super) fn is_default_entry_point(&self, listener: &str) -> bool {
        let own = self.entry_points.get(listener);
        if self.entry_points.values().any(|it| it.as_default) {
            return own.is_some_and(|it| it.as_default);
        }
        own.is_none() || listener != INTERNAL_ENTRY_POINT
    }

    /// Narrows the default listeners of other dialects' routes to the default entry points that do
    /// not redirect, if there are any. Such a route would otherwise be served past the redirection.
    pub(crate) fn narrow_default_listeners(&self, listeners: &mut Vec<String>) {
        let serves = |name: &String| {
            let entry_point = self.entry_points.get(name);
            self.is_default_entry_point(name) && entry_point.is_none_or(|it| it.redirect.is_none())
        };
        if listeners.iter().any(serves) {
            listeners.retain(serves);
        }
    }

    /// Keeps the entry points that only `running` has. Their listeners stay open until a restart,
    /// and must not lose their middlewares meanwhile.
    pub fn keep_entry_points_of(&mut self, running: &Self) {
        for (name, entry_point) in &running.entry_points {
            let own = self.entry_points.entry(name.clone());
            own.or_insert_with(|| entry_point.clone());
        }
    }
}

impl Config {
    /// The listener's `[traefik.entry_points.NAME]` table.
    pub fn entry_point(&self, listener: &str) -> Option<&EntryPoint> {
        self.routing.traefik.entry_points.get(listener)
    }

    /// The networks whose forwarding headers are trusted on a listener.
    pub fn trusted_proxies_on(&self, listener: &str) -> &Networks {
        let entry_point = self.entry_point(listener);
        let own = entry_point.and_then(|it| it.trusted_proxies.as_ref());
        own.unwrap_or(&self.traffic.trusted_proxies)
    }
}

/// Reads the tables by their names in lower case, which is how listeners are named.
pub(super) fn by_listener<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<String, EntryPoint>, D::Error> {
    let written = BTreeMap::<String, EntryPoint>::deserialize(from)?.into_iter();
    Ok(written
        .map(|(name, table)| (name.trim().to_ascii_lowercase(), table))
        .collect())
}
