//! Whether a failed attempt may be made again.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::Endpoint;

/// A request that crashes its instance must not take the whole pool with it.
const MAX_REPLAYS: usize = 2;

/// The budget counts in hundredths of a retry.
const RETRY: u64 = 100;
const EARNED_BY_A_REQUEST: u64 = 20;
const EARNED_IN_A_MILLISECOND: u64 = 1;
const MOST_SAVED: u64 = 100 * RETRY;

/// How far a failed attempt got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// No connection was made, so nothing was sent.
    Unreachable,
    /// The connection ended, and the request may have arrived.
    Broken { reused: bool },
}

/// What one request has tried so far. Endpoints are known by their incarnation.
#[derive(Debug, Default)]
pub struct Attempts {
    unreachable: Vec<u64>,
    broken: Vec<u64>,
    last: Option<Failed>,
    last_break: Option<Instant>,
}

#[derive(Debug, Clone, Copy)]
struct Failed {
    /// A kept connection broke, most likely because the instance closed it just as we wrote.
    stale: bool,
    /// The instance is ejected, or has failed as often as one that is.
    failing: bool,
}

impl Attempts {
    /// Notes a failure, and says whether another attempt is safe. `replayable` means that the method
    /// is idempotent, the body is still at hand and no reply has begun.
    pub(crate) fn failed(
        &mut self,
        endpoint: &Endpoint,
        failure: Delivery,
        replayable: bool,
        now: Instant,
    ) -> bool {
        self.last = Some(Failed {
            stale: failure == Delivery::Broken { reused: true },
            failing: endpoint.ejection.is_failing(),
        });
        if failure == Delivery::Unreachable {
            self.unreachable.push(endpoint.incarnation);
            return true;
        }
        self.broken.push(endpoint.incarnation);
        self.last_break = Some(now);
        replayable && self.broken.len() <= MAX_REPLAYS
    }

    pub fn is_retry(&self) -> bool {
        self.last.is_some()
    }

    pub(super) fn rules_out(&self, endpoint: &Endpoint) -> bool {
        self.unreachable.contains(&endpoint.incarnation)
    }

    pub(super) fn broke_on(&self, endpoint: &Endpoint) -> bool {
        self.broken.contains(&endpoint.incarnation)
    }

    /// When a connection last broke. Others from before then may be just as stale, on any instance.
    pub fn last_break(&self) -> Option<Instant> {
        self.last_break
    }

    /// Moving from a dead instance to a live one is no storm, so it is free: however much of a pool
    /// has just died, the budget fails no request.
    pub fn may_go_to(&self, next: &Endpoint, budget: &RetryBudget, now: Instant) -> bool {
        match self.last {
            None => {}
            Some(Failed { stale: true, .. }) if self.broken.len() == 1 => {}
            Some(Failed { failing: true, .. }) if !next.ejection.is_failing() => {}
            Some(_) => return budget.spend(now),
        }
        true
    }
}

/// One service's allowance: a fifth of its requests, plus ten a second.
#[derive(Debug, Default)]
pub struct RetryBudget {
    /// Counted down from full, so that a quiet budget is only ever read.
    spent: AtomicU64,
    last_spent: Mutex<Option<Instant>>,
}

impl RetryBudget {
    /// Call for each request's first attempt.
    pub fn note_request(&self) {
        self.earn(EARNED_BY_A_REQUEST);
    }

    fn earn(&self, amount: u64) {
        let repay = |spent: u64| (spent > 0).then(|| spent.saturating_sub(amount));
        let _ = self.spent.fetch_update(Relaxed, Relaxed, repay);
    }

    fn spend(&self, now: Instant) -> bool {
        let mut last = self.last_spent.lock();
        let elapsed = now
            .saturating_duration_since(*last.get_or_insert(now))
            .as_millis() as u64;
        if elapsed > 0 {
            *last = Some(now);
            self.earn(elapsed * EARNED_IN_A_MILLISECOND);
        }
        let charge = |spent: u64| Some(spent + RETRY).filter(|spent| *spent <= MOST_SAVED);
        self.spent.fetch_update(Relaxed, Relaxed, charge).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tagway_config::Forwarding;

    use super::*;
    use crate::upstream::ejection::Admission;

    fn dead(id: usize, now: Instant) -> std::sync::Arc<Endpoint> {
        let endpoint = Endpoint::sample(id);
        let reachability = &endpoint.ejection.reachability;
        reachability.record_failure(&Forwarding::default(), Admission::Normal, now);
        endpoint
    }

    #[test]
    fn a_request_that_may_have_arrived_is_replayed_only_if_that_is_safe() {
        let (endpoint, broken) = (Endpoint::sample(0), Delivery::Broken { reused: true });
        assert!(Attempts::default().failed(
            &endpoint,
            Delivery::Unreachable,
            false,
            Instant::now()
        ));
        assert!(!Attempts::default().failed(&endpoint, broken, false, Instant::now()));
        let mut attempts = Attempts::default();
        assert_eq!(
            [(); 3].map(|()| attempts.failed(&endpoint, broken, true, Instant::now())),
            [true, true, false]
        );
    }

    #[test]
    fn a_replay_never_takes_a_kept_connection() {
        let mut attempts = Attempts::default();
        attempts.failed(
            &Endpoint::sample(0),
            Delivery::Unreachable,
            true,
            Instant::now(),
        );
        assert!(attempts.last_break().is_none());
        attempts.failed(
            &Endpoint::sample(1),
            Delivery::Broken { reused: true },
            true,
            Instant::now(),
        );
        assert!(attempts.last_break().is_some());
    }

    #[test]
    fn the_budget_stops_a_storm_but_not_a_move_to_a_live_instance() {
        let (budget, now) = (RetryBudget::default(), Instant::now());
        let mut attempts = Attempts::default();
        attempts.failed(&dead(0, now), Delivery::Unreachable, false, Instant::now());
        let allowed = |next: &Endpoint, now| {
            (0..1000)
                .filter(|_| attempts.may_go_to(next, &budget, now))
                .count()
        };
        let (dead, live) = (dead(1, now), Endpoint::sample(2));
        assert_eq!(allowed(&dead, now), 100);
        assert_eq!(allowed(&live, now), 1000);
        assert_eq!(allowed(&dead, now + Duration::from_secs(1)), 10);
        (0..100).for_each(|_| budget.note_request());
        assert_eq!(allowed(&dead, now + Duration::from_secs(1)), 20);
    }
}
