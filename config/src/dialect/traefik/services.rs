//! A service's keys: how its instances are reached, weighed and checked.

use std::time::Duration;

use super::labels::{Fields, flag, is_on, key_part, list, number, text, under, without_index};
use super::middlewares;
use super::reader::{Draft, Kind, Reader};
use crate::registration::check_period;
use crate::route::looks_like_guard;
use crate::tags::MAX_WEIGHT;
use crate::words::parse_duration;
use crate::{Check, FilterRef, Forwarding, HealthRule, Probe, Protocol, Sharing, Weight};

impl Reader<'_> {
    /// What every route to the service starts from.
    pub fn service(&mut self, name: &str, fields: &Fields) -> Draft {
        let tag = self.tag("services", name);
        let mut draft = Draft::default();
        let balancer = under(fields, "loadbalancer.");
        for key in fields.keys() {
            if let Err(cause) = self.check_service_key(&tag, key) {
                draft.may_guard |= looks_like_guard(key) || key.contains("middleware");
                draft.faults.push(cause);
            }
        }
        self.add_middlewares(&list(fields, "middlewares"), None, &mut draft);
        draft.route.forwarding = draft.take(self.forwarding(&balancer)).unwrap_or_default();
        let weight = draft.take(number(&balancer, "server.weight")).flatten();
        draft.route.sharing = Some(Sharing {
            group: name.to_owned(),
            weight: Weight::Relative(weight.unwrap_or(1).clamp(0, MAX_WEIGHT.into()) as u32),
            health: match self.kind {
                Kind::Frontend => HealthRule::AllPassing,
                _ => HealthRule::NoneCritical,
            },
        });
        let sticky = under(&balancer, "sticky.");
        if is_on(&balancer, "sticky") && is_on(&sticky, "cookie") {
            let spec = draft.take(middlewares::sticky(name, &sticky));
            draft
                .route
                .filters
                .extend(spec.map(|spec| FilterRef::inline("sticky", spec)));
        }
        let healthcheck = under(&balancer, "healthcheck.");
        match check(&healthcheck, &draft.route.forwarding) {
            Ok(None) => {}
            Ok(Some(check)) => {
                self.read.check.get_or_insert(check);
                if !healthcheck.contains_key("status") {
                    let text = "the health check must answer 2xx: a redirect fails it";
                    self.read.note_difference(&tag, text);
                }
            }
            Err(cause) => self
                .read
                .note_unsupported(&tag, format!("the health check is not run: {cause}")),
        }
        for cause in &mut draft.faults {
            *cause = format!("the service {name:?}: {cause}");
        }
        draft
    }

    fn check_service_key(&mut self, tag: &str, key: &str) -> Result<(), String> {
        let tcp = self.kind == Kind::Tcp;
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
            ("passivehealthcheck", _) => "failing instances are always set aside",
            _ => return Err(format!("unknown key {:?}", key_part(key))),
        };
        self.read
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
            port => port
                .parse()
                .ok()
                .filter(|port| *port > 0)
                .map(Some)
                .ok_or("server.port must be from 1 to 65535")?,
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

/// A check that cannot be made as it was asked for is not made, since it could fail a sound instance.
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
