//! Outlier detection: ejection for 5xx responses, timeouts, broken connections and broken bodies.
//!
//! A run of failures ejects an endpoint only if its peers do clearly better. So a bad URL, which
//! fails everywhere, does not empty the pool.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Admission, EjectionPeriod, Outcome};

const FAILURES_TO_EJECT: u32 = 5;
/// A run of failures is significant if a peer's failure rate would produce it with a lower
/// probability than this.
const SIGNIFICANCE_LEVEL: f64 = 1e-4;

/// One endpoint's recent results, and whether they have ejected it.
#[derive(Debug, Default)]
pub struct Outlier {
    /// Failures since the last good response head.
    failures: AtomicU32,
    /// Broken bodies since the last complete response.
    broken_bodies: AtomicU32,
    /// One bit for each of the last 32 responses, set for a failure. The lowest bit is the latest.
    history: AtomicU32,
    is_ejected: AtomicBool,
    period: Mutex<Option<EjectionPeriod>>,
}

impl Outlier {
    /// True until a request has succeeded again, or a trial has found its peers no better.
    pub fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    /// Whether the endpoint has failed often enough to be ejected, whatever its peers do.
    pub fn is_failing(&self) -> bool {
        self.failures.load(Relaxed) >= FAILURES_TO_EJECT
            || self.broken_bodies.load(Relaxed) >= FAILURES_TO_EJECT
    }

    /// When the next trial is due. `None` if the instance is not ejected.
    pub fn next_trial(&self) -> Option<Instant> {
        if !self.is_ejected() {
            return None;
        }
        self.period.lock().map(|period| period.until)
    }

    /// Classifies a new attempt, and starts a trial if one is due.
    pub fn admit(&self, now: Instant) -> Admission {
        if !self.is_ejected() {
            return Admission::Normal;
        }
        let mut period = self.period.lock();
        period
            .as_mut()
            .map_or(Admission::Normal, |it| it.admit(now))
    }

    /// Records a good response head. The head alone ends an ejection, since the body may be a
    /// stream that lasts for hours. But an endpoint that was ejected for broken bodies is ejected
    /// again by the next broken body.
    pub fn record_response_head(&self, admission: Admission) {
        reset(&self.failures);
        self.push_history(false);
        // A request sent before the ejection says nothing about recovery.
        if admission != Admission::Normal {
            self.is_ejected.store(false, Relaxed);
        }
    }

    pub fn record_success(&self, admission: Admission) {
        reset(&self.failures);
        reset(&self.broken_bodies);
        if admission != Admission::Normal {
            self.is_ejected.store(false, Relaxed);
        }
    }

    /// Returns whether this failure starts an ejection period. `peers` are the other endpoints that
    /// could have served the request.
    pub fn record_failure<'p>(
        &self,
        outcome: Outcome,
        admission: Admission,
        peers: impl Iterator<Item = &'p Self>,
        now: Instant,
    ) -> bool {
        let count = if outcome == Outcome::BrokeOff {
            // The response's head was already recorded as good, so overwrite that bit.
            self.history.fetch_or(1, Relaxed);
            &self.broken_bodies
        } else {
            self.push_history(true);
            &self.failures
        };
        let run = count.fetch_add(1, Relaxed).saturating_add(1);
        let is_trial = admission == Admission::Trial;
        if !is_trial && (run < FAILURES_TO_EJECT || self.is_ejected()) {
            return false;
        }
        if !may_eject(run.max(FAILURES_TO_EJECT), peers) {
            if is_trial {
                self.is_ejected.store(false, Relaxed);
            }
            return false;
        }
        let mut period = self.period.lock();
        let was_ejected = self.is_ejected.swap(true, Relaxed);
        let begins_period = is_trial || !was_ejected;
        if begins_period {
            *period = Some(EjectionPeriod::after(*period, now));
        }
        begins_period
    }

    pub fn clear(&self) {
        reset(&self.failures);
        reset(&self.broken_bodies);
        reset(&self.history);
        self.is_ejected.store(false, Relaxed);
    }

    /// Adds a result to the history. This writes nothing while the history is clean, since all
    /// cores share the cache line.
    fn push_history(&self, is_bad: bool) {
        let push = |old: u32| Some((old << 1) | u32::from(is_bad)).filter(|new| *new != old);
        let _ = self.history.fetch_update(Relaxed, Relaxed, push);
    }

    /// Whether this endpoint's last response was good, and it fails too seldom to produce `run`
    /// failures in a row by chance.
    fn does_better_than(&self, run: u32) -> bool {
        let history = self.history.load(Relaxed);
        let failure_rate = f64::from(history.count_ones()) / f64::from(u32::BITS);
        history & 1 == 0 && failure_rate.powf(f64::from(run)) < SIGNIFICANCE_LEVEL
    }
}

/// An instance with this run of failures is ejected if at least half of the peers in service do
/// better, and if at least half of the whole group stays in service. Peers that fail every request
/// are left out of the comparison, or a broken majority would keep itself in service.
fn may_eject<'p>(run: u32, peers: impl Iterator<Item = &'p Outlier>) -> bool {
    let mut ejected = 0;
    let mut in_service = 0;
    let mut compared = 0;
    let mut better = 0;
    for peer in peers {
        if peer.is_ejected() {
            ejected += 1;
            continue;
        }
        in_service += 1;
        if !peer.is_failing() {
            compared += 1;
            better += usize::from(peer.does_better_than(run));
        }
    }
    ejected < in_service && better > 0 && 2 * better >= compared
}

/// Sets `count` to zero. This avoids a needless write, since all cores share the cache line.
fn reset(count: &AtomicU32) {
    if count.load(Relaxed) != 0 {
        count.store(0, Relaxed);
    }
}
