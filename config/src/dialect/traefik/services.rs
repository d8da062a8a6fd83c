//! Compiles a Traefik service's keys: how its instances are reached, weighted and health-checked.
//!
//! The result is a partly built route. Each router that sends to the service starts from a copy of
//! it.

use std::time::Duration;

use super::labels::{Fields, flag, is_on, key_part, list, number, text, under, without_index};
use super::middlewares;
use super::reader::{RouteBuilder, SectionKind, SectionReader};
use crate::registration::check_period;
use crate::route::looks_like_guard;
use crate::tags::MAX_WEIGHT;
use crate::text::parse_duration;
use crate::{Check, FilterRef, Forwarding, HealthRule, Probe, Protocol, Sharing, Weight};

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
        self.add_health_check(&tag, &balancer, &builder.route.forwarding);
        for cause in &mut builder.errors {
            *cause = format!("the service {name:?}: {cause}");
        }
        builder
    }

    /// Gives the instance the service's health check, unless it has a check already.
    fn add_health_check(&mut self, tag: &str, balancer: &Fields, forwarding: &Forwarding) {
        let healthcheck = under(balancer, "healthcheck.");
        match check(&healthcheck, forwarding) {
            Ok(None) => {}
            Ok(Some(check)) => {
                self.parsed.check.get_or_insert(check);
                if !healthcheck.contains_key("status") {
                    let text = "the health check must answer 2xx: a redirect fails it";
                    self.parsed.note_difference(tag, text);
                }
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
            _ if !tcp && without_index(key) == "middlewares" => return Ok(()),
            (_, "server.port" | "server.weight" | "serverstransport") | ("healthcheck", _) => {
                return Ok(());
            }
            (_, "server.scheme" | "passhostheader") | ("sticky", _) if !tcp => return Ok(()),
            (_, "server.tls" | "proxyprotocol" | "proxyprotocol.version") if tcp => return Ok(()),
            (_, "server.url" | "server.preservepath") => {
                return Err(format!(
                    "{field} is not supported: use server.port and server.scheme"
                ));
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

    fn forwarding(&self, balancer: &Fields) -> Result<Forwarding, String> {
        let transport = text(balancer, "serverstransport");
        if !self.settings.ignores(transport) {
            return Err(format!(
                "the servers transport {transport:?} is unknown: to do without, list it under ignore in [traefik]"
            ));
        }
        if flag(balancer, "server.tls")? == Some(true) {
            return Err("server.tls is not supported".into());
        }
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
        Ok(Forwarding {
            port,
            protocol,
            proxy_protocol,
            own_host: flag(balancer, "passhostheader")? == Some(false),
            trust_any_certificate: protocol.is_tls() && self.settings.insecure_skip_verify,
            ..Forwarding::default()
        })
    }
}

/// Reads a health check. A check that cannot be run exactly as written is an error, since an
/// approximation could fail a healthy instance.
fn check(fields: &Fields, forwarding: &Forwarding) -> Result<Option<Check>, String> {
    if fields.is_empty() {
        return Ok(None);
    }
    for (key, value) in fields {
        match (key.as_str(), value.to_ascii_lowercase().as_str()) {
            ("path" | "interval" | "timeout" | "unhealthyinterval" | "followredirects", _)
            | ("scheme" | "mode", "http")
            | ("method", "get" | "head")
            | ("status", "200" | "204") => {}
            _ => return Err(format!("healthcheck.{} is not supported", key_part(key))),
        }
    }
    let plain = forwarding.protocol == Protocol::Http || fields.contains_key("scheme");
    if !plain || forwarding.port.is_some() {
        return Err("only the registered port can be checked, by plain HTTP".into());
    }
    let path = fields.get("path").ok_or("it has no path")?;
    let period = |key: &str, default| {
        let period = match fields.get(key) {
            Some(text) => text
                .parse()
                .map(Duration::from_secs)
                .or_else(|_| parse_duration(text))?,
            None => Duration::from_secs(default),
        };
        check_period(key, period).map(|()| period)
    };
    Ok(Some(Check {
        probe: Probe::http(&format!("/{}", path.trim_start_matches('/')))?,
        interval: period("interval", 30)?,
        timeout: period("timeout", 5)?,
    }))
}
