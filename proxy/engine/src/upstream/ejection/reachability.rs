//! Ejection for failed connects. One failure ejects the endpoint.
//!
//! The ejection applies only to routes that connect in the same way. Otherwise one route with a
//! wrong `proto=` or `host=` would eject the instance from all its other routes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use tagway_config::Forwarding;
use xxhash_rust::xxh3::xxh3_64;

use super::{Admission, EjectionPeriod};

/// One endpoint's failed connects, by kind of handshake.
#[derive(Debug, Default)]
pub struct Reachability {
    /// Whether any of `failures` is in force. A healthy endpoint reads only this, and takes no
    /// lock.
    is_ejected: AtomicBool,
    failures: Mutex<Vec<ConnectFailure>>,
}

#[derive(Debug)]
struct ConnectFailure {
    handshake: Handshake,
    period: EjectionPeriod,
    /// False once a connect has succeeded. The entry stays, so that the next failure ejects for
    /// longer.
    is_in_force: bool,
}

/// The options of a route that decide whether a connect succeeds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Handshake {
    is_udp: bool,
    is_http2: bool,
    is_tls: bool,
    verifies: bool,
    server_name_hash: Option<u64>,
}

impl Handshake {
    fn of(route: &Forwarding) -> Self {
        let is_tls = route.protocol.is_tls();
        let server_name = route.host.as_ref().filter(|_| is_tls);
        Self {
            is_udp: route.udp,
            is_http2: route.protocol.is_http2(),
            is_tls,
            verifies: is_tls && !route.trust_any_certificate,
            server_name_hash: server_name.map(|name| xxh3_64(name.as_bytes())),
        }
    }
}

impl ConnectFailure {
    fn ejects(&self, route: &Forwarding) -> bool {
        self.is_in_force && self.handshake == Handshake::of(route)
    }
}

impl Reachability {
    pub fn is_ejected_anywhere(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    /// When the next trial is due. `None` if the instance is not ejected from this route.
    pub fn next_trial(&self, route: &Forwarding) -> Option<Instant> {
        if !self.is_ejected_anywhere() {
            return None;
        }
        let failures = self.failures.lock();
        let failure = failures.iter().find(|failure| failure.ejects(route))?;
        Some(failure.period.until)
    }

    /// Classifies a new attempt, and starts a trial if one is due.
    pub fn admit(&self, route: &Forwarding, now: Instant) -> Admission {
        if !self.is_ejected_anywhere() {
            return Admission::Normal;
        }
        self.edit(|failures| {
            // Drop old entries of other routes, since a removed route sends no trial that would end
            // its ejection.
            failures.retain(|failure| failure.ejects(route) || failure.period.is_recent(now));
            let failure = failures.iter_mut().find(|failure| failure.ejects(route));
            failure.map_or(Admission::Normal, |failure| failure.period.admit(now))
        })
    }

    /// Records a successful connect, which alone ends the ejection. If a good response were
    /// required, a client could keep the instance ejected by making its trials fail.
    pub fn record_success(&self, route: &Forwarding, admission: Admission) {
        // A connect that began before the ejection says nothing about recovery.
        if admission == Admission::Normal {
            return;
        }
        self.edit(|failures| {
            for failure in failures.iter_mut().filter(|failure| failure.ejects(route)) {
                failure.is_in_force = false;
            }
        });
    }

    /// Returns whether this failure starts an ejection period.
    pub fn record_failure(&self, route: &Forwarding, admission: Admission, now: Instant) -> bool {
        let handshake = Handshake::of(route);
        self.edit(|failures| {
            let is_ejected = failures.iter().any(|failure| failure.ejects(route));
            if is_ejected && admission != Admission::Trial {
                return false;
            }
            let position = failures.iter().position(|it| it.handshake == handshake);
            let last = position.map(|position| failures.swap_remove(position).period);
            failures.push(ConnectFailure {
                handshake,
                period: EjectionPeriod::after(last, now),
                is_in_force: true,
            });
            true
        })
    }

    pub fn clear(&self) {
        self.edit(|failures| {
            for failure in failures {
                failure.is_in_force = false;
            }
        });
    }

    /// Edits `failures` under the lock, and updates `is_ejected` to match.
    fn edit<T>(&self, edit: impl FnOnce(&mut Vec<ConnectFailure>) -> T) -> T {
        let mut failures = self.failures.lock();
        let result = edit(&mut failures);
        let is_ejected = failures.iter().any(|failure| failure.is_in_force);
        self.is_ejected.store(is_ejected, Relaxed);
        result
    }
}
