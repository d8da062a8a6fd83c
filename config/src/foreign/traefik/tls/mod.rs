//! Translates Traefik's certificate resolvers, certificates and TLS options.

mod dns_challenge;
mod options;
mod resolvers;

use toml::Table;

use crate::foreign::{Node, NodeValue, Translation};

pub(super) fn translate_static(root: &mut Node, out: &mut Translation) -> Result<(), String> {
    // Traefik starts with no certificate, and has a self-signed one for hosts that lack their own.
    out.set(&["tls", "self_signed"], true);
    for (name, resolver) in entries(root, "certificatesResolvers") {
        resolvers::translate(&name, resolver, out);
    }
    Ok(())
}

pub(super) fn translate_dynamic(root: &mut Node, out: &mut Translation) -> Result<(), String> {
    let listed = root.take("tls.certificates").map(Node::into_items);
    for (index, mut node) in listed.into_iter().flatten().enumerate() {
        // Traefik puts every certificate in the default store, whichever stores it names.
        node.take("stores");
        certificate(&format!("tls.certificates[{index}]"), node, false, out);
    }
    for (name, store) in entries(root, "tls.stores") {
        translate_store(&name, store, out);
    }
    for (name, node) in entries(root, "tls.options") {
        options::translate(&name, node, out);
    }
    if root.get("tls").is_some_and(Node::is_empty) {
        root.take("tls");
    }
    Ok(())
}

fn translate_store(name: &str, mut store: Node, out: &mut Translation) {
    let path = format!("tls.stores.{name}");
    if !name.eq_ignore_ascii_case("default") {
        let effect = "only the store named default is used, as in Traefik";
        return out.difference(store.line, &path, effect);
    }
    if let Some(node) = store.take("defaultCertificate").filter(|it| !it.is_empty()) {
        certificate(&format!("{path}.defaultCertificate"), node, true, out);
    }
    if let Some(node) = store.take("defaultGeneratedCert") {
        let effect = "no default certificate is ordered: a host gets one if its router has a certResolver, or if acme.json covers it";
        out.unsupported(node.line, &format!("{path}.defaultGeneratedCert"), effect);
    }
    out.list_leftovers(&path, &store);
}

/// Translates one `certFile` and its `keyFile`.
fn certificate(path: &str, mut node: Node, is_default: bool, out: &mut Translation) {
    let (chain, key) = (text(&mut node, "certFile"), text(&mut node, "keyFile"));
    if let (Some(chain), Some(key)) = (chain, key) {
        let mut table = Table::new();
        table.insert("cert".into(), chain.into());
        table.insert("key".into(), key.into());
        if is_default {
            table.insert("default".into(), true.into());
        }
        out.push(&["tls", "certificate"], table);
    } else {
        let effect = "the certificate is not served, since it needs a certFile and a keyFile";
        out.unsupported(node.line, path, effect);
    }
    out.list_leftovers(path, &node);
}

/// Takes the entries of the map at `path`. Any other value is left, and so gets listed.
fn entries(node: &mut Node, path: &str) -> Vec<(String, Node)> {
    let is_map = |node: &Node| matches!(node.value, NodeValue::Map(_));
    if !node.get(path).is_some_and(is_map) {
        return Vec::new();
    }
    node.take(path).map(Node::into_entries).unwrap_or_default()
}

/// Takes the text at `path`, or returns `None` if it is blank. A list or a map is left.
fn text(node: &mut Node, path: &str) -> Option<String> {
    let found = node.get(path)?;
    let text = found.text().map(|text| text.trim().to_owned());
    if text.is_some() || found.is_empty() {
        node.take(path);
    }
    text.filter(|text| !text.is_empty())
}

/// Takes the list at `path`. A map is left, and so is a list that holds more than texts.
fn texts(node: &mut Node, path: &str) -> Vec<String> {
    let Some(found) = node.get(path) else {
        return Vec::new();
    };
    let items = found.clone().into_items();
    if !items.iter().all(|item| item.text().is_some()) {
        return Vec::new();
    }
    let texts = found.texts();
    node.take(path);
    texts.iter().map(|text| text.trim().to_owned()).collect()
}
