//! Deploys as a scheduler makes them. Each keeps an instance of every pool serving.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tagway_config::{Phase, Role};
use tokio::time::{Instant, sleep};

use super::fleet::{Stage, Version};
use super::models::api::uuid;
use super::models::nomad::Deployment;
use super::operator::{self, Action, Command};
use super::scenario::pause;
use super::setup::{API, SHOP, WEB};
use super::world::World;

const SHUTDOWN_DELAY: Duration = Duration::from_secs(2);
const LOOK_STEP: Duration = Duration::from_millis(50);

pub fn place_first_versions(world: &World) {
    for service in 0..world.setup.services.len() {
        let colors: &[_] = match service {
            SHOP => &[Some("blue"), Some("green")],
            WEB => &[None, None],
            _ => &[None],
        };
        for &color in colors {
            let version = Version {
                color,
                ..Version::default()
            };
            world.place(service, version, Stage::Healthy);
        }
    }
}

pub async fn deploy(world: &Arc<World>, service: usize, rng: &mut Rng) {
    world.fleet.lock().deploys_under_way += 1;
    match service {
        SHOP => blue_green(world, rng).await,
        API => canary(world, rng).await,
        _ => rolling(world, service, rng).await,
    }
    world.fleet.lock().deploys_under_way -= 1;
}

async fn rolling(world: &Arc<World>, service: usize, rng: &mut Rng) {
    world.count("deploys, rolling");
    for old in world.registered(service) {
        start(world, service, Version::default(), rng).await;
        stop(world, &old.id);
    }
}

/// Replaces the color that is not live, and then switches to it at once or by a rollout.
async fn blue_green(world: &Arc<World>, rng: &mut Rng) {
    world.count("deploys, blue/green");
    let policy = world.history.lock().latest(SHOP).clone();
    let (live, stage) = match policy.colors.get(&Role::Live) {
        Some(live) if live.to_string() == "green" => ("green", "blue"),
        _ => ("blue", "green"),
    };
    let old = world.registered(SHOP);
    let version = Version {
        color: Some(stage),
        is_broken: rng.u8(..4) == 0,
        ..Version::default()
    };
    start(world, SHOP, version, rng).await;
    for old in old.iter().filter(|it| it.version.color == Some(stage)) {
        stop(world, &old.id);
    }
    pause(rng, 100..1000).await;
    let switch = if rng.bool() {
        Action::Promote
    } else {
        Action::Rollout("start")
    };
    for action in [Action::Colors { live, stage }, switch] {
        let command = Command::new(SHOP, action);
        operator::send(world, rng.usize(..world.hosts.len()), command).await;
    }
}

async fn canary(world: &Arc<World>, rng: &mut Rng) {
    world.count("deploys, canary");
    let (old, deployment_id) = (world.registered(API), uuid(0xde, rng.u64(..1 << 48)));
    let version = Version {
        color: None,
        is_canary: true,
        is_broken: rng.u8(..3) == 0,
        deployment: Some(deployment_id.clone()),
    };
    let id = world.place(API, version, Stage::Placed);
    let deployment = Deployment {
        id: deployment_id,
        namespace: world.setup.services[API].namespace.into(),
        status: "running",
        is_promoted: false,
        canaries: vec![world.fleet.lock().instances[&id].allocation.clone()],
    };
    if let Some(nomad) = &world.nomad {
        nomad.write(|store| store.put_deployment(deployment.clone()));
    }
    boot(world, &id, rng).await;
    if !world.setup.tags_rollouts && rng.bool() {
        pause(rng, 300..1500).await;
        let command = Command::new(API, Action::Rollout("start"));
        operator::send(world, rng.usize(..world.hosts.len()), command).await;
    }
    let is_promoted = await_verdict(world, &deployment.id, rng).await;
    if let Some(nomad) = &world.nomad {
        nomad.write(|store| {
            if is_promoted {
                store.promote(&deployment.id)
            } else {
                store.fail(&deployment.id)
            }
        });
    }
    if !is_promoted {
        return stop(world, &id);
    }
    world.retag_as_stable(&id);
    pause(rng, 0..100).await;
    for old in old {
        stop(world, &old.id);
    }
    if let Some(nomad) = &world.nomad {
        let finished = Deployment {
            status: "successful",
            is_promoted: true,
            ..deployment
        };
        nomad.write(|store| store.put_deployment(finished));
    }
}

/// Whether the canary is to be promoted: by tagway's word, or by a person who has lost patience.
async fn await_verdict(world: &World, deployment: &str, rng: &mut Rng) -> bool {
    let deadline = Instant::now() + Duration::from_millis(rng.u64(2000..10_000));
    let phase = || Some(world.history.lock().latest(API).rollout.as_ref()?.phase);
    let phase_before = phase();
    while Instant::now() < deadline {
        sleep(LOOK_STEP).await;
        let Some(nomad) = &world.nomad else {
            match phase().filter(|phase| Some(*phase) != phase_before) {
                Some(Phase::Passed) => return true,
                Some(Phase::Failed) => return false,
                _ => continue,
            }
        };
        match nomad.read(|store| store.deployment(deployment).cloned()) {
            Some(found) if found.is_promoted => {
                world.count("deployments that tagway promoted");
                return true;
            }
            Some(found) if found.status == "running" => {}
            Some(_) => {
                world.count("deployments that tagway failed");
                return false;
            }
            None => return false,
        }
    }
    rng.bool()
}

async fn start(world: &World, service: usize, version: Version, rng: &mut Rng) {
    // With no check to fail, an instance must listen before it registers.
    if !world.has_check(service) {
        world.place(service, version, Stage::Healthy);
        return pause(rng, 100..1000).await;
    }
    let id = world.place(service, version, Stage::Placed);
    boot(world, &id, rng).await;
}

async fn boot(world: &World, id: &str, rng: &mut Rng) {
    for stage in [Stage::Booting, Stage::Healthy] {
        pause(rng, 100..800).await;
        world.set_stage(id, stage);
    }
    pause(rng, 300..1000).await;
}

fn stop(world: &Arc<World>, id: &str) {
    world.set_stage(id, Stage::Leaving);
    let (world, id) = (world.clone(), id.to_owned());
    tokio::spawn(async move {
        sleep(SHUTDOWN_DELAY).await;
        world.set_stage(&id, Stage::Exited);
    });
}
