//! The handler of `/v1/services/{name}/preview`, which says what a write would do and stores nothing.
//!
//! A preview runs the write's own edit and checks, and then compiles the service as the control
//! plane would. So its shares and its refusal are those that the write would get.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use serde::{Deserialize, Serialize};
use tagway_config::{Maintenance, Policy, PoolName, Rollout, Split};
use tagway_discovery::PolicyKeys;
use utoipa::{IntoParams, ToSchema};

use super::drain::NamedInstance;
use super::policy::{CheckedEdit, PolicyEdit, rollout_in_force};
use super::reads::ServiceName;
use super::refusal::Refusal;
use super::views::{PolicyView, ShareView};
use super::{Admin, ApiError, Shared};
use crate::clock;
use crate::control::{Service, percent};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Proposal {
    /// The write to try.
    #[param(inline)]
    action: WriteAction,
    /// For `split` and `colors`: the JSON that the write would have as its body.
    #[param(example = r#"{"blue": 9, "green": 1}"#)]
    body: Option<String>,
    /// For `promote` and `rollback`: the color that must end up live.
    to: Option<String>,
    /// For `drain` and `undrain`: an id, ID@NODE, HOST:PORT, or the id of a Nomad allocation.
    instance: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
enum WriteAction {
    Split,
    ClearSplit,
    Colors,
    Promote,
    Rollback,
    Drain,
    Undrain,
}

/// A service as a write would leave it. If the refusal cannot be forced, that is as it is now.
#[derive(Serialize, ToSchema)]
pub struct PreviewView {
    policy: PolicyView,
    /// Each pool's share of the traffic on routes that have no `pool=`.
    pools: Vec<ShareView>,
    /// The write would end the rollout that is under way, with no verdict.
    ends_rollout: bool,
    refusal: Option<Refusal>,
}

/// The policy that a write would store, and why the write would be refused.
type Outcome = (Policy, Option<Refusal>);

/// The shares that a write would lead to, and whether it would be refused
#[utoipa::path(get, path = "/v1/services/{name}/preview", tag = "policy", params(ServiceName, Proposal), responses(
    (status = 200, description = "As this replica sees it now; nothing is stored", body = PreviewView),
    (status = 404, description = "No such service or instance is known"),
    (status = 409, description = "Several instances have that name"),
))]
pub async fn preview(
    State(admin): Shared,
    Path(path): Path<ServiceName>,
    Query(proposal): Query<Proposal>,
) -> Result<Json<PreviewView>, ApiError> {
    let service = admin.service(&path.name)?;
    let (policy, refusal) = proposal.outcome(&admin, &service)?;
    let after = if refusal.as_ref().is_some_and(|it| !it.forcible) {
        service.clone()
    } else {
        let config = Arc::clone(&admin.snapshots.load().config);
        service.preview(policy, &config, clock::now())
    };
    Ok(Json(PreviewView {
        policy: PolicyView::from(&*after.policy),
        pools: share_views(&after),
        ends_rollout: rollout_in_force(&service.policy).is_some()
            && rollout_in_force(&after.policy).is_none(),
        refusal,
    }))
}

impl Proposal {
    fn outcome(&self, admin: &Admin, service: &Service) -> Result<Outcome, ApiError> {
        let colors = admin.colors();
        let body = || match &self.body {
            Some(body) => Ok(Bytes::from(body.clone())),
            None => Err(ApiError::invalid("give the write's JSON as `body`")),
        };
        let edit = match self.action {
            WriteAction::Split => PolicyEdit::split(&body()?, &colors)?,
            WriteAction::ClearSplit => PolicyEdit::Split(None),
            WriteAction::Colors => PolicyEdit::colors(&body()?, &colors)?,
            WriteAction::Promote => PolicyEdit::Promote,
            WriteAction::Rollback => PolicyEdit::Rollback,
            WriteAction::Drain | WriteAction::Undrain => return self.drain_outcome(admin, service),
        };
        let checked = CheckedEdit::new(&edit, service, &colors, self.to.as_deref())?;
        let mut keys = keys_of(&service.policy);
        let refusal = checked.apply(&mut keys).err();
        let (mut policy, _) = Policy::read(&keys, &service.policy, &colors);
        policy.drained = service.policy.drained.clone();
        Ok((policy, refusal))
    }

    fn drain_outcome(&self, admin: &Admin, service: &Service) -> Result<Outcome, ApiError> {
        let Some(name) = &self.instance else {
            return Err(ApiError::invalid("name the instance with `instance`"));
        };
        let target = NamedInstance::by_name(&admin.snapshots, name, Some(&*service.name))?;
        let mut policy = Policy::clone(&service.policy);
        let mut refusal = None;
        if self.action == WriteAction::Undrain {
            policy.drained.remove(&target.id, &target.node);
        } else if !target.has_left() {
            refusal = match target.add_to(&mut policy.drained) {
                Ok(()) => target.drain_refusal(&admin.snapshots.load().table, &policy.drained),
                Err(cause) => Some(Refusal::firm(cause)),
            };
        }
        Ok((policy, refusal))
    }
}

/// The keys that hold the colors, the split, the rollout and the maintenance mode of `policy`.
fn keys_of(policy: &Policy) -> PolicyKeys {
    let colors = policy.colors.iter();
    let colors = colors.map(|(role, pool)| (role.key(), pool.to_string()));
    let split = policy.split.iter().map(|it| (Split::KEY, it.to_string()));
    let rollout = policy.rollout.iter();
    let rollout = rollout.map(|it| (Rollout::KEY, it.to_string()));
    let maintenance = policy.maintenance.iter();
    let maintenance = maintenance.map(|it| (Maintenance::KEY, it.to_string()));
    let keys = colors.chain(split).chain(rollout).chain(maintenance);
    keys.map(|(key, value)| (key.to_owned(), value)).collect()
}

fn share_views(service: &Service) -> Vec<ShareView> {
    let view = |pool: &PoolName| {
        let instances = service.instances.iter();
        ShareView {
            maintenance: service.policy.maintenance.is_some().then_some(true),
            service: service.name.to_string(),
            name: pool.to_string(),
            percent: percent(service.shares.get(pool).copied().unwrap_or(0.0)),
            serving: instances
                .filter(|it| it.pool == *pool && it.serves())
                .count(),
            ejected: None,
        }
    };
    service.pools().into_iter().map(view).collect()
}
