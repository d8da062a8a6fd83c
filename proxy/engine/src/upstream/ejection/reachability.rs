//! Ejection for failed connects.
//!
//! It holds only for routes that connect in the same way. Otherwise a request to one route with a
//! wrong `proto=` or `host=` would eject the instance from all its other routes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use tagway_config::Forwarding;
use xxhash_rust::xxh3::xxh3_64;

use super::{Admission, Pause};

#[derive(Debug, Default)]
pub struct Reachability {
    /// Whether any of `failures` is in force, so that other endpoints take no lock.
    is_ejected: AtomicBool,
    failures: Mutex<Vec<ConnectFailure>>,
}

#[derive(Debug)]
struct ConnectFailure {
    handshake: Handshake,
    pause: Pause,
    /// False once a connect has succeeded. The entry stays, so that a relapse pauses for longer.
    is_in_force: bool,
}

/// The options of a route that decide whether a connect succeeds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Handshake {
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
        Some(failure.pause.until)
    }

    pub fn admit(&self, route: &Forwarding, now: Instant) -> Admission {
        if !self.is_ejected_anywhere() {
            return Admission::Normal;
        }
        self.edit(|failures| {
            // A route that has been removed would never end its ejection by a trial.
            failures.retain(|failure| failure.ejects(route) || failure.pause.is_recent(now));
            let failure = failures.iter_mut().find(|failure| failure.ejects(route));
            failure.map_or(Admission::Normal, |failure| failure.pause.admit(now))
        })
    }

    /// The connect alone ends the ejection. If that took a good answer, a client could keep the
    /// instance out by failing its trials.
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

    /// Returns whether this begins a pause.
    pub fn record_failure(&self, route: &Forwarding, admission: Admission, now: Instant) -> bool {
        let handshake = Handshake::of(route);
        self.edit(|failures| {
            let is_ejected = failures.iter().any(|failure| failure.ejects(route));
            if is_ejected && admission != Admission::Trial {
                return false;
            }
            let position = failures.iter().position(|it| it.handshake == handshake);
            let last = position.map(|position| failures.swap_remove(position).pause);
            failures.push(ConnectFailure {
                handshake,
                pause: Pause::after(last, now),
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

    fn edit<T>(&self, edit: impl FnOnce(&mut Vec<ConnectFailure>) -> T) -> T {
        let mut failures = self.failures.lock();
        let result = edit(&mut failures);
        let is_ejected = failures.iter().any(|failure| failure.is_in_force);
        self.is_ejected.store(is_ejected, Relaxed);
        result
    }
}
