//! Compiles a Traefik service's keys: how its instances are reached, weighted and health-checked.
//!
//! The result is a partly built route. Each router that sends to the service starts from a copy of
//! it.

use std::sync::Arc;

use super::labels::{Fields, flag, is_on, key_part, list, number, text, under, without_index};
use super::reader::{RouteBuilder, SectionKind, SectionReader};
use super::transport::Transport;
use super::{health_check, middlewares, udp};
use crate::route::looks_like_guard;
use crate::server_url::ServerUrl;
use crate::tags::MAX_WEIGHT;
use crate::{FilterRef, Forwarding, HealthRule, Protocol, RouteSpec, Sharing, Weight};

impl SectionReader<'_> {
    /// Returns the route that every router of the service starts from.
    pub fn service(&mut self, name: &str, fields: &Fields) -> RouteBuilder {
        let tag = self.tag("services", name);
        let mut builder = RouteBuilder::default();
        let balancer = under(fields, "loadbalancer.");
        for key in fields.keys() {
            if let Err(cause) = self.check_service_key(&tag, key) {
                builder.may_guard |= looks_like_guard(key) || key.contains("middleware");
                builder.errors.push(cause);
            }
        }
        self.add_middlewares(&list(fields, "middlewares"), None, &mut builder);
        builder.route.forwarding = builder
            .check(self.forwarding(&balancer))
            .unwrap_or_default();
        let weight = builder.check(number(&balancer, "server.weight")).flatten();
        builder.route.sharing = Some(Sharing {
            group: name.to_owned(),
            weight: Weight::Relative(weight.unwrap_or(1).clamp(0, MAX_WEIGHT.into()) as u32),
            health: match self.kind {
                SectionKind::Frontend => HealthRule::AllPassing,
                _ if self.settings.only_passing => HealthRule::AllPassing,
                _ => HealthRule::NoneCritical,
            },
        });
        let sticky = under(&balancer, "sticky.");
        if is_on(&balancer, "sticky") && is_on(&sticky, "cookie") {
            let spec = builder.check(middlewares::sticky(name, &sticky));
            builder
                .route
                .filters
                .extend(spec.map(|spec| FilterRef::inline("sticky", spec)));
        }
        self.add_health_check(&tag, &balancer, &mut builder.route);
        for cause in &mut builder.errors {
            *cause = format!("the service {name:?}: {cause}");
        }
        builder
    }

    /// Gives the route the service's health check.
    fn add_health_check(&mut self, tag: &str, balancer: &Fields, route: &mut RouteSpec) {
        let fields = under(balancer, "healthcheck.");
        if fields.is_empty() {
            return;
        }
        let forwarding = &route.forwarding;
        match health_check::read(&fields, forwarding, self.kind == SectionKind::Tcp) {
            Ok(health_check) => {
                if forwarding.port.is_none() && forwarding.address.is_none() {
                    self.parsed.check.get_or_insert(health_check.check.clone());
                }
                route.health_check = Some(Arc::new(health_check));
            }
            Err(cause) => self
                .parsed
                .note_unsupported(tag, format!("the health check is not run: {cause}")),
        }
    }

    /// Fails for an unknown or unsupported key, and notes a key that is accepted but has no effect.
    fn check_service_key(&mut self, tag: &str, key: &str) -> Result<(), String> {
        let tcp = self.kind == SectionKind::Tcp;
        let field = key.strip_prefix("loadbalancer.").unwrap_or_default();
        let table = field.split('.').next().unwrap_or_default();
        let difference = match (table, field) {
            (_, "server.port" | "server.weight") => return Ok(()),
            _ if self.kind == SectionKind::Udp => {
                return Err(format!("unknown key {:?}", key_part(key)));
            }
            _ if !tcp && without_index(key) == "middlewares" => return Ok(()),
            (_, "serverstransport") | ("healthcheck", _) => {
                return Ok(());
            }
            (_, "server.scheme" | "passhostheader") | ("sticky", _) if !tcp => return Ok(()),
            (_, "server.tls" | "proxyprotocol" | "proxyprotocol.version") if tcp => return Ok(()),
            (_, "server.url" | "server.preservepath" | "responseforwarding") if !tcp => {
                return Ok(());
            }
            (_, "strategy") => "tagway picks among instances in its own way",
            (_, "responseforwarding.flushinterval") => "responses are passed on as they come",
            (_, "terminationdelay") if tcp => "each side closes in its own time",
            ("passivehealthcheck", _) => "failing instances are always ejected",
            _ => return Err(format!("unknown key {:?}", key_part(key))),
        };
        self.parsed
            .note_difference(tag, format!("{table} has no effect: {difference}"));
        Ok(())
    }

    fn transport(&self, written: &str) -> Result<&Transport, String> {
        let named = &self.file_objects().transports;
        match named.get(&written.to_ascii_lowercase()) {
            Some(Ok(transport)) => Ok(transport),
            Some(Err(cause)) => Err(format!("the servers transport {written:?}: {cause}")),
            None if self.settings.ignores(written) => {
                Ok(self.settings.default_transport(self.kind).1)
            }
            None => Err(format!(
                "the servers transport {written:?} is unknown: to do without, list it under ignore in [traefik]"
            )),
        }
    }

    fn forwarding(&self, balancer: &Fields) -> Result<Forwarding, String> {
        let transport = self.transport(text(balancer, "serverstransport"))?;
        let port = match text(balancer, "server.port") {
            "" => None,
            written => match written.parse::<u16>() {
                Ok(port) if port > 0 => Some(port),
                _ => return Err("server.port must be from 1 to 65535".into()),
            },
        };
        let protocol = match text(balancer, "server.scheme").to_lowercase().as_str() {
            "" | "http" => Protocol::Http,
            "https" => Protocol::Https,
            "h2c" => Protocol::H2c,
            _ => return Err("server.scheme must be http, https or h2c".into()),
        };
        let version = balancer.get("proxyprotocol.version");
        let proxy_protocol = is_on(balancer, "proxyprotocol")
            .then(|| version.map_or("2", String::as_str).parse())
            .transpose()?;
        if self.kind == SectionKind::Udp {
            return Ok(udp::forwarding(port));
        }
        let mut forwarding = Forwarding {
            port,
            protocol,
            proxy_protocol: proxy_protocol.or(transport.proxy_protocol),
            own_host: flag(balancer, "passhostheader")? == Some(false),
            starts_tls: flag(balancer, "server.tls")? == Some(true),
            timeout: transport.response_timeout,
            transport: transport.connections.clone(),
            ..Forwarding::default()
        };
        if forwarding.starts_tls && forwarding.proxy_protocol.is_some() {
            return Err("server.tls cannot be combined with the PROXY protocol".into());
        }
        apply_url(balancer, &mut forwarding)?;
        forwarding.trust_any_certificate =
            forwarding.protocol.is_tls() && self.settings.insecure_skip_verify;
        Ok(forwarding)
    }
}

/// Sends the requests to the service's `server.url`, if it has one.
fn apply_url(balancer: &Fields, forwarding: &mut Forwarding) -> Result<(), String> {
    let Some(url) = balancer.get("server.url") else {
        return Ok(());
    };
    if forwarding.port.is_some() || balancer.contains_key("server.scheme") {
        return Err("server.url cannot be combined with server.port or server.scheme".into());
    }
    let url: ServerUrl = url.parse()?;
    forwarding.protocol = url.protocol;
    forwarding.address = Some(url.address);
    if std::mem::take(&mut forwarding.own_host) {
        forwarding.host = Some(url.authority);
    }
    if flag(balancer, "server.preservepath")? == Some(true) {
        forwarding.base_path = url.path;
    }
    Ok(())
}
