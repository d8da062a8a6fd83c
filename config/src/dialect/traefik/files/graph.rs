//! Resolves `weighted`, `mirroring` and `failover` services to the services that have instances.
//!
//! Such a service is a *leaf*: a `loadBalancer` of the files, or a service in the catalog. Each
//! leaf's instances declare the routers of every service that leads to them, with their share.

use std::collections::BTreeMap;

use super::FILE;
use crate::dialect::traefik::labels::{
    Fields, Objects, Reference, Section, is_on, items, list, number, text, under,
};
use crate::route::looks_like_guard;

const MAX_DEPTH: usize = 8;
/// The most services that one service may lead to, counting each use.
const MAX_STEPS: usize = 1024;
/// A fallback's share beside its main service. Shares are divided among the instances that can
/// serve, so a fallback gets all the traffic when the main service has none, and in effect no
/// traffic before that.
const FALLBACK_SHARE: f64 = 1e-15;

/// The way from a service to one of its leaves.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Branch {
    pub leaf: String,
    /// The leaf's part of the traffic.
    pub fraction: f64,
    /// The name and the `sticky` keys of the outermost service on the way that has a cookie.
    pub sticky: Option<(String, Fields)>,
    /// The services that get copies, each with its percentage.
    pub mirrors: Vec<(String, u8)>,
    pub middlewares: Vec<String>,
}

/// Which services lead to which. The files' names end in `@file`, and the catalog's are bare.
#[derive(Default, PartialEq)]
pub(super) struct Graph {
    /// The branches of each of the files' services.
    pub branches: BTreeMap<String, Result<Vec<Branch>, String>>,
    /// For each leaf, the other services that lead to it, each with the position of its branch.
    pub parents: BTreeMap<String, Vec<(String, usize)>>,
    /// For each service, the files' routers that name it.
    pub routers: BTreeMap<String, Vec<String>>,
}

impl Graph {
    pub fn new(section: &Section) -> Self {
        let mut graph = Self::default();
        for name in section.services.keys() {
            let mut walk = Walk {
                services: &section.services,
                branches: Vec::new(),
                steps: 0,
            };
            let start = Branch {
                fraction: 1.0,
                ..Branch::default()
            };
            let branches = walk.visit(name, start, 0).map(|()| walk.branches);
            for (position, branch) in branches.iter().flatten().enumerate() {
                if branch.leaf != *name {
                    let parents = graph.parents.entry(branch.leaf.clone()).or_default();
                    parents.push((name.clone(), position));
                }
            }
            graph.branches.insert(name.clone(), branches);
        }
        for (name, fields) in &section.routers {
            if let Some(service) = service_key(text(fields, "service")) {
                graph.routers.entry(service).or_default().push(name.clone());
            }
        }
        graph
    }
}

/// The name under which the graph knows a service. `None` for another provider's.
pub(super) fn service_key(written: &str) -> Option<String> {
    match Reference::parse(written) {
        Reference::File(name) => Some(format!("{name}{FILE}")),
        Reference::Catalog(name) if !name.is_empty() => Some(name),
        _ => None,
    }
}

/// The table that gives a service its type, such as `weighted`.
pub(super) fn type_of(fields: &Fields) -> &str {
    let mut tables = fields.keys().filter_map(|key| key.split(['.', '[']).next());
    tables.find(|it| *it != "middlewares").unwrap_or_default()
}

/// A search for the leaves of one service.
struct Walk<'a> {
    services: &'a Objects,
    branches: Vec<Branch>,
    steps: usize,
}

impl Walk<'_> {
    fn visit(&mut self, written: &str, mut way: Branch, depth: usize) -> Result<(), String> {
        self.steps += 1;
        if depth > MAX_DEPTH || self.steps > MAX_STEPS {
            return Err(format!(
                "a service may lead to {MAX_STEPS} others, {MAX_DEPTH} deep, and not to itself"
            ));
        }
        let name = named(written)?;
        let fields = match self.services.get(&name) {
            Some(fields) if type_of(fields) != "loadbalancer" => fields,
            None if name.ends_with(FILE) => {
                return Err(format!("no file defines the service {written:?}"));
            }
            _ => {
                self.add(Branch { leaf: name, ..way });
                return Ok(());
            }
        };
        if let Some(key) = fields.keys().find(|key| looks_like_guard(key)) {
            return Err(format!("`{key}` is not supported"));
        }
        let middlewares = list(fields, "middlewares").into_iter();
        way.middlewares.extend(middlewares.map(String::from));
        let kind = type_of(fields);
        let options = under(fields, &format!("{kind}."));
        if is_on(&options, "sticky.cookie") {
            way.sticky.get_or_insert((name, under(&options, "sticky.")));
        }
        if kind == "mirroring" {
            way.mirrors.extend(mirrors(&options)?);
        }
        for (child, share) in children(kind, &options)? {
            let fraction = way.fraction * share;
            let way = Branch {
                fraction,
                ..way.clone()
            };
            self.visit(&child, way, depth + 1)?;
        }
        Ok(())
    }

    /// Adds a branch. An instance has one version of a route, so two ways to a leaf become one.
    fn add(&mut self, branch: Branch) {
        let Some(known) = self.branches.iter_mut().find(|it| it.leaf == branch.leaf) else {
            return self.branches.push(branch);
        };
        known.fraction += branch.fraction;
        for middleware in branch.middlewares {
            if !known.middlewares.contains(&middleware) {
                known.middlewares.push(middleware);
            }
        }
    }
}

fn named(written: &str) -> Result<String, String> {
    service_key(written)
        .ok_or_else(|| format!("the service {written:?} is neither in the catalog nor @file"))
}

/// The services that a service of type `kind` sends to, each with its share.
fn children(kind: &str, options: &Fields) -> Result<Vec<(String, f64)>, String> {
    let child = |key, share| (text(options, key).to_owned(), share);
    match kind {
        "mirroring" => Ok(vec![child("service", 1.0)]),
        "failover" => Ok(vec![
            child("service", 1.0),
            child("fallback", FALLBACK_SHARE),
        ]),
        "weighted" | "highestrandomweight" => {
            let mut children = Vec::new();
            for item in items(options, "services") {
                let weight = number(&item, "weight")?.unwrap_or(1).max(0);
                children.push((text(&item, "name").to_owned(), weight as f64));
            }
            let total = children.iter().map(|(_, it)| it).sum::<f64>().max(1.0);
            children.iter_mut().for_each(|(_, it)| *it /= total);
            Ok(children)
        }
        _ => Err("a service needs loadBalancer, weighted, mirroring or failover".into()),
    }
}

fn mirrors(options: &Fields) -> Result<Vec<(String, u8)>, String> {
    let mirror = |item: Fields| match number(&item, "percent")?.unwrap_or(0) {
        percent @ 0..=100 => Ok((named(text(&item, "name"))?, percent as u8)),
        _ => Err("a mirror's percent must be from 0 to 100".to_owned()),
    };
    items(options, "mirrors").into_iter().map(mirror).collect()
}
