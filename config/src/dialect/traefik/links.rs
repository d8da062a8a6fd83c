//! Which service each router sends to, within an instance and across the catalog.

use std::collections::{BTreeMap, BTreeSet};

use http::StatusCode;

use super::labels::{Fields, Objects, Reference, text};
use super::reader::{Draft, Kind, Reader, Router};
use crate::tags::MAX_ROUTES;
use crate::{Action, RouteSpec, Sharing, Weight};

/// The routes of routers that ask for TLS, and of those that do not.
#[derive(Default)]
pub(super) struct Routes {
    pub tls: Vec<RouteSpec>,
    pub plain: Vec<RouteSpec>,
}

impl Routes {
    /// Where one rule is on a listener both ways, the TLS router gets it.
    fn merged(mut self) -> Vec<RouteSpec> {
        let mut taken = BTreeSet::new();
        for tls in &self.tls {
            let rules = tls.matcher.ranked.iter().map(|ranked| &ranked.rule);
            taken.extend(rules.flat_map(|rule| tls.listeners.iter().map(move |name| (rule, name))));
        }
        for plain in &mut self.plain {
            if let Some(ranked) = &plain.matcher.ranked {
                plain
                    .listeners
                    .retain(|name| !taken.contains(&(&ranked.rule, name)));
            }
        }
        self.plain.retain(|route| !route.listeners.is_empty());
        self.tls.extend(self.plain);
        self.tls
    }
}

impl Reader<'_> {
    pub fn read_section(&mut self) {
        let section = self.section;
        let mut routes = Routes::default();
        self.declare_middlewares();
        let drafts: BTreeMap<_, _> = section
            .services
            .iter()
            .map(|(name, fields)| (name.as_str(), self.service(name, fields)))
            .collect();
        let past_the_limit = past_the_limit(&drafts);
        for (position, (name, fields)) in section.routers.iter().enumerate() {
            let router = Router {
                tag: self.tag("routers", name),
                fields,
                owner: None,
            };
            let draft = if position < MAX_ROUTES {
                self.link(name, &router, &drafts)
            } else {
                Some(past_the_limit.clone())
            };
            if let Some(draft) = draft {
                self.route(&router, draft, &mut routes);
            }
        }
        for (service, draft) in drafts {
            self.adopt_routers(service, &draft, &mut routes);
        }
        self.publish(routes.merged());
    }

    /// The start of the router's route, unless this instance has no part in serving it.
    fn link(&mut self, name: &str, router: &Router, own: &BTreeMap<&str, Draft>) -> Option<Draft> {
        let written = text(router.fields, "service");
        let cause = match Reference::parse(written) {
            _ if written.is_empty() && own.len() == 1 => return own.values().next().cloned(),
            _ if written.is_empty() => "the instance has several services, so name one".into(),
            Reference::Catalog(service) => {
                if let Some(draft) = own.get(service.as_str()) {
                    return Some(draft.clone());
                }
                let named =
                    |(key, value): (&String, &String)| (format!("{name}.{key}"), value.clone());
                let fields = router.fields.iter().map(named).collect();
                self.export(self.routers_key(&service), &fields);
                if !self.import(self.tag("services", &service)).is_empty() {
                    return None;
                }
                format!("no tag defines the service {written:?}")
            }
            Reference::Internal(service) if service == "noop" && self.kind == Kind::Http => {
                return Some(no_service());
            }
            Reference::Internal(_) => {
                let text = format!("{written:?} is a part of Traefik, and is never published");
                self.read.note_unsupported(&router.tag, text);
                return None;
            }
            _ => format!("the service {written:?} is not in the catalog"),
        };
        let mut draft = no_service();
        draft.faults.push(cause);
        Some(draft)
    }

    /// Serves the routers that other instances point at this one's `service`.
    fn adopt_routers(&mut self, service: &str, draft: &Draft, routes: &mut Routes) {
        if self.kind == Kind::Frontend {
            return;
        }
        self.export(self.tag("services", service), &Fields::new());
        for (owner, exported) in self.import(self.routers_key(service)) {
            let mut routers = Objects::new();
            for (key, value) in exported {
                let (name, key) = key.split_once('.').unwrap_or((&key, ""));
                routers
                    .entry(name.into())
                    .or_default()
                    .insert(key.into(), value);
            }
            for (name, fields) in &routers {
                if owner == self.context.service && self.section.routers.contains_key(name) {
                    continue;
                }
                let router = Router {
                    tag: format!("{} of {owner}", self.tag("routers", name)),
                    fields,
                    owner: Some(owner),
                };
                let mut draft = draft.clone();
                draft.take(self.charge_use(fields));
                self.route(&router, draft, routes);
            }
        }
    }

    fn routers_key(&self, service: &str) -> String {
        format!("routers of {}", self.tag("services", service))
    }
}

/// The start of a router's route when the instance has too many. Its service may have the guard.
fn past_the_limit(services: &BTreeMap<&str, Draft>) -> Draft {
    let mut draft = no_service();
    let cause = format!("an instance may declare at most {MAX_ROUTES} routers");
    draft.faults.push(cause);
    let mut services = services.values();
    draft.may_guard = services.any(|service| service.may_guard || service.route.is_guarded());
    draft
}

/// It answers as Traefik's `noop@internal` does, if its filters have not answered first.
fn no_service() -> Draft {
    let mut draft = Draft::default();
    draft.route.action = Action::Respond(StatusCode::IM_A_TEAPOT);
    draft.route.sharing = Some(Sharing {
        group: "noop@internal".into(),
        weight: Weight::Relative(1),
        health: Default::default(),
    });
    draft
}
