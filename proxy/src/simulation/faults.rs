//! Each kind of fault, from its beginning to its end.

use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::link::Trouble;
use super::models::{consul, nomad};
use super::operator::{self, Command};
use super::scenario::pause;
use super::setup::Fault;
use super::world::{Host, Server, World};
use super::{history, invariants};

/// Longer than Consul keeps tombstones.
const LONG_ABSENCE: Duration = Duration::from_secs(16 * 60);
/// Time enough for a replica to save a change.
const SAVING_TIME: Duration = Duration::from_millis(1500);
const CLEAN_STOP: Duration = Duration::from_millis(300);

impl Fault {
    /// Whether nothing else may begin while it lasts.
    pub fn is_exclusive(self) -> bool {
        matches!(self, Self::Absence | Self::Restore | Self::Rebuild)
    }
}

pub async fn inject(world: &World, fault: Fault, rng: &mut Rng) {
    let host = rng.usize(..world.hosts.len());
    let server = match &world.nomad {
        Some(_) if rng.bool() => Server::Nomad,
        _ => world.primary(),
    };
    let hits_all = fault == Fault::NoLeader || rng.u8(..3) == 0;
    let hosts = Vec::from_iter((0..world.hosts.len()).filter(|it| hits_all || *it == host));
    let mut episode = Episode {
        world,
        fault,
        server,
        hosts,
        length: Duration::from_millis(rng.u64(500..12_000)),
    };
    world.count(&format!("faults: {fault:?}"));
    match fault {
        Fault::Restart | Fault::Crash => {
            stop(world, host, fault == Fault::Restart).await;
            pause(rng, 100..8000).await;
            start(world, host);
        }
        Fault::CrashLoop => {
            for _ in 0..5 {
                stop(world, host, false).await;
                start(world, host);
                pause(rng, 100..1200).await;
            }
        }
        Fault::Absence => miss_a_change(world, host, rng).await,
        Fault::Outage => episode.trouble(Trouble::Down).await,
        Fault::Blackhole => episode.trouble(Trouble::Silent).await,
        Fault::Slow => episode.trouble(Trouble::Slow).await,
        Fault::FailingWatch => episode.trouble(Trouble::WatchesFail).await,
        Fault::RefusedWrite => episode.trouble(Trouble::WritesAreRefused).await,
        Fault::LostAnswer => episode.trouble(Trouble::AnswersAreLost).await,
        Fault::HungWatch => episode.hang_watches(rng.u64(..)).await,
        Fault::Denial => episode.deny(rng.u8(..)).await,
        Fault::NoLeader | Fault::LaggingView => {
            episode.server = Server::Consul;
            episode.impair_consul().await;
        }
        Fault::Restore | Fault::Rebuild => lose_state(world, fault, rng).await,
        Fault::FallingIndex | Fault::Crowding | Fault::ConfinedToken => {
            unreachable!("{fault:?} is part of the setup")
        }
    }
}

/// A fault between some hosts and one server.
struct Episode<'a> {
    world: &'a World,
    fault: Fault,
    server: Server,
    hosts: Vec<usize>,
    length: Duration,
}

impl Episode<'_> {
    fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.iter().map(|host| &self.world.hosts[*host])
    }

    /// Waits for the episode's end. Until then its hosts have the longer bound.
    async fn last(&self) {
        let names = Vec::from_iter(self.hosts().map(|host| host.name.as_str())).join(" and ");
        let label = format!("{:?} between {names} and {:?}", self.fault, self.server);
        self.world.log(format_args!("{label} begins"));
        for host in self.hosts() {
            host.exposure.lock().active_faults += 1;
        }
        sleep(self.length).await;
        for host in self.hosts() {
            host.exposure.lock().active_faults -= 1;
        }
        self.world.log(format_args!("{label} ends"));
    }

    async fn trouble(&self, trouble: Trouble) {
        for host in self.hosts() {
            let mut wire = host.wire(self.server).lock();
            wire.troubles.push(trouble);
            match trouble {
                Trouble::Down | Trouble::WatchesFail => wire.reset_all(),
                Trouble::Silent => wire.hang_all(),
                _ => {}
            }
        }
        self.last().await;
        for host in self.hosts() {
            let troubles = &mut host.wire(self.server).lock().troubles;
            let place = troubles.iter().position(|other| *other == trouble);
            troubles.remove(place.unwrap());
        }
    }

    /// The watches stay hung after the episode, until their replica gives them up.
    async fn hang_watches(&self, dice: u64) {
        for host in self.hosts() {
            host.wire(self.server).lock().hang_some_watches(dice);
        }
        self.last().await;
    }

    async fn impair_consul(&self) {
        let consul = self.world.consul.as_ref().unwrap();
        let set = |is_impaired: bool| match self.fault {
            Fault::NoLeader => consul.set_leader(!is_impaired),
            _ => {
                for host in &self.hosts {
                    consul.set_lagging(*host, is_impaired);
                }
            }
        };
        set(true);
        self.last().await;
        set(false);
    }

    async fn deny(&self, dice: u8) {
        for host in self.hosts() {
            let rights = match (self.server, &self.world.consul, &self.world.nomad) {
                (Server::Consul, Some(consul), _) => {
                    consul.set_token(&host.name, fewer_consul_rights(dice));
                    format!("{:?}", fewer_consul_rights(dice))
                }
                (_, _, Some(nomad)) => {
                    let rights = fewer_nomad_rights(dice, self.world.setup.nomad_rights());
                    nomad.set_token(&host.name, rights.clone());
                    format!("{rights:?}")
                }
                _ => unreachable!("an episode is of a server that exists"),
            };
            self.world.log(format_args!("{} has {rights}", host.name));
            let mut exposure = host.exposure.lock();
            exposure.active_denials += 1;
            exposure.denied_at = Some(self.world.now());
        }
        self.last().await;
        for host in self.hosts() {
            host.exposure.lock().active_denials -= 1;
            self.world.grant_all_rights(host);
        }
    }
}

/// `None` is a token that has been deleted.
fn fewer_consul_rights(dice: u8) -> Option<consul::Rights> {
    let mut rights = consul::Rights::ALL;
    match dice % 5 {
        0 => (rights.read_keys, rights.write) = (false, false),
        1 => rights.read_nodes = false,
        2 => rights.write = false,
        3 => rights = consul::Rights::default(),
        _ => return None,
    }
    Some(rights)
}

fn fewer_nomad_rights(dice: u8, mut rights: nomad::Rights) -> Option<nomad::Rights> {
    match dice % 4 {
        0 => (rights.read_variables, rights.write) = (false, false),
        1 => rights.read_jobs = false,
        2 => rights.write = false,
        _ => return None,
    }
    Some(rights)
}

pub fn start(world: &World, host: usize) {
    let host = &world.hosts[host];
    if !host.should_run() {
        world.log(format_args!("{} starts", host.name));
        host.set_running(true);
    }
}

async fn stop(world: &World, host: usize, is_clean: bool) {
    let host = &world.hosts[host];
    let Some(replica) = host.replica() else {
        return;
    };
    if is_clean {
        replica.stop_leading.cancel();
        sleep(CLEAN_STOP).await;
    }
    let verb = if is_clean { "stops" } else { "crashes" };
    world.log(format_args!("{} {verb}", host.name));
    host.set_running(false);
    while host.replica().is_some() {
        sleep(Duration::from_millis(10)).await;
    }
}

/// The other replicas stop too once the change is made, so that the wait costs no time.
async fn miss_a_change(world: &World, absentee: usize, rng: &mut Rng) {
    let other = (absentee + 1) % world.hosts.len();
    let (change, undo) = Command::change_and_undo(world, rng);
    operator::send(world, other, change).await;
    sleep(SAVING_TIME).await;
    stop(world, absentee, rng.bool()).await;
    operator::send(world, other, undo).await;
    sleep(SAVING_TIME).await;
    for host in 0..world.hosts.len() {
        stop(world, host, true).await;
    }
    sleep(LONG_ABSENCE).await;
    (0..world.hosts.len()).for_each(|host| start(world, host));
}

/// A change that no replica has seen cannot outlive the store, so the loss waits for a calm moment.
async fn lose_state(world: &World, fault: Fault, rng: &mut Rng) {
    let snapshot_time = world.now();
    let snapshot = world
        .consul
        .as_ref()
        .map(|consul| consul.read(Clone::clone));
    let (change, _) = Command::change_and_undo(world, rng);
    operator::send(world, rng.usize(..world.hosts.len()), change).await;
    if !await_calm(world).await {
        return world.count("faults: given up for want of a calm moment");
    }
    world.log(format_args!("{fault:?} of {:?}", world.primary()));
    match (&world.consul, snapshot, &world.nomad) {
        (Some(consul), Some(snapshot), _) if fault == Fault::Restore => consul.restore(snapshot),
        (Some(consul), ..) => consul.rebuild(),
        (.., Some(nomad)) => nomad.rebuild(),
        _ => unreachable!("every platform has a server"),
    }
    history::record_loss(world);
    let resync_delay = Duration::from_millis(rng.u64(2000..6000));
    if fault == Fault::Restore {
        // The snapshot lists these again, so they leave a second time when their agents notice.
        let mut fleet = world.fleet.lock();
        let instances = fleet.instances.values_mut();
        for instance in instances.filter(|it| it.left_at >= Some(snapshot_time)) {
            instance.left_at = Some(world.now() + resync_delay);
        }
    }
    for host in &world.hosts {
        if fault == Fault::Rebuild {
            host.wire(world.primary()).lock().reset_all();
        }
        let mut exposure = host.exposure.lock();
        exposure.state_lost_at = Some(world.now());
        exposure.active_faults += 1;
    }
    sleep(resync_delay).await;
    world.resync();
    for host in &world.hosts {
        host.exposure.lock().active_faults -= 1;
    }
}

/// Waits until no deploy, write or fault is under way, and every replica has saved what is stored.
async fn await_calm(world: &World) -> bool {
    let is_calm = || {
        let is_at_rest = |host: &Host| {
            host.commands.lock().is_empty()
                && host.exposure.lock().disturbed_at + SAVING_TIME < world.now()
        };
        world.hosts.iter().all(is_at_rest)
            && world.fleet.lock().deploys_under_way == 0
            && world.history.lock().last_change() + SAVING_TIME < world.now()
            && invariants::disagreement(world).is_none()
            && invariants::complaint(world).is_none()
    };
    let mut calm_looks = 0;
    for _ in 0..40 {
        sleep(SAVING_TIME / 3).await;
        calm_looks = if is_calm() { calm_looks + 1 } else { 0 };
        if calm_looks > 3 {
            return true;
        }
    }
    false
}
