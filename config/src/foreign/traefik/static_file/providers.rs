//! Translates the Consul catalog and Nomad providers, and lists the others.

use super::keys::Keys;
use crate::TraefikSettings;
use crate::dialect::Constraints;

const FOLLOWS_CHANGES: &str = "tagway follows each change as it happens";

pub(super) fn translate(root: &mut Keys) -> Result<(), String> {
    root.within("providers", |providers| {
        let mut catalogs = Vec::new();
        providers.within("consulCatalog", |keys| {
            catalogs.push(TagSettings::take(keys)?);
            consul(keys)
        })?;
        let nomad_line = providers.line_of("nomad");
        providers.within("nomad", |keys| {
            catalogs.push(TagSettings::take(keys)?);
            nomad(keys)
        })?;
        if catalogs.windows(2).any(|pair| pair[0] != pair[1]) {
            let effect = "tagway reads both catalogs alike: with Consul's prefix and default rule, the constraints of both, and exposedByDefault only if both have it";
            providers.unsupported(nomad_line, "nomad", effect);
        }
        if let Some(settings) = catalogs.into_iter().reduce(TagSettings::narrowed_by) {
            settings.write(providers);
        }
        providers.differ(&["providersThrottleDuration"], FOLLOWS_CHANGES);
        providers.differ(&["precedence"], "tagway orders routers of equal priority in its own way");
        for (name, _) in providers.rest().clone().into_entries() {
            let effect = "tagway does not read this provider, so its routers are not served, and routers that use its middlewares are shut";
            providers.refuse(&[&name], effect);
        }
        Ok(())
    })
}

/// The keys that say how a catalog's tags are read.
#[derive(PartialEq)]
struct TagSettings {
    prefix: String,
    exposed_by_default: bool,
    default_rule: Option<String>,
    constraints: Option<String>,
}

impl TagSettings {
    fn take(keys: &mut Keys) -> Result<Self, String> {
        let line = keys.line_of("defaultRule");
        let mut default_rule = keys.text("defaultRule")?;
        if let Some(Err(cause)) = default_rule
            .as_deref()
            .map(TraefikSettings::check_default_rule)
        {
            let effect = format!(
                "routers without a rule are refused, since tagway cannot run this Go template ({cause})"
            );
            keys.unsupported(line, "defaultRule", effect);
            default_rule = Some(String::new());
        }
        let line = keys.line_of("constraints");
        let constraints = keys.text("constraints")?;
        if let Err(cause) = Constraints::from(constraints.clone().unwrap_or_default()).admit(&[]) {
            let effect =
                format!("no instance is published, since the constraints cannot be read: {cause}");
            keys.unsupported(line, "constraints", effect);
        }
        let polling = [
            "refreshInterval",
            "watch",
            "cache",
            "stale",
            "requireConsistent",
            "throttleDuration",
            "endpoint.endpointWaitTime",
        ];
        keys.differ(&polling, FOLLOWS_CHANGES);
        Ok(Self {
            prefix: keys.text("prefix")?.unwrap_or_else(|| "traefik".into()),
            exposed_by_default: keys.flag("exposedByDefault")?.unwrap_or(true),
            default_rule,
            constraints,
        })
    }

    /// Settings that publish only the instances that `other` publishes too.
    fn narrowed_by(mut self, other: Self) -> Self {
        self.exposed_by_default &= other.exposed_by_default;
        self.constraints = match (self.constraints, other.constraints) {
            (Some(own), Some(other)) if own != other => Some(format!("({own}) && ({other})")),
            (own, other) => own.or(other),
        };
        self
    }

    fn write(self, keys: &mut Keys) {
        let out = &mut *keys.out;
        out.set(&["traefik", "prefix"], self.prefix);
        out.set(&["traefik", "exposed_by_default"], self.exposed_by_default);
        if let Some(rule) = self.default_rule {
            out.set(&["traefik", "default_rule"], rule);
        }
        if let Some(constraints) = self.constraints {
            out.set(&["traefik", "constraints"], constraints);
        }
    }
}

fn consul(keys: &mut Keys) -> Result<(), String> {
    let scheme = keys.text("endpoint.scheme")?;
    match (keys.text("endpoint.address")?, scheme) {
        (Some(address), _) if address.contains("://") => keys.out.set(&["consul"], address),
        (address, Some(scheme)) if address.is_some() || !scheme.eq_ignore_ascii_case("http") => {
            let address = address.as_deref().unwrap_or("127.0.0.1:8500");
            keys.out.set(&["consul"], format!("{scheme}://{address}"));
        }
        (Some(address), _) => keys.out.set(&["consul"], address),
        (None, _) => keys.out.set(&["consul"], true),
    }
    let line = keys.line_of("endpoint.datacenter");
    if let Some(datacenter) = keys.text("endpoint.datacenter")? {
        keys.out.set(&["datacenter"], datacenter.as_str());
        keys.out.push(&["failover"], datacenter);
        let effect = "if the agent is in another datacenter, the services there are published too";
        keys.difference(line, "endpoint.datacenter", effect);
    }
    let password = keys.text("endpoint.httpAuth.password")?.unwrap_or_default();
    if let Some(user) = keys.text("endpoint.httpAuth.username")? {
        keys.out
            .set(&["consul_api", "http_auth"], format!("{user}:{password}"));
    }
    credentials(keys, "consul_api")?;
    let line = keys.line_of("namespaces");
    if let [first, others @ ..] = namespaces(keys)?.as_slice() {
        keys.out.set(&["consul_api", "namespace"], first.as_str());
        if !others.is_empty() {
            keys.unsupported(line, "namespaces", "only the first namespace is read");
        }
    }
    strict_checks(keys)?;
    connect(keys)
}

/// tagway takes Traefik's name in the mesh, so that intentions carry over.
fn connect(keys: &mut Keys) -> Result<(), String> {
    let name = keys.text("serviceName")?.filter(|it| !it.trim().is_empty());
    if keys.flag("connectAware")? == Some(true) {
        let name = name.unwrap_or_else(|| "traefik".into());
        keys.out.set(&["connect"], name);
    }
    if keys.flag("connectByDefault")? == Some(true) {
        keys.out.set(&["traefik", "connect_by_default"], true);
    }
    Ok(())
}

fn strict_checks(keys: &mut Keys) -> Result<(), String> {
    let line = keys.line_of("strictChecks");
    let statuses = keys.list("strictChecks")?;
    let has = |status: &str| statuses.iter().any(|it| it.eq_ignore_ascii_case(status));
    if !statuses.is_empty() && !has("warning") && !has("any") {
        keys.out.set(&["traefik", "only_passing"], true);
    }
    if has("critical") || has("maintenance") || has("any") {
        let effect = "a critical instance gets no traffic; see fail_open in [upstream]";
        keys.unsupported(line, "strictChecks", effect);
    }
    Ok(())
}

fn nomad(keys: &mut Keys) -> Result<(), String> {
    match keys.text("endpoint.address")? {
        Some(address) => keys.out.set(&["nomad"], address),
        None => keys.out.set(&["nomad"], true),
    }
    if let Some(region) = keys.text("endpoint.region")? {
        keys.out.set(&["nomad_api", "region"], region);
    }
    credentials(keys, "nomad_api")?;
    for namespace in namespaces(keys)? {
        keys.out.push(&["nomad_namespaces"], namespace);
    }
    let effect = "a route stays, and responds 503, for a minute after its last instance has gone";
    keys.differ(&["allowEmptyServices"], effect);
    Ok(())
}

/// Version 2 has `namespace`, and version 3 has `namespaces`.
fn namespaces(keys: &mut Keys) -> Result<Vec<String>, String> {
    Ok([keys.list("namespaces")?, keys.list("namespace")?].concat())
}

/// Translates the endpoint's token and TLS settings to the table `api`.
fn credentials(keys: &mut Keys, api: &str) -> Result<(), String> {
    if let Some(token) = keys.text("endpoint.token")? {
        keys.out.set(&[api, "token"], token);
    }
    keys.within("endpoint.tls", |tls| {
        for (key, own) in [("ca", "ca"), ("cert", "client_cert"), ("key", "client_key")] {
            if let Some(path) = tls.parsed(key, file_path)? {
                tls.out.set(&[api, own], path);
            }
        }
        if tls.flag("insecureSkipVerify")? == Some(true) {
            tls.out.set(&[api, "tls_verify"], false);
        }
        tls.differ(&["caOptional"], "it has no effect in Traefik either");
        Ok(())
    })?;
    keys.discard_if_empty("endpoint.httpAuth");
    keys.discard_if_empty("endpoint");
    Ok(())
}

/// Traefik also takes a file's content in place of its path. A message about the path would then
/// show a private key.
fn file_path(text: &str) -> Result<String, String> {
    if text.contains("-----BEGIN") {
        return Err("put the PEM text in a file, and write that file's path".into());
    }
    Ok(text.to_owned())
}
