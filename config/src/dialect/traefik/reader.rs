//! The state that is shared while one section of an instance's Traefik tags is compiled.
//!
//! [`SectionReader`] has further methods in `links`, `routers`, `services`, `chains`, `tcp` and
//! `udp`. This file holds its access to other services' definitions, and the last steps of building a
//! route.

use std::collections::HashSet;

use super::TraefikSettings;
use super::files::FILE;
use super::labels::{Fields, Section};
use crate::dialect::budget::{Key, Resource};
use crate::tags::{MAX_ROUTES, too_many_routes};
use crate::{
    Action, Context, FilterRef, InstanceTags, Matcher, RouteSpec, TagBudget, UsersFiles, Vocabulary,
};

/// The bytes charged for each use of a definition beside its own size, for the work of finding it.
const BYTES_PER_USE: usize = 128;

/// The kind of routers that a section holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum SectionKind {
    Http,
    Tcp,
    Udp,
    /// Version 1's frontends, in the shape of HTTP routers.
    Frontend,
}

impl SectionKind {
    /// The sections that Traefik's files may have.
    pub const IN_FILES: [Self; 3] = [Self::Http, Self::Tcp, Self::Udp];

    pub fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::Frontend)
    }
}

/// Compiles one section of an instance's tags to routes.
pub(super) struct SectionReader<'a> {
    pub context: &'a Context<'a>,
    pub settings: &'a TraefikSettings,
    pub known: &'a Vocabulary,
    pub budget: &'a TagBudget,
    pub files: &'a UsersFiles,
    pub kind: SectionKind,
    pub section: &'a Section,
    /// The output: routes, errors, notes and exports.
    pub parsed: &'a mut InstanceTags,
    /// The middlewares whose notes have been reported, so that each is reported once.
    pub reported: HashSet<Key>,
}

/// A router that is being compiled.
pub(super) struct Router<'a> {
    /// The prefix of the router's tags, which names it in messages.
    pub tag: String,
    pub fields: &'a Fields,
    /// The service that declared the router, if another instance did.
    pub owner: Option<&'a str>,
}

/// A route that is being built. Building goes on after an error, to learn whether the route has a
/// guard.
#[derive(Clone, Default)]
pub(super) struct RouteBuilder {
    pub route: RouteSpec,
    pub errors: Vec<String>,
    /// Whether something that could not be read may have been a guard.
    pub may_guard: bool,
    /// Whether the first error, which is the one that gets reported, is a missing definition.
    pub lacks_definition: bool,
}

impl RouteBuilder {
    /// Returns the value of `result`, or records its error.
    pub fn check<T>(&mut self, result: Result<T, String>) -> Option<T> {
        result.map_err(|cause| self.errors.push(cause)).ok()
    }

    /// Records an error that makes the route a shut one.
    pub fn shut(&mut self, cause: String) {
        self.errors.push(cause);
        self.may_guard = true;
    }

    /// Records that the route refers to a middleware or a service that no tag defines.
    pub fn report_undefined(&mut self, cause: String) {
        self.lacks_definition |= self.errors.is_empty();
        self.errors.push(cause);
    }

    /// Adds the guards of `other`. If `other` may have a guard that could not be read, its errors
    /// shut this route.
    pub fn add_guards_of(&mut self, other: Self) {
        for filter in other.route.filters {
            if filter.is_guard() && !self.route.filters.contains(&filter) {
                self.route.filters.push(filter);
            }
        }
        if other.may_guard {
            self.lacks_definition |= self.errors.is_empty() && other.lacks_definition;
            for cause in other.errors {
                self.shut(cause);
            }
        }
    }
}

impl<'a> SectionReader<'a> {
    pub fn new(
        context: &'a Context<'a>,
        budget: &'a TagBudget,
        files: &'a UsersFiles,
        kind: SectionKind,
        section: &'a Section,
        parsed: &'a mut InstanceTags,
    ) -> Self {
        Self {
            context,
            settings: &context.settings.traefik,
            known: &context.settings.known,
            budget,
            files,
            kind,
            section,
            parsed,
            reported: HashSet::new(),
        }
    }

    /// The prefix of an object's tags, where `class` is `routers`, `services` or `middlewares`.
    pub fn tag(&self, class: &str, name: &str) -> String {
        let prefix = &self.settings.prefix;
        match self.kind {
            SectionKind::Tcp if name.ends_with(FILE) => format!("tcp.{class}.{name}"),
            SectionKind::Udp if name.ends_with(FILE) => format!("udp.{class}.{name}"),
            _ if name.ends_with(FILE) => format!("http.{class}.{name}"),
            SectionKind::Http => format!("{prefix}.http.{class}.{name}"),
            SectionKind::Tcp => format!("{prefix}.tcp.{class}.{name}"),
            SectionKind::Udp => format!("{prefix}.udp.{class}.{name}"),
            SectionKind::Frontend if class == "services" => format!("{prefix}.backend"),
            SectionKind::Frontend => format!("{prefix}.{name}"),
        }
    }

    /// Offers `fields` to other services under `key`. Version 1 shares nothing.
    pub fn export(&mut self, key: String, fields: &Fields) {
        if self.kind != SectionKind::Frontend {
            let tags = fields.iter().map(|(key, value)| format!("{key}={value}"));
            self.parsed.exports.entry(key).or_default().extend(tags);
        }
    }

    /// Returns what each service has exported under `key`, and records that this instance depends
    /// on the key.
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
        self.parsed.imports.insert(key);
        found
    }

    /// Charges for one more use of a definition, since a few tags can refer to it many times over.
    pub fn charge_use(&self, fields: &Fields) -> Result<(), String> {
        let bytes = fields.iter().map(|(key, value)| key.len() + value.len());
        let bytes = BYTES_PER_USE + bytes.sum::<usize>();
        self.budget.charge_work(Resource::ExpandedBytes, bytes)
    }

    /// Returns a route for each matcher. After an error, this reports the first one, and returns
    /// shut routes if there may be a guard and none otherwise.
    pub fn finish(
        &mut self,
        tag: &str,
        builder: RouteBuilder,
        matchers: Vec<Matcher>,
    ) -> Vec<RouteSpec> {
        let mut route = builder.route;
        route.origin = crate::tags::for_display(tag);
        let is_reachable = !matchers.is_empty() && !route.listeners.is_empty();
        if let Some(cause) = builder.errors.first() {
            let guarded = builder.may_guard || route.filters.iter().any(FilterRef::is_guard);
            let stays_shut = guarded && is_reachable;
            let outcome = if stays_shut {
                "the router is refused, and stays shut since it may have a guard"
            } else {
                "the router is refused"
            };
            let position = self.parsed.errors.len();
            self.parsed
                .report_error(tag, format!("{cause} ({outcome})"));
            if let Some(reported) = self.parsed.errors.get_mut(position) {
                reported.lacks_definition = builder.lacks_definition;
            }
            if !stays_shut {
                return Vec::new();
            }
            // Dropping the route would hand its requests to a broader one, past the guard.
            route.action = Action::Shut;
        }
        if !is_reachable {
            return Vec::new();
        }
        let with = |matcher| RouteSpec {
            matcher,
            ..route.clone()
        };
        matchers.into_iter().map(with).collect()
    }

    /// Adds `routes` to the instance, within its limit of routes.
    pub fn publish(&mut self, mut routes: Vec<RouteSpec>) {
        let room = MAX_ROUTES.saturating_sub(self.parsed.routes.len());
        // Past the limit, open routes are dropped first, and then guarded ones are shut.
        if routes.len() > room {
            routes.sort_by_key(|route| !route.is_guarded());
            let mut refused = routes.split_off(room);
            self.parsed
                .report_error_unlimited(&refused[0].origin, too_many_routes());
            refused.retain(RouteSpec::is_guarded);
            refused.iter_mut().for_each(crate::dialect::shut);
            routes.extend(refused);
        }
        self.parsed.routes.extend(routes);
    }
}
