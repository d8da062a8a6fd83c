//! An instance's live state, which outlives table swaps.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64;

use super::ejection::{Admission, Ejection, Outcome};
use super::idle::IdlePool;
use super::sockets::Sockets;

/// What makes an instance the same one. Tags, weight and health may all change under it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EndpointKey {
    /// The name of the source that lists it.
    pub source: String,
    pub datacenter: String,
    pub node: String,
    pub id: String,
    /// The name or IP address that it registered with.
    pub host: String,
    pub address: SocketAddr,
}

pub struct Endpoint {
    pub key: EndpointKey,
    /// Tells this endpoint from an earlier one at its address.
    pub incarnation: u64,
    pub ejection: Ejection,
    /// Names it in sticky cookies. It is the same on every replica, and does not show the address.
    pub affinity_token: u64,
    pub sockets: Sockets,
    pub(super) idle: IdlePool,
    /// The verdict of `tagway.check`, once there is one.
    pub passes_check: Mutex<Option<bool>>,
    in_flight: AtomicUsize,
    last_break: Mutex<Option<Instant>>,
}

impl Endpoint {
    pub fn new(key: EndpointKey) -> Self {
        Self {
            affinity_token: xxh3_64(format!("{} {}", key.id, key.address).as_bytes()),
            key,
            incarnation: fastrand::u64(..),
            ejection: Ejection::default(),
            sockets: Sockets::default(),
            idle: IdlePool::default(),
            passes_check: Mutex::new(None),
            in_flight: AtomicUsize::new(0),
            last_break: Mutex::new(None),
        }
    }

    #[cfg(test)]
    pub fn sample(id: usize) -> Arc<Self> {
        Arc::new(Self::new(EndpointKey {
            source: "registry".into(),
            datacenter: String::new(),
            node: String::new(),
            id: id.to_string(),
            host: "127.0.0.1".into(),
            address: "127.0.0.1:1".parse().unwrap(),
        }))
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Acquire)
    }

    pub fn lease(self: &Arc<Self>, now: Instant) -> Lease {
        let mut lease = self.lease_unjudged();
        lease.admission = Some(self.ejection.admit(now));
        lease
    }

    /// For a request whose outcome says nothing about ejection. It uses up no trial.
    pub fn lease_unjudged(self: &Arc<Self>) -> Lease {
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        Lease {
            endpoint: self.clone(),
            admission: None,
        }
    }

    /// Closes idle connections now, and the others as they fall idle.
    pub fn retire(&self) {
        self.idle.retire();
    }

    /// Notes that a connection broke with a request on it.
    pub fn note_break(&self, now: Instant) {
        *self.last_break.lock() = Some(now);
    }

    pub fn take_last_break(&self) -> Option<Instant> {
        self.last_break.lock().take()
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.fmt(f)
    }
}

/// One attempt in flight to an endpoint.
#[derive(Debug)]
pub struct Lease {
    endpoint: Arc<Endpoint>,
    /// Taken when the outcome is recorded.
    admission: Option<Admission>,
}

impl Lease {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// Notes that a good response has begun. Its outcome is known only once it has ended.
    pub fn note_response(&mut self) {
        if let Some(admission) = &mut self.admission {
            *admission = self.endpoint.ejection.note_response(*admission);
        }
    }

    /// Only the first outcome counts. Returns whether it ejects the endpoint.
    pub fn record(&mut self, outcome: Outcome, now: Instant) -> bool {
        (self.admission.take())
            .is_some_and(|admission| self.endpoint.ejection.record(outcome, admission, now))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Ordering::Release);
    }
}
