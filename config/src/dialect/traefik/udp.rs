//! Compiles Traefik's UDP routers.
//!
//! Such a router has only entry points and a service, so it becomes the same route as
//! `listener=NAME proto=udp`.

use std::time::Duration;

use super::TraefikSettings;
use super::labels::{key_part, without_index};
use super::links::Routes;
use super::reader::{RouteBuilder, Router, SectionReader};
use crate::route::looks_like_guard;
use crate::text::unknown_name_error;
use crate::{Forwarding, Matcher, Protocol};

const KEYS: [&str; 2] = ["entrypoints", "service"];
/// Traefik's default for an entry point's `udp.timeout`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

impl TraefikSettings {
    /// How long the flows of Traefik's routers may be idle on `listener`.
    pub(crate) fn udp_timeout(&self, listener: &str) -> Duration {
        let entry_point = self.entry_points.get(listener);
        let own = entry_point.and_then(|it| it.udp_timeout);
        let own = own.map(|it| it.0).filter(|it| !it.is_zero());
        own.unwrap_or(DEFAULT_TIMEOUT)
    }
}

/// How the instances of a UDP service are reached. `port` replaces the registered one.
pub(super) fn forwarding(port: Option<u16>) -> Forwarding {
    Forwarding {
        port,
        protocol: Protocol::Tcp,
        udp: true,
        ..Forwarding::default()
    }
}

impl SectionReader<'_> {
    /// Builds the router's route and adds it to `routes`. `builder` starts with the settings of the
    /// router's service.
    pub fn udp_route(&mut self, router: &Router, mut builder: RouteBuilder, routes: &mut Routes) {
        let keys = router.fields.keys().map(|key| without_index(key));
        for key in keys.filter(|key| !KEYS.contains(key)) {
            builder.may_guard |= looks_like_guard(key) || key.contains("middleware");
            let cause = unknown_name_error("key", key_part(key), &KEYS);
            builder.errors.push(cause);
        }
        builder.route.listeners = self.udp_listeners(router);
        let matcher = Matcher {
            udp: true,
            ..Matcher::default()
        };
        let made = self.finish(&router.tag, builder, vec![matcher]);
        routes.plain.extend(made);
    }

    /// The UDP listeners that the router names, or else all that are not private.
    fn udp_listeners(&mut self, router: &Router) -> Vec<String> {
        let known = self.known;
        let all = known.sockets.iter().filter(|listener| listener.udp);
        let all = Vec::from_iter(all.map(|listener| listener.name.clone()));
        let named = self.named_entry_points(router);
        let mut listeners = Vec::new();
        if named.is_empty() {
            let public = all.iter().filter(|name| !known.private.contains(*name));
            listeners.extend(public.cloned());
        }
        for name in named {
            let name = name.to_ascii_lowercase();
            if all.contains(&name) || known.listeners.is_none() {
                listeners.push(name);
            } else {
                let text = format!("an entrypoint is left out: no UDP listener is named {name:?}");
                self.parsed.note_unsupported(&router.tag, text);
            }
        }
        listeners.sort();
        listeners.dedup();
        if listeners.is_empty() && known.listeners.is_some() {
            let text = "the router is not served: give it a listener with --listen-udp NAME=ADDR";
            self.parsed.note_unsupported(&router.tag, text);
        }
        listeners
    }
}
