//! Translates the keys for operating Fabio: its UI, logs, metrics, traces and runtime.

use super::keys::Keys;
use super::records::Record;
use crate::Listener;

const HARMLESS: [(&str, &str); 11] = [
    ("ui.", "tagway's dashboard has its own look"),
    ("log.level", "the variable TAGWAY_LOG sets tagway's level"),
    (
        "log.routes.format",
        "`tagway routes` shows the routes instead",
    ),
    (
        "proxy.log.routes",
        "`tagway routes` shows the routes instead",
    ),
    (
        "metrics.",
        "tagway serves its own metrics at /metrics on its admin listener",
    ),
    ("tracing.", "tagway sends traces only to otlp_endpoint"),
    ("runtime.gogc", "tagway has no garbage collector"),
    ("profile.", "tagway has no built-in profiler"),
    ("insecure", "tagway runs as any user"),
    ("aws.apigw.cert.cn", "Fabio ignores this key too"),
    ("bgp.", "tagway does not speak BGP"),
];

pub(super) fn translate(keys: &mut Keys<'_>) -> Result<(), String> {
    translate_ui(keys)?;
    translate_access_log(keys)?;
    if let Some(target) = keys.take("metrics.target") {
        let effect = "tagway pushes no metrics, and serves its own for Prometheus at /metrics on its admin listener";
        if target.value.eq_ignore_ascii_case("prometheus") {
            keys.difference(&target, effect);
        } else {
            keys.unsupported(&target, effect);
        }
    }
    for (key, effect) in [
        (
            "tracing.TracingEnabled",
            "tagway sends no spans to Zipkin, so set otlp_endpoint",
        ),
        ("bgp.enabled", "tagway announces no address by BGP"),
    ] {
        if let Some(switch) = keys.take(key)
            && switch.flag()?
        {
            keys.unsupported(&switch, effect);
        }
    }
    let threads = keys.take_or("runtime.gomaxprocs", "-1");
    if let count @ 1.. = threads.parse::<i64>("a number")? {
        keys.out.set(&["threads"], count);
    }
    keys.list_harmless(&HARMLESS);
    Ok(())
}

/// Puts the admin listener where Fabio's UI was. Without a token, its API answers only local
/// clients.
fn translate_ui(keys: &mut Keys<'_>) -> Result<(), String> {
    let access = keys.take_or("ui.access", "rw");
    if access.one_of(&["ro", "rw"])? == "ro" {
        let effect =
            "local clients may write through tagway's admin API, unless admin_token is set";
        keys.unsupported(&access, effect);
    }
    let Some(written) = keys.take("ui.addr") else {
        return Ok(());
    };
    let Ok([mut record]) = <[Record; 1]>::try_from(Record::all_in(&written)?) else {
        return Err(written.error("write one listener"));
    };
    let address = record.take("").map_or_else(|| record.require("addr"), Ok)?;
    match Listener::parse_address(&address.value) {
        Ok(address) if record.take("cs").is_none() => {
            keys.out.set(&["admin"], address.to_string());
            let effect = "this is tagway's admin listener, so point checks of /health at /readyz";
            keys.difference(&written, effect);
        }
        _ => {
            let effect = "tagway's admin listener takes only IP:PORT without TLS, so it keeps its own address";
            keys.unsupported(&written, effect);
        }
    }
    Ok(())
}

fn translate_access_log(keys: &mut Keys<'_>) -> Result<(), String> {
    let format = keys.take_or("log.access.format", "common");
    let Some(target) = keys.take("log.access.target") else {
        return Ok(());
    };
    target.one_of(&["stdout"])?;
    keys.out.set(&["access_log"], "-");
    keys.out.set(&["access_log_format"], "combined");
    match format.value.to_ascii_lowercase().as_str() {
        "combined" => {}
        "common" => keys.difference(&format, "tagway writes the combined format"),
        _ => keys.unsupported(
            &format,
            "tagway takes no template, and writes the combined format",
        ),
    }
    Ok(())
}
