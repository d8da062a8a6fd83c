//! What a flow's task shares with its listener: the datagrams that wait, and whether the flow may
//! be evicted.

use std::collections::VecDeque;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::datagram::{Datagram, DropReason};
use super::socket::FlowKey;

/// The most memory for the datagrams that wait in one inbox.
const MAX_QUEUED_BYTES: usize = 1 << 20;

/// When a flow may be ended to make room for a new one. Of those that may, the least goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Evictable {
    /// Whether the instance may hold state for the flow.
    pub is_session: bool,
    pub from: Instant,
}

/// The datagrams from one client that have yet to be sent, in order.
pub struct Inbox {
    pub key: FlowKey,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Datagram>,
    queued_bytes: usize,
    /// `None` while the flow has a datagram to send.
    evictable: Option<Evictable>,
    is_evicted: bool,
}

impl Inbox {
    pub fn new(key: FlowKey) -> Self {
        Self {
            key,
            state: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub fn push(&self, datagram: Datagram) -> Result<(), DropReason> {
        let mut state = self.state.lock();
        if state.queued_bytes >= MAX_QUEUED_BYTES {
            return Err(DropReason::QueueFull);
        }
        state.queued_bytes += datagram.cost();
        state.queue.push_back(datagram);
        state.evictable = None;
        drop(state);
        self.wake();
        Ok(())
    }

    /// Puts back a datagram that no instance has taken, ahead of the others.
    pub fn put_back(&self, datagram: Datagram) {
        let mut state = self.state.lock();
        state.queued_bytes += datagram.cost();
        state.queue.push_front(datagram);
        state.evictable = None;
    }

    pub fn pop(&self) -> Option<Datagram> {
        let mut state = self.state.lock();
        let datagram = state.queue.pop_front()?;
        state.queued_bytes -= datagram.cost();
        Some(datagram)
    }

    /// Drops the datagrams, and returns how many there were.
    pub fn clear(&self) -> usize {
        let mut state = self.state.lock();
        state.queued_bytes = 0;
        std::mem::take(&mut state.queue).len()
    }

    pub fn is_empty(&self) -> bool {
        self.state.lock().queue.is_empty()
    }

    pub fn evictable(&self) -> Option<Evictable> {
        self.state.lock().evictable
    }

    /// Has no effect while a datagram waits.
    pub fn allow_eviction(&self, evictable: Evictable) {
        let mut state = self.state.lock();
        state.evictable = state.queue.is_empty().then_some(evictable);
    }

    pub fn evict(&self) {
        self.state.lock().is_evicted = true;
        self.wake();
    }

    pub fn is_evicted(&self) -> bool {
        self.state.lock().is_evicted
    }

    /// Makes the inbox ready for a new flow.
    pub fn reset_eviction(&self) {
        let mut state = self.state.lock();
        (state.evictable, state.is_evicted) = (None, false);
    }

    pub fn wake(&self) {
        self.changed.notify_one();
    }

    /// Returns once a datagram has come, or the flow was woken for another cause.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }
}
