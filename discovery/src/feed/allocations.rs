//! Joins what Nomad says of allocations to the instances that run in them.
//!
//! The id of a service that Nomad registers holds its allocation's id, with Consul as the provider
//! too, so one join serves both.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::{Feed, ServiceKey};
use crate::model::{Instance, Placement};

pub(super) const FIRST_LIST: &str = "allocations";
/// Before the first list, a canary looks like any other instance.
pub(crate) const WAIT_FOR_FIRST_LIST: Duration = Duration::from_millis(1500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Allocation {
    pub canary: bool,
    pub stopping: bool,
}

#[derive(Debug, Default)]
pub(super) struct Allocations {
    expected: bool,
    entries: HashMap<String, Entry>,
    of_service: HashMap<ServiceKey, BTreeSet<String>>,
}

/// It lasts while Nomad lists the allocation or an instance refers to it. So when Nomad forgets an
/// allocation before its instance has gone, a canary stays a canary.
#[derive(Debug, Default)]
struct Entry {
    last_known: Option<Allocation>,
    listed: bool,
    services: BTreeSet<ServiceKey>,
}

impl Allocations {
    /// Notes which allocations a service now runs in.
    pub fn track(&mut self, key: &ServiceKey, instances: &[Instance]) {
        let ids = instances
            .iter()
            .filter_map(Instance::allocation)
            .filter(|_| self.expected);
        let ids: BTreeSet<String> = ids.map(str::to_owned).collect();
        for id in self
            .of_service
            .remove(key)
            .unwrap_or_default()
            .difference(&ids)
        {
            self.change(id, |entry| _ = entry.services.remove(key));
        }
        for id in &ids {
            self.change(id, |entry| _ = entry.services.insert(key.clone()));
        }
        if !ids.is_empty() {
            self.of_service.insert(key.clone(), ids);
        }
    }

    pub fn annotate(&self, mut instances: Vec<Instance>) -> Vec<Instance> {
        for instance in &mut instances {
            let id = instance.allocation().filter(|_| self.expected);
            let known = id.map(|id| self.entries.get(id).and_then(|entry| entry.last_known));
            instance.stopping = known.flatten().is_some_and(|known| known.stopping);
            instance.placement = match known {
                Some(None) => Placement::Unclassified,
                Some(Some(Allocation { canary: true, .. })) => Placement::Canary,
                _ => Placement::Regular,
            };
        }
        instances
    }

    /// Takes back what a saved catalog recorded, for as long as Nomad has nothing newer to say.
    pub fn restore(&mut self, instances: &[Instance]) {
        for instance in instances
            .iter()
            .filter(|i| i.placement != Placement::Unclassified)
        {
            if let Some(id) = instance.allocation() {
                let entry = self.entries.entry(id.to_owned()).or_default();
                entry.last_known.get_or_insert(Allocation {
                    canary: instance.placement == Placement::Canary,
                    stopping: instance.stopping,
                });
            }
        }
    }

    /// Returns the services whose instances this changes.
    fn change(&mut self, id: &str, change: impl FnOnce(&mut Entry)) -> BTreeSet<ServiceKey> {
        let entry = self.entries.entry(id.to_owned()).or_default();
        let before = entry.last_known;
        change(entry);
        let changed = (entry.last_known != before).then(|| entry.services.clone());
        if !entry.listed && entry.services.is_empty() {
            self.entries.remove(id);
        }
        changed.unwrap_or_default()
    }
}

impl Feed {
    /// From now on, an instance of Nomad's is unclassified until its allocation has been reported.
    pub(crate) fn expect_allocations(&self) {
        self.0.state.lock().allocations.expected = true;
        self.hold_back(FIRST_LIST, WAIT_FOR_FIRST_LIST);
    }

    pub(crate) fn replace_allocations(&self, all: HashMap<String, Allocation>) {
        let mut state = self.0.state.lock();
        let allocations = &mut state.allocations;
        let mut changed = BTreeSet::new();
        let unlisted = allocations.entries.values_mut();
        unlisted.for_each(|entry| entry.listed = false);
        for (id, allocation) in all {
            changed.extend(allocations.change(&id, |entry| {
                (entry.listed, entry.last_known) = (true, Some(allocation));
            }));
        }
        allocations
            .entries
            .retain(|_, entry| entry.listed || !entry.services.is_empty());
        self.pass_on(&mut state, changed);
        drop(state);
        self.release(FIRST_LIST);
    }

    /// `None` for an allocation that has ended.
    pub(crate) fn update_allocation(&self, id: &str, allocation: Option<Allocation>) {
        let mut state = self.0.state.lock();
        let changed = state.allocations.change(id, |entry| {
            let ended = entry.last_known.map(|last| Allocation {
                stopping: true,
                ..last
            });
            (entry.listed, entry.last_known) = (allocation.is_some(), allocation.or(ended));
        });
        self.pass_on(&mut state, changed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Source;

    const ID: &str = "0f6c1a7e-1111-2222-3333-444455556666";

    async fn next(feed: &Feed) -> (Placement, bool) {
        let (_, instances) = feed.changes().await.instances.pop_first().unwrap();
        (instances[0].placement, instances[0].stopping)
    }

    #[tokio::test]
    async fn an_instance_follows_its_allocation_and_outlives_it_as_what_it_was() {
        let (feed, id) = (
            Feed::default(),
            format!("_nomad-task-{ID}-group-g-shop-http"),
        );
        feed.expect_allocations();
        feed.replace_allocations(HashMap::new());
        let instance = Instance::new(Source::Consul, "shop", &id, "127.0.0.1:1".parse().unwrap());
        feed.publish(Source::Consul, [("shop".to_owned(), vec![instance])]);
        assert_eq!(next(&feed).await, (Placement::Unclassified, false));

        feed.update_allocation(
            ID,
            Some(Allocation {
                canary: true,
                stopping: false,
            }),
        );
        assert_eq!(next(&feed).await, (Placement::Canary, false));
        feed.replace_allocations(HashMap::new());
        feed.update_allocation(ID, None);
        assert_eq!(next(&feed).await, (Placement::Canary, true));

        feed.publish(Source::Consul, [("shop".to_owned(), vec![])]);
        assert!(feed.0.state.lock().allocations.entries.is_empty());
    }
}
