//! Compiles one Fabio source and its options to a route.
//!
//! Tags and `route add` commands both end here. A route with an error is dropped, unless it has a
//! guard: then it is kept as a shut route, so that no broader route serves its requests.

use super::options::{EQUAL_SHARE, Options, fraction};
use super::redirect::loop_rule;
use super::source::Source;
use crate::dialect::budget::PatternCompiler;
use crate::text::split_list;
use crate::{
    Action, FilterRef, FilterSpec, HealthRule, Networks, PathEdit, Protocol, ProxyProtocol,
    RouteSpec, RoutingSettings, Sharing, TagBudget, Weight,
};

const HTTP_ONLY: [&str; 5] = ["strip", "prepend", "host", "tlsskipverify", "redirect"];

/// The result of compiling one route.
#[derive(Debug, Default)]
pub(super) struct Target {
    /// The route. After an error there is one only if it has to stay shut.
    pub route: Option<RouteSpec>,
    pub error: Option<String>,
    /// A message for each option that has no effect.
    pub unsupported: Vec<String>,
    /// A message for each option whose effect differs from Fabio's.
    pub differences: Vec<String>,
}

pub(super) fn compile(
    source: &Source,
    options: &Options,
    settings: &RoutingSettings,
    budget: &TagBudget,
) -> Target {
    let owner = (
        source.group(),
        options.get("redirect"),
        options.get("proto"),
    );
    let mut builder = TargetBuilder {
        source,
        options,
        settings,
        patterns: budget.patterns_of(owner),
        route: RouteSpec::default(),
        target: Target {
            unsupported: options.unsupported.clone(),
            ..Target::default()
        },
    };
    builder.choose_protocol();
    let (route, error) = match builder.build() {
        Ok(()) => (Some(builder.route), None),
        Err(cause) => {
            let shut = builder.shut();
            let outcome = if shut.is_some() {
                "the route is refused, and stays shut since it has a guard"
            } else {
                "the route is refused"
            };
            (shut, Some(format!("{cause} ({outcome})")))
        }
    };
    Target {
        route,
        error,
        ..builder.target
    }
}

/// A route that is being built from a source and its options.
struct TargetBuilder<'a> {
    source: &'a Source,
    options: &'a Options,
    settings: &'a RoutingSettings,
    patterns: PatternCompiler<'a>,
    route: RouteSpec,
    target: Target,
}

impl TargetBuilder<'_> {
    fn choose_protocol(&mut self) {
        let named = self.options.get("proto").map(str::parse);
        self.route.forwarding.protocol = match named {
            _ if self.source.is_port() && !matches!(named, Some(Err(_))) => Protocol::Tcp,
            None => Protocol::Http,
            Some(Ok(protocol)) if protocol != Protocol::H2c => protocol,
            Some(_) => {
                let text =
                    "proto= is none of http, https, tcp, grpc and grpcs, so it has no effect";
                self.target.unsupported.push(text.into());
                Protocol::Http
            }
        };
    }

    fn is_tcp(&self) -> bool {
        self.route.forwarding.protocol == Protocol::Tcp
    }

    fn build(&mut self) -> Result<(), String> {
        if let Some(cause) = &self.options.error {
            return Err(cause.clone());
        }
        let fixed = self.options.get("weight").map_or(Ok(None), fraction)?;
        self.route.sharing = sharing(self.source, fixed.map_or(EQUAL_SHARE, Weight::Fraction));
        self.add_address_list()?;
        self.add_auth()?;
        if self.is_tcp() {
            self.build_tcp()
        } else {
            self.build_http()
        }
    }

    /// Builds the shut route that replaces a refused one, if that has a guard. Dropping a guarded
    /// route would hand its requests to a broader one, past the guard.
    fn shut(&self) -> Option<RouteSpec> {
        if !self.options.guarded {
            return None;
        }
        let shut = |source: &Source| {
            let mut route = RouteSpec {
                sharing: sharing(source, EQUAL_SHARE),
                ..RouteSpec::default()
            };
            let protocol = self.route.forwarding.protocol;
            route.forwarding.protocol = protocol;
            if self.is_tcp() {
                route.matcher = source.tcp_matcher().ok()?;
                complete_tcp(&mut route, source, self.settings).ok()?;
            } else {
                let paths = self.settings.fabio.matcher;
                let grpc = protocol.is_grpc();
                let exact = source.http_matcher(paths, grpc, None, &self.patterns);
                route.matcher = exact.or_else(|_| source.plain_matcher(paths, grpc)).ok()?;
            }
            route.action = Action::Shut;
            Some(route)
        };
        shut(self.source).or_else(|| shut(&self.source.best_guess()))
    }

    fn add_address_list(&mut self) -> Result<(), String> {
        let (list, allow) = match (self.options.guard("allow"), self.options.guard("deny")) {
            (None, None) => return Ok(()),
            (Some(list), None) => (list, true),
            (None, Some(list)) => (list, false),
            (Some(_), Some(_)) => return Err("a route takes allow= or deny=, not both".into()),
        };
        let name = if allow { "allow" } else { "deny" };
        let list = list.to_ascii_lowercase();
        let items: Option<Vec<_>> = split_list(&list).map(|i| i.strip_prefix("ip:")).collect();
        let items = items
            .filter(|items| !items.is_empty())
            .ok_or_else(|| format!("write {name}=ip:10.0.0.0/8,ip:::1, each item with its ip:"))?;
        let networks = Networks::parse(items.into_iter())?;
        let filter = if !self.is_tcp() {
            FilterRef::inline(name, FilterSpec::EveryHop { networks, allow })
        } else if allow {
            FilterRef::Allow(networks)
        } else {
            FilterRef::Deny(networks)
        };
        self.route.filters.push(filter);
        Ok(())
    }

    fn add_auth(&mut self) -> Result<(), String> {
        let Some(name) = self.options.guard("auth") else {
            return Ok(());
        };
        // A value that is not a plain name may be a password, so the error does not quote it.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        if name.is_empty() || !name.chars().all(is_plain) {
            return Err("auth= takes the name of a [filter.NAME] in the config file".into());
        }
        let filters = self.settings.known.expand_filter(name)?;
        if !filters.iter().any(FilterRef::is_guard) {
            return Err(format!(
                "auth= names {name}, a filter that keeps nobody out"
            ));
        }
        self.route.filters.extend(filters);
        Ok(())
    }

    fn build_tcp(&mut self) -> Result<(), String> {
        let options = self.options;
        let unused = HTTP_ONLY.iter().filter(|name| options.get(name).is_some());
        let note = |name| format!("{name}= has no effect on a TCP route");
        self.target.unsupported.extend(unused.map(note));
        if self.source.is_socket() {
            let text = "every TCP listener on this port serves the route, whatever its address";
            self.target.differences.push(text.into());
        }
        self.route.matcher = self.source.tcp_matcher()?;
        self.route.forwarding.proxy_protocol =
            options.is_on("pxyproto").then_some(ProxyProtocol::V1);
        complete_tcp(&mut self.route, self.source, self.settings)
    }

    fn build_http(&mut self) -> Result<(), String> {
        let (options, known) = (self.options, &self.settings.known);
        let protocol = self.route.forwarding.protocol;
        if options.is_on("pxyproto") {
            self.target
                .unsupported
                .push("pxyproto= has no effect without proto=tcp".into());
        }
        self.route.forwarding.sends_forwarded = true;
        self.route.forwarding.trust_any_certificate = options.is_on("tlsskipverify");
        let server_name = options.get("grpcservername");
        let host = match server_name {
            Some(name) if protocol == Protocol::Grpcs => Some(name),
            _ => options.get("host"),
        };
        match host {
            Some(host) if host.eq_ignore_ascii_case("dst") => self.route.forwarding.own_host = true,
            Some(host) if host.contains('@') => return Err("host= takes a host name".into()),
            Some(host) => self.route.set("host", host, known)?,
            None => {}
        }
        match options.get("redirect") {
            Some(redirect) if redirect.contains('@') && !redirect.contains("/@") => {
                return Err("the URL of a redirect may hold no user or password".into());
            }
            Some(redirect) if redirect.matches(',').count() == 1 => self.redirect(redirect)?,
            Some(_) => {
                let text = "redirect= has no effect unless it is CODE,URL with one comma";
                self.target.unsupported.push(text.into());
                self.edit_path()?;
            }
            None => self.edit_path()?,
        }
        let unless = match &self.route.action {
            Action::Redirect(_, location) => {
                Some(loop_rule(location, &self.route.forwarding, &self.patterns))
            }
            _ => None,
        };
        let paths = self.settings.fabio.matcher;
        self.route.matcher =
            self.source
                .http_matcher(paths, protocol.is_grpc(), unless, &self.patterns)?;
        Ok(())
    }

    fn redirect(&mut self, redirect: &str) -> Result<(), String> {
        let known = &self.settings.known;
        self.route.set("redirect", redirect, known)?;
        for name in ["strip", "prepend"] {
            if let Some(path) = self.path_option(name)? {
                self.route.set(name, &path, known)?;
            }
        }
        if let Action::Redirect(_, location) = &self.route.action {
            self.route.forwarding.keeps_empty_path = has_own_path(location);
        }
        if redirect.contains("$host") {
            self.target
                .differences
                .push("$host is the request's host without its port".into());
        }
        if !self.route.forwarding.strip.is_empty() {
            self.target
                .differences
                .push("on a redirect, strip= cuts only whole segments".into());
        }
        Ok(())
    }

    fn edit_path(&mut self) -> Result<(), String> {
        if let Some(prefix) = self.path_option("strip")? {
            let spec = FilterSpec::EditPath(PathEdit::StripPrefix(vec![prefix]));
            self.route.filters.push(FilterRef::inline("strip", spec));
        }
        if let Some(prefix) = self.path_option("prepend")? {
            let spec = FilterSpec::EditPath(PathEdit::Prepend(prefix));
            self.route.filters.push(FilterRef::inline("prepend", spec));
        }
        Ok(())
    }

    /// Returns the value of `strip=` or `prepend=` as an absolute path.
    fn path_option(&self, name: &str) -> Result<Option<String>, String> {
        let is_plain = |c: char| c.is_ascii_graphic() && !"?#".contains(c);
        match self.options.get(name) {
            Some(path) if !path.chars().all(is_plain) => Err(format!(
                "{name}= takes a percent-encoded path, with no query"
            )),
            Some(path) if path.starts_with('/') => Ok(Some(path.to_owned())),
            // `prepend=` gets a leading slash. `strip=` without one can match no path, and is
            // ignored.
            Some(path) if name == "prepend" => Ok(Some(format!("/{path}"))),
            _ => Ok(None),
        }
    }
}

/// Finds a TCP route's listeners, and whether they end TLS.
fn complete_tcp(
    route: &mut RouteSpec,
    source: &Source,
    settings: &RoutingSettings,
) -> Result<(), String> {
    let RoutingSettings { fabio, known, .. } = settings;
    match source.port() {
        Some(port) => route.forwarding.ends_tls = fabio.tls_ports.contains(&port),
        None => {
            let listeners = fabio.sni_listeners.iter().map(|name| known.listener(name));
            route.listeners = listeners.collect::<Result<_, _>>()?;
        }
    }
    route.complete(source.port(), known)
}

/// Whether a redirect's URL has a path before its `$path`.
fn has_own_path(location: &str) -> bool {
    let start = location.split("$path").next().unwrap_or_default();
    let after_scheme = start.split_once("://").map_or(start, |(_, rest)| rest);
    after_scheme.contains('/')
}

fn sharing(source: &Source, weight: Weight) -> Option<Sharing> {
    Some(Sharing {
        group: source.group(),
        weight,
        health: HealthRule::OnePassing,
    })
}
