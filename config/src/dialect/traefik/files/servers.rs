//! Makes a fixed instance of each server of the files' `loadBalancer` services.
//!
//! An instance's tags hold its server's own keys, and the name of its service. All else is looked
//! up in the config when the tags are read.

use std::collections::BTreeSet;
use std::sync::Arc;

use sha1::{Digest, Sha1};

use super::FILE;
use super::graph::type_of;
use crate::dialect::traefik::TraefikSettings;
use crate::dialect::traefik::labels::{Fields, Section, items, text};
use crate::dialect::traefik::links::Routes;
use crate::dialect::traefik::reader::{SectionKind, SectionReader};
use crate::server_url::ServerUrl;
use crate::{Address, Context, InstanceTags, Receipt, Registration, TagBudget, UsersFiles};

const SERVERS: &str = "loadbalancer.servers";
/// The keys of the first tag, whose value is the service's name.
const SERVICE_TAGS: [(SectionKind, &str); 3] = [
    (SectionKind::Http, "http.service="),
    (SectionKind::Tcp, "tcp.service="),
    (SectionKind::Udp, "udp.service="),
];
const MAX_STEM_LEN: usize = 64;

/// The name in tagway of the files' service `name`, such as `shop-file` for `shop@file`.
pub(super) fn service_name(kind: SectionKind, name: &str) -> String {
    let name = name.trim_end_matches(FILE);
    let is_allowed = |c: &char| c.is_ascii_alphanumeric() || "-_.".contains(*c);
    let allowed: String = name.chars().filter(is_allowed).take(MAX_STEM_LEN).collect();
    let mut stem = allowed.trim_start_matches(['-', '.']).to_owned();
    // Two names must not become one by losing characters.
    if stem != name || stem.is_empty() {
        let hash = Sha1::digest(name);
        stem += &format!("_{:02x}{:02x}{:02x}", hash[0], hash[1], hash[2]);
    }
    match kind {
        SectionKind::Tcp => format!("{stem}-tcp-file"),
        SectionKind::Udp => format!("{stem}-udp-file"),
        _ => format!("{stem}-file"),
    }
}

/// The keys of each of a service's servers.
pub(super) fn servers(service: &Fields) -> Vec<Fields> {
    items(service, SERVERS)
}

pub(super) fn address_of(kind: SectionKind, server: &Fields) -> Result<Address, String> {
    match kind {
        SectionKind::Tcp | SectionKind::Udp => text(server, "address").parse(),
        _ => Ok(text(server, "url").parse::<ServerUrl>()?.address),
    }
}

/// The fields that the service would have in the tags of one server.
pub(super) fn for_server(service: &Fields, server: &Fields) -> Fields {
    let mut fields = service.clone();
    fields.retain(|key, _| !key.starts_with(SERVERS) || key.ends_with("transport"));
    fields.remove("loadbalancer");
    for (key, value) in server.iter().filter(|(key, _)| *key != "address") {
        fields.insert(format!("loadbalancer.server.{key}"), value.clone());
    }
    fields
}

impl TraefikSettings {
    /// The servers, each as a service's name, an instance's id and a registration.
    pub(crate) fn file_servers(&self) -> Vec<(String, String, Registration)> {
        let mut instances = Vec::new();
        for (kind, service_tag) in SERVICE_TAGS {
            let services = self.files(kind).section.services.iter();
            for (name, fields) in services.filter(|(_, it)| type_of(it) == "loadbalancer") {
                let mut ids = BTreeSet::new();
                for (position, server) in servers(fields).iter().enumerate() {
                    // `report` lists a server that has no address.
                    let Ok(address) = address_of(kind, server) else {
                        continue;
                    };
                    let mut id = address
                        .to_string()
                        .replace("[:", "0:")
                        .replace(['[', ']'], "");
                    if !ids.insert(id.clone()) {
                        id += &format!("-{position}");
                    }
                    let mut tags = vec![format!("{service_tag}{name}")];
                    tags.extend(server.iter().map(|(key, value)| format!("{key}={value}")));
                    let registration = Registration {
                        address,
                        tags,
                        weight: 1,
                        checks: Vec::new(),
                        ttl: None,
                    };
                    instances.push((service_name(kind, name), id, registration));
                }
            }
        }
        instances
    }
}

impl InstanceTags {
    /// Reads the tags of an instance that stands for a server in Traefik's files. Returns `None`
    /// for any other instance. Only the built-in registry has such instances.
    pub fn read_file_server(
        tags: &[String],
        context: &Context<'_>,
        budget: &TagBudget,
        files: &UsersFiles,
    ) -> Option<(Self, Receipt)> {
        let (first, own) = tags.split_first()?;
        let mut kinds = SERVICE_TAGS.into_iter();
        let (kind, name) = kinds.find_map(|(kind, key)| Some((kind, first.strip_prefix(key)?)))?;
        if context.service != service_name(kind, name) {
            return None;
        }
        let pairs = own.iter().filter_map(|tag| tag.split_once('='));
        let server: Fields = pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).collect();
        let services = &context.settings.traefik.files(kind).section.services;
        budget.widen();
        Some(budget.record(|| {
            let mut parsed = Self::default();
            if let Some(service) = services.get(name) {
                let section = Section::default();
                SectionReader::new(context, budget, files, kind, &section, &mut parsed)
                    .read_server(name, &for_server(service, &server));
                parsed.charge_routes(budget);
            }
            parsed
        }))
    }
}

impl SectionReader<'_> {
    fn read_server(&mut self, name: &str, fields: &Fields) {
        let mut builder = self.without_messages(|reader| reader.service(name, fields));
        builder.route.is_from_files = true;
        if builder.errors.is_empty() {
            self.parsed.service_route = Some(Arc::new(builder.route.clone()));
        }
        let mut routes = Routes::default();
        self.import_routers(name, &builder, &mut routes);
        self.parsed.routes.extend(routes.merged());
    }
}
