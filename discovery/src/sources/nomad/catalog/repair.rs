//! Brings the catalog up to date from plain reads that ran beside the event streams.
//!
//! The audit makes a [`ReadPlan`], and [`Catalog::repair`] takes in the results. A read never
//! undoes an event that is newer than it.

use std::collections::{BTreeSet, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;

use super::{Catalog, CatalogChanges, ListedNamespace, ServiceName};
use crate::api::ApiError;
use crate::sources::nomad::client::{Client, MAX_CONCURRENT_READS};
use crate::sources::nomad::events::Subject;
use crate::sources::nomad::records::{Allocation, Registration, service_key};
use crate::sources::nomad::settings::Namespaces;

/// A namespace and a job's id.
type JobName = (String, String);

/// The reads of one audit round.
#[derive(Default)]
pub struct ReadPlan {
    /// The values of `?namespace=` for which to list the allocations, and the services' names.
    pub allocations_in: Vec<String>,
    pub names_in: Vec<String>,
    pub services: Vec<ServiceName>,
}

/// The responses to a [`ReadPlan`].
pub struct ReadResults {
    allocations: Vec<ListResponse<Allocation>>,
    names: Vec<ListResponse<ListedNamespace>>,
    services: Vec<ListResponse<Registration>>,
}

/// The entries and index of one response.
struct ListResponse<T> {
    namespace: String,
    /// Empty unless one service was read.
    service: String,
    index: u64,
    entries: Vec<T>,
}

/// The differences that a round of reads found, and has applied to the catalog.
#[derive(Default)]
pub struct Repairs {
    pub touched: CatalogChanges,
    /// The subjects that differed, so that an event about each is due.
    pub subjects: Vec<Subject>,
    /// The jobs of the allocations that differed.
    pub jobs: HashSet<JobName>,
}

impl ReadPlan {
    pub fn is_empty(&self) -> bool {
        self.allocations_in.is_empty() && self.names_in.is_empty() && self.services.is_empty()
    }

    pub async fn read(self, client: &Client) -> Result<ReadResults, ApiError> {
        let whole = |namespaces: Vec<String>| -> Vec<ServiceName> {
            let unnamed = |namespace| (namespace, String::new());
            namespaces.into_iter().map(unnamed).collect()
        };
        Ok(ReadResults {
            allocations: read_each(client, "allocations", whole(self.allocations_in)).await?,
            names: read_each(client, "services", whole(self.names_in)).await?,
            services: read_each(client, "service", self.services).await?,
        })
    }
}

async fn read_each<T: DeserializeOwned>(
    client: &Client,
    endpoint: &str,
    names: Vec<ServiceName>,
) -> Result<Vec<ListResponse<T>>, ApiError> {
    let reads = stream::iter(names).map(|(namespace, service)| async move {
        let mut path = vec![endpoint];
        if !service.is_empty() {
            path.push(&service);
        }
        let response = client.get_in(&namespace, &path).await?;
        Ok::<_, ApiError>(ListResponse {
            namespace,
            service,
            index: response.index()?,
            entries: response.json()?,
        })
    });
    reads.buffered(MAX_CONCURRENT_READS).try_collect().await
}

impl ReadResults {
    pub fn listed_entries(&self) -> usize {
        let allocations = self.allocations.iter().map(|list| list.entries.len());
        let namespaces = self.names.iter().flat_map(|list| &list.entries);
        let names = namespaces.map(|namespace| namespace.services.len());
        allocations.chain(names).sum()
    }
}

impl Catalog {
    /// The followed services that were last read before `index`, the oldest first.
    pub fn services_read_before(&self, index: u64) -> Vec<ServiceName> {
        let names: BTreeSet<_> = self.followed().map(Registration::name).collect();
        // A service that was never read came by an event after the list.
        let listed_at = self.listed_indexes().services;
        let read_at = |name: &ServiceName| self.read_at.get(name).copied().unwrap_or(listed_at);
        let mut stale: Vec<_> = names.into_iter().collect();
        stale.retain(|name| read_at(name) < index);
        stale.sort_by_key(read_at);
        stale
    }

    pub fn services_of_jobs(&self, jobs: &HashSet<JobName>) -> BTreeSet<ServiceName> {
        let in_jobs =
            |one: &&Registration| jobs.contains(&(one.namespace.clone(), one.job.clone()));
        let registrations = self.followed().filter(in_jobs);
        registrations.map(Registration::name).collect()
    }

    /// Takes in whatever differs, unless an event in `event_at` is as new as the read. Returns
    /// `None` if Nomad's list lacks an allocation that has not ended.
    pub fn repair(
        &mut self,
        results: ReadResults,
        event_at: &HashMap<Subject, u64>,
    ) -> Option<Repairs> {
        let mut repairs = Repairs::default();
        for list in results.allocations {
            self.repair_allocations(list, event_at, &mut repairs)?;
        }
        for list in results.services {
            self.repair_service(list, event_at, &mut repairs);
        }
        for list in results.names {
            self.repair_names(list, event_at, &mut repairs);
        }
        Some(repairs)
    }

    fn followed(&self) -> impl Iterator<Item = &Registration> {
        let followed = self.services.values().filter(|service| service.followed);
        followed.flat_map(|service| service.registrations.values())
    }

    fn repair_allocations(
        &mut self,
        list: ListResponse<Allocation>,
        event_at: &HashMap<Subject, u64>,
        repairs: &mut Repairs,
    ) -> Option<()> {
        let has_event =
            |id: &str| event_at.get(&Subject::Allocation(id.to_owned())) >= Some(&list.index);
        let listed: HashSet<_> = list.entries.iter().map(|one| &one.id).collect();
        let has_vanished = |known: &Allocation| {
            let in_scope = [Namespaces::WILDCARD, &known.namespace].contains(&&*list.namespace);
            in_scope && !listed.contains(&known.id) && !has_event(&known.id)
        };
        if self.allocations.values().any(has_vanished) {
            return None;
        }
        for allocation in &list.entries {
            let id = &allocation.id;
            if has_event(id) {
                continue;
            }
            let is_current = match self.allocations.get(id) {
                Some(known) => known.has_same_state(allocation),
                None => allocation.has_ended(),
            };
            if is_current {
                // No event carries a job's version, so a new one does not count against the stream.
                let before = self.versions.of(id);
                self.versions.observe(allocation);
                if self.versions.of(id) != before {
                    repairs.touched.allocations.insert(id.clone());
                }
                continue;
            }
            let job = (allocation.namespace.clone(), allocation.job.clone());
            repairs.jobs.insert(job);
            repairs.subjects.push(Subject::Allocation(id.clone()));
            self.change_allocation(allocation.clone(), &mut repairs.touched);
        }
        if let Some(listed) = self.listed_at.get_mut(&list.namespace) {
            listed.allocations = list.index;
        }
        Some(())
    }

    fn repair_service(
        &mut self,
        list: ListResponse<Registration>,
        event_at: &HashMap<Subject, u64>,
        repairs: &mut Repairs,
    ) {
        let key = service_key(&list.namespace, &list.service);
        let subject = Subject::Service(key.clone());
        let name = (list.namespace, list.service);
        let index = Some(&list.index);
        if event_at.get(&subject) > index || self.read_at.get(&name) >= index {
            return;
        }
        let known = self.registrations(&key).filter(|one| one.name() == name);
        let mut known: HashMap<_, _> = known.map(|one| (one.id.clone(), one.clone())).collect();
        let mut differs = false;
        for new in list.entries {
            let old = known.remove(&new.id);
            if old.as_ref() != Some(&new) {
                differs = true;
                let replaced = old.filter(|old| old.create_index != new.create_index);
                repairs.touched.deregistered.extend(replaced);
                self.register(new);
            }
        }
        for old in known.into_values() {
            differs = true;
            self.deregister(&old);
            repairs.touched.deregistered.push(old);
        }
        self.read_at.insert(name, list.index);
        if differs {
            self.index = self.index.max(list.index);
            repairs.touched.services.insert(key);
            repairs.subjects.push(subject);
        }
    }

    /// Marks a service that is new, or has a new tag, as yet to be read.
    fn repair_names(
        &mut self,
        list: ListResponse<ListedNamespace>,
        event_at: &HashMap<Subject, u64>,
        repairs: &mut Repairs,
    ) {
        for listed in list.entries {
            for entry in listed.services {
                let key = service_key(&listed.namespace, &entry.service_name);
                let subject = Subject::Service(key.clone());
                let name = (listed.namespace.clone(), entry.service_name);
                let index = Some(&list.index);
                if event_at.get(&subject) >= index || self.read_at.get(&name) >= index {
                    continue;
                }
                let service = self.services.entry(key.clone()).or_default();
                let registered = service.registrations.values();
                let registered = registered.filter(|one| one.service_name == name.1);
                let mut tag_sets: Vec<_> = registered.map(|one| &one.tags).collect();
                tag_sets.extend(service.unread.get(&name));
                let is_known = |tag| tag_sets.iter().any(|tags| tags.contains(tag));
                if tag_sets.is_empty() || !entry.tags.iter().all(is_known) {
                    service.unread.insert(name, entry.tags);
                    self.index = self.index.max(list.index);
                    repairs.touched.services.insert(key);
                    repairs.subjects.push(subject);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;
    use crate::sources::nomad::catalog::Indexes;
    use crate::sources::nomad::events::{Change, Event};

    fn allocation(desired: &str) -> Allocation {
        let record = json!({"ID": "a1", "Namespace": "default", "DesiredStatus": desired});
        Allocation::deserialize(record).unwrap()
    }

    fn registration() -> Registration {
        let record = json!({"ID": "r1", "Namespace": "default", "ServiceName": "shop"});
        Registration::deserialize(record).unwrap()
    }

    fn catalog() -> Catalog {
        let mut catalog = Catalog::default();
        let listed = Indexes {
            allocations: 10,
            services: 10,
        };
        catalog.listed_at.insert("default".into(), listed);
        catalog.set_allocation(allocation("run"));
        catalog.register(registration());
        catalog.services.get_mut("shop").unwrap().followed = true;
        catalog
    }

    /// At index 20, with no registration of `shop` left.
    fn results(allocations: Vec<Allocation>) -> ReadResults {
        fn at_20<T>(service: &str, entries: Vec<T>) -> Vec<ListResponse<T>> {
            vec![ListResponse {
                namespace: "default".into(),
                service: service.into(),
                index: 20,
                entries,
            }]
        }
        ReadResults {
            allocations: at_20("", allocations),
            names: Vec::new(),
            services: at_20("shop", Vec::new()),
        }
    }

    #[test]
    fn late_events_do_not_undo_a_repair() {
        let mut catalog = catalog();
        let repairs = catalog.repair(results(vec![allocation("stop")]), &HashMap::new());
        assert_eq!(repairs.unwrap().subjects.len(), 2);
        let late = [
            Change::Allocation(allocation("run")),
            Change::Registered(registration()),
        ];
        let late = late.map(|change| Event { index: 15, change });
        let namespaces = Namespaces::Named(["default".to_owned()].into());
        catalog.apply(late.into(), &namespaces);
        assert!(catalog.allocations["a1"].is_stopping());
        assert!(catalog.service_keys().is_empty());
    }

    #[test]
    fn a_slow_reading_does_not_undo_newer_events() {
        let mut catalog = catalog();
        let subjects = [
            Subject::Allocation("a1".into()),
            Subject::Service("shop".into()),
        ];
        let event_at = subjects.map(|subject| (subject, 21)).into();
        let repairs = catalog.repair(results(vec![allocation("stop")]), &event_at);
        assert_eq!(repairs.unwrap().subjects, []);
        assert!(!catalog.allocations["a1"].is_stopping());
        assert_eq!(catalog.registrations("shop").count(), 1);
    }

    #[test]
    fn an_allocation_that_vanishes_unended_is_left_to_a_full_list() {
        let repairs = catalog().repair(results(Vec::new()), &HashMap::new());
        assert!(repairs.is_none());
    }
}
