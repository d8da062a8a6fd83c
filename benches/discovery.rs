//! How fast a large catalog, and a change to it, reach traffic: `cargo bench --profile quick --bench discovery`.
//!
//! A real Consul agent on plain HTTP, the real binary with default settings, and loopback backends.

#[path = "../tests/integration/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use support::{Backend, Consul, Fleet, Tagway, in_time};

const FLEET: Fleet = Fleet {
    services: 1000,
    instances: 5,
    checked: |_| true,
};
const STARTS: usize = 5;
const SERVICES_IN_USE: usize = 20;
/// Each service gets an even number of changes, so that it ends on the first backend.
const CHANGES: usize = 200;
const BETWEEN_CHANGES: Duration = Duration::from_millis(100);

#[tokio::main]
async fn main() {
    let consul = Consul::start().await;
    let backends = ["first", "second"].map(Backend::start);
    FLEET.register(&consul, &backends[0]).await;
    println!(
        "{} services of {} instances",
        FLEET.services, FLEET.instances
    );

    // The changes are timed before the starts. Consul goes on answering the watches of a process
    // that has ended, and those megabytes would delay a change.
    let tagway = Tagway::run().consul(&consul).start().await;
    let (written, followed) = time_changes(&consul, &tagway, &backends)
        .await
        .into_iter()
        .unzip();
    report("change sent until Consul confirms it", written);
    report("change sent to Consul until traffic follows", followed);
    drop(tagway);

    let mut starts = Vec::new();
    for _ in 0..STARTS {
        starts.push(time_start(&consul, &backends[0]).await);
    }
    let (ready, answered) = starts.into_iter().unzip();
    report("start until all routes are live", ready);
    report("start until each has answered a request", answered);
}

/// Returns the time until `/readyz` passes, and the time until each route has served a request.
async fn time_start(consul: &Consul, backend: &Backend) -> (Duration, Duration) {
    let started = Instant::now();
    let tagway = Tagway::run().consul(consul).start().await;
    let ready = started.elapsed();
    for service in 0..FLEET.services {
        assert_eq!(tagway.answerer(&Fleet::host(service)).await, backend.name());
    }
    (ready, started.elapsed())
}

/// Moves the services in use from one backend to the other, one at a time.
/// Each is timed until Consul has confirmed it, and until traffic follows.
async fn time_changes(
    consul: &Consul,
    tagway: &Tagway,
    backends: &[Backend; 2],
) -> Vec<(Duration, Duration)> {
    let in_use = (0..FLEET.services).step_by(FLEET.services / SERVICES_IN_USE);
    for service in in_use.clone() {
        tagway.answerer(&Fleet::host(service)).await;
    }
    let mut times = Vec::new();
    for (change, service) in in_use.cycle().take(CHANGES).enumerate() {
        tokio::time::sleep(BETWEEN_CHANGES).await;
        let target = &backends[(change / SERVICES_IN_USE + 1) % 2];
        let (host, sent) = (Fleet::host(service), Instant::now());
        FLEET.move_to(consul, service, target).await;
        let written = sent.elapsed();
        let followed = async { while tagway.answerer(&host).await != target.name() {} };
        in_time("traffic to follow", followed).await;
        times.push((written, sent.elapsed()));
    }
    times
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    let runs = times.len();
    let [median, p95, p99, max] =
        [50, 95, 99, 100].map(|percent| times[(runs * percent).div_ceil(100) - 1]);
    println!(
        "{what}: median {median:.1?}, p95 {p95:.1?}, p99 {p99:.1?}, max {max:.1?} ({runs} runs)"
    );
}
