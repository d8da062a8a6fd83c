//! The handlers that change a service's traffic policy: its split and its colors.
//!
//! Each builds a [`PolicyEdit`] and calls `Admin::write`. The write goes to the policy store and
//! comes back through the discovery feed, so every replica follows it in the same way.

mod check;
mod edit;
#[cfg(test)]
mod role_tests;

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use serde::Deserialize;
use tagway_config::{Colors, Policy};
use tagway_discovery::{PolicyKeys, WriteError};
use utoipa::{IntoParams, IntoResponses};

use super::reads::ServiceName;
use super::refusal::Refusal;
use super::views::{ColorsView, ServiceView};
use super::writes::Write;
use super::{Admin, ApiError, Caller, Shared};
use crate::audit::describe_traffic;
use crate::clock;
use crate::control::Service;
pub(super) use check::{CheckedEdit, rollout_in_force};
pub(super) use edit::PolicyEdit;

/// How long a response waits for its write to reach this replica's snapshot.
const APPLY_TIMEOUT: Duration = Duration::from_secs(3);

type WriteResponse = Result<Json<ServiceView>, ApiError>;

#[derive(IntoResponses)]
#[expect(
    dead_code,
    clippy::large_enum_variant,
    reason = "it only describes the responses"
)]
enum Responses {
    /// Stored, and this replica routes by it
    #[response(status = 200)]
    WriteResponse(ServiceView),
    /// No such service is known
    #[response(status = 404)]
    Unknown,
    /// A pool that would get traffic has no healthy instance, a color that is needed is not set, or a rollout decides the shares
    #[response(status = 409)]
    Refused,
    /// The policy store did not take the write
    #[response(status = 503)]
    Unavailable,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Options {
    /// Make the change even if a pool that gets traffic has no healthy instance. A change that would have no effect is still refused.
    #[serde(default)]
    force: bool,
    /// Refuse unless this color ends up live, so that two operators' rollbacks do not cancel out. If it is live already, a promotion or a rollback succeeds and changes no role.
    to: Option<String>,
}

/// Share the traffic between pools by weight
#[utoipa::path(
    put, path = "/v1/services/{name}/split", tag = "policy",
    params(ServiceName, Options), responses(Responses),
    request_body(content = std::collections::BTreeMap<String, f64>, example = json!({"blue": 9, "green": 1})),
)]
pub async fn split(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(options): Query<Options>,
    body: Bytes,
) -> WriteResponse {
    let edit = PolicyEdit::split(&body, &admin.colors())?;
    admin.write(&caller, &path.name, edit, options).await
}

/// Remove the split
#[utoipa::path(
    delete,
    path = "/v1/services/{name}/split",
    tag = "policy",
    params(ServiceName, Options),
    responses(Responses)
)]
pub async fn clear_split(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(options): Query<Options>,
) -> WriteResponse {
    admin
        .write(&caller, &path.name, PolicyEdit::Split(None), options)
        .await
}

/// Set the live, last or stage color; roles left out stay, unless they hold the new live color
#[utoipa::path(
    put, path = "/v1/services/{name}/colors", tag = "policy",
    params(ServiceName, Options), responses(Responses),
    request_body(content = ColorsView, example = json!({"live": "blue", "stage": "green"})),
)]
pub async fn colors(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(options): Query<Options>,
    body: Bytes,
) -> WriteResponse {
    let edit = PolicyEdit::colors(&body, &admin.colors())?;
    admin.write(&caller, &path.name, edit, options).await
}

/// Make the stage color live
#[utoipa::path(
    post,
    path = "/v1/services/{name}/promote",
    tag = "policy",
    params(ServiceName, Options),
    responses(Responses)
)]
pub async fn promote(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(options): Query<Options>,
) -> WriteResponse {
    admin
        .write(&caller, &path.name, PolicyEdit::Promote, options)
        .await
}

/// Make the last color live again
#[utoipa::path(
    post,
    path = "/v1/services/{name}/rollback",
    tag = "policy",
    params(ServiceName, Options),
    responses(Responses)
)]
pub async fn rollback(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    Query(options): Query<Options>,
) -> WriteResponse {
    admin
        .write(&caller, &path.name, PolicyEdit::Rollback, options)
        .await
}

impl Admin {
    pub(super) fn colors(&self) -> Colors {
        self.snapshots.load().config.routing.known.colors.clone()
    }

    /// Checks and stores `edit`, and responds once this replica routes by the new policy.
    async fn write(
        &self,
        caller: &Caller,
        name: &str,
        edit: PolicyEdit,
        options: Options,
    ) -> WriteResponse {
        let service = self.service(name)?;
        let colors = self.colors();
        let checked = CheckedEdit::new(&edit, &service, &colors, options.to.as_deref())?;
        let checked_edit =
            |keys: &mut PolicyKeys| Refusal::enforce(checked.apply(keys).err(), options.force);
        if matches!(&edit, PolicyEdit::Colors(roles) if roles.is_empty()) {
            return Ok(Json(self.service_view(&service)));
        }
        let change = self.policy.update(&service.name, checked_edit).await?;
        if edit.is_switch() && change.old == change.new {
            // The audit trail shows each switch once, however often its job was retried.
            let (service, action, by) = (&*service.name, edit.name(), &caller.name);
            tracing::info!(service, action, by, "the color is live already");
        } else {
            let written = Policy::read(&change.new, &service.policy, &colors).0;
            let detail = describe(&written, &options);
            let write = Write::Traffic(edit.name());
            self.record_policy_write(caller, write, &service, &change, detail)
                .await;
        }
        let service = self.wait_until_applied(&service, &change.new).await?;
        Ok(Json(self.service_view(&service)))
    }

    /// Waits until this replica routes by `keys`, and returns the service. After `APPLY_TIMEOUT`,
    /// it returns the service as it is.
    pub(super) async fn wait_until_applied(
        &self,
        before: &Service,
        keys: &PolicyKeys,
    ) -> Result<Arc<Service>, ApiError> {
        let written = Policy::read(keys, &before.policy, &self.colors()).0;
        let deadline = clock::now() + APPLY_TIMEOUT;
        loop {
            let generation = self.snapshots.load().generation;
            let service = self.service(&before.name)?;
            if *service.policy == written || !self.snapshots.newer_than(generation, deadline).await
            {
                return Ok(service);
            }
        }
    }
}

/// Describes the policy that a write left, as in `live=green last=blue (forced)`.
fn describe(policy: &Policy, options: &Options) -> String {
    let forced = if options.force { " (forced)" } else { "" };
    (describe_traffic(policy) + forced).trim_start().to_owned()
}

impl From<WriteError> for ApiError {
    fn from(error: WriteError) -> Self {
        let status = match error {
            WriteError::Refused(_) => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error.to_string())
    }
}
