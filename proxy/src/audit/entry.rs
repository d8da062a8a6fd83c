//! One entry of the audit trail: a policy write, or a rollout's verdict.
//!
//! The field names are a stored format. Every text is cut to a length, so that a full page of
//! entries always fits in a Nomad Variable.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tagway_config::{Maintenance, Phase, Policy, Rollout};

use crate::clock;

const MAX_NAME_LEN: usize = 128;
const MAX_VALUE_LEN: usize = 256;
const MAX_MESSAGE_LEN: usize = 640;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditKind {
    Write,
    Verdict,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AuditEntry {
    /// A random number, by which an entry is recognized when storing it is tried again.
    pub(super) id: u64,
    #[serde(with = "rfc3339")]
    pub time: SystemTime,
    pub kind: AuditKind,
    pub service: String,
    /// A write's name, such as `split`, or the phase that a verdict gave, such as `failed`.
    pub action: String,
    pub detail: String,
    /// The name of the token that made the write.
    pub by: String,
    /// The replica that stored the change.
    pub replica: String,
    /// The whole entry as one sentence.
    pub message: String,
    pub old: Option<String>,
    pub new: Option<String>,
    /// The address that the write came from.
    pub client: Option<String>,
}

impl AuditEntry {
    /// Begins an entry at the present time. The trail adds the replica's name.
    pub fn new(kind: AuditKind, service: &str, action: &str, by: &str) -> Self {
        Self {
            id: fastrand::u64(..),
            time: UNIX_EPOCH + Duration::from_millis(clock::unix_millis()),
            kind,
            service: service.to_owned(),
            action: action.to_owned(),
            detail: String::new(),
            by: by.to_owned(),
            replica: String::new(),
            message: String::new(),
            old: None,
            new: None,
            client: None,
        }
    }

    /// The verdict, if `new` has one that `old` did not have.
    pub fn verdict(service: &str, old: Option<&Rollout>, new: &Rollout, by: &str) -> Option<Self> {
        let (action, outcome) = match new.phase {
            Phase::Passed => ("passed", "passed"),
            Phase::Promoted => ("promoted", "was promoted"),
            Phase::Failed => ("failed", "failed"),
            Phase::Ended => ("ended", "ended"),
            Phase::Running | Phase::Paused | Phase::Promoting => return None,
        };
        let old = old.filter(|old| old.run == new.run);
        if old.is_some_and(|old| old.phase == new.phase) {
            return None;
        }
        Some(Self {
            detail: new.reason.clone(),
            message: format!("The rollout of {service} {outcome}: {}.", new.reason),
            old: Some(describe_rollout(old)),
            new: Some(describe_rollout(Some(new))),
            ..Self::new(AuditKind::Verdict, service, action, by)
        })
    }

    /// Makes each text one line of a bounded length.
    pub(super) fn shorten(&mut self) {
        for name in [&mut self.service, &mut self.by, &mut self.replica] {
            shorten(name, MAX_NAME_LEN);
        }
        let values = self.old.iter_mut().chain(&mut self.new);
        for value in values.chain([&mut self.detail]) {
            shorten(value, MAX_VALUE_LEN);
        }
        shorten(&mut self.message, MAX_MESSAGE_LEN);
    }
}

/// Describes a policy's colors and split, as in `live=green last=blue split blue=1 green=9`.
pub fn describe_traffic(policy: &Policy) -> String {
    let colors = policy
        .colors
        .iter()
        .map(|(role, pool)| format!("{}={pool}", role.name()));
    let split = policy.split.iter().map(|split| format!("split {split}"));
    Vec::from_iter(colors.chain(split)).join(" ")
}

/// Describes a policy's maintenance mode, as in `off` or `on retry-after=5m`.
pub fn describe_maintenance(policy: &Policy) -> String {
    let maintenance = policy.maintenance.as_ref();
    maintenance.map_or("off".into(), Maintenance::summary)
}

/// Describes a rollout's state, as in `running at 25%`.
pub fn describe_rollout(rollout: Option<&Rollout>) -> String {
    let Some(rollout) = rollout else {
        return "none".into();
    };
    let phase = format!("{:?}", rollout.phase).to_lowercase();
    if rollout.is_live() {
        format!("{phase} at {}%", rollout.share().number())
    } else {
        phase
    }
}

/// Cuts `text` after `max_len` bytes of JSON, and marks the cut.
fn shorten(text: &mut String, max_len: usize) {
    *text = text.replace(char::is_control, " ");
    let mut len = 0;
    let cut = text.char_indices().find(|(_, c)| {
        len += c.len_utf8() + usize::from(matches!(c, '"' | '\\'));
        len > max_len
    });
    if let Some((cut, _)) = cut {
        text.replace_range(cut.., "…");
    }
}

/// Stores a time as text, which people can read in the store.
mod rfc3339 {
    use std::time::SystemTime;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(time: &SystemTime, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_rfc3339_millis(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SystemTime, D::Error> {
        humantime::parse_rfc3339(&String::deserialize(from)?).map_err(de::Error::custom)
    }
}
