//! The routing table. Its maps are persistent: a copy is free, and a change copies one path.

use std::cmp::Reverse;
use std::sync::Arc;

use imbl::HashMap;
use tagway_config::{Dialect, MAX_PATH_SEGMENTS, Matcher, upper_case_escapes};

use super::evasion::is_guarded;
use super::{Request, Route, RouteKey};

#[derive(Debug, Clone, Default)]
pub struct Table {
    /// By host suffix: `a.com`, `.a.com` for a wildcard, and the empty string for any host.
    hosts: HashMap<String, Paths>,
    /// The routes that go by priority, by host suffix and in order of precedence.
    ranked: HashMap<String, Vec<Arc<Route>>>,
    /// The TCP routes, by listener and then by host suffix.
    tcp: HashMap<Arc<str>, HashMap<String, Arc<Route>>>,
    /// How many routes keep someone out.
    guarded: usize,
}

/// The routes at each path, those with the most conditions first.
type Paths = HashMap<String, Vec<Arc<Route>>>;

impl Table {
    /// Exact host, then longest wildcard, then no host; within a host, the longest path.
    pub fn find(&self, request: &Request<'_>) -> Option<&Arc<Route>> {
        if request.tcp {
            let routes = self.tcp.get(request.listener)?;
            return host_suffixes(request.host).find_map(|suffix| routes.get(suffix));
        }
        let fits = |route: &&Arc<Route>| {
            *route.key.listener == *request.listener && request.meets_conditions(&route.key.matcher)
        };
        let path = upper_case_escapes(request.path);
        let by_path = host_suffixes(request.host)
            .filter_map(|suffix| self.hosts.get(suffix))
            .flat_map(|paths| path_prefixes(&path).filter_map(|prefix| paths.get(prefix)))
            .flatten()
            .find(fits);
        if self.ranked.is_empty() {
            return by_path;
        }
        let by_priority = Dialect::ALL.into_iter().filter_map(|dialect| {
            let of_dialect = |route: &&Arc<Route>| route.key.dialect() == Some(dialect);
            host_suffixes(request.host)
                .filter_map(|suffix| {
                    self.ranked
                        .get(suffix)?
                        .iter()
                        .filter(of_dialect)
                        .find(fits)
                })
                .min_by_key(|route| route.key.precedence())
        });
        // Priorities mean nothing between dialects. Of equal winners, the first is taken.
        (by_path.into_iter().chain(by_priority)).min_by(|a, b| {
            let by_closeness = b.key.closeness().cmp(&a.key.closeness());
            by_closeness.then_with(|| is_guarded(b).cmp(&is_guarded(a)))
        })
    }

    pub fn has_guards(&self) -> bool {
        self.guarded > 0
    }

    pub fn has_tcp(&self, listener: &str) -> bool {
        self.tcp.contains_key(listener)
    }

    /// Whether the choice between the listener's TCP routes depends on SNI.
    pub fn has_tcp_names(&self, listener: &str) -> bool {
        (self.tcp.get(listener)).is_some_and(|routes| routes.keys().any(|host| !host.is_empty()))
    }

    /// On a TLS listener, a TCP route takes a name only if no HTTP route names it as closely.
    /// `None` if no route of either kind covers the name.
    pub fn passes_through(&self, listener: &str, host: &str) -> Option<bool> {
        let has_http = |suffix: &str| {
            let paths = self.hosts.get(suffix).into_iter().flat_map(Paths::values);
            let mut routes = paths.chain(self.ranked.get(suffix)).flatten();
            routes.any(|route| *route.key.listener == *listener)
        };
        let tcp = self.tcp.get(listener);
        let has_tcp = |suffix: &str| tcp.is_some_and(|routes| routes.contains_key(suffix));
        let closest = host_suffixes(host).find(|suffix| has_http(suffix) || has_tcp(suffix))?;
        Some(!has_http(closest))
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        let by_path = self.hosts.values().flat_map(Paths::values);
        let http = by_path.chain(self.ranked.values()).flatten();
        http.chain(self.tcp.values().flat_map(HashMap::values))
    }

    /// A route on several listeners counts once.
    pub fn route_count(&self) -> usize {
        let distinct = self.routes().map(|route| {
            let matcher = &route.key.matcher;
            // Each port has a route of its own.
            let is_port = matcher.tcp && matcher.host.suffix().is_empty();
            (matcher, is_port.then_some(&route.key.listener))
        });
        distinct.collect::<std::collections::HashSet<_>>().len()
    }

    /// Replaces the route at `key`, or with `None` removes it.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) {
        let (host, path) = (key.matcher.host.suffix(), &key.matcher.path);
        if key.matcher.tcp {
            let routes = self.tcp.entry(key.listener.clone()).or_default();
            routes.remove(host);
            routes.extend(route.map(|route| (host.to_owned(), Arc::new(route))));
            if routes.is_empty() {
                self.tcp.remove(&key.listener);
            }
            return;
        }
        self.guarded += usize::from(route.as_ref().is_some_and(is_guarded));
        let replace = |routes: &mut Vec<Arc<Route>>| {
            let place = routes.partition_point(|other| other.key.precedence() < key.precedence());
            let is_there = routes.get(place).is_some_and(|old| old.key == *key);
            let old = routes.splice(place..place + usize::from(is_there), route.map(Arc::new));
            old.filter(|old| is_guarded(old)).count()
        };
        if key.matcher.ranked.is_some() {
            let routes = self.ranked.entry(host.to_owned()).or_default();
            self.guarded -= replace(routes);
            if routes.is_empty() {
                self.ranked.remove(host);
            }
            return;
        }
        let paths = self.hosts.entry(host.to_owned()).or_default();
        let mut routes = paths.remove(path).unwrap_or_default();
        self.guarded -= replace(&mut routes);
        if !routes.is_empty() {
            paths.insert(path.clone(), routes);
        } else if paths.is_empty() {
            self.hosts.remove(host);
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
        let path_len = (ranked.as_ref()).map_or(path.len(), |ranked| ranked.rule.path_len());
        (host.is_exact(), host.suffix().len(), path_len)
    }
}

fn host_suffixes(host: &str) -> impl Iterator<Item = &str> {
    let wildcards = host.match_indices('.').map(|(dot, _)| &host[dot..]);
    std::iter::once(host).chain(wildcards).chain([""])
}

/// `/a/b` gives `/a/b`, `/a` and the empty string.
fn path_prefixes(path: &str) -> impl Iterator<Item = &str> {
    let deepest = path.match_indices('/').nth(MAX_PATH_SEGMENTS);
    let longest = &path[..deepest.map_or(path.len(), |(slash, _)| slash)];
    std::iter::successors(Some(longest), |prefix| Some(prefix.rsplit_once('/')?.0))
}
