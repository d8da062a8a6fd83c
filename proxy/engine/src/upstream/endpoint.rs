//! An endpoint: the live state of one instance, such as its connections and its ejection.
//!
//! The control plane keeps the same [`Endpoint`] across tables for as long as its key is the same.
//! Each attempt holds a [`Lease`] on it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Instant, SystemTime};

use parking_lot::Mutex;
use tagway_config::Forwarding;
use xxhash_rust::xxh3::xxh3_64;

use super::Pool;
use super::addresses::Addresses;
use super::ejection::{Admission, Ejection, Outcome};
use super::idle::IdlePool;
use super::sockets::Sockets;
use crate::telemetry::{Cause, Meter};

/// The identity of an instance. Its tags, weight and health may change without changing the key.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct EndpointKey {
    /// The name of the source that lists the instance.
    pub source: String,
    pub datacenter: String,
    pub node: String,
    pub id: String,
    /// The host name or IP address that the instance registered with.
    pub host: String,
    /// For a name with several addresses, this stays the same for as long as the name resolves to
    /// it.
    pub address: SocketAddr,
    /// Set for a port in Consul Connect's mesh, to the service that its certificate must name. Such
    /// an endpoint is reached only by mutual TLS, so all its connections have that one identity.
    pub mesh_service: Option<String>,
}

/// Why and when an endpoint was last ejected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EjectionRecord {
    pub cause: Cause,
    pub time: SystemTime,
    /// How often the endpoint has been ejected. A trial that fails ejects it again.
    pub count: u64,
}

/// The live state of one instance.
pub struct Endpoint {
    pub key: EndpointKey,
    /// A random ID that distinguishes this endpoint from an earlier one at the same address.
    pub incarnation: u64,
    pub addresses: Arc<Addresses>,
    pub ejection: Ejection,
    /// Identifies the endpoint in sticky cookies. The token is the same on every replica, and does
    /// not reveal the address.
    pub affinity_token: u64,
    pub sockets: Sockets,
    pub(super) idle: IdlePool,
    /// The result of the active health check (`tagway.check`), once there is one.
    pub passes_check: Mutex<Option<bool>>,
    /// Why that check last failed.
    pub check_failure: Mutex<String>,
    /// The latest attempts, including those whose failure a retry hid from the client.
    pub meter: Meter,
    last_ejection: Mutex<Option<EjectionRecord>>,
    in_flight: AtomicUsize,
    is_drained_by_hand: AtomicBool,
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
            check_failure: Mutex::default(),
            meter: Meter::default(),
            last_ejection: Mutex::new(None),
            in_flight: AtomicUsize::new(0),
            is_drained_by_hand: AtomicBool::new(false),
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
            mesh_service: None,
        }))
    }

    /// A copy for probes, with the same addresses. Its connections are counted apart from those of
    /// requests, and are never pooled.
    pub(super) fn for_probe(&self) -> Arc<Self> {
        let mut endpoint = Self::new(self.key.clone());
        endpoint.addresses = self.addresses.clone();
        endpoint.retire();
        Arc::new(endpoint)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.load(Ordering::Acquire)
    }

    /// Begins an attempt whose outcome counts for ejection. This may use up a trial.
    pub fn lease(self: &Arc<Self>, route: &Forwarding, now: Instant) -> Lease {
        let mut lease = self.lease_without_ejection();
        // A flow has no responses to judge, so it is no trial for an outlier.
        let to_respond = if route.udp {
            Admission::Normal
        } else {
            self.ejection.outlier.admit(now)
        };
        lease.admission = Some(Admissions {
            to_connect: self.ejection.reachability.admit(route, now),
            to_respond,
        });
        lease
    }

    /// Begins a request whose outcome does not count for ejection, such as a mirror's copy. This
    /// uses up no trial.
    pub fn lease_without_ejection(self: &Arc<Self>) -> Lease {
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

    pub fn set_drained_by_hand(&self, is_drained: bool) {
        self.is_drained_by_hand.store(is_drained, Ordering::Relaxed);
    }

    /// Whether the instance has begun to leave, or an operator has drained it.
    pub(crate) fn is_draining(&self) -> bool {
        self.is_drained_by_hand.load(Ordering::Relaxed) || self.idle.is_retired()
    }

    /// The latest ejection, which may have ended.
    pub fn last_ejection(&self) -> Option<EjectionRecord> {
        *self.last_ejection.lock()
    }

    pub(crate) fn record_ejection(&self, cause: Cause) {
        let mut last = self.last_ejection.lock();
        *last = Some(EjectionRecord {
            cause,
            time: SystemTime::now(),
            count: last.map_or(0, |last| last.count) + 1,
        });
    }

    /// Records that a connection broke with a request on it.
    pub fn record_break(&self, now: Instant) {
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

/// Counts one attempt as in flight to an endpoint until it is dropped, and reports its outcome.
#[derive(Debug)]
pub struct Lease {
    endpoint: Arc<Endpoint>,
    /// `None` once the outcome is recorded, or if the outcome does not count.
    admission: Option<Admissions>,
}

/// The endpoint's state for each cause of ejection when the attempt began.
#[derive(Debug, Clone, Copy)]
struct Admissions {
    to_connect: Admission,
    to_respond: Admission,
}

impl Lease {
    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    pub fn record_connected(&self, route: &Forwarding) {
        if let Some(admission) = self.admission {
            let reachability = &self.endpoint.ejection.reachability;
            reachability.record_success(route, admission.to_connect);
        }
    }

    /// Records a good response head. The attempt's outcome is known only once the body has ended.
    pub fn record_response_head(&mut self) {
        if let Some(admission) = &mut self.admission {
            let outlier = &self.endpoint.ejection.outlier;
            outlier.record_response_head(admission.to_respond);
            admission.to_respond = Admission::Normal;
        }
    }

    /// Records a complete response. Only the first outcome of an attempt counts.
    pub fn record_success(&mut self) {
        if let Some(admission) = self.admission.take() {
            let outlier = &self.endpoint.ejection.outlier;
            outlier.record_success(admission.to_respond);
        }
    }

    /// Returns whether this failure ejects the endpoint. `pool` is the pool that it was picked
    /// from.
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
        outlier.record_failure(outcome, admission.to_respond, peers, now)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.endpoint.in_flight.fetch_sub(1, Ordering::Release);
    }
}
