//! Tests rollouts with Consul alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{plan, rollout, route, trickle, wait_for, wait_for_shares};
use crate::consul_access::with_acls;
use crate::grpc::peers::{self, Channel};
use crate::support::*;

const POLICIES: &str = concat!(
    include_str!("../../../deploy/acl/consul-write.hcl"),
    include_str!("../../../deploy/acl/consul-rollouts.hcl"),
    include_str!("../../../deploy/acl/consul-fleet.hcl"),
);

/// A backend that fails the percentage of its requests that `failing` holds.
fn fallible(name: &str, failing: &Arc<AtomicU8>) -> Backend {
    let failing = failing.clone();
    let status = async move || {
        if fastrand::u8(..100) < failing.load(Relaxed) {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::OK
        }
    };
    Backend::with_routes(name, Router::new().route("/", get(status)))
}

fn shop(backend: &Backend, tags: &[&str]) -> Service {
    let service = Service::on("shop", backend);
    service.tags(&[&route("shop")]).tags(tags)
}

struct Webhook {
    backend: Backend,
    heard: Arc<Mutex<Vec<Value>>>,
}

impl Webhook {
    fn start() -> Self {
        let heard = Arc::<Mutex<Vec<Value>>>::default();
        let list = heard.clone();
        let take = async move |Json(news): Json<Value>| list.lock().push(news);
        let backend = Backend::with_routes("hook", Router::new().route("/", post(take)));
        Self { backend, heard }
    }

    fn config(&self) -> String {
        format!("rollout_webhook = \"http://{}/\"", self.backend.address())
    }

    fn count(&self, phase: &str) -> usize {
        let heard = self.heard.lock();
        heard.iter().filter(|news| news["phase"] == phase).count()
    }

    async fn hears(&self, phase: &str) {
        eventually("the webhook to be called", async || self.count(phase) > 0).await;
    }
}

#[tokio::test]
async fn two_replicas_pass_a_canary_together_and_both_shut_it_out_when_it_fails() {
    let (consul, webhook) = (Consul::start_with(with_acls()).await, Webhook::start());
    let token = consul.token(POLICIES).await;
    let launch = || {
        let launch = Tagway::run().env("CONSUL_HTTP_TOKEN", &token);
        launch.consul(&consul).config(&webhook.config()).start()
    };
    let replicas = [launch().await, launch().await];
    let both_reach = async |wanted: Value, shares: Value| {
        for replica in &replicas {
            wait_for(replica, "shop", wanted.clone()).await;
            wait_for_shares(replica, "shop", shares.clone()).await;
        }
    };
    let (tenth, half) = (
        json!({"stable": 90.0, "canary": 10.0}),
        json!({"stable": 50.0, "canary": 50.0}),
    );
    let failing = Arc::default();
    let (old, new) = (Backend::start("old"), fallible("new", &failing));
    let tags = ["canary", "tagway.canary=70", &plan("10,50")];
    consul.register(&shop(&old, &[])).await;
    consul.register(&shop(&new, &tags)).await;

    // Neither replica alone gives the canary its 20 requests.
    for (replica, served) in replicas.iter().zip([0, 12]) {
        let reason = format!("waits for more traffic: it has served {served} of the 20");
        both_reach(json!({"step": 1, "reason": reason}), tenth.clone()).await;
        in_time("12 requests to reach the canary", async {
            while new.replies() < served + 12 {
                replica.get("shop.test/").reply().await.success();
            }
        })
        .await;
    }
    both_reach(json!({"phase": "running", "step": 2}), half.clone()).await;

    let load = trickle(&replicas[0], "shop");
    both_reach(json!({"phase": "passed", "reason": "holds"}), half).await;
    webhook.hears("passed").await;
    load.finish().await.assert_no_failures();
    for replica in &replicas {
        Load::sample(replica.get("shop.test/"), 200)
            .await
            .assert_share("new", 50.0);
    }

    failing.store(100, Relaxed);
    let load = trickle(&replicas[0], "shop");
    both_reach(json!({"phase": "failed"}), json!({"stable": 100.0})).await;
    load.finish().await;
    webhook.hears("failed").await;
    for replica in &replicas {
        let split = ["split", "shop", "stable=1", "canary=9"];
        let refused = replica.command(&split).await;
        refused.assert_failure(&["failed its rollout", "rollout start shop"]);
    }
    consul
        .kv_put("tagway/shop/split", "stable=1 canary=9")
        .await;
    for replica in &replicas {
        let split = async || replica.read("/v1/services/shop").await["policy"]["split"].is_object();
        eventually_eq("the edit by hand to arrive", split, true).await;
        Load::sample(replica.get("shop.test/"), 100)
            .await
            .assert_share("old", 100.0);
    }

    let next = Backend::start("next");
    consul.deregister("new").await;
    consul.register(&shop(&next, &tags)).await;
    let afresh = json!({"phase": "running", "step": 1, "step_requests": 0});
    both_reach(afresh, tenth).await;
    assert_eq!(["passed", "failed"].map(|it| webhook.count(it)), [1, 1]);
    for replica in &replicas {
        assert_eq!(rollout(replica, "shop").await["candidate"]["errors"], 0);
        // The failed canary's requests count as recent for a few seconds more.
        let problems = async || replica.problems().await;
        eventually_eq("the problems", problems, [Value::Null; 0]).await;
    }
}

#[tokio::test]
async fn failures_count_though_a_retry_or_a_status_of_200_hides_them() {
    let consul = Consul::start().await;
    let launch = Tagway::run().consul(&consul).config("h2c = true");
    let tagway = launch.start().await;
    let canary = ["canary", &plan("50")];

    let (old, dropping) = (Backend::start("old"), Breaker::start("").await);
    let dropper = Service::at("shop", "dropper", dropping.address).tags(&[&route("shop")]);
    consul.register(&shop(&old, &[])).await;
    consul.register(&dropper.tags(&canary)).await;
    wait_for(&tagway, "shop", json!({"phase": "running"})).await;
    let load = trickle(&tagway, "shop");
    let failed = wait_for(&tagway, "shop", json!({"phase": "failed"})).await;
    load.finish().await.assert_no_failures();
    assert!(failed["candidate"]["errors"].as_u64() > Some(0), "{failed}");
    assert_eq!(failed["baseline"]["errors"], 0);

    for (name, tags) in [("sound", &[][..]), ("failing", &canary)] {
        let instance = Service::at("rpc", name, peers::serve(name, None).await.0);
        let instance = instance.tags(&["tagway.route=rpc.test proto=grpc"]);
        consul.register(&instance.tags(tags)).await;
    }
    wait_for(&tagway, "rpc", json!({"phase": "running"})).await;
    let channel = Channel::to(&tagway).await;
    let status = async |method| channel.call(method, &["a"]).await.rest().await;
    // NOT_FOUND is the caller's fault, not the instance's.
    for _ in 0..40 {
        assert_eq!(status("/Missing").await, ["5"]);
    }
    assert_eq!(rollout(&tagway, "rpc").await["candidate"]["errors"], 0);
    eventually("the canary to fail", async || {
        status("/Echo").await;
        rollout(&tagway, "rpc").await["phase"] == "failed"
    })
    .await;
    assert_eq!(rollout(&tagway, "rpc").await["baseline"]["errors"], 0);
    assert_eq!(status("/Echo").await, ["a", "0", "done"]);
}

#[tokio::test]
async fn a_common_outage_blames_nobody_and_a_bad_canary_is_stopped_without_consul() {
    let mut consul = Consul::start_with(ConsulOptions {
        persistent: true,
        ..ConsulOptions::default()
    })
    .await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let failing: [Arc<AtomicU8>; 2] = Default::default();
    let fail = |percents: [u8; 2]| {
        failing
            .iter()
            .zip(percents)
            .for_each(|(it, percent)| it.store(percent, Relaxed));
    };
    let (old, new) = (fallible("old", &failing[0]), fallible("new", &failing[1]));
    let tags = ["canary", "tagway.rollout=25,50 interval=1h"];
    consul.register(&shop(&old, &[])).await;
    consul.register(&shop(&new, &tags)).await;
    let running = json!({"phase": "running", "percent": 25.0});
    wait_for(&tagway, "shop", running.clone()).await;
    let sample = async |count| Load::sample(tagway.get("shop.test/"), count).await;

    fail([100, 100]);
    assert_eq!(sample(200).await.failures.len(), 200);
    fail([0, 0]);
    consul.stop();
    tagway.wait_for_problem(&["rollout", "counts"]).await;
    sample(400).await.assert_share("new", 25.0);
    let view = wait_for(&tagway, "shop", running).await;
    let errors = |side: &str| view[side]["errors"].as_u64().unwrap();
    assert_eq!(errors("candidate") + errors("baseline"), 200);

    fail([0, 100]);
    let load = trickle(&tagway, "shop");
    let stopped = json!({"percent": 0.0, "reason": "this replica has stopped it"});
    wait_for(&tagway, "shop", stopped).await;
    wait_for_shares(&tagway, "shop", json!({"stable": 100.0})).await;
    load.finish().await;
    sample(100).await.assert_share("old", 100.0);

    consul.restart().await;
    let stored = async || {
        let stored = consul.kv_get("tagway/shop/rollout").await.unwrap();
        serde_json::from_str::<Value>(&stored).unwrap()["phase"].take()
    };
    eventually_eq("the stored phase", stored, "failed").await;
    wait_for(&tagway, "shop", json!({"phase": "failed"})).await;
    sample(100).await.assert_share("old", 100.0);
}

#[tokio::test]
async fn stage_against_live_rotates_the_colors_once() {
    let consul = Consul::start().await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        consul.register(&shop(backend, &[backend.name()])).await;
    }
    let launch = || Tagway::run().consul(&consul).start();
    let replicas = [launch().await, launch().await];
    let colors = ["colors", "shop", "--live", "blue", "--stage", "green"];
    replicas[0].command(&colors).await.success();
    let plan = ["25,50", "interval=1s", "min-requests=20"];
    let start = [&["rollout", "start", "shop"][..], &plan].concat();
    replicas[0].command(&start).await.success();
    wait_for_shares(&replicas[1], "shop", json!({"blue": 75.0, "green": 25.0})).await;

    let loads = replicas.each_ref().map(|it| trickle(it, "shop"));
    for (replica, load) in replicas.iter().zip(loads) {
        wait_for(replica, "shop", json!({"phase": "promoted", "step": 2})).await;
        load.finish().await.assert_no_failures();
    }
    for replica in &replicas {
        let leads = async || replica.series("tagway_rollout_leader").await;
        eventually_eq("the lead, with nothing left to do,", leads, Some(0.0)).await;
        assert_eq!(replica.shares("shop").await, json!({"green": 100.0}));
    }
    for (key, value) in [
        ("color-live-pool", Some("green")),
        ("color-last-pool", Some("blue")),
        ("color-stage-pool", Some("blue")),
        ("split", None),
    ] {
        let stored = consul.kv_get(&format!("tagway/shop/{key}")).await;
        assert_eq!(stored.as_deref(), value, "{key}");
    }
}

#[tokio::test]
async fn a_canary_is_not_judged_by_the_assets_of_another_version() {
    let consul = Consul::start().await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let [old, new] = ["v1", "v2"].map(|it| Backend::with_routes(it, hashed_site::routes(it)));
    let canary = ["canary", "tagway.assets=/assets", &plan("50")];
    consul.register(&shop(&old, &[])).await;
    consul.register(&shop(&new, &canary)).await;
    wait_for(&tagway, "shop", json!({"phase": "running"})).await;

    let view = eventually_some("the baseline to be counted", async || {
        assert_eq!(tagway.answerer("shop.test/assets/v1.js").await, "v1");
        let view = rollout(&tagway, "shop").await;
        (new.replies() > 20 && view["baseline"]["requests"].as_u64() > Some(20)).then_some(view)
    })
    .await;
    let candidate = &view["candidate"];
    assert_eq!([&candidate["requests"], &candidate["errors"]], [0, 0]);
}
