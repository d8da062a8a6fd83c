//! Translates the `proxy.*` keys that say how requests are handled: matching, timeouts, headers,
//! compression and logins.

use std::net::IpAddr;
use std::time::Duration;

use super::keys::Keys;
use super::listeners::Listener;
use super::records::Record;
use crate::check_name;

/// Stands for no limit on the wait for a response, which tagway's `timeout` cannot say.
const LONG_WAIT: Duration = Duration::from_secs(24 * 3600);
const MIN_PRELOAD_SECONDS: i64 = 365 * 24 * 3600;
/// The name of the filter that compresses responses.
const GZIP: &str = "fabio-gzip";

const HARMLESS: [(&str, &str); 7] = [
    (
        "proxy.strategy",
        "tagway draws two instances by weight, and takes the less loaded",
    ),
    (
        "proxy.maxconn",
        "upstream.idle_timeout and upstream.max_requests limit tagway's connections instead",
    ),
    (
        "proxy.keepalivetimeout",
        "tagway closes an idle connection to an instance after upstream.idle_timeout",
    ),
    (
        "proxy.flushinterval",
        "tagway sends each part of a response at once",
    ),
    (
        "proxy.globalflushinterval",
        "tagway sends each part of a response at once",
    ),
    (
        "proxy.grpc",
        "tagway relays gRPC without a limit on a message's size, and drain_timeout ends its calls",
    ),
    ("glob.cache.size", "tagway compiles each glob once"),
];

pub(super) fn translate(keys: &mut Keys<'_>, listeners: &[Listener]) -> Result<(), String> {
    translate_matching(keys)?;
    translate_timeouts(keys)?;
    translate_headers(keys);
    translate_hsts(keys)?;
    translate_gzip(keys, listeners);
    let schemes = keys.take_or("proxy.auth", "");
    for mut scheme in Record::all_in(&schemes)? {
        translate_auth_scheme(keys, &mut scheme)?;
    }
    keys.list_harmless(&HARMLESS);
    Ok(())
}

fn translate_matching(keys: &mut Keys<'_>) -> Result<(), String> {
    if let Some(matcher) = keys.take("proxy.matcher") {
        let matcher = matcher.one_of(&["prefix", "iprefix", "glob"])?;
        keys.out.set(&["fabio", "matcher"], matcher);
    }
    if let Some(disabled) = keys.take("glob.matching.disabled")
        && disabled.flag()?
    {
        keys.difference(&disabled, "a host with a wildcard still matches as a glob");
    }
    if let Some(status) = keys.take("proxy.noroutestatus") {
        let code @ 200..=999 = status.parse::<i64>("a status code")? else {
            return Err(status.error("the status must be from 200 to 999"));
        };
        keys.out.set(&["fabio", "no_route_status"], code);
    }
    Ok(())
}

fn translate_timeouts(keys: &mut Keys<'_>) -> Result<(), String> {
    let wait = keys.take_or("proxy.responseheadertimeout", "0s");
    let limit = wait.duration()?;
    keys.set_duration(&["timeout"], limit.unwrap_or(LONG_WAIT));
    let effect = match limit {
        Some(_) => "the timeout also limits a pause within a response",
        None => "Fabio waits for a response without limit, and tagway for 24 hours",
    };
    keys.difference(&wait, effect);
    keys.copy_duration("proxy.dialtimeout", &["upstream", "connect_timeout"])?;
    keys.copy_duration("proxy.idleconntimeout", &["upstream", "idle_timeout"])?;
    keys.copy_duration("proxy.shutdownwait", &["drain_timeout"])?;
    keys.copy_duration("proxy.deregistergraceperiod", &["shutdown_delay"])
}

fn translate_headers(keys: &mut Keys<'_>) {
    keys.copy("proxy.header.clientip", &["fabio", "client_ip_header"]);
    keys.copy("proxy.header.requestid", &["fabio", "request_id_header"]);
    keys.copy("proxy.header.tls", &["fabio", "tls_header"]);
    keys.copy("proxy.header.tls.value", &["fabio", "tls_header_value"]);
    if let Some(address) = keys.take("proxy.localip") {
        if address.value.parse::<IpAddr>().is_ok() {
            keys.out.set(&["fabio", "local_ip"], address.value);
        } else {
            let effect =
                "tagway takes an IP address and runs no Go template, so Forwarded has no by=";
            keys.unsupported(&address, effect);
        }
    }
}

fn translate_hsts(keys: &mut Keys<'_>) -> Result<(), String> {
    let max_age = keys.take_or("proxy.header.sts.maxage", "0");
    let seconds: i64 = max_age.parse("a number of seconds")?;
    let subdomains = keys.take_flag("proxy.header.sts.subdomains", false)?;
    let preload = keys.take_or("proxy.header.sts.preload", "false");
    if seconds <= 0 {
        return Ok(());
    }
    keys.out.set(&["tls", "hsts"], format!("{seconds}s"));
    keys.out.set(&["tls", "hsts_subdomains"], subdomains);
    if !preload.flag()? {
        return Ok(());
    }
    if subdomains && seconds >= MIN_PRELOAD_SECONDS {
        keys.out.set(&["tls", "hsts_preload"], true);
    } else {
        let effect = "tagway leaves `preload` out, since browsers take it only with subdomains and an age of a year";
        keys.difference(&preload, effect);
    }
    Ok(())
}

fn translate_gzip(keys: &mut Keys<'_>, listeners: &[Listener]) {
    let Some(types) = keys.take("proxy.gzip.contenttype") else {
        return;
    };
    keys.out.set(&["filter", GZIP, "type"], "compress");
    for listener in listeners.iter().filter(|it| it.serves_http) {
        keys.out.push(&["listener_filters", &listener.name], GZIP);
    }
    let effect = "tagway compresses every text-like type, whatever the expression says, and may use brotli or zstd";
    keys.difference(&types, effect);
}

/// Defines the filter that a route's `auth=` names. Without that filter, the route is shut.
fn translate_auth_scheme(keys: &mut Keys<'_>, scheme: &mut Record) -> Result<(), String> {
    let (written, kind) = (scheme.require("name")?, scheme.require("type")?);
    let name = written.value.to_ascii_lowercase();
    let shut = |cause: &str| format!("{cause}, so the routes with auth={name} are shut");
    if !kind.value.eq_ignore_ascii_case("basic") {
        keys.unsupported(&kind, shut("the only type is basic"));
        return Ok(());
    }
    if let Err(cause) = check_name(&name) {
        keys.unsupported(&written, shut(&cause));
        return Ok(());
    }
    if keys.out.get(&["filter", &name]).is_some() {
        return Err(written.error(format!("the name {name:?} is taken, in some letter case")));
    }
    let file = scheme.require("file")?;
    let realm = scheme.take("realm");
    // tagway follows the file whether or not `refresh` asks for it.
    scheme.take("refresh");
    if let Some((_, option)) = scheme.leftovers().first() {
        keys.unsupported(option, shut("this unknown option may be a guard"));
        return Ok(());
    }
    keys.out.watch(file.value.clone().into());
    keys.out.set(&["filter", &name, "type"], "basic_auth");
    keys.out.set(&["filter", &name, "file"], file.value);
    if let Some(realm) = realm {
        keys.out.set(&["filter", &name, "realm"], realm.value);
    }
    Ok(())
}
