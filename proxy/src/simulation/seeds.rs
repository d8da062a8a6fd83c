//! Chooses the seeds by the `CHAOS_*` variables, runs them on all cores, and reports.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{env, thread};

use parking_lot::Mutex;

use super::lockstep::{self, Outcome};
use super::setup::{Fault, Setup};

/// The seeds that `cargo test` runs. A change to what the scenario draws gives each seed another course, so
/// choose them again after one.
const FIXED_SEEDS: [u64; 8] = [
    2,  // Nomad and Consul together.
    19, // Nomad's token is confined to some namespaces.
    24, // An instance leaves a service that has no watch.
    25, // The watch on Nomad's Variables hangs.
    30, // A split is cleared while a replica is away, and its tombstone is collected.
    51, // The watch on a shared KV store hangs.
    66, // As 30, with short-lived tombstones.
    81, // Consul's streamed view freezes.
];

#[test]
fn the_invariants_hold() {
    if let Some(seed) = number("CHAOS_SEED") {
        return replay(seed);
    }
    let seeds = match number("CHAOS_SEEDS") {
        Some(count) => {
            let first = number("CHAOS_FIRST").unwrap_or(0);
            Vec::from_iter(first..first + count)
        }
        None => Vec::from(FIXED_SEEDS),
    };
    let began = Instant::now();
    let Summary { counts, failures } = run_all(&seeds);
    for (what, count) in &counts {
        println!("{count:>12}  {what}");
    }
    if let Some(first) = failures.values().next() {
        print_trace(first);
    }
    let mut by_invariant = BTreeMap::<_, usize>::new();
    for failure in failures.values() {
        let invariant = failure.violation.as_ref().map(|it| it.invariant);
        *by_invariant.entry(invariant.unwrap()).or_default() += 1;
    }
    let (count, failed, time) = (seeds.len(), failures.len(), began.elapsed());
    println!("{failed} of {count} seeds failed, in {time:.1?}: {by_invariant:?}");
    assert_eq!(failed, 0, "set CHAOS_SEED to run one of them again");
    for work in ["requests routed", "admin writes answered 200"] {
        assert!(counts.contains_key(work), "the seeds had no {work}");
    }
}

#[derive(Default)]
struct Summary {
    counts: BTreeMap<String, u64>,
    /// By seed.
    failures: BTreeMap<u64, Outcome>,
}

fn run_all(seeds: &[u64]) -> Summary {
    let (next, summary) = (AtomicUsize::new(0), Mutex::new(Summary::default()));
    let work = || {
        while let Some(seed) = seeds.get(next.fetch_add(1, Ordering::Relaxed)) {
            let outcome = lockstep::run(setup(*seed), false);
            let mut summary = summary.lock();
            for (what, count) in &outcome.counts {
                *summary.counts.entry(what.clone()).or_default() += count;
            }
            if outcome.violation.is_some() {
                println!("{}", verdict(&outcome));
                summary.failures.insert(*seed, outcome);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    summary.into_inner()
}

fn replay(seed: u64) {
    let outcome = lockstep::run(setup(seed), env::var_os("CHAOS_REQUESTS").is_some());
    print_trace(&outcome);
    assert!(outcome.violation.is_none(), "{}", verdict(&outcome));
}

fn setup(seed: u64) -> Setup {
    let names = env::var("CHAOS_WITHOUT").unwrap_or_default();
    let names = names.split(',').filter(|name| !name.trim().is_empty());
    Setup::new(seed, &Vec::from_iter(names.map(Fault::named)))
}

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok().filter(|it| !it.trim().is_empty())?;
    let number = text.trim().parse();
    Some(number.unwrap_or_else(|_| panic!("{variable} must be a whole number")))
}

fn print_trace(outcome: &Outcome) {
    println!("seed {} ({})", outcome.seed, outcome.setup);
    println!("{}\n", outcome.trace.join("\n"));
}

fn verdict(outcome: &Outcome) -> String {
    let Outcome { seed, setup, .. } = outcome;
    match &outcome.violation {
        Some(it) => format!(
            "seed {seed} breaks {:?} ({setup}): {}",
            it.invariant, it.detail
        ),
        None => format!("seed {seed} passes ({setup})"),
    }
}
