//! Tagway's copy of Nomad's services and allocations.
//!
//! The follower makes it from one full list, and applies the events that came after that list.
//! Indexes decide between an event and a read, so the older never undoes the newer.

mod repair;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;

pub(super) use self::repair::{ReadPlan, ReadResults};
use super::client::{Client, MAX_CONCURRENT_READS};
use super::events::{Change, Event};
use super::records::{Allocation, Registration, service_key};
use super::settings::Namespaces;
use super::versions::{JobVersions, VersionAt};
use crate::api::{ApiError, or_default};
use crate::feed;
use crate::model::Selector;

/// The services and live allocations in the followed namespaces.
#[derive(Default)]
pub(super) struct Catalog {
    /// The allocations that have not ended, by id.
    pub allocations: HashMap<String, Allocation>,
    pub versions: JobVersions,
    /// The index of the latest change to any registration.
    pub index: u64,
    services: BTreeMap<String, Service>,
    /// The indexes of the last full list, by the `?namespace=` that was listed.
    listed_at: HashMap<String, Indexes>,
    /// The index of each service's last read. It outlives the service, so that a late event cannot
    /// bring back what a read found gone.
    read_at: HashMap<ServiceName, u64>,
    /// The keys of the services that each allocation has registered.
    keys: HashMap<String, BTreeSet<String>>,
}

/// The indexes of Nomad's two tables.
#[derive(Clone, Copy)]
pub(super) struct Indexes {
    pub allocations: u64,
    pub services: u64,
}

/// A namespace and a name. Names that differ only in letter case are one service to tagway.
pub(super) type ServiceName = (String, String);

#[derive(Default)]
struct Service {
    followed: bool,
    /// The names that were listed and have yet to be read, with their tags.
    unread: BTreeMap<ServiceName, Vec<String>>,
    registrations: BTreeMap<String, Registration>,
}

/// The services and allocations that a batch of events, or a repair, has changed.
#[derive(Default)]
pub(super) struct CatalogChanges {
    pub services: BTreeSet<String>,
    pub allocations: BTreeSet<String>,
    /// Registrations that went, even if they came back within the batch.
    pub deregistered: Vec<Registration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ListedNamespace {
    namespace: String,
    #[serde(deserialize_with = "or_default")]
    services: Vec<ListedService>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ListedService {
    service_name: String,
    #[serde(deserialize_with = "or_default")]
    tags: Vec<String>,
}

impl Catalog {
    /// Lists the allocations and the services' names. Also returns the id of every allocation that
    /// Nomad remembers, ended or not.
    pub async fn list(
        client: &Client,
        namespaces: &Namespaces,
    ) -> Result<(Self, HashSet<String>), ApiError> {
        let mut catalog = Self::default();
        let mut remembered = HashSet::new();
        for scope in namespaces.names() {
            let (allocations, services) = tokio::try_join!(
                client.get_in(&scope, &["allocations"]),
                client.get_in(&scope, &["services"]),
            )?;
            for allocation in allocations.json::<Vec<Allocation>>()? {
                remembered.insert(allocation.id.clone());
                catalog.set_allocation(allocation);
            }
            for ListedNamespace {
                namespace,
                services,
            } in services.json::<Vec<_>>()?
            {
                for ListedService { service_name, tags } in services {
                    let service = catalog
                        .services
                        .entry(service_key(&namespace, &service_name));
                    service
                        .or_default()
                        .unread
                        .insert((namespace.clone(), service_name), tags);
                }
            }
            let indexes = Indexes {
                allocations: allocations.index()?,
                services: services.index()?,
            };
            catalog.index = catalog.index.max(indexes.services);
            catalog.listed_at.insert(scope, indexes);
        }
        Ok((catalog, remembered))
    }

    /// The indexes up to which the lists of all namespaces are complete.
    pub fn listed_indexes(&self) -> Indexes {
        let lists = || self.listed_at.values();
        Indexes {
            allocations: lists().map(|list| list.allocations).min().unwrap_or(0),
            services: lists().map(|list| list.services).min().unwrap_or(0),
        }
    }

    pub fn service_keys(&self) -> BTreeSet<String> {
        self.services.keys().cloned().collect()
    }

    /// Starts to follow those of `keys` that are selected, or that `was_followed`. A service stays
    /// followed while it is registered, since a canary or a new version may lack the tags.
    pub async fn follow(
        &mut self,
        client: &Client,
        keys: &BTreeSet<String>,
        selector: &Selector,
        was_followed: impl Fn(&str) -> bool,
    ) -> Result<(), ApiError> {
        let mut followed = Vec::new();
        for key in keys {
            let Some(service) = self.services.get_mut(key) else {
                continue;
            };
            let registered = service.registrations.values().map(|r| &r.tags);
            let mut tags = service.unread.values().chain(registered);
            service.followed = service.followed
                || was_followed(key)
                || tags.any(|tags| selector.selects(key, tags));
            if service.followed {
                followed.push(key);
            }
        }
        self.read(client, followed).await
    }

    /// The tags of each of `keys`: those of all its instances together.
    pub fn tags(&self, keys: &BTreeSet<String>) -> BTreeMap<String, Vec<String>> {
        let tags = |key: &String| {
            let all = self.services.get(key).into_iter().flat_map(|service| {
                let registered = service.registrations.values().map(|r| &r.tags);
                service.unread.values().chain(registered).flatten()
            });
            let distinct = all.collect::<BTreeSet<_>>().into_iter();
            (key.clone(), distinct.cloned().collect())
        };
        keys.iter().map(tags).collect()
    }

    /// Reads those of `keys` that have only been listed.
    pub async fn read(&mut self, client: &Client, keys: Vec<&String>) -> Result<(), ApiError> {
        let unread: Vec<_> = keys
            .into_iter()
            .filter_map(|key| self.services.get(key))
            .flat_map(|service| service.unread.keys().cloned())
            .collect();
        let reads = unread.into_iter().map(|name| async move {
            let response = client.get_in(&name.0, &["service", &name.1]).await?;
            Ok::<_, ApiError>((
                name,
                response.index()?,
                response.json::<Vec<Registration>>()?,
            ))
        });
        let mut reads = stream::iter(reads).buffer_unordered(MAX_CONCURRENT_READS);
        while let Some((name, index, registrations)) = reads.try_next().await? {
            let service = self
                .services
                .entry(service_key(&name.0, &name.1))
                .or_default();
            service
                .registrations
                .retain(|_, old| old.service_name != name.1);
            service.unread.remove(&name);
            self.read_at.insert(name, index);
            self.index = self.index.max(index);
            registrations.into_iter().for_each(|new| self.register(new));
        }
        Ok(())
    }

    /// Applies `events`, except those that a list or a read has overtaken.
    pub fn apply(&mut self, events: Vec<Event>, namespaces: &Namespaces) -> CatalogChanges {
        let mut touched = CatalogChanges::default();
        for Event { index, change } in events {
            match change {
                Change::Allocation(allocation) => {
                    let listed = self.listed_at(&allocation.namespace, namespaces);
                    if listed.is_some_and(|listed| index > listed.allocations) {
                        self.change_allocation(allocation, &mut touched);
                    }
                }
                Change::Registered(new) if self.is_unseen(&new, index, namespaces) => {
                    self.index = self.index.max(index);
                    touched.services.insert(new.key());
                    self.register(new);
                }
                Change::Deregistered(old) if self.is_unseen(&old, index, namespaces) => {
                    self.index = self.index.max(index);
                    touched.services.insert(old.key());
                    self.deregister(&old);
                    touched.deregistered.push(old);
                }
                Change::Registered(_) | Change::Deregistered(_) => {}
            }
        }
        touched
    }

    /// A service's registrations. Empty unless the service is followed.
    pub fn registrations(&self, key: &str) -> impl Iterator<Item = &Registration> {
        let followed = self.services.get(key).filter(|service| service.followed);
        followed
            .into_iter()
            .flat_map(|service| service.registrations.values())
    }

    /// The feed's record of an allocation. `None` once the allocation has ended.
    pub fn facts_of(&self, id: &str) -> Option<feed::Allocation> {
        Some(self.allocations.get(id)?.facts(self.versions.of(id)))
    }

    /// Takes in a job version that was read, unless the allocation has ended meanwhile.
    pub fn record_version(&mut self, id: &str, read: VersionAt) {
        if let Some(allocation) = self.allocations.get(id) {
            self.versions.record(allocation, read);
        }
    }

    pub fn services_of(&self, allocation: &str) -> impl Iterator<Item = &String> {
        self.keys.get(allocation).into_iter().flatten()
    }

    /// An allocation's registrations in the services that are followed.
    pub fn registrations_of(&self, allocation: &str) -> impl Iterator<Item = &Registration> {
        self.services_of(allocation)
            .flat_map(|key| self.registrations(key))
            .filter(move |registration| registration.allocation == allocation)
    }

    fn listed_at(&self, namespace: &str, namespaces: &Namespaces) -> Option<&Indexes> {
        self.listed_at.get(match namespaces {
            Namespaces::All => Namespaces::WILDCARD,
            Namespaces::Named(_) => namespace,
        })
    }

    /// Whether an event at `index` is newer than the last read or list of its service.
    fn is_unseen(&self, registration: &Registration, index: u64, namespaces: &Namespaces) -> bool {
        let name = registration.name();
        let read_at = self.read_at.get(&name);
        let listed = self.listed_at(&name.0, namespaces);
        listed.is_some_and(|listed| index > *read_at.unwrap_or(&listed.services))
    }

    fn change_allocation(&mut self, allocation: Allocation, touched: &mut CatalogChanges) {
        let services = self.services_of(&allocation.id).cloned();
        touched.services.extend(services);
        touched.allocations.insert(allocation.id.clone());
        self.set_allocation(allocation);
    }

    fn set_allocation(&mut self, allocation: Allocation) {
        self.versions.observe(&allocation);
        if allocation.has_ended() {
            self.allocations.remove(&allocation.id);
        } else {
            self.allocations.insert(allocation.id.clone(), allocation);
        }
    }

    fn register(&mut self, new: Registration) {
        self.keys
            .entry(new.allocation.clone())
            .or_default()
            .insert(new.key());
        let service = self.services.entry(new.key()).or_default();
        service.registrations.insert(new.id.clone(), new);
    }

    fn deregister(&mut self, old: &Registration) {
        let key = old.key();
        let Some(service) = self.services.get_mut(&key) else {
            return;
        };
        service.registrations.remove(&old.id);
        let has_more = service
            .registrations
            .values()
            .any(|r| r.allocation == old.allocation);
        if !has_more && let Some(keys) = self.keys.get_mut(&old.allocation) {
            keys.remove(&key);
            if keys.is_empty() {
                self.keys.remove(&old.allocation);
            }
        }
        if service.registrations.is_empty() && service.unread.is_empty() {
            self.services.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_events_after_the_list_and_in_its_namespaces_count() {
        let mut catalog = Catalog::default();
        let indexes = Indexes {
            allocations: 20,
            services: 10,
        };
        catalog.listed_at.insert("default".into(), indexes);
        let namespaces = Namespaces::Named(["default".to_owned()].into());
        let events = [
            (10, "default"),
            (11, "default"),
            (21, "default"),
            (22, "other"),
        ]
        .map(|(index, namespace)| {
            let id = index.to_string();
            let record = json!({"ID": id, "ServiceName": id, "Namespace": namespace});
            let service = Change::Registered(Registration::deserialize(&record).unwrap());
            let allocation = Change::Allocation(Allocation::deserialize(&record).unwrap());
            [service, allocation].map(|change| Event { index, change })
        });
        let touched = catalog.apply(events.into_iter().flatten().collect(), &namespaces);
        assert_eq!(Vec::from_iter(touched.services), ["11", "21"]);
        assert_eq!(Vec::from_iter(touched.allocations), ["21"]);
    }
}
