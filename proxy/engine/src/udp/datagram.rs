//! The datagrams that tagway holds in memory, and the reasons for which it drops one.
//!
//! A datagram is read into its thread's buffer. Only a client's datagram is then copied, at its own
//! size, and all copies count against one budget.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// No UDP payload is larger.
const MAX_LENGTH: usize = 1 << 16;
/// The most memory for the datagrams of all flows.
const MEMORY_BUDGET: usize = 32 << 20;
/// What a datagram costs beside its payload, so that empty ones are bounded too.
const OVERHEAD: usize = 64;

static MEMORY_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Lends this thread's buffer, which fits any datagram.
pub fn with_buffer<T>(read: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local! {
        static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_LENGTH]);
    }
    BUFFER.with_borrow_mut(|buffer| read(buffer))
}

/// A client's datagram. It counts against the memory budget until it is dropped.
pub struct Datagram(Box<[u8]>);

impl Datagram {
    /// Returns `None` if the budget is spent.
    pub fn copy_of(payload: &[u8]) -> Option<Self> {
        let datagram = Self(payload.into());
        let before = MEMORY_IN_USE.fetch_add(datagram.cost(), Relaxed);
        (before < MEMORY_BUDGET).then_some(datagram)
    }

    /// Whether datagrams that were sent may be kept. Half of the budget is left to those that wait.
    pub fn has_spare_memory() -> bool {
        MEMORY_IN_USE.load(Relaxed) < MEMORY_BUDGET / 2
    }

    pub fn cost(&self) -> usize {
        self.0.len() + OVERHEAD
    }

    /// Whether this has the header of a standard DNS query (RFC 1035, section 4.1.1): one question,
    /// no answer or authority, and at most EDNS and a signature as additional records.
    pub fn is_dns_query(&self) -> bool {
        matches!(*self.0, [_, _, 0..=1, _, 0, 1, 0, 0, 0, 0, 0, 0..=2, _, ..])
    }
}

impl Deref for Datagram {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Datagram {
    fn drop(&mut self) {
        MEMORY_IN_USE.fetch_sub(self.cost(), Relaxed);
    }
}

/// Why a datagram was not passed on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DropReason {
    NoRoute,
    Denied,
    NoInstance,
    FlowLimit,
    QueueFull,
    SendFailed,
}

impl DropReason {
    pub const ALL: [Self; 6] = [
        Self::NoRoute,
        Self::Denied,
        Self::NoInstance,
        Self::FlowLimit,
        Self::QueueFull,
        Self::SendFailed,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::NoRoute => "no_route",
            Self::Denied => "denied",
            Self::NoInstance => "no_instance",
            Self::FlowLimit => "flow_limit",
            Self::QueueFull => "queue_full",
            Self::SendFailed => "send_failed",
        }
    }
}
