//! Rewrites Traefik 1's keys as the routers, services and middlewares of version 2.
//!
//! Each frontend becomes a router with middlewares of its own, and the backend becomes its service.
//! The result is compiled like any other section.

use std::collections::BTreeMap;

use super::labels::{Fields, Objects, Section, flag, key_part, text, under};
use crate::route::looks_like_guard;
use crate::{Context, InstanceTags};

/// The kinds of middleware, in the order in which they run. These are prefixes, since a rate
/// limit's name ends with that of its rate set.
const ORDER: [&str; 6] = [
    "whitelist",
    "redirect",
    "headers",
    "auth",
    "ratelimit",
    "other",
];

/// Whether only version 1 has this key.
pub(super) fn owns(key: &str) -> bool {
    let table = key.split('.').next().unwrap_or(key);
    ["frontend", "frontends", "backend", "protocol", "weight"].contains(&table)
}

fn is_frontend_key(key: &str) -> bool {
    key.starts_with("frontend.") || key.starts_with("frontends.")
}

/// Groups the frontend keys by frontend. An instance with none gets the default frontend.
fn frontends(labels: &Fields) -> Objects {
    let mut frontends = Objects::new();
    for (key, value) in under(labels, "frontends.") {
        let (name, key) = key.split_once('.').unwrap_or((&key, ""));
        frontends
            .entry(format!("frontends.{name}"))
            .or_default()
            .insert(key.into(), value);
    }
    let unnamed = under(labels, "frontend.");
    if !unnamed.is_empty() || frontends.is_empty() {
        frontends.insert("frontend".into(), unnamed);
    }
    frontends
}

/// Rewrites version 1's keys as a section, and reports those that have no effect.
pub(super) fn translate(labels: &Fields, context: &Context, parsed: &mut InstanceTags) -> Section {
    let mut unsupported = |key: &str| {
        let tag = format!("{}.{}", context.settings.traefik.prefix, key_part(key));
        parsed.note_unsupported(&tag, "this key has no effect");
    };
    let backend = backend(labels, &mut unsupported);
    let mut section = Section::default();
    for (name, fields) in frontends(labels) {
        let mut router = Fields::new();
        let mut service = backend.clone();
        let mut middlewares = BTreeMap::<String, Fields>::new();
        let mut service_name = context.service.to_ascii_lowercase();
        for (key, value) in &fields {
            match key.as_str() {
                "rule" => {}
                "priority" | "entrypoints" => drop(router.insert(key.clone(), value.clone())),
                "passhostheader" if flag(&fields, key) == Ok(Some(true)) => {}
                "passhostheader" => {
                    service.insert("loadbalancer.passhostheader".into(), value.clone());
                    service_name.push_str("-own-host");
                }
                _ => match middleware(key, &fields, context) {
                    Some((name, fields)) => middlewares.entry(name).or_default().extend(fields),
                    None => unsupported(&format!("{name}.{key}")),
                },
            }
        }
        let mut middlewares: Vec<_> = middlewares.into_iter().collect();
        middlewares.retain(|(_, fields)| !fields.is_empty());
        middlewares.sort_by_key(|(kind, _)| ORDER.iter().position(|start| kind.starts_with(start)));
        let mut names = Vec::new();
        for (kind, fields) in middlewares {
            names.push(format!("{name}.{kind}"));
            section.middlewares.insert(format!("{name}.{kind}"), fields);
        }
        // A guard under a mistyped table was meant for the frontends. Adding it to each router as
        // an unknown key shuts them.
        let strays = labels.keys().filter(|key| {
            !is_frontend_key(key) && !key.contains("healthcheck") && looks_like_guard(key)
        });
        router.extend(strays.map(|key| (key.clone(), String::new())));
        router.insert("rule".into(), rule(text(&fields, "rule"), context));
        router.insert("middlewares".into(), names.join(","));
        router.insert("service".into(), service_name.clone());
        section.routers.insert(name, router);
        section.services.insert(service_name, service);
    }
    section
}

/// Returns the frontend's rule, or the default one, with its template variables filled in.
fn rule(written: &str, context: &Context) -> String {
    let domain = context.settings.traefik.domain.trim();
    let mut rule = match written {
        "" if domain.is_empty() => "Host:{{.ServiceName}}",
        "" => "Host:{{.ServiceName}}.{{.Domain}}",
        written => written,
    }
    .to_owned();
    for (name, value) in [("ServiceName", context.service), ("Domain", domain)] {
        for space in ["", " "] {
            rule = rule.replace(&format!("{{{{{space}.{name}{space}}}}}"), value);
        }
    }
    rule
}

/// Rewrites the backend's keys as the fields of a service.
fn backend(labels: &Fields, unsupported: &mut impl FnMut(&str)) -> Fields {
    let mut fields = Fields::new();
    for (key, value) in labels.iter().filter(|(key, _)| owns(key)) {
        let field = match key.strip_prefix("backend.").unwrap_or(key) {
            _ if key.starts_with("frontend") => continue,
            // Version 1 takes a weight of 0 for none given.
            "weight" if value == "0" => continue,
            "weight" => "server.weight",
            "protocol" => "server.scheme",
            "loadbalancer" | "loadbalancer.method" => "strategy",
            "loadbalancer.stickiness" | "loadbalancer.sticky" => "sticky.cookie",
            "loadbalancer.stickiness.cookiename" => "sticky.cookie.name",
            "loadbalancer.stickiness.secure" => "sticky.cookie.secure",
            "loadbalancer.stickiness.httponly" => "sticky.cookie.httponly",
            "loadbalancer.stickiness.samesite" => "sticky.cookie.samesite",
            field if field.starts_with("healthcheck.") => field,
            _ => {
                unsupported(key);
                continue;
            }
        };
        fields.insert(format!("loadbalancer.{field}"), value.clone());
    }
    fields
}

/// Returns the name of the middleware that a frontend's key belongs to, and the fields that the key
/// adds. Returns `None` if the key has no effect.
fn middleware(key: &str, all: &Fields, context: &Context) -> Option<(String, Fields)> {
    let value = text(all, key);
    let one = |field: &str| Fields::from([(field.to_owned(), value.to_owned())]);
    let has = |start: &str| all.keys().any(|key| key.starts_with(start));
    let (name, fields) = match key.split('.').collect::<Vec<_>>()[..] {
        ["whitelist", "sourcerange"] | ["whitelistsourcerange"] => {
            ("whitelist", one("ipallowlist.sourcerange"))
        }
        ["whitelist", "usexforwardedfor"] => return None,
        ["redirect", "entrypoint"] => ("redirect", redirect_to(value, context)),
        ["redirect", "permanent"] if has("redirect.entrypoint") => {
            ("redirect", one("redirectscheme.permanent"))
        }
        ["redirect", _] if has("redirect.entrypoint") || !has("redirect.regex") => return None,
        ["redirect", field] => ("redirect", one(&format!("redirectregex.{field}"))),
        [
            "headers",
            "customrequestheaders" | "customresponseheaders" | "sslproxyheaders",
        ] => {
            let header = |pair: &str| {
                let (name, value) = pair.split_once(':').unwrap_or((pair, ""));
                let name = name.trim().to_ascii_lowercase();
                (format!("{key}.{name}"), value.trim().to_owned())
            };
            ("headers", value.split("||").map(header).collect())
        }
        ["headers", _] => ("headers", one(key)),
        ["auth", "basic"] => ("auth", one("basicauth.users")),
        ["auth", "headerfield"] if has("auth.basic") => ("auth", one("basicauth.headerfield")),
        ["auth", "headerfield"] => return None,
        ["auth", kind, ref rest @ ..] => ("auth", one(&format!("{kind}auth.{}", rest.join(".")))),
        ["ratelimit", "extractorfunc"] if value == "client.ip" => ("ratelimit", Fields::new()),
        ["ratelimit", "rateset", set, field] => {
            return Some((
                format!("ratelimit.{set}"),
                one(&format!("ratelimit.{field}")),
            ));
        }
        ["ratelimit", "extractorfunc"] | ["errors" | "passtlscert" | "passtlsclientcert", ..] => {
            return None;
        }
        // Any other key may be a guard, so it becomes a middleware of an unknown type.
        _ => ("other", one(key_part(key))),
    };
    Some((name.to_owned(), fields))
}

/// The fields of a `redirectscheme` middleware that sends clients to `entrypoint`.
fn redirect_to(entrypoint: &str, context: &Context) -> Fields {
    let mut listeners = context.settings.known.sockets.iter();
    let listener = listeners.find(|listener| listener.name.eq_ignore_ascii_case(entrypoint));
    let scheme = match listener {
        Some(listener) if !listener.tls => "http",
        _ => "https",
    };
    let port = listener.map(|l| ("redirectscheme.port".into(), l.address.port().to_string()));
    let scheme = ("redirectscheme.scheme".into(), scheme.into());
    port.into_iter().chain([scheme]).collect()
}
