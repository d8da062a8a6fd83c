//! Compiles Traefik's TCP routers and their middlewares.
//!
//! A router becomes one route for each server name that its rule is limited to, so that the table
//! can index it. The rule and its priority then decide, as they do for HTTP.

use std::sync::Arc;

use super::labels::{Fields, flag, list, number, text, without_index};
use super::reader::{RouteBuilder, Router, SectionReader};
use super::routers::{ranked, rule_text};
use super::rule;
use crate::{FilterRef, HostPattern, Matcher, Networks, Protocol};

impl SectionReader<'_> {
    pub fn tcp_matchers(
        &mut self,
        router: &Router,
        tls: bool,
        builder: &mut RouteBuilder,
    ) -> Result<Vec<Matcher>, String> {
        let written = text(router.fields, "rule");
        let priority = text(router.fields, "priority");
        let owner = (written, priority, &builder.route.listeners);
        let rule = rule::parse_tcp(
            written,
            self.syntax(router),
            &self.budget.patterns_of(owner),
        )?;
        if !tls && rule.hosts.iter().any(|host| !host.suffix().is_empty()) {
            return Err("a host in HostSNI needs tls=true or tls.passthrough=true".into());
        }
        builder.check(number(router.fields, "priority"));
        let passthrough = builder
            .check(flag(router.fields, "tls.passthrough"))
            .flatten();
        builder.route.matcher.tcp = true;
        builder.route.forwarding.protocol = Protocol::Tcp;
        builder.route.forwarding.ends_tls = tls && passthrough != Some(true);
        if builder.errors.is_empty() {
            let checked = builder.route.check_tcp_options(self.known);
            builder.check(checked);
        }
        if builder.route.forwarding.ends_tls && rule.tests_alpn {
            let text = "ALPN selects the router, but tagway agrees on no protocol when it ends TLS for a TCP router: use tls.passthrough if the client needs one";
            self.parsed.note_unsupported(&router.tag, text);
        }
        if list(router.fields, "entrypoints").is_empty() {
            let kind = if tls { "TLS" } else { "TCP" };
            let text = format!(
                "with no entrypoints the router serves on the {kind} listeners, where Traefik puts it on every entrypoint"
            );
            self.parsed.note_difference(&router.tag, text);
        }
        let mut ranked = ranked(router, rule.rule);
        ranked.router.needs_tls = tls;
        let ranked = Arc::new(ranked);
        let for_host = |host| Matcher {
            ranked: Some(ranked.clone()),
            ..matcher(host)
        };
        Ok(rule.hosts.into_iter().map(for_host).collect())
    }
}

/// Returns the matchers to shut for a router whose rule is invalid.
pub(super) fn fallback_matchers(router: &Router, builder: &mut RouteBuilder) -> Vec<Matcher> {
    let written = rule_text(router);
    builder.may_guard |= written.to_ascii_lowercase().contains("clientip");
    builder.route.forwarding.protocol = Protocol::Tcp;
    let names = rule::fallback_hosts(written);
    names.into_iter().map(matcher).collect()
}

fn matcher(host: HostPattern) -> Matcher {
    Matcher {
        host,
        tcp: true,
        ..Matcher::default()
    }
}

/// Compiles a TCP middleware, which is an allow list or a limit on each client's connections.
pub(super) fn middleware(name: &str, fields: &Fields) -> Result<FilterRef, String> {
    const LISTS: [&str; 2] = ["ipallowlist.sourcerange", "ipwhitelist.sourcerange"];
    const AMOUNT: &str = "inflightconn.amount";
    if fields.keys().all(|key| key == AMOUNT) {
        let limit = text(fields, AMOUNT).trim().parse();
        let limit = limit.map_err(|_| format!("`{AMOUNT}` must be a whole number"))?;
        let key = crate::ClientKey::Peer;
        return Ok(FilterRef::inline(
            name,
            crate::FilterSpec::InFlight { key, limit },
        ));
    }
    let ranges: Vec<_> = LISTS.iter().flat_map(|key| list(fields, key)).collect();
    if ranges.is_empty() || !fields.keys().all(|key| LISTS.contains(&without_index(key))) {
        return Err("a TCP middleware takes ipallowlist.sourcerange or inflightconn.amount, and no other key".into());
    }
    Networks::parse(ranges.into_iter()).map(FilterRef::Allow)
}
