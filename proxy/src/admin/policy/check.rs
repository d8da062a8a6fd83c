//! Decides whether an edit of a service's policy would do what it says.
//!
//! A write runs these checks inside its check-and-set, so they see a rollout that another replica
//! has only just begun. A preview runs them on this replica's copy of the policy.

use tagway_config::{Colors, Policy, PoolName, Role, Rollout};
use tagway_discovery::PolicyKeys;

use super::PolicyEdit;
use crate::admin::ApiError;
use crate::admin::refusal::Refusal;
use crate::control::{Service, awaits_rollout, has_colors_of, has_failed_canary};

/// An edit, with all that its checks depend on.
pub struct CheckedEdit<'a> {
    edit: &'a PolicyEdit,
    service: &'a Service,
    colors: &'a Colors,
    /// The color that the caller expects to end up live.
    expected_live: Option<PoolName>,
}

/// The rollout that decides the shares under `policy`. A change of the colors that a rollout
/// compares ends it at once, before the leader has stored that.
pub fn rollout_in_force(policy: &Policy) -> Option<&Rollout> {
    let rollout = policy.rollout.as_ref()?;
    (rollout.is_live() && has_colors_of(policy, rollout)).then_some(rollout)
}

impl<'a> CheckedEdit<'a> {
    pub fn new(
        edit: &'a PolicyEdit,
        service: &'a Service,
        colors: &'a Colors,
        expected_live: Option<&str>,
    ) -> Result<Self, ApiError> {
        let expected_live = expected_live.map(|color| colors.base_pool(color));
        Ok(Self {
            edit,
            service,
            colors,
            expected_live: expected_live.transpose().map_err(ApiError::invalid)?,
        })
    }

    /// Applies the edit to `keys`. After a forcible refusal, `keys` hold the whole edit too.
    pub fn apply(&self, keys: &mut PolicyKeys) -> Result<(), Refusal> {
        let (stored, _) = Policy::read(keys, &self.service.policy, self.colors);
        if self.edit.is_switch()
            && let Some(expected) = &self.expected_live
            && stored.colors.get(&Role::Live) == Some(expected)
        {
            return self.repeat_switch(&stored, keys);
        }
        let gaining = self.edit.apply(&stored, keys).map_err(Refusal::firm)?;
        let (edited, _) = Policy::read(keys, &stored, self.colors);
        let checks = [
            self.check_expected_live(&edited),
            self.check_rollout(&stored, &edited, &gaining),
            self.check_canaries(&stored, &gaining),
            self.check_health(&gaining),
        ];
        // A firm refusal wins, so that forcing one check never skips another.
        let refusals = checks.into_iter().filter_map(Result::err);
        refusals.min_by_key(|it| it.forcible).map_or(Ok(()), Err)
    }

    /// Handles a switch to the color that is live already, which changes no role.
    ///
    /// A promotion clears the split, so a repeated one leaves alone whatever was begun since. A
    /// rollback is how a pipeline gives up on a color, so it must not pass while that has traffic.
    fn repeat_switch(&self, stored: &Policy, keys: &mut PolicyKeys) -> Result<(), Refusal> {
        if matches!(self.edit, PolicyEdit::Promote) {
            return Ok(());
        }
        if let Some((live, stage)) = rollout_in_force(stored).and_then(|it| it.colors.as_ref()) {
            return Err(Refusal::firm(format!(
                "{live} is live already, but a rollout is giving {stage} traffic: stop it with `tagway rollout abort {}`",
                self.service.name
            )));
        }
        if stored.split.is_none() {
            return Ok(());
        }
        let gaining = PolicyEdit::Split(None).apply(stored, keys);
        self.check_health(&gaining.map_err(Refusal::firm)?)
    }

    fn check_expected_live(&self, edited: &Policy) -> Result<(), Refusal> {
        match &self.expected_live {
            Some(expected) if edited.colors.get(&Role::Live) != Some(expected) => {
                let live = edited.colors.get(&Role::Live);
                let live = live.map_or("no color".into(), ToString::to_string);
                Err(Refusal::firm(format!(
                    "that would make {live} live, and not {expected}: see `tagway colors {}`",
                    self.service.name
                )))
            }
            _ => Ok(()),
        }
    }

    /// Refuses an edit that is meant to move traffic, if a rollout would go on deciding the shares.
    fn check_rollout(
        &self,
        stored: &Policy,
        edited: &Policy,
        gaining: &[PoolName],
    ) -> Result<(), Refusal> {
        if rollout_in_force(edited).is_none() {
            return Ok(());
        }
        let abort = format!(
            "stop it first with `tagway rollout abort {}`, or with Abort in the dashboard",
            self.service.name
        );
        let moves_live = stored.colors.get(&Role::Live) != edited.colors.get(&Role::Live);
        if moves_live {
            // Only a rollout of canaries outlasts a change of the live color.
            return Err(Refusal::forcible(format!(
                "a rollout is under way, and would go on deciding the canaries' share: {abort}"
            )));
        }
        let only_sets_other_roles = matches!(self.edit, PolicyEdit::Colors(_))
            && (gaining.is_empty() || stored.colors != edited.colors);
        if only_sets_other_roles {
            return Ok(());
        }
        Err(Refusal::firm(format!(
            "a rollout is under way, and it decides the shares: {abort}"
        )))
    }

    /// Refuses weight for canaries that would not get it.
    fn check_canaries(&self, stored: &Policy, gaining: &[PoolName]) -> Result<(), Refusal> {
        let Some(canary) = gaining.iter().find(|pool| pool.is_canary()) else {
            return Ok(());
        };
        let Service {
            name, instances, ..
        } = self.service;
        if let Some(rollout) = &stored.rollout
            && has_failed_canary(rollout, instances)
        {
            return Err(Refusal::firm(format!(
                "a canary failed its rollout ({}), so {canary} gets no traffic from a split, and nothing is left to abort: replace the canary, or try it again with `tagway rollout start {name}` or Roll out in the dashboard",
                rollout.reason
            )));
        }
        if awaits_rollout(instances) {
            return Err(Refusal::firm(format!(
                "the service has the tag tagway.rollout, so {canary} gets traffic only from a rollout: start one with `tagway rollout start {name}`, or with Roll out in the dashboard"
            )));
        }
        Ok(())
    }

    fn check_health(&self, gaining: &[PoolName]) -> Result<(), Refusal> {
        let instances = &self.service.instances;
        let serves = |pool: &PoolName| instances.iter().any(|it| it.pool == *pool && it.serves());
        match gaining.iter().find(|pool| !serves(pool)) {
            Some(pool) => Err(Refusal::forcible(format!(
                "the pool {pool} has no healthy instance"
            ))),
            None => Ok(()),
        }
    }
}
