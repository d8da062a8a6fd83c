//! Passive ejection: an instance that fails is avoided for a while, then tried with one request.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const FAILURES_TO_EJECT: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// After this long without an ejection, the pause starts from the first again.
const FORGIVEN_AFTER: Duration = Duration::from_secs(60);
/// How long others stay away while a trial request is out.
const TRIAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Served,
    /// A broken connection, a timeout or a 5xx. It takes several in a row to eject.
    Failed,
    /// A response that began well and did not end. It takes several, with no whole one between them.
    BrokeOff,
    /// A failed connect, which ejects at once.
    Unreachable,
}

/// The state of the instance when a request was sent to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Normal,
    Trial,
    /// Ejected, but its pool had nothing better.
    LastResort,
}

/// While all is well, a request only reads the atomics.
#[derive(Debug, Default)]
pub struct Ejection {
    /// Since the last response that began well.
    failures: AtomicU32,
    /// Since the last response that ended well.
    broken_bodies: AtomicU32,
    ejected: AtomicBool,
    pause: Mutex<Option<Pause>>,
}

#[derive(Debug, Clone, Copy)]
struct Pause {
    length: Duration,
    until: Instant,
}

impl Ejection {
    /// True until a request has succeeded again.
    pub fn is_ejected(&self) -> bool {
        self.ejected.load(Relaxed)
    }

    /// Ejected, and not due for a trial.
    pub fn is_avoided(&self, now: Instant) -> bool {
        self.is_ejected() && self.pause.lock().is_some_and(|pause| now < pause.until)
    }

    pub fn admit(&self, now: Instant) -> Admission {
        if !self.is_ejected() {
            return Admission::Normal;
        }
        match &mut *self.pause.lock() {
            Some(pause) if now >= pause.until => {
                pause.until = now + TRIAL;
                Admission::Trial
            }
            _ => Admission::LastResort,
        }
    }

    /// A good response head ends an ejection, since the body may be a stream that lasts for hours. But an
    /// instance that was ejected for broken bodies is ejected again by the next one. Returns what the
    /// request now counts as.
    pub fn note_response(&self, admission: Admission) -> Admission {
        reset(&self.failures);
        // A request sent before the ejection says nothing about recovery.
        if admission != Admission::Normal {
            self.ejected.store(false, Relaxed);
        }
        Admission::Normal
    }

    /// Returns whether this begins a pause.
    pub fn record(&self, outcome: Outcome, admission: Admission, now: Instant) -> bool {
        let begins_pause = match (outcome, admission) {
            // A request sent before the ejection says nothing about recovery.
            (Outcome::Served, Admission::Normal) => {
                reset(&self.failures);
                reset(&self.broken_bodies);
                false
            }
            (Outcome::Served, _) => {
                self.clear();
                false
            }
            (_, Admission::Trial) if self.is_ejected() => true,
            _ => {
                let count = if outcome == Outcome::BrokeOff {
                    &self.broken_bodies
                } else {
                    &self.failures
                };
                let failures = count.fetch_add(1, Relaxed).saturating_add(1);
                (outcome == Outcome::Unreachable || failures >= FAILURES_TO_EJECT)
                    && !self.ejected.swap(true, Relaxed)
            }
        };
        if begins_pause {
            let mut pause = self.pause.lock();
            let recent = pause.filter(|last| now < last.until + FORGIVEN_AFTER);
            let length = recent.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last.length * 2));
            *pause = Some(Pause {
                length,
                until: now + length,
            });
        }
        begins_pause
    }

    pub fn clear(&self) {
        reset(&self.failures);
        reset(&self.broken_bodies);
        self.ejected.store(false, Relaxed);
    }
}

/// Writes only if it must, since all cores share the cache line.
fn reset(count: &AtomicU32) {
    if count.load(Relaxed) != 0 {
        count.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn request(ejection: &Ejection, outcome: Outcome, now: Instant) {
        ejection.record(outcome, ejection.admit(now), now);
    }

    #[test]
    fn only_failures_in_a_row_eject() {
        let (ejection, now) = (Ejection::default(), Instant::now());
        (0..4).for_each(|_| request(&ejection, Outcome::Failed, now));
        request(&ejection, Outcome::Served, now);
        (0..4).for_each(|_| request(&ejection, Outcome::Failed, now));
        assert!(!ejection.is_ejected());
        request(&ejection, Outcome::Failed, now);
        assert!(ejection.is_avoided(now));
    }

    #[test]
    fn a_stream_that_has_begun_well_breaks_a_row_of_failures() {
        let (ejection, now) = (Ejection::default(), Instant::now());
        for _ in 0..10 {
            request(&ejection, Outcome::Failed, now);
            ejection.note_response(ejection.admit(now));
        }
        assert!(!ejection.is_ejected());
    }

    #[test]
    fn a_trial_whose_body_breaks_ejects_again_for_longer() {
        let (ejection, mut now) = (Ejection::default(), Instant::now());
        (0..5).for_each(|_| request(&ejection, Outcome::BrokeOff, now));
        now += FIRST_PAUSE;
        let trial = ejection.note_response(ejection.admit(now));
        assert!(!ejection.is_ejected());
        assert!(ejection.record(Outcome::BrokeOff, trial, now));
        assert!(ejection.is_avoided(now + FIRST_PAUSE));
    }

    #[test]
    fn the_pause_doubles_until_a_trial_succeeds() {
        let (ejection, mut now) = (Ejection::default(), Instant::now());
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            request(&ejection, Outcome::Unreachable, now);
            // Requests with no other choice do not lengthen it.
            request(&ejection, Outcome::Unreachable, now);
            now += Duration::from_secs(seconds);
            assert!(
                ejection.is_avoided(now - Duration::from_millis(1)) && !ejection.is_avoided(now)
            );
        }
        let trial = ejection.admit(now);
        assert!(ejection.is_avoided(now));
        ejection.record(Outcome::Served, trial, now);
        assert!(!ejection.is_ejected());
    }
}
