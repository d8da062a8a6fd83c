//! Follows the Variables under the policy prefix, with one blocking query for each namespace.
//!
//! A listing has no items, so each Variable that changed or vanished is then read by itself. That
//! read also tells a deletion from a denial or a loss of data.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use tagway_config::Problem;
use tokio::time::Instant;

use super::cache::{Entry, HoldReason, Variable};
use super::watch::{Listing, Watch};
use super::{Namespaces, VariableStore};
use crate::api::ApiError;
use crate::api::backoff::{self, TokenBucket};
use crate::feed::Feed;
use crate::sources::nomad::access::visible_namespaces;
use crate::sources::nomad::client::MAX_CONCURRENT_READS;
use crate::sources::nomad::lag::LagMonitor;
use crate::sources::nomad::records::service_key;

const FIRST_READ: &str = "policy";
/// A name to try the right to read on. It need not exist.
const PROBE_NAME: &str = "tagway";
/// Other Variables, such as the replicas' records, wake a query on all namespaces or on an empty
/// prefix. Such idle wakes have a rate limit of their own, and only some of them try the right.
const IDLE_WAKE_INTERVAL: Duration = Duration::from_millis(250);
const IDLE_WAKE_BURST: u32 = 16;
const RIGHT_LIFETIME: Duration = Duration::from_secs(3);

/// Keeps instances from serving before their policy is known. Each namespace's task holds a
/// reference, and dropping the last one unblocks the feed.
struct FirstRead {
    feed: Feed,
    /// After this time the instances serve anyway.
    limit: Duration,
}

impl Drop for FirstRead {
    fn drop(&mut self) {
        self.feed.unblock_changes(FIRST_READ);
    }
}

/// The result of one read of a namespace's Variables.
struct NamespaceRead {
    outcome: Result<Listing, ApiError>,
    /// The 403 that shows a missing right. A listing can succeed, empty, in spite of it.
    denial: Option<ApiError>,
}

impl VariableStore {
    pub(super) fn follow(self: &Arc<Self>, has_saved_policy: bool) {
        let limit = Duration::from_secs(if has_saved_policy { 1 } else { 10 });
        self.feed.block_changes(FIRST_READ, limit);
        let first_read = Arc::new(FirstRead {
            feed: self.feed.clone(),
            limit,
        });
        for namespace in self.namespaces.names() {
            tokio::spawn(self.clone().follow_namespace(namespace, first_read.clone()));
        }
    }

    async fn follow_namespace(self: Arc<Self>, namespace: String, first_read: Arc<FirstRead>) {
        let mut rate_limit = TokenBucket::new(Duration::from_millis(25), 4);
        let mut idle_limit = TokenBucket::new(IDLE_WAKE_INTERVAL, IDLE_WAKE_BURST);
        let mut right_tried = None;
        let lag = LagMonitor::start(
            self.feed.problem_reporter(),
            format!("nomad/variables/lag/{namespace}"),
            format!("the policies in the Nomad namespace {namespace}"),
        );
        // Instances must not serve by a saved policy, or by none, without a problem that says so.
        lag.expect_confirmation_within(first_read.limit);
        let mut watch = Watch::new(&self, &namespace, lag.clone());
        let mut last = None::<Listing>;
        let mut failures = 0;
        let mut first_read = Some(first_read);
        loop {
            let before = last.as_ref().map(|last| last.variables.clone());
            let NamespaceRead { outcome, denial } = self
                .read_namespace(&namespace, &mut watch, last.take(), &mut right_tried)
                .await;
            match &outcome {
                Err(error) if !error.has_status(StatusCode::FORBIDDEN) => {
                    lag.record_read_error(error.to_string());
                }
                // A denial has a problem of its own.
                _ => lag.confirm(),
            }
            let is_denied = denial.is_some();
            // A single failure may be transient, and must not let the wrong color serve.
            if outcome.is_ok() || is_denied || failures > 0 {
                let was_first = first_read.take().is_some();
                if was_first && outcome.is_err() && !is_denied {
                    lag.expect_confirmation_within(Duration::ZERO);
                }
            }
            self.report_denial(&namespace, denial);
            // An error leaves no listing to wait on: Nomad may be back with a lower index. Nor does
            // a denial: a blocking query keeps the rights that it began with, and would miss a
            // grant.
            let pause = match outcome {
                Ok(listing) if !is_denied => {
                    let is_idle = before.as_ref() == Some(&listing.variables);
                    last = Some(listing);
                    failures = 0;
                    if is_idle {
                        idle_limit.reserve(1, Instant::now())
                    } else {
                        Duration::ZERO
                    }
                }
                _ => {
                    failures += 1;
                    backoff::retry_delay(failures)
                }
            };
            backoff::wait(pause.max(rate_limit.reserve(1, Instant::now()))).await;
        }
    }

    /// Reads the changes since `last`, and finds out whether the token may read the namespace.
    async fn read_namespace(
        &self,
        namespace: &str,
        watch: &mut Watch<'_>,
        last: Option<Listing>,
        right_tried: &mut Option<Instant>,
    ) -> NamespaceRead {
        let is_plain_read = last.is_none();
        let had_denied_entry = self.has_denied_entry(namespace);
        let mut outcome = self.read_changes(namespace, watch, last).await;
        let mut denial = None;
        let is_try_due = right_tried.is_none_or(|at| at.elapsed() >= RIGHT_LIFETIME);
        if outcome.is_ok() && (is_plain_read || is_try_due) {
            *right_tried = Some(Instant::now());
            denial = self.silent_denial(namespace).await;
        }
        // A listing may come from just before a right was granted, which wakes no query.
        let is_empty = outcome.as_ref().is_ok_and(|it| it.variables.is_empty());
        let has_regained_right = had_denied_entry && !self.has_denied_entry(namespace);
        if has_regained_right || (is_plain_read && is_empty && denial.is_none()) {
            outcome = self.read_changes(namespace, watch, None).await;
        }
        if let Err(error) = &outcome {
            denial = error
                .has_status(StatusCode::FORBIDDEN)
                .then(|| error.clone());
        }
        NamespaceRead { outcome, denial }
    }

    fn report_denial(&self, namespace: &str, denial: Option<ApiError>) {
        let problem = denial.map(|error| {
            let right = format!("the right to read the Variables {}*", self.prefix);
            let error = error.with_needed_right(&right, namespace);
            Problem::new("policy-denied", format!("the last policy stands: {error}"))
        });
        self.feed
            .set_problem(&format!("nomad/variables/{namespace}"), problem);
    }

    fn has_entry(&self, namespace: &str) -> bool {
        let cache = self.cache.lock();
        cache.entries.values().any(|entry| entry.is_in(namespace))
    }

    fn has_denied_entry(&self, namespace: &str) -> bool {
        let cache = self.cache.lock();
        let mut entries = cache.entries.values();
        entries.any(|entry| entry.is_in(namespace) && entry.hold == Some(HoldReason::Denied))
    }

    /// The 403 behind an empty listing, if there is one. A denied listing is empty, but a denied
    /// read is 403 even where there is no Variable.
    pub(super) async fn silent_denial(&self, namespace: &str) -> Option<ApiError> {
        if self.has_entry(namespace) {
            return None;
        }
        let candidates = match namespace {
            Namespaces::WILDCARD => visible_namespaces(&self.client, &Namespaces::All)
                .await
                .ok()?,
            named => vec![named.to_owned()],
        };
        let mut denial = None;
        for namespace in candidates {
            let location = Variable {
                namespace,
                path: format!("{}{PROBE_NAME}", self.prefix),
                ..Variable::default()
            };
            let refusal = self.read(&location).await.err();
            denial = Some(refusal.filter(|error| error.has_status(StatusCode::FORBIDDEN))?);
        }
        denial
    }

    /// Waits for a listing, reads the Variables that changed, and updates the cache. Returns the
    /// listing to wait on next.
    async fn read_changes(
        &self,
        namespace: &str,
        watch: &mut Watch<'_>,
        last: Option<Listing>,
    ) -> Result<Listing, ApiError> {
        let listing = watch.next(last.as_ref()).await?;
        // After an error or a fall of the index, the same index may stand for another write.
        let is_continuous = last.is_some_and(|last| last.index <= listing.index);
        let mut listed = listing.variables.clone();
        // Of two paths that differ only in letter case, the one written last counts.
        listed.sort_by_key(|variable| variable.modify_index);
        let listed: BTreeMap<_, _> = listed
            .into_iter()
            .filter_map(|v| Some((self.service_of(&v)?, v)))
            .collect();

        let mut known = self.cache.lock().entries.clone();
        known.retain(|_, entry| entry.is_in(namespace));
        let mut to_read = Vec::new();
        for (service, variable) in listed {
            let before = known.remove(&service);
            let is_current = |entry: &Entry| {
                is_continuous
                    && entry.hold.is_none()
                    && entry.variable.modify_index == variable.modify_index
            };
            if !before.as_ref().is_some_and(is_current) {
                to_read.push((service, variable, before));
            }
        }
        // A denied listing only leaves Variables out. A read tells that from a deletion.
        let vanished = known
            .into_iter()
            .filter(|(_, entry)| entry.hold != Some(HoldReason::Lost));
        to_read.extend(
            vanished.map(|(service, entry)| (service, entry.variable.clone(), Some(entry))),
        );

        let reads = stream::iter(to_read).map(|(service, location, before)| async move {
            Ok((service, self.read_entry(location, before).await?))
        });
        let changes = reads
            .buffer_unordered(MAX_CONCURRENT_READS)
            .try_collect()
            .await?;
        self.cache.lock().apply(changes);
        self.publish_versions();
        Ok(listing)
    }

    /// Reads one Variable. Returns its new entry, a held one if it was denied or lost, or `None` if
    /// it was deleted.
    async fn read_entry(
        &self,
        location: Variable,
        before: Option<Entry>,
    ) -> Result<Option<Entry>, ApiError> {
        let held = |entry: Entry, hold| Entry {
            hold: Some(hold),
            ..entry
        };
        match self.read(&location).await {
            Ok(Some(variable)) => Ok(Some(Entry::new(variable))),
            Ok(None) => {
                let Some(entry) = before else {
                    return Ok(None);
                };
                // A deletion raises the index of all Variables past the Variable's own, for good.
                // The index is read anew, since the listing may be from before the deletion.
                let index = self.index(&location.namespace).await?;
                Ok((index <= entry.variable.modify_index).then(|| held(entry, HoldReason::Lost)))
            }
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(Some(held(
                before.unwrap_or_else(|| Entry::new(location)),
                HoldReason::Denied,
            ))),
            Err(error) => Err(error),
        }
    }

    pub(super) fn service_of(&self, variable: &Variable) -> Option<String> {
        let name = variable.path.strip_prefix(&self.prefix)?;
        (!name.is_empty() && !name.contains('/')).then(|| service_key(&variable.namespace, name))
    }
}
