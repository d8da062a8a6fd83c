//! Starts the fetches and watches of single services, and takes in their answers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::leases::UNWATCHED_LEASE;
use super::{Answer, FAILURES_TO_LIST, Follower};
use crate::api::{ApiError, backoff};
use crate::feed::freshness::WAIVER;
use crate::sources::consul::client::Reply;
use crate::sources::consul::entries::{Entry, Reading};
use crate::sources::consul::service::{FetchState, Service, WatchVerdict};
use crate::sources::consul::watch_health::WatchHealth;

/// What held when a fetch began.
pub(super) struct FetchStart {
    pub key: Arc<str>,
    pub at: Instant,
    era: u64,
    catalog_index: u64,
}

/// A fetch's response that is accepted only once an audit, begun after it, has passed.
pub(super) struct Parked {
    pub start: FetchStart,
    pub index: u64,
    pub reading: Reading,
}

pub(super) struct WatchStart {
    key: Arc<str>,
    number: u64,
    era: u64,
}

pub(super) struct Entries {
    index: u64,
    entries: Vec<Entry>,
    is_filtered: bool,
}

/// `None` if all reading started over first.
pub(super) type Outcome = Option<Result<Entries, ApiError>>;

/// These answers are short, so decoding in place costs less than waking another thread.
fn decode(reply: Result<Reply, ApiError>) -> Result<Entries, ApiError> {
    let reply = reply?;
    Ok(Entries {
        index: reply.index()?,
        entries: reply.json()?,
        is_filtered: reply.is_filtered,
    })
}

impl Follower {
    pub(super) fn begin_fetch(&mut self, key: Arc<str>) {
        let begin = |service: &mut Service| {
            service.stale = false;
            service.fetch.state = FetchState::Running;
            let mut pause = service.fetch.pace.spend(1, Instant::now());
            if service.fetch.failures > 0 {
                pause = pause.max(backoff::pause_after(service.fetch.failures));
            }
            (service.url.clone(), pause)
        };
        let Some((url, pause)) = self.services.update(&key, begin) else {
            return;
        };
        let start = FetchStart {
            key,
            at: Instant::now(),
            era: self.client.era(),
            catalog_index: self.catalog_index,
        };
        let client = self.client.clone();
        self.reads.spawn(async move {
            let fetch = async {
                backoff::wait(pause).await;
                decode(client.fetch(url).await)
            };
            let outcome = client.during(start.era, fetch).await;
            Answer::Fetch(start, outcome)
        });
    }

    pub(super) fn accept_fetch(&mut self, start: FetchStart, outcome: Outcome) {
        let key = start.key.clone();
        let Some(service) = self.services.get(&key) else {
            return;
        };
        let answer = match outcome {
            Some(Ok(answer)) if self.failure.is_none() => answer,
            Some(Err(error)) => return self.fetch_failed(&key, &error),
            _ => return self.read_again(&key),
        };
        let index = answer.index;
        let reading = self.reading(service, answer);
        if service.needs_audit(&reading, index) && !service.has_overtaken(start.at, index) {
            self.services
                .update(&key, |service| service.fetch.state = FetchState::Parked);
            self.auditing.parked.push(Parked {
                start,
                index,
                reading,
            });
        } else {
            self.accept_reading(start, index, reading);
        }
    }

    fn fetch_failed(&mut self, key: &Arc<str>, error: &ApiError) {
        let count = |service: &mut Service| {
            service.fetch.failures = service.fetch.failures.saturating_add(1);
            service.fetch.failures
        };
        if self.services.update(key, count) >= Some(FAILURES_TO_LIST) {
            self.publisher.unreadable(key, error.to_string());
        }
        self.read_again(key);
        self.allow_use(key, WAIVER);
    }

    /// Ends a fetch whose answer does not count, and has another made.
    pub(super) fn read_again(&mut self, key: &str) {
        self.services.update(key, |service| {
            service.fetch.state = FetchState::Idle;
            service.stale = true;
        });
    }

    /// Ends a fetch whose answer counts.
    pub(super) fn accept_reading(&mut self, start: FetchStart, index: u64, mut reading: Reading) {
        let key = &start.key;
        if start.era != self.client.era() {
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
            let is_change = index > service.index && !service.is_same_as(&reading);
            if is_change && service.index > 0 && service.is_watched() {
                service.watch.health.overtaken();
            }
            service.note(&mut reading, index);
            service.fetch.index = index;
            service.is_filtered = reading.is_filtered;
            true
        };
        let is_newest = self.services.update(key, accept) == Some(true);
        self.leases.mark_changed(key);
        if is_newest {
            self.publish(key, reading);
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
            let pause = watch.pace.spend(1, Instant::now());
            let pause = pause.max(watch.health.pause());
            let (client, url) = (self.client.clone(), service.url.clone());
            let wait = watch.health.wait(wait);
            let start = WatchStart {
                key: key.clone(),
                number,
                era: client.era(),
            };
            async move {
                let watch = async {
                    backoff::wait(pause).await;
                    decode(client.watch(url, index, wait).await)
                };
                let outcome = client.during(start.era, watch).await;
                Answer::Watch(start, outcome)
            }
        };
        if let Some(watch) = self.services.update(&key, begin) {
            self.watches_running += 1;
            self.reads.spawn(watch);
            self.leases.mark_changed(&key);
        }
    }

    pub(super) fn accept_watch(&mut self, start: WatchStart, outcome: Outcome) {
        self.watches_running -= 1;
        let key = &start.key;
        let is_awaited = |service: &&Service| service.watch.running == Some(start.number);
        let Some(service) = self.services.get(key).filter(is_awaited) else {
            return;
        };
        self.leases.mark_changed(key);
        let counts = self.failure.is_none() && start.era == self.client.era();
        let answer = match outcome {
            Some(Ok(answer)) if counts => answer,
            Some(Err(error)) => return self.reject_watch(key, Some(error.to_string())),
            _ => return self.reject_watch(key, None),
        };
        let index = answer.index;
        let mut reading = self.reading(service, answer);
        // A streamed view does not always say that it is filtered.
        reading.is_filtered = service.is_filtered;
        match service.judge_watch(&reading, index) {
            WatchVerdict::Unchanged => {
                self.services.update(key, |service| {
                    service.watch.end_with_current_answer();
                    service.index = service.index.max(index);
                });
            }
            WatchVerdict::Newer => {
                self.services.update(key, |service| {
                    service.watch.end_with_current_answer();
                    service.watch.changed_at = Some(Instant::now());
                    service.note(&mut reading, index);
                });
                self.publish(key, reading);
            }
            WatchVerdict::Older => {
                self.services.update(key, |service| {
                    service.watch.health.overtaken();
                    service.watch.lagging_index = Some(index);
                });
                self.reject_watch(key, Some("their index goes back".to_owned()));
            }
            WatchVerdict::Doubtful => {
                let cause = "their answers differ from plain reads";
                self.reject_watch(key, Some(cause.to_owned()));
            }
        }
    }

    /// Ends a watch whose answer does not count, and has the service fetched.
    fn reject_watch(&mut self, key: &str, failure: Option<String>) {
        self.services.update(key, |service| {
            service.watch.running = None;
            service.stale = true;
            if let Some(cause) = failure {
                service.watch.health.failed(cause);
            }
        });
    }

    /// Reports the watches that lag, and replaces those that may hang. The old one keeps its slot
    /// until it ends, since Consul goes on counting it.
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
                self.client.watch_lag.note(cause);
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

    fn reading(&self, service: &Service, answer: Entries) -> Reading {
        let tagged_address = self.client.tagged_address();
        Reading {
            is_filtered: answer.is_filtered,
            ..Reading::new(answer.entries, &service.proven, tagged_address)
        }
    }

    /// Passes a reading on, and stops following a service that has nothing to route to.
    fn publish(&mut self, key: &str, reading: Reading) {
        let has_only_sidecars = reading.has_only_sidecars();
        if has_only_sidecars {
            tracing::info!(service = key, "a Connect sidecar takes no routes");
        }
        self.publisher.read(key, reading);
        let is_gone = self.services.get(key).is_some_and(Service::is_gone);
        if (is_gone || has_only_sidecars)
            && let Some(service) = self.services.remove(key)
        {
            self.publisher.forget(key);
            self.publisher.renew(service.freshness, None);
        }
    }
}
