//! Publishes Fabio's route commands, and the instances that `route add` makes.
//!
//! The Consul source reads the commands from the KV store. Their instances belong to
//! [`Source::Fabio`].

use std::collections::BTreeMap;

use tagway_config::{AddedInstance, FabioKeys};
use tokio::time::Instant;

use super::Feed;
use crate::model::{Health, Instance, Source};

impl Feed {
    /// Replaces all commands. The consumer sees them and their instances in one batch.
    pub(crate) fn publish_commands(&self, keys: &FabioKeys) {
        if self.0.state.lock().commands == *keys {
            return;
        }
        let mut services = BTreeMap::<_, Vec<_>>::new();
        for added in AddedInstance::all_in(keys) {
            let key = (added.service.clone(), Source::Fabio);
            services.entry(key).or_default().push(instance(added));
        }
        let mut state = self.0.state.lock();
        for key in state.holds.services_of(Source::Fabio) {
            services.entry(key).or_default();
        }
        for (key, instances) in services {
            let changed = state.holds.update(key, instances, Instant::now());
            self.queue_changes(&mut state, changed);
        }
        state.commands.clone_from(keys);
        state.pending.commands = Some(keys.clone());
        self.0.changed.notify_one();
    }
}

fn instance(added: AddedInstance) -> Instance {
    let id = format!("{} {}", added.address, added.tags.join(","));
    Instance {
        health: match added.address.port() {
            0 => Health::Maintenance,
            _ => Health::Passing,
        },
        tags: added.tags,
        ..Instance::new(Source::Fabio, &added.service, &id, added.address)
    }
}
