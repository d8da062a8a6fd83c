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

/// While all is well, a request only reads the two atomics.
#[derive(Debug, Default)]
pub struct Ejection {
    failures: AtomicU32,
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

    /// A good response head ends an ejection, since the body may be a stream that lasts for hours. But
    /// until a response has ended well, one failure ejects again. Returns what the request now counts as.
    pub fn note_response(&self, admission: Admission) -> Admission {
        if admission != Admission::Normal && self.is_ejected() {
            self.failures.store(FAILURES_TO_EJECT - 1, Relaxed);
            self.ejected.store(false, Relaxed);
        }
        Admission::Normal
    }

    /// Returns whether this begins a pause.
    pub fn record(&self, outcome: Outcome, admission: Admission, now: Instant) -> bool {
        let begins_pause = match (outcome, admission) {
            // A request sent before the ejection says nothing about recovery.
            (Outcome::Served, Admission::Normal) => {
                if self.failures.load(Relaxed) != 0 {
                    self.failures.store(0, Relaxed);
                }
                false
            }
            (Outcome::Served, _) => {
                self.clear();
                false
            }
            (_, Admission::Trial) if self.is_ejected() => true,
            _ => {
                let failures = self.failures.fetch_add(1, Relaxed).saturating_add(1);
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
        self.failures.store(0, Relaxed);
        self.ejected.store(false, Relaxed);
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
    fn a_trial_whose_body_breaks_ejects_again_for_longer() {
        let (ejection, mut now) = (Ejection::default(), Instant::now());
        request(&ejection, Outcome::Unreachable, now);
        now += FIRST_PAUSE;
        let trial = ejection.note_response(ejection.admit(now));
        assert!(!ejection.is_ejected());
        assert!(ejection.record(Outcome::Failed, trial, now));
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
