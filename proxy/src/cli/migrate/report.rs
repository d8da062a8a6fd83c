//! Builds the report of `tagway migrate` from a routing snapshot.
//!
//! These types are the document that `--json` prints, and `text.rs` formats the same document for
//! people.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Serialize;
use tagway_config::{Config, Dialect, FileRoutes, NativeTags, Overrides, Problem, RoutingSettings};

use crate::admin::views::RouteView;
use crate::control::{Service, Snapshot};

/// The routes and findings for a whole catalog.
#[derive(Serialize)]
pub struct Report {
    pub services: Vec<ServiceReport>,
    /// The problems that belong to no service in the report.
    pub problems: Vec<Problem>,
    /// The keys of Traefik's and Fabio's files that have no equivalent or work differently.
    pub files: Vec<FileFinding>,
    /// The file, `--tags` and listener flags that the report holds for.
    pub flags: Vec<String>,
    /// Whether the listeners were taken from the tags, because none was configured.
    pub listeners_assumed: bool,
    /// Differences that concern every route of a dialect.
    pub notes: Vec<String>,
    pub summary: Summary,
}

/// The routes and findings for one service.
#[derive(Serialize)]
pub struct ServiceReport {
    /// Empty for the config file's routes that need no service.
    pub name: String,
    pub instances: usize,
    pub routes: Vec<RouteView>,
    pub findings: BTreeSet<Finding>,
    /// A translation for each group of instances whose tags translate alike.
    pub native: Vec<Translation>,
}

/// A problem, or a way in which tagway behaves differently from the proxy that a tag was written
/// for.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// A problem's kind, or `difference`.
    pub kind: String,
    pub message: String,
}

/// A finding about a key of another proxy's file. Its message begins with the file and the line.
#[derive(Serialize)]
pub struct FileFinding {
    #[serde(flatten)]
    pub finding: Finding,
    file: String,
    line: usize,
    key: String,
}

impl From<&tagway_config::Finding> for FileFinding {
    fn from(found: &tagway_config::Finding) -> Self {
        let kind = if found.harmless {
            "difference"
        } else {
            "unsupported-key"
        };
        Self {
            finding: Finding {
                kind: kind.into(),
                message: found.to_string(),
            },
            file: found.file.clone(),
            line: found.line,
            key: found.key.clone(),
        }
    }
}

/// The native tags that could replace some instances' Fabio or Traefik tags.
#[derive(Serialize)]
pub struct Translation {
    pub instances: Vec<String>,
    #[serde(flatten)]
    pub native: NativeTags,
}

/// The report's totals.
#[derive(Serialize)]
pub struct Summary {
    pub services: usize,
    pub routes: usize,
    /// The number of findings of each kind.
    pub findings: BTreeMap<String, usize>,
}

impl Report {
    pub fn new(
        snapshot: &Snapshot,
        source_problems: Vec<Problem>,
        given: &Overrides,
        listeners_assumed: bool,
    ) -> Self {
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
        for problem in snapshot.clashes.values().cloned().chain(source_problems) {
            let name = problem.service.as_deref();
            if let Some(service) = name.and_then(|name| services.get_mut(name)) {
                service.findings.insert(Finding::from(&problem));
            } else {
                problems.push(problem);
            }
        }
        problems.dedup();
        let differences = FileRoutes::check(settings).differences.into_iter();
        problems.extend(differences.map(|message| Problem::new("difference", message)));
        let services: Vec<_> = services.into_values().collect();
        let service_kinds = services.iter().flat_map(|s| &s.findings).map(|f| &f.kind);
        let files = Vec::from_iter(snapshot.config.findings.iter().map(FileFinding::from));
        let file_kinds = files.iter().map(|it| &it.finding.kind);
        let mut findings = BTreeMap::new();
        for kind in service_kinds
            .chain(file_kinds)
            .chain(problems.iter().map(|problem| &problem.kind))
        {
            *findings.entry(kind.clone()).or_default() += 1;
        }
        Self {
            summary: Summary {
                services: services.iter().filter(|s| !s.name.is_empty()).count(),
                routes: snapshot.table.route_count(),
                findings,
            },
            flags: run_flags(snapshot, given),
            files,
            notes: timeout_note(snapshot).into_iter().collect(),
            services,
            problems,
            listeners_assumed,
        }
    }
}

/// Warns that Traefik's routes get tagway's default timeout, where Traefik has none.
fn timeout_note(snapshot: &Snapshot) -> Option<String> {
    let timeout = snapshot.config.traffic.timeout;
    let mut routes = snapshot.table.routes();
    let applies = timeout == Config::default().traffic.timeout
        && routes.any(|it| it.key.dialect() == Some(Dialect::Traefik) && it.key.matcher.is_http());
    applies.then(|| {
        format!(
            "Traefik waits for a response without limit, and tagway responds 504 after {} s of silence. For long polls, raise `timeout` in the config file, or give --traefik-config.",
            timeout.as_secs()
        )
    })
}

/// Returns the flags with which `tagway run` builds these routes. `--tags` names only the dialects
/// that the catalog uses.
fn run_flags(snapshot: &Snapshot, given: &Overrides) -> Vec<String> {
    let config = &snapshot.config;
    let instances = || snapshot.services.values().flat_map(|s| &s.instances);
    let dialects: Vec<_> = config
        .routing
        .dialects
        .iter()
        .filter(|dialect| {
            instances().any(|instance| {
                let mut rules = instance.routes.iter().flat_map(|r| &r.matcher.ranked);
                dialect.is_used_by(&instance.registration.tags, &config.routing)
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
    let files = config.foreign_files.iter();
    let files = files.map(|(dialect, file)| format!("--{dialect}-config {}", file.display()));
    // Another proxy's file names the listeners itself.
    let needs_listeners = config.foreign_files.is_empty()
        || !given.listen.is_empty()
        || given.listen_tls.is_some()
        || given.listen_tcp.is_some()
        || given.listen_udp.is_some();
    let listeners = listeners.filter(|_| needs_listeners);
    files.chain(tags).chain(listeners).collect()
}

impl ServiceReport {
    fn new(service: &Service, routes: Vec<RouteView>, settings: &RoutingSettings) -> Self {
        let mut findings: BTreeSet<_> = service.problems.iter().map(Finding::from).collect();
        let mut translations = Vec::<Translation>::new();
        for instance in &service.instances {
            let differences = instance.tags.notes.iter().filter(|note| !note.unsupported);
            findings.extend(differences.map(|note| Finding {
                kind: "difference".into(),
                message: format!("tag {:?}: {}", note.tag, note.text),
            }));
            let routes = instance.routes.iter().map(AsRef::as_ref);
            let native = NativeTags::of(&service.name, routes, &instance.tags, settings);
            let id = instance.registration.id.clone();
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

/// The problem's instance is left out, since the instances of one job have the same tags and so the
/// same problems.
impl From<&Problem> for Finding {
    fn from(problem: &Problem) -> Self {
        Self {
            kind: problem.kind.clone(),
            message: problem.message.clone(),
        }
    }
}
