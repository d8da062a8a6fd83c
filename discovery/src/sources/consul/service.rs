//! What the follower knows of one service.
//!
//! A service can have one fetch (a plain read from the leader) and one watch under way at the same
//! time. A watch's answer counts only if it is newer than what is known. Only a fetch may go back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use tokio::time::Instant;

use super::checks::{Fingerprint, Proven};
use super::client::Client;
use super::entries::Reading;
use super::slots::Heat;
use super::watch_health::WatchHealth;
use crate::api::backoff::Pace;
use crate::feed::Usage;
use crate::feed::freshness::Freshness;
use crate::model::Instance;

/// The pace of a service's fetches, and that of its watches.
const READ_INTERVAL: Duration = Duration::from_millis(25);
const READ_BURST: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FetchState {
    Idle,
    Running,
    /// The answer waits for an audit.
    Parked,
}

pub(super) struct Fetch {
    pub state: FetchState,
    pub pace: Pace,
    pub failures: u32,
    /// The index of the last fetch that was accepted.
    pub index: u64,
}

pub(super) struct Watch {
    /// The number of the watch that is under way. An answer from any other is ignored.
    pub running: Option<u64>,
    /// Whether the running watch was trusted when it began, and so has a long wait.
    pub began_trusted: bool,
    /// The index of a view that is behind. Watching from there shows when it catches up.
    pub lagging_index: Option<u64>,
    /// When the last watch ended, if its answer was current.
    pub ended_at: Option<Instant>,
    /// Since when watches have followed each other without a gap.
    pub unbroken_since: Instant,
    /// When a watch last brought a change.
    pub changed_at: Option<Instant>,
    pub pace: Pace,
    pub health: WatchHealth,
}

impl Watch {
    pub fn end_with_current_answer(&mut self) {
        self.running = None;
        self.ended_at = Some(Instant::now());
        self.health.succeeded();
    }
}

/// What a watch's answer is worth.
#[derive(Debug, PartialEq)]
pub(super) enum WatchVerdict {
    Unchanged,
    Newer,
    /// It comes from a view that is behind, or from a Consul that has gone back.
    Older,
    /// It may come of Consul's trouble rather than of a change, so a fetch must confirm it.
    Doubtful,
}

pub(super) struct Service {
    pub key: Arc<str>,
    /// As the catalog goes by it: in lower case, with no namespace.
    pub name: String,
    pub url: Url,
    pub fetch: Fetch,
    pub watch: Watch,
    /// Whether the catalog has it.
    pub listed: bool,
    /// Whether it needs a fetch, since it may have changed after the last one began.
    pub stale: bool,
    pub has_waiting_request: bool,
    pub heat: Heat,
    pub fingerprint: Fingerprint,
    pub proven: Proven,
    /// The index of the last reading, or 0 if there is none.
    pub index: u64,
    digest: Option<u64>,
    /// The node and id of each instance in the last reading.
    members: BTreeSet<(String, String)>,
    /// Whether the last fetch left out instances that the token may not read.
    pub is_filtered: bool,
    /// Whether its last answer was empty although the catalog listed it.
    pub seemed_hidden: bool,
    /// When the last fetch that was accepted began.
    pub read_at: Instant,
    /// The catalog's index at that time.
    pub catalog_index: u64,
    /// Until when requests may use the last reading, even with no watch.
    pub usable_until: Instant,
    pub freshness: Arc<Freshness>,
    /// Since when Consul has shown no instance of it.
    pub empty_since: Option<Instant>,
}

impl Service {
    pub fn new(client: &Client, usage: &Usage, name: &str) -> Self {
        Self::with_key(client, usage, &client.service_key(name), name)
    }

    /// A service that the saved catalog has.
    pub fn saved(client: &Client, usage: &Usage, key: &str, saved: &[Instance]) -> Option<Self> {
        Some(Self {
            members: members(saved),
            ..Self::with_key(client, usage, key, &saved.first()?.service)
        })
    }

    fn with_key(client: &Client, usage: &Usage, key: &str, name: &str) -> Self {
        let now = Instant::now();
        Self {
            key: key.into(),
            name: name.to_lowercase(),
            // Without `?passing`, so that an unhealthy instance differs from an absent one.
            url: client.url(["health", "service", name]),
            fetch: Fetch {
                state: FetchState::Idle,
                pace: Pace::new(READ_INTERVAL, READ_BURST),
                failures: 0,
                index: 0,
            },
            watch: Watch {
                running: None,
                began_trusted: false,
                lagging_index: None,
                ended_at: None,
                unbroken_since: now,
                changed_at: None,
                pace: Pace::new(READ_INTERVAL, READ_BURST),
                health: WatchHealth::default(),
            },
            listed: false,
            stale: true,
            has_waiting_request: false,
            heat: Heat::default(),
            fingerprint: Fingerprint::default(),
            proven: Proven::new(),
            index: 0,
            digest: None,
            members: BTreeSet::new(),
            is_filtered: false,
            seemed_hidden: false,
            read_at: now,
            catalog_index: 0,
            usable_until: now,
            freshness: usage.freshness(key),
            empty_since: None,
        }
    }

    pub fn note(&mut self, reading: &mut Reading, index: u64) {
        // A streamed view may give the same state a higher index than the leader does.
        if !self.is_same_as(reading) || index < self.fetch.index || index > self.index {
            self.index = index;
        }
        self.digest = Some(reading.digest());
        let empty_since = self.empty_since.unwrap_or_else(Instant::now);
        self.empty_since = reading.is_empty().then_some(empty_since);
        self.fingerprint = std::mem::take(&mut reading.fingerprint);
        self.proven = std::mem::take(&mut reading.proven);
        self.members = members(&reading.instances);
        self.seemed_hidden = false;
    }

    /// After a reset indexes start over, and so do checks.
    pub fn forget_history(&mut self) {
        self.index = 0;
        self.fetch.index = 0;
        self.watch.lagging_index = None;
        self.watch.health = WatchHealth::default();
        self.proven.clear();
    }

    pub fn is_same_as(&self, reading: &Reading) -> bool {
        self.digest == Some(reading.digest())
    }

    pub fn loses_instances(&self, reading: &Reading) -> bool {
        !self.members.is_subset(&members(&reading.instances))
    }

    pub fn an_instance_id(&self) -> Option<&str> {
        self.members.first().map(|(_, id)| id.as_str())
    }

    /// Whether a watch has brought something newer since a fetch began.
    pub fn has_overtaken(&self, began: Instant, index: u64) -> bool {
        index < self.index && self.watch.changed_at >= Some(began)
    }

    /// Whether a fetch's answer may come of Consul's trouble rather than of a change to the service.
    pub fn needs_audit(&self, reading: &Reading, index: u64) -> bool {
        let goes_back = index < self.fetch.index || index < self.index && !self.is_same_as(reading);
        goes_back || self.loses_instances(reading)
    }

    pub fn judge_watch(&self, reading: &Reading, index: u64) -> WatchVerdict {
        let empties = reading.is_empty() && !self.members.is_empty();
        if self.index == 0 {
            WatchVerdict::Doubtful
        } else if self.is_same_as(reading) {
            WatchVerdict::Unchanged
        } else if index < self.index {
            WatchVerdict::Older
        } else if index == self.index || empties {
            WatchVerdict::Doubtful
        } else {
            WatchVerdict::Newer
        }
    }

    pub fn is_watched(&self) -> bool {
        self.watch.running.is_some()
    }

    /// Whether a fetch is due or under way.
    pub fn is_being_read(&self) -> bool {
        self.stale || self.fetch.state != FetchState::Idle
    }

    /// Whether the catalog and its own last read agree that it is no more.
    pub fn is_gone(&self) -> bool {
        !self.listed && self.empty_since.is_some() && !self.is_being_read()
    }
}

fn members(instances: &[Instance]) -> BTreeSet<(String, String)> {
    let identity = |instance: &Instance| (instance.node.clone(), instance.id.clone());
    instances.iter().map(identity).collect()
}
