//! The handlers of `/v1/instances/{id}/drain`, which take an instance out by hand and put it back.
//!
//! The list of drained instances is a key of the service's policy, so every replica follows it.

mod lookup;
pub mod node;
mod node_lookup;

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::{Deserialize, Serialize};
use tagway_config::{Drained, Policy};
use tagway_discovery::{PolicyKeys, WriteError};
use utoipa::{IntoParams, IntoResponses, ToSchema};

use super::refusal::Refusal;
use super::writes::Write;
use super::{Admin, ApiError, Caller, Shared};
use crate::control::{PolicyChange, Service, SnapshotStore};
pub(super) use lookup::NamedInstance;

#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes the responses")]
enum Responses {
    /// The instance's state on this replica
    #[response(status = 200)]
    State(DrainedView),
    /// No such instance is known
    #[response(status = 404)]
    Unknown,
    /// Several instances have that name, or it is the last that could serve a route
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
    /// The requests in flight from this replica to the instance.
    pub in_flight: usize,
    /// The instance is no longer in the catalog.
    #[serde(default)]
    pub deregistered: bool,
}

type DrainResponse = Result<Json<DrainedView>, ApiError>;

/// Whether an instance is drained, and its requests in flight.
#[utoipa::path(
    get,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Responses)
)]
pub async fn read_drain(
    State(admin): Shared,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> DrainResponse {
    let target = NamedInstance::by_name(&admin.snapshots, &id, options.service.as_deref())?;
    Ok(Json(DrainedView::new(&target, &admin.snapshots)))
}

/// Takes an instance out on every replica. Its requests in flight go on.
#[utoipa::path(
    put,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Responses)
)]
pub async fn drain(
    State(admin): Shared,
    caller: Caller,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> DrainResponse {
    let target = NamedInstance::by_name(&admin.snapshots, &id, options.service.as_deref())?;
    if target.has_left() {
        // The instance has left, so there is nothing to store, and only its last requests to wait
        // for.
        return Ok(Json(DrainedView::new(&target, &admin.snapshots)));
    }
    let snapshot = Arc::clone(&admin.snapshots.load());
    let add = |drained: &mut Drained| {
        target.add_to(drained)?;
        Refusal::enforce(
            target.drain_refusal(&snapshot.table, drained),
            options.force,
        )
    };
    admin.edit_drained(&caller, "drain", &target, add).await
}

/// The same as PUT
#[utoipa::path(
    post,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Responses)
)]
pub async fn drain_by_post(
    admin: Shared,
    caller: Caller,
    id: Path<InstanceName>,
    options: Query<Options>,
) -> DrainResponse {
    drain(admin, caller, id, options).await
}

/// Puts a drained instance back.
#[utoipa::path(
    delete,
    path = "/v1/instances/{id}/drain",
    tag = "policy",
    params(InstanceName, Options),
    responses(Responses)
)]
pub async fn undrain(
    State(admin): Shared,
    caller: Caller,
    Path(InstanceName { id }): Path<InstanceName>,
    Query(options): Query<Options>,
) -> DrainResponse {
    let target = NamedInstance::by_name(&admin.snapshots, &id, options.service.as_deref())?;
    let remove = |drained: &mut Drained| {
        drained.remove(&target.id, &target.node);
        Ok(())
    };
    admin
        .edit_drained(&caller, "undrain", &target, remove)
        .await
}

impl Admin {
    /// Applies an edit to the service's drained list with check-and-set.
    async fn store_drained(
        &self,
        service: &Service,
        edit: impl Fn(&mut Drained) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyChange, WriteError> {
        let colors = self.colors();
        let edit_keys = |keys: &mut PolicyKeys| {
            let mut drained = Policy::read(keys, &service.policy, &colors).0.drained;
            edit(&mut drained)?;
            node_lookup::drop_unused_names(&mut drained);
            match drained.to_string() {
                list if list.is_empty() => keys.remove(Drained::KEY),
                list => keys.insert(Drained::KEY.into(), list),
            };
            Ok(())
        };
        self.policy.update(&service.name, edit_keys).await
    }

    /// Stores an edit of the drained list, and responds once this replica routes by it.
    async fn edit_drained(
        &self,
        caller: &Caller,
        action: &str,
        target: &NamedInstance,
        edit: impl Fn(&mut Drained) -> Result<(), String> + Send + Sync,
    ) -> DrainResponse {
        let service = &target.service;
        let change = self.store_drained(service, edit).await?;
        let (id, node) = (&*target.id, &*target.node);
        let write = Write::Drain { action, id, node };
        self.record_policy_write(caller, write, service, &change, target.entry())
            .await;
        let target = NamedInstance {
            service: self.wait_until_applied(service, &change.new).await?,
            id: target.id.clone(),
            node: target.node.clone(),
        };
        Ok(Json(DrainedView::new(&target, &self.snapshots)))
    }
}

impl DrainedView {
    /// Counts the requests on the instance's endpoints, both those in the snapshot and those that drain.
    fn new(target: &NamedInstance, snapshots: &SnapshotStore) -> Self {
        let NamedInstance { service, id, node } = target;
        let listed = service
            .endpoints()
            .filter(|(instance, _)| target.is(instance));
        let mut endpoints: Vec<_> = listed.map(|(_, endpoint)| endpoint.clone()).collect();
        for left in snapshots.drains.list() {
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
                || (target.has_left() && !endpoints.is_empty()),
            in_flight: endpoints.iter().map(|endpoint| endpoint.in_flight()).sum(),
            deregistered: target.has_left(),
        }
    }
}
