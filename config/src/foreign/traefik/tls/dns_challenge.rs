//! Translates a resolver's `dnsChallenge` to an `[acme.resolver.NAME.dns]` table.
//!
//! Traefik takes the provider's own settings from lego's environment variables, so they are read
//! from tagway's environment.

use std::env;
use std::path::Path;

use toml::{Table, Value};

use super::{text, texts};
use crate::acme_dns::TSIG_SECRET_VARIABLE;
use crate::foreign::{Node, Translation};
use crate::{AcmeDns, pem};

const WITHOUT_DNS: &str = "without a dns table no wildcard is ordered, and each host is validated by another challenge, for which port 80 or 443 must reach tagway";

/// Takes `dnsChallenge` from the resolver's `acme` at `path`, and adds its keys to `resolver`.
pub(super) fn translate(path: &str, acme: &mut Node, resolver: &mut Table, out: &mut Translation) {
    let node = acme.take("dnsChallenge");
    let Some(mut node) = node.filter(|it| it.text() != Some("false")) else {
        return;
    };
    let path = format!("{path}.dnsChallenge");
    match dns_table(&mut node) {
        Ok(dns) => {
            let server = dns.get("rfc2136").and_then(Value::as_table);
            if server.is_some_and(lacks_algorithm) {
                let effect = "RFC2136_TSIG_ALGORITHM is not set, so updates are signed with hmac-sha256, where Traefik uses hmac-sha1";
                out.difference(node.line, &path, effect);
            }
            resolver.insert("dns".into(), dns.into());
            let is_on = |key: &str| acme.get(key).is_some_and(|it| it.text() != Some("false"));
            if !is_on("httpChallenge") && !is_on("tlsChallenge") {
                resolver.insert("challenge".into(), "dns-01".into());
            }
            if !node.is_empty() {
                out.list_leftovers(&path, &node);
            }
        }
        Err(cause) => out.unsupported(node.line, &path, format!("{cause}; {WITHOUT_DNS}")),
    }
}

fn lacks_algorithm(server: &Table) -> bool {
    server.contains_key("tsig_key") && !server.contains_key("tsig_algorithm")
}

/// Returns a table that is known to be valid, so that a fault here does not keep tagway from
/// starting.
fn dns_table(node: &mut Node) -> Result<Table, String> {
    let provider = text(node, "provider").unwrap_or_default();
    let mut dns = match provider.to_ascii_lowercase().as_str() {
        "exec" => exec()?,
        "rfc2136" => rfc2136()?,
        _ => {
            return Err(format!(
                "tagway has no DNS provider {provider:?}: script it, and use the provider exec, or exec in [acme.dns]"
            ));
        }
    };
    let resolvers = texts(node, "resolvers");
    if !resolvers.is_empty() {
        dns.insert("resolvers".into(), resolvers.into());
    }
    for key in ["delayBeforeCheck", "propagation.delayBeforeChecks"] {
        set_duration(&mut dns, "propagation_delay", text(node, key));
    }
    for key in [
        "disablePropagationCheck",
        "propagation.disableChecks",
        "propagation.disableANSChecks",
    ] {
        if text(node, key).is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            dns.insert("propagation_check".into(), false.into());
        }
    }
    // Every one of `resolvers` must show the record in any case.
    if text(node, "propagation.requireAllRNS").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
        dns.remove("propagation_check");
    }
    let checked = dns.clone().try_into::<AcmeDns>();
    checked.map_err(|error| error.message().to_owned())?;
    Ok(dns)
}

fn exec() -> Result<Table, String> {
    if variable("EXEC_MODE")?.is_some_and(|mode| mode == "RAW") {
        return Err("EXEC_MODE=RAW is not supported: the program gets a name and a value".into());
    }
    let program = variable("EXEC_PATH")?.ok_or("the variable EXEC_PATH is not set")?;
    let mut dns = Table::new();
    dns.insert("exec".into(), program.into());
    let timeout = variable("EXEC_PROPAGATION_TIMEOUT")?;
    // A program may itself wait for the record, so it gets as long.
    set_duration(&mut dns, "timeout", timeout.clone());
    set_duration(&mut dns, "propagation_timeout", timeout);
    Ok(dns)
}

fn rfc2136() -> Result<Table, String> {
    if plain_variable("RFC2136_TSIG_FILE").is_some() {
        return Err(
            "RFC2136_TSIG_FILE is not read: set RFC2136_TSIG_KEY and RFC2136_TSIG_SECRET".into(),
        );
    }
    let nameserver = variable("RFC2136_NAMESERVER")?;
    let nameserver = nameserver.ok_or("the variable RFC2136_NAMESERVER is not set")?;
    let mut server = Table::new();
    server.insert("nameserver".into(), nameserver.into());
    for (key, name) in [
        ("tsig_key", "RFC2136_TSIG_KEY"),
        ("tsig_algorithm", "RFC2136_TSIG_ALGORITHM"),
    ] {
        server.extend(variable(name)?.map(|it| (key.to_owned(), it.into())));
    }
    // The table reads the secret's variable itself, so the secret stays out of the translation.
    if plain_variable(TSIG_SECRET_VARIABLE).is_none()
        && let Some(file) = plain_variable("RFC2136_TSIG_SECRET_FILE")
    {
        server.insert("tsig_secret_file".into(), file.into());
    }
    if let Some(ttl) = variable("RFC2136_TTL")? {
        let ttl: u32 = ttl.parse().map_err(|_| "RFC2136_TTL is not a number")?;
        server.insert("ttl".into(), ttl.into());
    }
    let mut dns = Table::new();
    dns.insert("rfc2136".into(), server.into());
    set_duration(&mut dns, "timeout", variable("RFC2136_DNS_TIMEOUT")?);
    let timeout = variable("RFC2136_PROPAGATION_TIMEOUT")?;
    set_duration(&mut dns, "propagation_timeout", timeout);
    Ok(dns)
}

/// A bare number counts seconds, in Traefik and in lego.
fn set_duration(table: &mut Table, key: &str, text: Option<String>) {
    let Some(mut text) = text else {
        return;
    };
    if text.parse::<u64>().is_ok() {
        text.push('s');
    }
    table.insert(key.into(), text.into());
}

/// Reads one of lego's variables, or else the file that `NAME_FILE` names.
fn variable(name: &str) -> Result<Option<String>, String> {
    match (
        plain_variable(name),
        plain_variable(&format!("{name}_FILE")),
    ) {
        (None, Some(file)) => {
            let bytes = pem::read(Path::new(&file))?;
            Ok(Some(String::from_utf8_lossy(&bytes).trim().to_owned()))
        }
        (value, _) => Ok(value),
    }
}

fn plain_variable(name: &str) -> Option<String> {
    let value = env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}
