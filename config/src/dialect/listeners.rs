//! Infers the listeners that a catalog's tags need.
//!
//! This is for previewing a migration, when no listeners are configured yet. It scans the tags
//! loosely for listener names, ports and TLS, and validates nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use super::Dialect;
use crate::route::port_of;
use crate::text::split_list;
use crate::{Listener, RoutingSettings, check_name};

/// The kind of a listener. If tags ask for several kinds under one name, the greatest wins, since
/// it can serve the most routes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ListenerKind {
    Udp,
    Tcp,
    Plain,
    Tls,
}

/// The listeners that the tags scanned so far need.
#[derive(Default)]
struct RequiredListeners {
    named: BTreeMap<String, ListenerKind>,
    tcp_ports: BTreeSet<u16>,
    udp_ports: BTreeSet<u16>,
    /// Whether a route needs a TLS listener and names none.
    tls: bool,
}

/// The keys of a Traefik router that decide its listeners.
#[derive(Default)]
struct RouterKeys<'a> {
    entrypoints: &'a str,
    tls: bool,
    passthrough: bool,
}

/// Returns the listeners that the instances' tags need. Only a route by port gives its port.
/// Other listeners get the usual port for their name, or a free one from 8081 up.
pub fn assume_listeners<'a>(
    instances: impl Iterator<Item = &'a [String]>,
    settings: &RoutingSettings,
) -> Vec<Listener> {
    let mut required = RequiredListeners::default();
    for tags in instances {
        let tags: Vec<_> = tags.iter().map(|t| t.trim().to_ascii_lowercase()).collect();
        let after = |prefix: &str| -> Vec<_> {
            tags.iter()
                .filter_map(|tag| tag.strip_prefix(prefix))
                .collect()
        };
        required.read_routes(&after("tagway.route="));
        for dialect in &settings.dialects {
            let tags = after(&dialect.prefix(settings));
            match dialect {
                Dialect::Fabio => required.read_routes(&tags),
                Dialect::Traefik => required.read_routers(&tags),
            }
        }
    }
    required.into_listeners()
}

impl RequiredListeners {
    /// Records that each name in the comma-separated `list` is a listener of this kind.
    fn add_named(&mut self, list: &str, kind: ListenerKind) {
        for name in split_list(list).filter(|name| check_name(name).is_ok()) {
            let kind = match name {
                "web" | "http" => ListenerKind::Plain,
                "websecure" | "https" => ListenerKind::Tls,
                _ => kind,
            };
            let known = self.named.entry(name.to_owned()).or_insert(kind);
            *known = kind.max(*known);
        }
    }

    /// Scans Fabio's or tagway's route tags, which are both a target followed by options.
    fn read_routes(&mut self, routes: &[&str]) {
        for route in routes {
            let mut words = route.split_whitespace();
            let tcp = words.clone().any(|word| word == "proto=tcp");
            let named = words.clone().find_map(|w| w.strip_prefix("listener="));
            if words.clone().any(|word| word == "proto=udp") {
                match named {
                    Some(list) => self.add_named(list, ListenerKind::Udp),
                    None => self.udp_ports.extend(words.next().and_then(port_of)),
                }
                continue;
            }
            if let Some(list) = named {
                self.add_named(
                    list,
                    if tcp {
                        ListenerKind::Tcp
                    } else {
                        ListenerKind::Plain
                    },
                );
                continue;
            }
            match words.next().and_then(port_of) {
                Some(443) => self.tls = true,
                Some(port) if tcp => {
                    self.tcp_ports.insert(port);
                }
                None if tcp => self.tls = true,
                _ => {}
            }
        }
    }

    /// Scans Traefik's routers and frontends.
    fn read_routers(&mut self, tags: &[&str]) {
        let mut routers = BTreeMap::<_, Vec<RouterKeys<'_>>>::new();
        for (key, value) in tags.iter().filter_map(|tag| tag.split_once('=')) {
            let path: Vec<_> = key.trim().split('.').collect();
            let (id, field) = match path.as_slice() {
                [kind @ ("http" | "tcp" | "udp"), "routers", name, field @ ..] => {
                    ((*kind, *name), field)
                }
                ["frontends", name, field @ ..] => (("http", *name), field),
                ["frontend", field @ ..] => (("http", ""), field),
                _ => continue,
            };
            let value = value.trim();
            let mut router = RouterKeys::default();
            match field {
                [list] if list.starts_with("entrypoints") => router.entrypoints = value,
                ["tls", "passthrough"] => router.passthrough = value == "true",
                ["tls", ..] => router.tls = value != "false",
                _ => continue,
            }
            routers.entry(id).or_default().push(router);
        }
        for ((protocol, _), parts) in routers {
            let passthrough = parts.iter().any(|part| part.passthrough);
            let tls = parts.iter().any(|part| part.tls);
            let kind = if protocol == "udp" {
                ListenerKind::Udp
            } else if tls && !passthrough {
                ListenerKind::Tls
            } else if protocol == "tcp" {
                ListenerKind::Tcp
            } else {
                ListenerKind::Plain
            };
            let unnamed = parts.iter().all(|part| part.entrypoints.is_empty());
            self.tls |= unnamed && (kind == ListenerKind::Tls || passthrough);
            if unnamed && kind == ListenerKind::Udp {
                self.add_named("udp", kind);
            }
            for part in parts {
                self.add_named(part.entrypoints, kind);
            }
        }
    }

    fn into_listeners(mut self) -> Vec<Listener> {
        if !self.named.contains_key("http") {
            self.add_named("web", ListenerKind::Plain);
        }
        if self.tls && !self.named.contains_key("https") {
            self.add_named("websecure", ListenerKind::Tls);
        }
        let listener = |name, kind, port| Listener {
            name,
            address: SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
            tls: kind == ListenerKind::Tls,
            tcp: kind == ListenerKind::Tcp,
            udp: kind == ListenerKind::Udp,
        };
        let by_port = |port: &u16| listener(format!("tcp-{port}"), ListenerKind::Tcp, *port);
        let mut listeners: Vec<_> = self.tcp_ports.iter().map(by_port).collect();
        let by_port = |port: &u16| listener(format!("udp-{port}"), ListenerKind::Udp, *port);
        listeners.extend(self.udp_ports.iter().map(by_port));
        self.named
            .retain(|name, _| listeners.iter().all(|known| known.name != *name));
        for (name, kind) in self.named {
            let usual = match name.as_str() {
                "web" | "http" => Some(80),
                "websecure" | "https" => Some(443),
                _ => None,
            };
            let mut ports = usual.into_iter().chain(8081..=u16::MAX);
            let free =
                ports.find(|port| !self.udp_ports.contains(port) && self.tcp_ports.insert(*port));
            listeners.extend(free.map(|port| listener(name, kind, port)));
        }
        listeners.sort_by_key(|it| (it.udp, it.tcp, it.tls, it.address));
        listeners
    }
}
