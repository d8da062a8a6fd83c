//! Ejection for bad answers: 5xx, timeouts, broken connections and broken bodies.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Admission, Outcome, Pause};

const FAILURES_TO_EJECT: u32 = 5;
/// A run of failures stands out if a peer's failure rate would produce it less often than this.
const UNLIKELY: f64 = 1e-4;

#[derive(Debug, Default)]
pub struct Outlier {
    /// Since the last response that began well.
    failures: AtomicU32,
    /// Since the last response that ended well.
    broken_bodies: AtomicU32,
    /// One bit for each of the last 32 answers, set if it was bad. The lowest is the latest.
    history: AtomicU32,
    is_ejected: AtomicBool,
    pause: Mutex<Option<Pause>>,
}

impl Outlier {
    /// True until a request has succeeded again, or a trial has found its peers no better.
    pub fn is_ejected(&self) -> bool {
        self.is_ejected.load(Relaxed)
    }

    /// Whether it has failed often enough to be ejected, whatever its peers do.
    pub fn is_failing(&self) -> bool {
        self.failures.load(Relaxed) >= FAILURES_TO_EJECT
            || self.broken_bodies.load(Relaxed) >= FAILURES_TO_EJECT
    }

    /// When the next trial is due. `None` if the instance is not ejected.
    pub fn next_trial(&self) -> Option<Instant> {
        if !self.is_ejected() {
            return None;
        }
        self.pause.lock().map(|pause| pause.until)
    }

    pub fn admit(&self, now: Instant) -> Admission {
        if !self.is_ejected() {
            return Admission::Normal;
        }
        let mut pause = self.pause.lock();
        pause.as_mut().map_or(Admission::Normal, |it| it.admit(now))
    }

    /// A good response head ends an ejection, since the body may be a stream that lasts for hours. But an
    /// instance that was ejected for broken bodies is ejected again by the next one.
    pub fn note_response(&self, admission: Admission) {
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

    /// `peers` are the other instances that could have had the request. Returns whether this begins a pause.
    pub fn record_failure<'p>(
        &self,
        outcome: Outcome,
        admission: Admission,
        peers: impl Iterator<Item = &'p Self>,
        now: Instant,
    ) -> bool {
        let count = if outcome == Outcome::BrokeOff {
            // Its head has been entered as a good answer.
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
        let mut pause = self.pause.lock();
        let was_ejected = self.is_ejected.swap(true, Relaxed);
        let begins_pause = is_trial || !was_ejected;
        if begins_pause {
            *pause = Some(Pause::after(*pause, now));
        }
        begins_pause
    }

    pub fn clear(&self) {
        reset(&self.failures);
        reset(&self.broken_bodies);
        reset(&self.history);
        self.is_ejected.store(false, Relaxed);
    }

    /// Writes nothing while the history is clean, since all cores share the cache line.
    fn push_history(&self, is_bad: bool) {
        let push = |old: u32| Some((old << 1) | u32::from(is_bad)).filter(|new| *new != old);
        let _ = self.history.fetch_update(Relaxed, Relaxed, push);
    }

    /// Whether its last answer was good, and it fails too seldom to have a run of this length.
    fn does_better_than(&self, run: u32) -> bool {
        let history = self.history.load(Relaxed);
        let failure_rate = f64::from(history.count_ones()) / f64::from(u32::BITS);
        history & 1 == 0 && failure_rate.powf(f64::from(run)) < UNLIKELY
    }
}

/// An instance with this run of failures is ejected if at least half of the peers in service do
/// better, and if at least half of the whole group stays in service. Peers that fail every request
/// are left out of the comparison, or a broken majority would keep itself in service.
fn may_eject<'p>(run: u32, peers: impl Iterator<Item = &'p Outlier>) -> bool {
    let (mut ejected, mut in_service, mut compared, mut better) = (0, 0, 0, 0);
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

/// Writes only if it must, since all cores share the cache line.
fn reset(count: &AtomicU32) {
    if count.load(Relaxed) != 0 {
        count.store(0, Relaxed);
    }
}
