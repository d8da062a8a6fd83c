//! The flows of all UDP listeners, and the limit on their number.
//!
//! A flow is listed from its first datagram, but counts against the limit only once its route and
//! guards have let it in. So datagrams that are turned away never push a flow out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::datagram::{Datagram, DropReason};
use super::inbox::Inbox;
use super::socket::FlowKey;
use crate::telemetry::Count;

/// How many flows may wait for their route at once.
const MAX_PENDING: usize = 8192;
/// One search of a full table evicts up to one in this many flows, so that searches are rare.
const EVICTION_RATIO: usize = 16;
/// After a search that found too few, the next one waits this long for each flow in the table. That
/// keeps searches to a small part of one core.
const SEARCH_PAUSE_PER_FLOW: Duration = Duration::from_micros(1);

/// The flows of the process, and the counts of the datagrams that it has dropped.
pub struct Flows {
    table: Mutex<Table>,
    /// How many flows the limit on open files leaves room for.
    capacity: usize,
    sockets: Semaphore,
    dropped: [Count; DropReason::ALL.len()],
}

#[derive(Default)]
struct Table {
    /// Clients choose the keys, so the map keeps the standard hasher, which resists collisions.
    entries: HashMap<FlowKey, Entry>,
    /// How many of the entries are open.
    open: usize,
    next_search: Option<Instant>,
}

struct Entry {
    inbox: Arc<Inbox>,
    /// Whether the flow counts against the limit.
    is_open: bool,
}

impl Flows {
    /// The flows will have at most `max_sockets` sockets.
    pub fn new(max_sockets: usize) -> Self {
        Self {
            table: Mutex::default(),
            capacity: Self::capacity_for(max_sockets),
            sockets: Semaphore::new(max_sockets.min(Semaphore::MAX_PERMITS)),
            dropped: Default::default(),
        }
    }

    /// How many flows may be open with this many sockets. A quarter is kept for flows that have
    /// ended and still wait for replies.
    pub fn capacity_for(max_sockets: usize) -> usize {
        max_sockets - max_sockets / 4
    }

    /// The number of open flows.
    pub fn open(&self) -> usize {
        self.table.lock().open
    }

    /// The number of dropped datagrams, by the metric's label for the reason.
    pub fn dropped(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let labels = DropReason::ALL.into_iter().map(DropReason::label);
        labels.zip(self.dropped.iter().map(Count::get))
    }

    pub(super) fn count_drops(&self, reason: DropReason, count: usize) {
        self.dropped[reason as usize].add(count as u64);
    }

    /// Queues a datagram for its flow. Returns the inbox if the flow is new, and so needs a task.
    pub(super) fn enqueue(
        &self,
        key: FlowKey,
        datagram: Datagram,
    ) -> Result<Option<Arc<Inbox>>, DropReason> {
        let mut table = self.table.lock();
        if let Some(entry) = table.entries.get(&key) {
            return entry.inbox.push(datagram).map(|()| None);
        }
        if table.entries.len() - table.open >= MAX_PENDING {
            return Err(DropReason::FlowLimit);
        }
        let inbox = Arc::new(Inbox::new(key));
        inbox.push(datagram)?;
        let entry = Entry {
            inbox: inbox.clone(),
            is_open: false,
        };
        table.entries.insert(key, entry);
        Ok(Some(inbox))
    }

    /// Counts a flow as open, and returns its right to a socket. At the limit, this evicts idle
    /// flows, and returns `None` if there are none.
    pub(super) async fn admit(&self, key: FlowKey, limit: usize) -> Option<SemaphorePermit<'_>> {
        if !self.table.lock().admit(key, limit.min(self.capacity)) {
            return None;
        }
        self.sockets.acquire().await.ok()
    }

    /// Stops counting a flow as open. Returns false if its inbox has datagrams, and so stays listed.
    pub(super) fn remove_if_empty(&self, inbox: &Inbox) -> bool {
        let mut table = self.table.lock();
        table.set_open(inbox.key, false);
        let is_empty = inbox.is_empty();
        if is_empty {
            table.entries.remove(&inbox.key);
        } else {
            inbox.reset_eviction();
        }
        is_empty
    }

    /// Wakes the flows on a local port.
    pub(super) fn wake_on(&self, port: u16) {
        let table = self.table.lock();
        let inboxes = table.entries.values().map(|entry| &entry.inbox);
        let on_port = inboxes.filter(|inbox| inbox.key.local.port() == port);
        let on_port: Vec<_> = on_port.cloned().collect();
        drop(table);
        on_port.iter().for_each(|inbox| inbox.wake());
    }
}

impl Table {
    fn admit(&mut self, key: FlowKey, limit: usize) -> bool {
        if self.open >= limit {
            self.evict_idle(self.open - limit + 1 + limit / EVICTION_RATIO);
        }
        let has_room = self.open < limit;
        self.set_open(key, has_room);
        has_room
    }

    fn set_open(&mut self, key: FlowKey, is_open: bool) {
        if let Some(entry) = self.entries.get_mut(&key) {
            self.open = self.open + usize::from(is_open) - usize::from(entry.is_open);
            entry.is_open = is_open;
        }
    }

    /// Evicts up to `count` flows, the longest idle first. Sessions go only if no other flow can.
    fn evict_idle(&mut self, count: usize) {
        let now = Instant::now();
        if self.next_search.is_some_and(|next| now < next) {
            return;
        }
        let open = self.entries.values().filter(|entry| entry.is_open);
        let mut candidates: Vec<_> = open
            .filter_map(|entry| Some((entry.inbox.evictable()?, &entry.inbox)))
            .filter(|(evictable, _)| evictable.from <= now)
            .collect();
        if candidates.iter().any(|(it, _)| !it.is_session) {
            candidates.retain(|(it, _)| !it.is_session);
        }
        if candidates.len() > count {
            candidates.select_nth_unstable_by_key(count, |(evictable, _)| *evictable);
            candidates.truncate(count);
        } else if candidates.len() < count {
            self.next_search = Some(now + SEARCH_PAUSE_PER_FLOW * self.open as u32);
        }
        let evicted: Vec<_> = candidates.into_iter().map(|(_, it)| it.clone()).collect();
        for inbox in evicted {
            self.set_open(inbox.key, false);
            inbox.evict();
        }
    }
}
