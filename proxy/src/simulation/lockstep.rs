//! Runs one seed. The scenario and each replica have a runtime of their own, with a paused clock,
//! and take turns on one thread to run for a short step. Dropping a replica's runtime ends all its
//! tasks at once, as a crash does.
//!
//! Within a step the replicas' clocks differ by up to its length. The models are one object that
//! all of them call, so they stay linearizable.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{panic, thread};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::time::{Instant, advance, sleep_until};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::invariants::{Invariant, Violation};
use super::replica::Replica;
use super::scenario;
use super::setup::Setup;
use super::world::World;
use crate::clock::SIMULATED_UNIX_MILLIS;

const STEP: Duration = Duration::from_millis(50);
/// While two writes are under way, so that their requests interleave.
const SHORT_STEP: Duration = Duration::from_millis(5);
/// While no replica runs.
const IDLE_STEP: Duration = Duration::from_secs(1);
const PULSES_OF_A_BUSY_LOOP: u32 = 5;
const PULSES_OF_AN_ENDLESS_LOOP: u32 = 30;
/// Several times the longest scenario, which has two absences.
const TIME_LIMIT: Duration = Duration::from_secs(2 * 3600);
const EPOCH_MILLIS: u64 = 1_800_000_000_000;

thread_local! {
    /// tokio catches a task's panic, which would otherwise go unseen.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub struct Outcome {
    pub seed: u64,
    pub setup: String,
    pub violation: Option<Violation>,
    pub trace: Vec<String>,
    pub counts: BTreeMap<String, u64>,
}

/// A runtime, and the world's time at which its clock began.
struct Clocked {
    runtime: Runtime,
    origin: Instant,
    began: Duration,
}

impl Clocked {
    fn new(began: Duration) -> Self {
        let mut builder = Builder::new_current_thread();
        builder
            .enable_time()
            .start_paused(true)
            .max_blocking_threads(1);
        let runtime = builder.build().unwrap();
        Self {
            origin: runtime.block_on(async { Instant::now() }),
            runtime,
            began,
        }
    }

    /// A paused clock moves only when every task waits. A task that keeps waiting for a deadline of
    /// "now" gets past it on a real clock, so a runtime that stays busy has its clock moved too.
    fn run_until(&self, now: Duration, world: &World, pulse: &Notify) {
        let deadline = self.origin + (now - self.began);
        let metrics = self.runtime.metrics();
        let move_a_busy_clock = async {
            let mut busy_pulses = 0;
            loop {
                let parks = metrics.worker_park_count(0);
                pulse.notified().await;
                let stayed_busy = metrics.worker_park_count(0) == parks;
                busy_pulses = if stayed_busy { busy_pulses + 1 } else { 0 };
                if busy_pulses >= PULSES_OF_A_BUSY_LOOP {
                    world.count("milliseconds of a busy loop");
                    advance(Duration::from_millis(1)).await;
                }
                if busy_pulses == PULSES_OF_AN_ENDLESS_LOOP {
                    world.violate(Invariant::NothingPanicsOrSpins, "a task never waits".into());
                }
            }
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                () = sleep_until(deadline) => {}
                () = move_a_busy_clock => {}
            }
        });
    }
}

/// Notifies every millisecond of real time, for as long as it is held.
fn start_pulse() -> Arc<Notify> {
    let pulse = Arc::new(Notify::new());
    let held = Arc::downgrade(&pulse);
    thread::spawn(move || {
        while held.upgrade().map(|pulse| pulse.notify_one()).is_some() {
            thread::sleep(Duration::from_millis(1));
        }
    });
    pulse
}

pub fn run(setup: Setup, traces_requests: bool) -> Outcome {
    note_panics();
    // In memory where that is possible, since each save of a catalog waits for the disk.
    let memory = Some(Path::new("/dev/shm")).filter(|folder| folder.is_dir());
    let folder = memory.map_or_else(tempfile::tempdir, tempfile::tempdir_in);
    let folder = folder.unwrap();
    let world = Arc::new(World::new(setup, folder.path(), traces_requests));
    let pulse = start_pulse();
    let director = Clocked::new(Duration::ZERO);
    let scenario = director.runtime.spawn(scenario::play(world.clone()));
    let mut runtimes: Vec<Option<Clocked>> = world.hosts.iter().map(|_| None).collect();
    while !scenario.is_finished() && world.violation.get().is_none() {
        let before = world.now();
        let now = before + next_step(&world);
        world.advance_to(now);
        SIMULATED_UNIX_MILLIS.set(Some(EPOCH_MILLIS + now.as_millis() as u64));
        director.run_until(now, &world, &pulse);
        for (host, runtime) in runtimes.iter_mut().enumerate() {
            // Seeded for each turn, so that a stray difference in one does not spread to the next.
            let turn = (now.as_millis() as usize * 8 + host).to_le_bytes();
            fastrand::seed(xxh3_64_with_seed(&turn, world.setup.seed));
            start_or_end(&world, host, runtime, now);
            if let Some(runtime) = runtime {
                runtime.run_until(now, &world, &pulse);
            }
        }
        if now > TIME_LIMIT {
            let detail = "a step of the scenario never ends".into();
            world.violate(Invariant::NothingPanicsOrSpins, detail);
        }
        if let Some(message) = PANIC.take() {
            world.violate(Invariant::NothingPanicsOrSpins, message);
        }
    }
    SIMULATED_UNIX_MILLIS.set(None);
    drop((director, runtimes));
    for host in &world.hosts {
        host.replica.lock().take();
    }
    Outcome {
        seed: world.setup.seed,
        setup: world.setup.to_string(),
        violation: world.violation.get().cloned(),
        trace: std::mem::take(&mut world.trace.lock()),
        counts: std::mem::take(&mut world.counts.lock()),
    }
}

fn next_step(world: &World) -> Duration {
    let hosts = world.hosts.iter();
    if hosts.clone().all(|host| !host.should_run()) {
        return IDLE_STEP;
    }
    match hosts
        .filter(|host| !host.commands.lock().is_empty())
        .count()
    {
        0 | 1 => STEP,
        _ => SHORT_STEP,
    }
}

fn start_or_end(world: &Arc<World>, host: usize, runtime: &mut Option<Clocked>, now: Duration) {
    let machine = &world.hosts[host];
    if machine.should_run() && runtime.is_none() {
        let fresh = runtime.insert(Clocked::new(now));
        let _entered = fresh.runtime.enter();
        *machine.replica.lock() = Some(Replica::start(world, host));
    } else if !machine.should_run() && runtime.is_some() {
        *runtime = None;
        *machine.replica.lock() = None;
    }
}

fn note_panics() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if SIMULATED_UNIX_MILLIS.get().is_some() {
                PANIC.set(Some(panic.to_string().replace('\n', " ")));
            }
            print(panic);
        }));
    });
}
