//! The handlers of `/v1/nodes/{node}/drain`, which drain and undrain every instance on a node.
//!
//! Each service has a drained list of its own, and no transaction spans them. A drain therefore
//! checks every service before it writes to the first, and is safe to repeat.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tagway_config::{Drained, Policy};
use tagway_discovery::{PolicyKeys, WriteError};
use utoipa::{IntoParams, IntoResponses, ToSchema};

use super::node_lookup::NamedNode;
use super::{DrainedView, NamedInstance, Options};
use crate::admin::refusal::Refusal;
use crate::admin::writes::Write;
use crate::admin::{Admin, ApiError, Caller, Shared};
use crate::control::Service;

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the responses")]
enum Responses {
    /// The state of the node's instances on this replica
    #[response(status = 200)]
    State(NodeDrainView),
    /// No instance is known on that node
    #[response(status = 404)]
    Unknown,
    /// The node has the last instance that could serve a route
    #[response(status = 409)]
    Refused,
    /// The policy store did not take a write
    #[response(status = 503)]
    Unavailable,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct NodeName {
    /// A Consul node's name, or a Nomad node's name, id or short id.
    node: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NodeDrainView {
    pub node: String,
    pub instances: Vec<DrainedView>,
}

type NodeResponse = Result<Json<NodeDrainView>, ApiError>;

/// One service's instances on the node.
struct Tenant {
    service: Arc<Service>,
    instances: Vec<NamedInstance>,
}

/// Takes out every instance that is on a node now, on every replica.
#[utoipa::path(
    put,
    path = "/v1/nodes/{node}/drain",
    tag = "policy",
    params(NodeName, Options),
    responses(Responses)
)]
pub async fn drain_node(
    State(admin): Shared,
    caller: Caller,
    Path(NodeName { node }): Path<NodeName>,
    Query(options): Query<Options>,
) -> NodeResponse {
    let snapshot = Arc::clone(&admin.snapshots.load());
    let (node, tenants) = admin.find_node(&caller, &node, options.service.as_deref())?;
    let mut endpoints = Vec::new();
    for Tenant { service, instances } in &tenants {
        let on_node = service
            .endpoints()
            .filter(|(it, _)| instances.iter().any(|named| named.is(it)));
        endpoints.extend(on_node.map(|(_, endpoint)| endpoint.clone()));
    }
    let add = |tenant: &Tenant, drained: &mut Drained| -> Result<(), String> {
        let mut listed = tenant.instances.iter().filter(|it| !it.has_left());
        listed.clone().try_for_each(|it| it.add_to(drained))?;
        node.add_name(&tenant.service, drained)?;
        let emptied = listed.find_map(|it| it.emptied_route(&snapshot.table, drained, &endpoints));
        let refusal = emptied.map(|route| {
            Refusal::forcible(format!(
                "the node has the last instance of {} that could serve the route {route}",
                tenant.service.name
            ))
        });
        Refusal::enforce(refusal, options.force)
    };
    for tenant in &tenants {
        add(tenant, &mut tenant.service.policy.drained.clone()).map_err(|cause| {
            ApiError::new(
                StatusCode::CONFLICT,
                format!("nothing was drained: {cause}"),
            )
        })?;
    }
    admin
        .edit_node(&caller, "drain", &node, &tenants, add)
        .await
}

/// The same as PUT
#[utoipa::path(
    post,
    path = "/v1/nodes/{node}/drain",
    tag = "policy",
    params(NodeName, Options),
    responses(Responses)
)]
pub async fn drain_node_by_post(
    admin: Shared,
    caller: Caller,
    node: Path<NodeName>,
    options: Query<Options>,
) -> NodeResponse {
    drain_node(admin, caller, node, options).await
}

/// Puts a node's instances back, and forgets those that have left it.
#[utoipa::path(
    delete,
    path = "/v1/nodes/{node}/drain",
    tag = "policy",
    params(NodeName, Options),
    responses(Responses)
)]
pub async fn undrain_node(
    State(admin): Shared,
    caller: Caller,
    Path(NodeName { node }): Path<NodeName>,
    Query(options): Query<Options>,
) -> NodeResponse {
    let (node, tenants) = admin.find_node(&caller, &node, options.service.as_deref())?;
    let remove = |tenant: &Tenant, drained: &mut Drained| {
        for instance in &tenant.instances {
            drained.remove(&instance.id, &instance.node);
        }
        node.remove_from(drained);
        Ok(())
    };
    admin
        .edit_node(&caller, "undrain", &node, &tenants, remove)
        .await
}

impl Admin {
    /// Finds the node's instances, of the service `only` or of all. A confined token is refused
    /// unless it covers them all, since half a drain would pass for an idle node.
    fn find_node(
        &self,
        caller: &Caller,
        name: &str,
        only: Option<&str>,
    ) -> Result<(NamedNode, Vec<Tenant>), ApiError> {
        let snapshot = self.snapshots.load();
        let all = snapshot
            .services
            .values()
            .chain(snapshot.absent_with_drains.values());
        let all = Vec::from_iter(all.cloned());
        let node = NamedNode::new(name, &all);
        let services = match only {
            Some(name) => match snapshot
                .absent_with_drains
                .get(name.trim().to_ascii_lowercase().as_str())
            {
                Some(absent) => vec![absent.clone()],
                None => vec![self.service(name)?],
            },
            None => all,
        };
        let tenant = |service: &Arc<Service>| Tenant {
            service: service.clone(),
            instances: node.instances(service, &self.snapshots),
        };
        let tenants = services.iter().map(tenant);
        let tenants = Vec::from_iter(tenants.filter(|it| !it.instances.is_empty()));
        if tenants.is_empty() {
            return Err(node.unknown(&services));
        }
        if let Some(foreign) = tenants
            .iter()
            .find(|it| !caller.is_allowed(&it.service.name))
        {
            let cause = format!(
                "the token {:?} is confined to other services than {}, which is on this node; name one of its own (--service)",
                caller.name, foreign.service.name
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, cause));
        }
        Ok((node, tenants))
    }

    /// Stores an edit of each service's drained list, records each instance that it changes, and
    /// responds once this replica routes by all of them.
    async fn edit_node(
        &self,
        caller: &Caller,
        action: &str,
        node: &NamedNode,
        tenants: &[Tenant],
        edit: impl Fn(&Tenant, &mut Drained) -> Result<(), String> + Send + Sync,
    ) -> NodeResponse {
        let colors = self.colors();
        let mut views = Vec::new();
        for (done, tenant) in tenants.iter().enumerate() {
            let service = &tenant.service;
            let stored = self
                .store_drained(service, |drained| edit(tenant, drained))
                .await;
            let change = stored.map_err(|error| stopped_after(&tenants[..done], action, error))?;
            let list = |keys: &PolicyKeys| Policy::read(keys, &service.policy, &colors).0.drained;
            let (old, new) = (list(&change.old), list(&change.new));
            for instance in &tenant.instances {
                let detail = format!("{}, with the node {}", instance.entry(), node.name);
                let (id, node) = (&*instance.id, &*instance.node);
                if old.contains(id, node) != new.contains(id, node) {
                    let write = Write::Drain { action, id, node };
                    self.record_policy_write(caller, write, service, &change, detail)
                        .await;
                }
            }
            // A service that has no instance is not routed, so there is nothing to wait for.
            let applied = self.wait_until_applied(service, &change.new).await.ok();
            for NamedInstance { id, node, .. } in &tenant.instances {
                let instance = NamedInstance {
                    service: applied.as_ref().unwrap_or(service).clone(),
                    id: id.clone(),
                    node: node.clone(),
                };
                let mut view = DrainedView::new(&instance, &self.snapshots);
                if applied.is_none() {
                    view.drained = new.contains(id, node);
                }
                views.push(view);
            }
        }
        Ok(Json(NodeDrainView {
            node: node.name.clone(),
            instances: views,
        }))
    }
}

/// The error of a write that failed after the services in `done` had been changed.
fn stopped_after(done: &[Tenant], action: &str, error: WriteError) -> ApiError {
    if done.is_empty() {
        return error.into();
    }
    let done = Vec::from_iter(done.iter().map(|it| &*it.service.name)).join(", ");
    ApiError::from(error).with_note(&format!(
        "only the node's instances of {done} are {action}ed, so repeat the command"
    ))
}
