//! Keeps track of the version of its job that each allocation runs.
//!
//! Nomad's lists give the version, but its events leave the job out. So an allocation is read once
//! when an event shows that the scheduler has written it: it is new, or may have been updated in
//! place. Only allocations with an instance in the feed are read, and routing never waits for that.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::client::{Client, MAX_CONCURRENT_READS};
use super::job::AllocationWithJob;
use super::records::Allocation;
use crate::api::ApiError;
use crate::feed::Feed;

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// A job's version, as an allocation had it at a Raft index.
#[derive(Debug, Clone, Copy)]
pub(super) struct VersionAt {
    pub version: u64,
    pub index: u64,
}

/// The job version of each allocation that has not ended, by the allocation's id.
#[derive(Default)]
pub(super) struct JobVersions {
    known: HashMap<String, VersionAt>,
    /// The allocations that the scheduler has written since their version was read.
    outdated: BTreeSet<String>,
}

impl JobVersions {
    pub fn of(&self, id: &str) -> Option<u64> {
        self.known.get(id).map(|known| known.version)
    }

    /// Takes in an allocation from a list or an event.
    pub fn observe(&mut self, allocation: &Allocation) {
        let id = &allocation.id;
        if allocation.has_ended() {
            self.known.remove(id);
            self.outdated.remove(id);
            return;
        }
        if let Some(version) = allocation.job_version {
            let index = allocation.modify_index;
            self.record(allocation, VersionAt { version, index });
        } else {
            self.review(allocation);
        }
    }

    /// Takes in a version that was read, unless a later one is known.
    pub fn record(&mut self, allocation: &Allocation, read: VersionAt) {
        let known = self.known.entry(allocation.id.clone()).or_insert(read);
        if read.index > known.index {
            *known = read;
        }
        self.review(allocation);
    }

    fn review(&mut self, allocation: &Allocation) {
        let known = self.known.get(&allocation.id);
        let was_written = allocation.alloc_modify_index > known.map_or(0, |known| known.index);
        if was_written {
            self.outdated.insert(allocation.id.clone());
        } else {
            self.outdated.remove(&allocation.id);
        }
    }
}

/// The reads of outdated allocations that are under way. Dropping it stops them.
#[derive(Default)]
pub(super) struct VersionReads {
    running: JoinSet<(String, Result<VersionAt, ApiError>)>,
    in_flight: HashSet<String>,
    /// Whether the last read failed, so that a run of failures is logged once.
    is_failing: bool,
}

impl VersionReads {
    /// Begins to read the outdated allocations that have an instance in the feed.
    pub fn start_due(
        &mut self,
        client: &Arc<Client>,
        feed: &Feed,
        versions: &JobVersions,
        allocations: &HashMap<String, Allocation>,
    ) {
        let outdated = versions.outdated.iter();
        let waiting = outdated.filter(|id| !self.in_flight.contains(*id));
        let due = feed.allocations_in_use(waiting, MAX_CONCURRENT_READS - self.in_flight.len());
        for allocation in due.iter().filter_map(|id| allocations.get(id)) {
            let (client, allocation) = (client.clone(), allocation.clone());
            self.in_flight.insert(allocation.id.clone());
            self.running.spawn(async move {
                let outcome = read(&client, &allocation).await;
                if outcome.is_err() {
                    sleep(RETRY_DELAY).await;
                }
                (allocation.id, outcome)
            });
        }
    }

    /// The next allocation whose version has been read. `None` if a read has failed, or if none is
    /// under way. Safe to cancel.
    pub async fn next(&mut self) -> Option<(String, VersionAt)> {
        let (id, outcome) = self.running.join_next().await?.ok()?;
        self.in_flight.remove(&id);
        let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
        if let Err(error) = &outcome
            && !was_failing
        {
            tracing::warn!(allocation = id, %error, "cannot read an allocation's job version");
        }
        Some((id, outcome.ok()?))
    }
}

async fn read(client: &Client, allocation: &Allocation) -> Result<VersionAt, ApiError> {
    let path = ["allocation", &allocation.id];
    let response = client.get_in(&allocation.namespace, &path).await?;
    Ok(VersionAt {
        version: response.json::<AllocationWithJob>()?.job_version(),
        // The read comes from the leader, so it is at least as new as the event that caused it.
        index: allocation.modify_index.max(allocation.alloc_modify_index),
    })
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_write_by_the_scheduler_outdates_a_version() {
        let mut versions = JobVersions::default();
        let mut observe = |mut record: Value| {
            record["ID"] = json!("a1");
            versions.observe(&Allocation::deserialize(record).unwrap());
            (versions.of("a1"), versions.outdated.len())
        };
        let listed = |version, index| json!({"JobVersion": version, "ModifyIndex": index});
        let event = |written, index| json!({"AllocModifyIndex": written, "ModifyIndex": index});
        assert_eq!(observe(event(10, 10)), (None, 1));
        assert_eq!(observe(listed(0, 11)), (Some(0), 0));
        assert_eq!(observe(event(10, 12)), (Some(0), 0), "a client's report");
        assert_eq!(observe(event(13, 13)), (Some(0), 1), "an update in place");
        assert_eq!(observe(listed(1, 13)), (Some(1), 0));
        assert_eq!(observe(json!({"ClientStatus": "complete"})), (None, 0));
    }
}
