//! Finds the TLS options for a host, from the HTTP routes that name the host.
//!
//! A handshake knows only the host, so all routes of a host must agree on their options.

use tagway_config::{Action, FilterRef, Rule, TlsOptions};

use super::{Table, host_suffixes};
use crate::routing::{Route, Target};

impl Table {
    /// The name of the options for connections to `host`. The routes that name the host most
    /// closely decide. If they disagree, or if there are none, the default options apply.
    pub fn tls_options(&self, listener: &str, host: &str) -> &str {
        for suffix in host_suffixes(host) {
            let indexes = self.hosts.get(suffix).into_iter();
            let mut names = indexes
                .chain(self.ranked.get(suffix))
                .flat_map(|paths| paths.routes())
                .filter(|route| *route.key.listener == *listener && names_host(route, host))
                .flat_map(|route| &route.targets)
                .filter(|target| target.spec.action != Action::Shut)
                .map(|target| options_of(target));
            let Some(first) = names.next() else {
                continue;
            };
            if names.all(|name| name == first) {
                return first;
            }
            break;
        }
        TlsOptions::DEFAULT_NAME
    }
}

fn options_of(target: &Target) -> &str {
    let mut filters = target.guards.iter().chain(&target.spec.filters);
    let required = filters.find_map(FilterRef::required_tls);
    required.map_or(TlsOptions::DEFAULT_NAME, |required| &required.name)
}

/// Whether the route is for `host` by name, and not for every host. It is indexed under one of the
/// host's suffixes.
fn names_host(route: &Route, host: &str) -> bool {
    let matcher = &route.key.matcher;
    match &matcher.ranked {
        Some(ranked) => matcher.host.is_exact() || accepts_by_name(&ranked.rule, host),
        None => !matcher.host.suffix().is_empty(),
    }
}

fn accepts_by_name(rule: &Rule, host: &str) -> bool {
    match rule {
        Rule::All(parts) | Rule::Any(parts) => parts.iter().any(|it| accepts_by_name(it, host)),
        Rule::Host(text) | Rule::Authority(text) => text.accepts(host),
        _ => false,
    }
}
