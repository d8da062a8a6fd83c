//! Compiles a Traefik router's own keys: its rule, entrypoints and TLS settings.
//!
//! Entrypoints map to the listeners of the same names. If the rule is invalid, the router gets
//! fallback matchers, so that a guard can still shut what the rule was meant to match.

use super::files::FILE;
use super::labels::{check_lengths, flag, is_on, key_part, list, number, text, without_index};
use super::links::Routes;
use super::reader::{RouteBuilder, Router, SectionKind, SectionReader};
use super::rule::{self, Survey, Syntax};
use super::tcp;
use crate::acme::covers;
use crate::dialect::budget::Resource;
use crate::route::looks_like_guard;
use crate::tags::MAX_TAG_LEN;
use crate::text::{closest, unknown_name_error};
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

impl SectionReader<'_> {
    /// Builds the router's routes and adds them to `routes`. `builder` starts with the settings of
    /// the router's service.
    pub fn route_as_written(
        &mut self,
        router: &Router,
        mut builder: RouteBuilder,
        routes: &mut Routes,
    ) {
        let tls = is_on(router.fields, "tls");
        self.check_keys(router, &mut builder);
        let of_service = std::mem::take(&mut builder.route.filters);
        self.add_middlewares(
            &list(router.fields, "middlewares"),
            router.owner,
            &mut builder,
        );
        self.check_dashboard_guard(router, &mut builder);
        self.name_limits_by_router(router, &mut builder);
        builder.route.filters.extend(of_service);
        self.charge_rate_limits(&mut builder);
        builder.route.listeners = self.listeners(router, tls);
        let is_in_file = router.owner == Some(FILE);
        let matchers = check_lengths(router.fields, is_in_file).and_then(|()| match self.kind {
            SectionKind::Tcp => self.tcp_matchers(router, tls, &mut builder),
            _ => self.http_matchers(router, &mut builder),
        });
        let matchers = match builder.check(matchers) {
            Some(matchers) => matchers,
            None if self.kind == SectionKind::Tcp => tcp::fallback_matchers(router, &mut builder),
            None => fallback_matchers(router),
        };
        if tls && flag(router.fields, "tls.passthrough") != Ok(Some(true)) {
            self.check_tls(router, &matchers, &mut builder);
        }
        let made = self.finish(&router.tag, builder, matchers);
        if tls {
            routes.tls.extend(made)
        } else {
            routes.plain.extend(made)
        }
    }

    /// Renames the route's rate and in-flight limits after the router. Traefik counts for each
    /// router separately, and tagway's filters share their counters if they have the same name.
    fn name_limits_by_router(&self, router: &Router, builder: &mut RouteBuilder) {
        for filter in &mut builder.route.filters {
            if let FilterRef::Inline(inline) = filter
                && matches!(
                    inline.spec,
                    FilterSpec::Rate(_) | FilterSpec::InFlight { .. }
                )
            {
                // A router in the files has one count for all its services.
                let of_files = router.owner.filter(|owner| *owner == FILE);
                let service = of_files.unwrap_or(self.context.service);
                let name = format!("{} on {} of {service}", inline.name, router.tag);
                *filter = FilterRef::inline(&name, inline.spec.clone());
            }
        }
    }

    /// Charges the route's rate limits to the budget, since each has a table of clients. Equal
    /// limits with the same name share a table, and are charged once.
    fn charge_rate_limits(&self, builder: &mut RouteBuilder) {
        let charged = builder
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
            builder.route.filters.clear();
            builder.shut(cause);
        }
    }

    /// Records an error for each unknown key, and whether that key may have been meant as a guard.
    fn check_keys(&mut self, router: &Router, builder: &mut RouteBuilder) {
        for written in router.fields.keys() {
            let key = without_index(written);
            if key != written {
                let text = format!("Traefik ignores {key}[N], and tagway reads it as a list");
                self.parsed.note_difference(&router.tag, text);
            }
            let domain_field = key
                .strip_prefix("tls.")
                .and_then(|key| key.split_once('.'))
                .filter(|(table, _)| *table != "domains" && without_index(table) == "domains");
            if key.starts_with("observability.") && self.kind == SectionKind::Http {
                let text = "observability has no effect: logs and metrics cover every route";
                self.parsed.note_unsupported(&router.tag, text);
            } else if !(KEYS.contains(&key)
                || matches!(domain_field, Some((_, "main" | "sans")))
                || (key == "tls.passthrough" && self.kind == SectionKind::Tcp))
            {
                let guards = ["middlewares", "tls.options"];
                builder.may_guard |= looks_like_guard(key)
                    || key.contains("middleware")
                    || closest(key, &guards).is_some();
                builder
                    .errors
                    .push(unknown_name_error("key", key_part(key), &KEYS));
            }
        }
    }

    /// The syntax that the router states for its rule.
    pub fn syntax(&self, router: &Router) -> Syntax {
        match text(router.fields, "rulesyntax").to_lowercase().as_str() {
            "v2" => Syntax::V2,
            "v3" => Syntax::V3,
            _ => self.settings.rule_syntax.map_or(Syntax::Either, Into::into),
        }
    }

    /// Notes the matchers that see other values than they do in Traefik.
    fn note_matchers(&mut self, router: &Router, rule: &Rule, survey: &Survey) {
        if let Some(header) = survey.rewritten_header {
            let text = format!(
                "the rule tests {header} as the client sent it, where Traefik first sets or removes that header"
            );
            self.parsed.note_unsupported(&router.tag, text);
        }
        if survey.needs_trailing_dot {
            let text = "HostRegexp ends in a dot, but tagway drops a host's trailing dot before it matches";
            self.parsed.note_unsupported(&router.tag, text);
        }
        if self.kind == SectionKind::Http && !survey.is_v2 && rule::has_optional_host(rule) {
            let text = "HostRegexp matches the empty text, so Traefik matches every host with it, and tagway only those that fit it";
            self.parsed.note_unsupported(&router.tag, text);
        }
        if survey.tests_client {
            let text = "behind trusted_proxies, ClientIP tests the client's address, where Traefik tests the proxy's";
            self.parsed.note_difference(&router.tag, text);
        }
    }

    fn http_matchers(
        &mut self,
        router: &Router,
        builder: &mut RouteBuilder,
    ) -> Result<Vec<Matcher>, String> {
        let written = text(router.fields, "rule");
        let syntax = self.syntax(router);
        let survey = Survey::of(written, syntax);
        let priority = text(router.fields, "priority");
        let owner = (written, priority, &builder.route.listeners);
        let patterns = self.budget.patterns_of(owner);
        let (rule, edits) = match self.kind {
            SectionKind::Frontend => rule::parse_v1(written, &patterns)?,
            _ => (rule::parse(written, syntax, &patterns)?, Vec::new()),
        };
        self.note_matchers(router, &rule, &survey);
        let filter = |edit| FilterRef::inline("frontend.rule", FilterSpec::EditPath(edit));
        builder.route.filters.extend(edits.into_iter().map(filter));
        builder.check(number(router.fields, "priority"));
        let ranked = Ranked {
            router: survey.facts,
            ..ranked(router, rule)
        };
        Ok(ranked.matchers())
    }

    /// Returns the names of the listeners that serve the router. The defaults are listed too, since
    /// an empty list in a route would mean all default listeners.
    fn listeners(&mut self, router: &Router, tls: bool) -> Vec<String> {
        let known = self.known;
        let tcp = self.kind == SectionKind::Tcp;
        let named = self.named_entry_points(router);
        let mut listeners = Vec::new();
        if named.is_empty() {
            let is_default = |listener: &&Listener| {
                if known.private.contains(&listener.name) {
                    false
                } else if tls {
                    listener.tls
                } else if tcp {
                    listener.tcp
                } else {
                    listener.serves_http() && (!listener.tls || self.settings.tls_by_default)
                }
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
            match self.entrypoint(name, tls) {
                Ok(name) => listeners.push(name),
                Err(cause) => self
                    .parsed
                    .note_unsupported(&router.tag, format!("an entrypoint is left out: {cause}")),
            }
        }
        listeners.sort();
        listeners.dedup();
        if listeners.is_empty() && known.listeners.is_some() {
            let flag = if tls {
                "--listen-tls"
            } else if tcp {
                "--listen-tcp"
            } else {
                "--listen"
            };
            let text =
                format!("the router is not served: give it a listener with {flag} NAME=ADDR");
            self.parsed.note_unsupported(&router.tag, text);
        }
        listeners
    }

    /// Resolves an entrypoint to a listener's name, if that listener can serve the router.
    fn entrypoint(&self, name: &str, tls: bool) -> Result<String, String> {
        let name = self.known.listener(name)?;
        if self.known.listeners.is_none() {
            return Ok(name);
        }
        let tcp = self.kind == SectionKind::Tcp;
        match self.known.sockets.iter().find(|l| l.name == name) {
            Some(l) if l.udp => Err(format!("{name} takes only UDP")),
            Some(l) if !tcp && l.tcp => Err(format!("{name} takes only TCP")),
            Some(l) if !tcp && tls && !l.tls => Err(format!("{name} has no TLS")),
            _ => Ok(name),
        }
    }

    /// Applies the router's TLS options, or shuts it if they are unknown.
    fn apply_tls_options(&self, router: &Router, builder: &mut RouteBuilder) {
        let written = text(router.fields, "tls.options");
        if self.settings.ignores(written) {
            return;
        }
        let name = written.to_ascii_lowercase();
        let name = name.strip_suffix("@file").unwrap_or(&name);
        if let Err(cause) = builder.route.require_tls(name, self.known) {
            builder.shut(format!(
                "{cause}; {written:?} may ask for client certificates: if not, list it under ignore in [traefik]"
            ));
        }
    }

    /// Applies the router's TLS keys, and notes those that will order no certificate.
    fn check_tls(&mut self, router: &Router, matchers: &[Matcher], builder: &mut RouteBuilder) {
        self.apply_tls_options(router, builder);
        builder.route.tls_domains = self.tls_domains(router);
        let resolver = text(router.fields, "tls.certresolver").to_ascii_lowercase();
        if resolver.is_empty() || self.known.listeners.is_none() {
            return;
        }
        let acme = self.known.acme.as_ref();
        let is_defined = acme.is_some_and(|acme| acme.resolvers.contains_key(&resolver));
        builder.route.cert_resolver = is_defined.then(|| resolver.clone());
        if !builder.route.tls_domains.is_empty() {
            return;
        }
        let authorities = acme.into_iter().flat_map(|acme| acme.authorities());
        let wildcards = Vec::from_iter(authorities.flat_map(|it| &it.wildcards));
        for host in matchers.iter().map(|matcher| &matcher.host) {
            if wildcards.iter().any(|it| covers(it, &host.to_string())) {
                continue;
            }
            let cause = match &self.known.acme {
                None => "the config file has no [acme]".into(),
                Some(_) if !host.is_exact() => "the rule names no exact host".into(),
                Some(acme) if acme.authority_for(host.suffix(), Some(&resolver)).is_some() => {
                    continue;
                }
                Some(acme) if !is_defined && !acme.resolvers.is_empty() => {
                    format!("no resolver is named {resolver:?}")
                }
                Some(_) => format!("{host} is not within the domains of [acme]"),
            };
            let text = format!("tls.certresolver orders no certificate, since {cause}");
            self.parsed.note_unsupported(&router.tag, text);
        }
    }
}

/// Returns the matchers to shut for a router whose rule is invalid.
fn fallback_matchers(router: &Router) -> Vec<Matcher> {
    let Some(fallback) = rule::fallback_rule(rule_text(router)) else {
        return Vec::new();
    };
    let ranked = Ranked {
        is_partial: fallback.is_partial,
        ..ranked(router, fallback.rule)
    };
    ranked.matchers()
}

/// The router's rule, truncated. A rule that is too long is still searched for what to shut, but
/// the search must be bounded.
pub(super) fn rule_text<'a>(router: &Router<'a>) -> &'a str {
    let written = text(router.fields, "rule");
    &written[..written.floor_char_boundary(2 * MAX_TAG_LEN)]
}

/// Gives `rule` the router's priority. As in Traefik, the default is the length of the rule's text,
/// and -1 for a TCP router that takes every connection.
pub(super) fn ranked(router: &Router, rule: Rule) -> Ranked {
    let written = rule_text(router);
    let priority = number(router.fields, "priority").unwrap_or_default();
    let default = match &rule {
        Rule::All(parts) if parts.is_empty() => -1,
        _ => written.len() as i64,
    };
    Ranked {
        dialect: Dialect::Traefik,
        priority: priority
            .filter(|priority| *priority != 0)
            .unwrap_or(default),
        text: written.to_owned(),
        rule,
        is_partial: false,
        router: Default::default(),
    }
}
