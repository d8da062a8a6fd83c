//! What a CA has advised about renewing a certificate (RFC 9773), and the renewal time that follows.
//!
//! The advice is part of the host's record, so all replicas reach the same time. Times are in
//! seconds, and points in time are Unix times.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::host::renewal_time;

/// How long the successor of a certificate that was renewed early is kept, whatever the CA advises.
/// The time doubles with each early renewal in a row.
const INITIAL_HOLD: i64 = 3600;

/// The field names are the stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Advice {
    /// The serial number of the certificate that this is about.
    pub serial: String,
    /// The start and the end of the window that the CA suggests.
    pub window: Option<(i64, i64)>,
    /// When to ask the CA again.
    pub ask_at: i64,
    /// The number of requests that have failed in a row.
    pub failures: u32,
    /// When tagway got the certificate, or 0 if that is not known.
    obtained: i64,
    /// The number of certificates before this one that the CA had renewed early, in a row.
    early_renewals: u32,
}

impl Advice {
    /// The state of a certificate that tagway has just obtained. `early_renewals` comes from the
    /// advice on the one before.
    pub fn new(serial: &str, obtained: i64, early_renewals: u32) -> Self {
        Self {
            serial: serial.to_owned(),
            obtained,
            early_renewals,
            ..Self::default()
        }
    }

    /// Returns when to renew the certificate, which is valid from `begins` to `expires`.
    pub fn renewal_time(&self, begins: i64, expires: i64, renew_before: Option<Duration>) -> i64 {
        let by_lifetime = renewal_time(begins, expires, renew_before);
        let Some(point) = self.point() else {
            return by_lifetime;
        };
        // A late window must leave time for failed orders.
        let latest = renew_before.map_or(expires - (expires - begins) / 6, |_| by_lifetime);
        // A CA that calls every certificate due must not cause endless orders.
        let earliest = self.early_renewals.checked_sub(1).map_or(0, |doublings| {
            let hold = INITIAL_HOLD << doublings.min(16);
            let held_until = self.obtained.saturating_add(hold);
            held_until.min(self.end_of_first_third(begins, expires))
        });
        point.max(earliest).min(latest)
    }

    /// Returns the number of early renewals in a row, if the certificate is replaced at `now`.
    pub fn early_renewals_at(&self, begins: i64, expires: i64, now: i64) -> u32 {
        let is_advised = self.point().is_some_and(|point| point <= now);
        if is_advised && now < self.end_of_first_third(begins, expires) {
            self.early_renewals.saturating_add(1)
        } else {
            0
        }
    }

    /// A point of the window. It depends only on the serial number, so it is spread evenly over
    /// certificates, and does not move when the CA repeats the window.
    fn point(&self) -> Option<i64> {
        let (start, end) = self.window?;
        let offset = xxh3_64(self.serial.as_bytes()).checked_rem(end.abs_diff(start))?;
        Some(start.saturating_add_unsigned(offset))
    }

    /// This counts from `obtained`, since a CA may backdate a certificate by much of its lifetime.
    fn end_of_first_third(&self, begins: i64, expires: i64) -> i64 {
        let from = begins.max(self.obtained).min(expires);
        from + (expires - from) / 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: i64 = 24 * 3600;

    fn advised(serial: &str, start: i64, end: i64) -> Advice {
        let window = Some((start * DAY, end * DAY));
        Advice {
            window,
            ..Advice::new(serial, 0, 0)
        }
    }

    #[test]
    fn certificates_are_spread_over_their_window() {
        let time = |n: u32| advised(&n.to_string(), 40, 42).renewal_time(0, 90 * DAY, None);
        let days = Vec::from_iter((0..100).map(|n| time(n) / DAY));
        let count = |day| days.iter().filter(|it| **it == day).count();
        assert_eq!(count(40) + count(41), 100);
        assert!((30..70).contains(&count(40)), "{days:?}");
    }

    #[test]
    fn no_window_makes_a_renewal_late() {
        let day = |advice: Advice, ahead| advice.renewal_time(0, 90 * DAY, ahead) / DAY;
        let ahead = Some(Duration::from_secs(40 * 24 * 3600));
        assert_eq!(day(Advice::default(), None), 60);
        assert_eq!(day(advised("a", 70, 71), None), 70);
        assert_eq!(day(advised("a", 100, 101), None), 75);
        assert_eq!(day(advised("a", 70, 71), ahead), 50);
        assert_eq!(day(advised("a", 5, 6), ahead), 5);
    }

    #[test]
    fn a_ca_that_calls_every_certificate_due_gets_ever_fewer_orders() {
        let (mut now, mut early_renewals) = (100 * DAY, 0);
        let hours = [(); 5].map(|()| {
            let mut advice = Advice::new("a", now, early_renewals);
            advice.window = Some((1, 2));
            let (begins, expires) = (now, now + 90 * DAY);
            now = now.max(advice.renewal_time(begins, expires, None));
            early_renewals = advice.early_renewals_at(begins, expires, now);
            (now - begins) / 3600
        });
        assert_eq!(hours, [0, 1, 2, 4, 8]);
    }
}
