//! Links each Traefik router to the service that it sends to.
//!
//! In tagway a route belongs to the instances that serve it. So a router that names another
//! instance's service is exported, and that instance imports the router and builds the route.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;

use super::files::FILE;
use super::labels::{Fields, Objects, Reference, text};
use super::reader::{RouteBuilder, Router, SectionKind, SectionReader};
use crate::tags::MAX_ROUTES;
use crate::{Action, RouteSpec, Sharing, Weight};

/// The routes of routers that ask for TLS, and of those that do not.
#[derive(Default)]
pub(super) struct Routes {
    pub tls: Vec<RouteSpec>,
    pub plain: Vec<RouteSpec>,
}

impl Routes {
    /// Merges the two lists. If an HTTPS router and a plain one have the same rule on a listener,
    /// the HTTPS router wins. TCP routers of the two kinds get different connections.
    pub fn merged(mut self) -> Vec<RouteSpec> {
        let mut taken = BTreeSet::new();
        for tls in self.tls.iter().filter(|route| !route.matcher.tcp) {
            let rules = tls.matcher.ranked.iter().map(|ranked| &ranked.rule);
            taken.extend(rules.flat_map(|rule| tls.listeners.iter().map(move |name| (rule, name))));
        }
        for plain in &mut self.plain {
            if let Some(ranked) = &plain.matcher.ranked {
                plain
                    .listeners
                    .retain(|name| !taken.contains(&(&ranked.rule, name)));
            }
        }
        self.plain.retain(|route| !route.listeners.is_empty());
        self.tls.extend(self.plain);
        self.tls
    }
}

impl SectionReader<'_> {
    /// Reads the section's middlewares, services and routers, and adds the resulting routes to the
    /// instance.
    pub fn read_section(&mut self) {
        let section = self.section;
        let mut routes = Routes::default();
        self.declare_middlewares();
        let builders: BTreeMap<_, _> = section
            .services
            .iter()
            .map(|(name, fields)| (name.as_str(), self.service(name, fields)))
            .collect();
        let over_router_limit = over_router_limit(&builders);
        for (position, (name, fields)) in section.routers.iter().enumerate() {
            let router = Router {
                tag: self.tag("routers", name),
                fields,
                owner: None,
            };
            let builder = if position < MAX_ROUTES {
                self.link(name, &router, &builders)
            } else {
                Some(over_router_limit.clone())
            };
            if let Some(builder) = builder {
                self.route(&router, builder, &mut routes);
            }
        }
        for (service, builder) in builders {
            self.import_routers(service, &builder, &mut routes);
        }
        self.publish(routes.merged());
    }

    /// Returns the route that the router starts from, which holds its service's settings. Returns
    /// `None` if this instance does not serve the router.
    pub fn link(
        &mut self,
        name: &str,
        router: &Router,
        own: &BTreeMap<&str, RouteBuilder>,
    ) -> Option<RouteBuilder> {
        let written = text(router.fields, "service");
        let cause = match Reference::parse(written) {
            _ if written.is_empty() && own.len() == 1 => return own.values().next().cloned(),
            _ if written.is_empty() => {
                "the instance has several services, so name one in the router's service key".into()
            }
            Reference::Catalog(service) => {
                if let Some(builder) = own.get(service.as_str()) {
                    return Some(builder.clone());
                }
                self.export_router(name, router, &service);
                return self.link_unserved(written);
            }
            Reference::File(service) => {
                self.export_router(name, router, &format!("{service}{FILE}"));
                return self.link_unserved(written);
            }
            Reference::Internal(service) if service == "noop" && self.kind == SectionKind::Http => {
                return Some(no_service());
            }
            Reference::Internal(service) => {
                if let Some(builder) = self.internal_service(&service, router) {
                    return Some(builder);
                }
                let text = format!("{written:?} is a part of Traefik, and is never published");
                self.parsed.note_unsupported(&router.tag, text);
                return None;
            }
            _ => format!("the service {written:?} is not in the catalog"),
        };
        let mut builder = no_service();
        builder.errors.push(cause);
        Some(builder)
    }

    /// Offers a router to the instances of its service.
    fn export_router(&mut self, name: &str, router: &Router, service: &str) {
        let named = |(key, value): (&String, &String)| (format!("{name}.{key}"), value.clone());
        let fields = router.fields.iter().map(named).collect();
        self.export(self.routers_key(service), &fields);
    }

    /// Builds routes for the routers that other instances or the files point at this instance's
    /// `service`.
    pub fn import_routers(&mut self, service: &str, builder: &RouteBuilder, routes: &mut Routes) {
        // Tags must not join a service of the files by giving their own the same name.
        let is_impostor = service.ends_with(FILE) && self.section.services.contains_key(service);
        if self.kind == SectionKind::Frontend || is_impostor {
            return;
        }
        self.export(self.tag("services", service), &Fields::new());
        self.import_tagged_routers(service, builder, routes);
        self.import_through_files(service, builder, routes);
    }

    /// Builds routes for the routers in tags that name `service`.
    pub fn import_tagged_routers(
        &mut self,
        service: &str,
        builder: &RouteBuilder,
        routes: &mut Routes,
    ) {
        for (owner, exported) in self.import(self.routers_key(service)) {
            let mut routers = Objects::new();
            for (key, value) in exported {
                let (name, key) = key.split_once('.').unwrap_or((&key, ""));
                routers
                    .entry(name.into())
                    .or_default()
                    .insert(key.into(), value);
            }
            for (name, fields) in &routers {
                let is_own =
                    owner == self.context.service && self.section.routers.contains_key(name);
                if is_own && !service.ends_with(FILE) {
                    continue;
                }
                let router = Router {
                    tag: format!("{} of {owner}", self.tag("routers", name)),
                    fields,
                    owner: Some(owner),
                };
                let mut builder = builder.clone();
                builder.check(self.charge_use(fields));
                self.route(&router, builder, routes);
            }
        }
    }

    /// The key under which the routers that point at `service` are exported.
    fn routers_key(&self, service: &str) -> String {
        format!("routers of {}", self.tag("services", service))
    }
}

/// Returns the refused route that a router starts from when the instance has too many. It counts as
/// guarded if any service has a guard, since the router may use that service.
fn over_router_limit(services: &BTreeMap<&str, RouteBuilder>) -> RouteBuilder {
    let mut builder = no_service();
    let cause = format!("an instance may declare at most {MAX_ROUTES} routers");
    builder.errors.push(cause);
    let mut services = services.values();
    builder.may_guard = services.any(|service| service.may_guard || service.route.is_guarded());
    builder
}

/// Returns a route with no service. It responds 418 as Traefik's `noop@internal` does, unless a
/// filter responds first.
pub(super) fn no_service() -> RouteBuilder {
    let mut builder = RouteBuilder::default();
    builder.route.action = Action::Respond(StatusCode::IM_A_TEAPOT);
    builder.route.sharing = Some(Sharing {
        group: "noop@internal".into(),
        weight: Weight::Relative(1),
        health: Default::default(),
    });
    builder
}
