//! Gives a leaf's instances the routes that reach them through the files.
//!
//! These are the files' own routers, and the routers in tags that name one of the files' services.

use std::collections::BTreeSet;

use http::StatusCode;

use super::graph::{Branch, service_key};
use super::servers::{address_of, servers, service_name};
use super::{FILE, FileObjects};
use crate::dialect::traefik::labels::{Fields, number, text};
use crate::dialect::traefik::links::{Routes, no_service};
use crate::dialect::traefik::middlewares;
use crate::dialect::traefik::reader::{RouteBuilder, Router, SectionReader};
use crate::route::looks_like_guard;
use crate::{Action, FilterRef, FilterSpec, RouteSpec, ServiceMirror, Weight};

impl<'a> SectionReader<'a> {
    pub fn file_objects(&self) -> &'a FileObjects {
        self.settings.files(self.kind)
    }

    /// Runs `read`, and drops its errors and notes. `report` lists those of the files once, and not
    /// for each instance.
    pub(super) fn without_messages<T>(&mut self, read: impl FnOnce(&mut Self) -> T) -> T {
        let errors = std::mem::take(&mut self.parsed.errors);
        let notes = std::mem::take(&mut self.parsed.notes);
        let reported = std::mem::take(&mut self.reported);
        let value = read(self);
        (self.parsed.errors, self.parsed.notes) = (errors, notes);
        self.reported = reported;
        value
    }

    /// Adds the routes of the files' routers that name `leaf`, and of all routers that name a
    /// service which leads to it. `builder` holds the leaf's settings.
    pub fn import_through_files(
        &mut self,
        leaf: &str,
        builder: &RouteBuilder,
        routes: &mut Routes,
    ) {
        let graph = &self.file_objects().graph;
        self.add_file_routers(leaf, builder);
        for (parent, position) in graph.parents.get(leaf).into_iter().flatten() {
            let Some(Ok(branches)) = graph.branches.get(parent) else {
                continue;
            };
            let mut builder = builder.clone();
            self.without_messages(|it| it.follow(parent, &branches[*position], &mut builder));
            if branches.len() > 1 {
                self.set_share(&branches[*position], *position, &mut builder.route);
            }
            self.add_file_routers(parent, &builder);
            self.import_tagged_routers(parent, &builder, routes);
        }
    }

    /// The files' routes do not count towards the instance's limit, which is meant for tags.
    fn add_file_routers(&mut self, service: &str, builder: &RouteBuilder) {
        let files = self.file_objects();
        for name in files.graph.routers.get(service).into_iter().flatten() {
            let routes = self.without_messages(|it| it.file_routes(name, builder.clone()));
            self.parsed.routes.extend(routes);
        }
    }

    pub(super) fn file_router(&self, name: &str) -> Router<'a> {
        Router {
            tag: self.tag("routers", name),
            fields: &self.file_objects().section.routers[name],
            owner: Some(FILE),
        }
    }

    /// Builds the routes of the files' router `name`.
    pub(super) fn file_routes(&mut self, name: &str, mut builder: RouteBuilder) -> Vec<RouteSpec> {
        let router = self.file_router(name);
        let mut routes = Routes::default();
        builder.route.is_from_files = true;
        self.route(&router, builder, &mut routes);
        // A TLS router with the same rule gets the TLS listeners, whichever service it has.
        let tls_rules = &self.file_objects().tls_rules;
        if tls_rules.contains(text(router.fields, "rule")) {
            let sockets = &self.known.sockets;
            let is_tls = |name: &String| sockets.iter().any(|it| it.tls && it.name == *name);
            for route in &mut routes.plain {
                route.listeners.retain(|name| !is_tls(name));
            }
        }
        routes.merged()
    }

    /// Adds what the services on the way from `parent` to a leaf ask for.
    pub(super) fn follow(&mut self, parent: &str, branch: &Branch, builder: &mut RouteBuilder) {
        let mut of_leaf = std::mem::take(&mut builder.route.filters);
        let names: Vec<_> = branch.middlewares.iter().map(String::as_str).collect();
        self.add_middlewares(&names, Some(FILE), builder);
        if let Some((name, sticky)) = &branch.sticky {
            // tagway's cookie names an instance, so one does the work of those of all levels.
            of_leaf.retain(|filter| !filter.is_sticky());
            let spec: Option<FilterSpec> = builder.check(middlewares::sticky(name, sticky));
            of_leaf.extend(spec.map(|spec| FilterRef::inline("sticky", spec)));
        }
        builder.route.filters.extend(of_leaf);
        for (name, percent) in &branch.mirrors {
            let Some((service, traefik_service)) = self.find_service(name) else {
                let text = format!("the mirror {name:?} gets no copies, since nothing defines it");
                let tag = self.tag("services", parent);
                self.parsed.note_unsupported(&tag, text);
                continue;
            };
            builder.route.forwarding.mirrors.push(ServiceMirror {
                service,
                traefik_service,
                percent: *percent,
            });
        }
        if let Some(sharing) = &mut builder.route.sharing {
            sharing.group = parent.to_owned();
        }
    }

    /// Turns the instance's weight within its leaf into a part of the branch's fraction.
    fn set_share(&self, branch: &Branch, position: usize, route: &mut RouteSpec) {
        let Some(sharing) = &mut route.sharing else {
            return;
        };
        let leaf = self.file_objects().section.services.get(&branch.leaf);
        let weight = |server: &Fields| number(server, "weight").ok().flatten().unwrap_or(1).max(0);
        let weights: Vec<_> = leaf.map(servers).iter().flatten().map(weight).collect();
        let is_even = weights.iter().collect::<BTreeSet<_>>().len() <= 1;
        let fraction = branch.fraction;
        sharing.weight = match sharing.weight {
            Weight::Relative(own) if own == 0 || fraction == 0.0 => Weight::Relative(0),
            Weight::Relative(own) if !is_even => {
                let total: f64 = weights.iter().map(|weight| *weight as f64).sum();
                Weight::Fraction(fraction * f64::from(own) / total)
            }
            _ => Weight::Divided {
                fraction,
                id: position,
            },
        };
    }

    /// Finds the instances of a Traefik service, or of its largest leaf. Returns the name of their
    /// service in tagway, and the leaf's name.
    pub fn find_service(&mut self, name: &str) -> Option<(String, String)> {
        let leaf = match self.file_objects().graph.branches.get(name) {
            Some(branches) => {
                let branches = branches.iter().flatten();
                let largest = branches.max_by(|a, b| a.fraction.total_cmp(&b.fraction));
                largest?.leaf.as_str()
            }
            None if name.ends_with(FILE) => return None,
            None => name,
        };
        if leaf.ends_with(FILE) {
            return Some((service_name(self.kind, leaf), leaf.to_owned()));
        }
        let definers = self.import(self.tag("services", leaf));
        Some((definers.first()?.0.to_ascii_lowercase(), leaf.to_owned()))
    }

    /// Whether some instance belongs to the leaf, and so declares its routes.
    pub(super) fn has_instances(&mut self, leaf: &str) -> bool {
        match self.file_objects().section.services.get(leaf) {
            Some(fields) => {
                let servers = servers(fields);
                servers.iter().any(|it| address_of(self.kind, it).is_ok())
            }
            None => !self.import(self.tag("services", leaf)).is_empty(),
        }
    }

    /// Returns `None` if instances serve the service `written`, which is in the files or in the
    /// catalog. Otherwise returns the route that its routers start from.
    pub fn link_unserved(&mut self, written: &str) -> Option<RouteBuilder> {
        let name = service_key(written).unwrap_or_default();
        let files = self.file_objects();
        let mut builder = no_service();
        match files.graph.branches.get(&name) {
            Some(Ok(branches)) if branches.iter().any(|it| self.has_instances(&it.leaf)) => {
                return None;
            }
            Some(Ok(_)) if !self.kind.is_http() => {
                let cause = format!("the service {written:?} has no server");
                builder.errors.push(cause);
            }
            Some(Ok(_)) => builder.route.action = Action::Respond(StatusCode::SERVICE_UNAVAILABLE),
            Some(Err(cause)) => {
                let mut keys = files.section.services[&name].keys();
                builder.may_guard =
                    keys.any(|it| looks_like_guard(it) || it.contains("middleware"));
                let cause = format!("the service {written:?}: {cause}");
                builder.errors.push(cause);
            }
            None if name.ends_with(FILE) => {
                let cause = format!("no file defines the service {written:?}");
                builder.errors.push(cause);
            }
            None if self.has_instances(&name) => return None,
            None => builder.report_undefined(format!("no tag defines the service {written:?}")),
        }
        Some(builder)
    }
}
