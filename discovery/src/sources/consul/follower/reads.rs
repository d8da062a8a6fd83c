//! Starts the fetches and watches of single services, and takes in their responses.
//!
//! A fetch that drops instances or goes back in time is parked until an audit has passed. A watch's
//! response is published only if it is newer than what is known; a suspect one causes a fetch.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::leases::UNWATCHED_LEASE;
use super::mesh::service_of_sidecars;
use super::{FAILURES_BEFORE_PROBLEM, Follower, ReadResult};
use crate::api::{ApiError, backoff};
use crate::feed::freshness::STALE_USE_PERIOD;
use crate::sources::consul::client::ConsulResponse;
use crate::sources::consul::entries::{Entry, ServiceSnapshot};
use crate::sources::consul::service::{FetchState, Service, WatchOutcome};
use crate::sources::consul::watch_health::WatchHealth;

/// The service, time, epoch and catalog index with which a fetch began.
pub(super) struct FetchStart {
    pub key: Arc<str>,
    pub at: Instant,
    epoch: u64,
    catalog_index: u64,
}

/// A fetch's response that is accepted only once an audit, begun after it, has passed.
pub(super) struct ParkedResponse {
    pub start: FetchStart,
    pub index: u64,
    pub snapshot: ServiceSnapshot,
}

/// The service, number and epoch with which a watch began.
pub(super) struct WatchStart {
    key: Arc<str>,
    number: u64,
    epoch: u64,
}

/// A decoded response from a service's health endpoint.
pub(super) struct HealthResponse {
    index: u64,
    entries: Vec<Entry>,
    is_filtered: bool,
}

/// A read's result. `None` if a new epoch cancelled it.
pub(super) type ReadOutcome = Option<Result<HealthResponse, ApiError>>;

/// Decodes in place. These responses are short, so that costs less than waking another thread.
fn decode(response: Result<ConsulResponse, ApiError>) -> Result<HealthResponse, ApiError> {
    let response = response?;
    Ok(HealthResponse {
        index: response.index()?,
        entries: response.json()?,
        is_filtered: response.is_filtered,
    })
}

impl Follower {
    pub(super) fn begin_fetch(&mut self, key: Arc<str>) {
        let begin = |service: &mut Service| {
            service.stale = false;
            service.fetch.state = FetchState::Running;
            let mut pause = service.fetch.rate_limit.reserve(1, Instant::now());
            if service.fetch.failures > 0 {
                pause = pause.max(backoff::retry_delay(service.fetch.failures));
            }
            (service.url.clone(), pause)
        };
        let Some((url, pause)) = self.services.update(&key, begin) else {
            return;
        };
        let start = FetchStart {
            key,
            at: Instant::now(),
            epoch: self.client.epoch(),
            catalog_index: self.catalog_index,
        };
        let client = self.client.clone();
        self.reads.spawn(async move {
            let fetch = async {
                backoff::wait(pause).await;
                decode(client.fetch(url).await)
            };
            let outcome = client.within_epoch(start.epoch, fetch).await;
            ReadResult::Fetch(start, outcome)
        });
    }

    pub(super) fn accept_fetch(&mut self, start: FetchStart, outcome: ReadOutcome) {
        let key = start.key.clone();
        let Some(service) = self.services.get(&key) else {
            return;
        };
        let response = match outcome {
            Some(Ok(response)) if self.failure.is_none() => response,
            Some(Err(error)) => return self.fetch_failed(&key, &error),
            _ => return self.read_again(&key),
        };
        let index = response.index;
        let snapshot = self.snapshot(service, response);
        if service.needs_audit(&snapshot, index) && !service.has_overtaken(start.at, index) {
            self.services
                .update(&key, |service| service.fetch.state = FetchState::Parked);
            self.audit_state.parked.push(ParkedResponse {
                start,
                index,
                snapshot,
            });
        } else {
            self.accept_snapshot(start, index, snapshot);
        }
    }

    fn fetch_failed(&mut self, key: &Arc<str>, error: &ApiError) {
        let count = |service: &mut Service| {
            service.fetch.failures = service.fetch.failures.saturating_add(1);
            service.fetch.failures
        };
        if self.services.update(key, count) >= Some(FAILURES_BEFORE_PROBLEM) {
            let service = service_of_sidecars(key).unwrap_or(key);
            self.publisher.unreadable(service, error.to_string());
        }
        self.read_again(key);
        self.allow_use(key, STALE_USE_PERIOD);
    }

    /// Ends a fetch whose response is discarded, and has another made.
    pub(super) fn read_again(&mut self, key: &str) {
        self.services.update(key, |service| {
            service.fetch.state = FetchState::Idle;
            service.stale = true;
        });
    }

    /// Ends a fetch, and publishes its snapshot unless a watch has brought a newer one.
    pub(super) fn accept_snapshot(
        &mut self,
        start: FetchStart,
        index: u64,
        mut snapshot: ServiceSnapshot,
    ) {
        let key = &start.key;
        if start.epoch != self.client.epoch() {
            return self.read_again(key);
        }
        let accept = |service: &mut Service| {
            service.fetch.state = FetchState::Idle;
            service.fetch.failures = 0;
            service.has_waiting_request = false;
            service.read_at = start.at;
            service.catalog_index = start.catalog_index;
            if service.has_overtaken(start.at, index) {
                return false;
            }
            let is_change = index > service.index && !service.is_same_as(&snapshot);
            if is_change && service.index > 0 && service.is_watched() {
                service.watch.health.mark_behind();
            }
            service.record(&mut snapshot, index);
            service.fetch.index = index;
            service.is_filtered = snapshot.is_filtered;
            true
        };
        let is_newest = self.services.update(key, accept) == Some(true);
        self.leases.mark_changed(key);
        if is_newest {
            self.publish(key, snapshot);
        }
    }

    pub(super) fn begin_watch(&mut self, key: Arc<str>, wait: Duration) {
        self.watches_begun += 1;
        let number = self.watches_begun;
        let begin = |service: &mut Service| {
            let watch = &mut service.watch;
            watch.running = Some(number);
            let gap = watch.ended_at.take().map(|ended| ended.elapsed());
            if gap.is_none_or(|gap| gap > UNWATCHED_LEASE) {
                watch.unbroken_since = Instant::now();
            }
            watch.began_trusted = watch.health.is_trusted();
            let index = watch.lagging_index.take().unwrap_or(service.index);
            let pause = watch.rate_limit.reserve(1, Instant::now());
            let pause = pause.max(watch.health.pause());
            let (client, url) = (self.client.clone(), service.url.clone());
            let wait = watch.health.wait(wait);
            let start = WatchStart {
                key: key.clone(),
                number,
                epoch: client.epoch(),
            };
            async move {
                let watch = async {
                    backoff::wait(pause).await;
                    decode(client.watch(url, index, wait).await)
                };
                let outcome = client.within_epoch(start.epoch, watch).await;
                ReadResult::Watch(start, outcome)
            }
        };
        if let Some(watch) = self.services.update(&key, begin) {
            self.watches_running += 1;
            self.reads.spawn(watch);
            self.leases.mark_changed(&key);
        }
    }

    pub(super) fn accept_watch(&mut self, start: WatchStart, outcome: ReadOutcome) {
        self.watches_running -= 1;
        let key = &start.key;
        let is_awaited = |service: &&Service| service.watch.running == Some(start.number);
        let Some(service) = self.services.get(key).filter(is_awaited) else {
            return;
        };
        self.leases.mark_changed(key);
        let counts = self.failure.is_none() && start.epoch == self.client.epoch();
        let response = match outcome {
            Some(Ok(response)) if counts => response,
            Some(Err(error)) => return self.reject_watch(key, Some(error.to_string())),
            _ => return self.reject_watch(key, None),
        };
        let index = response.index;
        let mut snapshot = self.snapshot(service, response);
        // A streamed view does not always say that it is filtered.
        snapshot.is_filtered = service.is_filtered;
        match service.classify_watch(&snapshot, index) {
            WatchOutcome::Unchanged => {
                let may_have_new_output = index > service.index && snapshot.has_failing_check();
                self.services.update(key, |service| {
                    service.watch.end_with_current_answer();
                    service.index = service.index.max(index);
                });
                if may_have_new_output {
                    self.publish(key, snapshot);
                }
            }
            WatchOutcome::Newer => {
                self.services.update(key, |service| {
                    service.watch.end_with_current_answer();
                    service.watch.changed_at = Some(Instant::now());
                    service.record(&mut snapshot, index);
                });
                self.publish(key, snapshot);
            }
            WatchOutcome::Older => {
                self.services.update(key, |service| {
                    service.watch.health.mark_behind();
                    service.watch.lagging_index = Some(index);
                });
                self.reject_watch(key, Some("their index goes back".to_owned()));
            }
            WatchOutcome::Unconfirmed => {
                let cause = "their answers differ from plain reads";
                self.reject_watch(key, Some(cause.to_owned()));
            }
        }
    }

    /// Ends a watch whose response is discarded, and has the service fetched.
    fn reject_watch(&mut self, key: &str, failure: Option<String>) {
        self.services.update(key, |service| {
            service.watch.running = None;
            service.stale = true;
            if let Some(cause) = failure {
                service.watch.health.failed(cause);
            }
        });
    }

    /// Reports the watches that lag, and replaces those that may hang. A replaced watch keeps its
    /// slot until it ends, since Consul goes on counting it.
    pub(super) fn check_watches(&mut self) {
        if self.failure.is_some() {
            return;
        }
        let (mut hung, mut without_slot) = (Vec::new(), Vec::new());
        for service in self.services.iter() {
            let watch = &service.watch;
            if !service.is_watched() && !service.is_being_read() && !watch.health.is_trusted() {
                without_slot.push(service.key.clone());
                continue;
            }
            if let Some(cause) = watch.health.lag(&service.key) {
                self.client.watch_lag.record(cause);
            }
            if service.is_watched() && watch.began_trusted && watch.health.has_missed_a_change() {
                hung.push(service.key.clone());
            }
        }
        for key in hung {
            self.reject_watch(&key, None);
        }
        // A service that has lost its slot gets no watch that could show the fault to be over.
        for key in without_slot {
            self.services.update(&key, |service| {
                service.watch.health = WatchHealth::default()
            });
        }
    }

    fn snapshot(&self, service: &Service, response: HealthResponse) -> ServiceSnapshot {
        let tagged_address = self.client.tagged_address();
        ServiceSnapshot {
            is_filtered: response.is_filtered,
            ..ServiceSnapshot::new(
                response.entries,
                &service.checks_with_results,
                tagged_address,
            )
        }
    }

    /// Publishes a snapshot, and stops following a service that has nothing to route to.
    fn publish(&mut self, key: &str, snapshot: ServiceSnapshot) {
        if let Some(service) = service_of_sidecars(key) {
            return self.publish_sidecars(service, snapshot);
        }
        self.follow_destinations(&snapshot.sidecars);
        let unusable = snapshot.unusable.iter().map(|entry| &entry.instance);
        let instances: Vec<_> = snapshot.instances.iter().chain(unusable).collect();
        self.follow_sidecars_if_asked(key, &instances);
        if let Some(service) = self.mesh.get_mut(key) {
            service.set_instances(snapshot);
            return self.publish_joined(key);
        }
        let has_only_sidecars = snapshot.has_only_sidecars();
        let is_paired = |destination| {
            self.mesh
                .contains_key(&self.client.service_key(destination))
        };
        if has_only_sidecars
            && !snapshot
                .sidecars
                .iter()
                .all(|it| is_paired(&it.destination))
        {
            tracing::info!(service = key, "a Connect sidecar takes no routes");
        }
        self.publisher.queue(key, snapshot);
        let is_gone = self.services.get(key).is_some_and(Service::is_gone);
        if is_gone || has_only_sidecars {
            self.stop_following(key);
        }
    }

    pub(super) fn stop_following(&mut self, key: &str) {
        if let Some(service) = self.services.remove(key) {
            self.publisher.forget(key);
            self.publisher.renew(service.freshness, None);
        }
    }
}
