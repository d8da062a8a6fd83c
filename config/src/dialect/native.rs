//! Translates routes from another proxy's tags into tagway's own (native) tags.
//!
//! The result is advice for an operator who is migrating, and routing never uses it. If any part of
//! a route has no native form, the route gets no tag, because a tag without that part could publish
//! more than was meant.

mod filters;
mod tables;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::mask::{MASKED, mask};
use crate::text::format_duration;
use crate::{
    Action, Condition, Dialect, HealthRule, InstanceTags, Probe, Protocol, ProxyProtocol,
    RouteSpec, RoutingSettings, Sharing, Weight,
};
use filters::FilterTables;
use tables::PLACEHOLDER;
use terms::Term;

/// The native tags and filter tables that could replace an instance's Fabio or Traefik tags.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NativeTags {
    pub tags: Vec<String>,
    /// The `[filter.NAME]` tables that the tags use, with placeholders for whatever may be secret.
    pub config: String,
    /// Messages that say where the tags would behave differently, and which routes have no native
    /// form.
    pub caveats: BTreeSet<String>,
}

/// The translation of one route, while it is being built.
struct RouteTranslation {
    options: Vec<String>,
    caveats: Vec<String>,
    tables: FilterTables,
}

impl NativeTags {
    /// Translates those of an instance's `routes` that are not native already.
    pub fn of<'a>(
        service: &str,
        routes: impl Iterator<Item = &'a RouteSpec>,
        instance: &InstanceTags,
        settings: &RoutingSettings,
    ) -> Self {
        let mut native = Self::default();
        let mut tables = FilterTables::new(service);
        let mut weights = BTreeMap::new();
        for route in routes.filter(|route| !route.is_from_files) {
            let Some(sharing) = &route.sharing else {
                continue;
            };
            match translate(route, &tables, settings) {
                Ok((tags, translation)) => {
                    tables = translation.tables;
                    tags.into_iter().for_each(|tag| native.add(tag));
                    let about = |text| mask(&format!("{}: {text}", route.matcher));
                    native
                        .caveats
                        .extend(translation.caveats.into_iter().map(about));
                    native.add_sharing_caveats(sharing, instance);
                    if let Weight::Relative(weight) = sharing.weight {
                        weights.insert(weight, format!("tagway.weight={weight}"));
                    }
                }
                Err(what) => native.add_caveat(format!(
                    "{}: no native equivalent, since {what}; keep its present tags",
                    route.matcher
                )),
            }
        }
        if weights.len() > 1 {
            native.add_caveat(
                "the routes give this instance different weights, and tagway.weight is one for all",
            );
        } else {
            weights.remove(&1);
            native.tags.extend(weights.into_values());
        }
        if !native.tags.is_empty()
            && let Some(check) = &instance.check
            && let Probe::Http(path) = &check.probe
        {
            let [interval, timeout] = [check.interval, check.timeout].map(format_duration);
            native.add(format!(
                "tagway.check={path} interval={interval} timeout={timeout}"
            ));
        }
        native.config = tables.to_string();
        native
    }

    /// Adds a tag, with a placeholder in place of each credential.
    fn add(&mut self, tag: String) {
        let tag = mask(&tag).replace(MASKED, PLACEHOLDER);
        if tag.contains(PLACEHOLDER) {
            self.add_caveat(format!("{PLACEHOLDER} stands for a credential: put the real one in its place, with one tag for each value"));
        }
        if !self.tags.contains(&tag) {
            self.tags.push(tag);
        }
    }

    fn add_caveat(&mut self, caveat: impl Into<String>) {
        self.caveats.insert(mask(&caveat.into()));
    }

    /// Adds caveats for the weights, pools and health rules that native tags treat differently.
    fn add_sharing_caveats(&mut self, sharing: &Sharing, instance: &InstanceTags) {
        if !matches!(sharing.weight, Weight::Relative(_)) {
            self.add_caveat("a fixed fraction has no native tag: put such instances in a pool, and use tagway.canary or `tagway split`");
        }
        if instance.pool.is_canary() || instance.pool.has_color() {
            self.add_caveat(format!("with native tags, the pool {} gets only the share that the service's policy gives it", instance.pool));
        }
        if sharing.health != HealthRule::NoneCritical {
            self.add_caveat("with native tags, an instance serves unless a check is critical, even one with a warning or with no check");
        }
    }
}

/// Translates one route to a tag for each of its terms, or says why it has no native form.
fn translate(
    route: &RouteSpec,
    tables: &FilterTables,
    settings: &RoutingSettings,
) -> Result<(Vec<String>, RouteTranslation), String> {
    let mut translation = RouteTranslation {
        options: Vec::new(),
        caveats: Vec::new(),
        tables: tables.clone(),
    };
    translation.add_forwarding(route)?;
    if route.matcher.udp {
        let listeners = route.listeners.iter();
        let longest = listeners.map(|it| route.flow_timeout(it, settings)).max();
        let option = longest.map(|timeout| format!("timeout={}", format_duration(timeout)));
        translation.options.extend(option);
    }
    if let Some(ranked) = &route.matcher.ranked
        && ranked.dialect == Dialect::Traefik
        && !ranked.is_catch_all()
        && usize::try_from(ranked.priority) != Ok(ranked.text.len())
    {
        let text = "its priority has no native form: the closest host wins, then the longest path";
        translation.caveats.push(text.into());
    }
    let mut tags = Vec::new();
    for mut term in Term::all_of(&route.matcher)? {
        let Some(listeners) = listeners(route, &mut term, settings) else {
            continue;
        };
        let mut words = vec![term.target(route.matcher.is_http())];
        words.extend(term.conditions.iter().map(ToString::to_string));
        words.extend(listeners);
        words.extend(
            term.clients
                .iter()
                .map(|networks| format!("allow={networks}")),
        );
        words.extend(translation.filter_options(route, &term)?);
        words.extend(translation.options.iter().cloned());
        let words: Vec<_> = words
            .iter()
            .filter(|w| !w.is_empty())
            .map(|w| quoted(w))
            .collect();
        let tag = format!("tagway.route={}", words.join(" "));
        check_round_trip(&tag, &term, settings)?;
        translation.caveats.extend(term.caveats);
        tags.push(tag);
    }
    if tags.is_empty() {
        Err("it matches no request on these listeners".into())
    } else {
        Ok((tags, translation))
    }
}

/// Returns the `listener=` option for a term, or `Some(None)` if the defaults will do. Returns
/// `None` if no listener has the term's scheme. If all the listeners have one scheme, this sets it
/// on the term.
fn listeners(
    route: &RouteSpec,
    term: &mut Term,
    settings: &RoutingSettings,
) -> Option<Option<String>> {
    let is_tls = |name: &str| {
        settings
            .known
            .sockets
            .iter()
            .any(|l| l.name == name && l.tls)
    };
    let mut names = route.listeners_or(&settings.default_listeners).to_vec();
    names.retain(|name| term.https.is_none_or(|https| https == is_tls(name)));
    let first = is_tls(names.first()?);
    term.https = names
        .iter()
        .all(|name| is_tls(name) == first)
        .then_some(first);
    let needed = !route.matcher.is_http() || names != settings.default_listeners;
    Some(needed.then(|| format!("listener={}", names.join(","))))
}

fn quoted(word: &str) -> String {
    match word.split_once('=') {
        Some((name, value)) if value.contains(char::is_whitespace) => format!("{name}=\"{value}\""),
        _ => word.to_owned(),
    }
}

/// Checks that `tag` parses back to the same conditions, since other dialects allow text that a
/// native tag cannot hold.
fn check_round_trip(tag: &str, term: &Term, settings: &RoutingSettings) -> Result<(), String> {
    let mut known = settings.known.clone();
    known.filters = None;
    let read = InstanceTags::parse(&[tag.to_owned()], &known);
    let shown = |all: &BTreeSet<_>| BTreeSet::from_iter(all.iter().map(Condition::to_string));
    match (read.errors.as_slice(), read.routes.as_slice()) {
        ([], [route]) if shown(&route.matcher.conditions) == shown(&term.conditions) => Ok(()),
        _ => Err("it holds text that a native tag cannot".into()),
    }
}

impl RouteTranslation {
    /// Adds the options for the route's action and for how it forwards requests.
    fn add_forwarding(&mut self, route: &RouteSpec) -> Result<(), String> {
        let forwarding = &route.forwarding;
        if forwarding.own_host {
            return Err("host= cannot name each instance's own address".into());
        }
        if forwarding.address.is_some() {
            return Err("it goes to a URL, and not to the registered address".into());
        }
        if forwarding.transport.is_some() || forwarding.starts_tls {
            return Err("it has a servers transport, or TLS to a TCP server".into());
        }
        if route.health_check.is_some() {
            let text = "tagway.check is a GET to the instance's own port, and needs a 2xx response";
            self.caveats.push(text.into());
        }
        if !route.tls_domains.is_empty() {
            let text = "no tag stands for tls.domains: list its wildcards in [acme]";
            self.caveats.push(text.into());
        }
        if let Some(port) = forwarding.port.filter(|_| !forwarding.connect) {
            let text = format!("a native route goes to the registered port, which must be {port}");
            self.caveats.push(text);
        }
        let action = match &route.action {
            Action::Shut => return Err("it is shut until its error is fixed".into()),
            Action::Forward => None,
            Action::Respond(code) => Some(format!("respond={}", code.as_u16())),
            Action::Redirect(code, url) => Some(format!("redirect={},{url}", code.as_u16())),
        };
        let protocol = if forwarding.udp {
            "proto=udp".to_owned()
        } else {
            format!("proto={:?}", forwarding.protocol).to_lowercase()
        };
        let host = forwarding.host.as_ref().and_then(|host| host.to_str().ok());
        let options = [
            (forwarding.protocol != Protocol::Http).then_some(protocol),
            forwarding
                .trust_any_certificate
                .then(|| "tls-verify=false".into()),
            forwarding.connect.then(|| "connect=true".into()),
            forwarding.ends_tls.then(|| "end-tls=true".into()),
            forwarding.proxy_protocol.map(|version| match version {
                ProxyProtocol::V1 => "proxy-protocol=v1".into(),
                ProxyProtocol::V2 => "proxy-protocol=v2".into(),
            }),
            host.map(|host| format!("host={host}")),
            forwarding
                .timeout
                .map(|timeout| format!("timeout={}", format_duration(timeout))),
            route
                .cert_resolver
                .as_ref()
                .map(|name| format!("cert-resolver={name}")),
            route.datacenter.as_ref().map(|name| format!("dc={name}")),
            action,
        ];
        self.options.extend(options.into_iter().flatten());
        Ok(())
    }
}
