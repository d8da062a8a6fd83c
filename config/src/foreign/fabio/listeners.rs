//! Translates `proxy.addr`: Fabio's listeners, with their protocols and timeouts.
//!
//! Fabio's listeners have no names, so they get those that tagway gives its own: `web`,
//! `websecure`, `tcp`, and then `web2` and so on.

use std::time::Duration;

use super::keys::{Keys, Property};
use super::records::Record;
use crate::route::looks_like_guard;

const MAX_LISTENERS: usize = 1000;
const EVERYONE: [&str; 2] = ["0.0.0.0/0", "::/0"];
/// The name of the filter that shuts a listener.
const SHUT: &str = "fabio-shut";
const PROTOCOLS: [&str; 9] = [
    "http",
    "https",
    "grpc",
    "grpcs",
    "tcp",
    "tcp+sni",
    "https+tcp+sni",
    "tcp-dynamic",
    "prometheus",
];

/// Each timeout's option on a listener, the key that is its default, and its key in `[limits]`.
const TIMEOUTS: [(&str, Option<&str>, &str); 3] = [
    ("rt", Some("proxy.readtimeout"), "read_timeout"),
    ("wt", Some("proxy.writetimeout"), "write_timeout"),
    ("it", None, "idle_timeout"),
];

/// A translated listener, with the options that the other parts translate.
pub(super) struct Listener {
    pub name: String,
    pub serves_http: bool,
    /// The `cs` option, which names a certificate source.
    pub source: Option<Property>,
    pub min_version: Option<Property>,
    pub max_version: Option<Property>,
    pub strict_match: Option<Property>,
}

pub(super) fn translate(keys: &mut Keys<'_>) -> Result<Vec<Listener>, String> {
    let list = keys.take_or("proxy.addr", ":9999");
    let mut records = Record::all_in(&list)?;
    if records.len() > MAX_LISTENERS {
        return Err(list.error(format!("the limit is {MAX_LISTENERS} listeners")));
    }
    translate_timeouts(keys, &mut records)?;
    let mut listeners = Vec::new();
    for mut record in records {
        listeners.extend(translate_one(keys, &mut record)?);
    }
    if listeners.is_empty() {
        return Err(list.error("none of these is a listener that tagway can open"));
    }
    if keys.out.get(&["listen"]).is_none() {
        keys.out.set(&["fabio", "default_listener"], false);
    }
    Ok(listeners)
}

/// Returns `None` for a kind of listener that tagway does not have.
fn translate_one(keys: &mut Keys<'_>, record: &mut Record) -> Result<Option<Listener>, String> {
    let written = record.take("").map_or_else(|| record.require("addr"), Ok)?;
    let source = record.take("cs");
    let protocol = match record.take("proto") {
        Some(protocol) => protocol.one_of(&PROTOCOLS)?,
        None if source.is_some() => "https",
        None => "http",
    };
    let (key, stem) = match (protocol, &source) {
        ("http" | "grpc", None) => ("listen", "web"),
        ("https" | "grpcs" | "https+tcp+sni", Some(_)) => ("listen_tls", "websecure"),
        ("tcp", _) | ("tcp+sni", None) => ("listen_tcp", "tcp"),
        ("tcp-dynamic", _) => {
            let effect =
                "tagway opens no port for a tag, so give each port a listener with proto=tcp";
            keys.unsupported(&written, effect);
            return Ok(None);
        }
        ("prometheus", _) => {
            let effect =
                "this port stays closed, since tagway serves /metrics on its admin listener";
            keys.unsupported(&written, effect);
            return Ok(None);
        }
        (_, Some(_)) => return Err(written.error(format!("proto={protocol} takes no cs="))),
        (_, None) => return Err(written.error(format!("proto={protocol} needs cs="))),
    };
    if written.value.contains("{{") {
        return Err(written.error("tagway does not run Go templates, so write the address itself"));
    }
    let address = crate::Listener::parse_address(&written.value).map_err(|e| written.error(e))?;
    let earlier = keys.out.get(&[key]).and_then(|it| it.as_array());
    let name = match earlier.map_or(0, Vec::len) {
        0 => stem.to_owned(),
        count => format!("{stem}{}", count + 1),
    };
    keys.out.push(&[key], format!("{name}={address}"));
    match protocol {
        "grpc" => keys.out.set(&["h2c"], true),
        "tcp+sni" | "https+tcp+sni" => keys.out.push(&["fabio", "sni_listeners"], &*name),
        "tcp" if source.is_some() => {
            let port = i64::from(address.port());
            keys.out.push(&["fabio", "tls_ports"], port);
        }
        _ => {}
    }
    let listener = Listener {
        name,
        serves_http: key != "listen_tcp",
        source,
        min_version: record.take("tlsmin"),
        max_version: record.take("tlsmax"),
        strict_match: record.take("strictmatch"),
    };
    translate_options(keys, record, &listener)?;
    Ok(Some(listener))
}

fn translate_options(
    keys: &mut Keys<'_>,
    record: &mut Record,
    listener: &Listener,
) -> Result<(), String> {
    if let Some(option) = record.take("pxyproto")
        && option.flag()?
    {
        keys.out
            .set(&["proxy_protocol", &listener.name], EVERYONE.to_vec());
        let effect = "every connection must begin with a PROXY header, which Fabio left optional. To admit other clients, name the load balancers in [proxy_protocol]";
        keys.difference(&option, effect);
    }
    for (name, option) in record.leftovers() {
        match name {
            "pxytimeout" => keys.difference(&option, "limits.header_timeout applies instead"),
            "tlsciphers" => {
                let effect = "tagway offers only suites with forward secrecy and AEAD";
                keys.difference(&option, effect);
            }
            _ if looks_like_guard(name) || name.starts_with("client") => {
                shut(
                    keys,
                    listener,
                    &option,
                    "this unknown option may be a guard",
                );
            }
            _ => keys.unsupported(&option, "this option is unknown, and has no effect"),
        }
    }
    Ok(())
}

/// tagway's timeouts hold for all listeners, so each is the longest that a listener asks for.
fn translate_timeouts(keys: &mut Keys<'_>, records: &mut [Record]) -> Result<(), String> {
    for (name, default_key, limit) in TIMEOUTS {
        let default = default_key.and_then(|key| keys.take(key));
        let mut asked: Vec<(Duration, Property)> = Vec::new();
        for record in &mut *records {
            if let Some(option) = record.take(name).or_else(|| default.clone()) {
                asked.extend(option.duration()?.map(|duration| (duration, option)));
            }
        }
        let Some((longest, option)) = asked.iter().max_by_key(|(duration, _)| *duration) else {
            continue;
        };
        keys.set_duration(&["limits", limit], *longest);
        if asked.iter().filter(|(it, _)| it == longest).count() < records.len() {
            let effect = format!("limits.{limit} holds for all listeners, and is {longest:?}");
            keys.difference(option, effect);
        }
    }
    Ok(())
}

/// Makes a listener refuse every client, because of `property`.
pub(super) fn shut(keys: &mut Keys<'_>, listener: &Listener, property: &Property, cause: &str) {
    let name = &listener.name;
    keys.out.set(&["filter", SHUT, "type"], "deny");
    keys.out
        .set(&["filter", SHUT, "networks"], EVERYONE.to_vec());
    keys.out.push(&["listener_filters", name], SHUT);
    let effect = format!("{cause}, so the routes of the listener {name} are shut");
    keys.unsupported(property, effect);
}

/// Shuts every listener if a `proxy.*` key that nothing has taken looks like a guard.
pub(super) fn shut_for_unknown_guards(keys: &mut Keys<'_>, listeners: &[Listener]) {
    let mut names = keys.remaining();
    names.retain(|name| {
        let name = name.to_lowercase();
        name.strip_prefix("proxy.").is_some_and(looks_like_guard)
    });
    // One key is enough. The others are listed with all that is left over.
    if let Some(property) = names.iter().find_map(|name| keys.take(name)) {
        for listener in listeners {
            shut(keys, listener, &property, "this unknown key may be a guard");
        }
    }
}
