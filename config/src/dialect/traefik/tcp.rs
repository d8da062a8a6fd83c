//! Compiles Traefik's TCP routers and their middlewares.
//!
//! A TCP route matches by listener and server name only. A rule's `ClientIP` therefore becomes an
//! allow list, and takes no part in matching.

use super::labels::{Fields, flag, list, text, without_index};
use super::reader::{RouteBuilder, Router, SectionReader};
use super::routers::rule_text;
use super::rule;
use crate::{FilterRef, HostPattern, Matcher, Networks, Protocol};

impl SectionReader<'_> {
    pub fn tcp_matchers(
        &mut self,
        router: &Router,
        tls: bool,
        builder: &mut RouteBuilder,
    ) -> Result<Vec<Matcher>, String> {
        let rule = rule::parse_tcp(text(router.fields, "rule"))?;
        if !tls && rule.hosts.iter().any(|host| !host.suffix().is_empty()) {
            return Err("a host in HostSNI needs tls=true or tls.passthrough=true".into());
        }
        if let Some(clients) = rule.clients {
            builder.route.filters.insert(0, FilterRef::Allow(clients));
            let text = "a client outside ClientIP is turned away, and tries no other router";
            self.parsed.note_difference(&router.tag, text);
        }
        if router.fields.contains_key("priority") {
            let text = "priority has no effect on TCP routers: the most specific host wins";
            self.parsed.note_difference(&router.tag, text);
        }
        let passthrough = builder
            .check(flag(router.fields, "tls.passthrough"))
            .flatten();
        builder.route.matcher.tcp = true;
        builder.route.forwarding.protocol = Protocol::Tcp;
        builder.route.forwarding.ends_tls = tls && passthrough != Some(true);
        if !builder.route.listeners.is_empty() && builder.errors.is_empty() {
            let completed = builder.route.complete(None, self.known);
            builder.check(completed);
        }
        Ok(rule.hosts.into_iter().map(matcher).collect())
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
