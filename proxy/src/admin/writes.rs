//! Records the writes that the admin API has made: in the log, the event streams and the audit
//! trail.
//!
//! The old value of a write is the one that its check-and-set replaced, so it is right even if this
//! replica's snapshot was behind.

use tagway_config::Policy;

use super::{Admin, Caller};
use crate::audit::{
    AuditEntry, AuditKind, describe_maintenance, describe_rollout, describe_traffic,
};
use crate::control::{PolicyChange, Service};

/// The kind of a policy write, with what its entry needs beyond the old and the new policy.
pub enum Write<'a> {
    /// A change of the split or the colors, by its action's name.
    Traffic(&'a str),
    /// A drain or an undrain, by its action's name.
    Drain {
        action: &'a str,
        id: &'a str,
        node: &'a str,
    },
    /// A command for a rollout, by its action's name.
    Rollout(&'a str),
    Maintenance,
}

impl Write<'_> {
    fn action(&self) -> &str {
        match self {
            Self::Traffic(action) | Self::Drain { action, .. } | Self::Rollout(action) => action,
            Self::Maintenance => "maintenance",
        }
    }

    /// Describes the part of `policy` that the write is about.
    fn value(&self, policy: &Policy) -> String {
        let value = match self {
            Self::Traffic("split" | "clear-split") => {
                policy.split.iter().map(ToString::to_string).collect()
            }
            Self::Traffic(_) => describe_traffic(policy),
            Self::Drain { id, node, .. } if policy.drained.contains(id, node) => "drained".into(),
            Self::Drain { .. } => "in service".into(),
            Self::Maintenance => describe_maintenance(policy),
            Self::Rollout(_) => describe_rollout(policy.rollout.as_ref()),
        };
        if value.is_empty() {
            return "none".into();
        }
        value
    }

    /// The words between the author and the service, in the entry's sentence.
    fn verb(&self) -> String {
        match self {
            Self::Traffic("split") => "set the split of".into(),
            Self::Traffic("clear-split") => "cleared the split of".into(),
            Self::Traffic("promote") => "promoted".into(),
            Self::Traffic("rollback") => "rolled back".into(),
            Self::Traffic(_) => "set the colors of".into(),
            Self::Drain { action, id, .. } => format!("{action}ed the instance {id} of"),
            Self::Maintenance => "set the maintenance mode of".into(),
            Self::Rollout("rollout-start") => "started a rollout of".into(),
            Self::Rollout("rollout-pause") => "paused the rollout of".into(),
            Self::Rollout("rollout-resume") => "resumed the rollout of".into(),
            Self::Rollout("rollout-promote") => "approved the rollout of".into(),
            Self::Rollout("rollout-abort") => "aborted the rollout of".into(),
            Self::Rollout(_) => "steered the rollout of".into(),
        }
    }
}

impl Admin {
    /// Records a policy write that has been stored. When this returns, every replica shows its
    /// entry, unless the store is slow or fails.
    pub(super) async fn record_policy_write(
        &self,
        caller: &Caller,
        write: Write<'_>,
        service: &Service,
        change: &PolicyChange,
        detail: String,
    ) {
        let name = &*service.name;
        self.record_write(caller, write.action(), name, detail.clone());
        let colors = self.colors();
        let [before, after] =
            [&change.old, &change.new].map(|keys| Policy::read(keys, &service.policy, &colors).0);
        let (old, new) = (write.value(&before), write.value(&after));
        let author = caller.title();
        let mut entry = AuditEntry::new(AuditKind::Write, name, write.action(), &caller.name);
        entry.message = format!("{author} {} {name}: now {new}, was {old}.", write.verb());
        (entry.old, entry.new, entry.detail) = (Some(old), Some(new), detail);
        entry.client = Some(caller.address.to_string());
        self.audit.add(entry);
        // An abort is a verdict too, so that every rollout's end can be found in the same way.
        if let Some(rollout) = after.rollout.as_ref().filter(|it| !it.is_live())
            && let Some(verdict) =
                AuditEntry::verdict(name, before.rollout.as_ref(), rollout, &caller.name)
        {
            self.audit.add(verdict);
        }
        self.audit.wait_until_stored().await;
    }
}
