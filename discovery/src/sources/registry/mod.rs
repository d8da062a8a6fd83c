//! The built-in registry: instances from the config file, and those that register through the admin
//! API.
//!
//! The config file's instances are called *fixed*, and the API cannot change them. Each [`entry`]
//! runs its own checks and TTL, and [`persistence`] saves the registered ones.

mod entry;
mod persistence;
mod saved;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tagway_config::{Registration, check_name};

use self::entry::{Definition, Entry};
pub use self::persistence::Registrations;
use self::saved::{Definitions, SavedRegistrations};
use crate::feed::Feed;
use crate::model::Source;
use crate::sources::prober::Prober;

const MAX_INSTANCES: usize = 10_000;
/// How long readiness waits for the first probes after a start.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Why the registry refused a change.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("{0}")]
    Invalid(String),
    /// The instance belongs to the config file, or the registry to another process.
    #[error("{0}")]
    Fixed(String),
    #[error("{0}")]
    Full(String),
}

/// The effect of a registration.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Put {
    Created,
    Changed,
    /// The definition was the same, so only its TTL began again.
    Renewed,
}

/// The registry. It runs checks and expires registrations until the last clone is dropped.
#[derive(Debug, Clone)]
pub struct Registry(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    feed: Feed,
    state: Mutex<State>,
    saved: Option<Arc<tokio::sync::Mutex<SavedRegistrations>>>,
    prober: Prober,
}

/// A service's name in lower case, and an instance id.
type InstanceKey = (String, String);

#[derive(Debug)]
struct State {
    entries: BTreeMap<InstanceKey, Entry>,
    next_order: u64,
    /// Whether the file or its backup may lack a change.
    unsaved: bool,
    /// Whether the last write reached neither the file nor its backup.
    save_failed: bool,
    frozen: bool,
}

impl Registry {
    /// `fixed` holds the config file's instances as service, id and registration. Without
    /// `state_dir`, registrations last as long as the process.
    pub fn start(
        feed: &Feed,
        state_dir: Option<&Path>,
        fixed: Vec<(String, String, Registration)>,
    ) -> Self {
        feed.expect_source(Source::Registry);
        let mut saved = state_dir.map(|dir| SavedRegistrations::new(feed.problem_reporter(), dir));
        let restored = saved.as_mut().map(SavedRegistrations::load);
        let registry = Self(Arc::new(Shared {
            feed: feed.clone(),
            state: Mutex::new(State {
                entries: BTreeMap::new(),
                next_order: Definition::FIRST_DYNAMIC_ORDER,
                unsaved: restored.as_ref().is_some_and(|all| !all.is_empty()),
                save_failed: false,
                frozen: false,
            }),
            saved: saved.map(tokio::sync::Mutex::new).map(Arc::new),
            prober: Prober::default(),
        }));
        registry.restore(restored.unwrap_or_default());
        registry.set_fixed(fixed);
        registry.finish_loading();
        if state_dir.is_some() {
            registry.keep_saved();
        }
        registry
    }

    /// Replaces the config file's instances. They displace any registered under the same id.
    pub fn set_fixed(&self, fixed: Vec<(String, String, Registration)>) {
        let definitions: BTreeMap<_, _> = fixed
            .into_iter()
            .zip(0..)
            .map(|((service, id, registration), order)| Definition {
                service,
                id,
                order,
                registration,
            })
            .map(|definition| (definition.key(), definition))
            .collect();
        let mut state = self.0.state.lock();
        let mut changed = BTreeSet::new();
        state.entries.retain(|key, entry| {
            let dropped = entry.definition.is_fixed() && !definitions.contains_key(key);
            if dropped {
                changed.insert(key.0.clone());
            }
            !dropped
        });
        for ((service, _), definition) in definitions {
            if self.insert(&mut state, definition) {
                changed.insert(service);
            }
        }
        self.publish(&state, changed);
        if state.unsaved {
            self.save();
        }
    }

    /// Replaces the instance's whole definition and renews its TTL. True if it is new.
    pub async fn put(
        &self,
        service: &str,
        id: &str,
        registration: Registration,
    ) -> Result<bool, RegistryError> {
        Ok(self.register(service, id, registration).await? == Put::Created)
    }

    /// As `put`, but tells a change from a mere renewal.
    pub async fn register(
        &self,
        service: &str,
        id: &str,
        registration: Registration,
    ) -> Result<Put, RegistryError> {
        check_name(service)
            .and(check_name(id))
            .and(registration.validate())
            .map_err(RegistryError::Invalid)?;
        let outcome = {
            let key = key(service, id);
            let mut state = self.0.state.lock();
            state.ensure_not_frozen()?;
            let order = state
                .dynamic_entry(&key)?
                .map(|entry| entry.definition.order);
            if order.is_none() && state.entries.len() >= MAX_INSTANCES {
                let limit = format!("the registry holds at most {MAX_INSTANCES} instances");
                return Err(RegistryError::Full(limit));
            }
            let definition = Definition {
                service: service.to_owned(),
                id: id.to_owned(),
                order: order.unwrap_or(state.next_order),
                registration,
            };
            let changed = self.insert(&mut state, definition);
            if changed {
                state.unsaved = true;
                self.publish(&state, [key.0]);
            }
            match order {
                None => Put::Created,
                Some(_) if changed => Put::Changed,
                Some(_) => Put::Renewed,
            }
        };
        self.save().await.ok();
        Ok(outcome)
    }

    /// Deregisters an instance. Returns true if it existed.
    pub async fn delete(&self, service: &str, id: &str) -> Result<bool, RegistryError> {
        let existed = {
            let key = key(service, id);
            let mut state = self.0.state.lock();
            state.ensure_not_frozen()?;
            let existed = state.dynamic_entry(&key)?.is_some();
            if existed {
                self.remove(&mut state, &key);
            }
            existed
        };
        self.save().await.ok();
        Ok(existed)
    }

    /// Waits, for a few seconds at most, until every check has had its first result.
    pub async fn first_checks(&self) {
        let results = join_all(self.first_results());
        tokio::time::timeout(FIRST_PROBE_TIMEOUT, results)
            .await
            .ok();
    }

    fn first_results(&self) -> Vec<impl Future<Output = ()> + use<>> {
        let state = self.0.state.lock();
        state
            .entries
            .values()
            .flat_map(Entry::first_results)
            .collect()
    }

    /// Inserts saved registrations. Each TTL starts afresh: its owner had no way to renew it while
    /// tagway was down.
    fn restore(&self, definitions: Definitions) {
        let mut state = self.0.state.lock();
        for definition in definitions.into_values() {
            self.insert(&mut state, definition);
        }
    }

    /// Reports the registry as loaded once its checks have their first results. Checks start
    /// critical, so loading sooner would refuse healthy instances' traffic.
    fn finish_loading(&self) {
        let first_results = self.first_results();
        let registry = self.clone();
        let finish = move || {
            let state = registry.0.state.lock();
            let services = state.entries.keys().map(|(service, _)| service.clone());
            registry.publish(&state, services.collect::<BTreeSet<_>>());
            registry.0.feed.set_loaded(Source::Registry);
        };
        if first_results.is_empty() {
            return finish();
        }
        tokio::spawn(async move {
            tokio::time::timeout(FIRST_PROBE_TIMEOUT, join_all(first_results))
                .await
                .ok();
            finish();
        });
    }

    /// Adds or replaces an entry. Returns true if the definition differs from the one it replaces.
    fn insert(&self, state: &mut State, definition: Definition) -> bool {
        let key = definition.key();
        let old = state.entries.remove(&key);
        let old_definition = old.as_ref().map(|old| &old.definition);
        let changed = old_definition != Some(&definition);
        state.unsaved |= definition.is_fixed() && old_definition.is_some_and(|old| !old.is_fixed());
        state.next_order = state.next_order.max(definition.order.saturating_add(1));
        state.entries.insert(key, Entry::new(self, definition, old));
        changed
    }

    fn remove(&self, state: &mut State, key: &InstanceKey) {
        state.entries.remove(key);
        state.unsaved = true;
        self.publish(state, [key.0.clone()]);
    }

    /// Publishes `services`. The caller holds the lock on `state`, so a stale list is never
    /// published after a newer one.
    fn publish(&self, state: &State, services: impl IntoIterator<Item = String>) {
        let with_instances = |service: String| {
            let instances = state
                .entries
                .range((service.clone(), String::new())..)
                .take_while(|((name, _), _)| *name == service)
                .map(|(_, entry)| entry.instance())
                .collect::<Vec<_>>();
            let tags = instances.iter().flat_map(|instance| instance.tags.clone());
            self.0
                .feed
                .record_tags(Source::Registry, [(service.clone(), tags.collect())]);
            (service, instances)
        };
        let services: Vec<_> = services.into_iter().map(with_instances).collect();
        if !services.is_empty() {
            self.0.feed.publish(Source::Registry, services);
        }
    }

    fn handle(&self, key: InstanceKey) -> EntryHandle {
        let registry = Arc::downgrade(&self.0);
        EntryHandle { registry, key }
    }
}

impl State {
    /// The entry at `key`, if any. Fails if the config file defines it.
    fn dynamic_entry(&self, key: &InstanceKey) -> Result<Option<&Entry>, RegistryError> {
        match self.entries.get(key) {
            Some(entry) if entry.definition.is_fixed() => Err(RegistryError::Fixed(format!(
                "{}/{} is defined in the config file: change it there",
                key.0, key.1
            ))),
            entry => Ok(entry),
        }
    }

    fn ensure_not_frozen(&self) -> Result<(), RegistryError> {
        if self.frozen {
            let cause = "this process is leaving, and takes no more changes: try again";
            return Err(RegistryError::Fixed(cause.to_owned()));
        }
        Ok(())
    }

    /// The definitions of all instances but the config file's.
    fn definitions(&self) -> Definitions {
        self.entries
            .iter()
            .filter(|(_, entry)| !entry.definition.is_fixed())
            .map(|(key, entry)| (key.clone(), entry.definition.clone()))
            .collect()
    }
}

/// A handle through which an entry's tasks reach the registry without keeping it alive.
#[derive(Clone)]
struct EntryHandle {
    registry: Weak<Shared>,
    key: InstanceKey,
}

impl EntryHandle {
    fn health_changed(&self) {
        if let Some(registry) = self.registry.upgrade().map(Registry) {
            registry.publish(&registry.0.state.lock(), [self.key.0.clone()]);
        }
    }

    fn ttl_elapsed(&self) {
        let Some(registry) = self.registry.upgrade().map(Registry) else {
            return;
        };
        let mut state = registry.0.state.lock();
        // A renewal may have taken the lock first.
        if !state.frozen && state.entries.get(&self.key).is_some_and(Entry::has_expired) {
            let (service, instance) = &self.key;
            tracing::info!(service, instance, "a registration expired");
            registry.remove(&mut state, &self.key);
            registry.save();
        }
    }
}

fn key(service: &str, id: &str) -> InstanceKey {
    (service.to_ascii_lowercase(), id.to_owned())
}
