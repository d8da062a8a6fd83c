//! The course of one seed: a start, a random mix of deploys, writes and faults, and then calm.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tagway_config::Role;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::invariants::{self, AGREEMENT_BOUND, ALL_CLEAR_BOUND, Invariant};
use super::operator::{self, Command};
use super::setup::{BUSY_SERVICES, Fault, SHOP};
use super::world::World;
use super::{deploys, faults};

const STEPS: usize = 20;
/// Each costs seconds of waiting.
const MOST_EXCLUSIVE_FAULTS: usize = 2;
const LOOK_STEP: Duration = Duration::from_millis(250);

struct Director {
    world: Arc<World>,
    rng: Rng,
    under_way: JoinSet<()>,
    /// The latest of each service.
    deploys: BTreeMap<usize, AbortHandle>,
    exclusive_faults: usize,
}

pub async fn play(world: Arc<World>) {
    let mut director = Director {
        rng: Rng::with_seed(!world.setup.seed),
        world: world.clone(),
        under_way: JoinSet::new(),
        deploys: BTreeMap::new(),
        exclusive_faults: 0,
    };
    deploys::place_first_versions(&world);
    operator::set_key(&world, SHOP, Role::Live.key(), Some("blue"));
    operator::set_key(&world, SHOP, Role::Stage.key(), Some("green"));
    // Longer than the bound after a fault, so that the first start is no excuse for anything.
    sleep(invariants::FAULT_BOUND).await;
    (0..world.hosts.len()).for_each(|host| faults::start(&world, host));
    for _ in 0..STEPS {
        pause(&mut director.rng, 0..2000).await;
        match director.rng.u8(..10) {
            0..3 => director.deploy(),
            3..7 => director.write_policy(),
            _ => director.inject_fault().await,
        }
    }
    director.under_way.join_all().await;
    await_agreement(&world).await;
}

/// Waits for a random number of milliseconds.
pub async fn pause(rng: &mut Rng, millis: Range<u64>) {
    sleep(Duration::from_millis(rng.u64(millis))).await;
}

impl Director {
    fn deploy(&mut self) {
        let (world, mut rng) = (self.world.clone(), self.rng.fork());
        let services = if rng.bool() {
            BUSY_SERVICES
        } else {
            world.setup.services.len()
        };
        let service = rng.usize(..services);
        if self
            .deploys
            .get(&service)
            .is_none_or(AbortHandle::is_finished)
        {
            let deploy = async move { deploys::deploy(&world, service, &mut rng).await };
            self.deploys.insert(service, self.under_way.spawn(deploy));
        }
    }

    /// Now and then two people write at the same moment.
    fn write_policy(&mut self) {
        let writers = if self.rng.u8(..4) == 0 { 2 } else { 1 };
        for _ in 0..writers {
            let (world, mut rng) = (self.world.clone(), self.rng.fork());
            let command = Command::random(&world, &mut rng);
            if rng.u8(..5) == 0 {
                operator::edit_by_hand(&world, &command);
                continue;
            }
            let host = rng.usize(..world.hosts.len());
            let send = async move { operator::send(&world, host, command).await };
            self.under_way.spawn(send);
        }
    }

    async fn inject_fault(&mut self) {
        let (world, mut rng) = (self.world.clone(), self.rng.fork());
        let mut kinds = world.setup.faults.clone();
        kinds.retain(|fault| Fault::EPISODES.contains(fault));
        let Some(fault) = rng.choice(kinds) else {
            return;
        };
        let episode = async move { faults::inject(&world, fault, &mut rng).await };
        if !fault.is_exclusive() {
            self.under_way.spawn(episode);
        } else if self.exclusive_faults < MOST_EXCLUSIVE_FAULTS {
            self.exclusive_faults += 1;
            episode.await;
        }
    }
}

async fn await_agreement(world: &World) {
    for host in &world.hosts {
        host.consul_wire.lock().reset_hung();
        host.nomad_wire.lock().reset_hung();
    }
    world.log("all faults and deploys have ended");
    let ended = Instant::now();
    expect_none(world, invariants::disagreement, ended + AGREEMENT_BOUND).await;
    world.log("the replicas agree");
    expect_none(world, invariants::complaint, ended + ALL_CLEAR_BOUND).await;
}

async fn expect_none(world: &World, find: fn(&World) -> Option<String>, deadline: Instant) {
    while let Some(found) = find(world) {
        if Instant::now() >= deadline {
            world.violate(Invariant::ReplicasAgree, found);
        }
        sleep(LOOK_STEP).await;
    }
}
