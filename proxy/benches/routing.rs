//! Match, pick and rebuild at 10, 1,000 and 10,000 services: `cargo bench --profile quick --bench routing`.
//!
//! Each service has one route and five instances. Requests and changes go round all the services
//! in a shuffled order, so a large table pays for its cache misses.

use std::cell::LazyCell;
use std::time::{Duration, Instant};

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use tagway_config::{Address, Config, Overrides};
use tagway_discovery::{Changes, Instance, Source};
use tagway_proxy::Fixture;

const SIZES: [usize; 3] = [10, 1_000, 10_000];
const INSTANCES: u16 = 5;
/// Each kind of route, with the tags that declare it. `NAME` stands for the service's name.
const KINDS: [(&str, &[&str]); 4] = [
    ("host", &["tagway.route=NAME.example.com"]),
    ("path", &["tagway.route=/NAME"]),
    ("fabio-path", &["urlprefix-/NAME"]),
    (
        "traefik-path",
        &[
            "traefik.enable=true",
            "traefik.http.routers.NAME.rule=PathPrefix(`/NAME`)",
        ],
    ),
];

struct Catalog {
    tags: &'static [&'static str],
    names: Vec<String>,
}

impl Catalog {
    fn new(services: usize, tags: &'static [&'static str]) -> Self {
        let mut names: Vec<_> = (0..services).map(|n| format!("svc-{n:05}")).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut names);
        Self { tags, names }
    }

    fn load(&self) -> Fixture {
        let config = Config::parse("", "tags = 'fabio,traefik'", &Overrides::default());
        let mut fixture = Fixture::new(config.expect("the config is valid"));
        self.names
            .iter()
            .for_each(|name| fixture.apply(self.change(name, 0)));
        fixture
    }

    /// The service as it is after its first instance has moved `moves` times.
    fn change(&self, name: &str, moves: u16) -> Changes {
        let instance = |number: u16| {
            let port = if number == 0 { 1024 + moves } else { number };
            let (id, address) = (format!("{name}-{number}"), Address::new("127.0.0.1", port));
            let mut instance = Instance::new(Source::Consul, name, &id, address);
            instance.tags = self.tags.iter().map(|t| t.replace("NAME", name)).collect();
            instance
        };
        let mut changes = Changes::default();
        let instances = (0..INSTANCES).map(instance).collect();
        changes
            .instances
            .insert((name.into(), Source::Consul), instances);
        changes
    }

    fn urls(&self) -> Vec<(String, String)> {
        let url = |name| (format!("{name}.example.com"), format!("/{name}/orders/42"));
        self.names.iter().map(url).collect()
    }
}

fn measure(criterion: &mut Criterion, case: &str, catalog: &Catalog) {
    // Loaded only if the command line selects one of its benchmarks.
    let mut fixture = LazyCell::new(|| catalog.load());
    let urls = catalog.urls();
    let mut urls = urls.iter().cycle();
    criterion.bench_function(&format!("match/{case}"), |bencher| {
        let fixture = &*fixture;
        bencher.iter(|| {
            assert!(
                urls.next()
                    .is_some_and(|(host, path)| fixture.matches(host, path))
            )
        });
    });
    criterion.bench_function(&format!("pick/{case}"), |bencher| {
        // By then every instance is past its slow start.
        let (fixture, now) = (&*fixture, Instant::now() + Duration::from_secs(3600));
        bencher.iter(|| {
            assert!(
                urls.next()
                    .is_some_and(|(host, path)| fixture.picks(host, path, now))
            )
        });
    });
    let mut turns = 0..;
    criterion.bench_function(&format!("rebuild/{case}"), |bencher| {
        let (fixture, names) = (&mut *fixture, &catalog.names);
        let change = || {
            let turn: usize = turns.next().unwrap_or_default();
            let moves = 1 + turn / names.len() % 2;
            catalog.change(&names[turn % names.len()], moves as u16)
        };
        bencher.iter_batched(
            change,
            |changes| fixture.apply(changes),
            BatchSize::PerIteration,
        );
    });
}

fn routing(criterion: &mut Criterion) {
    for (kind, tags) in KINDS {
        for size in SIZES {
            measure(
                criterion,
                &format!("{kind}/{size}"),
                &Catalog::new(size, tags),
            );
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(800))
        .sample_size(30)
        .nresamples(5_000);
    targets = routing
}
criterion_main!(benches);
