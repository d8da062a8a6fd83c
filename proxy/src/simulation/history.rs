//! Every version that each service's policy has had. It is taken from the store at each write.
//!
//! When the store loses a key, the key stays in force until a write restores or clears it.

use std::time::Duration;

use tagway_config::{Colors, Policy};
use tagway_discovery::PolicyKeys;

use super::invariants;
use super::operator::{Action, Command, short_name};
use super::setup::BUSY_SERVICES;
use super::world::{Server, World};

#[derive(Default)]
pub struct History([ServiceHistory; BUSY_SERVICES]);

struct ServiceHistory {
    /// Oldest first. The first is the empty policy.
    versions: Vec<Version>,
    stored: PolicyKeys,
    lost: PolicyKeys,
}

#[derive(Default)]
pub struct Version {
    pub policy: Policy,
    pub since: Duration,
}

impl Default for ServiceHistory {
    fn default() -> Self {
        Self {
            versions: vec![Version::default()],
            stored: PolicyKeys::new(),
            lost: PolicyKeys::new(),
        }
    }
}

impl History {
    pub fn of(&self, service: usize) -> &[Version] {
        &self.0[service].versions
    }

    pub fn latest(&self, service: usize) -> &Policy {
        &self.of(service).last().unwrap().policy
    }

    pub fn has_lost_keys(&self, service: usize) -> bool {
        !self.0[service].lost.is_empty()
    }

    pub fn last_change(&self) -> Duration {
        let versions = self.0.iter().filter_map(|service| service.versions.last());
        versions.map(|version| version.since).max().unwrap()
    }
}

/// Takes in what a request of the host's replica has just done to the store.
pub fn record_write(world: &World, host: usize, is_answered: bool) {
    for service in 0..BUSY_SERVICES {
        let stored = world.stored_policy(service);
        let mut history = world.history.lock();
        if history.0[service].stored == stored {
            continue;
        }
        // A Variable is written whole, so it leaves no item in doubt.
        if is_answered || world.primary() == Server::Nomad {
            history.0[service].lost.clear();
        }
        let before = history.latest(service).clone();
        add_version(world, &mut history, service, stored);
        let after = history.latest(service).clone();
        drop(history);
        invariants::check_write(world, host, service, &before, &after);
    }
}

/// Clearing a key that the store has lost changes nothing there, so only the answer tells of it.
pub fn record_acknowledgement(world: &World, command: &Command) {
    if !matches!(command.action, Action::Drain(_)) {
        world.history.lock().0[command.service].lost.clear();
        record_edit(world, command.service);
    }
}

pub fn record_edit(world: &World, service: usize) {
    let stored = world.stored_policy(service);
    add_version(world, &mut world.history.lock(), service, stored);
}

/// Takes in a store that has been emptied, or set back to an earlier state.
pub fn record_loss(world: &World) {
    for service in 0..BUSY_SERVICES {
        let own = &mut world.history.lock().0[service];
        own.lost.extend(own.stored.clone());
    }
    (0..BUSY_SERVICES).for_each(|service| record_edit(world, service));
}

fn add_version(world: &World, history: &mut History, service: usize, stored: PolicyKeys) {
    let own = &mut history.0[service];
    own.lost.retain(|key, _| !stored.contains_key(key));
    let mut keys = own.lost.clone();
    keys.extend(stored.clone());
    own.stored = stored;
    let (policy, errors) = Policy::read(&keys, &Policy::default(), &Colors::default());
    assert_eq!(errors, [""; 0]);
    let before = history.latest(service);
    if policy == *before {
        return;
    }
    let phase = |policy: &Policy| policy.rollout.as_ref().map(|it| (it.run, it.phase));
    if let Some((_, phase)) = phase(&policy).filter(|now| Some(*now) != phase(before)) {
        world.count(&format!("rollouts that became {phase:?}"));
    }
    let key = &world.setup.services[service].key;
    world.log(format_args!(
        "{key}: the policy is now {}",
        describe(&policy)
    ));
    history.0[service].versions.push(Version {
        policy,
        since: world.now(),
    });
}

pub fn describe(policy: &Policy) -> String {
    let colors = policy.colors.iter();
    let mut parts = Vec::from_iter(colors.map(|(role, pool)| format!("{}={pool}", role.name())));
    parts.extend(policy.split.iter().map(|split| format!("split {split}")));
    let drained = policy.drained.entries();
    parts.extend(drained.map(|entry| format!("drain {}", short_name(entry))));
    let rollouts = policy.rollout.iter();
    parts.extend(rollouts.map(|it| format!("rollout {:?} at step {}", it.phase, it.step + 1)));
    format!("[{}]", parts.join(", "))
}
