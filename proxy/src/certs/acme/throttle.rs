//! How long a whole CA is left alone after it has refused requests.
//!
//! A 429 does not say whether its limit is the host's, the domain's or the account's. So the first
//! one holds back only its host, and the next host's order tests the limit. Each further refusal
//! pauses all orders for longer. All replicas share the record.

use std::time::Instant;

use instant_acme::Error;
use serde::{Deserialize, Serialize};
use tagway_discovery::Record;

use super::authority::AccountFailure;
use super::client::{Throttled, end_of_wait};
use super::format_time;

/// The pause after the second refusal in a row, in seconds. It doubles with each further one.
const INITIAL_PAUSE: i64 = 60;
/// Bounds how long hosts with limits of their own can delay the others.
const MAX_PAUSE: i64 = 15 * 60;
/// How long a limit is taken to last if the CA does not say.
const ASSUMED_LIMIT: i64 = 3600;

/// A CA's record in the shared store. The field names are the stored format, and times are Unix times.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Throttle {
    /// No request goes to the CA before this time.
    pub paused_until: i64,
    /// The last refusal.
    cause: String,
    /// The number of refusals since the last successful order, each within the limit of the one before.
    refusals: u32,
    limit_ends: i64,
    /// No renewal information is asked for before this time.
    pub renewal_info_at: i64,
}

impl Record for Throttle {
    const FORMAT: u32 = 1;
}

impl Throttle {
    pub fn is_paused(&self, now: i64) -> bool {
        now < self.paused_until
    }

    /// Says until when and why, during a pause.
    pub fn describe_pause(&self, now: i64) -> Option<String> {
        let (until, cause) = (format_time(self.paused_until), &self.cause);
        let message = || format!("all orders wait until {until}: {cause}");
        self.is_paused(now).then(message)
    }

    /// Whether the last order met a limit that may still apply.
    pub fn is_limited(&self, now: i64) -> bool {
        self.refusals > 0 && now < self.limit_ends
    }

    pub fn note_success(&mut self) {
        self.refusals = 0;
    }

    /// Takes in why a request failed. Returns the time before which the CA does not want it again.
    pub fn note_failure(&mut self, failure: &anyhow::Error, now: i64) -> Option<i64> {
        // The CA wanted the order polled later than tagway waits for one.
        if let Some(Error::Timeout(Some(poll_at))) = failure.downcast_ref() {
            let wait = poll_at.saturating_duration_since(Instant::now());
            return Some(end_of_wait(wait.as_secs() + 1));
        }
        let throttled = Throttled::behind(failure)?;
        let affects_all = throttled.affects_all || failure.is::<AccountFailure>();
        self.count_refusal(throttled.until, affects_all, now);
        self.cause = throttled.to_string();
        throttled.until
    }

    fn count_refusal(&mut self, until: Option<i64>, affects_all: bool, now: i64) {
        let earlier = if self.is_limited(now) {
            self.refusals
        } else {
            0
        };
        self.refusals = earlier.saturating_add(1);
        self.limit_ends = until.unwrap_or(now + ASSUMED_LIMIT);
        if affects_all && until.is_some() {
            self.paused_until = self.limit_ends;
        } else if earlier > 0 {
            let pause = (INITIAL_PAUSE << (earlier - 1).min(16)).min(MAX_PAUSE);
            self.paused_until = self.limit_ends.min(now + pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_in_a_row_pause_all_hosts_for_longer_and_longer() {
        let mut throttle = Throttle::default();
        let pauses = [(); 40].map(|()| {
            throttle.count_refusal(Some(12_120), false, 0);
            throttle.paused_until
        });
        assert_eq!(pauses[..4], [0, 60, 120, 240]);
        assert_eq!(pauses[39], MAX_PAUSE);

        throttle.count_refusal(Some(1030), false, 1000);
        assert_eq!(throttle.paused_until, 1030, "no pause outlasts its limit");
    }

    #[test]
    fn a_success_or_the_end_of_the_limit_starts_the_count_afresh() {
        let mut throttle = Throttle::default();
        throttle.count_refusal(Some(100), false, 0);
        throttle.count_refusal(Some(200), false, 100);
        throttle.note_success();
        throttle.count_refusal(Some(200), false, 101);
        assert_eq!(throttle.paused_until, 0);
    }
}
