//! One host's routes, by the text that a request's path must begin with.

use std::sync::Arc;

use imbl::GenericHashMap;
use imbl::shared_ptr::DefaultSharedPtr;
use tagway_config::{Matcher, Rule, Text};

use crate::routing::{Route, RouteKey};

/// Clients only look keys up and add none, so a quick hash is safe.
pub(super) type Map<V> = GenericHashMap<Arc<str>, V, foldhash::fast::RandomState, DefaultSharedPtr>;

/// In order of precedence.
pub(super) type Routes = Arc<[Arc<Route>]>;

#[derive(Debug, Clone, Default)]
pub(super) struct Paths {
    /// Those with the empty prefix. Most hosts have no others, and then need no map.
    anywhere: Routes,
    by_prefix: Map<Routes>,
    /// The lengths of the prefixes in ascending order, each with how many there are.
    lengths: Vec<(usize, usize)>,
}

impl Paths {
    /// The routes under each prefix of `path` that `may_end` allows, the longest first.
    pub fn along(&self, path: &str, may_end: fn(&str) -> bool) -> impl Iterator<Item = &Routes> {
        let under = move |(length, _): &(usize, usize)| {
            let (prefix, rest) = path.split_at_checked(*length)?;
            may_end(rest).then(|| self.by_prefix.get(prefix))?
        };
        self.lengths
            .iter()
            .rev()
            .filter_map(under)
            .chain([&self.anywhere])
    }

    pub fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.by_prefix
            .values()
            .chain([&self.anywhere])
            .flat_map(|routes| routes.iter())
    }

    pub fn is_empty(&self) -> bool {
        self.anywhere.is_empty() && self.by_prefix.is_empty()
    }

    /// Whether some listener has a route with the matcher of `key`.
    pub fn has_matcher(&self, key: &RouteKey) -> bool {
        let routes = self.under(prefix(&key.matcher));
        let place = place(routes, key);
        // Those that differ only in their listener are neighbours.
        let mut around = routes.iter().skip(place.saturating_sub(1)).take(2);
        around.any(|route| route.key.matcher == key.matcher)
    }

    /// Replaces the route at `key`, or with `None` removes it. Returns the one that was there.
    pub fn set(&mut self, key: &RouteKey, route: Option<Route>) -> Option<Arc<Route>> {
        let prefix = prefix(&key.matcher);
        let mut routes = self.under(prefix).to_vec();
        let place = place(&routes, key);
        let is_there = routes.get(place).is_some_and(|old| old.key == *key);
        let old = is_there.then(|| routes.remove(place));
        if let Some(route) = route {
            routes.insert(place, Arc::new(route));
        }
        self.store(prefix, routes.into());
        old
    }

    fn under(&self, prefix: &str) -> &[Arc<Route>] {
        match prefix {
            "" => &self.anywhere,
            _ => self.by_prefix.get(prefix).map_or(&[], |routes| routes),
        }
    }

    fn store(&mut self, prefix: &str, routes: Routes) {
        if prefix.is_empty() {
            self.anywhere = routes;
            return;
        }
        let (stays, length) = (!routes.is_empty(), prefix.len());
        let old = match stays {
            true => self.by_prefix.insert(prefix.into(), routes),
            false => self.by_prefix.remove(prefix),
        };
        let place = self.lengths.partition_point(|(other, _)| *other < length);
        if self
            .lengths
            .get(place)
            .is_none_or(|(other, _)| *other != length)
        {
            self.lengths.insert(place, (length, 0));
        }
        self.lengths[place].1 += usize::from(stays);
        self.lengths[place].1 -= usize::from(old.is_some());
        self.lengths.retain(|(_, count)| *count > 0);
    }
}

fn place(routes: &[Arc<Route>], key: &RouteKey) -> usize {
    routes.partition_point(|other| other.key.precedence() < key.precedence())
}

fn prefix(matcher: &Matcher) -> &str {
    matcher
        .ranked
        .as_ref()
        .map_or(&matcher.path, |ranked| required_prefix(&ranked.rule))
}

/// What every path that meets the rule begins with. Too short an answer costs only time.
fn required_prefix(rule: &Rule) -> &str {
    let prefix = match rule {
        Rule::Path(Text::Is(path) | Text::StartsWith(path)) => Some(path.as_str()),
        Rule::All(parts) => parts.iter().map(required_prefix).max_by_key(|p| p.len()),
        Rule::Any(parts) => parts.iter().map(required_prefix).reduce(common_prefix),
        _ => None,
    };
    // Every path has the slash, so it is not worth a look-up.
    prefix.filter(|prefix| *prefix != "/").unwrap_or_default()
}

fn common_prefix<'a>(one: &'a str, other: &'a str) -> &'a str {
    let same = one.chars().zip(other.chars()).take_while(|(a, b)| a == b);
    &one[..same.map(|(c, _)| c.len_utf8()).sum()]
}
