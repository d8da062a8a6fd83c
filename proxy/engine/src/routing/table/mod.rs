//! The routing table. Its maps are persistent: a copy is free, and a change copies one path.

mod paths;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use tagway_config::{Dialect, Matcher, upper_case_escapes};

use self::paths::{Map, Paths};
use super::evasion::is_guarded;
use super::scope::singles_out_host;
use super::{Match, Request, Route, RouteKey, dialects};

#[derive(Debug, Clone, Default)]
pub struct Table {
    /// By host suffix: `a.com`, `.a.com` for a wildcard, and the empty string for any host.
    hosts: Map<Arc<Paths>>,
    /// Likewise, the routes that go by priority.
    ranked: Map<Arc<Paths>>,
    /// The TCP routes, by listener and then by host suffix.
    tcp: Map<Map<Arc<Route>>>,
    /// How many routes keep someone out.
    guarded: usize,
    /// How many different matchers the HTTP routes have.
    matchers: usize,
}

impl Table {
    /// The route that `request` takes.
    pub fn find(&self, request: &Request<'_>) -> Option<&Arc<Route>> {
        Some(self.lookup(request)?.route)
    }

    /// Exact host, then longest wildcard, then no host; within a host, the longest path.
    #[inline]
    pub fn lookup(&self, request: &Request<'_>) -> Option<Match<'_>> {
        if request.tcp {
            let routes = self.tcp.get(request.listener)?;
            return of_host(routes, request.host).next().map(Match::of);
        }
        let path = upper_case_escapes(request.path);
        let native = self.find_native(request, &path);
        if self.ranked.is_empty() {
            return native.map(Match::of);
        }
        let ranked = self.find_ranked(request, &path);
        // Priorities mean nothing between dialects.
        dialects::choose(
            native.iter().chain(ranked.iter().flatten()).copied(),
            request,
        )
    }

    /// Whether `key` is the route that its own dialect picks for an HTTP request.
    pub(super) fn is_pick_of_its_dialect(&self, key: &RouteKey, request: &Request<'_>) -> bool {
        let path = upper_case_escapes(request.path);
        let ranked = self.find_ranked(request, &path).into_iter().flatten();
        let mut picks = ranked.chain(self.find_native(request, &path));
        picks.any(|pick| pick.key == *key)
    }

    #[inline]
    fn find_native(&self, request: &Request<'_>, path: &str) -> Option<&Arc<Route>> {
        let ends_a_segment = |rest: &str| rest.is_empty() || rest.starts_with('/');
        of_host(&self.hosts, request.host).find_map(|paths| {
            paths
                .along(path, ends_a_segment)
                .find_map(|routes| first_fit(routes, request))
        })
    }

    /// Each dialect's winner. A priority may beat a closer host or a longer path, so all are tried.
    fn find_ranked(
        &self,
        request: &Request<'_>,
        path: &str,
    ) -> [Option<&Arc<Route>>; Dialect::ALL.len()] {
        let mut winners = [None; Dialect::ALL.len()];
        let hosts = of_host(&self.ranked, request.host);
        for routes in hosts.flat_map(|paths| paths.along(path, |_| true)) {
            for (winner, dialect) in winners.iter_mut().zip(Dialect::ALL.map(Some)) {
                let first = routes.partition_point(|route| route.key.dialect() < dialect);
                let end = routes.partition_point(|route| route.key.dialect() <= dialect);
                let rivals = first_fit(&routes[first..end], request)
                    .into_iter()
                    .chain(*winner);
                *winner = rivals.min_by(|a, b| a.key.precedence().cmp(&b.key.precedence()));
            }
        }
        winners
    }

    pub fn has_guards(&self) -> bool {
        self.guarded > 0
    }

    pub fn has_tcp(&self, listener: &str) -> bool {
        self.tcp.contains_key(listener)
    }

    /// Whether the choice between the listener's TCP routes depends on SNI.
    pub fn has_tcp_names(&self, listener: &str) -> bool {
        self.tcp
            .get(listener)
            .is_some_and(|routes| routes.keys().any(|host| !host.is_empty()))
    }

    /// On a TLS listener, a TCP route takes a name only if no HTTP route names it as closely.
    /// `None` if no route of either kind covers the name.
    pub fn passes_through(&self, listener: &str, host: &str) -> Option<bool> {
        let has_http = |suffix: &str| {
            let paths = self
                .hosts
                .get(suffix)
                .into_iter()
                .chain(self.ranked.get(suffix));
            paths
                .flat_map(|paths| paths.routes())
                .any(|route| *route.key.listener == *listener)
        };
        let tcp = self.tcp.get(listener);
        let has_tcp = |suffix: &str| tcp.is_some_and(|routes| routes.contains_key(suffix));
        let closest = host_suffixes(host).find(|suffix| has_http(suffix) || has_tcp(suffix))?;
        if has_http(closest) {
            return Some(false);
        }
        let route = tcp?.get(closest)?;
        Some(!self.is_guarded_by_host_pattern(route, host))
    }

    /// Whether `tcp` is an open wildcard that would take `host` from another dialect's guarded HTTP
    /// route. A route that names its hosts by a pattern is in the table under a broader suffix.
    fn is_guarded_by_host_pattern(&self, tcp: &Route, host: &str) -> bool {
        let RouteKey { matcher, listener } = &tcp.key;
        if !self.has_guards() || matcher.host.is_exact() || is_guarded(tcp) {
            return false;
        }
        let dialect = tcp.targets.first().and_then(|target| target.spec.dialect());
        let mut routes = of_host(&self.ranked, host).flat_map(|paths| paths.routes());
        routes.any(|route| {
            let mut rules = route.key.matcher.ranked.iter().map(|ranked| &ranked.rule);
            route.key.listener == *listener
                && route.key.dialect() != dialect
                && is_guarded(route)
                && rules.any(|rule| singles_out_host(rule, host, matcher.host.suffix()))
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        let http = self.hosts.values().chain(self.ranked.values());
        http.flat_map(|paths| paths.routes())
            .chain(self.tcp_routes())
    }

    fn tcp_routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.tcp.values().flat_map(Map::values)
    }

    /// A route on several listeners counts once.
    pub fn route_count(&self) -> usize {
        let tcp = self.tcp_routes().map(|route| {
            let RouteKey { matcher, listener } = &route.key;
            // Each port has a route of its own.
            (
                matcher,
                matcher.host.suffix().is_empty().then_some(listener),
            )
        });
        self.matchers + tcp.collect::<HashSet<_>>().len()
    }

    /// Replaces the route at `key`, or with `None` removes it.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) {
        let host = key.matcher.host.suffix();
        if key.matcher.tcp {
            let routes = self.tcp.entry(key.listener.clone()).or_default();
            routes.remove(host);
            routes.extend(route.map(|route| (Arc::from(host), Arc::new(route))));
            if routes.is_empty() {
                self.tcp.remove(&key.listener);
            }
            return;
        }
        let hosts = match key.matcher.ranked {
            Some(_) => &mut self.ranked,
            None => &mut self.hosts,
        };
        let paths = Arc::make_mut(hosts.entry(host.into()).or_default());
        self.matchers -= usize::from(paths.has_matcher(key));
        self.guarded += usize::from(route.as_ref().is_some_and(is_guarded));
        let old = paths.set(key, route);
        self.guarded -= usize::from(old.is_some_and(|old| is_guarded(&old)));
        self.matchers += usize::from(paths.has_matcher(key));
        if paths.is_empty() {
            hosts.remove(host);
        }
    }
}

impl RouteKey {
    /// Of one dialect's routes that match a request, the least by this order wins.
    pub fn precedence(&self) -> impl Ord {
        let priority = self.matcher.ranked.as_ref().map(|ranked| ranked.priority);
        let specificity = (priority, self.closeness(), self.matcher.conditions.len());
        // The key itself breaks ties, so that every replica agrees.
        (self.dialect(), Reverse(specificity), self)
    }

    /// `None` for tagway's own.
    pub fn dialect(&self) -> Option<Dialect> {
        Some(self.matcher.ranked.as_ref()?.dialect)
    }

    /// How closely it names the host, and then the path.
    pub(super) fn closeness(&self) -> (bool, usize, usize) {
        let Matcher {
            host, path, ranked, ..
        } = &self.matcher;
        let path_len = ranked
            .as_ref()
            .map_or(path.len(), |ranked| ranked.rule.path_len());
        (host.is_exact(), host.suffix().len(), path_len)
    }
}

fn host_suffixes(host: &str) -> impl Iterator<Item = &str> {
    let wildcards = host.match_indices('.').map(|(dot, _)| &host[dot..]);
    std::iter::once(host).chain(wildcards).chain([""])
}

fn of_host<'m, V>(by_suffix: &'m Map<V>, host: &str) -> impl Iterator<Item = &'m V> {
    let suffixes = host_suffixes(host).take_while(|_| !by_suffix.is_empty());
    suffixes.filter_map(|suffix| by_suffix.get(suffix))
}

fn first_fit<'r>(routes: &'r [Arc<Route>], request: &Request<'_>) -> Option<&'r Arc<Route>> {
    routes.iter().find(|route| {
        *route.key.listener == *request.listener && request.meets_conditions(&route.key.matcher)
    })
}

#[cfg(test)]
mod tests;
