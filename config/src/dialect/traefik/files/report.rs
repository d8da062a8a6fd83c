//! Reads every object of the files once, to list what is wrong with it.
//!
//! This also builds the routes that no instance declares: those that need no service, and those
//! whose service is missing.

use std::collections::{BTreeMap, BTreeSet};

use super::FILE;
use super::graph::{service_key, type_of};
use super::servers::{address_of, for_server, servers};
use crate::dialect::traefik::TraefikSettings;
use crate::dialect::traefik::labels::{Fields, Section, text, without_index};
use crate::dialect::traefik::links::no_service;
use crate::dialect::traefik::reader::{RouteBuilder, SectionKind, SectionReader};
use crate::dialect::traefik::transport::Transport;
use crate::{
    ConfigRoute, Context, Definitions, InstanceTags, RoutingSettings, TagBudget, UsersFile,
    UsersFiles,
};

/// The result of reading `[traefik.http]`, `[traefik.tcp]` and `[traefik.udp]`. Each message begins
/// with its file and line, if `[traefik.lines]` has them.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct FileRoutes {
    /// The routes that no instance declares.
    pub routes: Vec<ConfigRoute>,
    /// The definitions in tags and the files of users that the tables refer to.
    pub references: InstanceTags,
    /// The objects that were refused.
    pub errors: BTreeSet<String>,
    /// The objects refused for lack of a definition, which a job may yet supply.
    pub undefined: BTreeSet<String>,
    /// The keys that have no effect.
    pub unsupported: BTreeSet<String>,
    /// The keys that work differently, and harmlessly so.
    pub differences: BTreeSet<String>,
}

impl FileRoutes {
    /// Reads the tables, without any I/O.
    pub fn read(settings: &RoutingSettings, definitions: &Definitions, files: &UsersFiles) -> Self {
        let context = Context {
            service: "",
            datacenter: "",
            settings,
            definitions,
        };
        let (budget, section) = (TagBudget::default(), Section::default());
        budget.widen();
        let (mut read, mut parsed) = (Self::default(), InstanceTags::default());
        for kind in SectionKind::IN_FILES {
            let mut reader =
                SectionReader::new(&context, &budget, files, kind, &section, &mut parsed);
            read.add_section(&mut reader);
        }
        read.references = parsed;
        read
    }

    /// Reads the tables with no catalog. This reads the files of users, so it may block.
    pub fn check(settings: &RoutingSettings) -> Self {
        let definitions = Definitions::default();
        let first = Self::read(settings, &definitions, &UsersFiles::new());
        if first.references.files.is_empty() {
            return first;
        }
        let folders = settings.tag_file_dirs.as_deref();
        let files = UsersFile::read_all(&first.references.files, folders);
        Self::read(settings, &definitions, &files)
    }

    /// Messages are taken after each object, so that the limit on them holds for each alone.
    fn add_section(&mut self, reader: &mut SectionReader<'_>) {
        let files = reader.file_objects();
        let (default_key, default) = reader.settings.default_transport(reader.kind);
        reader.note_transport(default_key, default);
        for (name, transport) in &files.transports {
            let tag = reader.tag("serverstransports", name);
            match transport {
                Ok(transport) => reader.note_transport(&tag, transport),
                Err(cause) => reader.parsed.report_error(&tag, cause.clone()),
            }
            self.take_messages(reader);
        }
        self.take_messages(reader);
        for (name, fields) in &files.section.middlewares {
            if reader.named_filter(name.trim_end_matches(FILE)).is_none() {
                reader.check_middleware(name, fields);
                self.take_messages(reader);
            }
        }
        for (name, fields) in &files.section.services {
            if type_of(fields) == "loadbalancer" {
                reader.check_balancer(name, fields);
            } else {
                reader.check_parent(name, fields);
            }
            self.take_messages(reader);
        }
        for name in files.section.routers.keys() {
            let unserved = reader.link_file_router(name);
            let is_served = unserved.is_none();
            let routes = reader.file_routes(name, unserved.unwrap_or_default());
            if !is_served {
                let routes = routes.into_iter();
                self.routes
                    .extend(routes.map(|spec| ConfigRoute { spec, weight: 1.0 }));
            }
            self.take_messages(reader);
        }
    }

    fn take_messages(&mut self, reader: &mut SectionReader<'_>) {
        let settings = reader.settings;
        for error in std::mem::take(&mut reader.parsed.errors) {
            let message = settings.located(&error.tag, &error.cause);
            if error.lacks_definition {
                self.undefined.insert(message);
            } else {
                self.errors.insert(message);
            }
        }
        for note in std::mem::take(&mut reader.parsed.notes) {
            let message = settings.located(&note.tag, &note.text);
            if note.unsupported {
                self.unsupported.insert(message);
            } else {
                self.differences.insert(message);
            }
        }
    }
}

impl TraefikSettings {
    /// Puts the place before a message about `object`. That is the line of the object's longest key
    /// that the message quotes, or else the object's own.
    fn located(&self, object: &str, message: &str) -> String {
        let object = object.trim_end_matches(FILE);
        let start = format!("{object}.");
        let keys = self.lines.range(start.clone()..);
        let keys = keys.map_while(|(key, place)| Some((key.strip_prefix(&start)?, place)));
        let is_quoted = |key: &str| {
            let key = key.trim_start_matches("loadbalancer.");
            let key = without_index(key.trim_start_matches("forwardingtimeouts."));
            message.contains(&format!("`{key}")) || message.contains(&format!("{key}\""))
        };
        let quoted = keys.filter(|(key, _)| is_quoted(key));
        let of_key = quoted.max_by_key(|(key, _)| key.len()).map(|it| it.1);
        match of_key.or(self.lines.get(object)) {
            Some(place) => format!("{place}: {object}: {message}"),
            None => format!("{object}: {message}"),
        }
    }
}

impl SectionReader<'_> {
    fn note_transport(&mut self, tag: &str, transport: &Transport) {
        for text in &transport.unsupported {
            self.parsed.note_unsupported(tag, text);
        }
        for text in &transport.differences {
            self.parsed.note_difference(tag, text);
        }
    }

    fn report_service(&mut self, name: &str, builder: &RouteBuilder) {
        if let Some(cause) = builder.errors.first() {
            let (tag, position) = (self.tag("services", name), self.parsed.errors.len());
            let cause = format!("{cause} (its routers are refused)");
            self.parsed.report_error(&tag, cause);
            if let Some(reported) = self.parsed.errors.get_mut(position) {
                reported.lacks_definition = builder.lacks_definition;
            }
        }
    }

    fn check_balancer(&mut self, name: &str, fields: &Fields) {
        let tag = self.tag("services", name);
        for (position, server) in servers(fields).iter().enumerate() {
            if let Err(cause) = address_of(self.kind, server) {
                let key = if self.kind.is_http() {
                    "url"
                } else {
                    "address"
                };
                let cause = format!("`servers[{position}].{key}` is left out: {cause}");
                self.parsed.report_error(&tag, cause);
                continue;
            }
            let builder = self.service(name, &for_server(fields, server));
            self.report_service(name, &builder);
        }
    }

    /// Checks a service that is made of others.
    fn check_parent(&mut self, name: &str, fields: &Fields) {
        let tag = self.tag("services", name);
        let mut builder = RouteBuilder::default();
        let branches = self.file_objects().graph.branches[name].clone();
        let Some(branches) = builder.check(branches) else {
            return self.report_service(name, &builder);
        };
        for branch in &branches {
            self.follow(name, branch, &mut builder);
            if !branch.leaf.ends_with(FILE) && !self.has_instances(&branch.leaf) {
                let text = format!(
                    "while no tag defines the service {:?}, its share goes to the others",
                    branch.leaf
                );
                self.parsed.note_difference(&tag, text);
            }
        }
        self.report_service(name, &builder);
        let kind = type_of(fields);
        if kind == "highestrandomweight" {
            let text = "the services share traffic by weight, whatever the client's address";
            self.parsed.note_unsupported(&tag, text);
        }
        for (key, value) in fields {
            let option = key.strip_prefix(kind).unwrap_or(key);
            let option = option.trim_start_matches('.');
            let table = option.split(['.', '[']).next().unwrap_or(option);
            match table {
                "" | "service" | "fallback" | "sticky" | "healthcheck" | "middlewares" => {}
                "services" | "mirrors"
                    if matches!(key.rsplit('.').next(), Some("name" | "weight" | "percent")) => {}
                "services" | "mirrors" if value.is_empty() => {}
                "mirrorbody" if value.eq_ignore_ascii_case("true") => {}
                "maxbodysize" => {
                    let text = format!("`{key}` has no effect: tagway's own limit on copies holds");
                    self.parsed.note_difference(&tag, text);
                }
                _ => self
                    .parsed
                    .note_unsupported(&tag, format!("`{key}` has no effect")),
            }
        }
    }

    /// Returns the route that the router starts from. `None` if it needs no route from here.
    fn link_file_router(&mut self, name: &str) -> Option<RouteBuilder> {
        let router = self.file_router(name);
        let written = text(router.fields, "service");
        if written.is_empty() {
            let mut builder = no_service();
            builder.errors.push("it names no service".into());
            return Some(builder);
        }
        if service_key(written).is_some() {
            return self.link_unserved(written);
        }
        self.link(name, &router, &BTreeMap::new())
    }
}
