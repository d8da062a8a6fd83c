//! Chooses the kind of listener for each entry point.
//!
//! An entry point takes plain HTTP, TLS and TCP alike, and a listener takes one of them. The
//! static file decides if it can, and else the name, the port and the dynamic files' routers do.
//! The reader of routers reports each router that does not fit the choice.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;

use toml::Value;

use crate::Listener;
use crate::foreign::Translation;
use crate::text::split_list;

/// The ports of well-known protocols other than HTTP, such as SSH, mail and databases.
const TCP_PORTS: [u16; 24] = [
    21, 22, 25, 53, 110, 143, 389, 465, 587, 636, 853, 993, 995, 1433, 1883, 2222, 3306, 4222,
    5432, 5672, 6379, 8883, 9092, 27017,
];

/// The kind of a listener.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    Tls,
    Tcp,
    Udp,
}

/// An entry point that is to become a listener.
pub(in crate::foreign) struct Port {
    pub(super) name: String,
    pub(super) address: SocketAddr,
    /// The kind that the static file implies.
    pub(super) kind: Option<Kind>,
    pub(super) trusted_proxies: Vec<String>,
    /// The line of the entry point's `http3` key, if it has one.
    pub(super) http3_line: Option<usize>,
}

impl Port {
    pub(super) fn new(name: &str, written: &str) -> Result<Self, String> {
        let mut address = Listener::parse_address(written)?;
        // Traefik's `:80` takes IPv6 clients too, if the kernel has IPv6.
        if written.starts_with(':') && Path::new("/proc/net/if_inet6").exists() {
            address.set_ip(Ipv6Addr::UNSPECIFIED.into());
        }
        Ok(Self {
            name: name.to_owned(),
            address,
            kind: None,
            trusted_proxies: Vec::new(),
            http3_line: None,
        })
    }

    fn usual_kind(&self) -> Option<Kind> {
        match (
            self.name.replace(['-', '_'], "").as_str(),
            self.address.port(),
        ) {
            ("web" | "http", _) => Some(Kind::Plain),
            ("websecure" | "https" | "secure" | "tls" | "ssl", _) => Some(Kind::Tls),
            ("tcp", _) => Some(Kind::Tcp),
            (_, 80) => Some(Kind::Plain),
            (_, 443 | 8443) => Some(Kind::Tls),
            (_, port) if TCP_PORTS.contains(&port) => Some(Kind::Tcp),
            _ => None,
        }
    }

    fn choose_kind(&self, routers: &[FileRouter], has_catalog: bool) -> Kind {
        let usual = self.usual_kind();
        let is_own = |router: &&FileRouter| router.entry_points.contains(&self.name);
        let own = routers.iter().filter(is_own);
        let by_sole_users = kind_for(own.clone().filter(|it| it.entry_points.len() == 1), usual);
        let by_default_users = kind_for(
            routers.iter().filter(|it| it.entry_points.is_empty()),
            usual,
        );
        self.kind
            // A catalog's routers are not known yet, and most likely follow the convention.
            .or(usual.filter(|kind| has_catalog && *kind != Kind::Tcp))
            .or(by_sole_users)
            .or(usual)
            .or(kind_for(own, usual))
            .or(by_default_users)
            .unwrap_or(Kind::Plain)
    }
}

/// The keys of a dynamic file's router that tell which listener it needs.
struct FileRouter {
    entry_points: Vec<String>,
    is_tcp: bool,
    has_tls: bool,
}

/// The kind that serves most of the HTTP routers, or else the TCP routers.
fn kind_for<'r>(
    routers: impl Iterator<Item = &'r FileRouter> + Clone,
    usual: Option<Kind>,
) -> Option<Kind> {
    let count = |shape: (bool, bool)| {
        routers
            .clone()
            .filter(|it| (it.is_tcp, it.has_tls) == shape)
            .count()
    };
    let (plain, tls) = (count((false, false)), count((false, true)));
    if plain + tls > 0 {
        Some(if tls >= plain { Kind::Tls } else { Kind::Plain })
    } else if routers.clone().next().is_none() {
        None
    } else if usual == Some(Kind::Tls) && count((true, false)) == 0 {
        usual
    } else {
        Some(Kind::Tcp)
    }
}

/// Adds a listener for each port. The dynamic files must have been translated.
pub(in crate::foreign) fn add_listeners(ports: &[Port], out: &mut Translation) {
    let routers = file_routers(out);
    let has_catalog = out.get(&["consul"]).or(out.get(&["nomad"])).is_some();
    for port in ports {
        let key = match port.choose_kind(&routers, has_catalog) {
            Kind::Plain => "listen",
            Kind::Tls => "listen_tls",
            Kind::Tcp => "listen_tcp",
            Kind::Udp => "listen_udp",
        };
        out.push(&[key], format!("{}={}", port.name, port.address));
    }
    let is_tls = |port: &Port| port.choose_kind(&routers, has_catalog) == Kind::Tls;
    enable_http3(ports, is_tls, out);
}

/// Turns HTTP/3 on if an entry point with TLS asks for it.
fn enable_http3(ports: &[Port], is_tls: impl Fn(&Port) -> bool, out: &mut Translation) {
    let lacks_http3 = |port: &Port| is_tls(port) && port.http3_line.is_none();
    for port in ports {
        let Some(line) = port.http3_line else {
            continue;
        };
        let key = format!("entryPoints.{}.http3", port.name);
        if !is_tls(port) {
            out.difference(
                line,
                &key,
                "HTTP/3 needs TLS, which this listener does not take",
            );
            continue;
        }
        out.set(&["http3"], true);
        if ports.iter().any(lacks_http3) {
            out.difference(line, &key, "tagway serves HTTP/3 on every TLS listener");
        }
    }
}

fn file_routers(out: &Translation) -> Vec<FileRouter> {
    let mut found = Vec::new();
    for protocol in ["http", "tcp"] {
        let routers = out.get(&["traefik", protocol, "routers"]);
        for router in routers
            .and_then(Value::as_table)
            .iter()
            .flat_map(|it| it.values())
        {
            let names: Vec<&str> = match field(router, "entrypoints") {
                Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
                Some(Value::String(names)) => split_list(names).collect(),
                _ => Vec::new(),
            };
            let is_off =
                |tls: &Value| tls.as_bool() == Some(false) || tls.as_str() == Some("false");
            found.push(FileRouter {
                entry_points: names
                    .iter()
                    .map(|it| it.trim().to_ascii_lowercase())
                    .collect(),
                is_tcp: protocol == "tcp",
                has_tls: field(router, "tls").is_some_and(|tls| !is_off(tls)),
            });
        }
    }
    found
}

fn field<'v>(table: &'v Value, name: &str) -> Option<&'v Value> {
    let mut entries = table.as_table()?.iter();
    entries.find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
}
