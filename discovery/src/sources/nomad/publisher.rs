//! Publishes Nomad's registrations to the feed as instances, with their health and problems.
//!
//! The publisher remembers what it last published, so that it can mark a full list as suspect when
//! Nomad has lost its state or hides some from the token.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use tagway_config::Problem;

use super::catalog::Catalog;
use super::checks::CheckStatus;
use super::health::HealthTracker;
use crate::feed::{Feed, SavedCatalog};
use crate::model::{Health, Instance, Source};

const INDEX_BOOKMARK: &str = "index";

pub(super) struct Publisher {
    feed: Feed,
    /// Each service's registrations as last published: their ids, with their allocations'.
    published: BTreeMap<String, BTreeMap<String, String>>,
    /// The catalog's index at that time.
    index: u64,
}

impl Publisher {
    pub fn new(feed: Feed, saved: &SavedCatalog) -> Self {
        let pair = |i: &Instance| (i.id.clone(), i.allocation().unwrap_or_default().to_owned());
        let ids = |instances: &[Instance]| instances.iter().map(pair).collect();
        Self {
            feed,
            published: saved
                .services
                .iter()
                .map(|(key, all)| (key.clone(), ids(all)))
                .collect(),
            index: saved.bookmark(INDEX_BOOKMARK),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.published.contains_key(key)
    }

    /// Publishes a full list. Nomad remembers an allocation long after it has ended, so one that
    /// is not among the `remembered` was lost with Nomad's state, or is hidden from the token.
    pub fn publish_all(
        &mut self,
        catalog: &Catalog,
        health_tracker: &HealthTracker,
        remembered: &HashSet<String>,
    ) {
        if catalog.index < self.index {
            self.feed.mark_reset(Source::Nomad);
        }
        let is_lost =
            |id: &String| !remembered.contains(id) && !catalog.allocations.contains_key(id);
        let mut keys = catalog.service_keys();
        for (key, ids) in &self.published {
            if ids.values().any(is_lost) {
                self.feed.mark_suspect(Source::Nomad, key);
            }
            keys.insert(key.clone());
        }
        self.publish(catalog, health_tracker, keys);
        self.feed.set_loaded(Source::Nomad);
    }

    /// Publishes the services `keys` as one batch.
    pub fn publish(
        &mut self,
        catalog: &Catalog,
        health_tracker: &HealthTracker,
        keys: BTreeSet<String>,
    ) {
        let mut batch = Vec::new();
        for key in keys {
            let before = self.published.remove(&key).unwrap_or_default();
            let (mut ids, mut instances) = (BTreeMap::new(), Vec::new());
            for registration in catalog.registrations(&key) {
                let instance = registration.instance();
                self.set_unusable(&key, &registration.id, instance.as_ref().err());
                self.set_health_problem(
                    &key,
                    &registration.id,
                    health_tracker.problem_of(registration),
                );
                instances.extend(instance.map(|instance| Instance {
                    failing_check: health_tracker.failing_check_of(registration),
                    ..with_health(instance, health_tracker.of(registration))
                }));
                ids.insert(registration.id.clone(), registration.allocation.clone());
            }
            for id in before.keys().filter(|id| !ids.contains_key(*id)) {
                self.set_unusable(&key, id, None);
                self.set_health_problem(&key, id, None);
            }
            if !ids.is_empty() {
                self.published.insert(key.clone(), ids);
            } else if before.is_empty() {
                continue;
            }
            batch.push((key, instances));
        }
        if !batch.is_empty() {
            self.index = catalog.index;
            self.feed
                .set_bookmark(Source::Nomad, INDEX_BOOKMARK, &self.index);
            self.feed.publish(Source::Nomad, batch);
        }
    }

    fn set_health_problem(&self, key: &str, id: &str, problem: Option<Problem>) {
        let problem = problem.map(|problem| problem.in_service(key).on_instance(id));
        self.feed
            .set_problem(&format!("nomad/health/{id}"), problem);
    }

    fn set_unusable(&self, key: &str, id: &str, cause: Option<&String>) {
        let problem = |cause| {
            Problem::new("bad-instance", cause)
                .in_service(key)
                .on_instance(id)
        };
        self.feed
            .set_problem(&format!("nomad/instance/{id}"), cause.map(problem));
    }
}

fn with_health(instance: Instance, check_status: Option<CheckStatus>) -> Instance {
    Instance {
        health: match check_status {
            Some(CheckStatus::NoChecks | CheckStatus::Passing) => Health::Passing,
            _ => Health::Critical,
        },
        unchecked: check_status == Some(CheckStatus::Pending),
        lacks_checks: check_status == Some(CheckStatus::NoChecks),
        ..instance
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::feed::testing::released_catalog;

    #[test]
    fn the_released_bookmark_is_read() {
        let saved = released_catalog("nomad/state/catalog-nomad.json");
        assert_eq!(Publisher::new(Feed::default(), &saved).index, 34);
    }
}
