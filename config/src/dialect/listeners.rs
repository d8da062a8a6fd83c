//! The listeners that a catalog's tags ask for, for when none are configured yet.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};

use super::Dialect;
use crate::route::port_of;
use crate::words::split_list;
use crate::{Listener, RoutingSettings, check_name};

/// Where tags ask for several under one name, the greatest serves the most of them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Tcp,
    Plain,
    Tls,
}

#[derive(Default)]
struct Wanted {
    named: BTreeMap<String, Kind>,
    tcp_ports: BTreeSet<u16>,
    tls: bool,
}

#[derive(Default)]
struct Router<'a> {
    entrypoints: &'a str,
    tls: bool,
    passthrough: bool,
}

/// Tags give a port only for a TCP route by port. The others get the usual one, or one from 8081 up.
pub fn assume_listeners<'a>(
    instances: impl Iterator<Item = &'a [String]>,
    settings: &RoutingSettings,
) -> Vec<Listener> {
    let mut wanted = Wanted::default();
    for tags in instances {
        let tags: Vec<_> = tags.iter().map(|t| t.trim().to_ascii_lowercase()).collect();
        let after = |prefix: &str| -> Vec<_> {
            tags.iter()
                .filter_map(|tag| tag.strip_prefix(prefix))
                .collect()
        };
        wanted.read_routes(&after("tagway.route="));
        for dialect in &settings.dialects {
            let tags = after(&dialect.prefix(settings));
            match dialect {
                Dialect::Fabio => wanted.read_routes(&tags),
                Dialect::Traefik => wanted.read_routers(&tags),
            }
        }
    }
    wanted.into_listeners()
}

impl Wanted {
    fn name(&mut self, list: &str, kind: Kind) {
        for name in split_list(list).filter(|name| check_name(name).is_ok()) {
            let kind = match name {
                "web" | "http" => Kind::Plain,
                "websecure" | "https" => Kind::Tls,
                _ => kind,
            };
            let known = self.named.entry(name.to_owned()).or_insert(kind);
            *known = kind.max(*known);
        }
    }

    /// Fabio's routes and tagway's are both a target and options.
    fn read_routes(&mut self, routes: &[&str]) {
        for route in routes {
            let mut words = route.split_whitespace();
            let tcp = words.clone().any(|word| word == "proto=tcp");
            let named = words.clone().find_map(|w| w.strip_prefix("listener="));
            match (named, words.next().and_then(port_of), tcp) {
                (Some(list), _, true) => self.name(list, Kind::Tcp),
                (Some(list), _, false) => self.name(list, Kind::Plain),
                (None, Some(443), _) | (None, None, true) => self.tls = true,
                (None, Some(port), true) => drop(self.tcp_ports.insert(port)),
                _ => {}
            }
        }
    }

    fn read_routers(&mut self, tags: &[&str]) {
        let mut routers = BTreeMap::<_, Vec<Router<'_>>>::new();
        for (key, value) in tags.iter().filter_map(|tag| tag.split_once('=')) {
            let path: Vec<_> = key.trim().split('.').collect();
            let (id, field) = match path.as_slice() {
                [kind @ ("http" | "tcp"), "routers", name, field @ ..] => ((*kind, *name), field),
                ["frontends", name, field @ ..] => (("http", *name), field),
                ["frontend", field @ ..] => (("http", ""), field),
                _ => continue,
            };
            let (mut said, value) = (Router::default(), value.trim());
            match field {
                [list] if list.starts_with("entrypoints") => said.entrypoints = value,
                ["tls", "passthrough"] => said.passthrough = value == "true",
                ["tls", ..] => said.tls = value != "false",
                _ => continue,
            }
            routers.entry(id).or_default().push(said);
        }
        for ((protocol, _), said) in routers {
            let passthrough = said.iter().any(|said| said.passthrough);
            let kind = match (said.iter().any(|said| said.tls), protocol) {
                (true, _) if !passthrough => Kind::Tls,
                (_, "tcp") => Kind::Tcp,
                _ => Kind::Plain,
            };
            let unnamed = said.iter().all(|said| said.entrypoints.is_empty());
            self.tls |= unnamed && (kind == Kind::Tls || passthrough);
            said.iter()
                .for_each(|said| self.name(said.entrypoints, kind));
        }
    }

    fn into_listeners(mut self) -> Vec<Listener> {
        if !self.named.contains_key("http") {
            self.name("web", Kind::Plain);
        }
        if self.tls && !self.named.contains_key("https") {
            self.name("websecure", Kind::Tls);
        }
        let listener = |name, kind, port| Listener {
            name,
            address: SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)),
            tls: kind == Kind::Tls,
            tcp: kind == Kind::Tcp,
        };
        let by_port = |port: &u16| listener(format!("tcp-{port}"), Kind::Tcp, *port);
        let mut listeners: Vec<_> = self.tcp_ports.iter().map(by_port).collect();
        self.named
            .retain(|name, _| listeners.iter().all(|known| known.name != *name));
        for (name, kind) in self.named {
            let usual = match name.as_str() {
                "web" | "http" => Some(80),
                "websecure" | "https" => Some(443),
                _ => None,
            };
            let mut ports = usual.into_iter().chain(8081..=u16::MAX);
            let free = ports.find(|port| self.tcp_ports.insert(*port));
            listeners.extend(free.map(|port| listener(name, kind, port)));
        }
        listeners.sort_by_key(|listener| (listener.tcp, listener.tls, listener.address));
        listeners
    }
}
