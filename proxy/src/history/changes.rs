//! Turns the difference between two snapshots into events: instances that come and go, changes of
//! health and of policy, and the steps of rollouts.
//!
//! Values of policy are worded as in the audit trail, because `trail.rs` matches them by that.

use std::collections::BTreeMap;
use std::time::SystemTime;

use imbl::ordmap::DiffItem;
use tagway_config::{Drained, Phase, Policy, Rollout};
use tagway_discovery::{Health, short_id};

use super::event::{Event, EventType};
use crate::audit::{describe_maintenance, describe_rollout, describe_traffic};
use crate::control::{Service, ServiceInstance, Snapshot};

pub const ADDED: &str = "added";
const REMOVED: &str = "removed";
/// The `action` of a change of policy that came with a rollout's end.
pub const BY_ROLLOUT: &str = "rollout";

/// Returns the events that lead from `old` to `new`.
pub fn between(old: &Snapshot, new: &Snapshot, time: SystemTime) -> Vec<Event> {
    let mut events = Vec::new();
    for difference in old.services.diff(&new.services) {
        let (service, old, new) = match difference {
            DiffItem::Add(name, new) => (name, None, Some(&**new)),
            DiffItem::Remove(name, old) => (name, Some(&**old), None),
            DiffItem::Update { old, new } => (new.0, Some(&**old.1), Some(&**new.1)),
        };
        let change = ServiceChange { service, time };
        change.push_instances(old, new, &mut events);
        if let Some((old, new)) = old.zip(new) {
            events.extend(change.rollout_step(&old.policy, &new.policy));
            events.extend(change.policy(&old.policy, &new.policy));
            events.extend(change.maintenance(&old.policy, &new.policy));
        }
    }
    events
}

/// Builds the events of one service at one time.
struct ServiceChange<'a> {
    service: &'a str,
    time: SystemTime,
}

impl ServiceChange<'_> {
    fn push_instances(&self, old: Option<&Service>, new: Option<&Service>, out: &mut Vec<Event>) {
        let mut gone = by_identity(old);
        for (identity, instance) in by_identity(new) {
            let Some(was) = gone.remove(&identity) else {
                out.push(self.arrival_or_departure(instance, ADDED));
                continue;
            };
            if was.registration.health != instance.registration.health {
                out.push(self.health(instance, was.registration.health));
            }
            if was.drained != instance.drained {
                out.push(self.drain(instance));
            }
        }
        out.extend(
            gone.values()
                .map(|it| self.arrival_or_departure(it, REMOVED)),
        );
    }

    fn arrival_or_departure(&self, instance: &ServiceInstance, state: &str) -> Event {
        let (name, pool) = (name_of(instance), &instance.pool);
        let health = instance.registration.health;
        let message = if state == REMOVED {
            format!("{name} left the pool {pool}.")
        } else if health == Health::Passing {
            format!("{name} joined the pool {pool}.")
        } else {
            let health = health_name(health);
            format!("{name} joined the pool {pool}, with the health {health}.")
        };
        Event {
            instance: Some(instance.registration.id.clone()),
            state: Some(state.into()),
            ..self.event(EventType::Instance, message)
        }
    }

    fn health(&self, instance: &ServiceInstance, was: Health) -> Event {
        let registration = &instance.registration;
        let (old, new) = (health_name(was), health_name(registration.health));
        let check = registration.failing_check.as_ref().map(|check| {
            let check = check.latest();
            match check.output.as_str() {
                "" => check.name,
                output => format!("{}: {output}", check.name),
            }
        });
        let name = name_of(instance);
        let message = match &check {
            Some(check) => format!("{name} went from {old} to {new}, by the check {check}"),
            None => format!("{name} went from {old} to {new}."),
        };
        Event {
            instance: Some(registration.id.clone()),
            state: Some(new.into()),
            detail: check,
            old: Some(old.into()),
            new: Some(new.into()),
            ..self.event(EventType::Health, message)
        }
    }

    fn rollout_step(&self, old: &Policy, new: &Policy) -> Option<Event> {
        let rollout = new.rollout.as_ref()?;
        if progress(old) == progress(new) {
            return None;
        }
        let Rollout { plan, reason, .. } = rollout;
        let phase = format!("{:?}", rollout.phase).to_lowercase();
        let position = format!("step {} of {}", rollout.step + 1, plan.steps.len());
        let message = if rollout.is_live() {
            let share = rollout.share().number();
            format!("The rollout is at {position} ({phase}, {share}%): {reason}.")
        } else {
            format!("The rollout finished at {position} ({phase}): {reason}.")
        };
        Some(Event {
            state: Some(phase),
            old: Some(describe_rollout(old.rollout.as_ref())),
            new: Some(describe_rollout(Some(rollout))),
            ..self.event(EventType::Rollout, message)
        })
    }

    fn drain(&self, instance: &ServiceInstance) -> Event {
        let (action, old, new) = if instance.drained {
            ("drain", "in service", "drained")
        } else {
            ("undrain", "drained", "in service")
        };
        let registration = &instance.registration;
        let message = format!("{} is now {new}.", name_of(instance));
        Event {
            instance: Some(registration.id.clone()),
            action: Some(action.into()),
            detail: Some(Drained::entry(&registration.id, &registration.node)),
            old: Some(old.into()),
            new: Some(new.into()),
            ..self.event(EventType::Policy, message)
        }
    }

    /// Describes a change of the colors or the split.
    fn policy(&self, old: &Policy, new: &Policy) -> Option<Event> {
        let (part, values) = if old.colors != new.colors {
            ("colors", [old, new].map(describe_traffic))
        } else if old.split != new.split {
            let split = |it: &Policy| String::from_iter(it.split.iter().map(ToString::to_string));
            ("split", [old, new].map(split))
        } else {
            return None;
        };
        let [before, after] = values.map(|it| if it.is_empty() { "none".into() } else { it });
        let is_ending = |it: &Rollout| !matches!(it.phase, Phase::Running | Phase::Paused);
        let is_by_rollout = old.rollout != new.rollout && new.rollout.iter().any(is_ending);
        let (action, subject) = if is_by_rollout {
            (BY_ROLLOUT, format!("The rollout changed the {part}"))
        } else {
            (part, format!("The {part} changed"))
        };
        let message = format!("{subject}: now {after}, was {before}.");
        Some(Event {
            action: Some(action.into()),
            old: Some(before),
            new: Some(after),
            ..self.event(EventType::Policy, message)
        })
    }

    fn maintenance(&self, old: &Policy, new: &Policy) -> Option<Event> {
        let [before, after] = [old, new].map(describe_maintenance);
        if before == after {
            return None;
        }
        let message = format!("The maintenance mode changed: now {after}, was {before}.");
        Some(Event {
            action: Some("maintenance".into()),
            old: Some(before),
            new: Some(after),
            ..self.event(EventType::Policy, message)
        })
    }

    fn event(&self, event: EventType, message: String) -> Event {
        Event::new(self.time, event, self.service, message)
    }
}

/// Lists each registration once, although one with several ports is several instances.
fn by_identity(service: Option<&Service>) -> BTreeMap<[&str; 3], &ServiceInstance> {
    let mut instances = BTreeMap::new();
    for instance in service.into_iter().flat_map(|it| &it.instances) {
        let it = &*instance.registration;
        let identity = [&*it.id, &*it.node, &*it.datacenter];
        instances.entry(identity).or_insert(instance);
    }
    instances
}

/// Names an instance at the start of a sentence.
pub fn name_of(instance: &ServiceInstance) -> String {
    let registration = &instance.registration;
    format!(
        "The instance {} at {}",
        short_id(&registration.id),
        registration.address
    )
}

fn health_name(health: Health) -> &'static str {
    match health {
        Health::Passing => "passing",
        Health::Warning => "warning",
        Health::Critical => "critical",
        Health::Maintenance => "maintenance",
    }
}

/// Which rollout a policy has, and how far that has come.
fn progress(policy: &Policy) -> Option<impl PartialEq + use<>> {
    let rollout = policy.rollout.as_ref()?;
    Some((rollout.run, rollout.phase, rollout.step))
}
