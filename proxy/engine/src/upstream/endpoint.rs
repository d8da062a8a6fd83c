//! An instance's live state, which outlives table swaps.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tagway_config::Forwarding;
use xxhash_rust::xxh3::xxh3_64;

use super::Pool;
use super::addresses::Addresses;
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
    /// Of a name with several addresses, one that stays the same for as long as the name has it.
    pub address: SocketAddr,
}

pub struct Endpoint {
    pub key: EndpointKey,
    /// Tells this endpoint from an earlier one at its address.
    pub incarnation: u64,
    pub addresses: Arc<Addresses>,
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
            addresses: Arc::new(Addresses::new(key.address)),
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

    /// An endpoint at the same addresses, whose connections are apart from those of requests.
    /// It pools none.
    pub(super) fn for_probe(&self) -> Arc<Self> {
        let mut endpoint = Self::new(self.key.clone());
        endpoint.addresses = self.addresses.clone();
        endpoint.retire();
        Arc::new(endpoint)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Acquire)
    }

    pub fn lease(self: &Arc<Self>, route: &Forwarding, now: Instant) -> Lease {
        let mut lease = self.lease_unjudged();
        lease.admission = Some(Admissions {
            to_connect: self.ejection.reachability.admit(route, now),
            to_answer: self.ejection.outlier.admit(now),
        });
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
    admission: Option<Admissions>,
}

/// How the attempt stands with each cause of ejection.
#[derive(Debug, Clone, Copy)]
struct Admissions {
    to_connect: Admission,
    to_answer: Admission,
}

impl Lease {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    pub fn note_connected(&self, route: &Forwarding) {
        if let Some(admission) = self.admission {
            let reachability = &self.endpoint.ejection.reachability;
            reachability.record_success(route, admission.to_connect);
        }
    }

    /// Notes that a good response has begun. Its outcome is known only once it has ended.
    pub fn note_response(&mut self) {
        if let Some(admission) = &mut self.admission {
            let outlier = &self.endpoint.ejection.outlier;
            outlier.note_response(admission.to_answer);
            admission.to_answer = Admission::Normal;
        }
    }

    /// Only the first outcome of an attempt counts.
    pub fn record_success(&mut self) {
        if let Some(admission) = self.admission.take() {
            let outlier = &self.endpoint.ejection.outlier;
            outlier.record_success(admission.to_answer);
        }
    }

    /// `pool` is the one that the endpoint was picked from. Returns whether this ejects the endpoint.
    pub fn record_failure(
        &mut self,
        outcome: Outcome,
        route: &Forwarding,
        pool: &Pool,
        now: Instant,
    ) -> bool {
        let Some(admission) = self.admission.take() else {
            return false;
        };
        let Ejection {
            reachability,
            outlier,
        } = &self.endpoint.ejection;
        if outcome == Outcome::Unreachable {
            return reachability.record_failure(route, admission.to_connect, now);
        }
        let peers = pool.peers_of(&self.endpoint);
        let peers = peers.map(|peer| &peer.endpoint.ejection.outlier);
        outlier.record_failure(outcome, admission.to_answer, peers, now)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Ordering::Release);
    }
}
