//! Finds the instance that an operator names in `tagway drain`, and checks what draining it would
//! do.
//!
//! A name may be an id, `ID@NODE` or `HOST:PORT`. The start of a Nomad allocation's id, such as the
//! short id, can stand for the id.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::http::StatusCode;
use tagway_config::{Action, Drained, Matcher};
use tagway_engine::routing::{Route, Table};
use tagway_engine::upstream::{Endpoint, WeightedEndpoint};

use crate::admin::ApiError;
use crate::admin::reads::find_service;
use crate::admin::refusal::Refusal;
use crate::control::{Service, ServiceInstance, SnapshotStore};

/// The start of the ids that Nomad registers. Nomad never gives such an id to a second instance.
const NOMAD_ID_PREFIX: &str = "_nomad-task-";
/// The part of an allocation's id that Nomad's commands print.
const SHORT_ALLOCATION_LEN: usize = 8;

/// The instance that a name stands for. It may have left the catalog, and be known only from the
/// drained list or from its last requests.
pub struct NamedInstance {
    pub service: Arc<Service>,
    pub id: String,
    pub node: String,
}

impl NamedInstance {
    /// Searches `service`, or every service. It fails unless exactly one instance has the name.
    pub fn by_name(
        snapshots: &SnapshotStore,
        name: &str,
        service: Option<&str>,
    ) -> Result<Self, ApiError> {
        let name = name.trim();
        let services = match service {
            Some(service) => vec![find_service(&snapshots.load(), service)?],
            None => snapshots.load().services.values().cloned().collect(),
        };
        let mut found: Vec<_> = services
            .iter()
            .flat_map(|it| find_in_service(it, name))
            .collect();
        // A service lists an instance once for each port that it serves on.
        found.dedup_by(|a, b| {
            (&a.service.name, &a.id, &a.node) == (&b.service.name, &b.id, &b.node)
        });
        if found.len() > 1 {
            let show = |it: &Self| format!("{} of {}", it.entry(), it.service.name);
            let some: Vec<_> = found.iter().take(5).map(show).collect();
            let cause = format!(
                "{name:?} names {} instances, such as {}: give ID@NODE, or the service (--service)",
                found.len(),
                some.join(", ")
            );
            return Err(ApiError::new(StatusCode::CONFLICT, cause));
        }
        let found = found
            .pop()
            .or_else(|| find_draining(snapshots, &services, name));
        found.ok_or_else(|| unknown_instance(name))
    }

    /// Returns which of the services in `preferred` has an instance of that name. `None` if only
    /// other services have one.
    pub fn service_among(
        snapshots: &SnapshotStore,
        name: &str,
        preferred: &BTreeSet<String>,
    ) -> Result<Option<String>, ApiError> {
        let name = name.trim();
        let has_it = |service: &&Arc<Service>| {
            !find_in_service(service, name).is_empty()
                || find_draining(snapshots, std::slice::from_ref(*service), name).is_some()
        };
        let snapshot = snapshots.load();
        let (own, others): (Vec<&str>, Vec<&str>) = snapshot
            .services
            .values()
            .filter(has_it)
            .map(|service| &*service.name)
            .partition(|service| preferred.contains(*service));
        match own[..] {
            [] if others.is_empty() => Err(unknown_instance(name)),
            [] => Ok(None),
            [service] => Ok(Some(service.to_owned())),
            _ => {
                let services = own.join(" and ");
                let cause = format!("{name:?} names instances of {services}: give the service");
                Err(ApiError::new(StatusCode::CONFLICT, cause))
            }
        }
    }

    /// The instance's entry in the drained list.
    pub fn entry(&self) -> String {
        Drained::entry(&self.id, &self.node)
    }

    pub fn is(&self, instance: &ServiceInstance) -> bool {
        (&instance.registration.id, &instance.registration.node) == (&self.id, &self.node)
    }

    pub fn has_left(&self) -> bool {
        !self
            .service
            .instances
            .iter()
            .any(|instance| self.is(instance))
    }

    /// Adds the instance to a drained list.
    pub fn add_to(&self, drained: &mut Drained) -> Result<(), String> {
        if drained.add(&self.id, &self.node).is_ok() {
            return Ok(());
        }
        // Allocations that have left make room, but only in a full list: an allocation that this
        // replica does not know may be a new one, which another replica has drained.
        let is_listed = |entry: &str| {
            let mut instances = self.service.instances.iter();
            instances.any(|it| entry.starts_with(&it.registration.id))
        };
        drained.retain(|entry| !entry.starts_with(NOMAD_ID_PREFIX) || is_listed(entry));
        drained.add(&self.id, &self.node)
    }

    /// Why the instance should not be drained, given the list `drained` that already names it.
    pub fn drain_refusal(&self, table: &Table, drained: &Drained) -> Option<Refusal> {
        let route = self.emptied_route(table, drained, &[])?;
        Some(Refusal::forcible(format!(
            "it is the last instance that could serve the route {route}"
        )))
    }

    /// Finds a route that depends on this instance, and that `drained` would leave with no working
    /// one. An ejected instance still gets the requests that no other can take, and a failing one
    /// comes back by itself, so neither may be drained just because it does not work now.
    ///
    /// `also_drained` has the endpoints that the same command drains in services that share a route.
    pub fn emptied_route<'t>(
        &self,
        table: &'t Table,
        drained: &Drained,
        also_drained: &[Arc<Endpoint>],
    ) -> Option<&'t Matcher> {
        let instance = |weighted: &WeightedEndpoint| {
            let mut endpoints = self.service.endpoints();
            let (instance, _) = endpoints.find(|(_, own)| Arc::ptr_eq(own, &weighted.endpoint))?;
            Some(instance)
        };
        let is_drained =
            |it: &ServiceInstance| drained.contains(&it.registration.id, &it.registration.node);
        let is_emptied = |route: &&Arc<Route>| {
            let targets = route.targets.iter().filter(|target| target.weight > 0.0);
            let targets = targets.filter(|target| target.spec.action == Action::Forward);
            let pools = targets.flat_map(|target| target.weighted().map(|share| &share.pool));
            // Canaries never take more than their share, unless the route is theirs alone.
            let only_canaries = pools.clone().all(|pool| pool.name.is_canary());
            let pools = pools.filter(|pool| only_canaries || !pool.name.is_canary());
            let mut endpoints = pools.clone().flat_map(|pool| pool.endpoints());
            if endpoints.clone().next().is_none() {
                // The route is down already, and waits for an instance of its pools to recover.
                let is_awaited = |it: &&ServiceInstance| {
                    !it.drained && pools.clone().any(|pool| pool.name == it.pool)
                };
                let mut awaited = self.service.instances.iter().filter(is_awaited);
                return awaited.clone().any(|it| self.is(it)) && awaited.all(is_drained);
            }
            let will_work = |it: &WeightedEndpoint| {
                !it.endpoint.ejection.is_ejected()
                    && !instance(it).is_some_and(is_drained)
                    && !also_drained
                        .iter()
                        .any(|other| Arc::ptr_eq(other, &it.endpoint))
            };
            endpoints.clone().filter_map(instance).any(|it| self.is(it))
                && !endpoints.any(will_work)
        };
        let has_service =
            |route: &&Arc<Route>| route.targets.iter().any(|t| t.service == self.service.name);
        Some(
            &table
                .routes()
                .filter(has_service)
                .find(is_emptied)?
                .key
                .matcher,
        )
    }
}

fn unknown_instance(name: &str) -> ApiError {
    ApiError::not_found(format!(
        "no instance {name:?} is known; `tagway pools SERVICE` lists them"
    ))
}

/// The service's instances of that name, or else its drained entries of that name.
fn find_in_service(service: &Arc<Service>, name: &str) -> Vec<NamedInstance> {
    let found = |id: &str, node: &str| NamedInstance {
        service: service.clone(),
        id: id.to_owned(),
        node: node.to_owned(),
    };
    let is = |text: &str| text.eq_ignore_ascii_case(name);
    let instances = service
        .instances
        .iter()
        .map(|instance| &instance.registration);
    let listed = instances.filter(|it| {
        let mut nodes = std::iter::once(&it.node).chain(&it.node_name);
        nodes.any(|node| names_instance(name, &it.id, node)) || is(&it.address.to_string())
    });
    let listed: Vec<_> = listed.map(|it| found(&it.id, &it.node)).collect();
    if !listed.is_empty() {
        return listed;
    }
    let gone = service.policy.drained.entries().filter_map(|entry| {
        let (id, node) = entry.rsplit_once('@').unwrap_or((entry, ""));
        (is(entry) || names_instance(name, id, node)).then(|| found(id, node))
    });
    gone.collect()
}

/// Whether `name`, as `ID` or `ID@NODE` in any letter case, stands for the instance `id` on `node`.
fn names_instance(name: &str, id: &str, node: &str) -> bool {
    let names_id = |typed: &str| {
        let allocation = id.strip_prefix(NOMAD_ID_PREFIX);
        let start = allocation.and_then(|allocation| allocation.get(..typed.len()));
        let is_start = start.is_some_and(|start| start.eq_ignore_ascii_case(typed));
        id.eq_ignore_ascii_case(typed) || (is_start && typed.len() >= SHORT_ALLOCATION_LEN)
    };
    let on_node = |(typed, at): (&str, &str)| names_id(typed) && at.eq_ignore_ascii_case(node);
    names_id(name) || name.rsplit_once('@').is_some_and(on_node)
}

/// Finds an instance that has left the catalog, and still has requests in flight.
fn find_draining(
    snapshots: &SnapshotStore,
    services: &[Arc<Service>],
    name: &str,
) -> Option<NamedInstance> {
    snapshots.drains.list().into_iter().find_map(|drain| {
        let key = &drain.endpoint.key;
        if !names_instance(name, &key.id, &key.node) && key.address.to_string() != name {
            return None;
        }
        let service = services.iter().find(|it| it.name == drain.service)?;
        Some(NamedInstance {
            service: service.clone(),
            id: key.id.clone(),
            node: String::new(),
        })
    })
}
