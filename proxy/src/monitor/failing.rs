//! Decides whether a pool is failing, and words the problem `service-failing`.
//!
//! The problem is raised at a high share of failures, and cleared only at a much lower one, so it
//! does not flap. This module reads no clock.

use std::collections::{BTreeMap, VecDeque};

use tagway_config::Problem;
use tagway_engine::telemetry::Cause;

use super::notice::Notice;
use super::window::{Second, WINDOW};

/// A pool is failing if it reaches any of these pairs of a number of failures and a percentage.
/// The smaller the share, the more failures it takes to rule out bad luck.
const THRESHOLDS: [(u64, u64); 3] = [(3, 50), (5, 25), (20, 10)];
/// A pool has recovered once its share has been below this percentage for `CALM_PERIOD`.
const RECOVERED_PERCENT: u64 = 5;
const CALM_PERIOD: Second = 3;
/// A recovery takes as many requests as would have had this many failures at the earlier share.
/// Fewer could have succeeded by luck.
const FAILURES_AVOIDED: u64 = 5;
/// A quiet pool is judged by this many requests, even if they are older than a window.
const MIN_REQUESTS: u64 = 5;
/// No request older than this counts.
const MAX_AGE: Second = 300;
/// The message keeps its percentage until the share has moved by this many points.
const PERCENT_STEP: u64 = 10;

/// One second of a pool's traffic.
#[derive(Default)]
pub struct Evidence {
    /// The requests that ended.
    pub requests: u64,
    /// Those of them that count against the pool.
    pub failures: Vec<(Cause, u64)>,
    /// Whether retries in other pools have hidden the failures from the clients.
    pub is_hidden: bool,
    /// Set if an instance hangs, to the number of requests that wait for such instances.
    pub hanging: Option<u64>,
}

/// One pool's latest requests, and the problem that they amount to.
#[derive(Default)]
pub struct Judge {
    requests: VecDeque<(Second, u64)>,
    failures: VecDeque<(Second, Cause, u64)>,
    /// The time until which the problem stays listed if no request follows.
    expires: Second,
    /// Outlasts a problem that has cleared, so that the gap between bursts can be learned.
    last_failure: Option<Second>,
    requests_since_failure: u64,
    /// The last second in which the pool had not recovered.
    last_unwell: Second,
    stated_percent: u64,
    pub notice: Option<Notice>,
}

/// The names for a problem's message.
pub struct Subject<'a> {
    pub service: &'a str,
    /// `shop/blue`, or `shop` for the requests that reached no pool.
    pub label: String,
    /// The one instance among several that has most of the failures.
    pub culprit: Option<&'a str>,
}

impl Judge {
    pub fn add<'a>(
        &mut self,
        now: Second,
        evidence: &Evidence,
        subject: impl FnOnce() -> Subject<'a>,
    ) {
        self.remember(now, evidence);
        let waiting = evidence.hanging.unwrap_or(0);
        let failed = waiting + self.failures.iter().map(|(.., count)| count).sum::<u64>();
        let total = (waiting + self.request_count()).max(failed);
        let percent = (100 * failed).checked_div(total).unwrap_or(0);

        let hangs = evidence.hanging.is_some();
        if hangs || (!self.has_recovered(percent, total) && now < self.expires) {
            self.last_unwell = now;
        }
        if self.notice.is_some() && now >= self.last_unwell + CALM_PERIOD {
            *self = Self {
                last_failure: self.last_failure,
                ..Self::default()
            };
        }
        let is_reached = |&(count, share): &(u64, u64)| failed >= count && percent >= share;
        let has_new_failure = !evidence.failures.is_empty();
        let is_failing = hangs || (has_new_failure && THRESHOLDS.iter().any(is_reached));
        let is_update = self.notice.is_some() && has_new_failure;
        if !is_failing && !is_update {
            return;
        }
        let has_moved = percent.abs_diff(self.stated_percent) >= PERCENT_STEP || percent == 100;
        if self.notice.is_none() || has_moved {
            self.stated_percent = percent.max(1);
        }
        let problem = self.problem(evidence, &subject());
        Notice::post(&mut self.notice, now, problem);
    }

    /// Whether the judge has nothing to remember.
    pub fn is_empty(&self) -> bool {
        self.last_failure.is_none() && self.notice.is_none()
    }

    /// Whether the share of failures among `total` requests is low, and not just by luck.
    fn has_recovered(&self, percent: u64, total: u64) -> bool {
        // A share of a few requests often comes out too high, so it counts as half at most.
        let needed = 100 * FAILURES_AVOIDED / self.stated_percent.clamp(RECOVERED_PERCENT, 50);
        let is_proven = total.max(self.requests_since_failure) >= needed;
        percent < RECOVERED_PERCENT && (is_proven || self.last_failure.is_none())
    }

    fn request_count(&self) -> u64 {
        self.requests.iter().map(|(_, count)| count).sum()
    }

    /// Adds one second, and forgets those that no longer count.
    fn remember(&mut self, now: Second, evidence: &Evidence) {
        self.last_failure.take_if(|second| now - *second >= MAX_AGE);
        if evidence.requests > 0 || !evidence.failures.is_empty() {
            // Where requests are far apart, the problem must last until the next one is due.
            let last_request = self.requests.back().map(|(second, _)| *second);
            let gap = now - last_request.or(self.last_failure).unwrap_or(now);
            self.expires = self.expires.max(now + (2 * gap).clamp(WINDOW, MAX_AGE));
        }
        if evidence.requests > 0 {
            self.requests.push_back((now, evidence.requests));
        }
        if evidence.failures.is_empty() {
            self.requests_since_failure += evidence.requests;
        } else {
            self.requests_since_failure = 0;
            self.last_failure = Some(now);
        }
        let failures = evidence.failures.iter();
        self.failures
            .extend(failures.map(|&(cause, count)| (now, cause, count)));

        // During a hang, the requests from before it would only understate the share.
        let max_age = if evidence.hanging.is_some() {
            WINDOW
        } else {
            MAX_AGE
        };
        let mut remaining = self.request_count();
        while let Some(&(second, count)) = self.requests.front() {
            remaining -= count;
            let age = now - second;
            if age < WINDOW || (age < max_age && remaining < MIN_REQUESTS) {
                break;
            }
            self.requests.pop_front();
        }
        let oldest = self.requests.front().map_or(now, |(second, _)| *second);
        self.failures.retain(|(second, ..)| *second >= oldest);
    }

    fn problem(&self, evidence: &Evidence, subject: &Subject<'_>) -> Problem {
        let mut causes = BTreeMap::<Cause, u64>::new();
        for (_, cause, count) in &self.failures {
            *causes.entry(*cause).or_default() += count;
        }
        let commonest = causes.into_iter().max_by_key(|(_, count)| *count);
        let waiting = evidence.hanging.unwrap_or(0);
        let cause = match commonest.filter(|(_, count)| *count >= waiting) {
            Some((cause @ Cause::ClientGaveUp, _)) => {
                format!("{cause}: requests hang until their clients give up")
            }
            Some((cause, _)) => cause.to_string(),
            None => "no response: requests hang, and have yet to reach their timeout".into(),
        };
        let (percent, label) = (self.stated_percent, &subject.label);
        let mut message = format!(
            "{percent}% of recent requests to {label} fail; the commonest cause is {cause}"
        );
        if let Some(instance) = subject.culprit {
            message += &format!("; most failures are on the instance {instance}");
        }
        if evidence.is_hidden {
            message += "; retries in other pools hide this from clients";
        }
        Problem::new("service-failing", message).in_service(subject.service)
    }
}
