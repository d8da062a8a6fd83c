//! Follows the KV keys that hold Fabio's route commands, and publishes them to the feed.
//!
//! As with policy, a key that vanishes without being deleted stays in force, so that Consul's loss
//! of data does not change the routes.

use std::collections::BTreeSet;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use tagway_config::{FabioKeys, Problem};
use tokio::sync::watch;

use super::{KeyAbsence, KvPair, KvStore, PolicyProgress, is_outage};
use crate::api::{ApiError, backoff};
use crate::feed::{Feed, SavedCatalog};
use crate::model::Source;
use crate::sources::consul::audit::Servers;

const BOOKMARK: &str = "fabio";

/// The commands in force, as they are saved with the catalog. The field names are a stored format.
#[derive(Default, Serialize, Deserialize)]
struct KnownCommands {
    path: Option<String>,
    keys: FabioKeys,
    /// The keys that Consul came back without.
    lost: BTreeSet<String>,
    /// When the newest key was written.
    index: u64,
    servers: Servers,
}

#[derive(Default, PartialEq)]
struct CommandStatus {
    /// The path whose commands are published, or denied.
    answered: Option<String>,
    failure: Option<String>,
}

/// Keeps instances back until the commands are published, so that a deleted route is never served.
#[derive(Clone)]
pub(in crate::sources::consul) struct CommandLink {
    wanted: watch::Receiver<Option<String>>,
    status: watch::Receiver<CommandStatus>,
}

impl CommandLink {
    pub fn start(
        store: Arc<KvStore>,
        feed: &Feed,
        saved: &SavedCatalog,
        wanted: watch::Receiver<Option<String>>,
    ) -> Self {
        let (report, status) = watch::channel(CommandStatus::default());
        let known: KnownCommands = saved.bookmark(BOOKMARK);
        if wanted.borrow().is_some() {
            feed.publish_commands(&known.keys);
        }
        let follower = CommandFollower {
            store,
            feed: feed.clone(),
            known,
            report,
        };
        tokio::spawn(follower.run(wanted.clone()));
        Self { wanted, status }
    }

    /// Makes `progress` count as incomplete until the wanted commands are published, and adds their
    /// failure to it.
    pub(super) fn limit_progress(&self, progress: &mut PolicyProgress) {
        let status = self.status.borrow();
        if status.answered != *self.wanted.borrow() {
            progress.answered = None;
        }
        progress.failure = progress.failure.take().or(status.failure.clone());
    }

    pub(super) async fn changed(&mut self) {
        if self.status.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

struct CommandFollower {
    store: Arc<KvStore>,
    feed: Feed,
    known: KnownCommands,
    report: watch::Sender<CommandStatus>,
}

impl CommandFollower {
    async fn run(mut self, mut wanted: watch::Receiver<Option<String>>) {
        loop {
            let path = wanted.borrow().clone();
            let moved = async {
                if wanted.wait_for(|new| *new != path).await.is_err() {
                    std::future::pending().await
                }
            };
            match &path {
                Some(path) => tokio::select! {
                    () = moved => {}
                    () = self.follow(path) => {}
                },
                None => {
                    self.known = KnownCommands::default();
                    self.publish(None);
                    self.report.send_replace(CommandStatus::default());
                    moved.await;
                }
            }
        }
    }

    async fn follow(&mut self, path: &str) {
        let store = self.store.clone();
        let url = store.url(path, &[("recurse", "")]);
        let mut cursor = store.cursor("Fabio's route commands", url, path);
        let mut after_outage = true;
        let mut failures = 0;
        loop {
            let read = async {
                let epoch = cursor.epoch();
                let pairs = store.next_pairs(&mut cursor, path).await?;
                let servers = store
                    .servers_if(after_outage || cursor.epoch() != epoch)
                    .await?;
                self.apply_listing(path, pairs, servers).await
            };
            let error = read.await.err();
            after_outage = error
                .as_ref()
                .is_some_and(|error| after_outage || is_outage(error));
            failures = if error.is_none() { 0 } else { failures + 1 };
            self.report_status(path, error);
            if failures > 0 && cursor.failures() == 0 {
                cursor.rewind();
                backoff::wait(backoff::retry_delay(failures)).await;
            }
        }
    }

    /// Finds out why keys have vanished, and then publishes. `servers` is set after an outage.
    async fn apply_listing(
        &mut self,
        path: &str,
        pairs: Vec<KvPair>,
        servers: Option<Servers>,
    ) -> Result<(), ApiError> {
        let old = &self.known;
        let has_other_servers = |servers| old.servers.matches(servers) == Some(false);
        let rebuilt = servers.as_ref().is_some_and(has_other_servers);
        let mut denied = pairs.is_empty() && self.store.is_denied(path).await?;
        let mut new = KnownCommands {
            path: Some(path.to_owned()),
            index: pairs.iter().map(|p| p.modify_index).max().unwrap_or(0),
            servers: servers.unwrap_or_else(|| old.servers.clone()),
            keys: pairs.into_iter().map(decode).collect(),
            lost: BTreeSet::new(),
        };
        let is_same_path = old.path == new.path;
        for (key, text) in &old.keys {
            if !is_same_path || new.keys.contains_key(key) {
                continue;
            }
            if old.lost.contains(key) {
                new.lost.insert(key.clone());
            } else {
                let absence = self.store.explain_absence(key).await?;
                if absence == KeyAbsence::Denied {
                    denied = true;
                    new.index = new.index.max(old.index);
                } else if absence == KeyAbsence::Present {
                    // The listing is out of date. The next one brings the key's value.
                    new.index = new.index.max(old.index);
                } else if rebuilt || absence.is_unexplained(old.index) {
                    new.lost.insert(key.clone());
                } else {
                    continue;
                }
            }
            new.keys.insert(key.clone(), text.clone());
        }
        self.known = new;
        self.publish(denied.then_some(path));
        Ok(())
    }

    /// Reports the result of a read to the [`CommandLink`]. A denial counts as a completed read.
    fn report_status(&self, path: &str, error: Option<ApiError>) {
        let denied = error.as_ref().is_some_and(|error| !is_outage(error));
        if denied {
            self.publish(Some(path));
        }
        let failure = error.filter(is_outage).map(|error| error.to_string());
        let answered = match failure {
            None => Some(path.to_owned()),
            Some(_) => self.report.borrow().answered.clone(),
        };
        let status = CommandStatus { answered, failure };
        if *self.report.borrow() != status {
            self.report.send_replace(status);
        }
    }

    fn publish(&self, denied_path: Option<&str>) {
        let denied = denied_path.map(|path| {
            let message = format!(
                "Fabio's route commands are unknown, so the last known stand: the token lacks key_prefix {path:?} {{ policy = \"read\" }}"
            );
            Problem::new("commands-denied", message)
        });
        let lost = (!self.known.lost.is_empty()).then(|| {
            let keys = Vec::from_iter(self.known.lost.clone()).join(", ");
            let message = format!(
                "Consul came back without {keys}; the last known route commands stand until it is written again"
            );
            Problem::new("commands-held", message)
        });
        self.feed.set_problem("consul/fabio/denied", denied);
        self.feed.set_problem("consul/fabio/lost", lost);
        self.feed
            .set_bookmark(Source::Consul, BOOKMARK, &self.known);
        self.feed.publish_commands(&self.known.keys);
    }
}

fn decode(pair: KvPair) -> (String, String) {
    let bytes = BASE64_STANDARD.decode(pair.value.unwrap_or_default());
    let text = String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned();
    (pair.key, text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::testing::released_catalog;

    #[test]
    fn the_released_bookmark_is_read() {
        let saved = released_catalog("consul/state/catalog-consul.json");
        let before: KnownCommands = saved.bookmark(BOOKMARK);
        let command = "route add legacy legacy.test/ http://127.0.0.1:19007/";
        assert_eq!(before.path.as_deref(), Some("fabio/config"));
        assert_eq!(
            before.keys,
            [("fabio/config".into(), command.into())].into()
        );
        assert_eq!((before.index, before.lost.len()), (18, 0));

        let saved = released_catalog("consul/after-data-loss/catalog-consul.json");
        let after: KnownCommands = saved.bookmark(BOOKMARK);
        assert_eq!(after.lost, ["fabio/config".into()].into());
        assert_eq!(before.servers.matches(&after.servers), Some(false));
    }
}
