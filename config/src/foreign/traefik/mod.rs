//! Translates Traefik's static file, and then the dynamic files that its file provider names.

mod dynamic;
mod file_provider;
mod static_file;
mod templates;
mod tls;

use std::path::Path;

use super::{Node, NodeValue, Translation, toml_document, yaml};

/// The top-level keys of a dynamic file.
const DYNAMIC_KEYS: [&str; 4] = ["http", "tcp", "udp", "tls"];

pub(super) fn translate(path: &Path, out: &mut Translation) -> Result<(), String> {
    let text = out.inputs.read(path)?;
    let mut root = parse(path, &text, out)?;
    let static_document = root.clone();
    let dynamic_files = file_provider::take_files(&mut root, out)?;
    // The file provider may name the static file itself, which then holds both kinds of key.
    let own_path = path.canonicalize().ok();
    let (itself, others): (Vec<_>, Vec<_>) = dynamic_files
        .into_iter()
        .partition(|file| own_path.is_some() && file.canonicalize().ok() == own_path);
    let dynamic_part = (!itself.is_empty()).then(|| take_dynamic_keys(&mut root));

    out.run(tls::translate_static, &mut root)?;
    out.run(dynamic::translate_static, &mut root)?;
    let ports = static_file::translate(&mut root, out)?;
    out.list_leftovers("", &root);

    if let Some(root) = dynamic_part {
        templates::refuse_in_values(&root).map_err(|error| error.in_file(path))?;
        translate_dynamic(root, out)?;
    }
    for path in others {
        let text = out.inputs.read(&path)?;
        templates::refuse(&text).map_err(|error| error.in_file(&path))?;
        let root = parse(&path, &text, out)?;
        translate_dynamic(root, out)?;
    }
    out.begin_file(path, &static_document);
    static_file::add_listeners(&ports, out);
    Ok(())
}

fn translate_dynamic(mut root: Node, out: &mut Translation) -> Result<(), String> {
    out.run(tls::translate_dynamic, &mut root)?;
    out.run(dynamic::translate, &mut root)?;
    // A misplaced middleware leaves its name undefined, which shuts its routes. But the default TLS
    // options apply with no name, so losing them would open every route.
    for (key, _, line) in root.leaves() {
        if key.to_ascii_lowercase().contains(".clientauth") {
            return Err(format!(
                "{}:{line}: {key} asks for client certificates, but is not under tls.options",
                out.file()
            ));
        }
    }
    out.list_leftovers("", &root);
    Ok(())
}

/// Parses a file as TOML if its name says so, or else as YAML, and makes it the current file.
fn parse(path: &Path, text: &str, out: &mut Translation) -> Result<Node, String> {
    let parsed = if has_extension(path, &["toml"]) {
        toml_document::parse(text).map(|root| (root, None))
    } else {
        yaml::parse(text)
    };
    let (mut root, second_document) = parsed.map_err(|error| error.in_file(path))?;
    // By convention, top-level keys such as `x-defaults` only hold anchors.
    if let NodeValue::Map(entries) = &mut root.value {
        entries.retain(|(key, _)| !key.starts_with("x-") && !key.starts_with(['.', '_']));
    }
    out.begin_file(path, &root);
    if let Some(line) = second_document {
        let effect = "only a file's first YAML document is read, as in Traefik";
        out.difference(line, "---", effect);
    }
    Ok(root)
}

fn take_dynamic_keys(root: &mut Node) -> Node {
    let take = |key: &str| Some((key.to_owned(), root.take(key)?));
    let value = NodeValue::Map(DYNAMIC_KEYS.into_iter().filter_map(take).collect());
    Node { line: 1, value }
}

fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    let written = path.extension().unwrap_or_default();
    extensions.iter().any(|it| written.eq_ignore_ascii_case(it))
}
