//! The routing table, indexed by host and then by path prefix.
//!
//! The maps are persistent: cloning a table is free, and a change copies only the nodes that lead
//! to it. So the control plane can publish a new table for every change.

mod paths;
mod precedence;
mod tcp;
mod tls;

use std::collections::HashSet;
use std::sync::Arc;

use tagway_config::{Dialect, upper_case_escapes};

use self::paths::{Map, PathIndex};
use self::tcp::TcpRoutes;
use super::ambiguous_path::is_guarded;
use super::{Match, Request, Route, RouteKey, dialects};

/// All routes of all listeners.
#[derive(Debug, Clone, Default)]
pub struct Table {
    /// tagway's own HTTP routes, by host suffix: `a.com` for an exact host, `.a.com` for a
    /// wildcard, and the empty string for any host.
    hosts: Map<Arc<PathIndex>>,
    /// The HTTP routes of other dialects, which have priorities, indexed in the same way.
    ranked: Map<Arc<PathIndex>>,
    /// The TCP and UDP routes, by listener. No listener has both kinds.
    tcp: Map<TcpRoutes>,
    /// How many HTTP routes have a guard.
    guarded: usize,
    /// How many different matchers the HTTP routes have.
    matchers: usize,
}

impl Table {
    /// The route that `request` takes.
    pub fn find(&self, request: &Request<'_>) -> Option<&Arc<Route>> {
        Some(self.lookup(request)?.route)
    }

    /// Finds the route for `request`, and the other routes whose guards apply.
    ///
    /// An exact host wins, then the longest wildcard, then a route with no host. Within a host, the
    /// longest path wins.
    #[inline]
    pub fn lookup(&self, request: &Request<'_>) -> Option<Match<'_>> {
        if request.tcp {
            return self.tcp.get(request.listener)?.lookup(request);
        }
        let path = upper_case_escapes(request.path);
        let native = self.find_native(request, &path);
        if self.ranked.is_empty() {
            return native.map(Match::of);
        }
        let ranked = self.find_ranked(request, &path);
        // Priorities cannot be compared between dialects, so each dialect's winner goes to a final
        // round.
        dialects::choose(
            native.iter().chain(ranked.iter().flatten()).copied(),
            request,
        )
    }

    /// Whether `key` is the best route of its own dialect for an HTTP request.
    pub(super) fn wins_within_dialect(&self, key: &RouteKey, request: &Request<'_>) -> bool {
        let path = upper_case_escapes(request.path);
        let ranked = self.find_ranked(request, &path).into_iter().flatten();
        let mut picks = ranked.chain(self.find_native(request, &path));
        picks.any(|pick| pick.key == *key)
    }

    /// The best of tagway's own routes.
    #[inline]
    fn find_native(&self, request: &Request<'_>, path: &str) -> Option<&Arc<Route>> {
        let ends_a_segment = |rest: &str| rest.is_empty() || rest.starts_with('/');
        entries_for_host(&self.hosts, request.host).find_map(|paths| {
            paths
                .candidates_for(path, ends_a_segment)
                .find_map(|routes| first_match(routes, request))
        })
    }

    /// The best route of each other dialect. A priority may beat a closer host or a longer path, so
    /// every candidate is tried.
    fn find_ranked(
        &self,
        request: &Request<'_>,
        path: &str,
    ) -> [Option<&Arc<Route>>; Dialect::ALL.len()] {
        let mut winners = [None; Dialect::ALL.len()];
        let hosts = entries_for_host(&self.ranked, request.host);
        for routes in hosts.flat_map(|paths| paths.candidates_for(path, |_| true)) {
            for (winner, dialect) in winners.iter_mut().zip(Dialect::ALL.map(Some)) {
                let first = routes.partition_point(|route| route.key.dialect() < dialect);
                let end = routes.partition_point(|route| route.key.dialect() <= dialect);
                let rivals = first_match(&routes[first..end], request)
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

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        let http = self.hosts.values().chain(self.ranked.values());
        http.flat_map(|paths| paths.routes())
            .chain(self.tcp_routes())
    }

    fn tcp_routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.tcp.values().flat_map(TcpRoutes::routes)
    }

    /// The number of routes. A route on several listeners counts once.
    pub fn route_count(&self) -> usize {
        let tcp = self.tcp_routes().map(|route| {
            let RouteKey { matcher, listener } = &route.key;
            // A TCP route with no host is identified by its listener, so it counts once for each.
            (
                matcher,
                matcher.host.suffix().is_empty().then_some(listener),
            )
        });
        self.matchers + tcp.collect::<HashSet<_>>().len()
    }

    /// Replaces the route at `key`, or removes it if `route` is `None`.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) {
        let host = key.matcher.host.suffix();
        if !key.matcher.is_http() {
            let routes = self.tcp.entry(key.listener.clone()).or_default();
            routes.set(key, route);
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

/// The keys under which routes for `host` may be stored, from the most specific to the least.
fn host_suffixes(host: &str) -> impl Iterator<Item = &str> {
    let wildcards = host.match_indices('.').map(|(dot, _)| &host[dot..]);
    std::iter::once(host).chain(wildcards).chain([""])
}

fn entries_for_host<'m, V>(by_suffix: &'m Map<V>, host: &str) -> impl Iterator<Item = &'m V> {
    let suffixes = host_suffixes(host).take_while(|_| !by_suffix.is_empty());
    suffixes.filter_map(|suffix| by_suffix.get(suffix))
}

/// The first route that is on the request's listener and whose conditions the request meets.
fn first_match<'r>(routes: &'r [Arc<Route>], request: &Request<'_>) -> Option<&'r Arc<Route>> {
    routes.iter().find(|route| {
        *route.key.listener == *request.listener && request.meets_conditions(&route.key.matcher)
    })
}

#[cfg(test)]
mod tests;
