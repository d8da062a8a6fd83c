//! The commands with which an operator starts and steers a rollout.
//!
//! The admin API calls them on any replica. Each is one check-and-set of the stored rollout, so
//! none needs the leader.

use tagway_config::{Phase, Policy, Role, Rollout};
use tagway_discovery::WriteError;

use super::Rollouts;
use super::state_machine::tagged_plan;
use crate::clock::unix_millis;
use crate::control::{PolicyChange, Service, ServiceInstance, candidates, fingerprints};

/// A request from `tagway rollout` or the admin API.
#[derive(Debug, Clone)]
pub enum Command {
    Start {
        /// Steps and options as in the tag, in place of the tag's or the default ones.
        plan: String,
        /// Try the stage color against the live one even if there are canaries.
        stage: bool,
    },
    Pause,
    Resume,
    Promote,
    Abort,
}

impl Rollouts {
    /// Applies `command` to the stored rollout, and returns the change to the policy's keys.
    pub async fn command(
        &self,
        service: &Service,
        command: &Command,
    ) -> Result<PolicyChange, WriteError> {
        self.store(service, |stored, _| {
            if let Some(rollout) = stored.rollout.as_ref().filter(|it| it.is_live()) {
                return apply_to_live(rollout, command);
            }
            match command {
                Command::Start { plan, stage } => start(service, stored, plan, *stage),
                _ => Err("no rollout is under way; `tagway rollout start` begins one".into()),
            }
        })
        .await
    }
}

/// A command whose effect is already there succeeds, and changes nothing.
fn apply_to_live(rollout: &Rollout, command: &Command) -> Result<Rollout, String> {
    let moved = |phase, reason| Ok(rollout.moved(phase, reason, unix_millis()));
    match (command, rollout.phase) {
        (Command::Start { .. }, _) => Err("a rollout is under way; abort it first".into()),
        (Command::Abort, _) => moved(Phase::Failed, "it was aborted by hand"),
        (Command::Promote, Phase::Promoting) | (Command::Pause, Phase::Paused) => {
            Ok(rollout.clone())
        }
        (_, Phase::Promoting) => Err("it is being promoted".into()),
        (Command::Pause, _) => moved(Phase::Paused, "it was paused by hand"),
        (Command::Resume, Phase::Paused) => moved(Phase::Running, "it was resumed by hand"),
        (Command::Resume, _) => Ok(rollout.clone()),
        (Command::Promote, _) => {
            let mut approved = moved(Phase::Passed, "it was approved by hand")?;
            approved.approved = true;
            approved.step = approved.plan.steps.len() - 1;
            Ok(approved)
        }
    }
}

/// A new rollout of the canaries, or of the stage color if `stage` is set or no canary is healthy.
fn start(service: &Service, stored: &Policy, plan: &str, stage: bool) -> Result<Rollout, String> {
    let plan = tagged_plan(service)
        .cloned()
        .unwrap_or_default()
        .amended(plan)?;
    let color = |role| Some(stored.colors.get(&role)?.to_string());
    let has_canary = candidates(&service.instances, None).any(ServiceInstance::serves);
    let colors = match color(Role::Live).zip(color(Role::Stage)) {
        _ if has_canary && !stage => None,
        Some((live, stage)) if live != stage => Some((live, stage)),
        _ if stage => return Err("set a live color and another as stage, with `tagway colors`".into()),
        _ => return Err("there is nothing to try: the service has no healthy canary, and no stage color beside a live one".into()),
    };
    let tried = candidates(
        &service.instances,
        colors.as_ref().map(|(_, stage)| &**stage),
    );
    if !tried.clone().any(ServiceInstance::serves) {
        return Err("the stage color has no healthy instance".into());
    }
    let mut rollout = Rollout::new(
        plan,
        fingerprints(tried),
        "it was started by hand",
        unix_millis(),
    );
    rollout.colors = colors;
    Ok(rollout)
}
