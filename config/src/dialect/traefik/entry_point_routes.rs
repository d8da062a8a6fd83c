//! Applies entry points to routers, and builds the routes that entry points have of their own.
//!
//! As in Traefik, a router is copied for each of its entry points, and the copy gets that entry
//! point's middlewares and TLS settings. A redirection, `/ping` and `/metrics` are routers too.

use std::collections::BTreeMap;

use super::entry_point::{EntryPoint, Redirect};
use super::labels::{Fields, Reference, is_on, list, text, without_index};
use super::links::Routes;
use super::reader::{RouteBuilder, Router, SectionKind, SectionReader};
use crate::{
    Action, BuiltIn, ConfigRoute, Context, Definitions, Dialect, InstanceTags, Listener,
    RoutingSettings,
};

impl SectionReader<'_> {
    /// Builds the router's routes on each of its entry points, and adds them to `routes`.
    pub fn route(&mut self, router: &Router, builder: RouteBuilder, routes: &mut Routes) {
        if self.kind == SectionKind::Udp {
            return self.udp_route(router, builder, routes);
        }
        let settings = self.settings;
        if settings.entry_points.is_empty() {
            return self.route_as_written(router, builder, routes);
        }
        // Entry points that change the router alike share one copy of it.
        let mut copies = BTreeMap::<_, Vec<String>>::new();
        for name in self.entry_points_of(router) {
            let entry_point = settings.entry_points.get(&name);
            let fields = self.fields_on(entry_point, router.fields);
            let shut = entry_point.and_then(|it| it.shut.as_ref());
            copies.entry((fields, shut)).or_default().push(name);
        }
        for ((mut fields, shut), names) in copies {
            fields.insert("entrypoints".into(), names.join(","));
            let mut builder = builder.clone();
            if let Some(cause) = shut {
                builder.shut(format!("its entry point is shut: {cause}"));
            }
            let copy = Router {
                tag: router.tag.clone(),
                fields: &fields,
                owner: router.owner,
            };
            self.route_as_written(&copy, builder, routes);
        }
    }

    /// The entry points that the router names, or else the default ones that can serve it. This
    /// reports a router that has none, and a plain one that names a port with TLS.
    fn entry_points_of(&mut self, router: &Router) -> Vec<String> {
        let named = self.named_entry_points(router);
        let mut names: Vec<_> = named.iter().map(|it| it.to_ascii_lowercase()).collect();
        if names.is_empty() {
            let sockets = self.known.sockets.iter();
            let defaults = sockets.filter(|listener| self.serves_by_default(listener, router));
            names.extend(defaults.map(|listener| listener.name.clone()));
        }
        if names.is_empty() {
            let text = "the router is not served: no default entry point is of its kind, which is plain HTTP, TLS or TCP";
            self.parsed.note_unsupported(&router.tag, text);
        }
        for listener in &self.known.sockets {
            if names.contains(&listener.name) && self.lacks_tls_for(listener, router) {
                names.retain(|name| *name != listener.name);
                let text = format!(
                    "an entrypoint is left out: {} takes only TLS, and the router has no tls key",
                    listener.name
                );
                self.parsed.note_unsupported(&router.tag, text);
            }
        }
        names
    }

    fn serves_by_default(&self, listener: &Listener, router: &Router) -> bool {
        let is_of_its_kind = match (self.kind, is_on(router.fields, "tls")) {
            (SectionKind::Tcp, true) => listener.tls || listener.tcp,
            (SectionKind::Tcp, false) => listener.tcp,
            (_, true) => listener.tls,
            (_, false) if listener.tls => self.settings.tls_by_default || self.adds_tls(listener),
            (_, false) => listener.serves_http(),
        };
        is_of_its_kind
            && self.settings.is_default_entry_point(&listener.name)
            && !self.known.private.contains(&listener.name)
    }

    /// Whether Traefik would serve the router without TLS on this TLS listener's port.
    fn lacks_tls_for(&self, listener: &Listener, router: &Router) -> bool {
        self.kind == SectionKind::Http
            && listener.tls
            && self.settings.entry_points.contains_key(&listener.name)
            && !(is_on(router.fields, "tls")
                || self.adds_tls(listener)
                || self.settings.tls_by_default)
    }

    fn adds_tls(&self, listener: &Listener) -> bool {
        let entry_point = self.settings.entry_points.get(&listener.name);
        entry_point.is_some_and(|it| it.tls.is_some())
    }

    /// The router's keys with what the entry point adds, and without its list of entry points.
    fn fields_on(&self, entry_point: Option<&EntryPoint>, own: &Fields) -> Fields {
        let mut fields = own.clone();
        fields.retain(|key, _| without_index(key) != "entrypoints");
        let Some(entry_point) = entry_point.filter(|_| self.kind != SectionKind::Tcp) else {
            return fields;
        };
        if !entry_point.middlewares.is_empty() {
            let first = entry_point.middlewares.join(",");
            let all = format!("{first},{}", text(own, "middlewares"));
            fields.insert("middlewares".into(), all);
        }
        if let Some(tls) = entry_point.tls.as_ref().filter(|_| !is_on(own, "tls")) {
            fields.insert("tls".into(), "true".into());
            fields.insert("tls.options".into(), tls.options.clone());
            fields.insert("tls.certresolver".into(), tls.cert_resolver.clone());
            for (index, domain) in tls.domains.iter().enumerate() {
                fields.insert(format!("tls.domains[{index}].main"), domain.main.clone());
                fields.insert(format!("tls.domains[{index}].sans"), domain.sans.join(","));
            }
        }
        fields
    }

    /// The entry points that the router names.
    pub fn named_entry_points<'r>(&self, router: &Router<'r>) -> Vec<&'r str> {
        let mut named = list(router.fields, "entrypoints");
        // Traefik ignores `entrypoints[0]=`, so an unknown name there must not take the router off
        // its default listeners.
        let is_stale = |name: &&str| self.known.listener(name).is_err();
        if !router.fields.contains_key("entrypoints") && named.iter().all(is_stale) {
            named.clear();
        }
        named
    }
}

impl RoutingSettings {
    /// Adds each entry point's redirection, `/ping` and `/metrics` to the routes that need no
    /// service.
    pub(crate) fn add_entry_point_routes(&mut self) {
        let entry_points = self.traefik.entry_points.clone();
        let mut own_routes = Vec::new();
        for (name, entry_point) in &entry_points {
            if let Some(redirect) = &entry_point.redirect {
                own_routes.push((name, None, redirect_tags(redirect)));
            }
            if entry_point.ping {
                own_routes.push((name, Some(BuiltIn::Ping), page_tags("/ping")));
            }
            if entry_point.metrics {
                own_routes.push((name, Some(BuiltIn::Metrics), page_tags("/metrics")));
            }
        }
        for (listener, built_in, tags) in own_routes {
            self.add_own_route(listener, built_in, &tags);
        }
    }

    fn add_own_route(&mut self, listener: &str, built_in: Option<BuiltIn>, keys: &[String]) {
        let mut settings = self.clone();
        settings.dialects = vec![Dialect::Traefik];
        settings.traefik.constraints = Default::default();
        settings.traefik.exposed_by_default = true;
        settings.traefik.tls_by_default = true;
        // The catalog's middlewares are not known yet. A redirect or a ping shows nothing, so it
        // does without them, and the metrics stay shut.
        if built_in != Some(BuiltIn::Metrics) {
            let is_in_file = |name: &String| matches!(Reference::parse(name), Reference::File(_));
            for entry_point in settings.traefik.entry_points.values_mut() {
                entry_point.middlewares.retain(is_in_file);
            }
        }
        let shared = [
            format!("routers.own.entrypoints={listener}"),
            "routers.own.service=noop@internal".to_owned(),
        ];
        let tag = |key| format!("{}.http.{key}", settings.traefik.prefix);
        let tags: Vec<_> = keys.iter().chain(&shared).map(tag).collect();
        let context = Context {
            service: "",
            datacenter: "",
            settings: &settings,
            definitions: &Definitions::default(),
        };
        for mut spec in InstanceTags::read_all(&tags, &context).routes {
            spec.origin = format!("[traefik.entry_points.{listener}]");
            if let Some(built_in) = built_in.filter(|_| spec.action != Action::Shut) {
                spec.serve_with(built_in);
            }
            let routes = self.routes.entry(String::new()).or_default();
            routes.push(ConfigRoute { spec, weight: 1.0 });
        }
    }
}

fn redirect_tags(redirect: &Redirect) -> Vec<String> {
    let rule = if redirect.except_acme {
        "!PathPrefix(`/.well-known/acme-challenge/`)"
    } else {
        "PathPrefix(`/`)"
    };
    let middleware = "middlewares.redirection.redirectscheme";
    let mut tags = vec![
        format!("routers.own.rule={rule}"),
        format!("routers.own.priority={}", redirect.priority),
        "routers.own.middlewares=redirection".to_owned(),
        format!("{middleware}.scheme={}", redirect.scheme),
        format!("{middleware}.permanent={}", redirect.permanent),
    ];
    let port = redirect.port;
    tags.extend(port.map(|port| format!("{middleware}.port={port}")));
    tags
}

fn page_tags(path: &str) -> Vec<String> {
    vec![
        format!("routers.own.rule=PathPrefix(`{path}`)"),
        format!("routers.own.priority={}", i64::MAX),
    ]
}
