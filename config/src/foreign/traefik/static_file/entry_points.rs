//! Translates `entryPoints` to ports and to `[traefik.entry_points.NAME]` tables.

use std::num::NonZeroU16;

use toml::{Table, Value};

use super::keys::{Keys, NO_EFFECT};
use super::ports::{Kind, Port};
use super::transport::Transports;
use crate::check_name;
use crate::foreign::{Node, Translation};
use crate::route::looks_like_guard;
use crate::text::{closest, format_duration};

/// Each key of `http.encodedCharacters`, with the escape that it allows.
const ENCODED_CHARACTERS: [(&str, &str); 7] = [
    ("allowEncodedSlash", "%2F"),
    ("allowEncodedBackSlash", "%5C"),
    ("allowEncodedNullCharacter", "%00"),
    ("allowEncodedSemicolon", "%3B"),
    ("allowEncodedPercent", "%25"),
    ("allowEncodedQuestionMark", "%3F"),
    ("allowEncodedHash", "%23"),
];

pub(super) fn translate(root: &mut Keys) -> Result<Vec<Port>, String> {
    let entries = root.take("entryPoints").map(Node::into_entries);
    let (all_ports, all_tables) = take_addresses(root, entries.unwrap_or_default())?;
    let all = all_ports.into_iter().zip(all_tables);
    let (udp, tcp): (Vec<_>, Vec<_>) = all.partition(|(port, _)| port.kind == Some(Kind::Udp));
    let (mut ports, tables): (Vec<_>, Tables) = tcp.into_iter().unzip();
    let mut transports = Transports::default();
    for (index, (key, node)) in tables.into_iter().enumerate() {
        root.read_table(&key, node, |keys| {
            transports.read(keys)?;
            entry_point(keys, index, &mut ports)
        })?;
    }
    transports.write(root);
    share_trusted_proxies(&ports, root.out);
    for (port, (key, node)) in udp {
        root.read_table(&key, node, |keys| udp_entry_point(keys, &port.name))?;
        ports.push(port);
    }
    // Traefik takes HTTP/2 without TLS on every entry point.
    root.out.set(&["h2c"], true);
    Ok(ports)
}

/// The path and the remaining keys of each entry point.
type Tables = Vec<(String, Node)>;

/// Returns the ports, and their tables in the same order.
fn take_addresses(root: &mut Keys, entries: Tables) -> Result<(Vec<Port>, Tables), String> {
    if entries.is_empty() {
        let table = ("entryPoints.http".to_owned(), Node::empty(1));
        return Ok((vec![Port::new("http", ":80")?], vec![table]));
    }
    let (mut ports, mut tables) = (Vec::<Port>::new(), Tables::new());
    for (written, mut node) in entries {
        let key = format!("entryPoints.{written}");
        let address = node.take("address").unwrap_or(Node::empty(node.line));
        let error = |cause: String| root.error(address.line, &key, &cause);
        let text = address.text().map(|it| it.trim().to_ascii_lowercase());
        let text = text.ok_or_else(|| error("give it an address, as in \":80\"".into()))?;
        let name = written.trim().to_ascii_lowercase();
        check_name(&name).map_err(error)?;
        if ports.iter().any(|port| port.name == name) {
            return Err(error(
                "another entry point has this name, in another letter case".into(),
            ));
        }
        let udp_address = text.strip_suffix("/udp");
        let written = udp_address.unwrap_or(text.trim_end_matches("/tcp"));
        let mut port = Port::new(&name, written).map_err(error)?;
        port.kind = udp_address.map(|_| Kind::Udp);
        ports.push(port);
        tables.push((key, node));
    }
    Ok((ports, tables))
}

fn udp_entry_point(keys: &mut Keys, name: &str) -> Result<(), String> {
    let mut table = Table::new();
    if let Some(timeout) = keys.duration("udp.timeout")? {
        table.insert("udp_timeout".into(), format_duration(timeout).into());
    }
    keys.discard_if_empty("udp");
    keys.differ(&["asDefault", "transport", "observability"], NO_EFFECT);
    keys.out.set(&["traefik", "entry_points", name], table);
    Ok(())
}

fn entry_point(keys: &mut Keys, index: usize, ports: &mut [Port]) -> Result<(), String> {
    let mut table = Table::new();
    if keys.flag("asDefault")? == Some(true) {
        table.insert("as_default".into(), true.into());
    }
    let middlewares = keys.list("http.middlewares")?;
    if !middlewares.is_empty() {
        table.insert("middlewares".into(), middlewares.into());
    }
    let except_acme = keys.flag("allowACMEByPass")? == Some(true);
    keys.within("http.redirections.entryPoint", |keys| {
        // Behind a load balancer that ends TLS, an entry point may redirect to itself.
        let own_kind = ports[index].kind.or(Some(Kind::Plain));
        let redirect = redirection(keys, except_acme, index, ports)?;
        ports[index].kind = own_kind;
        table.extend(redirect.map(|it| ("redirect".to_owned(), it.into())));
        Ok(())
    })?;
    keys.within("http.tls", |keys| {
        ports[index].kind = Some(Kind::Tls);
        table.insert("tls".into(), router_tls(keys)?.into());
        shut_for_unknown_guards(keys, &mut table);
        Ok(())
    })?;
    keys.within("forwardedHeaders", |keys| {
        ports[index].trusted_proxies = trusted_networks(keys)?;
        let effect = "tagway removes the headers that Connection names";
        keys.refuse(&["connection"], effect);
        let effect = "tagway always appends the client to X-Forwarded-For";
        keys.refuse(&["notAppendXForwardedFor"], effect);
        Ok(())
    })?;
    keys.within("proxyProtocol", |keys| {
        table.insert("proxy_protocol".into(), trusted_networks(keys)?.into());
        Ok(())
    })?;
    paths(keys, &mut table)?;
    keys.within("http3", |keys| {
        ports[index].http3_line = Some(keys.line());
        let port = keys.parsed("advertisedPort", |text| {
            text.parse::<u16>().map_err(|_| "write a port".into())
        })?;
        // As in Traefik, 0 means the entry point's own port.
        if let Some(port) = port.filter(|port| *port != 0) {
            table.insert("http3_port".into(), i64::from(port).into());
        }
        Ok(())
    })?;
    keys.differ(
        &["observability"],
        "logs, metrics and traces cover every listener",
    );
    let tuning = [
        "udp",
        "http2.maxDecoderHeaderTableSize",
        "http2.maxEncoderHeaderTableSize",
    ];
    keys.differ(&tuning, NO_EFFECT);
    for key in ["http.redirections", "http", "http2"] {
        keys.discard_if_empty(key);
    }
    shut_for_unknown_guards(keys, &mut table);
    let name = &ports[index].name;
    keys.out.set(&["traefik", "entry_points", name], table);
    Ok(())
}

/// Returns `None` for a redirection that leads nowhere, which Traefik leaves out too.
fn redirection(
    keys: &mut Keys,
    except_acme: bool,
    from: usize,
    ports: &mut [Port],
) -> Result<Option<Table>, String> {
    let mut table = Table::new();
    let scheme = keys.parsed("scheme", |text| match text.parse::<http::uri::Scheme>() {
        Ok(_) => Ok(text.to_ascii_lowercase()),
        Err(_) => Err("write a scheme, such as https".into()),
    })?;
    let scheme = scheme.unwrap_or_else(|| "https".into());
    let (permanent, priority) = (keys.flag("permanent")?, keys.number("priority")?);
    table.extend(permanent.map(|it| ("permanent".to_owned(), it.into())));
    table.extend(priority.map(|it| ("priority".to_owned(), it.into())));
    if except_acme {
        table.insert("except_acme".into(), true.into());
    }
    let line = keys.line_of("to");
    let to = keys.text("to")?.unwrap_or_default().to_ascii_lowercase();
    let number = to.strip_prefix(':').and_then(|it| it.parse().ok());
    let mut number = number.map(NonZeroU16::get);
    if let Some(target) = ports.iter_mut().find(|port| port.name == to) {
        number = Some(target.address.port()).filter(|number| *number != 0);
        if scheme == "https" {
            target.kind = Some(Kind::Tls);
        }
        let from = ports[from].name.clone();
        keys.out.redirect_targets.push((from, to));
    }
    let Some(number) = number else {
        let effect = "it names neither an entry point nor a :PORT, so nothing is redirected";
        keys.unsupported(line, "to", effect);
        return Ok(None);
    };
    table.insert("scheme".into(), scheme.into());
    table.insert("port".into(), i64::from(number).into());
    Ok(Some(table))
}

fn router_tls(keys: &mut Keys) -> Result<Table, String> {
    let mut table = Table::new();
    for (key, own) in [("options", "options"), ("certResolver", "cert_resolver")] {
        table.extend(keys.text(key)?.map(|it| (own.to_owned(), it.into())));
    }
    let mut domains = Vec::new();
    let entries = keys.take("domains").map(Node::into_items);
    for (index, node) in entries.into_iter().flatten().enumerate() {
        keys.read_table(&format!("domains[{index}]"), node, |keys| {
            let mut domain = Table::new();
            let main = keys.text("main")?.unwrap_or_default();
            domain.insert("main".into(), main.into());
            domain.insert("sans".into(), keys.list("sans")?.into());
            domains.push(domain);
            Ok(())
        })?;
    }
    if !domains.is_empty() {
        table.insert("domains".into(), domains.into());
    }
    Ok(table)
}

fn trusted_networks(keys: &mut Keys) -> Result<Vec<String>, String> {
    let networks = keys.networks("trustedIPs")?;
    if keys.flag("insecure")? == Some(true) {
        return Ok(vec!["0.0.0.0/0".into(), "::/0".into()]);
    }
    Ok(networks)
}

/// Translates the keys that say which paths and queries are passed on.
fn paths(keys: &mut Keys, table: &mut Table) -> Result<(), String> {
    let mut refused = Vec::new();
    for (key, escape) in ENCODED_CHARACTERS {
        if keys.flag(&format!("http.encodedCharacters.{key}"))? == Some(false) {
            refused.push(escape);
        }
    }
    if !refused.is_empty() {
        table.insert("refused_escapes".into(), refused.into());
    }
    let line = keys.line_of("http.sanitizePath");
    if keys.flag("http.sanitizePath")? == Some(false) {
        let effect =
            "tagway always resolves dot segments; to keep `//` in paths, set merge_slashes = false";
        keys.unsupported(line, "http.sanitizePath", effect);
    }
    let effect = "a query is passed on as it is";
    keys.refuse(&["http.encodeQuerySemicolons"], effect);
    Ok(())
}

/// Shuts the entry point's routers if one of the keys that are left may be a guard.
fn shut_for_unknown_guards(keys: &mut Keys, table: &mut Table) {
    let may_guard =
        |word: &str| looks_like_guard(word) || closest(word, &["middlewares", "options"]).is_some();
    for (path, _, line) in keys.rest().leaves() {
        let key = path.split('[').next().unwrap_or_default();
        if key.to_ascii_lowercase().split('.').any(may_guard) && keys.take(key).is_some() {
            let effect =
                "the key is unknown and may be a guard, so the entry point's routers are shut";
            keys.unsupported(line, key, effect);
            table.insert("shut".into(), format!("its key {key:?} is unknown").into());
        }
    }
}

/// Sets `trusted_proxies` for all listeners if the entry points agree, and else for each.
fn share_trusted_proxies(ports: &[Port], out: &mut Translation) {
    let agree = ports
        .windows(2)
        .all(|it| it[0].trusted_proxies == it[1].trusted_proxies);
    for port in ports.iter().filter(|it| !it.trusted_proxies.is_empty()) {
        let networks = Value::from(port.trusted_proxies.clone());
        if agree {
            out.set(&["trusted_proxies"], networks);
        } else {
            out.set(
                &["traefik", "entry_points", &port.name, "trusted_proxies"],
                networks,
            );
        }
    }
}
