//! Lists `source-lagging` while tagway is behind Nomad, or keeps up only by polling.
//!
//! The follower and each namespace's watch on Variables have a [`LagMonitor`]. They confirm it
//! after each good read, and it lists the problem when the confirmations stop.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tagway_config::Problem;
use tokio::time::{Instant, sleep};

use crate::feed::ProblemReporter;

/// How long tagway may go without confirming that its copy is current.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(4500);
/// How long a fault stays listed after its last sign. A stream or watch that hangs again shows
/// that only at the next change, so clearing the problem at once would make it flap.
const FAULT_DURATION: Duration = Duration::from_secs(10);
const REPEATED_FAULT_DURATION: Duration = Duration::from_secs(30);
/// A fault that returns within this time of being cleared stays listed for longer.
const REPEAT_WINDOW: Duration = Duration::from_secs(60);
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

/// Watches how current one copy of Nomad's data is.
pub(super) struct LagMonitor {
    problems: ProblemReporter,
    problem_key: String,
    /// The data that may be out of date, such as "Nomad's services".
    subject: String,
    state: Mutex<State>,
}

struct State {
    /// When the copy counts as out of date, unless it is confirmed before.
    overdue_at: Instant,
    /// The last failed read since the copy was confirmed.
    read_error: Option<String>,
    /// The latest fault of the stream or watch, which may have expired.
    fault: Option<StreamFault>,
}

struct StreamFault {
    cause: String,
    seen_at: Instant,
    listed_for: Duration,
}

impl StreamFault {
    fn is_listed(&self) -> bool {
        self.seen_at.elapsed() < self.listed_for
    }
}

impl LagMonitor {
    pub fn start(problems: ProblemReporter, problem_key: String, subject: String) -> Arc<Self> {
        let lag = Arc::new(Self {
            problems,
            problem_key,
            subject,
            state: Mutex::new(State {
                overdue_at: Instant::now() + CONFIRMATION_TIMEOUT,
                read_error: None,
                fault: None,
            }),
        });
        // A task of its own reviews the problem, since the reader may be stuck in a request.
        let weak = Arc::downgrade(&lag);
        tokio::spawn(async move {
            while let Some(lag) = weak.upgrade() {
                lag.update(|_| {});
                sleep(REVIEW_INTERVAL).await;
            }
        });
        lag
    }

    /// Records that a plain read has shown tagway's copy to be current, or has made it so.
    pub fn confirm(&self) {
        self.update(|state| {
            state.overdue_at = Instant::now() + CONFIRMATION_TIMEOUT;
            state.read_error = None;
        });
    }

    /// Lists the problem before `limit` has passed, unless the copy is confirmed by then.
    pub fn expect_confirmation_within(&self, limit: Duration) {
        let deadline = Instant::now() + limit.saturating_sub(REVIEW_INTERVAL);
        self.update(|state| state.overdue_at = state.overdue_at.min(deadline));
    }

    pub fn record_read_error(&self, error: String) {
        self.update(|state| state.read_error = Some(error));
    }

    /// Records that the stream or watch cannot be relied on, although plain reads work.
    pub fn record_fault(&self, cause: &str) {
        self.update(|state| {
            let listed_for = match &state.fault {
                Some(last) if last.is_listed() => last.listed_for,
                Some(last) if last.seen_at.elapsed() < last.listed_for + REPEAT_WINDOW => {
                    REPEATED_FAULT_DURATION
                }
                _ => FAULT_DURATION,
            };
            state.fault = Some(StreamFault {
                cause: cause.to_owned(),
                seen_at: Instant::now(),
                listed_for,
            });
        });
    }

    pub fn has_fault(&self) -> bool {
        let state = self.state.lock();
        state.fault.as_ref().is_some_and(StreamFault::is_listed)
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let subject = &self.subject;
        let message = if Instant::now() >= state.overdue_at {
            let cause = state.read_error.as_deref();
            let cause = cause.unwrap_or("Nomad is slow to answer");
            Some(format!("{subject} may be out of date: {cause}"))
        } else {
            let fault = state.fault.as_ref().filter(|fault| fault.is_listed());
            fault.map(|StreamFault { cause, .. }| {
                format!("{subject} are being polled, so changes arrive late: {cause}")
            })
        };
        let problem = message.map(|message| Problem::new("source-lagging", message));
        self.problems.set(&self.problem_key, problem);
    }
}
