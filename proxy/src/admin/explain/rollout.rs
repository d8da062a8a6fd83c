//! Where a rollout decides a pool's share, the words for that.

use tagway_config::Phase;
use tagway_engine::routing::Target;

use crate::control::{Member, Service, mark};

/// For a member whose pool has a share of `target`.
pub fn why_share(member: &Member, service: &Service, target: &Target) -> Option<String> {
    let rollout = service.policy.rollout.as_ref()?;
    let is_compared = target
        .shares
        .iter()
        .any(|it| it.pool.name == member.pool && it.pool.cohort.is_some());
    (is_compared && rollout.members.contains(&mark(member))).then(|| {
        format!(
            "the rollout gives it {}% at step {} of {}",
            rollout.share().number(),
            rollout.step + 1,
            rollout.plan.steps.len()
        )
    })
}

pub fn why_no_share(member: &Member, service: &Service) -> Option<String> {
    let is_planned = member.is_canary() && service.members.iter().any(|m| m.tags.rollout.is_some());
    let not_begun = is_planned.then(|| "its rollout has not begun".into());
    let Some(rollout) = &service.policy.rollout else {
        return not_begun;
    };
    let stage = rollout.colors.as_ref().map(|(_, stage)| stage);
    let is_tried = stage.map_or(member.is_canary(), |it| *it == member.pool.to_string());
    let stopped = service.trial.as_ref().and_then(|it| it.stopped.get());
    Some(match (rollout.is_live(), stopped, stage) {
        (false, _, None)
            if rollout.phase == Phase::Failed
                && is_tried
                && rollout.members.contains(&mark(member)) =>
        {
            format!("its rollout failed: {}", rollout.reason)
        }
        (true, Some(reason), _) if is_tried => {
            format!("this replica has stopped its rollout: {reason}")
        }
        (true, ..) if is_tried => "the rollout waits until each new instance is on trial".into(),
        (true, _, Some(stage)) => {
            format!("the rollout gives {stage} {}%", rollout.share().number())
        }
        _ => return not_begun,
    })
}
