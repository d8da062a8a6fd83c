//! The handlers of `/v1/services/{name}/rollout`, which show a service's rollout and take commands
//! for it.
//!
//! `crate::rollout` applies a command. The handler then waits until this replica routes by the
//! result.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::Deserialize;
use tagway_config::{Policy, RolloutPlan};
use utoipa::ToSchema;

use super::error::parse_body;
use super::reads::ServiceName;
use super::writes::Write;
use super::{ApiError, Caller, Shared};
use crate::rollout::{Command, RolloutView};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = RolloutOrder)]
pub struct RolloutRequest {
    action: RolloutAction,
    /// For `start`: steps and options as in the tag, in place of the tag's or the default ones.
    plan: Option<String>,
    /// For `start`: try the stage color against the live one, even if there are canaries.
    stage: Option<bool>,
}

#[derive(Debug, Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum RolloutAction {
    Start,
    Pause,
    Resume,
    Promote,
    Abort,
}

/// A service's latest rollout, with the evidence of all replicas
#[utoipa::path(get, path = "/v1/services/{name}/rollout", tag = "rollouts", params(ServiceName), responses(
    (status = 200, description = "As this replica sees it now", body = RolloutView),
    (status = 404, description = "No such service is known, or it has had no rollout"),
))]
pub async fn read_rollout(
    State(admin): Shared,
    Path(path): Path<ServiceName>,
) -> Result<Json<RolloutView>, ApiError> {
    let service = admin.service(&path.name)?;
    admin.rollouts.view(&service).map(Json).ok_or_else(|| {
        ApiError::not_found(format!(
            "{:?} has had no rollout; `tagway rollout start` begins one",
            service.name
        ))
    })
}

/// Start, pause, resume, promote or abort a rollout
#[utoipa::path(
    post, path = "/v1/services/{name}/rollout", tag = "rollouts", params(ServiceName),
    request_body(content = RolloutRequest, example = json!({"action": "start", "plan": "5,25,50 interval=1m"})),
    responses(
        (status = 200, description = "Stored, and this replica routes by it", body = RolloutView),
        (status = 404, description = "No such service is known"),
        (status = 409, description = "There is nothing to try, or the rollout's phase does not allow it"),
        (status = 503, description = "The policy store did not take the write"),
    ),
)]
pub async fn steer_rollout(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<ServiceName>,
    body: Bytes,
) -> Result<Json<RolloutView>, ApiError> {
    let request: RolloutRequest = parse_body(&body)?;
    let action = format!("rollout-{:?}", request.action).to_lowercase();
    let command = request.into_command()?;
    let service = admin.service(&path.name)?;
    let change = admin.rollouts.command(&service, &command).await?;
    let written = Policy::read(&change.new, &service.policy, &admin.colors()).0;
    let detail = match (&command, written.rollout) {
        (Command::Start { .. }, Some(rollout)) => rollout.plan.to_string(),
        _ => String::new(),
    };
    let write = Write::Rollout(&action);
    admin
        .record_policy_write(&caller, write, &service, &change, detail)
        .await;
    let service = admin.wait_until_applied(&service, &change.new).await?;
    admin.rollouts.view(&service).map(Json).ok_or(ApiError::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "it is stored, but has not reached this replica yet",
    ))
}

impl RolloutRequest {
    fn into_command(self) -> Result<Command, ApiError> {
        let plan = self.plan.unwrap_or_default();
        let stage = self.stage == Some(true);
        Ok(match self.action {
            RolloutAction::Start => {
                let bad = |cause| ApiError::invalid(format!("bad plan: {cause}"));
                plan.parse::<RolloutPlan>().map_err(bad)?;
                Command::Start { plan, stage }
            }
            _ if stage || !plan.is_empty() => {
                return Err(ApiError::invalid("only `start` takes `plan` and `stage`"));
            }
            RolloutAction::Pause => Command::Pause,
            RolloutAction::Resume => Command::Resume,
            RolloutAction::Promote => Command::Promote,
            RolloutAction::Abort => Command::Abort,
        })
    }
}
