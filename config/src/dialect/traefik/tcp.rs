//! What is particular to TCP routers and their middlewares.

use super::labels::{Fields, flag, list, text, without_index};
use super::reader::{Draft, Reader, Router};
use super::routers::rule_text;
use super::rule;
use crate::{FilterRef, HostPattern, Matcher, Networks, Protocol};

impl Reader<'_> {
    pub fn tcp_matchers(
        &mut self,
        router: &Router,
        tls: bool,
        draft: &mut Draft,
    ) -> Result<Vec<Matcher>, String> {
        let rule = rule::parse_tcp(text(router.fields, "rule"))?;
        if !tls && rule.hosts.iter().any(|host| !host.suffix().is_empty()) {
            return Err("a host in HostSNI needs tls=true or tls.passthrough=true".into());
        }
        if let Some(clients) = rule.clients {
            draft.route.filters.insert(0, FilterRef::Allow(clients));
            let text = "a client outside ClientIP is turned away, and tries no other router";
            self.read.note_difference(&router.tag, text);
        }
        if router.fields.contains_key("priority") {
            let text = "priority has no effect on TCP routers: the most specific host wins";
            self.read.note_difference(&router.tag, text);
        }
        let passthrough = draft.take(flag(router.fields, "tls.passthrough")).flatten();
        draft.route.matcher.tcp = true;
        draft.route.forwarding.protocol = Protocol::Tcp;
        draft.route.forwarding.ends_tls = tls && passthrough != Some(true);
        if !draft.route.listeners.is_empty() && draft.faults.is_empty() {
            let completed = draft.route.complete(None, self.known);
            draft.take(completed);
        }
        Ok(rule.hosts.into_iter().map(matcher).collect())
    }
}

/// What to shut for a router whose rule is refused.
pub(super) fn nearest_matchers(router: &Router, draft: &mut Draft) -> Vec<Matcher> {
    let written = rule_text(router);
    draft.may_guard |= written.to_ascii_lowercase().contains("clientip");
    draft.route.forwarding.protocol = Protocol::Tcp;
    let names = rule::nearest_names(written);
    names.into_iter().map(matcher).collect()
}

fn matcher(host: HostPattern) -> Matcher {
    Matcher {
        host,
        tcp: true,
        ..Matcher::default()
    }
}

/// The networks that a TCP middleware admits. `None` for `inflightconn`, which admits all.
pub(super) fn admitted(fields: &Fields) -> Result<Option<Networks>, String> {
    const LISTS: [&str; 2] = ["ipallowlist.sourcerange", "ipwhitelist.sourcerange"];
    if fields.keys().all(|key| key == "inflightconn.amount") {
        return Ok(None);
    }
    let ranges: Vec<_> = LISTS.iter().flat_map(|key| list(fields, key)).collect();
    if ranges.is_empty() || !fields.keys().all(|key| LISTS.contains(&without_index(key))) {
        return Err("a TCP middleware takes ipallowlist.sourcerange and no other key".into());
    }
    Networks::parse(ranges.into_iter()).map(Some)
}
