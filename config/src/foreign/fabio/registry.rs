//! Translates the `registry.*` keys: Consul, or a fixed list of route commands.

use std::path::Path;

use super::keys::Keys;
use crate::text::split_list;

const BACKENDS: [&str; 4] = ["consul", "static", "file", "custom"];
/// A check's statuses, from best to worst.
const STATUSES: [&str; 3] = ["passing", "warning", "critical"];

const HARMLESS: [(&str, &str); 7] = [
    (
        "registry.timeout",
        "tagway keeps trying until its catalog answers",
    ),
    ("registry.retry", "tagway retries with a growing delay"),
    (
        "registry.consul.register.check",
        "tagway registers with a TTL check, which it renews itself",
    ),
    (
        "registry.consul.servicemonitors",
        "consul_connections limits tagway's reads instead",
    ),
    (
        "registry.consul.pollinterval",
        "tagway uses blocking queries, and does not poll",
    ),
    (
        "registry.consul.allowstale",
        "tagway chooses the consistency of each read itself",
    ),
    (
        "registry.consul.requireconsistent",
        "tagway chooses the consistency of each read itself",
    ),
];

pub(super) fn translate(keys: &mut Keys<'_>) -> Result<(), String> {
    let written = keys.take_or("registry.backend", "consul");
    let backend = written.one_of(&BACKENDS)?;
    // Fabio reads only the keys of its backend.
    for other in BACKENDS.iter().filter(|it| **it != backend) {
        keys.take_all(&format!("registry.{other}."));
    }
    match backend {
        "consul" => translate_consul(keys)?,
        "static" => {
            keys.copy("registry.static.routes", &["fabio", "routes"]);
            keys.copy("registry.static.noroutehtml", &["fabio", "no_route_html"]);
        }
        "file" => {
            if !copy_file(keys, "registry.file.path", "routes")? {
                return Err(written.error("the backend `file` needs registry.file.path"));
            }
            copy_file(keys, "registry.file.noroutehtmlpath", "no_route_html")?;
        }
        _ => {
            let effect = "tagway does not poll a custom backend, so none of its routes is served";
            keys.unsupported(&written, effect);
        }
    }
    keys.list_harmless(&HARMLESS);
    Ok(())
}

/// Gives a key of `[fabio]` the text of the file that `key` names. Returns whether it names one.
fn copy_file(keys: &mut Keys<'_>, key: &str, to: &str) -> Result<bool, String> {
    let Some(path) = keys.take(key) else {
        return Ok(false);
    };
    let text = keys.out.inputs.read(Path::new(&path.value));
    let text = text.map_err(|cause| path.error(cause))?;
    keys.out.set(&["fabio", to], text);
    Ok(true)
}

fn translate_consul(keys: &mut Keys<'_>) -> Result<(), String> {
    translate_connection(keys)?;
    keys.copy("registry.consul.tagprefix", &["fabio", "prefix"]);
    if let Some(path) = keys.take_raw("registry.consul.kvpath") {
        keys.out.set(&["fabio", "kv_path"], path.value);
    }
    if let Some(path) = keys.take("registry.consul.noroutehtmlpath") {
        let effect = "tagway reads no page from Consul, so put it in no_route_html in [fabio]";
        keys.unsupported(&path, effect);
    }
    translate_health(keys)?;
    translate_registration(keys)
}

fn translate_connection(keys: &mut Keys<'_>) -> Result<(), String> {
    let address = keys.take_or("registry.consul.addr", "localhost:8500").value;
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", &address));
    // Fabio ignores a path.
    let authority = rest.split('/').next().unwrap_or_default();
    let url = format!("{}://{authority}", scheme.to_ascii_lowercase());
    keys.out.set(&["consul"], url);
    for (key, to) in [
        ("token", "token"),
        ("namespace", "namespace"),
        ("tls.cafile", "ca"),
        ("tls.certfile", "client_cert"),
        ("tls.keyfile", "client_key"),
    ] {
        keys.copy(&format!("registry.consul.{key}"), &["consul_api", to]);
    }
    if keys.take_flag("registry.consul.tls.insecureskipverify", false)? {
        keys.out.set(&["consul_api", "tls_verify"], false);
    }
    if let Some(folder) = keys.take("registry.consul.tls.capath") {
        if keys.out.get(&["consul_api", "ca"]).is_some() {
            keys.unsupported(
                &folder,
                "tagway trusts only the CAs in cafile, since both are set",
            );
        } else {
            keys.out.set(&["consul_api", "ca"], folder.value);
        }
    }
    Ok(())
}

fn translate_health(keys: &mut Keys<'_>) -> Result<(), String> {
    if let Some(required) = keys.take("registry.consul.checksRequired") {
        let is_all = required.one_of(&["one", "all"])? == "all";
        keys.out.set(&["fabio", "all_checks"], is_all);
    }
    let Some(written) = keys.take("registry.consul.service.status") else {
        return Ok(());
    };
    let list = written.value.to_ascii_lowercase();
    let is_listed = |status: &str| split_list(&list).any(|it| it == status);
    let Some(worst) = STATUSES.iter().rposition(|status| is_listed(status)) else {
        return Err(written.error(format!("list some of {}", STATUSES.join(", "))));
    };
    keys.out.set(&["fabio", "check_status"], STATUSES[worst]);
    if !STATUSES[..worst].iter().all(|status| is_listed(status)) {
        keys.unsupported(
            &written,
            "every status that is better than a listed one counts too",
        );
    }
    Ok(())
}

fn translate_registration(keys: &mut Keys<'_>) -> Result<(), String> {
    if !keys.take_flag("registry.consul.register.enabled", true)? {
        keys.take_all("registry.consul.register.");
        return Ok(());
    }
    let name = keys.take_or("registry.consul.register.name", "fabio");
    keys.out.set(&["register_as"], &*name.value);
    let effect = format!(
        "tagway registers as {:?} once it is ready, with its first listener's port and not the UI's",
        name.value
    );
    keys.difference(&name, effect);
    if let Some(address) = keys.take("registry.consul.register.addr") {
        keys.unsupported(
            &address,
            "tagway registers the address of its first listener",
        );
    }
    if let Some(tags) = keys.take("registry.consul.register.tags") {
        keys.unsupported(&tags, "tagway registers without tags");
    }
    Ok(())
}
