//! What the follower knows of one service.

use std::time::Duration;

use tokio::time::Instant;

use super::checks::Fingerprint;
use super::client::Client;
use super::cursor::Cursor;
use super::slots::Heat;
use crate::backoff::Pace;

/// A service has one read under way at most, so its answers cannot overtake each other.
pub(super) enum Activity {
    Idle(Box<Cursor>),
    Fetching,
    Watching,
}

pub(super) struct Service {
    pub activity: Activity,
    /// Its tags in the catalog. `None` once it has left the catalog.
    pub tags: Option<Vec<String>>,
    /// Whether it may have changed since its last read began.
    pub stale: bool,
    pub heat: Heat,
    pub fingerprint: Fingerprint,
    pub read_at: Instant,
    /// Since when Consul has shown no instance of it.
    pub empty_since: Option<Instant>,
}

impl Service {
    pub fn new(client: &Client, name: &str) -> Self {
        // Without `?passing`, so that an unhealthy instance differs from an absent one.
        let url = client.url(["health", "service", name]);
        let cursor = Cursor::new(url, Pace::new(Duration::from_millis(25), 4));
        Self {
            activity: Activity::Idle(Box::new(cursor)),
            tags: None,
            stale: true,
            heat: Heat::default(),
            fingerprint: Fingerprint::default(),
            read_at: Instant::now(),
            empty_since: None,
        }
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
        self.tags.is_none() && self.empty_since.is_some() && self.is_idle() && !self.stale
    }

    /// Hands out the cursor for a read, unless one is under way.
    pub fn begin(&mut self, activity: Activity) -> Option<Box<Cursor>> {
        match std::mem::replace(&mut self.activity, activity) {
            Activity::Idle(cursor) => Some(cursor),
            under_way => {
                self.activity = under_way;
                None
            }
        }
    }
}
