//! Follows the policy keys in Consul's KV store, and passes each listing to the policy cache.
//!
//! Under a prefix, one watch brings every key. With no prefix, a watch on the top folders signals a
//! change, and only the policy keys of the followed services are read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::cache::Listing;
use super::{CommandLink, KeyAbsence, KvStore, PolicyProgress, is_outage, versions_of};
use crate::api::ApiError;
use crate::api::backoff::{self, TokenBucket};
use crate::model::PolicyScope;
use crate::sources::consul::audit::Servers;

/// The wait of a watch. Nothing wakes a watch when its token gains or loses rights, so noticing
/// that can take this long.
pub(super) const WATCH_WAIT: Duration = Duration::from_secs(10);
pub(super) const READ_INTERVAL: Duration = Duration::from_millis(25);
pub(super) const READ_BURST: u32 = 8;
/// A listing counts as recent for longer than a watch waits, and far shorter than the 15 minutes
/// for which Consul keeps a tombstone.
const MAX_LISTING_AGE: Duration = Duration::from_secs(15);
/// How long the right to read an empty folder counts as shown. Any write nearby, such as a
/// replica's heartbeat, wakes the watch on an empty folder, and need not cost a second read.
const RIGHT_LIFETIME: Duration = Duration::from_secs(3);
/// In a shared store, reading this many keys costs one more token of the rate limit.
const KEYS_PER_TOKEN: usize = 64;

/// The services whose policy is needed.
#[derive(Default)]
struct WantedServices {
    /// Each service, with the number of datacenters that have it.
    services: BTreeMap<String, usize>,
    /// The number of the latest request for more services.
    request: u64,
}

/// The publisher's handle to ask for services' policy, and to learn when it is published.
#[derive(Clone)]
pub(in crate::sources::consul) struct PolicyLink {
    wanted: watch::Sender<WantedServices>,
    progress: watch::Receiver<PolicyProgress>,
    commands: CommandLink,
}

impl PolicyLink {
    /// Asks for the policy of `services`. Returns the number that [`PolicyProgress::answered`]
    /// reaches when it is published.
    pub fn request(&self, services: &[String]) -> u64 {
        if !services.is_empty() {
            self.wanted.send_modify(|wanted| {
                for service in services {
                    *wanted.services.entry(service.clone()).or_default() += 1;
                }
                wanted.request += 1;
            });
        }
        self.wanted.borrow().request
    }

    pub fn withdraw(&self, service: &str) {
        self.wanted.send_if_modified(|wanted| {
            match wanted.services.get_mut(service) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(wanted.services.remove(service)),
            }
            false
        });
    }

    pub fn progress(&self) -> PolicyProgress {
        let mut progress = self.progress.borrow().clone();
        self.commands.limit_progress(&mut progress);
        progress
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.progress.changed() => {}
            () = self.commands.changed() => {}
        }
    }
}

impl KvStore {
    pub fn follow(self: Arc<Self>, commands: CommandLink) -> PolicyLink {
        let (wanted, requests) = watch::channel(WantedServices::default());
        let (report, progress) = watch::channel(PolicyProgress::default());
        if self.is_shared() {
            tokio::spawn(self.follow_shared(requests, report));
        } else {
            tokio::spawn(self.follow_prefix(report));
        }
        PolicyLink {
            wanted,
            progress,
            commands,
        }
    }

    /// Follows a store with a prefix, where one watch brings every service's policy.
    async fn follow_prefix(self: Arc<Self>, report: watch::Sender<PolicyProgress>) {
        let url = self.url(&self.prefix, &[("recurse", "")]);
        let mut cursor = self.cursor("policy", url, &self.prefix);
        let mut after_outage = true;
        let mut failures = 0;
        let mut listed_at = None::<Instant>;
        loop {
            let read = async {
                let epoch = cursor.epoch();
                let pairs = self.next_pairs(&mut cursor, &self.prefix).await?;
                let is_recent = listed_at.is_some_and(|at| at.elapsed() < MAX_LISTING_AGE);
                let listing = Listing {
                    is_filtered: cursor.is_filtered(),
                    keys: self.policy_in(pairs),
                    folder_index: if is_recent { cursor.index() } else { None },
                    after_outage: self
                        .servers_if(after_outage || cursor.epoch() != epoch)
                        .await?,
                };
                self.apply_listing(listing, Some(self.prefix.clone()), PolicyScope::All)
                    .await
            };
            let outcome = read.await;
            after_outage = outcome
                .as_ref()
                .is_err_and(|error| after_outage || is_outage(error));
            failures = if outcome.is_ok() { 0 } else { failures + 1 };
            if outcome.is_ok() {
                listed_at = Some(Instant::now());
            }
            self.report(&report, u64::MAX, outcome);
            if failures > 0 && cursor.failures() == 0 {
                cursor.rewind();
                backoff::wait(backoff::retry_delay(failures)).await;
            }
        }
    }

    /// Follows a store with no prefix. A watch on the top folders says that something changed, and
    /// only policy keys are then read.
    async fn follow_shared(
        self: Arc<Self>,
        mut requests: watch::Receiver<WantedServices>,
        report: watch::Sender<PolicyProgress>,
    ) {
        let (wake, mut outages) = watch::channel(0);
        tokio::spawn(self.clone().signal_changes(wake));
        let mut rate_limit = TokenBucket::new(READ_INTERVAL, READ_BURST);
        let mut outages_handled = None;
        let mut failures = 0;
        loop {
            let outages_seen = *outages.borrow_and_update();
            let (mut services, request) = {
                let wanted = requests.borrow_and_update();
                let services: BTreeSet<_> = wanted.services.keys().cloned().collect();
                (services, wanted.request)
            };
            // Policy outlives a service's instances.
            services.extend(self.cache.lock().services().cloned());
            let read = async {
                let keys = self.read(&services).await?;
                let tokens = u32::try_from(1 + keys.len() / KEYS_PER_TOKEN).unwrap_or(READ_BURST);
                let listing = Listing {
                    // A shared store is often granted only in part.
                    is_filtered: false,
                    keys,
                    folder_index: None,
                    after_outage: self
                        .servers_if(Some(outages_seen) != outages_handled)
                        .await?,
                };
                let folder = services.first().map(|service| format!("{service}/"));
                let scope = PolicyScope::Services(services.clone());
                self.apply_listing(listing, folder, scope)
                    .await
                    .map(|()| tokens)
            };
            let outcome = read.await;
            self.report(&report, request, outcome.clone().map(drop));
            let Ok(tokens) = outcome else {
                failures += 1;
                backoff::wait(backoff::retry_delay(failures)).await;
                continue;
            };
            outages_handled = Some(outages_seen);
            failures = 0;
            backoff::wait(rate_limit.reserve(tokens, Instant::now())).await;
            tokio::select! {
                Ok(()) = outages.changed() => {}
                Ok(()) = requests.changed() => {}
                else => return,
            }
        }
    }

    /// Wakes its reader when the store or our view of it changes, and counts the outages for it.
    async fn signal_changes(self: Arc<Self>, wake: watch::Sender<u64>) {
        let mut cursor = self.cursor("policy", self.folders_url(), &self.prefix);
        let mut last = None;
        loop {
            let epoch = cursor.epoch();
            let result = cursor.next::<Vec<String>>(&self.client, WATCH_WAIT).await;
            let outage = result.as_ref().is_err_and(is_outage) || cursor.epoch() != epoch;
            // Without the right to list, each 403 counts as a change, which turns the watch into a
            // poll.
            let is_unlisted = result.as_ref().is_err_and(|error| !is_outage(error));
            self.set_unlisted(&self.prefix, is_unlisted);
            let seen = cursor.index().zip(result.ok());
            if is_unlisted || seen != last || cursor.epoch() != epoch {
                last = seen;
                wake.send_modify(|outages| *outages += u64::from(outage));
            }
        }
    }

    pub(super) async fn servers_if(&self, after_outage: bool) -> Result<Option<Servers>, ApiError> {
        if !after_outage {
            return Ok(None);
        }
        Servers::read(&self.client).await.map(Some)
    }

    /// Finds out why keys have vanished, and then publishes. If the listing is empty, the right to
    /// read is tried on `folder`.
    async fn apply_listing(
        &self,
        mut listing: Listing,
        folder: Option<String>,
        scope: PolicyScope,
    ) -> Result<(), ApiError> {
        let vanished = self.cache.lock().vanished(&listing);
        let mut absences = BTreeMap::new();
        let mut outdated_services = BTreeSet::new();
        for key in vanished {
            let absence = self.explain_absence(&key.path).await?;
            if absence == KeyAbsence::Present {
                outdated_services.insert(key.service);
            }
            absences.insert(key.path, absence);
        }
        // A listing that lacks a key which exists is out of date, and must not delete the key.
        if !outdated_services.is_empty() {
            let keys = &mut listing.keys;
            keys.retain(|key| !outdated_services.contains(&key.service));
            keys.extend(self.read(&outdated_services).await?);
            let vanished = self.cache.lock().vanished(&listing);
            for key in vanished {
                if outdated_services.contains(&key.service) {
                    let absence = self.explain_absence(&key.path).await?;
                    absences.insert(key.path, absence);
                }
            }
        }
        // An empty listing may mean that the token may not read the folder.
        let mut denied_folder = None;
        if let Some(folder) = folder
            && (listing.is_filtered
                || (listing.keys.is_empty() && self.is_folder_denied(&folder).await?))
        {
            denied_folder = Some(folder);
        }
        let cause =
            |folder| format!("the token lacks key_prefix {folder:?} {{ policy = \"read\" }}");
        let mut cache = self.cache.lock();
        cache.set_denied(denied_folder.map(cause));
        let versions = versions_of(&listing.keys, scope);
        cache.apply(listing, &absences);
        cache.publish_versions(versions);
        Ok(())
    }

    async fn is_folder_denied(&self, folder: &str) -> Result<bool, ApiError> {
        let shown = *self.right_shown.lock();
        if shown.is_some_and(|at| at.elapsed() < RIGHT_LIFETIME) && !self.is_shared() {
            return Ok(false);
        }
        let is_denied = self.is_denied(folder).await?;
        *self.right_shown.lock() = (!is_denied).then(Instant::now);
        Ok(is_denied)
    }

    fn report(
        &self,
        report: &watch::Sender<PolicyProgress>,
        request: u64,
        outcome: Result<(), ApiError>,
    ) {
        let failure = match outcome {
            Err(error) if is_outage(&error) => Some(error.to_string()),
            Err(denial) => {
                self.cache.lock().set_denied(Some(denial.to_string()));
                None
            }
            Ok(()) => None,
        };
        report.send_modify(|progress| {
            if failure.is_none() {
                progress.answered = Some(request);
            }
            progress.failure = failure;
        });
    }
}
