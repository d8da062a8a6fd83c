//! Writes all layers of a config as one file, for `tagway migrate --print-config`.
//!
//! The file is meant for version control, so tokens stay out of it. A comment says
//! how to give each of them.

use std::path::PathBuf;
use std::time::Duration;

use toml::{Table, Value};

use crate::acme_dns::TSIG_SECRET_VARIABLE;
use crate::text::format_duration;
use crate::{Config, Listener, Overrides, Secret, Switch, mask};

/// The keys that hold a secret, each with the variable that can replace it.
const SECRETS: [(&str, &str); 7] = [
    ("admin_token", "TAGWAY_ADMIN_TOKEN"),
    ("admin_read_token", "TAGWAY_ADMIN_READ_TOKEN"),
    ("rollout_webhook", "TAGWAY_ROLLOUT_WEBHOOK"),
    ("consul_api.token", "CONSUL_HTTP_TOKEN"),
    ("consul_api.http_auth", "CONSUL_HTTP_AUTH"),
    ("nomad_api.token", "NOMAD_TOKEN"),
    ("nomad_api.http_auth", "NOMAD_HTTP_AUTH"),
];
/// The keys whose URL may hold a password.
const URLS: [(&str, &str); 3] = [
    ("consul", "TAGWAY_CONSUL"),
    ("nomad", "TAGWAY_NOMAD"),
    ("otlp_endpoint", "TAGWAY_OTLP_ENDPOINT"),
];

/// Renders the merged files with the flags laid over them. `config` is what they load as.
pub(super) fn render(files: Table, flags: &Overrides, config: &Config) -> Result<String, String> {
    let entries = files.into_iter();
    let mut table: Table = entries
        .map(|(key, it)| (key.replace('-', "_"), it))
        .collect();
    table.extend(flag_keys(flags, config));
    table.remove("traefik_config");
    table.remove("fabio_config");
    if let Some(Value::Table(traefik)) = table.get_mut("traefik") {
        traefik.remove("lines");
    }
    let mut comments = remove_secrets(&mut table);
    comments.extend(config.findings.iter().map(ToString::to_string));
    let keys = toml::to_string(&table).map_err(|cause| cause.to_string())?;
    if keys.contains("PRIVATE KEY-----") {
        comments.push(
            "This file holds a private key, as the files that it came from do. Keep it secret."
                .into(),
        );
    }
    let mut text = String::from("# Written by `tagway migrate --print-config`.\n");
    for comment in comments {
        text.push_str(&format!("# {comment}\n"));
    }
    Ok(format!("{text}\n{}", keys.trim_end()))
}

/// Returns a key for each flag that is given.
fn flag_keys(flags: &Overrides, config: &Config) -> Table {
    let text = |text: &Option<String>| text.clone().map(Value::from);
    let list = |items: &[String]| (!items.is_empty()).then(|| Value::from(items.to_vec()));
    let path = |path: &Option<PathBuf>| Some(path.as_ref()?.display().to_string().into());
    let secret = |secret: &Option<Secret>| Some(secret.as_ref()?.reveal().into());
    let duration = |duration: Option<Duration>| Some(format_duration(duration?).into());
    let switch = |switch: &Option<Switch>| match switch.as_ref()? {
        Switch::On(Some(url)) => Some(Value::from(url.as_str())),
        switch => Some(Value::from(*switch != Switch::Off)),
    };
    let listeners = |flag: &str| {
        let all = config.startup.listeners.iter();
        let written = |it: &Listener| format!("{}={}", it.name, it.address);
        let of_kind = all.filter(|it| it.flag() == flag).map(written);
        Value::from(Vec::from_iter(of_kind))
    };
    let word = |name: String| Value::from(name.to_lowercase());
    let dialects = Vec::from_iter(config.routing.dialects.iter().map(ToString::to_string));
    let (tls, tcp) = (flags.listen_tls.as_ref(), flags.listen_tcp.as_ref());
    let udp = flags.listen_udp.as_ref();
    let threads = flags.threads.and_then(|it| i64::try_from(it.get()).ok());
    let http3_port = flags.http3_port.map(|it| i64::from(it.get()));
    let log_format = flags.log_format.map(|it| word(format!("{it:?}")));
    let access_log_format = flags.access_log_format.map(|it| word(format!("{it:?}")));
    let connect = text(&config.startup.connect).unwrap_or(false.into());
    let keys: [(&str, Option<Value>); _] = [
        (
            "listen",
            flags.listen.first().map(|_| listeners("--listen")),
        ),
        ("listen_tls", tls.map(|_| listeners("--listen-tls"))),
        ("listen_tcp", tcp.map(|_| listeners("--listen-tcp"))),
        ("listen_udp", udp.map(|_| listeners("--listen-udp"))),
        ("cert_dir", path(&flags.cert_dir)),
        ("error_pages", path(&flags.error_pages)),
        ("admin", flags.admin.map(|it| it.to_string().into())),
        ("admin_token", secret(&flags.admin_token)),
        ("admin_read_token", secret(&flags.admin_read_token)),
        ("rollout_webhook", secret(&flags.rollout_webhook)),
        ("consul", switch(&flags.consul)),
        ("connect", flags.connect.as_ref().map(|_| connect)),
        ("consul_tagged_address", text(&flags.consul_tagged_address)),
        ("nomad", switch(&flags.nomad)),
        ("nomad_namespaces", list(&flags.nomad_namespaces)),
        ("datacenter", text(&flags.datacenter)),
        ("failover", list(&flags.failover)),
        ("kv_prefix", text(&flags.kv_prefix)),
        ("secret_prefix", text(&flags.secret_prefix)),
        ("color_routes", flags.color_routes.map(Value::from)),
        ("tags", list(&dialects)),
        ("state_dir", path(&flags.state_dir)),
        ("threads", threads.map(Value::from)),
        ("reuse_port", flags.reuse_port.map(Value::from)),
        ("http3", flags.http3.map(Value::from)),
        ("http3_port", http3_port.map(Value::from)),
        ("register_as", text(&flags.register_as)),
        ("shutdown_delay", duration(flags.shutdown_delay)),
        ("drain_timeout", duration(flags.drain_timeout)),
        ("log_format", log_format),
        ("access_log", path(&flags.access_log)),
        ("access_log_format", access_log_format),
        ("otlp_endpoint", secret(&flags.otlp_endpoint)),
    ];
    let given = |(key, value): (&str, Option<Value>)| Some((key.to_owned(), value?));
    keys.into_iter().filter_map(given).collect()
}

/// Removes the value at a dotted path.
fn remove(table: &mut Table, path: &str) -> Option<Value> {
    match path.split_once('.') {
        Some((first, rest)) => remove(table.get_mut(first)?.as_table_mut()?, rest),
        None => table.remove(path),
    }
}

/// Masks the credentials in Traefik's URLs, and drops the settings of its plugins. A plugin keeps
/// its name, so that its routers stay shut.
fn mask_traefik_secrets(path: &str, value: &mut Value, comments: &mut Vec<String>) {
    let keys = path.to_ascii_lowercase();
    let is_plugin = keys.contains(".middlewares.") && keys.split('.').nth(4) == Some("plugin");
    let is_url = keys.ends_with(".url") || keys.ends_with(".address");
    match value {
        Value::Table(plugins) if is_plugin => {
            for (_, settings) in plugins.iter_mut() {
                *settings = Table::new().into();
            }
        }
        Value::Table(table) => {
            for (key, value) in table.iter_mut() {
                mask_traefik_secrets(&format!("{path}.{key}"), value, comments);
            }
        }
        Value::Array(items) => {
            for item in items {
                mask_traefik_secrets(path, item, comments);
            }
        }
        Value::String(url) if is_url && mask(url) != *url => {
            *url = mask(url);
            comments.push(format!("{path:?} held a secret. Write it in again."));
        }
        _ => {}
    }
}

/// Removes the TSIG secret of the table at `path`, and those of its resolvers.
fn remove_tsig_secrets(path: &str, table: &mut Table, comments: &mut Vec<String>) {
    if remove(table, "dns.rfc2136.tsig_secret").is_some() {
        comments.push(format!(
            "The `tsig_secret` of {path:?} is left out, since it is a secret. Add `tsig_secret_file`, or set the variable {TSIG_SECRET_VARIABLE}."
        ));
    }
    let resolvers = table.get_mut("resolver").and_then(Value::as_table_mut);
    for (name, resolver) in resolvers.into_iter().flat_map(Table::iter_mut) {
        if let Value::Table(resolver) = resolver {
            remove_tsig_secrets(&format!("{path}.resolver.{name}"), resolver, comments);
        }
    }
}

/// Removes the secrets, and returns a comment for each.
fn remove_secrets(table: &mut Table) -> Vec<String> {
    let mut comments = Vec::new();
    let has_password = |(key, _): &(&str, &str)| {
        let url = table.get(*key).and_then(Value::as_str);
        url.is_some_and(|url| mask(url) != url)
    };
    let urls = Vec::from_iter(URLS.into_iter().filter(has_password));
    for (key, variable) in SECRETS.into_iter().chain(urls) {
        if remove(table, key).is_some() {
            comments.push(format!(
                "`{key}` is left out, since it holds a secret. Set the variable {variable}."
            ));
        }
    }
    comments.extend(crate::acme_eab::remove_hmacs(table));
    comments.extend(crate::tls::remove_inline_keys(table));
    if let Some(Value::Table(acme)) = table.get_mut("acme") {
        remove_tsig_secrets("acme", acme, &mut comments);
    }
    if let Some(traefik) = table.get_mut("traefik") {
        mask_traefik_secrets("traefik", traefik, &mut comments);
    }
    if let Some(Value::Array(tokens)) = table.get_mut("token") {
        for token in tokens.extract_if(.., |token| token.get("secret").is_some()) {
            let name = token
                .get("name")
                .and_then(Value::as_str)
                .unwrap_or_default();
            comments.push(format!(
                "The [[token]] {name:?} is left out, since it holds a secret. Add it with `secret_file`."
            ));
        }
    }
    comments
}
