//! Passive ejection: an instance that fails is avoided for a while, then tried with one request.
//!
//! There are two causes. A failed connect does not depend on what a client asks for, so it may eject
//! a whole pool ([`reachability`]). A bad answer may be the request's fault, so it ejects only an
//! instance that does worse than its peers, and never more than half of them ([`outlier`]).

mod outlier;
mod reachability;

use std::time::{Duration, Instant};

use self::outlier::Outlier;
use self::reachability::Reachability;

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
    pub(super) reachability: Reachability,
    pub(super) outlier: Outlier,
}

impl Ejection {
    /// For either cause, on any route. [`Pool::ejects`](super::Pool::ejects) answers for one route.
    pub fn is_ejected(&self) -> bool {
        self.reachability.is_ejected_anywhere() || self.outlier.is_ejected()
    }

    /// Ejected, or spared only because its pool has no better instance or cannot lose another.
    pub(super) fn is_failing(&self) -> bool {
        self.is_ejected() || self.outlier.is_failing()
    }

    pub fn clear(&self) {
        self.reachability.clear();
        self.outlier.clear();
    }
}

/// The time until an ejected instance's next trial.
#[derive(Debug, Clone, Copy)]
struct Pause {
    length: Duration,
    until: Instant,
}

impl Pause {
    /// Twice as long as the last pause, if that was recent.
    fn after(last: Option<Self>, now: Instant) -> Self {
        let recent = last.filter(|last| last.is_recent(now));
        let length = recent.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last.length * 2));
        Self {
            length,
            until: now + length,
        }
    }

    fn is_recent(&self, now: Instant) -> bool {
        now < self.until + FORGIVEN_AFTER
    }

    fn admit(&mut self, now: Instant) -> Admission {
        if now < self.until {
            return Admission::LastResort;
        }
        self.until = now + TRIAL;
        Admission::Trial
    }
}

#[cfg(test)]
mod tests;
