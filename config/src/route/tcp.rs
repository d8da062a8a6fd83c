//! TCP routes: `:5432 proto=tcp` by port, and `db.example.com proto=tcp` by SNI.
//!
//! [`RouteSpec::complete`] is the last step of parsing a native route or any TCP route. It decides
//! whether the route is for TCP, and if so picks its listeners and refuses the options that need
//! HTTP.

use std::str::FromStr;

use super::{Action, Protocol, RouteSpec};
use crate::{FilterRef, Listener, Vocabulary};

/// The version of the PROXY protocol that gives an instance the client's address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProxyProtocol {
    V1,
    V2,
}

impl FromStr for ProxyProtocol {
    type Err = String;

    fn from_str(value: &str) -> Result<Self, String> {
        match value.to_ascii_lowercase().as_str() {
            "v1" | "1" => Ok(Self::V1),
            "v2" | "2" => Ok(Self::V2),
            _ => Err(format!("proxy-protocol= must be v1 or v2, not {value:?}")),
        }
    }
}

/// Returns the port in `[HOST]:PORT[/PATH]`. This accepts an invalid target too, so that its guard
/// shuts the right route.
pub(crate) fn port_of(target: &str) -> Option<u16> {
    let target = target.split_once("://").map_or(target, |(_, rest)| rest);
    let authority = target.trim().split(['/', ',', ';']).next()?;
    authority.rsplit_once(':')?.1.parse().ok()
}

impl RouteSpec {
    /// Finishes a route whose options are all set: finds a TCP route's listeners, and checks that
    /// the options agree.
    pub(crate) fn complete(&mut self, port: Option<u16>, known: &Vocabulary) -> Result<(), String> {
        if self.is_meant_for_udp(port, known) {
            return self.complete_udp(port, known);
        }
        self.matcher.tcp |=
            self.forwarding.protocol == Protocol::Tcp || self.names_only_tcp_listeners(port, known);
        if self.matcher.tcp {
            self.choose_listeners(port, known)?;
            return self.check_tcp_options(known);
        }
        if self.forwarding.proxy_protocol.is_some() {
            return Err("proxy-protocol= needs proto=tcp".into());
        }
        if self.forwarding.ends_tls {
            return Err("end-tls= needs proto=tcp".into());
        }
        match known
            .sockets
            .iter()
            .find(|l| !l.serves_http() && self.listeners.contains(&l.name))
        {
            Some(listener) => Err(takes_only(listener)),
            None => Ok(()),
        }
    }

    /// Whether the route's port or `listener=` names only TCP listeners. Such a route is meant for
    /// TCP, and reading it as HTTP would publish its instance on the web port.
    fn names_only_tcp_listeners(&self, port: Option<u16>, known: &Vocabulary) -> bool {
        let named = self.named_listeners(port, known);
        let mut named = named.filter(|listener| !listener.udp).peekable();
        named.peek().is_some() && named.all(|listener| listener.tcp)
    }

    /// The listeners in the route's `listener=`, or else those on its port.
    pub(super) fn named_listeners<'a>(
        &'a self,
        port: Option<u16>,
        known: &'a Vocabulary,
    ) -> impl Iterator<Item = &'a Listener> {
        known.sockets.iter().filter(move |listener| {
            if self.listeners.is_empty() {
                Some(listener.address.port()) == port
            } else {
                self.listeners.contains(&listener.name)
            }
        })
    }

    /// Sets a TCP route's listeners, from its port, its `listener=` or else the public TLS
    /// listeners.
    fn choose_listeners(&mut self, port: Option<u16>, known: &Vocabulary) -> Result<(), String> {
        let named = std::mem::take(&mut self.listeners);
        if port.is_none() && named.is_empty() && self.matcher.host.suffix().is_empty() {
            return Err("a TCP route needs a :PORT, a host name or listener=".into());
        }
        // SNI never carries an IP address, and no domain ends in a number.
        let last_label = self.matcher.host.suffix().rsplit('.').next();
        if last_label.is_some_and(|label| label.ends_with(']') || label.parse::<u32>().is_ok()) {
            let host = &self.matcher.host;
            return Err(format!(
                "{host} is not a name that a TLS client can ask for: write :PORT for a whole port"
            ));
        }
        if known.listeners.is_none() {
            self.listeners = named;
            return Ok(());
        }
        let asked = |listener: &&Listener| match port {
            Some(port) if listener.address.port() != port => false,
            _ if listener.udp => named.contains(&listener.name),
            None if named.is_empty() => listener.tls && !known.private.contains(&listener.name),
            _ => named.is_empty() || named.contains(&listener.name),
        };
        let (fit, plain): (Vec<_>, Vec<_>) = known
            .sockets
            .iter()
            .filter(asked)
            .partition(|l| l.tls || l.tcp);
        self.listeners = fit.iter().map(|listener| listener.name.clone()).collect();
        if let Some(listener) = plain.iter().find(|listener| listener.udp) {
            return Err(takes_only(listener));
        }
        if let Some(listener) = plain.first() {
            return Err(format!(
                "the listener {} takes only HTTP: use one from --listen-tcp or --listen-tls",
                listener.name
            ));
        }
        if !fit.is_empty() {
            return Ok(());
        }
        Err(match port {
            Some(port) if !named.is_empty() => {
                format!("the listener {} is not on port {port}", named.join(" or "))
            }
            Some(port) => {
                format!("no listener is on port {port}: start tagway with --listen-tcp :{port}")
            }
            None => "a route by SNI needs --listen-tls, or listener=".into(),
        })
    }

    /// Refuses the options that need an HTTP request.
    pub(crate) fn check_tcp_options(&self, known: &Vocabulary) -> Result<(), String> {
        let forwarding = &self.forwarding;
        if forwarding.protocol != Protocol::Tcp {
            return Err("a route to a TCP port needs proto=tcp".into());
        }
        if !forwarding.ends_tls && self.filters.iter().any(|it| it.required_tls().is_some()) {
            return Err("on a TCP route, tls-options= needs end-tls=true".into());
        }
        match self.http_option(known) {
            Some(what) => Err(format!("{what} has no meaning with proto=tcp")),
            None => Ok(()),
        }
    }

    /// Names the first part of the route that needs an HTTP request.
    pub(super) fn http_option(&self, known: &Vocabulary) -> Option<&'static str> {
        let (matcher, forwarding) = (&self.matcher, &self.forwarding);
        let reads_requests = |filter: &FilterRef| match filter {
            FilterRef::Named { name, .. } => known.request_filters.contains(&**name),
            _ => false,
        };
        let unfit = [
            (!matcher.path.is_empty(), "a path"),
            (!matcher.conditions.is_empty(), "an if- condition"),
            (!forwarding.strip.is_empty(), "strip="),
            (!forwarding.prepend.is_empty(), "prepend="),
            (forwarding.host.is_some(), "host="),
            (forwarding.trust_any_certificate, "tls-verify="),
            (self.action != Action::Forward, "redirect= or respond="),
            (
                self.filters.iter().any(reads_requests),
                "a filter that needs more than the client's address",
            ),
        ];
        let first = unfit.into_iter().find(|(present, _)| *present);
        first.map(|(_, what)| what)
    }
}

/// The error for a route that names a TCP or UDP listener, and has another protocol.
fn takes_only(listener: &Listener) -> String {
    let protocol = if listener.udp { "udp" } else { "tcp" };
    format!("the listener {} takes only proto={protocol}", listener.name)
}

#[cfg(test)]
mod tests {
    use crate::{Action, Config, InstanceTags};

    fn parse(route: &str) -> InstanceTags {
        let file = "listen_tls = ':443'\nlisten_tcp = 'db=:5432'\ncert_dir = '/'\n[filter.zip]\ntype = 'compress'";
        let config = Config::parse("", file, &Default::default()).unwrap();
        InstanceTags::parse(&[format!("tagway.route={route}")], &config.routing.known)
    }

    #[test]
    fn a_tcp_route_finds_its_listener() {
        for (route, listener) in [
            (":5432 proto=tcp", "db"),
            ("proto=TCP listener=db", "db"),
            ("a.com proto=tcp", "websecure"),
            ("a.com:5432 proto=tcp", "db"),
            (":443 proto=tcp", "websecure"),
        ] {
            let tags = parse(route);
            assert_eq!(tags.errors, []);
            assert_eq!(tags.routes[0].listeners, [listener], "{route}");
        }
    }

    #[test]
    fn a_tcp_route_that_cannot_work_says_why() {
        for (route, cause) in [
            (":5432", "needs proto=tcp"),
            (":6379 proto=tcp allow=::1", "--listen-tcp :6379"),
            (":8080 proto=tcp", "takes only HTTP"),
            ("proto=tcp", "needs a :PORT"),
            ("a.com/x proto=tcp", "a path has no meaning"),
            ("a.com listener=db,web", "takes only proto=tcp"),
            ("a.com listener=db", "needs proto=tcp"),
            ("a.com:5432", "needs proto=tcp"),
            ("5432 proto=tcp", "write :PORT"),
            ("0.0.0.0:5432 proto=tcp", "write :PORT"),
            ("[::]:5432 proto=tcp", "write :PORT"),
            (":443 proto=tcp listener=db", "db is not on port 443"),
            (":5432 proto=tcp tls-verify=false", "has no meaning"),
            ("a.com proxy-protocol=v2", "needs proto=tcp"),
        ] {
            let tags = parse(route);
            assert_eq!(tags.routes, [], "{route}");
            assert!(tags.errors[0].to_string().contains(cause), "{tags:?}");
        }
    }

    #[test]
    fn a_faulty_guard_shuts_only_the_tcp_route() {
        for route in [
            ":5432 proto=tcp use=zip",
            ":5432 proto=tpc allow=::1",
            "a.com:5432 proto=tpc allow=::1",
            "a.com listener=db allow=::1",
            "a.com:5432, proto=tcp allow=::1",
            "tcp://a.com:5432 proto=tcp allow=::1",
        ] {
            let shut = parse(route).routes.remove(0);
            assert!(shut.matcher.tcp && shut.action == Action::Shut, "{route}");
            assert_eq!(shut.listeners, ["db"]);
        }
    }
}
