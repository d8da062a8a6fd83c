//! Traffic policy in the state folder, for use without Consul or Nomad: one file that people may edit.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use crate::state_file::{StateError, StateFile, Syntax};
use crate::{Feed, FileWatch, POLICY_KEYS, PolicyKeys, WriteError, watch_file};

type Policies = BTreeMap<String, PolicyKeys>;

/// Follows edits to `policy.toml` until the last clone is dropped.
#[derive(Debug, Clone)]
pub struct LocalPolicy {
    store: Arc<Mutex<Store>>,
    _follower: Option<Arc<AbortOnDropHandle<()>>>,
}

#[derive(Debug)]
struct Store {
    feed: Feed,
    file: Option<StateFile>,
    published: Policies,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    /// Checked by `StateFile`.
    #[serde(rename = "format", skip_serializing)]
    _format: IgnoredAny,
    #[serde(default, skip_serializing_if = "Policies::is_empty")]
    services: Policies,
}

impl LocalPolicy {
    /// Publishes what is stored before it returns. Without `state_dir`, policy lives in memory.
    pub fn start(feed: &Feed, state_dir: Option<&Path>) -> Self {
        let file = state_dir.map(|dir| StateFile::new(dir, "policy.toml", Syntax::Toml, 1));
        let watch = file.as_ref().and_then(|file| watch(feed, file));
        let mut store = Store {
            feed: feed.clone(),
            file,
            published: Policies::new(),
        };
        store.reload().ok();
        let store = Arc::new(Mutex::new(store));
        let follower = watch.map(|watch| tokio::spawn(follow(watch, store.clone())));
        Self {
            store,
            _follower: follower.map(AbortOnDropHandle::new).map(Arc::new),
        }
    }

    /// Stores and publishes what `edit` makes of the service's keys, and returns that.
    pub async fn update_policy(
        &self,
        service: &str,
        edit: impl Fn(&mut PolicyKeys) -> Result<(), String> + Send + Sync,
    ) -> Result<PolicyKeys, WriteError> {
        let service = service.to_lowercase();
        let mut store = self.store.clone().lock_owned().await;
        // Reading first keeps a hand edit that the watch has yet to report, and a broken file.
        let mut store = off_runtime(move || store.reload().map(|()| store)).await?;

        let mut policies = store.published.clone();
        let mut keys = policies.remove(&service).unwrap_or_default();
        edit(&mut keys).map_err(WriteError::Refused)?;
        if !keys.is_empty() {
            policies.insert(service, keys.clone());
        }
        off_runtime(move || store.save(policies)).await?;
        Ok(keys)
    }
}

impl Store {
    /// A failure is listed as a problem, as well as returned.
    fn reload(&mut self) -> Result<(), StateError> {
        let Some(file) = &self.file else {
            return Ok(());
        };
        let read = (file.read().map(|written: Written| written.services))
            .and_then(|services| normalise(services).map_err(|cause| file.error(cause)));
        let problem = (read.as_ref().err()).map(|e| e.problem("the last good policy stands"));
        self.feed.set_problem("policy/file", problem);
        read.map(|policies| self.publish(policies))
    }

    fn save(&mut self, policies: Policies) -> Result<(), StateError> {
        let written = Written {
            services: policies,
            ..Written::default()
        };
        if let Some(file) = &self.file
            && written.services != self.published
        {
            if !self.feed.may_save() {
                return Err(file.error("belongs to the process that has taken over".to_owned()));
            }
            file.write(&written)?;
        }
        self.publish(written.services);
        Ok(())
    }

    fn publish(&mut self, policies: Policies) {
        let old = std::mem::replace(&mut self.published, policies);
        let new = &self.published;
        let changed: BTreeSet<_> = (old.keys().chain(new.keys()))
            .filter(|&service| old.get(service) != new.get(service))
            .collect();
        if !changed.is_empty() {
            let with_keys =
                |name: &String| (name.clone(), new.get(name).cloned().unwrap_or_default());
            self.feed
                .publish_policies(changed.into_iter().map(with_keys));
        }
    }
}

/// Puts names in lower case and refuses unknown keys, so that a typo is not a silent deletion.
fn normalise(written: Policies) -> Result<Policies, String> {
    let mut policies = Policies::new();
    for (service, keys) in written {
        for (key, value) in keys {
            let key = key.to_lowercase();
            if !POLICY_KEYS.contains(&key.as_str()) {
                let known = POLICY_KEYS.join(", ");
                return Err(format!(
                    "{service:?} has the key {key:?}, which is none of {known}"
                ));
            }
            let keys = policies.entry(service.trim().to_lowercase()).or_default();
            if keys.insert(key.clone(), value).is_some() {
                return Err(format!("{service:?} has the key {key:?} twice"));
            }
        }
    }
    Ok(policies)
}

fn watch(feed: &Feed, file: &StateFile) -> Option<FileWatch> {
    let watch = file.create_folder().and_then(|()| {
        watch_file(file.path()).map_err(|error| file.error(format!("cannot be watched: {error}")))
    });
    let problem = (watch.as_ref().err()).map(|e| e.problem("edits by hand need a restart"));
    feed.set_problem("policy/watch", problem);
    watch.ok()
}

async fn follow(mut watch: FileWatch, store: Arc<Mutex<Store>>) {
    loop {
        watch.changed().await;
        let mut store = store.clone().lock_owned().await;
        off_runtime(move || store.reload()).await.ok();
    }
}

async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StateError> + Send + 'static,
) -> Result<T, WriteError> {
    match spawn_blocking(work).await {
        Ok(result) => result.map_err(|error| WriteError::Store(error.to_string())),
        Err(error) => Err(WriteError::Store(error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::testing::{in_time, listed};

    const BLUE: &str = "format = 1\r\n[services.Shop]\r\nColor-Live-Pool = 'blue'\r\n";

    fn keys<const N: usize>(pairs: [(&str, &str); N]) -> PolicyKeys {
        pairs.map(|(k, v)| (k.to_owned(), v.to_owned())).into()
    }

    async fn set_split(policy: &LocalPolicy) -> Result<PolicyKeys, WriteError> {
        let edit = |stored: &mut PolicyKeys| {
            stored.extend(keys([("split", "blue=1")]));
            Ok(())
        };
        policy.update_policy("SHOP", edit).await
    }

    async fn next_keys(feed: &Feed) -> PolicyKeys {
        in_time(feed.changes()).await.policies["shop"].clone()
    }

    #[tokio::test]
    async fn a_write_keeps_a_hand_edit_and_survives_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let policy = LocalPolicy::start(&Feed::default(), Some(folder.path()));
        fs::write(folder.path().join("policy.toml"), BLUE).unwrap();
        let both = keys([("color-live-pool", "blue"), ("split", "blue=1")]);
        assert_eq!(set_split(&policy).await.unwrap(), both);

        let feed = Feed::default();
        let _restarted = LocalPolicy::start(&feed, Some(folder.path()));
        assert_eq!(next_keys(&feed).await, both);
    }

    #[tokio::test]
    async fn hand_edits_apply_but_a_broken_file_changes_nothing() {
        let (folder, feed) = (tempfile::tempdir().unwrap(), Feed::default());
        let path = folder.path().join("policy.toml");
        let policy = LocalPolicy::start(&feed, Some(folder.path()));
        fs::write(&path, BLUE).unwrap();
        assert_eq!(next_keys(&feed).await, keys([("color-live-pool", "blue")]));

        for (broken, cause) in [
            ("", "missing field"),
            ("format = 1\n[service.shop]", "line 2"),
            ("format = 1\n[services.shop]\nlive = 'green'", "none of"),
        ] {
            fs::write(&path, broken).unwrap();
            listed(&feed, cause).await;
            assert!(matches!(
                set_split(&policy).await,
                Err(WriteError::Store(_))
            ));
            assert_eq!(fs::read_to_string(&path).unwrap(), broken);
            assert_eq!(policy.store.lock().await.published.len(), 1);
        }

        fs::write(&path, "format = 1").unwrap();
        assert_eq!(next_keys(&feed).await, keys([]));
        assert_eq!(feed.problems(), []);
    }
}
