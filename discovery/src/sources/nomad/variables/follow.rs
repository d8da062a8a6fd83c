//! Follows the Variables under the prefix, with one blocking query for each namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use tagway_config::Problem;
use tokio::time::Instant;

use super::ledger::{Entry, Hold, Variable};
use super::watch::{Listing, Watch};
use super::{Namespaces, Store};
use crate::api::ApiError;
use crate::api::backoff::{self, Pace};
use crate::feed::Feed;
use crate::sources::nomad::access::visible_namespaces;
use crate::sources::nomad::client::READS_AT_ONCE;
use crate::sources::nomad::lag::Lag;
use crate::sources::nomad::records::service_key;

const FIRST_READ: &str = "policy";
/// A name to try the right to read on. It need not exist.
const PROBE: &str = "tagway";

/// Keeps instances from serving before their policy is known, until every clone has been dropped.
struct FirstRead {
    feed: Feed,
    /// After this time they serve anyway.
    limit: Duration,
}

impl Drop for FirstRead {
    fn drop(&mut self) {
        self.feed.release(FIRST_READ);
    }
}

impl Store {
    pub(super) fn follow(self: &Arc<Self>, has_saved_policy: bool) {
        let limit = Duration::from_secs(if has_saved_policy { 1 } else { 10 });
        self.feed.hold_back(FIRST_READ, limit);
        let first_read = Arc::new(FirstRead {
            feed: self.feed.clone(),
            limit,
        });
        for namespace in self.namespaces.names() {
            tokio::spawn(self.clone().follow_namespace(namespace, first_read.clone()));
        }
    }

    async fn follow_namespace(self: Arc<Self>, namespace: String, first_read: Arc<FirstRead>) {
        let mut pace = Pace::new(Duration::from_millis(25), 4);
        let lag = Lag::start(
            self.feed.problem_reporter(),
            format!("nomad/variables/lag/{namespace}"),
            format!("the policies in the Nomad namespace {namespace}"),
        );
        // Instances must not serve by a saved policy, or by none, without a problem that says so.
        lag.expect_confirmation_within(first_read.limit);
        let mut watch = Watch::new(&self, &namespace, lag.clone());
        let (mut last, mut failures, mut first_read) = (None, 0, Some(first_read));
        loop {
            // An error leaves no listing to wait on: Nomad may be back with a lower index.
            let is_plain_read = last.is_none();
            let had_denied_entry = self.has_denied_entry(&namespace);
            let mut outcome = self.read_changes(&namespace, &mut watch, last.take()).await;
            let mut denied = None;
            if outcome.is_ok() {
                denied = self.silent_denial(&namespace).await;
            }
            // A listing may come from just before a right was granted, which wakes no query.
            let is_empty = outcome.as_ref().is_ok_and(|it| it.variables.is_empty());
            let has_regained_right = had_denied_entry && !self.has_denied_entry(&namespace);
            if has_regained_right || is_plain_read && is_empty && denied.is_none() {
                outcome = self.read_changes(&namespace, &mut watch, None).await;
            }
            match &outcome {
                Err(error) if !error.has_status(StatusCode::FORBIDDEN) => {
                    lag.record_read_error(error.to_string());
                }
                // A denial has a problem of its own.
                _ => lag.confirm(),
            }
            if let Err(error) = &outcome {
                denied = error
                    .has_status(StatusCode::FORBIDDEN)
                    .then(|| error.clone());
            }
            let is_denied = denied.is_some();
            let problem = denied.map(|error| {
                let right = format!("the right to read the Variables {}*", self.prefix);
                let error = error.with_needed_right(&right, &namespace);
                Problem::new("policy-denied", format!("the last policy stands: {error}"))
            });
            // One failure may be a blip, which must not let the wrong color serve.
            if outcome.is_ok() || is_denied || failures > 0 {
                let was_first = first_read.take().is_some();
                if was_first && outcome.is_err() && !is_denied {
                    lag.expect_confirmation_within(Duration::ZERO);
                }
            }
            self.feed
                .set_problem(&format!("nomad/variables/{namespace}"), problem);
            (last, failures) = match outcome {
                // A blocking query keeps the rights that it began with, so it would miss a grant.
                Ok(listing) if !is_denied => (Some(listing), 0),
                _ => (None, failures + 1),
            };
            let pause = if failures > 0 {
                backoff::pause_after(failures)
            } else {
                Duration::ZERO
            };
            backoff::wait(pause.max(pace.spend(1, Instant::now()))).await;
        }
    }

    fn has_denied_entry(&self, namespace: &str) -> bool {
        let ledger = self.ledger.lock();
        let mut entries = ledger.entries.values();
        entries.any(|entry| entry.is_in(namespace) && entry.hold == Some(Hold::Denied))
    }

    /// A denied listing is an empty one, but a denied read is 403 even where there is no Variable.
    async fn silent_denial(&self, namespace: &str) -> Option<ApiError> {
        if self
            .ledger
            .lock()
            .entries
            .values()
            .any(|entry| entry.is_in(namespace))
        {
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
            let place = Variable {
                namespace,
                path: format!("{}{PROBE}", self.prefix),
                ..Variable::default()
            };
            let refusal = self.read(&place).await.err();
            denial = Some(refusal.filter(|error| error.has_status(StatusCode::FORBIDDEN))?);
        }
        denial
    }

    /// Returns the listing to wait on next.
    async fn read_changes(
        &self,
        namespace: &str,
        watch: &mut Watch<'_>,
        last: Option<Listing>,
    ) -> Result<Listing, ApiError> {
        let listing = watch.next(last.as_ref()).await?;
        // After a break or a fall, the same index may stand for another write.
        let is_continuous = last.is_some_and(|last| last.index <= listing.index);
        let mut listed = listing.variables.clone();
        // Of two paths that differ only in letter case, the one written last counts.
        listed.sort_by_key(|variable| variable.modify_index);
        let listed: BTreeMap<_, _> = listed
            .into_iter()
            .filter_map(|v| Some((self.service_of(&v)?, v)))
            .collect();

        let mut known = self.ledger.lock().entries.clone();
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
            .filter(|(_, entry)| entry.hold != Some(Hold::Lost));
        to_read.extend(
            vanished.map(|(service, entry)| (service, entry.variable.clone(), Some(entry))),
        );

        let reads = stream::iter(to_read).map(|(service, place, before)| async move {
            Ok((service, self.read_entry(place, before).await?))
        });
        let changes = reads.buffer_unordered(READS_AT_ONCE).try_collect().await?;
        self.ledger.lock().apply(changes);
        Ok(listing)
    }

    async fn read_entry(
        &self,
        place: Variable,
        before: Option<Entry>,
    ) -> Result<Option<Entry>, ApiError> {
        let held = |entry: Entry, hold| Entry {
            hold: Some(hold),
            ..entry
        };
        match self.read(&place).await {
            Ok(Some(variable)) => Ok(Some(Entry::new(variable))),
            Ok(None) => {
                let Some(entry) = before else {
                    return Ok(None);
                };
                // A deletion raises the index of all Variables past the Variable's own, for good.
                // The index is read anew, since the listing may be from before the deletion.
                let index = self.index(&place.namespace).await?;
                Ok((index <= entry.variable.modify_index).then(|| held(entry, Hold::Lost)))
            }
            Err(error) if error.has_status(StatusCode::FORBIDDEN) => Ok(Some(held(
                before.unwrap_or_else(|| Entry::new(place)),
                Hold::Denied,
            ))),
            Err(error) => Err(error),
        }
    }

    fn service_of(&self, variable: &Variable) -> Option<String> {
        let name = variable.path.strip_prefix(&self.prefix)?;
        (!name.is_empty() && !name.contains('/')).then(|| service_key(&variable.namespace, name))
    }
}
