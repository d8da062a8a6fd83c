//! Taking an instance out by hand. That is part of its service's policy, so every replica follows.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tagway_config::{Drained, Matcher, Policy};
use tagway_discovery::PolicyKeys;
use utoipa::{IntoParams, IntoResponses, ToSchema};

use super::{Admin, ApiError, Caller, Shared};
use crate::control::{Draining, Member, Service};
use crate::routing::{Route, Table};
use crate::upstream::{Backend, EndpointKey};

/// Nomad never gives such an id to a second instance.
const NOMAD_ID: &str = "_nomad-task-";
/// The part of an allocation's id that Nomad's commands print.
const SHORT_ALLOCATION_LEN: usize = 8;

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the answers")]
enum Answers {
    /// As this replica has it
    #[response(status = 200)]
    State(DrainedView),
    /// No such instance is known
    #[response(status = 404)]
    Unknown,
    /// Several instances have that name, or it is the last that works on a route
    #[response(status = 409)]
    Refused,
    /// The policy store did not take the write
    #[response(status = 503)]
    Unavailable,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct InstanceName {
    /// An id, ID@NODE, HOST:PORT, or the id of a Nomad allocation.
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// Narrows the search for the instance.
    service: Option<String>,
    /// Drain it even if a route has no other instance that works.
    #[serde(default)]
    force: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DrainedView {
    pub service: String,
    pub id: String,
    pub node: String,
    pub drained: bool,
    /// From this replica.
    pub in_flight: usize,
}

/// It may have left the catalog, and be known only from the list of drained ones.
struct Found {
    service: Arc<Service>,
    id: String,
    node: String,
}

type Answer = Result<Json<DrainedView>, ApiError>;

/// Whether an instance is drained, and its requests in flight.
#[utoipa::path(
    get,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Answers)
)]
pub async fn read_drain(
    State(admin): Shared,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> Answer {
    Ok(Json(
        admin.drained_view(&admin.find_instance(&id, &options)?),
    ))
}

/// Takes an instance out on every replica. Its requests in flight go on.
#[utoipa::path(
    put,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Answers)
)]
pub async fn drain(
    State(admin): Shared,
    caller: Caller,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> Answer {
    let found = admin.find_instance(&id, &options)?;
    if !found.service.members.iter().any(|member| found.is(member)) {
        // It has left, so there is nothing to store, and only its last requests to wait for.
        return Ok(Json(admin.drained_view(&found)));
    }
    let snapshot = Arc::clone(&admin.published.load());
    let add = |drained: &mut Drained| {
        let members = &found.service.members;
        let is_listed = |entry: &str| members.iter().any(|m| entry.starts_with(&m.instance.id));
        drained.retain(|entry| !entry.starts_with(NOMAD_ID) || is_listed(entry));
        drained.add(&found.id, &found.node)?;
        match found
            .emptied_route(&snapshot.table, drained)
            .filter(|_| !options.force)
        {
            Some(route) => Err(format!(
                "it is the last instance that works on the route {route}; force the change to make it anyway"
            )),
            None => Ok(()),
        }
    };
    admin.edit_drained(&caller, "drain", &found, add).await
}

/// The same as PUT
#[utoipa::path(
    post,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Answers)
)]
pub async fn drain_by_post(
    admin: Shared,
    caller: Caller,
    id: Path<InstanceName>,
    options: Query<Options>,
) -> Answer {
    drain(admin, caller, id, options).await
}

/// Puts a drained instance back.
#[utoipa::path(
    delete,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Answers)
)]
pub async fn undrain(
    State(admin): Shared,
    caller: Caller,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> Answer {
    let found = admin.find_instance(&id, &options)?;
    let remove = |drained: &mut Drained| {
        drained.remove(&found.id, &found.node);
        Ok(())
    };
    admin.edit_drained(&caller, "undrain", &found, remove).await
}

impl Admin {
    fn find_instance(&self, name: &str, options: &Options) -> Result<Found, ApiError> {
        let name = name.trim();
        let services = match &options.service {
            Some(service) => vec![self.service(service)?],
            None => self.published.load().services.values().cloned().collect(),
        };
        let mut found: Vec<_> =
            (services.iter().flat_map(|service| named(service, name))).collect();
        // An instance is a member once for each port that it serves on.
        found.dedup_by(|a, b| {
            (&a.service.name, &a.id, &a.node) == (&b.service.name, &b.id, &b.node)
        });
        if found.len() > 1 {
            let show = |it: &Found| {
                format!(
                    "{} of {}",
                    Drained::entry(&it.id, &it.node),
                    it.service.name
                )
            };
            let some: Vec<_> = found.iter().take(5).map(show).collect();
            let cause = format!(
                "{name:?} names {} instances, such as {}: give ID@NODE, or the service",
                found.len(),
                some.join(", ")
            );
            return Err(ApiError::new(StatusCode::CONFLICT, cause));
        }
        let left = || {
            let drains = self.published.drains.list();
            let is_named = |key: &EndpointKey| key.id == name || key.address.to_string() == name;
            let of = |drain: &Draining| services.iter().find(|s| s.name == drain.service);
            let drain = drains
                .iter()
                .find(|d| is_named(&d.endpoint.key) && of(d).is_some())?;
            Some(Found {
                service: of(drain)?.clone(),
                id: drain.endpoint.key.id.clone(),
                node: String::new(),
            })
        };
        found.pop().or_else(left).ok_or_else(|| {
            ApiError::not_found(format!(
                "no instance {name:?} is known; `tagway pools SERVICE` lists them"
            ))
        })
    }

    async fn edit_drained(
        &self,
        caller: &Caller,
        action: &str,
        found: &Found,
        edit: impl Fn(&mut Drained) -> Result<(), String> + Send + Sync,
    ) -> Answer {
        let (service, colors) = (&found.service, self.colors());
        let edit_keys = |keys: &mut PolicyKeys| {
            let mut drained = Policy::read(keys, &service.policy, &colors).0.drained;
            edit(&mut drained)?;
            match drained.to_string() {
                list if list.is_empty() => keys.remove(Drained::KEY),
                list => keys.insert(Drained::KEY.into(), list),
            };
            Ok(())
        };
        let keys = self.policy.update(&service.name, edit_keys).await?;
        self.record_write(
            caller,
            action,
            &service.name,
            Drained::entry(&found.id, &found.node),
        );
        let found = Found {
            service: self.in_force(service, &keys).await?,
            id: found.id.clone(),
            node: found.node.clone(),
        };
        Ok(Json(self.drained_view(&found)))
    }

    fn drained_view(&self, found: &Found) -> DrainedView {
        let Found { service, id, node } = found;
        let listed = service.endpoints().filter(|(member, _)| found.is(member));
        let mut endpoints: Vec<_> = listed.map(|(_, endpoint)| endpoint.clone()).collect();
        for left in self.published.drains.list() {
            let is_new = !endpoints
                .iter()
                .any(|known| Arc::ptr_eq(known, &left.endpoint));
            if is_new && left.service == service.name && left.endpoint.key.id == *id {
                endpoints.push(left.endpoint);
            }
        }
        DrainedView {
            service: service.name.to_string(),
            id: id.clone(),
            node: node.clone(),
            drained: service.policy.drained.contains(id, node)
                || !service.members.iter().any(|m| found.is(m)) && !endpoints.is_empty(),
            in_flight: endpoints.iter().map(|endpoint| endpoint.in_flight()).sum(),
        }
    }
}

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

impl Found {
    fn is(&self, member: &Member) -> bool {
        (&member.instance.id, &member.instance.node) == (&self.id, &self.node)
    }

    /// A route that it serves, and that `drained` leaves with no instance that works.
    fn emptied_route<'t>(&self, table: &'t Table, drained: &Drained) -> Option<&'t Matcher> {
        let member = |backend: &Backend| {
            let mut endpoints = self.service.endpoints();
            Some(
                endpoints
                    .find(|(_, own)| Arc::ptr_eq(own, &backend.endpoint))?
                    .0,
            )
        };
        let is_emptied = |route: &&Arc<Route>| {
            let targets = route.targets.iter().filter(|target| target.weight > 0.0);
            let pools = targets.flat_map(|target| target.weighted().map(|share| &share.pool));
            // Canaries never take more than their share, unless the route is theirs alone.
            let only_canaries = pools.clone().all(|pool| pool.name.is_canary());
            let working = (pools.filter(|pool| only_canaries || !pool.name.is_canary()))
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
