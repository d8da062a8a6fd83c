//! Tests a service under load through every kind of deploy and fault, in a seeded order and with
//! default settings.
//!
//! `CHAOS_SEED=7 cargo test --test integration chaos` tries another order.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::support::{App, Consul, Kind, Load, PostLog, Service, Signal, Tagway, eventually};

const COLORS: [&str; 2] = ["blue", "green"];
const INSTANCES_A_COLOR: usize = 2;
const SHUTDOWN_DELAY: Duration = Duration::from_millis(1500);
const OUTAGE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
enum Step {
    Deploy,
    Crash,
    NewChecks,
    FlipColors,
    ConsulRestartsEmpty,
    ConsulHangs,
    Upgrade,
}

const STEPS: [Step; 7] = [
    Step::Deploy,
    Step::Crash,
    Step::NewChecks,
    Step::FlipColors,
    Step::ConsulRestartsEmpty,
    Step::ConsulHangs,
    Step::Upgrade,
];

/// The service `shop`, whose apps are named after their color, as in `blue-3`.
struct World {
    rng: fastrand::Rng,
    consul: Consul,
    tagway: Tagway,
    post_log: PostLog,
    /// The load of POSTs. It is `None` while an app crashes, since a POST that dies with its app
    /// cannot be retried.
    posts: Option<Load>,
    live: &'static str,
    apps: Vec<App>,
    /// The killed apps, which are kept so that their ports stay reserved.
    dead: Vec<App>,
    posts_sent: usize,
}

#[tokio::test]
async fn no_mix_of_deploys_and_failures_loses_a_request_or_doubles_a_post() {
    let seed = std::env::var("CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut world = World::start(seed).await;
    let mut steps = STEPS.repeat(2);
    world.rng.shuffle(&mut steps);
    println!("seed {seed}: {steps:?}");

    let gets = Load::mixed_gets(world.tagway.get("/"));
    world.start_posts();
    for step in steps {
        println!("{step:?}, with {} live", world.live);
        world.take(step, &gets).await;
        gets.advance(100).await;
        gets.assert_no_failures();
    }
    world.finish_posts().await;
    let gets = gets.finish().await;
    gets.assert_no_failures();
    println!("{} GETs, {} POSTs", gets.total(), world.posts_sent);
}

impl World {
    async fn start(seed: u64) -> Self {
        let consul = Consul::start().await;
        let mut world = Self {
            rng: fastrand::Rng::with_seed(seed),
            tagway: Tagway::run().consul(&consul).start().await,
            consul,
            post_log: PostLog::create(),
            posts: None,
            live: COLORS[0],
            apps: Vec::new(),
            dead: Vec::new(),
            posts_sent: 0,
        };
        world.store_live_color().await;
        for color in COLORS.repeat(INSTANCES_A_COLOR) {
            world.add_app(color).await;
        }
        world
    }

    async fn take(&mut self, step: Step, gets: &Load) {
        match step {
            Step::Deploy => {
                let mut old = self.take_live_app();
                self.add_app(self.live).await;
                self.consul.deregister(old.name()).await;
                sleep(SHUTDOWN_DELAY).await;
                old.process.signal(Signal::SIGTERM);
                self.dead.push(old);
            }
            Step::Crash => {
                self.finish_posts().await;
                let mut victim = self.take_live_app();
                victim.process.kill();
                self.start_posts();
                gets.advance(200).await;
                self.add_app(self.live).await;
                self.consul.deregister(victim.name()).await;
                self.dead.push(victim);
            }
            Step::NewChecks => self.replace_checks(gets).await,
            Step::FlipColors => {
                self.live = COLORS[usize::from(self.live == COLORS[0])];
                self.store_live_color().await;
                gets.reaches(self.live).await;
            }
            Step::ConsulRestartsEmpty => {
                self.consul.restart().await;
                sleep(OUTAGE).await;
                self.rng.shuffle(&mut self.apps);
                for app in &self.apps {
                    self.consul.register(&instance(app)).await;
                }
                self.store_live_color().await;
            }
            Step::ConsulHangs => {
                self.consul.signal(Signal::SIGSTOP);
                sleep(OUTAGE).await;
                self.consul.signal(Signal::SIGCONT);
            }
            Step::Upgrade => {
                let mut old = self.tagway.upgrade(&[]).await;
                assert!(old.exited().await.success());
            }
        }
    }

    /// Every instance gets a check that has not run yet, which Consul shows as critical.
    async fn replace_checks(&mut self, gets: &Load) {
        let round = self.rng.u32(..);
        let check = |app: &App| format!("{}-{round}", app.name());
        for app in &self.apps {
            let mut body = instance(app).for_consul();
            body["Check"] = json!({"CheckID": check(app), "TTL": "1h"});
            let path = "/v1/agent/service/register?replace-existing-checks=true";
            self.consul.put(path, &body).await;
        }
        gets.advance(300).await;
        for app in &self.apps {
            let path = format!("/v1/agent/check/update/{}", check(app));
            self.consul.put(&path, &json!({"Status": "passing"})).await;
        }
    }

    async fn add_app(&mut self, color: &str) {
        let name = format!("{color}-{:08x}", self.rng.u32(..));
        let app = App::start(&name, &[self.post_log.variable()]).await;
        self.consul.register(&instance(&app)).await;
        self.apps.push(app);
        eventually("the new app to serve", async || {
            let instances = self.tagway.instances("shop").await;
            instances
                .iter()
                .any(|i| i["id"] == name && i["serving"] == true)
        })
        .await;
    }

    fn take_live_app(&mut self) -> App {
        self.rng.shuffle(&mut self.apps);
        let live = self.apps.iter().position(|app| color(app) == self.live);
        self.apps.remove(live.unwrap())
    }

    async fn store_live_color(&self) {
        let key = "tagway/shop/color-live-pool";
        self.consul.kv_put(key, self.live).await;
    }

    fn start_posts(&mut self) {
        let kinds = [Kind::Post, Kind::SlowPost, Kind::SlowPost];
        self.posts = Some(Load::of(self.tagway.get("/"), &kinds));
    }

    async fn finish_posts(&mut self) {
        let posts = self.posts.take().unwrap();
        posts.advance(1).await;
        let tally = posts.finish().await;
        tally.assert_no_failures();
        self.post_log.assert_delivered_once(&tally);
        self.posts_sent += tally.total();
    }
}

fn color(app: &App) -> &str {
    app.name().split_once('-').unwrap().0
}

fn instance(app: &App) -> Service {
    let instance = app.instance_of("shop").check("passing");
    instance.tags(&["tagway.route=/", color(app)])
}
