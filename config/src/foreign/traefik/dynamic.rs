//! Copies the `http`, `tcp` and `udp` sections of Traefik's dynamic files, and the static file's
//! servers transports.
//!
//! They keep Traefik's schema, under `[traefik]`, and are read by the same code as the tags. So
//! this module judges none of their keys, and only records where each was written.

use toml::Value;

use crate::foreign::{Node, NodeValue, Translation};

const CLASSES: [&str; 4] = ["routers", "middlewares", "services", "serversTransports"];

pub(super) fn translate_static(root: &mut Node, out: &mut Translation) -> Result<(), String> {
    for (key, native) in [
        ("serversTransport", "servers_transport"),
        ("tcpServersTransport", "tcp_servers_transport"),
    ] {
        if let Some(node) = root.take(key) {
            record_lines(key, &node, out);
            out.set(&["traefik", native], value(node));
        }
    }
    Ok(())
}

pub(super) fn translate(root: &mut Node, out: &mut Translation) -> Result<(), String> {
    for section in ["http", "tcp", "udp"] {
        for class in CLASSES {
            let Some(objects) = root.take(&format!("{section}.{class}")) else {
                continue;
            };
            if !matches!(objects.value, NodeValue::Map(_)) {
                let (file, line) = (out.file(), objects.line);
                return Err(format!(
                    "{file}:{line}: {section}.{class} must map names to definitions"
                ));
            }
            for (name, node) in objects.into_entries() {
                copy(section, class, &name.to_ascii_lowercase(), node, out);
            }
        }
        if root.get(section).is_some_and(Node::is_empty) {
            root.take(section);
        }
    }
    Ok(())
}

/// Copies one object. As in Traefik, the first definition of a name stands.
fn copy(section: &str, class: &str, name: &str, node: Node, out: &mut Translation) {
    let key = format!("{section}.{class}.{name}");
    let first = out.get(&["traefik", "lines", &key.to_ascii_lowercase()]);
    let is_defined = out.get(&["traefik", section, class, name]).is_some();
    if let Some(place) = first.and_then(Value::as_str).filter(|_| is_defined) {
        let effect = format!("it is left out, since {place} defines the same name");
        return out.unsupported(node.line, &key, effect);
    }
    record_lines(&key, &node, out);
    out.set(&["traefik", section, class, name], value(node));
}

/// Records the line of an object, and of each of its keys that is on another line.
fn record_lines(object: &str, node: &Node, out: &mut Translation) {
    let leaves = node.leaves().into_iter();
    let leaves = leaves.filter(|(.., line)| *line != node.line);
    let keys = leaves.map(|(path, _, line)| (format!("{object}.{path}"), line));
    for (key, line) in keys.chain([(object.to_owned(), node.line)]) {
        let place = format!("{}:{line}", out.file());
        out.set(&["traefik", "lines", &key.to_ascii_lowercase()], place);
    }
}

fn value(node: Node) -> Value {
    match node.value {
        NodeValue::Scalar(text) => Value::String(text),
        NodeValue::List(items) => Value::Array(items.into_iter().map(value).collect()),
        NodeValue::Map(entries) => {
            let entries = entries.into_iter().map(|(key, node)| (key, value(node)));
            Value::Table(entries.collect())
        }
    }
}
