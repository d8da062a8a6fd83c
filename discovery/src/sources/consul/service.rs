//! The follower's state for one service: its last snapshot, and its reads under way.
//!
//! A service can have one fetch (a plain read from the leader) and one watch at the same time. A
//! watch's response is accepted only if it is newer than what is known. Only a fetch may lower the
//! index.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use tokio::time::Instant;

use super::checks::{CheckFingerprint, ChecksWithResults};
use super::client::Client;
use super::entries::ServiceSnapshot;
use super::slots::UsageScore;
use super::watch_health::WatchHealth;
use crate::api::backoff::TokenBucket;
use crate::feed::Usage;
use crate::feed::freshness::Freshness;
use crate::model::Instance;

/// The rate limit on a service's fetches, and the one on its watches.
const READ_INTERVAL: Duration = Duration::from_millis(25);
const READ_BURST: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FetchState {
    Idle,
    Running,
    /// The response waits for an audit.
    Parked,
}

/// The state of a service's plain reads.
pub(super) struct Fetch {
    pub state: FetchState,
    pub rate_limit: TokenBucket,
    pub failures: u32,
    /// The index of the last fetch that was accepted.
    pub index: u64,
}

/// The state of a service's blocking queries.
pub(super) struct Watch {
    /// The number of the watch that is under way. A response from any other is ignored.
    pub running: Option<u64>,
    /// Whether the running watch was trusted when it began, and so has a long wait.
    pub began_trusted: bool,
    /// The index of a view that is behind. Watching from there shows when it catches up.
    pub lagging_index: Option<u64>,
    /// When the last watch ended, if its response was current.
    pub ended_at: Option<Instant>,
    /// Since when watches have followed each other without a gap.
    pub unbroken_since: Instant,
    /// When a watch last brought a change.
    pub changed_at: Option<Instant>,
    pub rate_limit: TokenBucket,
    pub health: WatchHealth,
}

impl Watch {
    pub fn end_with_current_answer(&mut self) {
        self.running = None;
        self.ended_at = Some(Instant::now());
        self.health.succeeded();
    }
}

/// How a watch's response compares with the service's last snapshot.
#[derive(Debug, PartialEq)]
pub(super) enum WatchOutcome {
    Unchanged,
    Newer,
    /// The response comes from a view that is behind, or from a Consul that has gone back.
    Older,
    /// The response may come of a fault in Consul rather than of a change, so a fetch must confirm
    /// it.
    Unconfirmed,
}

/// A service that the follower follows.
pub(super) struct Service {
    pub key: Arc<str>,
    /// The service's name in the catalog: in lower case, with no namespace.
    pub name: String,
    pub url: Url,
    pub fetch: Fetch,
    pub watch: Watch,
    /// Whether the catalog lists the service.
    pub listed: bool,
    /// Whether the service needs a fetch, since it may have changed after the last one began.
    pub stale: bool,
    pub has_waiting_request: bool,
    pub usage_score: UsageScore,
    pub fingerprint: CheckFingerprint,
    pub checks_with_results: ChecksWithResults,
    /// The index of the last snapshot, or 0 if there is none.
    pub index: u64,
    digest: Option<u64>,
    /// The node and id of each instance in the last snapshot.
    members: BTreeSet<(String, String)>,
    /// Whether the last fetch left out instances that the token may not read.
    pub is_filtered: bool,
    /// Whether the last response was empty although the catalog listed the service.
    pub seemed_hidden: bool,
    /// When the last fetch that was accepted began.
    pub read_at: Instant,
    /// The catalog's index at that time.
    pub catalog_index: u64,
    /// Until when requests may use the last snapshot, even with no watch.
    pub usable_until: Instant,
    pub freshness: Arc<Freshness>,
    /// Since when Consul has shown no instance of the service.
    pub empty_since: Option<Instant>,
}

impl Service {
    pub fn new(client: &Client, usage: &Usage, name: &str) -> Self {
        Self::with_key(client, usage, &client.service_key(name), name)
    }

    /// A service that the saved catalog has.
    pub fn saved(client: &Client, usage: &Usage, key: &str, saved: &[Instance]) -> Option<Self> {
        Some(Self {
            members: members(saved.iter()),
            ..Self::with_key(client, usage, key, &saved.first()?.service)
        })
    }

    /// The sidecars of the service `name`. Until one has been seen, they have Consul's default name.
    pub fn sidecars(client: &Client, usage: &Usage, key: &str, name: &str) -> Self {
        Self {
            url: client.url(["health", "connect", name]),
            ..Self::with_key(client, usage, key, &format!("{name}-sidecar-proxy"))
        }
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
                rate_limit: TokenBucket::new(READ_INTERVAL, READ_BURST),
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
                rate_limit: TokenBucket::new(READ_INTERVAL, READ_BURST),
                health: WatchHealth::default(),
            },
            listed: false,
            stale: true,
            has_waiting_request: false,
            usage_score: UsageScore::default(),
            fingerprint: CheckFingerprint::default(),
            checks_with_results: ChecksWithResults::new(),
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

    /// Records `snapshot` as the service's latest, and takes its check digests.
    pub fn record(&mut self, snapshot: &mut ServiceSnapshot, index: u64) {
        // A streamed view may give the same state a higher index than the leader does.
        if !self.is_same_as(snapshot) || index < self.fetch.index || index > self.index {
            self.index = index;
        }
        self.digest = Some(snapshot.digest());
        let empty_since = self.empty_since.unwrap_or_else(Instant::now);
        self.empty_since = snapshot.is_empty().then_some(empty_since);
        self.fingerprint = std::mem::take(&mut snapshot.fingerprint);
        self.checks_with_results = std::mem::take(&mut snapshot.checks_with_results);
        self.members = members(snapshot.registrations());
        self.seemed_hidden = false;
    }

    /// Forgets the indexes and check results, which start over after a reset.
    pub fn forget_history(&mut self) {
        self.index = 0;
        self.fetch.index = 0;
        self.watch.lagging_index = None;
        self.watch.health = WatchHealth::default();
        self.checks_with_results.clear();
    }

    pub fn is_same_as(&self, snapshot: &ServiceSnapshot) -> bool {
        self.digest == Some(snapshot.digest())
    }

    pub fn loses_instances(&self, snapshot: &ServiceSnapshot) -> bool {
        !self.members.is_subset(&members(snapshot.registrations()))
    }

    pub fn an_instance_id(&self) -> Option<&str> {
        self.members.first().map(|(_, id)| id.as_str())
    }

    /// Whether a watch has brought something newer since a fetch began.
    pub fn has_overtaken(&self, began: Instant, index: u64) -> bool {
        index < self.index && self.watch.changed_at >= Some(began)
    }

    /// Whether a fetch's response may come of a fault in Consul rather than of a change to the
    /// service.
    pub fn needs_audit(&self, snapshot: &ServiceSnapshot, index: u64) -> bool {
        let goes_back =
            index < self.fetch.index || (index < self.index && !self.is_same_as(snapshot));
        goes_back || self.loses_instances(snapshot)
    }

    pub fn classify_watch(&self, snapshot: &ServiceSnapshot, index: u64) -> WatchOutcome {
        let empties = snapshot.is_empty() && !self.members.is_empty();
        if self.index == 0 {
            WatchOutcome::Unconfirmed
        } else if self.is_same_as(snapshot) {
            WatchOutcome::Unchanged
        } else if index < self.index {
            WatchOutcome::Older
        } else if index == self.index || empties {
            WatchOutcome::Unconfirmed
        } else {
            WatchOutcome::Newer
        }
    }

    pub fn is_watched(&self) -> bool {
        self.watch.running.is_some()
    }

    /// Whether a fetch is due or under way.
    pub fn is_being_read(&self) -> bool {
        self.stale || self.fetch.state != FetchState::Idle
    }

    /// Whether the catalog and the service's last read agree that it has gone.
    pub fn is_gone(&self) -> bool {
        !self.listed && self.empty_since.is_some() && !self.is_being_read()
    }
}

fn members<'a>(instances: impl Iterator<Item = &'a Instance>) -> BTreeSet<(String, String)> {
    let identity = |instance: &Instance| (instance.node.clone(), instance.id.clone());
    instances.map(identity).collect()
}
