//! Words the reason for an instance's share in `/v1/explain`, where a rollout decides that share.

use tagway_config::Phase;
use tagway_engine::routing::Target;

use crate::control::{Service, ServiceInstance, fingerprint};

/// Says what the rollout gives an instance whose pool has a share of `target`. `None` unless the
/// instance is a candidate, and the route is compared.
pub fn why_share(instance: &ServiceInstance, service: &Service, target: &Target) -> Option<String> {
    let rollout = service.policy.rollout.as_ref()?;
    let is_compared = target
        .shares
        .iter()
        .any(|it| it.pool.name == instance.pool && it.pool.cohort.is_some());
    (is_compared && rollout.members.contains(&fingerprint(instance))).then(|| {
        format!(
            "the rollout gives it {}% at step {} of {}",
            rollout.share().number(),
            rollout.step + 1,
            rollout.plan.steps.len()
        )
    })
}

/// Says why the rollout gives the instance's pool no share. `None` if no rollout is the cause.
pub fn why_no_share(instance: &ServiceInstance, service: &Service) -> Option<String> {
    if let Some(rollout) = &service.policy.rollout {
        let stage = rollout.colors.as_ref().map(|(_, stage)| stage);
        let is_candidate = match stage {
            Some(stage) => *stage == instance.pool.to_string(),
            None => instance.is_canary(),
        };
        if rollout.is_live() && is_candidate {
            return Some(match service.stop_reason() {
                Some(reason) => format!("this replica has stopped its rollout: {reason}"),
                None => "the rollout waits until each new instance is on trial".into(),
            });
        }
        if rollout.is_live()
            && let Some(stage) = stage
        {
            return Some(format!(
                "the rollout gives {stage} {}%",
                rollout.share().number()
            ));
        }
        if rollout.phase == Phase::Failed
            && stage.is_none()
            && is_candidate
            && rollout.members.contains(&fingerprint(instance))
        {
            return Some(format!("its rollout failed: {}", rollout.reason));
        }
    }
    let has_plan = service.instances.iter().any(|it| it.tags.rollout.is_some());
    (instance.is_canary() && has_plan).then(|| "its rollout has not begun".into())
}
