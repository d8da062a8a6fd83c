//! A router's own keys: its rule, its listeners and its TLS.

use super::labels::{
    check_lengths, flag, is_on, key_part, list, number, text, under, without_index,
};
use super::links::Routes;
use super::reader::{Draft, Kind, Reader, Router};
use super::rule::{self, Syntax};
use super::tcp;
use crate::dialect::budget::Resource;
use crate::route::looks_like_guard;
use crate::tags::MAX_TAG_LEN;
use crate::words::{closest, unknown};
use crate::{Dialect, FilterRef, FilterSpec, Listener, Matcher, Ranked, Rule};

const KEYS: [&str; 10] = [
    "rule",
    "rulesyntax",
    "priority",
    "entrypoints",
    "middlewares",
    "service",
    "tls",
    "tls.certresolver",
    "tls.domains",
    "tls.options",
];

impl Reader<'_> {
    /// Completes `draft`, which holds what the router's service asks for.
    pub fn route(&mut self, router: &Router, mut draft: Draft, routes: &mut Routes) {
        let tls = is_on(router.fields, "tls");
        self.check_keys(router, &mut draft);
        let of_service = std::mem::take(&mut draft.route.filters);
        self.add_middlewares(
            &list(router.fields, "middlewares"),
            router.owner,
            &mut draft,
        );
        for filter in &mut draft.route.filters {
            // Traefik counts for each router by itself, and filters of one name share their counts.
            if let FilterRef::Inline(inline) = filter
                && matches!(
                    inline.spec,
                    FilterSpec::Rate(_) | FilterSpec::InFlight { .. }
                )
            {
                let name = format!(
                    "{} on {} of {}",
                    inline.name, router.tag, self.context.service
                );
                *filter = FilterRef::inline(&name, inline.spec.clone());
            }
        }
        draft.route.filters.extend(of_service);
        self.charge_rate_limits(&mut draft);
        draft.route.listeners = self.listeners(router, tls);
        let matchers = check_lengths(router.fields).and_then(|()| match self.kind {
            Kind::Tcp => self.tcp_matchers(router, tls, &mut draft),
            _ => self.http_matchers(router, &mut draft),
        });
        let matchers = match draft.take(matchers) {
            Some(matchers) => matchers,
            None if self.kind == Kind::Tcp => tcp::nearest_matchers(router, &mut draft),
            None => nearest_matchers(router),
        };
        if tls && flag(router.fields, "tls.passthrough") != Ok(Some(true)) {
            self.check_tls(router, &matchers, &mut draft);
        }
        let made = self.finish(&router.tag, draft, matchers);
        match tls {
            true => routes.tls.extend(made),
            false => routes.plain.extend(made),
        }
    }

    /// Each rate limit has a table of clients, which equal ones of one name share.
    fn charge_rate_limits(&self, draft: &mut Draft) {
        let charged = draft
            .route
            .filters
            .iter()
            .try_for_each(|filter| match filter {
                FilterRef::Inline(inline) if matches!(inline.spec, FilterSpec::Rate(_)) => {
                    let identity = (&inline.name, format!("{:?}", inline.spec));
                    self.budget.charge(Resource::RateLimits, identity, 1)
                }
                _ => Ok(()),
            });
        if let Err(cause) = charged {
            draft.route.filters.clear();
            draft.shut(cause);
        }
    }

    fn check_keys(&mut self, router: &Router, draft: &mut Draft) {
        for written in router.fields.keys() {
            let key = without_index(written);
            if key != written {
                let text = format!("Traefik passes over {key}[N], and tagway reads it as a list");
                self.read.note_difference(&router.tag, text);
            }
            let domain_field = key
                .strip_prefix("tls.")
                .and_then(|key| key.split_once('.'))
                .filter(|(table, _)| *table != "domains" && without_index(table) == "domains");
            if key.starts_with("observability.") && self.kind == Kind::Http {
                let text = "observability has no effect: logs and metrics cover every route";
                self.read.note_unsupported(&router.tag, text);
            } else if !(KEYS.contains(&key)
                || matches!(domain_field, Some((_, "main" | "sans")))
                || (key == "tls.passthrough" && self.kind == Kind::Tcp))
            {
                let guards = ["middlewares", "tls.options"];
                draft.may_guard |= looks_like_guard(key)
                    || key.contains("middleware")
                    || closest(key, &guards).is_some();
                draft.faults.push(unknown("key", key_part(key), &KEYS));
            }
        }
    }

    fn http_matchers(&self, router: &Router, draft: &mut Draft) -> Result<Vec<Matcher>, String> {
        let written = text(router.fields, "rule");
        let syntax = match text(router.fields, "rulesyntax").to_lowercase().as_str() {
            "v2" => Syntax::V2,
            "v3" => Syntax::V3,
            _ => Syntax::Either,
        };
        let priority = text(router.fields, "priority");
        let owner = (written, priority, &draft.route.listeners);
        let patterns = self.budget.patterns_of(owner);
        let (rule, edits) = match self.kind {
            Kind::Frontend => rule::parse_v1(written, &patterns)?,
            _ => (rule::parse(written, syntax, &patterns)?, Vec::new()),
        };
        let filter = |edit| FilterRef::inline("frontend.rule", FilterSpec::EditPath(edit));
        draft.route.filters.extend(edits.into_iter().map(filter));
        draft.take(number(router.fields, "priority"));
        Ok(ranked(router, rule).matchers())
    }

    /// Spelled out, since none would mean all the default ones.
    fn listeners(&mut self, router: &Router, tls: bool) -> Vec<String> {
        let (known, tcp) = (self.known, self.kind == Kind::Tcp);
        let mut named = list(router.fields, "entrypoints");
        // Traefik passes over `entrypoints[0]=`, so a stale name there has never mattered.
        let is_stale = |name: &&str| known.listener(name).is_err();
        if !router.fields.contains_key("entrypoints") && named.iter().all(is_stale) {
            named.clear();
        }
        let mut listeners = Vec::new();
        if named.is_empty() {
            let is_default = |listener: &&Listener| match (tcp, tls) {
                _ if known.private.contains(&listener.name) => false,
                (_, true) => listener.tls,
                (true, false) => listener.tcp,
                _ => !listener.tcp && (!listener.tls || self.settings.tls_by_default),
            };
            listeners.extend(
                known
                    .sockets
                    .iter()
                    .filter(is_default)
                    .map(|l| l.name.clone()),
            );
        }
        for name in named {
            let name = known.listener(name).and_then(|name| {
                let mut sockets = known.sockets.iter().filter(|_| known.listeners.is_some());
                match sockets.find(|listener| listener.name == name) {
                    Some(l) if tcp && !l.tcp && !l.tls => Err(format!("{name} takes only HTTP")),
                    Some(l) if !tcp && l.tcp => Err(format!("{name} takes only TCP")),
                    Some(l) if !tcp && tls && !l.tls => Err(format!("{name} has no TLS")),
                    _ => Ok(name),
                }
            });
            match name {
                Ok(name) => listeners.push(name),
                Err(cause) => self
                    .read
                    .note_unsupported(&router.tag, format!("an entrypoint is left out: {cause}")),
            }
        }
        listeners.sort();
        listeners.dedup();
        if listeners.is_empty() && known.listeners.is_some() {
            let flag = match (tcp, tls) {
                (_, true) => "--listen-tls",
                (true, false) => "--listen-tcp",
                _ => "--listen",
            };
            let text =
                format!("the router is not served: give it a listener with {flag} NAME=ADDR");
            self.read.note_unsupported(&router.tag, text);
        }
        listeners
    }

    fn check_tls(&mut self, router: &Router, matchers: &[Matcher], draft: &mut Draft) {
        let options = text(router.fields, "tls.options");
        if !self.settings.ignores(options) {
            draft.shut(format!(
                "the TLS options {options:?} may ask for client certificates: if they do not, list them under ignore in [traefik]"
            ));
        }
        let domains = under(router.fields, "tls.domains");
        if domains.values().any(|names| names.contains('*')) {
            let text = "tls.domains orders no wildcard certificate: put one in --cert-dir";
            self.read.note_unsupported(&router.tag, text);
        } else if !domains.is_empty() {
            let text = "tls.domains has no effect: each host of the rule gets its own certificate";
            self.read.note_difference(&router.tag, text);
        }
        if text(router.fields, "tls.certresolver").is_empty() || self.known.listeners.is_none() {
            return;
        }
        for host in matchers.iter().map(|matcher| &matcher.host) {
            let cause = match &self.known.acme {
                None => "the config file has no [acme]".into(),
                Some(_) if !host.is_exact() => "the rule names no exact host".into(),
                Some(acme) if !acme.allows(host.suffix()) => {
                    format!("{host} is not within the domains of [acme]")
                }
                Some(_) => continue,
            };
            let text = format!("tls.certresolver orders no certificate, since {cause}");
            self.read.note_unsupported(&router.tag, text);
        }
    }
}

/// What to shut for a router whose rule is refused.
fn nearest_matchers(router: &Router) -> Vec<Matcher> {
    let Some(nearest) = rule::nearest(rule_text(router)) else {
        return Vec::new();
    };
    let ranked = Ranked {
        is_partial: nearest.is_partial,
        ..ranked(router, nearest.rule)
    };
    ranked.matchers()
}

/// A rule that is too long is still searched for what to shut, but not to any length.
pub(super) fn rule_text<'a>(router: &Router<'a>) -> &'a str {
    let written = text(router.fields, "rule");
    &written[..written.floor_char_boundary(2 * MAX_TAG_LEN)]
}

fn ranked(router: &Router, rule: Rule) -> Ranked {
    let written = rule_text(router);
    let priority = number(router.fields, "priority").unwrap_or_default();
    Ranked {
        dialect: Dialect::Traefik,
        priority: priority
            .filter(|priority| *priority != 0)
            .unwrap_or(written.len() as i64),
        text: written.to_owned(),
        rule,
        is_partial: false,
    }
}
