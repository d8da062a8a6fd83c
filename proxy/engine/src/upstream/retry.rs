//! Decides whether a failed attempt may be retried.
//!
//! [`Attempts`] is the history of one request, and limits its replays. [`RetryBudget`] is a token
//! bucket for a whole service, and prevents retry storms.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::Endpoint;

/// How often a request that may have reached an instance is sent again. The limit keeps a request
/// that crashes its instance from taking down the whole pool.
const MAX_REPLAYS: usize = 2;

/// The budget counts tokens, in hundredths of a retry.
const TOKENS_PER_RETRY: u64 = 100;
const TOKENS_PER_REQUEST: u64 = 20;
const TOKENS_PER_MILLISECOND: u64 = 1;
const MAX_TOKENS: u64 = 100 * TOKENS_PER_RETRY;

/// How far a failed attempt got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// No connection was made, so nothing was sent.
    Unreachable,
    /// The connection ended, and the request may have arrived.
    Broken { reused: bool },
}

/// The failed attempts of one request. Endpoints are identified by their incarnation.
#[derive(Debug, Default)]
pub struct Attempts {
    unreachable: Vec<u64>,
    broken: Vec<u64>,
    last: Option<LastFailure>,
    last_break: Option<Instant>,
}

/// The facts about the latest failure that decide whether its retry costs budget.
#[derive(Debug, Clone, Copy)]
struct LastFailure {
    /// A pooled connection broke, most likely because the instance closed it just as tagway wrote.
    stale: bool,
    /// The instance is ejected, or has failed as often as one that is.
    failing: bool,
}

impl Attempts {
    /// Records a failure, and returns whether another attempt is safe. `replayable` means that the
    /// body is still buffered, and that sending the request again can do no harm.
    pub(crate) fn record_failure(
        &mut self,
        endpoint: &Endpoint,
        failure: Delivery,
        replayable: bool,
        now: Instant,
    ) -> bool {
        self.last = Some(LastFailure {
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

    pub(super) fn could_not_reach(&self, endpoint: &Endpoint) -> bool {
        self.unreachable.contains(&endpoint.incarnation)
    }

    pub(super) fn broke_on(&self, endpoint: &Endpoint) -> bool {
        self.broken.contains(&endpoint.incarnation)
    }

    /// When a connection last broke. Older connections may be just as stale, on any instance.
    pub fn last_break(&self) -> Option<Instant> {
        self.last_break
    }

    /// Whether the budget allows a retry on `next`. If the retry has a cost, this pays it.
    pub fn may_retry_on(&self, next: &Endpoint, budget: &RetryBudget, now: Instant) -> bool {
        let Some(last) = self.last else {
            return true;
        };
        // The first stale connection is a normal race, and no sign of overload.
        if last.stale && self.broken.len() == 1 {
            return true;
        }
        // A move from a failing endpoint to a healthy one adds no load, so it is free. However much
        // of a pool has just died, the budget then fails no request.
        if last.failing && !next.ejection.is_failing() {
            return true;
        }
        budget.spend(now)
    }
}

/// One service's allowance of retries: a fifth of its requests, plus ten a second.
#[derive(Debug, Default)]
pub struct RetryBudget {
    /// The tokens missing from a full bucket. While this is zero, requests only read it.
    spent: AtomicU64,
    last_spent: Mutex<Option<Instant>>,
}

impl RetryBudget {
    /// Adds the tokens that one request earns. Call this for each request's first attempt.
    pub fn record_request(&self) {
        self.earn(TOKENS_PER_REQUEST);
    }

    fn earn(&self, amount: u64) {
        let repay = |spent: u64| (spent > 0).then(|| spent.saturating_sub(amount));
        let _ = self.spent.fetch_update(Relaxed, Relaxed, repay);
    }

    /// Takes the tokens for one retry. Returns false if too few are left.
    fn spend(&self, now: Instant) -> bool {
        let mut last = self.last_spent.lock();
        let elapsed = now
            .saturating_duration_since(*last.get_or_insert(now))
            .as_millis() as u64;
        if elapsed > 0 {
            *last = Some(now);
            self.earn(elapsed * TOKENS_PER_MILLISECOND);
        }
        let charge =
            |spent: u64| Some(spent + TOKENS_PER_RETRY).filter(|spent| *spent <= MAX_TOKENS);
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
        assert!(Attempts::default().record_failure(
            &endpoint,
            Delivery::Unreachable,
            false,
            Instant::now()
        ));
        assert!(!Attempts::default().record_failure(&endpoint, broken, false, Instant::now()));
        let mut attempts = Attempts::default();
        assert_eq!(
            [(); 3].map(|()| attempts.record_failure(&endpoint, broken, true, Instant::now())),
            [true, true, false]
        );
    }

    #[test]
    fn a_replay_never_takes_a_pooled_connection() {
        let mut attempts = Attempts::default();
        attempts.record_failure(
            &Endpoint::sample(0),
            Delivery::Unreachable,
            true,
            Instant::now(),
        );
        assert!(attempts.last_break().is_none());
        attempts.record_failure(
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
        attempts.record_failure(&dead(0, now), Delivery::Unreachable, false, Instant::now());
        let allowed = |next: &Endpoint, now| {
            (0..1000)
                .filter(|_| attempts.may_retry_on(next, &budget, now))
                .count()
        };
        let (dead, live) = (dead(1, now), Endpoint::sample(2));
        assert_eq!(allowed(&dead, now), 100);
        assert_eq!(allowed(&live, now), 1000);
        assert_eq!(allowed(&dead, now + Duration::from_secs(1)), 10);
        (0..100).for_each(|_| budget.record_request());
        assert_eq!(allowed(&dead, now + Duration::from_secs(1)), 20);
    }
}
