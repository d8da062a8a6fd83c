//! Decides whether an instance hangs: it accepts requests, and answers none.
//!
//! A hang produces no error until tagway's timeout, and none at all if the clients give up first.
//! Long polls look much the same, so a service's own slow answers say how long it may be silent.

use tagway_engine::telemetry::{Cause, Reading};

use super::window::{Second, WINDOW};

/// An instance hangs once it has been silent for this long after the first request got stuck.
const MIN_SILENCE: Second = 5;
/// Requests must have got stuck in this many different seconds. A batch of slow requests that
/// began together is no hang, unless their URL was answered promptly just before.
const MIN_STUCK_SECONDS: u32 = 4;
const MIN_STUCK_REQUESTS: u64 = 3;
/// How long a slow answer is remembered.
const SLOW_ANSWER_MEMORY: Second = 600;

/// The longest wait that one service has lately ended with a good response.
#[derive(Default)]
pub struct SlowestAnswer {
    longest_wait: Second,
    expires: Second,
}

impl SlowestAnswer {
    fn learn(&mut self, now: Second, wait: Second) {
        if !self.is_known(now) {
            self.longest_wait = 0;
        }
        // A much shorter wait does not prolong the memory of a long one.
        if wait > 0 && 2 * wait >= self.longest_wait {
            self.longest_wait = self.longest_wait.max(wait);
            self.expires = now + SLOW_ANSWER_MEMORY;
        }
    }

    /// Whether the service has lately given a slow answer.
    pub fn is_known(&self, now: Second) -> bool {
        now < self.expires
    }

    fn allowed_silence(&self, now: Second) -> Second {
        if self.is_known(now) {
            MIN_SILENCE.max(self.longest_wait * 3 / 2)
        } else {
            MIN_SILENCE
        }
    }
}

/// The requests that have got stuck at one instance since its last answer.
#[derive(Default)]
pub struct Silence {
    /// The first and the latest second in which a request got stuck. `None` if none has.
    span: Option<(Second, Second)>,
    stuck_seconds: u32,
    /// The requests that are still waiting.
    pub overdue: u64,
    /// The requests whose clients have given up.
    abandoned: u64,
    /// The requests that became overdue on a URL which the instance had just answered promptly.
    stalled: u64,
    pub is_hang: bool,
}

impl Silence {
    pub fn add(&mut self, now: Second, reading: &Reading, slowest_answer: &mut SlowestAnswer) {
        // The backlog that an instance answers as it recovers does not show what is normal.
        if !self.is_hang {
            slowest_answer.learn(now, reading.longest_wait.as_secs());
        }
        let is_stale = self.span.is_some_and(|(_, last)| now - last >= WINDOW);
        if reading.has_answered || (is_stale && reading.overdue == 0) {
            *self = Self::default();
        }
        if reading.has_answered {
            return;
        }
        let mut errors = reading.errors.iter();
        let gave_up = errors.find(|(cause, _)| *cause == Cause::ClientGaveUp);
        self.abandoned += gave_up.map_or(0, |(_, count)| *count);
        self.stalled += u64::from(reading.newly_stalled);
        self.overdue = reading.overdue.into();
        if gave_up.is_some() || reading.newly_overdue > 0 {
            self.span = Some((self.span.map_or(now, |(first, _)| first), now));
            self.stuck_seconds += 1;
        }
        let length = self.span.map_or(0, |(first, _)| now - first);
        self.is_hang = length >= slowest_answer.allowed_silence(now)
            && (self.stuck_seconds >= MIN_STUCK_SECONDS || self.stalled >= MIN_STUCK_REQUESTS)
            && self.overdue + self.abandoned >= MIN_STUCK_REQUESTS;
    }

    pub fn is_empty(&self) -> bool {
        self.span.is_none()
    }
}
