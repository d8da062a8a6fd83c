//! The Traefik dialect, for the tags of versions 1, 2 and 3.
//!
//! [`read`] decodes the tags into routers, services and middlewares, rewrites version 1's keys in
//! that form, and adds Traefik's defaults. A [`SectionReader`] then compiles each section to
//! routes. A router with an error is dropped, or is shut if it may have a guard.

mod chains;
pub(super) mod connect;
mod constraints;
mod domains;
mod entry_point;
mod entry_point_routes;
mod files;
mod health_check;
mod internal;
mod labels;
mod links;
mod middlewares;
mod reader;
mod routers;
mod rule;
mod services;
mod settings;
mod tcp;
#[cfg(test)]
mod tests;
mod transport;
mod udp;
mod v1;

pub(super) use chains::CompiledMiddleware;
pub(crate) use constraints::Constraints;
pub use entry_point::EntryPoint;
pub(crate) use entry_point::INTERNAL_ENTRY_POINT;
pub use files::FileRoutes;
pub use settings::TraefikSettings;

use super::{Context, Dialect, TagBudget};
use crate::{InstanceTags, UsersFiles};
use labels::{Fields, Labels, Section, flag, key_part, normalize, text};
use reader::{SectionKind, SectionReader};

/// Adds the routes of an instance's Traefik tags, and their errors and notes, to `parsed`.
pub(super) fn read(
    tags: &[String],
    context: &Context<'_>,
    budget: &TagBudget,
    files: &UsersFiles,
    parsed: &mut InstanceTags,
) {
    let settings = &context.settings.traefik;
    let prefix = Dialect::Traefik.prefix(context.settings);
    let mut labels = Labels::decode(tags, &prefix);
    if !meets_constraints(tags, settings, parsed) || !is_enabled(&labels, context, parsed) {
        return;
    }
    let has_v1 = labels.other.keys().any(|key| v1::owns(key));
    let has_v2 = !labels.http.is_empty() || !labels.tcp.is_empty() || labels.has_udp();
    let is_v1 = if has_v2 {
        labels.http.routers.is_empty() && labels.has_other("frontend")
    } else {
        has_v1 || !settings.domain.is_empty()
    };
    report_strays(&labels, is_v1, context, parsed);
    let frontends = is_v1.then(|| v1::translate(&labels.other, context, parsed));
    add_defaults(&mut labels, is_v1, tags, context, parsed);
    shut_for_strays(&mut labels);
    let sections = [
        (SectionKind::Http, &labels.http),
        (SectionKind::Tcp, &labels.tcp),
        (SectionKind::Udp, &labels.udp),
    ];
    let frontends = frontends
        .iter()
        .map(|section| (SectionKind::Frontend, section));
    for (kind, section) in sections.into_iter().chain(frontends) {
        SectionReader::new(context, budget, files, kind, section, parsed).read_section();
    }
}

fn meets_constraints(
    tags: &[String],
    settings: &TraefikSettings,
    parsed: &mut InstanceTags,
) -> bool {
    settings.constraints.admit(tags).unwrap_or_else(|cause| {
        let text = format!("no router is served, since the constraints cannot be read: {cause}");
        parsed.note_unsupported(&settings.prefix, text);
        false
    })
}

/// Whether the instance is published. If it has routers but is not, this reports why.
fn is_enabled(labels: &Labels, context: &Context<'_>, parsed: &mut InstanceTags) -> bool {
    let settings = &context.settings.traefik;
    let tag = || format!("{}.enable", settings.prefix);
    match flag(&labels.other, "enable") {
        Ok(Some(enabled)) => return enabled,
        Ok(None) if settings.exposed_by_default => return true,
        Ok(None) => {
            let routers =
                labels.http.routers.len() + labels.tcp.routers.len() + labels.udp.routers.len();
            if routers > 0 || labels.has_other("frontend") {
                let text = "the instance's routers are not served: add this tag with the value true, or set exposed_by_default in [traefik]";
                parsed.note_unsupported(&tag(), text);
            }
        }
        Err(cause) => parsed.report_error(&tag(), cause),
    }
    false
}

/// Reports each stray tag, which belongs to no router, service or middleware and so has no effect.
fn report_strays(labels: &Labels, is_v1: bool, context: &Context<'_>, parsed: &mut InstanceTags) {
    let prefix = Dialect::Traefik.prefix(context.settings);
    let has_constraints = context.settings.traefik.constraints != Constraints::default();
    for key in &labels.valueless {
        let cause = "it has no effect, as in Traefik: write KEY=VALUE";
        parsed.report_error(&format!("{prefix}{key}"), cause.into());
    }
    for key in labels.other.keys() {
        let tag = format!("{prefix}{}", key_part(key));
        let text = match key.split_once('.').unwrap_or((key, "")) {
            ("enable", "") | ("consulcatalog" | "nomad", "canary") => continue,
            _ if v1::owns(key) && is_v1 => continue,
            _ if v1::owns(key) => "version 1's tags are not served beside those of version 2",
            ("consulcatalog", "connect") => continue,
            ("udp", _) => {
                parsed.report_error(&tag, "expected routers or services, and a name".into());
                continue;
            }
            ("tls", _) => "TLS stores and options are not read from tags",
            ("tags", "") if has_constraints => continue,
            ("tags", "") => "no constraints are set in [traefik], so this key has no effect",
            ("http" | "tcp", _) => {
                parsed.report_error(
                    &tag,
                    "expected routers, services or middlewares, and a name".into(),
                );
                continue;
            }
            _ => "this key has no effect",
        };
        parsed.note_unsupported(&tag, text);
    }
}

/// Makes a router fail if a mistyped tag was meant to give it middlewares. For example,
/// `http.router.NAME.middlewares` is added to the router NAME as an unknown key, so that the router
/// is shut and not left unguarded.
fn shut_for_strays(labels: &mut Labels) {
    for key in labels.other.keys() {
        let (section, name) = match key.split('.').collect::<Vec<_>>()[..] {
            ["tcp", _, name, "middlewares"] => (&mut labels.tcp, name),
            ["udp", _, name, "middlewares"] => (&mut labels.udp, name),
            [.., name, "middlewares"] => (&mut labels.http, name),
            _ => continue,
        };
        if let Some(router) = section.routers.get_mut(name) {
            router.insert(key.clone(), String::new());
        }
    }
}

/// Adds the service, router and rule that Traefik supplies where the tags give none.
fn add_defaults(
    labels: &mut Labels,
    is_v1: bool,
    tags: &[String],
    context: &Context<'_>,
    parsed: &mut InstanceTags,
) {
    let settings = &context.settings.traefik;
    let name = default_name(labels, tags, context.service);
    let rule = settings.default_rule.render(context.service, labels);
    let add_service = |section: &mut Section| {
        if section.services.is_empty() {
            section.services.insert(name.clone(), Fields::new());
        }
    };
    let has_tcp = !labels.tcp.routers.is_empty() || !labels.tcp.services.is_empty();
    if has_tcp {
        add_service(&mut labels.tcp);
    }
    if !labels.udp.is_empty() {
        add_service(&mut labels.udp);
    }
    if is_v1 || (labels.http.is_empty() && (has_tcp || labels.has_udp())) {
        return;
    }
    add_service(&mut labels.http);
    // A mistyped router must not leave the instance published under the default rule.
    if labels.http.routers.is_empty() && !labels.has_other("http") && !labels.has_other("tcp") {
        if labels.http.services.len() == 1 {
            labels.http.routers.insert(name, Fields::new());
        } else {
            let tag = format!("{}.http.services", settings.prefix);
            parsed.note_difference(&tag, "with several services there is no default router");
        }
    }
    for router in labels.http.routers.values_mut() {
        if text(router, "rule").is_empty() {
            router.insert("rule".into(), rule.clone());
        }
    }
}

/// The name of the default service and router. A canary's name ends in a hash of its tags, which
/// keeps it out of the stable instances' service.
fn default_name(labels: &Labels, tags: &[String], service: &str) -> String {
    let name = normalize(service).to_ascii_lowercase();
    let is_set = |key: &&str| flag(&labels.other, key) == Ok(Some(true));
    if !["consulcatalog.canary", "nomad.canary"].iter().any(is_set) {
        return name;
    }
    let mut tags: Vec<_> = tags.iter().collect();
    tags.sort();
    let fnv1 = |hash: u64, byte| hash.wrapping_mul(0x100_0000_01b3) ^ u64::from(byte);
    let bytes = tags.iter().flat_map(|tag| tag.bytes());
    format!("{name}-{}", bytes.fold(0xcbf2_9ce4_8422_2325, fnv1))
}
