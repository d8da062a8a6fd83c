//! An instance's live state, which outlives table swaps.

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tagway_discovery::{Instance, Source};

use super::connections::{Connections, InUse};
use super::ejection::{Admission, Ejection, Outcome};
use super::kept::Kept;

/// What makes an instance the same one. Tags, weight and health may all change under it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EndpointKey {
    source: Source,
    datacenter: String,
    node: String,
    pub id: String,
    /// The name or IP address that it registered with.
    pub host: String,
    pub address: SocketAddr,
}

impl EndpointKey {
    /// `None` while the instance's host name is unresolved.
    pub fn of(instance: &Instance) -> Option<Self> {
        Some(Self {
            source: instance.source,
            datacenter: instance.datacenter.clone(),
            node: instance.node.clone(),
            host: instance.address.host().to_owned(),
            id: instance.id.clone(),
            address: instance.socket?,
        })
    }
}

#[derive(Debug)]
pub struct Endpoint {
    pub key: EndpointKey,
    /// Tells this endpoint from an earlier one at its address.
    pub incarnation: u64,
    pub ejection: Ejection,
    pub connections: Connections,
    pub(super) kept: Kept,
    /// The verdict of `tagway.check`, once there is one.
    pub passes_check: Mutex<Option<bool>>,
    in_flight: AtomicUsize,
    last_break: Mutex<Option<Instant>>,
}

impl Endpoint {
    pub fn new(key: EndpointKey) -> Self {
        Self {
            key,
            incarnation: fastrand::u64(..),
            ejection: Ejection::default(),
            connections: Connections::default(),
            kept: Kept::default(),
            passes_check: Mutex::new(None),
            in_flight: AtomicUsize::new(0),
            last_break: Mutex::new(None),
        }
    }

    #[cfg(test)]
    pub fn sample(id: usize) -> Arc<Self> {
        let address = "127.0.0.1:1".parse().unwrap();
        let instance = Instance::new(Source::Registry, "s", &id.to_string(), address);
        Arc::new(Self::new(EndpointKey::of(&instance).unwrap()))
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Acquire)
    }

    pub fn lease(self: &Arc<Self>, now: Instant) -> Lease {
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        Lease {
            endpoint: self.clone(),
            admission: Some(self.ejection.admit(now)),
            connection: None,
        }
    }

    /// Closes idle connections now, and the others as they fall idle.
    pub fn retire(&self) {
        self.connections.retire();
        self.kept.retire();
    }

    /// Notes that a connection broke with a request on it.
    pub fn note_break(&self, now: Instant) {
        *self.last_break.lock() = Some(now);
    }

    pub fn take_last_break(&self) -> Option<Instant> {
        self.last_break.lock().take()
    }
}

/// One attempt in flight to an endpoint.
#[derive(Debug)]
pub struct Lease {
    endpoint: Arc<Endpoint>,
    /// Taken when the outcome is recorded.
    admission: Option<Admission>,
    connection: Option<InUse>,
}

impl Lease {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// Keeps the connection from being closed as idle. False if that has just happened.
    pub fn use_connection(&mut self, fd: RawFd, idle_timeout: Duration) -> bool {
        self.connection = self.endpoint.connections.take(fd, idle_timeout);
        self.connection.is_some()
    }

    /// False if the request never went to the instance, or is still unanswered.
    pub fn has_outcome(&self) -> bool {
        self.admission.is_none()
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
