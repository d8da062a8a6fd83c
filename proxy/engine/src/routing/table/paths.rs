//! Indexes one host's routes by the prefix that a request's path must have.
//!
//! A lookup tries only the prefix lengths that are in use, longest first, with one hash lookup for
//! each.

use std::sync::Arc;

use imbl::GenericHashMap;
use imbl::shared_ptr::DefaultSharedPtr;
use tagway_config::{Matcher, Rule, Text};

use crate::routing::{Route, RouteKey};

/// A persistent hash map. Clients only look keys up and never add any, so a fast hash is safe.
pub(super) type Map<V> = GenericHashMap<Arc<str>, V, foldhash::fast::RandomState, DefaultSharedPtr>;

/// Routes in order of precedence.
pub(super) type RouteList = Arc<[Arc<Route>]>;

#[derive(Debug, Clone, Default)]
pub(super) struct PathIndex {
    /// The routes with the empty prefix. Most hosts have no others, and then need no map.
    without_prefix: RouteList,
    by_prefix: Map<RouteList>,
    /// The lengths of the prefixes in ascending order, each with the number of prefixes that have
    /// it.
    prefix_lengths: Vec<(usize, usize)>,
}

impl PathIndex {
    /// The routes for each prefix of `path`, longest prefix first. `may_end` is given the rest of
    /// the path, and says whether a prefix may end there.
    pub fn candidates_for(
        &self,
        path: &str,
        may_end: fn(&str) -> bool,
    ) -> impl Iterator<Item = &RouteList> {
        let with_prefix = move |(length, _): &(usize, usize)| {
            let (prefix, rest) = path.split_at_checked(*length)?;
            if !may_end(rest) {
                return None;
            }
            self.by_prefix.get(prefix)
        };
        self.prefix_lengths
            .iter()
            .rev()
            .filter_map(with_prefix)
            .chain([&self.without_prefix])
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_prefix
            .values()
            .chain([&self.without_prefix])
            .flat_map(|routes| routes.iter())
    }

    pub fn is_empty(&self) -> bool {
        self.without_prefix.is_empty() && self.by_prefix.is_empty()
    }

    /// Whether some listener has a route with the matcher of `key`.
    pub fn has_matcher(&self, key: &RouteKey) -> bool {
        let routes = self.with_prefix(prefix(&key.matcher));
        let position = position(routes, key);
        // Routes that differ only in their listener are adjacent in the list.
        let mut around = routes.iter().skip(position.saturating_sub(1)).take(2);
        around.any(|route| route.key.matcher == key.matcher)
    }

    /// Replaces the route at `key`, or removes it if `route` is `None`. Returns the previous route.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) -> Option<Arc<Route>> {
        let prefix = prefix(&key.matcher);
        let mut routes = self.with_prefix(prefix).to_vec();
        let position = position(&routes, key);
        let is_there = routes.get(position).is_some_and(|old| old.key == *key);
        let old = is_there.then(|| routes.remove(position));
        if let Some(route) = route {
            routes.insert(position, Arc::new(route));
        }
        self.store(prefix, routes.into());
        old
    }

    fn with_prefix(&self, prefix: &str) -> &[Arc<Route>] {
        match prefix {
            "" => &self.without_prefix,
            _ => self.by_prefix.get(prefix).map_or(&[], |routes| routes),
        }
    }

    /// Replaces the routes with this prefix, and keeps the count of prefix lengths in step.
    fn store(&mut self, prefix: &str, routes: RouteList) {
        if prefix.is_empty() {
            self.without_prefix = routes;
            return;
        }
        let length = prefix.len();
        let stays = !routes.is_empty();
        let old = if stays {
            self.by_prefix.insert(prefix.into(), routes)
        } else {
            self.by_prefix.remove(prefix)
        };
        let position = self
            .prefix_lengths
            .partition_point(|(other, _)| *other < length);
        if self
            .prefix_lengths
            .get(position)
            .is_none_or(|(other, _)| *other != length)
        {
            self.prefix_lengths.insert(position, (length, 0));
        }
        self.prefix_lengths[position].1 += usize::from(stays);
        self.prefix_lengths[position].1 -= usize::from(old.is_some());
        self.prefix_lengths.retain(|(_, count)| *count > 0);
    }
}

/// The index at which `key` is, or would be inserted.
fn position(routes: &[Arc<Route>], key: &RouteKey) -> usize {
    routes.partition_point(|other| other.key.precedence() < key.precedence())
}

fn prefix(matcher: &Matcher) -> &str {
    matcher
        .ranked
        .as_ref()
        .map_or(&matcher.path, |ranked| required_prefix(&ranked.rule))
}

/// A prefix of every path that meets the rule. A prefix that is too short only makes lookups
/// slower.
fn required_prefix(rule: &Rule) -> &str {
    let prefix = match rule {
        Rule::Path(Text::Is(path) | Text::StartsWith(path)) => Some(path.as_str()),
        Rule::All(parts) => parts.iter().map(required_prefix).max_by_key(|p| p.len()),
        Rule::Any(parts) => parts.iter().map(required_prefix).reduce(common_prefix),
        _ => None,
    };
    // Every path starts with a slash, so that prefix is not worth a lookup.
    prefix.filter(|prefix| *prefix != "/").unwrap_or_default()
}

fn common_prefix<'a>(one: &'a str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &one[..same.map(|(c, _)| c.len_utf8()).sum()]
}
