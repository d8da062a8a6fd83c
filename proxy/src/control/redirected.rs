//! Finds the routes that get no request, because every listener that they are on redirects.
//!
//! Their clients arrive at the TLS listener, and get a 404 there.

use std::collections::BTreeSet;

use tagway_config::{Action, Config, Dialect, Matcher, Networks, Problem, Rule};
use tagway_engine::routing::RouteKey;

use super::declarations::RouteDeclarations;

/// A problem for each route that forwards, and that the service has on no other listener.
pub fn only_redirected(declared: &RouteDeclarations, config: &Config) -> Vec<Problem> {
    let (redirected, served): (Vec<_>, Vec<_>) = declared
        .iter()
        .partition(|(key, _)| is_redirected(key, config));
    if redirected.is_empty() {
        return Vec::new();
    }
    let served: BTreeSet<_> = served.iter().map(|(key, _)| urls(&key.matcher)).collect();
    let mut problems = Vec::new();
    for (key, route) in redirected {
        if route.spec.action == Action::Forward && !served.contains(&urls(&key.matcher)) {
            let message = format!(
                "the route {} gets no request: its listener {} only redirects, so put the route on the listener that clients are sent to",
                key.matcher, key.listener
            );
            problems.push(Problem::new("only-redirected", message));
        }
    }
    problems
}

/// What a matcher matches, whatever its priority.
fn urls(matcher: &Matcher) -> (String, &str, Option<&Rule>) {
    let rule = matcher.ranked.as_ref().map(|ranked| &ranked.rule);
    (matcher.host.to_string(), &matcher.path, rule)
}

fn is_redirected(key: &RouteKey, config: &Config) -> bool {
    let router = key.matcher.ranked.as_ref();
    let router = router.filter(|ranked| ranked.dialect == Dialect::Traefik);
    let by_entry_point = router
        .zip(config.entry_point(&key.listener))
        .is_some_and(|(router, entry_point)| entry_point.redirects(router.priority));
    key.matcher.is_http() && (by_entry_point || redirects_to_https(&key.listener, config))
}

/// Whether `[tls] redirect` applies to the listener.
fn redirects_to_https(name: &str, config: &Config) -> bool {
    if !config.tls.redirect {
        return false;
    }
    let listeners = config.startup.listeners.iter();
    let mut public = listeners.filter(|it| config.routing.default_listeners.contains(&it.name));
    // If TLS ends at a trusted proxy, its requests come to the plain listener and are served.
    let has_trusted_proxy = *config.trusted_proxies_on(name) != Networks::default();
    let leads_away = public.clone().any(|it| it.tls)
        || (config.tls.redirect_port.is_some() && !has_trusted_proxy);
    leads_away && public.any(|it| it.name == name && !it.tls)
}
