//! The routing table. Its maps are persistent: a copy is free, and a change copies one path.

use std::cmp::Reverse;
use std::sync::Arc;

use imbl::HashMap;
use tagway_config::{MAX_PATH_SEGMENTS, upper_case_escapes};

use super::{Request, Route, RouteKey};

#[derive(Debug, Clone, Default)]
pub struct Table {
    /// By host suffix: `a.com`, `.a.com` for a wildcard, and the empty string for any host.
    hosts: HashMap<String, Paths>,
}

/// The routes at each path, those with the most conditions first.
type Paths = HashMap<String, Vec<Arc<Route>>>;

impl Table {
    /// Exact host, then longest wildcard, then no host; within a host, the longest path.
    pub fn find(&self, request: &Request<'_>) -> Option<&Arc<Route>> {
        let path = upper_case_escapes(request.path);
        host_suffixes(request.host)
            .filter_map(|suffix| self.hosts.get(suffix))
            .flat_map(|paths| path_prefixes(&path).filter_map(|prefix| paths.get(prefix)))
            .flatten()
            .find(|route| {
                *route.key.listener == *request.listener
                    && request.meets_conditions(&route.key.matcher)
            })
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.hosts.values().flat_map(Paths::values).flatten()
    }

    /// A route on several listeners counts once.
    pub fn route_count(&self) -> usize {
        let at_each_path = self.hosts.values().flat_map(Paths::values);
        at_each_path
            .map(|routes| {
                routes
                    .chunk_by(|a, b| a.key.matcher == b.key.matcher)
                    .count()
            })
            .sum()
    }

    /// Replaces the route at `key`, or with `None` removes it.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) {
        let (host, path) = (key.matcher.host.suffix(), &key.matcher.path);
        let paths = self.hosts.entry(host.to_owned()).or_default();
        let mut routes = paths.remove(path).unwrap_or_default();
        routes.retain(|route| route.key != *key);
        routes.extend(route.map(Arc::new));
        routes.sort_by(|a, b| a.key.precedence().cmp(&b.key.precedence()));
        if !routes.is_empty() {
            paths.insert(path.clone(), routes);
        } else if paths.is_empty() {
            self.hosts.remove(host);
        }
    }
}

impl RouteKey {
    /// Of the routes that match a request, the least by this order wins.
    pub fn precedence(&self) -> impl Ord {
        let matcher = &self.matcher;
        let specificity = (
            matcher.host.is_exact(),
            matcher.host.suffix().len(),
            matcher.path.len(),
            matcher.conditions.len(),
        );
        // The key itself breaks ties, so that every replica agrees.
        (Reverse(specificity), self)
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
