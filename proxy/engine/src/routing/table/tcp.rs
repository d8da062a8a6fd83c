//! The table's TCP routes: which one a connection takes, and whether HTTPS takes it instead.
//!
//! Routes with no rule win by the most specific server name. Traefik's routers win by priority, and
//! those for TLS get other connections than the plain ones do.

use std::sync::Arc;

use tagway_config::Ranked;

use super::paths::Map;
use super::{Table, entries_for_host};
use crate::routing::ambiguous_path::is_guarded;
use crate::routing::scope::singles_out_host;
use crate::routing::{Match, Request, Route, RouteKey, dialects};

/// One listener's TCP routes.
#[derive(Debug, Clone, Default)]
pub(super) struct TcpRoutes {
    /// The routes for each host suffix, in order of precedence.
    by_host: Map<Vec<Arc<Route>>>,
    /// How many of the routes are Traefik's routers for TLS.
    tls_routers: usize,
}

impl TcpRoutes {
    pub fn lookup(&self, request: &Request<'_>) -> Option<Match<'_>> {
        let candidates = || entries_for_host(&self.by_host, request.host);
        let native = candidates().flatten().find(|route| rule(route).is_none());
        let is_met = |route: &&Arc<Route>| rule(route).is_some_and(|it| self.is_met(it, request));
        let router = candidates()
            .filter_map(|routes| routes.iter().find(is_met))
            .min_by(|a, b| a.key.precedence().cmp(&b.key.precedence()));
        // The first pick wins a tie, and a route for a whole port must not hide a router's rule.
        let picks = if native.is_some_and(|route| is_catch_all(route)) {
            [router, native]
        } else {
            [native, router]
        };
        dialects::choose(picks.into_iter().flatten(), request)
    }

    /// As in Traefik, a plain router gets TLS connections only if no router is for TLS.
    fn is_met(&self, ranked: &Ranked, request: &Request<'_>) -> bool {
        (self.tls_routers == 0 || ranked.router.needs_tls == request.https)
            && request.meets_ranked(ranked)
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_host.values().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.by_host.is_empty()
    }

    /// Replaces the route at `key`, or removes it if `route` is `None`.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) {
        let host = key.matcher.host.suffix();
        let mut routes = self.by_host.remove(host).unwrap_or_default();
        let before = routes.len();
        routes.retain(|old| old.key != *key);
        routes.extend(route.map(Arc::new));
        routes.sort_by(|a, b| a.key.precedence().cmp(&b.key.precedence()));
        if key.matcher.ranked.iter().any(|it| it.router.needs_tls) {
            self.tls_routers = self.tls_routers + routes.len() - before;
        }
        if !routes.is_empty() {
            self.by_host.insert(host.into(), routes);
        }
    }
}

impl Table {
    /// Whether the listener has a TCP route, or if it takes datagrams, a UDP route.
    pub fn has_tcp(&self, listener: &str) -> bool {
        self.tcp.contains_key(listener)
    }

    /// Whether the listener has one of Traefik's TCP routers for TLS.
    pub fn has_tls_routers(&self, listener: &str) -> bool {
        self.tcp.get(listener).is_some_and(|it| it.tls_routers > 0)
    }

    /// Whether the choice between the listener's TCP routes depends on the TLS ClientHello.
    pub fn needs_client_hello(&self, listener: &str) -> bool {
        self.tcp.get(listener).is_some_and(|routes| {
            routes.tls_routers > 0 || routes.by_host.keys().any(|host| !host.is_empty())
        })
    }

    pub fn has_http(&self, listener: &str) -> bool {
        self.routes()
            .any(|route| route.key.matcher.is_http() && *route.key.listener == *listener)
    }

    /// Whether a connection to a TLS listener goes to a TCP route, and not to HTTPS. Returns `None`
    /// if no route of either kind covers it.
    pub fn prefers_tcp(&self, connection: &Request<'_>) -> Option<bool> {
        let Request { listener, host, .. } = *connection;
        let mut http = entries_for_host(&self.hosts, host)
            .chain(entries_for_host(&self.ranked, host))
            .flat_map(|paths| paths.routes())
            .filter(|route| *route.key.listener == *listener);
        let Some(tcp) = self.find(connection) else {
            return http.next().map(|_| false);
        };
        if rule(tcp).is_some_and(|ranked| !ranked.router.needs_tls) {
            return Some(!connection.https || !self.has_http(listener));
        }
        Some(!http.any(|http| outranks(http, tcp, host) || keeps_guard(http, tcp, host)))
    }
}

fn rule(route: &Route) -> Option<&Ranked> {
    route.key.matcher.ranked.as_deref()
}

fn is_catch_all(route: &Route) -> bool {
    route.key.matcher.host.suffix().is_empty() && rule(route).is_none_or(Ranked::is_catch_all)
}

/// Whether an HTTP route takes a TLS connection for `host` from a TCP route. Between Traefik's
/// routers, a `Host` matcher always does. Otherwise it must name the host at least as closely.
fn outranks(http: &Route, tcp: &Route, host: &str) -> bool {
    if let (Some(ranked), Some(_)) = (rule(http), rule(tcp))
        && !ranked.router.server_names.is_empty()
    {
        return ranked.router.names(host);
    }
    match http.key.matcher.host.suffix() {
        "" => is_catch_all(tcp),
        suffix => suffix.len() >= tcp.key.matcher.host.suffix().len(),
    }
}

/// Whether `tcp` is an unguarded wildcard that would take `host` from another dialect's guarded
/// HTTP route. This needs its own check, because a route that names its hosts by a pattern is
/// indexed under a broader suffix.
fn keeps_guard(http: &Route, tcp: &Route, host: &str) -> bool {
    let wildcard = &tcp.key.matcher.host;
    let dialect = tcp.targets.first().and_then(|target| target.spec.dialect());
    !wildcard.is_exact()
        && !is_guarded(tcp)
        && http.key.dialect() != dialect
        && is_guarded(http)
        && rule(http).is_some_and(|it| singles_out_host(&it.rule, host, wildcard.suffix()))
}
