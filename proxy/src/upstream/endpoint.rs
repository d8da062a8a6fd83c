//! An instance's live state, which outlives table swaps.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tagway_discovery::{Instance, Source};

/// What makes an instance the same one. Tags, weight and health may all change under it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EndpointKey {
    source: Source,
    datacenter: String,
    node: String,
    pub id: String,
    pub address: SocketAddr,
}

impl EndpointKey {
    /// `None` while the instance's host name is unresolved.
    pub fn of(instance: &Instance) -> Option<Self> {
        Some(Self {
            source: instance.source,
            datacenter: instance.datacenter.clone(),
            node: instance.node.clone(),
            id: instance.id.clone(),
            address: instance.socket?,
        })
    }
}

#[derive(Debug)]
pub struct Endpoint {
    pub key: EndpointKey,
    /// Keeps this endpoint's connections apart from those of an earlier one at its address.
    pub incarnation: u64,
    in_flight: AtomicUsize,
}

impl Endpoint {
    pub fn new(key: EndpointKey) -> Self {
        Self {
            key,
            incarnation: fastrand::u64(..),
            in_flight: AtomicUsize::new(0),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Relaxed)
    }

    pub fn lease(self: &Arc<Self>) -> Lease {
        self.in_flight.fetch_add(1, Ordering::Relaxed);
        Lease(self.clone())
    }
}

/// One request in flight to an endpoint.
#[derive(Debug)]
pub struct Lease(Arc<Endpoint>);

impl Lease {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.0.in_flight.fetch_sub(1, Ordering::Relaxed);
    }
}
