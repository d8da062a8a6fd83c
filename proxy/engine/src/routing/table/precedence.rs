//! The order in which routes win when several match a request.
//!
//! Each struct here derives `Ord`, so its fields are compared from top to bottom.

use std::cmp::Reverse;

use tagway_config::Dialect;

use crate::routing::RouteKey;

/// The sort key for routes. Among one dialect's matching routes, the lowest wins.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Precedence<'k> {
    /// Keeps each dialect's routes together in a sorted list.
    dialect: Option<Dialect>,
    specificity: Reverse<Specificity>,
    /// Breaks ties, so that every replica picks the same route.
    key: &'k RouteKey,
}

/// The greater value is the more specific route.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Specificity {
    /// `None` for tagway's own routes, which have no priority.
    priority: Option<i64>,
    closeness: Closeness,
    conditions: usize,
}

/// How closely a route names the host, and then the path. The greater value is the closer.
/// Unlike priorities, this can be compared between dialects.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::routing) struct Closeness {
    pub host: HostCloseness,
    pub path_len: usize,
}

/// An exact host beats any wildcard, and a longer wildcard beats a shorter one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::routing) struct HostCloseness {
    is_exact: bool,
    suffix_len: usize,
}

impl RouteKey {
    /// The route's sort key. Among one dialect's routes that match a request, the lowest wins.
    pub fn precedence(&self) -> impl Ord {
        Precedence {
            dialect: self.dialect(),
            specificity: Reverse(Specificity {
                priority: self.matcher.ranked.as_ref().map(|ranked| ranked.priority),
                closeness: self.closeness(),
                conditions: self.matcher.conditions.len(),
            }),
            key: self,
        }
    }

    /// The dialect of the tags that declared the route, or `None` for tagway's own.
    pub fn dialect(&self) -> Option<Dialect> {
        Some(self.matcher.ranked.as_ref()?.dialect)
    }

    /// Whether the route names the host, and then the path, more closely than `other` does.
    pub fn is_closer_than(&self, other: &Self) -> bool {
        self.closeness() > other.closeness()
    }

    pub(in crate::routing) fn closeness(&self) -> Closeness {
        let matcher = &self.matcher;
        Closeness {
            host: HostCloseness {
                is_exact: matcher.host.is_exact(),
                suffix_len: matcher.host.suffix().len(),
            },
            path_len: match &matcher.ranked {
                Some(ranked) => ranked.rule.path_len(),
                None => matcher.path.len(),
            },
        }
    }
}
