//! Keeps requests from going out on a list of instances that may be stale.
//!
//! A source that cannot watch a service gives its last list a [`Lease`]. A request that arrives
//! after the lease's expiry sends the source a [`RefreshSignal`], and waits for a [`Renewal`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout};

use crate::model::Source;

/// The longest that a request waits for a fresh list.
pub(crate) const MAX_WAIT: Duration = Duration::from_millis(500);
/// How long requests use the last list without waiting, after a refresh has failed or timed out.
pub(crate) const STALE_USE_PERIOD: Duration = Duration::from_secs(1);

/// The leases on one service's lists, shared by its sources and its requests.
#[derive(Debug)]
pub(crate) struct Freshness {
    service: Arc<str>,
    created: Instant,
    /// For each [`ListScope`], the earliest expiry among its lists, as [`Self::nanos`] gives it.
    /// Every request reads one, so they take no lock.
    expiries: [AtomicU64; 2],
    leases: Mutex<BTreeMap<Source, Lease>>,
    renewed: Notify,
}

/// The lists of a service that a request depends on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ListScope {
    /// The request goes to an instance in this datacenter, so it need not wait for another's list.
    Local,
    /// The request goes to another datacenter, or has found no instance.
    AllDatacenters,
}

impl ListScope {
    /// `picked` is the [`Source::name`] of the instance that the request would go to, if any.
    pub fn of_request(picked: Option<&str>) -> Self {
        if picked.is_none_or(Source::is_remote_name) {
            Self::AllDatacenters
        } else {
            Self::Local
        }
    }

    fn leases(self, leases: &mut BTreeMap<Source, Lease>) -> impl Iterator<Item = &mut Lease> {
        let covers = move |source: &Source| {
            self == Self::AllDatacenters || source.remote_datacenter().is_none()
        };
        leases
            .iter_mut()
            .filter_map(move |(source, lease)| covers(source).then_some(lease))
    }
}

/// The time until which one source's list may be used, and the channel to ask for a fresh one.
#[derive(Debug)]
pub(crate) struct Lease {
    expiry: Instant,
    signals: mpsc::UnboundedSender<RefreshSignal>,
    /// Whether a refresh has been asked for, so that many waiting requests send only one signal.
    refresh_requested: bool,
}

/// A request's message to a source.
#[derive(Debug)]
pub(crate) enum RefreshSignal {
    Renew(Arc<str>),
    /// A request has waited for [`MAX_WAIT`], and has gone out on the last list.
    TimedOut,
}

/// A new lease. It must take effect only after the consumer routes by the list that it covers.
#[derive(Debug)]
pub(crate) struct Renewal {
    pub freshness: Arc<Freshness>,
    pub source: Source,
    /// `None` when the source no longer follows the service.
    pub lease: Option<Lease>,
}

impl Lease {
    pub fn new(expiry: Instant, signals: mpsc::UnboundedSender<RefreshSignal>) -> Self {
        Self {
            expiry,
            signals,
            refresh_requested: false,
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
            expiries: [u64::MAX; 2].map(AtomicU64::new),
            leases: Mutex::default(),
            renewed: Notify::new(),
        }
    }

    pub fn is_fresh(&self, at: Instant, scope: ListScope) -> bool {
        let expiry = self.expiries[scope as usize].load(Ordering::Acquire);
        expiry == u64::MAX || self.nanos(at) < expiry
    }

    /// Returns once the lists are fresh for a request that came at `arrival`, or after
    /// [`MAX_WAIT`].
    pub async fn wait(&self, arrival: Instant, scope: ListScope) {
        let fresh = async {
            loop {
                let renewed = self.renewed.notified();
                if self.is_fresh(arrival, scope) {
                    return;
                }
                self.request_refresh(arrival, scope);
                renewed.await;
            }
        };
        if timeout(MAX_WAIT, fresh).await.is_err() {
            self.give_up(arrival, scope);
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

    /// Asks each source whose lease had expired at `arrival` for a fresh list.
    fn request_refresh(&self, arrival: Instant, scope: ListScope) {
        for lease in scope.leases(&mut self.leases.lock()) {
            if lease.expiry <= arrival && !lease.refresh_requested {
                lease.refresh_requested = true;
                lease
                    .signals
                    .send(RefreshSignal::Renew(self.service.clone()))
                    .ok();
            }
        }
    }

    /// Extends the expired leases after a timeout, which spares the next requests the same wait.
    fn give_up(&self, arrival: Instant, scope: ListScope) {
        self.change(|leases| {
            for lease in scope.leases(leases).filter(|lease| lease.expiry <= arrival) {
                lease.expiry = Instant::now() + STALE_USE_PERIOD;
                lease.refresh_requested = false;
                lease.signals.send(RefreshSignal::TimedOut).ok();
            }
        });
    }

    /// Edits the leases, updates the lock-free expiries, and wakes the waiting requests.
    fn change(&self, change: impl FnOnce(&mut BTreeMap<Source, Lease>)) {
        let mut leases = self.leases.lock();
        change(&mut leases);
        for scope in [ListScope::Local, ListScope::AllDatacenters] {
            let earliest = scope.leases(&mut leases).map(|lease| lease.expiry).min();
            let expiry = earliest.map_or(u64::MAX, |earliest| self.nanos(earliest));
            self.expiries[scope as usize].store(expiry, Ordering::Release);
        }
        self.renewed.notify_waiters();
    }

    /// `time` as a number that fits in an atomic.
    fn nanos(&self, time: Instant) -> u64 {
        // Offset by a day, since a request may have arrived before this was created.
        let offset = Duration::from_secs(24 * 3600);
        (time + offset - self.created).as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::ListScope::Local;
    use super::*;
    use crate::model::Remote;

    fn lease(freshness: &Arc<Freshness>, source: Source) -> mpsc::UnboundedReceiver<RefreshSignal> {
        let (signals, received) = mpsc::unbounded_channel();
        let renewal = Renewal {
            freshness: freshness.clone(),
            source,
            lease: Some(Lease::new(Instant::now(), signals)),
        };
        renewal.apply();
        received
    }

    #[tokio::test]
    async fn requests_share_one_demand_and_give_up_together() {
        let freshness = Arc::new(Freshness::new("shop"));
        assert!(freshness.is_fresh(Instant::now(), Local));
        let mut signals = lease(&freshness, Source::Consul);
        let arrival = Instant::now();
        assert!(!freshness.is_fresh(arrival, Local));

        tokio::join!(
            freshness.wait(arrival, Local),
            freshness.wait(arrival, Local)
        );
        assert!(freshness.is_fresh(arrival, Local));
        assert!(matches!(signals.try_recv(), Ok(RefreshSignal::Renew(_))));
        assert!(matches!(signals.try_recv(), Ok(RefreshSignal::TimedOut)));
        assert!(signals.try_recv().is_err());
    }

    #[tokio::test]
    async fn another_datacenter_is_asked_unless_a_local_instance_was_picked() {
        let remote_source = Source::Remote(Remote::new("dc2").unwrap());
        for (picked, is_asked) in [
            (Some(Source::Consul), false),
            (Some(Source::Nomad), false),
            (Some(remote_source), true),
            (None, true),
        ] {
            let freshness = Arc::new(Freshness::new("shop"));
            let mut local = lease(&freshness, Source::Consul);
            let mut remote = lease(&freshness, remote_source);
            let scope = ListScope::of_request(picked.as_ref().map(Source::name));
            freshness.request_refresh(Instant::now(), scope);
            assert!(local.try_recv().is_ok());
            assert_eq!(remote.try_recv().is_ok(), is_asked);
        }
    }
}
