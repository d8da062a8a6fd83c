//! Finds the hosts that need a certificate from an issuer.
//!
//! Only routes name such hosts, so a client's SNI never causes an order.

use std::collections::BTreeMap;

use tagway_engine::routing::Route;
use tagway_engine::tls::Tls;

use crate::control::Snapshot;

/// Returns the exact hosts of the routes that terminate TLS, if no supplied certificate covers
/// them. Each comes with the resolver that one of its routes names.
pub fn secure_hosts(snapshot: &Snapshot, tls: &Tls) -> BTreeMap<String, Option<String>> {
    let mut hosts = BTreeMap::<String, Option<String>>::new();
    for route in snapshot.table.routes() {
        let host = &route.key.matcher.host;
        if ends_tls(snapshot, route) && host.is_exact() && !tls.has_supplied_for(host.suffix()) {
            let named = route.targets.iter().map(|t| t.spec.cert_resolver.clone());
            let resolver = hosts.entry(host.suffix().to_owned()).or_default();
            // Every replica must make the same choice, whatever the order of its table.
            *resolver = named.chain([resolver.take()]).flatten().min();
        }
    }
    hosts
}

/// Whether tagway does the TLS handshake with the route's clients.
pub fn ends_tls(snapshot: &Snapshot, route: &Route) -> bool {
    if route.key.matcher.tcp {
        return route.targets.iter().any(|t| t.spec.forwarding.ends_tls);
    }
    let mut listeners = snapshot.config.startup.listeners.iter();
    listeners.any(|listener| listener.tls && listener.name == *route.key.listener)
}
