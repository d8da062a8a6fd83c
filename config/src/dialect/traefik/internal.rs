//! Traefik's own services, such as `api@internal`, which only a router in the files may name.

use super::files::FILE;
use super::labels::{Reference, list};
use super::links::no_service;
use super::reader::{RouteBuilder, Router, SectionKind, SectionReader};
use crate::BuiltIn;

impl SectionReader<'_> {
    /// The route that a router to `service@internal` starts from. `None` if the router may not use
    /// the service, or tagway has nothing like it.
    pub fn internal_service(&self, service: &str, router: &Router) -> Option<RouteBuilder> {
        if router.owner != Some(FILE) || self.kind != SectionKind::Http {
            return None;
        }
        let mut builder = no_service();
        match service {
            "api" | "dashboard" => builder.route.serve_dashboard("/dashboard").ok()?,
            "prometheus" => builder.route.serve_with(BuiltIn::Metrics),
            "ping" => builder.route.serve_with(BuiltIn::Ping),
            _ => return None,
        }
        Some(builder)
    }

    /// Shuts a route to the dashboard unless the files guard it. A middleware in the catalog does
    /// not count, since any job can define it.
    pub fn check_dashboard_guard(&mut self, router: &Router, builder: &mut RouteBuilder) {
        if builder.route.built_in() != Some(BuiltIn::Dashboard) {
            return;
        }
        let mut names = list(router.fields, "middlewares");
        names.retain(|name| matches!(Reference::parse(name), Reference::File(_)));
        let mut of_files = RouteBuilder::default();
        self.add_middlewares(&names, router.owner, &mut of_files);
        if !of_files.route.keeps_strangers_out(self.known) {
            let cause = "the dashboard needs a guard: give the router a basicAuth, forwardAuth or ipAllowList middleware @file";
            builder.shut(cause.into());
        }
    }
}
