//! Publishes Fabio's route commands, and the instances that `route add` makes.
//!
//! The Consul source reads commands from the KV store, and the config may hold more. The instances
//! of both belong to [`Source::Fabio`].

use std::collections::BTreeMap;

use tagway_config::{AddedInstance, FabioKeys};
use tokio::time::Instant;

use super::{Feed, State};
use crate::model::{Health, Instance, Source};

/// The commands in force, by where they are written.
#[derive(Debug, Default)]
pub(super) struct Commands {
    in_config: FabioKeys,
    in_consul: FabioKeys,
}

impl Feed {
    /// Replaces the config's route commands. Start Consul first, if it is used, so that their
    /// routes wait for its catalog.
    pub fn set_config_commands(&self, keys: FabioKeys) {
        let mut state = self.0.state.lock();
        if state.commands.in_config != keys {
            state.commands.in_config = keys;
            self.queue_commands(&mut state);
        }
    }

    /// Replaces the commands from Consul.
    pub(crate) fn publish_commands(&self, keys: &FabioKeys) {
        let mut state = self.0.state.lock();
        if state.commands.in_consul != *keys {
            state.commands.in_consul.clone_from(keys);
            self.queue_commands(&mut state);
        }
    }

    /// Queues all commands and their instances, which the consumer sees in one batch.
    fn queue_commands(&self, state: &mut State) {
        let mut keys = state.commands.in_config.clone();
        keys.extend(state.commands.in_consul.clone());
        let mut services = BTreeMap::<_, Vec<_>>::new();
        for added in AddedInstance::all_in(&keys) {
            let key = (added.service.clone(), Source::Fabio);
            services.entry(key).or_default().push(instance(added));
        }
        for key in state.holds.services_of(Source::Fabio) {
            services.entry(key).or_default();
        }
        for (key, instances) in services {
            let changed = state.holds.update(key, instances, Instant::now());
            self.queue_changes(state, changed);
        }
        state.pending.commands = Some(keys);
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
        fixed: true,
        ..Instance::new(Source::Fabio, &added.service, &id, added.address)
    }
}
