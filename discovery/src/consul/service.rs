//! What the follower knows of one service.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::checks::{Fingerprint, Proven};
use super::client::Client;
use super::cursor::Cursor;
use super::entries::Reading;
use super::slots::Heat;
use crate::Instance;
use crate::backoff::Pace;

/// A service has one read under way at most, so its answers cannot overtake each other.
pub(super) enum Activity {
    Idle(Box<Cursor>),
    Fetching,
    Watching,
    /// Its answer waits for an audit.
    Parked,
}

pub(super) struct Service {
    pub key: Arc<str>,
    /// As the catalog goes by it: in lower case, with no namespace.
    pub name: String,
    pub activity: Activity,
    /// Whether the catalog has it.
    pub listed: bool,
    /// Whether it may have changed since its last read began.
    pub stale: bool,
    pub heat: Heat,
    pub fingerprint: Fingerprint,
    pub proven: Proven,
    /// The index of the last reading.
    pub index: u64,
    /// The node and id of each instance in the last reading.
    members: BTreeSet<(String, String)>,
    /// Whether its last answer was empty although the catalog listed it.
    pub seemed_hidden: bool,
    pub read_at: Instant,
    /// Since when Consul has shown no instance of it.
    pub empty_since: Option<Instant>,
}

impl Service {
    pub fn new(client: &Client, name: &str) -> Self {
        // Without `?passing`, so that an unhealthy instance differs from an absent one.
        let url = client.url(["health", "service", name]);
        let cursor = Cursor::new(url, Pace::new(Duration::from_millis(25), 4)).of_short_answers();
        Self {
            key: client.service_key(name).into(),
            name: name.to_lowercase(),
            activity: Activity::Idle(Box::new(cursor)),
            listed: false,
            stale: true,
            heat: Heat::default(),
            fingerprint: Fingerprint::default(),
            proven: Proven::new(),
            index: 0,
            members: BTreeSet::new(),
            seemed_hidden: false,
            read_at: Instant::now(),
            empty_since: None,
        }
    }

    /// A service that the saved catalog has.
    pub fn saved(client: &Client, key: &str, instances: &[Instance]) -> Option<Self> {
        Some(Self {
            key: key.into(),
            members: members(instances),
            ..Self::new(client, &instances.first()?.service)
        })
    }

    pub fn note(&mut self, reading: &mut Reading, index: u64) {
        self.read_at = Instant::now();
        let empty_since = self.empty_since.unwrap_or(self.read_at);
        self.empty_since = reading.is_empty().then_some(empty_since);
        self.fingerprint = std::mem::take(&mut reading.fingerprint);
        self.proven = std::mem::take(&mut reading.proven);
        self.members = members(&reading.instances);
        (self.index, self.seemed_hidden) = (index, false);
    }

    /// After a reset indexes start over, and so do checks.
    pub fn forget_history(&mut self) {
        self.index = 0;
        self.proven.clear();
    }

    pub fn loses_instances(&self, reading: &Reading) -> bool {
        !self.members.is_subset(&members(&reading.instances))
    }

    pub fn an_instance_id(&self) -> Option<&str> {
        self.members.first().map(|(_, id)| id.as_str())
    }

    /// Whether a reading may come of Consul's trouble rather than of a change to the service.
    pub fn needs_audit(&self, reading: &Reading, index: u64) -> bool {
        let ordinary_loss = self.is_watched() && index > self.index && !reading.is_empty();
        index < self.index || !ordinary_loss && self.loses_instances(reading)
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.activity, Activity::Idle(_))
    }

    pub fn is_watched(&self) -> bool {
        matches!(self.activity, Activity::Watching)
    }

    /// Notes a hint that it has changed. A watch needs none.
    pub fn suspect(&mut self) {
        self.stale |= !self.is_watched();
    }

    /// Whether the catalog and its own last read agree that it is no more.
    pub fn is_gone(&self) -> bool {
        !self.listed && self.empty_since.is_some() && self.is_idle() && !self.stale
    }

    /// Hands out the cursor for a read, unless one is under way. A stale service's returns at once.
    pub fn begin(&mut self, activity: Activity) -> Option<Box<Cursor>> {
        match std::mem::replace(&mut self.activity, activity) {
            Activity::Idle(mut cursor) => {
                if std::mem::take(&mut self.stale) {
                    cursor.rewind();
                }
                Some(cursor)
            }
            under_way => {
                self.activity = under_way;
                None
            }
        }
    }
}

fn members(instances: &[Instance]) -> BTreeSet<(String, String)> {
    (instances
        .iter()
        .map(|instance| (instance.node.clone(), instance.id.clone())))
    .collect()
}
