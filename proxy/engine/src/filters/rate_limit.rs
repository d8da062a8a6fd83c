//! A rate limit for each client, by the generic cell rate algorithm (GCRA).
//!
//! Clients hash into a fixed table, so memory is bounded and nothing is locked. Two clients may
//! share a slot.

use std::hash::RandomState;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tagway_config::{ClientKey, Rate};
use tokio::time::sleep;

use super::{Filter, FilterContext, FilterResult, LocalReply, Next, client_key};
use crate::reply::ProxyError;

/// The table size (2 MiB) for a limit in the config file, which may face every client of a
/// listener.
pub const CONFIG_FILTER_SLOTS: usize = 1 << 18;
/// The table size (64 KiB) for a limit from tags, since each service may define its own.
pub const TAG_FILTER_SLOTS: usize = 1 << 13;

/// One running rate limit. Durations are in nanoseconds, and times are nanoseconds since `epoch`.
pub struct RateLimit {
    key: ClientKey,
    /// The cost of one request.
    interval: u64,
    burst_allowance: u64,
    /// How long a request may be delayed instead of refused.
    max_delay: u64,
    epoch: Instant,
    seed: RandomState,
    /// For each slot, when its past requests will have been paid for (GCRA's theoretical arrival
    /// time).
    paid_until: Box<[AtomicU64]>,
}

impl RateLimit {
    pub fn new(rate: Rate, slots: usize) -> Self {
        let interval = rate.interval.as_nanos() as u64;
        Self {
            key: rate.key,
            interval,
            burst_allowance: interval.saturating_mul(rate.burst.get().into()),
            max_delay: rate.patience.as_nanos() as u64,
            epoch: Instant::now(),
            seed: RandomState::new(),
            paid_until: (0..slots).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    fn charge_address(&self, client: IpAddr, now: Instant) -> Result<Duration, Duration> {
        self.charge(client_key::hash_address(&self.seed, client), now)
    }

    /// Charges one request. `Ok` holds how long to delay it. `Err` means that it is refused, and
    /// holds how early it was.
    fn charge(&self, client: u64, now: Instant) -> Result<Duration, Duration> {
        let now = (now - self.epoch).as_nanos() as u64;
        let next = |paid_until: u64| paid_until.max(now).saturating_add(self.interval);
        let early = |paid_until| (next(paid_until) - now).saturating_sub(self.burst_allowance);
        let charge = |paid_until| (early(paid_until) <= self.max_delay).then(|| next(paid_until));
        let wait = |paid_until| Duration::from_nanos(early(paid_until));
        let slot = &self.paid_until[client as usize % self.paid_until.len()];
        slot.fetch_update(Relaxed, Relaxed, charge)
            .map(wait)
            .map_err(wait)
    }
}

impl Filter for RateLimit {
    fn admits(&self, client: IpAddr) -> bool {
        self.charge_address(client, Instant::now()).is_ok()
    }

    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let client = client_key::hash(&self.key, &self.seed, &context);
        match self.charge(client, Instant::now()) {
            Ok(Duration::ZERO) => Ok(Next::Pass),
            Ok(wait) => Ok(Next::Wait(Box::pin(sleep(wait).map(Ok)))),
            Err(wait) => {
                let seconds = wait.as_secs_f64().ceil().to_string();
                Err(LocalReply::from(ProxyError::TOO_MANY_REQUESTS)
                    .with_header("Retry-After", &seconds))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_a_second(burst: u32, patience: Duration) -> RateLimit {
        let rate = Rate {
            key: ClientKey::Address,
            interval: Duration::from_secs(1),
            burst: burst.try_into().unwrap(),
            patience,
        };
        RateLimit::new(rate, TAG_FILTER_SLOTS)
    }

    #[test]
    fn a_request_that_is_a_little_early_waits() {
        let ms = Duration::from_millis;
        let limit = one_a_second(1, ms(500));
        let at = |time| limit.charge(7, limit.epoch + ms(time));
        assert_eq!(
            [at(0), at(400), at(600), at(600)],
            [Ok(ms(0)), Err(ms(600)), Ok(ms(400)), Err(ms(1400))]
        );
    }

    #[test]
    fn a_client_gets_its_burst_and_then_the_rate() {
        let second = Duration::from_secs(1);
        let limit = one_a_second(3, Duration::ZERO);
        let admitted = |client: &str, at| {
            (0..10)
                .filter(|_| limit.charge_address(client.parse().unwrap(), at).is_ok())
                .count()
        };
        let start = limit.epoch;
        assert_eq!(admitted("2001:db8::1", start), 3);
        assert_eq!(
            limit.charge_address("2001:db8::2".parse().unwrap(), start),
            Err(second)
        );
        assert_eq!(admitted("2001:db8::1", start + 2 * second), 2);
        assert_eq!(admitted("2001:db8::1", start + 60 * second), 3);
    }
}
