//! What `tagway migrate` found, as the document that `--json` prints.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use tagway_config::{NativeTags, Problem, RoutingSettings};

use crate::admin::views::RouteView;
use crate::control::{Service, Snapshot};

#[derive(Serialize)]
pub struct Report {
    pub services: Vec<ServiceReport>,
    /// Those that belong to no service in the report.
    pub problems: Vec<Problem>,
    /// The `--tags` and listener flags that the report holds for.
    pub flags: Vec<String>,
    /// No listener was configured, so these are the ones that the tags name.
    pub listeners_assumed: bool,
    pub summary: Summary,
}

#[derive(Serialize)]
pub struct ServiceReport {
    /// Empty for the config file's routes that need no service.
    pub name: String,
    pub instances: usize,
    pub routes: Vec<RouteView>,
    pub findings: BTreeSet<Finding>,
    /// One for each group of instances whose tags translate alike.
    pub native: Vec<Translation>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// A problem's kind, or `difference`.
    pub kind: String,
    pub message: String,
}

#[derive(Serialize)]
pub struct Translation {
    pub instances: Vec<String>,
    #[serde(flatten)]
    pub native: NativeTags,
}

#[derive(Serialize)]
pub struct Summary {
    pub services: usize,
    pub routes: usize,
    /// How many there are of each kind.
    pub findings: BTreeMap<String, usize>,
}

impl Report {
    pub fn new(snapshot: &Snapshot, of_sources: Vec<Problem>, listeners_assumed: bool) -> Self {
        let settings = &snapshot.config.routing;
        let mut routes = HashMap::<&str, Vec<_>>::new();
        for route in snapshot.table.routes() {
            for target in &route.targets {
                routes.entry(&target.service).or_default().push(route);
            }
        }
        let mut services = BTreeMap::new();
        for (name, service) in &snapshot.services {
            let routes = RouteView::list(routes.remove(&**name).unwrap_or_default());
            services.insert(&**name, ServiceReport::new(service, routes, settings));
        }
        let mut problems = Vec::new();
        for problem in snapshot.clashes.values().cloned().chain(of_sources) {
            match problem
                .service
                .as_deref()
                .and_then(|name| services.get_mut(name))
            {
                Some(service) => drop(service.findings.insert(Finding::from(&problem))),
                None => problems.push(problem),
            }
        }
        problems.dedup();
        let services: Vec<_> = services.into_values().collect();
        let of_services = services.iter().flat_map(|s| &s.findings).map(|f| &f.kind);
        let mut findings = BTreeMap::new();
        for kind in of_services.chain(problems.iter().map(|problem| &problem.kind)) {
            *findings.entry(kind.clone()).or_default() += 1;
        }
        Self {
            summary: Summary {
                services: services.iter().filter(|s| !s.name.is_empty()).count(),
                routes: snapshot.table.route_count(),
                findings,
            },
            flags: flags(snapshot),
            services,
            problems,
            listeners_assumed,
        }
    }
}

/// `--tags` names only the dialects that the catalog uses.
fn flags(snapshot: &Snapshot) -> Vec<String> {
    let config = &snapshot.config;
    let members = || snapshot.services.values().flat_map(|s| &s.instances);
    let dialects: Vec<_> = config
        .routing
        .dialects
        .iter()
        .filter(|dialect| {
            members().any(|member| {
                let mut rules = member.routes.iter().flat_map(|r| &r.matcher.ranked);
                dialect.is_used_by(&member.registration.tags, &config.routing)
                    || rules.any(|rule| rule.dialect == **dialect)
            })
        })
        .map(ToString::to_string)
        .collect();
    let tags = (!dialects.is_empty()).then(|| format!("--tags {}", dialects.join(",")));
    let listeners = config
        .startup
        .listeners
        .iter()
        .map(|listener| format!("{} {}={}", listener.flag(), listener.name, listener.address));
    tags.into_iter().chain(listeners).collect()
}

impl ServiceReport {
    fn new(service: &Service, routes: Vec<RouteView>, settings: &RoutingSettings) -> Self {
        let mut findings: BTreeSet<_> = service.problems.iter().map(Finding::from).collect();
        let mut translations = Vec::<Translation>::new();
        for member in &service.instances {
            let differences = member.tags.notes.iter().filter(|note| !note.unsupported);
            findings.extend(differences.map(|note| Finding {
                kind: "difference".into(),
                message: format!("tag {:?}: {}", note.tag, note.text),
            }));
            let routes = member.routes.iter().map(AsRef::as_ref);
            let native = NativeTags::of(&service.name, routes, &member.tags, settings);
            let id = member.registration.id.clone();
            match translations.iter_mut().find(|known| known.native == native) {
                Some(known) => known.instances.push(id),
                None if native == NativeTags::default() => {}
                None => translations.push(Translation {
                    instances: vec![id],
                    native,
                }),
            }
        }
        Self {
            name: service.name.to_string(),
            instances: service.instances.len(),
            routes,
            findings,
            native: translations,
        }
    }
}

/// Without its instance: those of one job have the same tags, and so the same faults.
impl From<&Problem> for Finding {
    fn from(problem: &Problem) -> Self {
        Self {
            kind: problem.kind.clone(),
            message: problem.message.clone(),
        }
    }
}
