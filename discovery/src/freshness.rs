//! Keeps requests from going out on a list of instances that may be out of date.
//!
//! A source that cannot watch a service says until when its last list may be used. A request that
//! comes later sends the source a [`Demand`], and waits for the [`Renewal`] that answers it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout};

use crate::Source;

/// The longest that a request waits for a fresh list.
pub(crate) const MAX_WAIT: Duration = Duration::from_millis(500);
/// For how long requests use the last list without waiting, once a fresh one could not be had.
pub(crate) const WAIVER: Duration = Duration::from_secs(1);

/// Until when the lists of one service may be used.
#[derive(Debug)]
pub(crate) struct Freshness {
    service: Arc<str>,
    created: Instant,
    /// The earliest expiry among the lists in use, as [`Self::nanos`] gives it. Every request
    /// reads it, so it takes no lock.
    expiry: AtomicU64,
    leases: Mutex<BTreeMap<Source, Lease>>,
    renewed: Notify,
}

/// One source's word on its list.
#[derive(Debug)]
pub(crate) struct Lease {
    expiry: Instant,
    has_healthy_instance: bool,
    demands: mpsc::UnboundedSender<Demand>,
    /// Whether a demand is on its way, so that many waiting requests send only one.
    is_demanded: bool,
}

/// A request's message to a source.
#[derive(Debug)]
pub(crate) enum Demand {
    Renew(Arc<str>),
    /// A request has waited for [`MAX_WAIT`], and has gone out on the last list.
    TimedOut,
}

/// A new lease. It must take effect only once the list that it covers is routed by.
#[derive(Debug)]
pub(crate) struct Renewal {
    pub freshness: Arc<Freshness>,
    pub source: Source,
    /// `None` when the source no longer follows the service.
    pub lease: Option<Lease>,
}

impl Lease {
    pub fn new(
        expiry: Instant,
        has_healthy_instance: bool,
        demands: mpsc::UnboundedSender<Demand>,
    ) -> Self {
        Self {
            expiry,
            has_healthy_instance,
            demands,
            is_demanded: false,
        }
    }
}

impl Renewal {
    pub fn apply(self) {
        self.freshness.change(|leases| {
            match self.lease {
                Some(lease) => leases.insert(self.source, lease),
                None => leases.remove(&self.source),
            };
        });
    }
}

impl Freshness {
    pub fn new(service: &str) -> Self {
        Self {
            service: service.into(),
            created: Instant::now(),
            expiry: AtomicU64::new(u64::MAX),
            leases: Mutex::default(),
            renewed: Notify::new(),
        }
    }

    pub fn is_fresh(&self, at: Instant) -> bool {
        let expiry = self.expiry.load(Ordering::Acquire);
        expiry == u64::MAX || self.nanos(at) < expiry
    }

    /// Returns once the lists are fresh for a request that came at `arrival`, or after [`MAX_WAIT`].
    pub async fn wait(&self, arrival: Instant) {
        let fresh = async {
            loop {
                let renewed = self.renewed.notified();
                if self.is_fresh(arrival) {
                    return;
                }
                self.demand(arrival);
                renewed.await;
            }
        };
        if timeout(MAX_WAIT, fresh).await.is_err() {
            self.give_up(arrival);
        }
    }

    /// Makes the next request ask for fresh lists.
    pub fn expire(&self) {
        let now = Instant::now();
        self.change(|leases| {
            for lease in leases.values_mut() {
                lease.expiry = lease.expiry.min(now);
            }
        });
    }

    fn demand(&self, arrival: Instant) {
        for lease in in_use(&mut self.leases.lock()) {
            if lease.expiry <= arrival && !lease.is_demanded {
                lease.is_demanded = true;
                lease.demands.send(Demand::Renew(self.service.clone())).ok();
            }
        }
    }

    /// Spares the next requests the same wait.
    fn give_up(&self, arrival: Instant) {
        self.change(|leases| {
            for lease in in_use(leases).filter(|lease| lease.expiry <= arrival) {
                lease.expiry = Instant::now() + WAIVER;
                lease.is_demanded = false;
                lease.demands.send(Demand::TimedOut).ok();
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut BTreeMap<Source, Lease>)) {
        let mut leases = self.leases.lock();
        change(&mut leases);
        let earliest = in_use(&mut leases).map(|lease| lease.expiry).min();
        let expiry = earliest.map_or(u64::MAX, |earliest| self.nanos(earliest));
        self.expiry.store(expiry, Ordering::Release);
        self.renewed.notify_waiters();
    }

    fn nanos(&self, time: Instant) -> u64 {
        // Offset by a day, since a request may have arrived before this was created.
        let offset = Duration::from_secs(24 * 3600);
        (time + offset - self.created).as_nanos() as u64
    }
}

/// The leases of the lists that requests go out on. Other datacenters get requests only when the
/// local one has no healthy instance, so no request waits for them before that.
fn in_use(leases: &mut BTreeMap<Source, Lease>) -> impl Iterator<Item = &mut Lease> {
    let local = leases.get(&Source::Consul);
    let is_served_locally = local.is_some_and(|lease| lease.has_healthy_instance);
    let is_in_use = move |source: &Source| *source == Source::Consul || !is_served_locally;
    leases
        .iter_mut()
        .filter_map(move |(source, lease)| is_in_use(source).then_some(lease))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Remote;

    fn lease(
        freshness: &Arc<Freshness>,
        source: Source,
        is_healthy: bool,
    ) -> mpsc::UnboundedReceiver<Demand> {
        let (demands, received) = mpsc::unbounded_channel();
        let renewal = Renewal {
            freshness: freshness.clone(),
            source,
            lease: Some(Lease::new(Instant::now(), is_healthy, demands)),
        };
        renewal.apply();
        received
    }

    #[tokio::test]
    async fn requests_share_one_demand_and_give_up_together() {
        let freshness = Arc::new(Freshness::new("shop"));
        assert!(freshness.is_fresh(Instant::now()));
        let mut demands = lease(&freshness, Source::Consul, true);
        let arrival = Instant::now();
        assert!(!freshness.is_fresh(arrival));

        tokio::join!(freshness.wait(arrival), freshness.wait(arrival));
        assert!(freshness.is_fresh(arrival));
        assert!(matches!(demands.try_recv(), Ok(Demand::Renew(_))));
        assert!(matches!(demands.try_recv(), Ok(Demand::TimedOut)));
        assert!(demands.try_recv().is_err());
    }

    #[tokio::test]
    async fn another_datacenter_is_asked_only_when_it_would_serve() {
        for is_healthy_locally in [true, false] {
            let freshness = Arc::new(Freshness::new("shop"));
            let remote = Source::Remote(Remote::new("dc2").unwrap());
            let mut local = lease(&freshness, Source::Consul, is_healthy_locally);
            let mut remote = lease(&freshness, remote, true);
            freshness.demand(Instant::now());
            assert!(local.try_recv().is_ok());
            assert_eq!(remote.try_recv().is_err(), is_healthy_locally);
        }
    }
}
