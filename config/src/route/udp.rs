//! UDP routes: `:53 proto=udp` by port, and `listener=dns proto=udp` by listener.
//!
//! A datagram names no host, so a UDP route takes every flow of its listeners. Only UDP listeners
//! count here, and they count for no other route, so TCP and UDP may use the same port number.

use std::time::Duration;

use super::{HostPattern, Protocol, RouteSpec};
use crate::{Dialect, RoutingSettings, Vocabulary};

/// How long a flow may be idle on a native route that has no `timeout=`.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

impl RouteSpec {
    /// How long a flow on `listener` may be idle before it ends.
    pub fn flow_timeout(&self, listener: &str, settings: &RoutingSettings) -> Duration {
        match self.forwarding.timeout {
            Some(timeout) => timeout,
            None if self.dialect() == Some(Dialect::Traefik) => {
                settings.traefik.udp_timeout(listener)
            }
            None => DEFAULT_TIMEOUT,
        }
    }

    /// Applies `proto=`.
    pub(super) fn set_protocol(&mut self, value: &str) -> Result<(), String> {
        self.forwarding.udp = value.eq_ignore_ascii_case("udp");
        self.forwarding.protocol = if self.forwarding.udp {
            Protocol::Tcp
        } else {
            value.parse()?
        };
        Ok(())
    }

    /// Whether the route says `proto=udp`, or names only UDP listeners and does not say `proto=tcp`.
    pub(super) fn is_meant_for_udp(&self, port: Option<u16>, known: &Vocabulary) -> bool {
        if self.forwarding.protocol == Protocol::Tcp {
            return self.forwarding.udp;
        }
        // In `HOST:PORT`, the port may be that of a load balancer in front.
        let port = port.filter(|_| self.matcher.tcp);
        let mut named = self.named_listeners(port, known).peekable();
        named.peek().is_some() && named.all(|listener| listener.udp)
    }

    /// Finds a UDP route's listeners, and refuses the options that have no meaning for datagrams.
    pub(super) fn complete_udp(
        &mut self,
        port: Option<u16>,
        known: &Vocabulary,
    ) -> Result<(), String> {
        (self.matcher.tcp, self.matcher.udp) = (false, true);
        // The host goes even after an error, so that a guard shuts the whole port.
        let has_host = std::mem::take(&mut self.matcher.host) != HostPattern::default();
        self.choose_udp_listeners(port, known)?;
        let forwarding = &self.forwarding;
        if !forwarding.udp {
            return Err("a route to a UDP port needs proto=udp".into());
        }
        let has_tls_options = self.filters.iter().any(|it| it.required_tls().is_some());
        let unfit = [
            (has_host, "a host"),
            (forwarding.connect, "connect=true"),
            (forwarding.ends_tls, "end-tls="),
            (forwarding.proxy_protocol.is_some(), "proxy-protocol="),
            (has_tls_options, "tls-options="),
            (self.cert_resolver.is_some(), "cert-resolver="),
        ];
        let first = unfit.into_iter().find(|(present, _)| *present);
        match first.map(|(_, what)| what).or(self.http_option(known)) {
            Some(what) => Err(format!("{what} has no meaning with proto=udp")),
            None => Ok(()),
        }
    }

    fn choose_udp_listeners(
        &mut self,
        port: Option<u16>,
        known: &Vocabulary,
    ) -> Result<(), String> {
        if port.is_none() && self.listeners.is_empty() {
            return Err("a UDP route needs a :PORT or listener=".into());
        }
        if known.listeners.is_none() {
            return Ok(());
        }
        let fit = self.named_listeners(port, known).filter(|listener| {
            listener.udp && port.is_none_or(|port| port == listener.address.port())
        });
        let fit = fit.map(|listener| listener.name.clone()).collect();
        let named = std::mem::replace(&mut self.listeners, fit);
        let is_udp = |name: &String| known.sockets.iter().any(|it| it.udp && it.name == *name);
        if let Some(name) = named.iter().find(|name| !is_udp(name)) {
            return Err(format!(
                "the listener {name} takes no UDP: use one from --listen-udp"
            ));
        }
        match port {
            Some(port) if self.listeners.is_empty() && named.is_empty() => Err(format!(
                "no UDP listener is on port {port}: start tagway with --listen-udp :{port}"
            )),
            Some(port) if self.listeners.is_empty() => Err(format!(
                "the listener {} is not on port {port}",
                named.join(" or ")
            )),
            _ => Ok(()),
        }
    }
}
