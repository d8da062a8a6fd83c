//! When to ask for each allocation's checks. The endpoint neither blocks nor sends events.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use reqwest::StatusCode;
use tagway_config::Problem;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::checks::{Query, Report};
use super::client::Client;
use super::records::Allocation;
use crate::api::ApiError;

// Every replica polls for itself, so these budgets multiply by the number of replicas. They can be
// small, because any event about an allocation has it asked out of turn.

/// For an allocation with an instance that is new, or has begun to fail.
const EAGER: Rate = Rate {
    step: Duration::from_millis(200),
    per_second: 10,
};
/// For an allocation that has not passed for `EAGER_FOR`, or whose checks cannot be read.
const AILING: Rate = Rate {
    step: Duration::from_secs(1),
    per_second: 5,
};
const SETTLED: Rate = Rate {
    step: Duration::from_secs(1),
    per_second: 5,
};
const EAGER_FOR: Duration = Duration::from_secs(30);
const AT_ONCE: usize = 8;
/// A node that hangs cannot take every turn, and nor can all such nodes together.
const AT_ONCE_PER_NODE: usize = 2;
const AT_ONCE_AFTER_ERRORS: usize = AT_ONCE / 2;
const TIMEOUT: Duration = Duration::from_secs(2);
/// How many polls in a row fail before that is a problem.
const PATIENCE: u32 = 3;

/// Each allocation is asked every `step`, or less often if all together would pass `per_second`.
struct Rate {
    step: Duration,
    per_second: u32,
}

impl Rate {
    fn step_among(&self, allocations: usize) -> Duration {
        self.step
            .max(Duration::from_secs_f64(allocations as f64) / self.per_second)
    }
}

struct Target {
    query: Query,
    node: String,
    /// `None` while it is being asked, and once there is nothing more to ask.
    due: Option<Instant>,
    /// An answer to a question from before this is no use.
    not_before: Instant,
    unsettled_since: Option<Instant>,
}

pub(super) struct Polls {
    client: Arc<Client>,
    targets: HashMap<String, Target>,
    queue: BTreeSet<(Instant, String)>,
    eager: HashSet<String>,
    ailing: HashSet<String>,
    untried: HashSet<String>,
    /// How many polls in a row have failed, and the last one's error.
    errors: BTreeMap<String, (u32, ApiError)>,
    /// The node of each allocation that is being asked.
    asking: HashMap<String, String>,
    running: JoinSet<(String, Instant, Result<Report, ApiError>)>,
}

impl Polls {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            targets: HashMap::new(),
            queue: BTreeSet::new(),
            eager: HashSet::new(),
            ailing: HashSet::new(),
            untried: HashSet::new(),
            errors: BTreeMap::new(),
            asking: HashMap::new(),
            running: JoinSet::new(),
        }
    }

    /// Has `allocation` asked after `delay`, and eagerly from then on until it has settled.
    pub fn hurry(&mut self, allocation: &Allocation, query: Query, delay: Duration) {
        let (id, due) = (&allocation.id, Instant::now() + delay);
        let target = Target {
            query,
            node: allocation.node.clone(),
            due: None,
            not_before: due,
            unsettled_since: None,
        };
        self.unqueue(id);
        self.targets.insert(id.clone(), target);
        self.untried.insert(id.clone());
        if !self.asking.contains_key(id) {
            self.schedule(id, due);
        }
    }

    pub fn query(&self, id: &str) -> Option<&Query> {
        self.targets.get(id).map(|target| &target.query)
    }

    pub fn forget(&mut self, id: &str) {
        self.unqueue(id);
        self.targets.remove(id);
        self.eager.remove(id);
        self.ailing.remove(id);
        self.untried.remove(id);
        self.errors.remove(id);
    }

    /// Whether every allocation has been asked at least once, with success or not.
    pub fn has_tried_all(&self) -> bool {
        self.untried.is_empty()
    }

    /// The next answer, or `None` for a poll that failed. After an answer, call [`Self::again`].
    /// Safe to cancel.
    pub async fn next(&mut self) -> Option<(String, Arc<Report>)> {
        loop {
            let wake = self.start_due();
            tokio::select! {
                Some(Ok((id, asked, outcome))) = self.running.join_next() => return self.finish(id, asked, outcome),
                () = sleep_until(wake) => {}
            }
        }
    }

    /// Plans the next poll. An allocation is `settled` when all its instances pass.
    pub fn again(&mut self, id: &str, settled: bool) {
        let now = Instant::now();
        // An allocation that was hurried meanwhile has its next poll already.
        let Some(target) = self.targets.get_mut(id).filter(|one| one.due.is_none()) else {
            return;
        };
        self.eager.remove(id);
        self.ailing.remove(id);
        // Only the job of a disconnected allocation can be read, and an event tells of its return.
        if target.query.disconnected {
            return;
        }
        target.unsettled_since = (!settled).then(|| target.unsettled_since.unwrap_or(now));
        let step = match target.unsettled_since {
            Some(since) => self.unsettled_step(id, now - since < EAGER_FOR),
            // The jitter spreads out allocations that were first asked together.
            None => SETTLED
                .step_among(self.targets.len())
                .mul_f64(0.5 + fastrand::f64()),
        };
        self.schedule(id, now + step);
    }

    pub fn problem(&self) -> Option<Problem> {
        let (id, (_, error)) = self.errors.iter().find(|(_, (count, error))| {
            *count >= PATIENCE || error.has_status(StatusCode::FORBIDDEN)
        })?;
        let message = format!(
            "cannot read the checks of allocation {id}, so its instances keep their last health, \
             and new ones do not serve: {error}"
        );
        Some(Problem::new("nomad-checks", message))
    }

    /// Counts the allocation against the budget of the eager or of the ailing.
    fn unsettled_step(&mut self, id: &str, is_eager: bool) -> Duration {
        if is_eager {
            self.ailing.remove(id);
            self.eager.insert(id.to_owned());
            EAGER.step_among(self.eager.len())
        } else {
            self.eager.remove(id);
            self.ailing.insert(id.to_owned());
            AILING.step_among(self.ailing.len())
        }
    }

    /// Returns when to look again, unless an answer comes first.
    fn start_due(&mut self) -> Instant {
        let now = Instant::now();
        while let Some(id) = self.next_due(now) {
            self.unqueue(&id);
            let Some(target) = self.targets.get(&id) else {
                break;
            };
            self.asking.insert(id.clone(), target.node.clone());
            let (client, query) = (self.client.clone(), target.query.clone());
            self.running.spawn(async move {
                let read = Report::read(&client, &id, query);
                let outcome = client.within(TIMEOUT, read).await;
                (id, now, outcome)
            });
        }
        // Allocations that are due but have no turn yet are started when an answer comes.
        let later = self.queue.iter().find(|(due, _)| *due > now);
        later.map_or(now + EAGER_FOR, |(due, _)| *due)
    }

    fn next_due(&self, now: Instant) -> Option<String> {
        if self.asking.len() >= AT_ONCE {
            return None;
        }
        let retries = self
            .asking
            .keys()
            .filter(|id| self.errors.contains_key(*id))
            .count();
        let has_turn = |id: &&String| {
            let node = self.targets.get(*id).map(|target| &target.node);
            let on_node = self.asking.values().filter(|busy| Some(*busy) == node);
            on_node.count() < AT_ONCE_PER_NODE
                && (retries < AT_ONCE_AFTER_ERRORS || !self.errors.contains_key(*id))
        };
        let due = self.queue.iter().take_while(|(due, _)| *due <= now);
        due.map(|(_, id)| id).find(has_turn).cloned()
    }

    fn finish(
        &mut self,
        id: String,
        asked: Instant,
        outcome: Result<Report, ApiError>,
    ) -> Option<(String, Arc<Report>)> {
        self.asking.remove(&id);
        let target = self.targets.get_mut(&id)?;
        let not_before = target.not_before;
        if asked < not_before {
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
                    .map_or(1, |(count, _)| count.saturating_add(1));
                self.errors.insert(id.clone(), (count, error));
                let step = self.unsettled_step(&id, count < PATIENCE);
                self.schedule(&id, Instant::now() + step);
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
        let steps = [1, 50, 1000].map(|allocations| SETTLED.step_among(allocations).as_secs());
        assert_eq!(steps, [1, 10, 200]);
    }
}
