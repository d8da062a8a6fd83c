//! Changes of policy as people make them: through a replica's admin API, or by hand in the store.

use std::fmt;

use fastrand::Rng;
use http::{Method, Request};
use serde_json::json;
use tagway_config::{Drained, Role, Split};

use super::fleet::Instance;
use super::setup::{API, ROLLOUT_PLAN, SHOP, WEB};
use super::world::World;
use super::{history, invariants};

#[derive(Debug, Clone, PartialEq)]
pub struct Command {
    pub service: usize,
    pub action: Action,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    /// As it is stored.
    Split(String),
    ClearSplit,
    Colors {
        live: &'static str,
        stage: &'static str,
    },
    Promote,
    Rollback,
    /// `ID@NODE`
    Drain(String),
    Undrain(String),
    Rollout(&'static str),
}

impl Command {
    pub fn new(service: usize, action: Action) -> Self {
        Self { service, action }
    }

    pub fn random(world: &World, rng: &mut Rng) -> Self {
        let (live, stage) = [("blue", "green"), ("green", "blue")][rng.usize(..2)];
        let steer = ["start", "pause", "resume", "promote", "abort"][rng.usize(..5)];
        let service = [SHOP, API][rng.usize(..2)];
        match rng.u8(..10) {
            0 | 1 => Self::new(SHOP, Action::Colors { live, stage }),
            2 => Self::new(SHOP, Action::Promote),
            3 => Self::new(SHOP, Action::Rollback),
            4 => Self::new(service, Action::Rollout(steer)),
            _ => {
                let (change, undo) = Self::change_and_undo(world, rng);
                let policy = world.history.lock().latest(change.service).clone();
                let drained = policy.drained.entries().next();
                match (&undo.action, drained) {
                    (Action::ClearSplit, _) if policy.split.is_some() && rng.bool() => undo,
                    (Action::Undrain(_), Some(entry)) if rng.bool() => {
                        Self::new(undo.service, Action::Undrain(entry.to_owned()))
                    }
                    _ => change,
                }
            }
        }
    }

    /// A command that writes a key, and one that takes the write back.
    pub fn change_and_undo(world: &World, rng: &mut Rng) -> (Self, Self) {
        let share = rng.u8(20..80);
        let split = |one, other| Action::Split(format!("{one}={share} {other}={}", 100 - share));
        let (service, change, undo) = match rng.u8(..4) {
            0 | 1 => (SHOP, split("blue", "green"), Action::ClearSplit),
            2 => (API, split("stable", "canary"), Action::ClearSplit),
            _ => {
                let Instance { id, node, .. } = rng.choice(world.registered(WEB)).unwrap();
                let entry = Drained::entry(&id, &node);
                (WEB, Action::Drain(entry.clone()), Action::Undrain(entry))
            }
        };
        (Self::new(service, change), Self::new(service, undo))
    }

    /// The method, the path and the body.
    fn request(&self, service: &str) -> (Method, String, String) {
        let of_service = |what| format!("/v1/services/{service}/{what}?force=true");
        let of_instance = |entry| format!("/v1/instances/{entry}/drain?service={service}");
        let (method, path, body) = match &self.action {
            Action::Split(split) => {
                let pairs = split.split(' ').filter_map(|pair| pair.split_once('='));
                let weights = pairs.map(|(pool, weight)| (pool, weight.parse::<u8>().unwrap()));
                (Method::PUT, of_service("split"), weights.collect())
            }
            Action::ClearSplit => (Method::DELETE, of_service("split"), json!(null)),
            Action::Colors { live, stage } => {
                let roles = json!({"live": live, "stage": stage});
                (Method::PUT, of_service("colors"), roles)
            }
            Action::Promote => (Method::POST, of_service("promote"), json!(null)),
            Action::Rollback => (Method::POST, of_service("rollback"), json!(null)),
            Action::Drain(entry) => (Method::PUT, of_instance(entry), json!(null)),
            Action::Undrain(entry) => (Method::DELETE, of_instance(entry), json!(null)),
            Action::Rollout(action) => {
                let plan = (*action == "start").then_some(ROLLOUT_PLAN);
                let order = json!({"action": action, "plan": plan});
                (Method::POST, of_service("rollout"), order)
            }
        };
        (method, path, body.to_string())
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Split(split) => write!(f, "split {split}"),
            Self::ClearSplit => write!(f, "split --clear"),
            Self::Colors { live, stage } => write!(f, "colors --live {live} --stage {stage}"),
            Self::Promote => write!(f, "promote"),
            Self::Rollback => write!(f, "rollback"),
            Self::Drain(entry) => write!(f, "drain {}", short_name(entry)),
            Self::Undrain(entry) => write!(f, "undrain {}", short_name(entry)),
            Self::Rollout(action) => write!(f, "rollout {action}"),
        }
    }
}

/// An instance's id without what Nomad puts before it.
pub fn short_name(id: &str) -> &str {
    id.rsplit("-group-web-").next().unwrap_or(id)
}

/// Sends a command to the host's replica, if one runs, and waits for the answer.
pub async fn send(world: &World, host: usize, command: Command) {
    let machine = &world.hosts[host];
    let Some(replica) = machine.replica() else {
        return;
    };
    let service = &world.setup.services[command.service].key;
    let label = format!("{service}: `{}` through {}", command.action, machine.name);
    world.log(&label);
    let first_version = world.history.lock().of(command.service).len() - 1;
    machine.commands.lock().push(command.clone());
    let (method, path, body) = command.request(service);
    let request = Request::builder().method(method).uri(path);
    let status = replica.call(request, body).await;
    let mut commands = machine.commands.lock();
    let place = commands.iter().position(|other| *other == command);
    commands.remove(place.unwrap());
    drop(commands);

    let answer = status.map_or("none".into(), |status| status.as_u16().to_string());
    world.log(format_args!("{label} is answered: {answer}"));
    world.count(&format!("admin writes answered {answer}"));
    assert_ne!(answer, "400", "{label} is malformed");
    if answer == "200" {
        history::record_acknowledgement(world, &command);
        invariants::check_acknowledgement(world, &command, first_version);
    }
}

/// Edits the store as `consul kv` or `nomad var put` would, if one key does what `command` asks.
pub fn edit_by_hand(world: &World, command: &Command) {
    let (key, value) = match &command.action {
        Action::Split(split) => (Split::KEY, Some(split.as_str())),
        Action::ClearSplit => (Split::KEY, None),
        Action::Colors { live, .. } => (Role::Live.key(), Some(*live)),
        Action::Undrain(_) => (Drained::KEY, None),
        _ => return,
    };
    // Only a write through tagway says what becomes of the keys that the store has lost.
    if world.history.lock().has_lost_keys(command.service) {
        return;
    }
    world.count("edits by hand");
    set_key(world, command.service, key, value);
}

pub fn set_key(world: &World, service: usize, key: &str, value: Option<&str>) {
    let named = &world.setup.services[service];
    world.log(format_args!(
        "{}: {key} is set to {value:?} by hand",
        named.key
    ));
    let path = format!("{}{}", world.setup.kv_prefix, named.name);
    if let Some(consul) = &world.consul {
        consul.write(|store| match value {
            Some(value) => store.put_key(&format!("{path}/{key}"), value),
            None => store.delete_key(&format!("{path}/{key}")),
        });
    } else if let Some(nomad) = &world.nomad {
        let mut items = world.stored_policy(service);
        items.remove(key);
        items.extend(value.map(|value| (key.to_owned(), value.to_owned())));
        nomad.write(|store| store.set_items(named.namespace, &path, items));
    }
    history::record_edit(world, service);
}
