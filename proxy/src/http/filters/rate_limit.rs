//! A rate limit for each client, by the generic cell rate algorithm.
//!
//! Clients hash to a fixed table, so memory is bounded and nothing is locked. Two may share a slot.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use pingora_proxy::Session;

use super::{Exchange, Filter, Proxy, Reply};
use crate::http::reply::Refusal;

const SLOTS: usize = 1 << 18;

/// Times are nanoseconds since `epoch`.
pub struct RateLimit {
    interval: u64,
    allowance: u64,
    epoch: Instant,
    key: RandomState,
    /// When each client's past requests will have been paid for.
    paid_until: Box<[AtomicU64]>,
}

impl RateLimit {
    pub fn new(interval: Duration, burst: NonZeroU32) -> Self {
        let interval = interval.as_nanos() as u64;
        Self {
            interval,
            allowance: interval.saturating_mul(burst.get().into()),
            epoch: Instant::now(),
            key: RandomState::new(),
            paid_until: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    /// The error is how long the client must wait.
    fn admit(&self, client: IpAddr, now: Instant) -> Result<(), Duration> {
        // One IPv6 subscriber has a whole /64.
        let hash = match client {
            IpAddr::V4(address) => self.key.hash_one(address),
            IpAddr::V6(address) => self.key.hash_one(address.to_bits() >> 64),
        };
        let now = (now - self.epoch).as_nanos() as u64;
        let next = |paid_until: u64| paid_until.max(now).saturating_add(self.interval);
        let charge =
            |paid_until| Some(next(paid_until)).filter(|next| next - now <= self.allowance);
        let charged = self.paid_until[hash as usize % SLOTS].fetch_update(Relaxed, Relaxed, charge);
        charged
            .map(drop)
            .map_err(|paid_until| Duration::from_nanos(next(paid_until) - now - self.allowance))
    }
}

#[async_trait]
impl Filter for RateLimit {
    fn admits(&self, client: IpAddr) -> bool {
        self.admit(client, Instant::now()).is_ok()
    }

    async fn on_request(
        &self,
        _: &Proxy,
        _: &mut Session,
        exchange: &mut Exchange,
    ) -> Result<(), Reply> {
        self.admit(exchange.client.address, Instant::now())
            .map_err(|wait| {
                let seconds = wait.as_secs_f64().ceil().to_string();
                Reply::from(Refusal::TOO_MANY_REQUESTS).with_header("Retry-After", &seconds)
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_gets_its_burst_and_then_the_rate() {
        let second = Duration::from_secs(1);
        let limit = RateLimit::new(second, NonZeroU32::new(3).unwrap());
        let admitted = |client: &str, at| {
            (0..10)
                .filter(|_| limit.admit(client.parse().unwrap(), at).is_ok())
                .count()
        };
        let start = limit.epoch;
        assert_eq!(admitted("2001:db8::1", start), 3);
        assert_eq!(
            limit.admit("2001:db8::2".parse().unwrap(), start),
            Err(second)
        );
        assert_eq!(admitted("2001:db8::1", start + 2 * second), 2);
        assert_eq!(admitted("2001:db8::1", start + 60 * second), 3);
    }
}
