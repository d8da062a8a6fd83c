//! Translates the entry points, providers, logs and metrics of Traefik's static file.
//!
//! A listener's kind may depend on the routers that name it. So [`translate`] returns the ports,
//! and [`add_listeners`] makes listeners of them once the dynamic files are translated.

mod entry_points;
mod keys;
mod observability;
mod ports;
mod providers;
mod transport;

pub(super) use ports::add_listeners;

use crate::foreign::{Node, Translation};
use keys::Keys;
use ports::Port;

pub(super) fn translate(root: &mut Node, out: &mut Translation) -> Result<Vec<Port>, String> {
    let mut keys = Keys::root(root, out);
    let mut ports = entry_points::translate(&mut keys)?;
    providers::translate(&mut keys)?;
    observability::translate(&mut keys, &mut ports)?;
    rule_syntax(&mut keys)?;
    api(&mut keys)?;
    experimental(&mut keys)?;
    keys.differ(
        &["global.checkNewVersion", "global.sendAnonymousUsage"],
        "tagway never calls home",
    );
    let effect = "tagway always appends the client to X-Forwarded-For";
    keys.refuse(&["global.notAppendXForwardedFor"], effect);
    keys.discard_if_empty("global");
    Ok(ports)
}

fn rule_syntax(root: &mut Keys) -> Result<(), String> {
    root.discard_if_empty("core");
    let key = "core.defaultRuleSyntax";
    let line = root.line_of(key);
    match root.text(key)?.map(|it| it.to_ascii_lowercase()).as_deref() {
        Some(syntax @ ("v2" | "v3")) => root.out.set(&["traefik", "rule_syntax"], syntax),
        Some(_) => return Err(root.error(line, key, "write v2 or v3")),
        None => {}
    }
    Ok(())
}

fn api(root: &mut Keys) -> Result<(), String> {
    root.within("api", |api| {
        let line = api.line_of("insecure");
        if api.flag("insecure")? == Some(true) {
            let effect = "the dashboard is never served without a guard: use tagway's admin listener, or a guarded router to api@internal";
            api.unsupported(line, "insecure", effect);
        }
        let effect = "a router to api@internal serves tagway's dashboard at /dashboard/, and Traefik's API is not served";
        api.difference(api.line(), "", effect);
        api.discard(&["dashboard", "debug", "disableDashboardAd", "dashboardName"]);
        api.refuse(&["basePath"], "the dashboard stays at /dashboard/");
        Ok(())
    })
}

fn experimental(root: &mut Keys) -> Result<(), String> {
    root.within("experimental", |experimental| {
        for key in ["plugins", "localPlugins"] {
            let plugins = experimental.take(key).map(Node::into_entries);
            for (name, plugin) in plugins.unwrap_or_default() {
                let effect = format!(
                    "tagway runs no plugins, so each router that uses the plugin {name:?} is shut"
                );
                experimental.unsupported(plugin.line, &format!("{key}.{name}"), effect);
            }
        }
        let switches = ["abortOnPluginFailure", "fastProxy", "otlpLogs", "http3"];
        experimental.differ(&switches, keys::NO_EFFECT);
        Ok(())
    })?;
    root.differ(&["pilot", "hub"], "tagway does not connect to this service");
    Ok(())
}
