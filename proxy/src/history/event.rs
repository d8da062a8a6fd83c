//! One event of the history, in the form in which it is kept, stored and served.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The longest text in any field of an event, in bytes.
const MAX_TEXT_LEN: usize = 600;
/// The formatter panics past the year 9999, and a time may come from a file that was edited.
const LATEST_TIME: Duration = Duration::from_millis(1 << 46);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum EventType {
    Write,
    Rollout,
    Policy,
    Health,
    Ejection,
    Instance,
    Problem,
    Start,
    Stop,
    /// A type that a newer tagway has recorded.
    #[default]
    #[serde(other)]
    Other,
}

/// Something that happened. The optional fields are present where they apply.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = HistoryEvent)]
pub struct Event {
    /// In RFC 3339 format, in UTC and with milliseconds, so that times sort as text.
    pub time: String,
    pub event: EventType,
    /// Empty if the event is about no single service.
    pub service: String,
    /// What happened, in words.
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// `added` or `removed`; `raised`, `cleared` or `open`; an instance's health; or a rollout's
    /// phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// The kind of a problem.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The name of the token that made a write.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new: Option<String>,
    /// The address from which a write came.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client: Option<String>,
    /// The replica that made a write or reached a verdict.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
}

impl Event {
    pub(super) fn new(time: SystemTime, event: EventType, service: &str, message: String) -> Self {
        Self {
            time: format_time(time),
            event,
            service: service.to_owned(),
            message,
            ..Self::default()
        }
    }

    /// Cuts long texts short, and returns the number of bytes that the event then takes in memory.
    pub(super) fn shrink(&mut self) -> usize {
        let always = [&mut self.time, &mut self.service, &mut self.message];
        let optional = [
            &mut self.instance,
            &mut self.state,
            &mut self.kind,
            &mut self.by,
            &mut self.action,
            &mut self.detail,
            &mut self.old,
            &mut self.new,
            &mut self.client,
            &mut self.replica,
        ];
        let mut bytes = size_of::<Self>();
        for text in always.into_iter().chain(optional.into_iter().flatten()) {
            if text.len() > MAX_TEXT_LEN {
                text.truncate(text.floor_char_boundary(MAX_TEXT_LEN - '…'.len_utf8()));
                text.push('…');
            }
            text.shrink_to_fit();
            bytes += text.len();
        }
        bytes
    }
}

/// Formats a time as the history and the admin API show it.
pub fn format_time(time: SystemTime) -> String {
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + LATEST_TIME);
    humantime::format_rfc3339_millis(time).to_string()
}

pub(super) fn format_unix_millis(millis: u64) -> String {
    format_time(UNIX_EPOCH + Duration::from_millis(millis))
}
