//! Marks instances as canaries or as stopping, and names their jobs, from their Nomad allocations.
//!
//! The Nomad source reports allocations, and the feed joins them to instances. The id of a service
//! that Nomad registers holds its allocation's id, with Consul as the provider too, so one join
//! serves both.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::{Feed, ServiceKey};
use crate::model::{Instance, JobVersion, Placement, Source};

pub(super) const FIRST_ALLOCATION_LIST: &str = "allocations";
/// How long the consumer waits for the first list of allocations. Before that list, a canary looks
/// like any other instance.
pub(crate) const ALLOCATION_LIST_TIMEOUT: Duration = Duration::from_millis(1500);

/// The facts about an allocation that its instances take on.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Allocation {
    pub canary: bool,
    pub stopping: bool,
    pub job: Option<JobVersion>,
    pub node_name: Option<String>,
}

/// The known allocations, and the services that run in each.
#[derive(Debug, Default)]
pub(super) struct Allocations {
    /// Whether a Nomad source runs. Without one, every instance is regular.
    expected: bool,
    entries: HashMap<String, AllocationEntry>,
    of_service: HashMap<ServiceKey, BTreeSet<String>>,
}

/// An entry lasts while Nomad lists the allocation or an instance refers to it. So when Nomad
/// forgets an allocation before its instance has gone, a canary stays a canary.
#[derive(Debug, Default)]
struct AllocationEntry {
    last_known: Option<Allocation>,
    listed: bool,
    services: BTreeSet<ServiceKey>,
}

impl Allocations {
    /// Records which allocations a service runs in.
    pub fn track(&mut self, key: &ServiceKey, instances: &[Instance]) {
        let mut ids = BTreeSet::new();
        if self.expected {
            ids.extend(
                instances
                    .iter()
                    .filter_map(Instance::allocation)
                    .map(str::to_owned),
            );
        }
        let old_ids = self.of_service.remove(key).unwrap_or_default();
        for id in old_ids.difference(&ids) {
            self.change(id, |entry| _ = entry.services.remove(key));
        }
        for id in &ids {
            self.change(id, |entry| _ = entry.services.insert(key.clone()));
        }
        if !ids.is_empty() {
            self.of_service.insert(key.clone(), ids);
        }
    }

    /// Sets each instance's `placement`, `stopping`, `job` and `node_name` from its allocation.
    pub fn annotate(&self, mut instances: Vec<Instance>) -> Vec<Instance> {
        for instance in &mut instances {
            let id = instance.allocation().filter(|_| self.expected);
            let known = id.and_then(|id| self.entries.get(id)?.last_known.clone());
            instance.placement = match &known {
                Some(known) if known.canary => Placement::Canary,
                None if id.is_some() => Placement::Unclassified,
                _ => Placement::Regular,
            };
            let known = known.unwrap_or_default();
            instance.stopping = known.stopping;
            instance.job = known.job;
            // Consul has a name of its own for the node.
            instance.node_name = known.node_name.filter(|_| instance.source == Source::Nomad);
        }
        instances
    }

    /// Restores the allocations that a saved catalog recorded, unless Nomad has reported them
    /// already.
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
                    job: instance.job.clone(),
                    node_name: instance.node_name.clone(),
                });
            }
        }
    }

    /// Edits an allocation's entry, and returns the services whose instances that changes.
    fn change(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut AllocationEntry),
    ) -> BTreeSet<ServiceKey> {
        let entry = self.entries.entry(id.to_owned()).or_default();
        let before = entry.last_known.clone();
        change(entry);
        let changed = if entry.last_known == before {
            BTreeSet::new()
        } else {
            entry.services.clone()
        };
        if !entry.listed && entry.services.is_empty() {
            self.entries.remove(id);
        }
        changed
    }
}

impl Feed {
    /// Declares that allocations will be reported. An instance that Nomad runs is then unclassified
    /// until its allocation has been, and the consumer waits briefly for the first list.
    pub(crate) fn expect_allocations(&self) {
        self.0.state.lock().allocations.expected = true;
        self.block_changes(FIRST_ALLOCATION_LIST, ALLOCATION_LIST_TIMEOUT);
    }

    /// Takes in a full list of the allocations that have not ended.
    pub(crate) fn replace_allocations(&self, all: HashMap<String, Allocation>) {
        let mut state = self.0.state.lock();
        let allocations = &mut state.allocations;
        let mut changed = BTreeSet::new();
        for entry in allocations.entries.values_mut() {
            entry.listed = false;
        }
        for (id, allocation) in all {
            changed.extend(allocations.change(&id, |entry| {
                entry.listed = true;
                entry.last_known = Some(allocation);
            }));
        }
        allocations
            .entries
            .retain(|_, entry| entry.listed || !entry.services.is_empty());
        self.queue_changes(&mut state, changed);
        drop(state);
        self.unblock_changes(FIRST_ALLOCATION_LIST);
    }

    /// The first `limit` of the allocations `ids` in which some source has an instance.
    pub(crate) fn allocations_in_use<'a>(
        &self,
        ids: impl Iterator<Item = &'a String>,
        limit: usize,
    ) -> Vec<String> {
        let state = self.0.state.lock();
        let entries = &state.allocations.entries;
        let is_in_use = |id: &&String| entries.get(*id).is_some_and(|it| !it.services.is_empty());
        ids.filter(is_in_use).take(limit).cloned().collect()
    }

    /// Takes in a change to one allocation. `None` means that it has ended.
    pub(crate) fn update_allocation(&self, id: &str, allocation: Option<Allocation>) {
        let mut state = self.0.state.lock();
        let changed = state.allocations.change(id, |entry| {
            let ended = entry.last_known.take().map(|last| Allocation {
                stopping: true,
                ..last
            });
            entry.listed = allocation.is_some();
            entry.last_known = allocation.or(ended);
        });
        self.queue_changes(&mut state, changed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
                ..Allocation::default()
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
