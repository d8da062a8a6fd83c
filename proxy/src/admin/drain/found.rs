//! The instance that an operator means by a name.

use std::sync::Arc;

use axum::http::StatusCode;
use tagway_config::{Drained, Matcher};
use tagway_engine::routing::{Route, Table};
use tagway_engine::upstream::WeightedEndpoint;

use crate::admin::{Admin, ApiError};
use crate::control::{Member, Service};

/// Nomad never gives such an id to a second instance.
pub const NOMAD_ID: &str = "_nomad-task-";
/// The part of an allocation's id that Nomad's commands print.
const SHORT_ALLOCATION_LEN: usize = 8;

/// It may have left the catalog, and be known only from the list of drained ones.
pub struct Found {
    pub service: Arc<Service>,
    pub id: String,
    pub node: String,
}

impl Found {
    pub fn by_name(admin: &Admin, name: &str, service: Option<&str>) -> Result<Self, ApiError> {
        let name = name.trim();
        let services = match service {
            Some(service) => vec![admin.service(service)?],
            None => admin.snapshots.load().services.values().cloned().collect(),
        };
        let mut found: Vec<_> = services.iter().flat_map(|it| named(it, name)).collect();
        // An instance is a member once for each port that it serves on.
        found.dedup_by(|a, b| {
            (&a.service.name, &a.id, &a.node) == (&b.service.name, &b.id, &b.node)
        });
        if found.len() > 1 {
            let show = |it: &Self| format!("{} of {}", it.entry(), it.service.name);
            let some: Vec<_> = found.iter().take(5).map(show).collect();
            let cause = format!(
                "{name:?} names {} instances, such as {}: give ID@NODE, or the service",
                found.len(),
                some.join(", ")
            );
            return Err(ApiError::new(StatusCode::CONFLICT, cause));
        }
        let found = found.pop().or_else(|| draining(admin, &services, name));
        found.ok_or_else(|| {
            ApiError::not_found(format!(
                "no instance {name:?} is known; `tagway pools SERVICE` lists them"
            ))
        })
    }

    /// As the list of drained instances has it.
    pub fn entry(&self) -> String {
        Drained::entry(&self.id, &self.node)
    }

    pub fn is(&self, member: &Member) -> bool {
        (&member.instance.id, &member.instance.node) == (&self.id, &self.node)
    }

    pub fn has_left(&self) -> bool {
        !self.service.members.iter().any(|member| self.is(member))
    }

    /// A route that it serves, and that `drained` leaves with no instance that works.
    pub fn emptied_route<'t>(&self, table: &'t Table, drained: &Drained) -> Option<&'t Matcher> {
        let member = |backend: &WeightedEndpoint| {
            let mut endpoints = self.service.endpoints();
            let (member, _) = endpoints.find(|(_, own)| Arc::ptr_eq(own, &backend.endpoint))?;
            Some(member)
        };
        let is_emptied = |route: &&Arc<Route>| {
            let targets = route.targets.iter().filter(|target| target.weight > 0.0);
            let pools = targets.flat_map(|target| target.weighted().map(|share| &share.pool));
            // Canaries never take more than their share, unless the route is theirs alone.
            let only_canaries = pools.clone().all(|pool| pool.name.is_canary());
            let working = pools
                .filter(|pool| only_canaries || !pool.name.is_canary())
                .flat_map(|pool| pool.backends())
                .filter(|backend| !backend.endpoint.ejection.is_ejected())
                .map(member);
            let goes = |m: &Member| drained.contains(&m.instance.id, &m.instance.node);
            working.clone().flatten().any(|m| self.is(m))
                && working.clone().all(|m| m.is_some_and(goes))
        };
        let has_it =
            |route: &&Arc<Route>| route.targets.iter().any(|t| t.service == self.service.name);
        Some(&table.routes().filter(has_it).find(is_emptied)?.key.matcher)
    }
}

/// Its members of that name, or else its drained instances of that name.
fn named(service: &Arc<Service>, name: &str) -> Vec<Found> {
    let found = |id: &str, node: &str| Found {
        service: service.clone(),
        id: id.to_owned(),
        node: node.to_owned(),
    };
    let is = |text: &str| text.eq_ignore_ascii_case(name);
    let instances = service.members.iter().map(|member| &member.instance);
    let listed = instances.filter(|it| {
        let allocation = it.id.strip_prefix(NOMAD_ID);
        is(&it.id)
            || is(&Drained::entry(&it.id, &it.node))
            || is(&it.address.to_string())
            || allocation
                .is_some_and(|id| name.len() >= SHORT_ALLOCATION_LEN && id.starts_with(name))
    });
    let listed: Vec<_> = listed.map(|it| found(&it.id, &it.node)).collect();
    if !listed.is_empty() {
        return listed;
    }
    let gone = service.policy.drained.entries().filter_map(|entry| {
        let (id, node) = entry.rsplit_once('@').unwrap_or((entry, ""));
        (is(entry) || is(id)).then(|| found(id, node))
    });
    gone.collect()
}

/// One that has left the catalog, and still has requests.
fn draining(admin: &Admin, services: &[Arc<Service>], name: &str) -> Option<Found> {
    admin.snapshots.drains.list().into_iter().find_map(|drain| {
        let key = &drain.endpoint.key;
        if key.id != name && key.address.to_string() != name {
            return None;
        }
        let service = services.iter().find(|it| it.name == drain.service)?;
        Some(Found {
            service: service.clone(),
            id: key.id.clone(),
            node: String::new(),
        })
    })
}
