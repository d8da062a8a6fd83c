//! Passive health checking: an endpoint that fails is ejected for a while, and then gets one trial
//! request.
//!
//! There are two causes. A failed connect does not depend on the request, so it may eject a whole
//! pool ([`reachability`]). A bad response may be the request's fault, so it ejects only an
//! endpoint that does worse than its peers, and never more than half of them ([`outlier`]).

mod outlier;
mod reachability;

use std::time::{Duration, Instant};

use self::outlier::Outlier;
use self::reachability::Reachability;

const BASE_EJECTION_TIME: Duration = Duration::from_secs(1);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(30);
/// After this long without an ejection, the next one lasts `BASE_EJECTION_TIME` again.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(60);
/// How long other requests avoid the endpoint while its trial request is in flight.
const TRIAL_WINDOW: Duration = Duration::from_secs(2);

/// How an attempt went, for ejection and for rollouts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Served,
    /// A broken connection, a timeout or a 5xx. Ejection takes several in a row.
    Failed,
    /// A good head whose body was cut short. Ejection takes several with no complete response
    /// between them.
    BrokeOff,
    /// A failed connect, which ejects at once.
    Unreachable,
}

/// The endpoint's ejection state when an attempt began.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Normal,
    /// The ejection period is over, and this attempt tests whether the endpoint has recovered.
    Trial,
    /// The endpoint is ejected, but its pool had nothing better.
    LastResort,
}

/// One endpoint's ejection state, for both causes. For a healthy endpoint, a request only reads
/// atomics.
#[derive(Debug, Default)]
pub struct Ejection {
    pub(super) reachability: Reachability,
    pub(super) outlier: Outlier,
}

impl Ejection {
    /// Whether the endpoint is ejected for either cause, on any route.
    /// [`Pool::ejects`](super::Pool::ejects) gives the result for one route.
    pub fn is_ejected(&self) -> bool {
        self.reachability.is_ejected_anywhere() || self.outlier.is_ejected()
    }

    /// Whether the endpoint is ejected, or is spared only because its pool has no better endpoint
    /// or cannot lose another.
    pub(crate) fn is_failing(&self) -> bool {
        self.is_ejected() || self.outlier.is_failing()
    }

    pub fn clear(&self) {
        self.reachability.clear();
        self.outlier.clear();
    }
}

/// The time until an ejected instance's next trial.
#[derive(Debug, Clone, Copy)]
struct EjectionPeriod {
    length: Duration,
    until: Instant,
}

impl EjectionPeriod {
    /// The next period, which is twice as long as the last if that was recent.
    fn after(last: Option<Self>, now: Instant) -> Self {
        let recent = last.filter(|last| last.is_recent(now));
        let length = recent.map_or(BASE_EJECTION_TIME, |last| {
            MAX_EJECTION_TIME.min(last.length * 2)
        });
        Self {
            length,
            until: now + length,
        }
    }

    fn is_recent(&self, now: Instant) -> bool {
        now < self.until + BACKOFF_RESET_AFTER
    }

    fn admit(&mut self, now: Instant) -> Admission {
        if now < self.until {
            return Admission::LastResort;
        }
        self.until = now + TRIAL_WINDOW;
        Admission::Trial
    }
}

#[cfg(test)]
mod tests;
