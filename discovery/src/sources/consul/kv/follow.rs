//! Follows the store's policy keys.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::ledger::Listing;
use super::{Absence, CommandLink, Progress, Store, is_outage};
use crate::api::ApiError;
use crate::api::backoff::{self, Pace};
use crate::sources::consul::audit::Servers;

/// Nothing wakes a watch when its token gains or loses rights, so this is how long that can take.
pub(super) const WAIT: Duration = Duration::from_secs(10);
pub(super) const STEP: Duration = Duration::from_millis(25);
pub(super) const BURST: u32 = 8;
/// Longer than a watch, and far shorter than the 15 minutes for which Consul keeps a tombstone.
const RECENT: Duration = Duration::from_secs(15);
/// In a shared store, reading this many keys is paced like one more request.
const KEYS_PER_STEP: usize = 64;

/// The services whose policy is needed.
#[derive(Default)]
struct Wanted {
    /// With the number of datacenters that have each.
    services: BTreeMap<String, usize>,
    /// Counts the additions.
    request: u64,
}

/// How the publisher of instances asks for policy and learns that it is out.
#[derive(Clone)]
pub(in crate::sources::consul) struct PolicyLink {
    wanted: watch::Sender<Wanted>,
    progress: watch::Receiver<Progress>,
    commands: CommandLink,
}

impl PolicyLink {
    /// Returns the number that [`Progress::answered`] reaches when these services' policy is out.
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

    pub fn progress(&self) -> Progress {
        let mut progress = self.progress.borrow().clone();
        self.commands.restrain(&mut progress);
        progress
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            Ok(()) = self.progress.changed() => {}
            () = self.commands.changed() => {}
        }
    }
}

impl Store {
    pub fn follow(self: Arc<Self>, commands: CommandLink) -> PolicyLink {
        let (wanted, requests) = watch::channel(Wanted::default());
        let (report, progress) = watch::channel(Progress::default());
        match self.is_shared() {
            true => tokio::spawn(self.follow_shared(requests, report)),
            false => tokio::spawn(self.follow_prefix(report)),
        };
        PolicyLink {
            wanted,
            progress,
            commands,
        }
    }

    /// One watch brings every service's policy.
    async fn follow_prefix(self: Arc<Self>, report: watch::Sender<Progress>) {
        let url = self.url(&self.prefix, &[("recurse", "")]);
        let mut cursor = self.cursor("policy", url, &self.prefix);
        let (mut after_outage, mut failures) = (true, 0);
        let mut listed_at = None::<Instant>;
        loop {
            let read = async {
                let era = cursor.era();
                let pairs = self.next_pairs(&mut cursor, &self.prefix).await?;
                let is_recent = listed_at.is_some_and(|at| at.elapsed() < RECENT);
                let listing = Listing {
                    is_filtered: cursor.is_filtered(),
                    keys: self.policy_in(pairs),
                    folder_index: cursor.index().filter(|_| is_recent),
                    after_outage: self.servers_if(after_outage || cursor.era() != era).await?,
                };
                self.settle(listing, Some(self.prefix.clone())).await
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
                backoff::wait(backoff::pause_after(failures)).await;
            }
        }
    }

    /// A watch on the top folders says that something changed, and only policy keys are then read.
    async fn follow_shared(
        self: Arc<Self>,
        mut requests: watch::Receiver<Wanted>,
        report: watch::Sender<Progress>,
    ) {
        let (wake, mut outages) = watch::channel(0);
        tokio::spawn(self.clone().signal_changes(wake));
        let mut pace = Pace::new(STEP, BURST);
        let (mut outages_settled, mut failures) = (None, 0);
        loop {
            let outages_seen = *outages.borrow_and_update();
            let (mut services, request) = {
                let wanted = requests.borrow_and_update();
                let services: BTreeSet<_> = wanted.services.keys().cloned().collect();
                (services, wanted.request)
            };
            // Policy outlives a service's instances.
            services.extend(self.ledger.lock().services().cloned());
            let read = async {
                let keys = self.read(&services).await?;
                let steps = u32::try_from(1 + keys.len() / KEYS_PER_STEP).unwrap_or(BURST);
                let listing = Listing {
                    // A shared store is often granted only in part.
                    is_filtered: false,
                    keys,
                    folder_index: None,
                    after_outage: self
                        .servers_if(Some(outages_seen) != outages_settled)
                        .await?,
                };
                let folder = services.first().map(|service| format!("{service}/"));
                self.settle(listing, folder).await.map(|()| steps)
            };
            let outcome = read.await;
            self.report(&report, request, outcome.clone().map(drop));
            let Ok(steps) = outcome else {
                failures += 1;
                backoff::wait(backoff::pause_after(failures)).await;
                continue;
            };
            (outages_settled, failures) = (Some(outages_seen), 0);
            backoff::wait(pace.spend(steps, Instant::now())).await;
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
            let era = cursor.era();
            let answer = cursor.next::<Vec<String>>(&self.client, WAIT).await;
            let outage = answer.as_ref().is_err_and(is_outage) || cursor.era() != era;
            // Without the right to list, each refusal stands for a change, which makes a poll.
            let is_unlisted = answer.as_ref().is_err_and(|error| !is_outage(error));
            self.set_unlisted(&self.prefix, is_unlisted);
            let seen = cursor.index().zip(answer.ok());
            if is_unlisted || seen != last || cursor.era() != era {
                last = seen;
                wake.send_modify(|outages| *outages += u64::from(outage));
            }
        }
    }

    pub(super) async fn servers_if(&self, after_outage: bool) -> Result<Option<Servers>, ApiError> {
        match after_outage {
            true => Servers::read(&self.client).await.map(Some),
            false => Ok(None),
        }
    }

    /// Finds out why keys have vanished, and then publishes. If the listing is empty, the right to
    /// read is tried on `folder`.
    async fn settle(&self, mut listing: Listing, folder: Option<String>) -> Result<(), ApiError> {
        let vanished = self.ledger.lock().vanished(&listing);
        let mut absences = BTreeMap::new();
        let mut outdated_services = BTreeSet::new();
        for key in vanished {
            let absence = self.explain_absence(&key.path).await?;
            if absence == Absence::Present {
                outdated_services.insert(key.service);
            }
            absences.insert(key.path, absence);
        }
        // A listing that lacks a key which exists is out of date, and must not delete the key.
        if !outdated_services.is_empty() {
            let keys = &mut listing.keys;
            keys.retain(|key| !outdated_services.contains(&key.service));
            keys.extend(self.read(&outdated_services).await?);
            let vanished = self.ledger.lock().vanished(&listing);
            for key in vanished {
                if outdated_services.contains(&key.service) {
                    let absence = self.explain_absence(&key.path).await?;
                    absences.insert(key.path, absence);
                }
            }
        }
        // Nothing to see may mean no right to see it.
        let mut denied_folder = None;
        if let Some(folder) = folder
            && (listing.is_filtered || listing.keys.is_empty() && self.is_denied(&folder).await?)
        {
            denied_folder = Some(folder);
        }
        let cause =
            |folder| format!("the token lacks key_prefix {folder:?} {{ policy = \"read\" }}");
        let mut ledger = self.ledger.lock();
        ledger.set_denied(denied_folder.map(cause));
        ledger.apply(listing, &absences);
        Ok(())
    }

    fn report(
        &self,
        report: &watch::Sender<Progress>,
        request: u64,
        outcome: Result<(), ApiError>,
    ) {
        let failure = match outcome {
            Err(error) if is_outage(&error) => Some(error.to_string()),
            Err(denial) => {
                self.ledger.lock().set_denied(Some(denial.to_string()));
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
