//! One instance's reading: what its parts share, and how they reach other services' definitions.

use std::collections::HashSet;

use super::TraefikSettings;
use super::labels::{Fields, Section};
use crate::dialect::budget::{Key, Resource};
use crate::tags::{MAX_ROUTES, too_many_routes};
use crate::{
    Action, Context, FilterRef, InstanceTags, Matcher, RouteSpec, TagBudget, UsersFiles, Vocabulary,
};

/// What each use of a definition is charged beside its bytes, for the work of finding it.
const BYTES_PER_USE: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Http,
    Tcp,
    /// Version 1's frontends, in the shape of HTTP routers.
    Frontend,
}

pub(super) struct Reader<'a> {
    pub context: &'a Context<'a>,
    pub settings: &'a TraefikSettings,
    pub known: &'a Vocabulary,
    pub budget: &'a TagBudget,
    pub files: &'a UsersFiles,
    pub kind: Kind,
    pub section: &'a Section,
    pub read: &'a mut InstanceTags,
    /// The middlewares whose notes have been listed.
    pub reported: HashSet<Key>,
}

pub(super) struct Router<'a> {
    /// What its tags begin with.
    pub tag: String,
    pub fields: &'a Fields,
    /// The catalog service that declared it, if that is not this instance.
    pub owner: Option<&'a str>,
}

/// A route in the making. It is read through past a fault, to learn whether it has a guard.
#[derive(Clone, Default)]
pub(super) struct Draft {
    pub route: RouteSpec,
    pub faults: Vec<String>,
    /// Something that could not be read may have been a guard.
    pub may_guard: bool,
}

impl Draft {
    pub fn take<T>(&mut self, result: Result<T, String>) -> Option<T> {
        result.map_err(|cause| self.faults.push(cause)).ok()
    }

    pub fn shut(&mut self, cause: String) {
        self.faults.push(cause);
        self.may_guard = true;
    }
}

impl<'a> Reader<'a> {
    /// How the tags of an object begin, where `class` is `routers`, `services` or `middlewares`.
    pub fn tag(&self, class: &str, name: &str) -> String {
        let prefix = &self.settings.prefix;
        match self.kind {
            Kind::Http => format!("{prefix}.http.{class}.{name}"),
            Kind::Tcp => format!("{prefix}.tcp.{class}.{name}"),
            Kind::Frontend if class == "services" => format!("{prefix}.backend"),
            Kind::Frontend => format!("{prefix}.{name}"),
        }
    }

    pub fn export(&mut self, key: String, fields: &Fields) {
        if self.kind != Kind::Frontend {
            let tags = fields.iter().map(|(key, value)| format!("{key}={value}"));
            self.read.exports.entry(key).or_default().extend(tags);
        }
    }

    /// What each catalog service has exported under `key`.
    pub fn import(&mut self, key: String) -> Vec<(&'a str, Fields)> {
        let fields = |tags: &[String]| {
            let pairs = tags.iter().filter_map(|tag| tag.split_once('='));
            pairs.map(|(k, v)| (k.into(), v.into())).collect()
        };
        let found = self
            .context
            .definitions
            .get(&key)
            .map(|(service, tags)| (service, fields(tags)))
            .collect();
        self.read.imports.insert(key);
        found
    }

    /// Charges for one more use of a definition, since a few tags can refer to it many times over.
    pub fn charge_use(&self, fields: &Fields) -> Result<(), String> {
        let bytes = fields.iter().map(|(key, value)| key.len() + value.len());
        let bytes = BYTES_PER_USE + bytes.sum::<usize>();
        self.budget.charge_work(Resource::ExpandedBytes, bytes)
    }

    /// Reports the draft's fault, if it has one, and gives the routes that stand.
    pub fn finish(&mut self, tag: &str, draft: Draft, matchers: Vec<Matcher>) -> Vec<RouteSpec> {
        let mut route = draft.route;
        route.origin = crate::tags::shortened(tag);
        let placed = !matchers.is_empty() && !route.listeners.is_empty();
        if let Some(cause) = draft.faults.first() {
            let guarded = draft.may_guard || route.filters.iter().any(FilterRef::is_guard);
            if !guarded || !placed {
                self.read
                    .refuse(tag, format!("{cause} (the router is refused)"));
                return Vec::new();
            }
            // Dropping it would hand its requests to a broader route, past the guard.
            route.action = Action::Shut;
            let outcome = "the router is refused, and stays shut since it may have a guard";
            self.read.refuse(tag, format!("{cause} ({outcome})"));
        }
        let with = |matcher| RouteSpec {
            matcher,
            ..route.clone()
        };
        matchers.into_iter().filter(|_| placed).map(with).collect()
    }

    pub fn publish(&mut self, mut routes: Vec<RouteSpec>) {
        let room = MAX_ROUTES.saturating_sub(self.read.routes.len());
        // Past the limit, open routes are dropped first, and then guarded ones are shut.
        if routes.len() > room {
            routes.sort_by_key(|route| !route.is_guarded());
            let mut refused = routes.split_off(room);
            self.read.list_error(&refused[0].origin, too_many_routes());
            refused.retain(RouteSpec::is_guarded);
            refused.iter_mut().for_each(crate::dialect::shut);
            routes.extend(refused);
        }
        self.read.routes.extend(routes);
    }
}
