//! Follows the Variables under the prefix, with one blocking query for each namespace.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use tagway_config::Problem;
use tokio::time::Instant;

use super::ledger::{Entry, Hold, Variable};
use super::{Error, Namespaces, Store};
use crate::Feed;
use crate::backoff::{self, Pace};
use crate::nomad::follower::visible_namespaces;
use crate::nomad::records::service_key;

const FIRST_READ: &str = "policy";
/// Short, since a token that gains or loses a right wakes no query.
const WAIT: Duration = Duration::from_secs(10);
const READS_AT_ONCE: usize = 4;
/// A name to try the right to read on. It need not exist.
const PROBE: &str = "tagway";

/// Keeps instances from serving before their policy is known, until every clone has been dropped.
struct FirstRead(Feed);

impl Drop for FirstRead {
    fn drop(&mut self) {
        self.0.release(FIRST_READ);
    }
}

impl Store {
    pub(super) fn follow(self: &Arc<Self>, has_saved_policy: bool) {
        let limit = Duration::from_secs(if has_saved_policy { 1 } else { 10 });
        self.feed.hold_back(FIRST_READ, limit);
        let first_read = Arc::new(FirstRead(self.feed.clone()));
        for namespace in self.namespaces.names() {
            tokio::spawn(self.clone().follow_namespace(namespace, first_read.clone()));
        }
    }

    async fn follow_namespace(self: Arc<Self>, namespace: String, first_read: Arc<FirstRead>) {
        let mut pace = Pace::new(Duration::from_millis(25), 4);
        let (mut index, mut failures, mut first_read) = (None, 0, Some(first_read));
        loop {
            // An error leaves no index: Nomad may be back with a lower one.
            let outcome = self.read_changes(&namespace, index.take()).await;
            let denied = match &outcome {
                Ok(_) => self.silent_denial(&namespace).await,
                Err(error) => error.is(StatusCode::FORBIDDEN).then(|| error.clone()),
            };
            let is_denied = denied.is_some();
            let problem = denied.map(|error| {
                let right = format!("the right to read the Variables {}*", self.prefix);
                let error = error.needing(&right, &namespace);
                Problem::new("policy-denied", format!("the last policy stands: {error}"))
            });
            // One failure may be a blip, which must not let the wrong color serve.
            if outcome.is_ok() || is_denied || failures > 0 {
                drop(first_read.take());
            }
            self.feed
                .set_problem(&format!("nomad/variables/{namespace}"), problem);
            (index, failures) = match outcome {
                // A blocking query keeps the rights that it began with, so it would miss a grant.
                Ok(index) if !is_denied => (Some(index), 0),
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

    /// A denied listing is an empty one, but a denied read is 403 even where there is no Variable.
    async fn silent_denial(&self, namespace: &str) -> Option<Error> {
        if (self.ledger.lock().entries.values()).any(|entry| entry.is_in(namespace)) {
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
            denial = Some(refusal.filter(|error| error.is(StatusCode::FORBIDDEN))?);
        }
        denial
    }

    /// Returns the index to wait on next.
    async fn read_changes(&self, namespace: &str, after: Option<u64>) -> Result<u64, Error> {
        let url = self.client.url(
            ["vars"],
            &[("namespace", namespace), ("prefix", &self.prefix)],
        );
        let reply = match after {
            Some(index) => self.client.watch(url, index, WAIT).await?,
            None => self.client.get(url).await?,
        };
        let (index, mut listed) = (reply.index()?, reply.json::<Vec<Variable>>()?);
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
                after.is_some()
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
            Ok((service, self.read_entry(place, before, index).await?))
        });
        let changes = reads.buffer_unordered(READS_AT_ONCE).try_collect().await?;
        self.ledger.lock().apply(changes);
        Ok(index)
    }

    async fn read_entry(
        &self,
        place: Variable,
        before: Option<Entry>,
        index: u64,
    ) -> Result<Option<Entry>, Error> {
        let held = |entry: Entry, hold| Entry {
            hold: Some(hold),
            ..entry
        };
        match self.read(&place).await {
            Ok(Some(variable)) => Ok(Some(Entry::new(variable))),
            // A deletion would have raised the index past the Variable's own.
            Ok(None) => Ok(before
                .filter(|entry| index <= entry.variable.modify_index)
                .map(|entry| held(entry, Hold::Lost))),
            Err(error) if error.is(StatusCode::FORBIDDEN) => Ok(Some(held(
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
