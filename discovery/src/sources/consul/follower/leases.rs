//! Decides how long requests may use a service's last snapshot, and refreshes it for those that
//! wait.
//!
//! With a watch that works, a lease lasts for seconds, and a service in use is fetched again before
//! it ends. With no watch it lasts for [`UNWATCHED_LEASE`], and the next request has the service
//! read.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Follower;
use super::mesh::{service_of_sidecars, sidecars_key};
use crate::api::backoff::TokenBucket;
use crate::feed::freshness::{Lease, MAX_WAIT, RefreshSignal, STALE_USE_PERIOD};
use crate::sources::consul::lag::LagNotice;
use crate::sources::consul::service::Service;

pub(super) const UNWATCHED_LEASE: Duration = Duration::from_millis(100);

/// How often a watched service that is in use is fetched, to check on its watch.
const VERIFY_INTERVAL: Duration = Duration::from_secs(2);
/// The interval grows by this for each such service, which keeps their fetches to 25 a second.
const VERIFY_INTERVAL_PER_SERVICE: Duration = Duration::from_millis(40);

/// The budget of fetches for requests that come after some instance has come, gone or moved.
const REQUIRED_READS_PER_SECOND: u32 = 200;
const REQUIRED_READS_BURST: u32 = 1000;
/// The budget of fetches for other requests. Such a fetch can show only a change of health, which
/// the watch on all checks brings too, a little later.
const OPTIONAL_READS_PER_SECOND: u32 = 25;
const OPTIONAL_READS_BURST: u32 = 50;
const OPTIONAL_READ_SPACING: Duration = Duration::from_millis(250);

/// The follower's side of the leases: the requests' signals, and the rate limits on fetches for
/// them.
pub(super) struct Leases {
    pub signals: mpsc::UnboundedReceiver<RefreshSignal>,
    sender: mpsc::UnboundedSender<RefreshSignal>,
    /// The services whose lease must be worked out again.
    changed: BTreeSet<Arc<str>>,
    required_reads: TokenBucket,
    optional_reads: TokenBucket,
    pub verify_interval: Duration,
    /// While any watch lags, none is relied on: streamed views tend to freeze together.
    pub watches_lag: bool,
    /// Why requests went out with no fresh snapshot.
    pub unconfirmed: LagNotice,
}

impl Leases {
    pub fn new() -> Self {
        let (sender, signals) = mpsc::unbounded_channel();
        let second = Duration::from_secs(1);
        Self {
            signals,
            sender,
            changed: BTreeSet::new(),
            required_reads: TokenBucket::new(
                second / REQUIRED_READS_PER_SECOND,
                REQUIRED_READS_BURST,
            ),
            optional_reads: TokenBucket::new(
                second / OPTIONAL_READS_PER_SECOND,
                OPTIONAL_READS_BURST,
            ),
            verify_interval: VERIFY_INTERVAL,
            watches_lag: false,
            unconfirmed: LagNotice::default(),
        }
    }

    pub fn mark_changed(&mut self, key: &Arc<str>) {
        let service = service_of_sidecars(key).map_or_else(|| key.clone(), Arc::from);
        self.changed.insert(service);
    }

    /// The lease on a service in the mesh ends with the earlier of its two lists.
    fn lease(&self, service: &Service, sidecars: Option<&Service>) -> Lease {
        let own = self.expiry(service);
        let expiry = sidecars.map_or(own, |sidecars| own.min(self.expiry(sidecars)));
        Lease::new(expiry, self.sender.clone())
    }

    fn expiry(&self, service: &Service) -> Instant {
        // A watch that has just begun may be about to report what changed before it did.
        let has_good_watch = service.is_watched()
            && service.watch.unbroken_since <= service.read_at + UNWATCHED_LEASE
            && service.watch.health.is_trusted()
            && !self.watches_lag;
        let term = if has_good_watch {
            // Long enough that a service in steady use is verified before any request waits.
            2 * self.verify_interval + Duration::from_secs(1)
        } else {
            UNWATCHED_LEASE
        };
        service.usable_until.max(service.read_at + term)
    }
}

impl Follower {
    pub(super) fn on_refresh_signal(&mut self, signal: RefreshSignal) {
        match signal {
            RefreshSignal::Renew(key) if self.mesh.contains_key(&*key) => self.renew_in_mesh(&key),
            RefreshSignal::Renew(key) => self.renew_on_demand(&key),
            RefreshSignal::TimedOut => {
                let cause = format!("Consul took longer than {MAX_WAIT:?} to confirm one");
                self.leases.unconfirmed.record(cause);
            }
        }
    }

    /// Renews those of a service's instances and sidecars that have expired. Renewing the other too
    /// would wake the waiting requests again and again.
    fn renew_in_mesh(&mut self, key: &Arc<str>) {
        let has_expired = |key: &Arc<str>| {
            let list = self.services.get(key);
            list.is_some_and(|list| self.leases.expiry(list) <= Instant::now())
        };
        let both = [key.clone(), sidecars_key(key).into()];
        let mut due: Vec<_> = both.iter().filter(|key| has_expired(key)).collect();
        // A request that was refused a connection ends the lease early.
        if due.is_empty() {
            due.extend(&both);
        }
        for key in due {
            self.renew_on_demand(key);
        }
    }

    /// Fetches a service for a waiting request, or lets the request use the last snapshot if a
    /// fetch is not needed or not possible.
    fn renew_on_demand(&mut self, key: &Arc<str>) {
        let Some(service) = self.services.get(key) else {
            return;
        };
        let now = Instant::now();
        if self.failure.is_some() || !self.audited || service.fetch.failures > 0 {
            // The last good state stands, and the source's status or a problem says why.
            return self.allow_use(key, STALE_USE_PERIOD);
        }
        if self.audit_state.is_overdue() {
            let cause = "Consul takes over a second to answer".to_owned();
            self.leases.unconfirmed.record(cause);
            return self.allow_use(key, STALE_USE_PERIOD);
        }
        if service.is_being_read() {
            self.services
                .update(key, |service| service.has_waiting_request = true);
        } else if service.catalog_index != self.catalog_index {
            if self.leases.required_reads.try_acquire(now) {
                self.fetch_for_request(key);
            } else {
                self.leases.unconfirmed.record(format!(
                    "confirming them would take over {REQUIRED_READS_PER_SECOND} reads a second; \
                     reach Consul over HTTPS, so that every service has a watch"
                ));
                self.allow_use(key, UNWATCHED_LEASE);
            }
        } else if now - service.read_at >= OPTIONAL_READ_SPACING
            && self.leases.optional_reads.try_acquire(now)
        {
            self.fetch_for_request(key);
        } else {
            // The catalog's index rises whenever any instance comes, goes or moves, so none has.
            self.allow_use(key, UNWATCHED_LEASE);
        }
    }

    fn fetch_for_request(&mut self, key: &str) {
        self.services.update(key, |service| {
            service.stale = true;
            service.has_waiting_request = true;
        });
    }

    /// Lets requests use the last snapshot for `term` from now.
    pub(super) fn allow_use(&mut self, key: &Arc<str>, term: Duration) {
        self.services
            .update(key, |service| service.usable_until = Instant::now() + term);
        self.leases.mark_changed(key);
    }

    /// Adapts the leases to how many watched services are in use, and to whether watches lag.
    pub(super) fn review_leases(&mut self) {
        let now = Instant::now();
        let is_verified =
            |service: &&Service| service.is_watched() && service.usage_score.in_use(now);
        let verified = self.services.iter().filter(is_verified).count();
        let interval = VERIFY_INTERVAL_PER_SERVICE.mul_f64(verified as f64);
        self.leases.verify_interval = interval.max(VERIFY_INTERVAL);

        let watches_lag = self.client.watch_lag.cause().is_some();
        if watches_lag != self.leases.watches_lag {
            self.leases.watches_lag = watches_lag;
            for service in self.services.iter() {
                self.leases.mark_changed(&service.key);
            }
        }
    }

    pub(super) fn renew_leases(&mut self) {
        for key in std::mem::take(&mut self.leases.changed) {
            if let Some(service) = self.services.get(&key) {
                let in_mesh = self.mesh.contains_key(&*key);
                let sidecars = in_mesh.then(|| self.services.get(&sidecars_key(&key)));
                let lease = self.leases.lease(service, sidecars.flatten());
                self.publisher.renew(service.freshness.clone(), Some(lease));
            }
        }
    }
}
