//! Schedules the polls of each allocation's checks, since that endpoint neither blocks nor sends
//! events.
//!
//! New and failing allocations are polled more often than passing ones. Each class has a budget of
//! requests per second, so a large cluster stretches the intervals.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use reqwest::StatusCode;
use tagway_config::Problem;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::checks::{CheckQuery, CheckReport};
use super::client::Client;
use super::records::Allocation;
use crate::api::ApiError;

// Every replica polls for itself, so these budgets multiply by the number of replicas. They can be
// small, because any event about an allocation has it polled at once.

/// For an allocation with an instance that is new, or has begun to fail.
const FAST_RATE: PollRate = PollRate {
    interval: Duration::from_millis(200),
    per_second: 10,
};
/// For an allocation that has not passed for [`FAST_POLL_PERIOD`], or whose checks cannot be read.
const FAILING_RATE: PollRate = PollRate {
    interval: Duration::from_secs(1),
    per_second: 5,
};
/// For an allocation whose instances all pass.
const PASSING_RATE: PollRate = PollRate {
    interval: Duration::from_secs(1),
    per_second: 5,
};
const FAST_POLL_PERIOD: Duration = Duration::from_secs(30);
const MAX_CONCURRENT: usize = 8;
/// A node that hangs cannot take every slot, and nor can all such nodes together.
const MAX_CONCURRENT_PER_NODE: usize = 2;
const MAX_CONCURRENT_RETRIES: usize = MAX_CONCURRENT / 2;
const POLL_TIMEOUT: Duration = Duration::from_secs(2);
/// How many polls in a row fail before that is a problem.
const FAILURES_BEFORE_PROBLEM: u32 = 3;

/// Each allocation is polled every `interval`, or less often if all together would pass
/// `per_second`.
struct PollRate {
    interval: Duration,
    per_second: u32,
}

impl PollRate {
    fn interval_among(&self, allocations: usize) -> Duration {
        self.interval
            .max(Duration::from_secs_f64(allocations as f64) / self.per_second)
    }
}

/// An allocation whose checks are polled.
struct PollTarget {
    query: CheckQuery,
    node: String,
    /// When the next poll is due. `None` during a poll, and when no more are needed.
    due: Option<Instant>,
    /// A poll that began before this time is discarded.
    not_before: Instant,
    failing_since: Option<Instant>,
}

/// The result of a poll of the allocation `id`.
struct FinishedPoll {
    id: String,
    started_at: Instant,
    outcome: Result<CheckReport, ApiError>,
}

/// How many polls of an allocation have failed in a row, and the last one's error.
struct PollFailure {
    count: u32,
    error: ApiError,
}

/// The queue of polls, and those under way. Every collection is keyed by allocation id.
pub(super) struct CheckPoller {
    client: Arc<Client>,
    targets: HashMap<String, PollTarget>,
    queue: BTreeSet<(Instant, String)>,
    fast: HashSet<String>,
    failing: HashSet<String>,
    untried: HashSet<String>,
    errors: BTreeMap<String, PollFailure>,
    /// The node of each allocation that is being polled.
    in_flight: HashMap<String, String>,
    running: JoinSet<FinishedPoll>,
}

impl CheckPoller {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            targets: HashMap::new(),
            queue: BTreeSet::new(),
            fast: HashSet::new(),
            failing: HashSet::new(),
            untried: HashSet::new(),
            errors: BTreeMap::new(),
            in_flight: HashMap::new(),
            running: JoinSet::new(),
        }
    }

    /// Has `allocation` polled after `delay`, and at the fast rate from then on until it passes.
    pub fn poll_soon(&mut self, allocation: &Allocation, query: CheckQuery, delay: Duration) {
        let (id, due) = (&allocation.id, Instant::now() + delay);
        let target = PollTarget {
            query,
            node: allocation.node.clone(),
            due: None,
            not_before: due,
            failing_since: None,
        };
        self.unqueue(id);
        self.targets.insert(id.clone(), target);
        self.untried.insert(id.clone());
        if !self.in_flight.contains_key(id) {
            self.schedule(id, due);
        }
    }

    pub fn query(&self, id: &str) -> Option<&CheckQuery> {
        self.targets.get(id).map(|target| &target.query)
    }

    pub fn forget(&mut self, id: &str) {
        self.unqueue(id);
        self.targets.remove(id);
        self.fast.remove(id);
        self.failing.remove(id);
        self.untried.remove(id);
        self.errors.remove(id);
    }

    /// Whether every allocation has been polled at least once, with success or not.
    pub fn has_tried_all(&self) -> bool {
        self.untried.is_empty()
    }

    /// The next report, or `None` for a poll that failed. After a report, call
    /// [`Self::schedule_next`]. Safe to cancel.
    pub async fn next(&mut self) -> Option<(String, Arc<CheckReport>)> {
        loop {
            let wake = self.start_due();
            tokio::select! {
                Some(Ok(poll)) = self.running.join_next() => return self.finish(poll),
                () = sleep_until(wake) => {}
            }
        }
    }

    /// Schedules the next poll. `all_pass` says whether all the allocation's instances pass.
    pub fn schedule_next(&mut self, id: &str, all_pass: bool) {
        let now = Instant::now();
        // If `poll_soon` was called meanwhile, the next poll is scheduled already.
        let Some(target) = self.targets.get_mut(id).filter(|one| one.due.is_none()) else {
            return;
        };
        self.fast.remove(id);
        self.failing.remove(id);
        // Only the job of a disconnected allocation can be read, and an event tells of its return.
        if target.query.disconnected {
            return;
        }
        target.failing_since = if all_pass {
            None
        } else {
            target.failing_since.or(Some(now))
        };
        let interval = match target.failing_since {
            Some(since) => self.interval_while_failing(id, now - since < FAST_POLL_PERIOD),
            // The jitter spreads out allocations that were first polled together.
            None => PASSING_RATE
                .interval_among(self.targets.len())
                .mul_f64(0.5 + fastrand::f64()),
        };
        self.schedule(id, now + interval);
    }

    pub fn problem(&self) -> Option<Problem> {
        let is_problem = |failure: &PollFailure| {
            failure.count >= FAILURES_BEFORE_PROBLEM
                || failure.error.has_status(StatusCode::FORBIDDEN)
        };
        let (id, PollFailure { error, .. }) = self
            .errors
            .iter()
            .find(|(_, failure)| is_problem(failure))?;
        let message = format!(
            "cannot read the checks of allocation {id}, so its instances keep their last health, \
             and new ones do not serve: {error}"
        );
        Some(Problem::new("nomad-checks", message))
    }

    /// Counts the allocation against the fast or the failing budget, and returns its interval
    /// there.
    fn interval_while_failing(&mut self, id: &str, is_fast: bool) -> Duration {
        if is_fast {
            self.failing.remove(id);
            self.fast.insert(id.to_owned());
            FAST_RATE.interval_among(self.fast.len())
        } else {
            self.fast.remove(id);
            self.failing.insert(id.to_owned());
            FAILING_RATE.interval_among(self.failing.len())
        }
    }

    /// Starts the polls that are due. Returns when to look again, unless a poll ends first.
    fn start_due(&mut self) -> Instant {
        let now = Instant::now();
        while let Some(id) = self.next_due(now) {
            self.unqueue(&id);
            let Some(target) = self.targets.get(&id) else {
                break;
            };
            self.in_flight.insert(id.clone(), target.node.clone());
            let (client, query) = (self.client.clone(), target.query.clone());
            self.running.spawn(async move {
                let read = CheckReport::read(&client, &id, query);
                let outcome = client.within(POLL_TIMEOUT, read).await;
                FinishedPoll {
                    id,
                    started_at: now,
                    outcome,
                }
            });
        }
        // Allocations that are due but have no slot yet are started when a poll ends.
        let later = self.queue.iter().find(|(due, _)| *due > now);
        later.map_or(now + FAST_POLL_PERIOD, |(due, _)| *due)
    }

    fn next_due(&self, now: Instant) -> Option<String> {
        if self.in_flight.len() >= MAX_CONCURRENT {
            return None;
        }
        let retries = self
            .in_flight
            .keys()
            .filter(|id| self.errors.contains_key(*id))
            .count();
        let may_start = |id: &&String| {
            let node = self.targets.get(*id).map(|target| &target.node);
            let on_node = self.in_flight.values().filter(|busy| Some(*busy) == node);
            on_node.count() < MAX_CONCURRENT_PER_NODE
                && (retries < MAX_CONCURRENT_RETRIES || !self.errors.contains_key(*id))
        };
        let due = self.queue.iter().take_while(|(due, _)| *due <= now);
        due.map(|(_, id)| id).find(may_start).cloned()
    }

    fn finish(&mut self, poll: FinishedPoll) -> Option<(String, Arc<CheckReport>)> {
        let FinishedPoll {
            id,
            started_at,
            outcome,
        } = poll;
        self.in_flight.remove(&id);
        let target = self.targets.get_mut(&id)?;
        let not_before = target.not_before;
        if started_at < not_before {
            self.schedule(&id, not_before);
            return None;
        }
        self.untried.remove(&id);
        match outcome {
            Ok(report) => {
                let report = Arc::new(report);
                target.query.needs_tasks = false;
                target.query.previous = Some(report.clone());
                self.errors.remove(&id);
                Some((id, report))
            }
            Err(error) => {
                let count = self
                    .errors
                    .get(&id)
                    .map_or(1, |last| last.count.saturating_add(1));
                self.errors.insert(id.clone(), PollFailure { count, error });
                let interval = self.interval_while_failing(&id, count < FAILURES_BEFORE_PROBLEM);
                self.schedule(&id, Instant::now() + interval);
                None
            }
        }
    }

    fn schedule(&mut self, id: &str, due: Instant) {
        self.unqueue(id);
        if let Some(target) = self.targets.get_mut(id) {
            target.due = Some(due);
            self.queue.insert((due, id.to_owned()));
        }
    }

    fn unqueue(&mut self, id: &str) {
        if let Some(due) = self
            .targets
            .get_mut(id)
            .and_then(|target| target.due.take())
        {
            self.queue.remove(&(due, id.to_owned()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_allocations_stretch_the_step_to_keep_the_budget() {
        let intervals =
            [1, 50, 1000].map(|allocations| PASSING_RATE.interval_among(allocations).as_secs());
        assert_eq!(intervals, [1, 10, 200]);
    }
}
