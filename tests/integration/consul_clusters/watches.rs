//! Tests watches that freeze, hang or fail while plain reads still work.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::interceptor::{Answer, Call, Interceptor};
use super::*;

const HEALTH: &str = "/v1/health/service/";

/// Since Consul 1.10, a watch on a service is answered from the agent's streamed view. When its wait
/// ends it gets whatever the view has.
#[tokio::test]
async fn a_frozen_view_neither_hides_a_change_nor_takes_one_back() {
    let (consul, [old, new]) = (Consul::start().await, ["old", "new"].map(Backend::start));
    consul.register(&shop(&old)).await;
    let is_frozen = Arc::new(AtomicBool::new(true));
    let old_answers = Arc::new(AtomicUsize::new(0));
    let first_state = Arc::new(Mutex::new(None::<Answer>));
    let shared = (consul.url(), is_frozen.clone(), old_answers.clone());
    let interceptor = Interceptor::start(move |call: Call| {
        let ((url, is_frozen, old_answers), view) = (shared.clone(), first_state.clone());
        async move {
            if call.is_watch_of(HEALTH) && is_frozen.load(SeqCst) {
                tokio::time::sleep(call.wait()).await;
                old_answers.fetch_add(1, SeqCst);
                return view.lock().clone().unwrap();
            }
            let answer = call.send(&url).await;
            if call.path.starts_with(HEALTH) {
                view.lock().get_or_insert(answer.clone());
            }
            answer
        }
    });
    let tagway = interceptor.launch().start().await;
    assert_eq!(tagway.answerer("shop.test").await, "old");

    consul.register(&shop(&new)).await;
    consul.deregister("old").await;
    let ids = async || {
        tagway
            .instances("shop")
            .await
            .iter()
            .map(|it| it["id"].clone())
            .collect::<Vec<_>>()
    };
    eventually_eq("the instances", ids, ["new"]).await;
    tagway.wait_for_problem(&["source-lagging", "shop"]).await;
    let seen = old_answers.load(SeqCst);
    eventually("two more answers from the view", async || {
        assert_eq!(tagway.answerer("shop.test").await, "new");
        old_answers.load(SeqCst) >= seen + 2
    })
    .await;

    is_frozen.store(false, SeqCst);
    wait_for_no_problems(&tagway).await;
}

/// Watches on `path` that are under way, or begin, while the flag is set are never answered.
fn hanging(consul: &Consul, path: &'static str) -> (Interceptor, watch::Sender<bool>) {
    let (url, hangs) = (consul.url(), watch::Sender::new(false));
    let flag = hangs.clone();
    let interceptor = Interceptor::start(move |call: Call| {
        let (url, flag) = (url.clone(), flag.clone());
        async move {
            let answer = call.send(&url).await;
            if call.is_watch_of(path) && *flag.borrow() {
                std::future::pending::<()>().await;
            }
            answer
        }
    });
    (interceptor, hangs)
}

#[tokio::test]
async fn a_hung_watch_is_listed_and_its_changes_come_by_polling() {
    let hang = async |path: &'static str, subject: &str| {
        let consul = Consul::start().await;
        let [blue, green] = register_colors(&consul).await;
        consul.kv_put("tagway/shop/color-live-pool", "blue").await;
        let (interceptor, hangs) = hanging(&consul, path);
        let tagway = interceptor.launch().start().await;
        assert_eq!(tagway.answerer("shop.test").await, "blue");

        hangs.send_replace(true);
        consul.kv_put("tagway/shop/color-live-pool", "green").await;
        consul.deregister("blue").await;
        let cart = Service::at("cart", "cart", blue.address());
        consul
            .register(&cart.tags(&["tagway.route=cart.test"]))
            .await;
        tagway.wait_for_answerer("shop.test", green.name()).await;
        tagway.wait_for_answerer("cart.test", blue.name()).await;
        tagway.wait_for_instances("shop", 1).await;
        tagway.wait_for_problem(&["source-lagging", subject]).await;

        hangs.send_replace(false);
        wait_for_no_problems(&tagway).await;
    };
    tokio::join!(
        hang(HEALTH, "the watch on shop"),
        hang("/v1/kv/", "the watch on policy"),
        hang("/v1/catalog/services", "the watch on the list of services"),
    );
}

#[tokio::test]
async fn a_refused_connection_has_the_service_read_again_before_the_retry() {
    let (consul, port) = (Consul::start().await, Port::reserve());
    let old = Backend::on(port.address(), "old", axum::Router::new());
    consul.register(&shop(&old)).await;
    let (interceptor, hangs) = hanging(&consul, HEALTH);
    let tagway = interceptor.launch().start().await;

    hangs.send_replace(true);
    let new = Backend::start("new");
    consul.register(&shop(&new)).await;
    consul.deregister("old").await;
    drop(old);
    assert_eq!(tagway.answerer("shop.test").await, "new");
}

#[tokio::test]
async fn watches_that_always_fail_are_listed_and_make_no_busy_loop() {
    let (consul, [old, new]) = (Consul::start().await, ["old", "new"].map(Backend::start));
    consul.register(&shop(&old)).await;
    let (url, calls) = (consul.url(), Arc::new(Mutex::new(Vec::<Call>::new())));
    let seen = calls.clone();
    let interceptor = Interceptor::start(move |call: Call| {
        let url = url.clone();
        seen.lock().push(call.clone());
        async move {
            if call.is_watch_of("/") {
                return Answer::error("subscription closed by server");
            }
            call.send(&url).await
        }
    });
    let tagway = interceptor.launch().start().await;
    tagway
        .wait_for_problem(&["source-lagging", "subscription closed"])
        .await;
    let (since, before) = (Instant::now(), calls.lock().len());
    consul.register(&shop(&new)).await;
    consul.deregister("old").await;
    tagway.wait_for_answerer("shop.test", "new").await;

    eventually("many more calls", async || {
        calls.lock().len() > before + 100
    })
    .await;
    let per_second = 100.0 / since.elapsed().as_secs_f64();
    assert!(per_second < 25.0, "{per_second} calls a second");
    // Without this, an agent with `discovery_max_stale` would let any server answer.
    let calls = calls.lock();
    let asks_leader = |call: &Call| call.query.contains_key("leader");
    assert!(calls.iter().all(asks_leader));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_loop_leaves_connections_for_the_agents_other_clients() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let fleet = Fleet {
        services: 40,
        instances: 1,
        checked: |_| false,
    };
    fleet.register(&consul, &app).await;
    let relay = Relay::to(&consul.url()).await;
    let launch = Tagway::run().args(&["--consul", &relay.address.to_string()]);
    let mut tagway = launch.start().await;
    for _ in 0..6 {
        let before = relay.gets().len();
        eventually("a watch on every service", async || {
            let gets = relay.gets().split_off(before);
            let is_watched = |service| {
                let watch = format!("/{}?index=", Fleet::name(service));
                gets.iter().any(|get| get.contains(&watch))
            };
            (0..fleet.services).all(is_watched)
        })
        .await;
        tagway.restart().await;
    }
    let most = relay.most_connections();
    assert!(most <= 160, "{most} connections");
}

#[tokio::test]
async fn a_saved_list_is_read_again_for_a_request_while_the_first_load_goes_on() {
    let (consul, [old, new]) = (Consul::start().await, ["old", "new"].map(Backend::start));
    consul.register(&shop(&old)).await;
    let slow = Service::at("slow", "slow", old.address());
    consul
        .register(&slow.tags(&["tagway.route=slow.test"]))
        .await;
    let (url, is_slow) = (consul.url(), Arc::new(AtomicBool::new(false)));
    let flag = is_slow.clone();
    let interceptor = Interceptor::start(move |call: Call| {
        let (url, is_slow) = (url.clone(), flag.load(SeqCst));
        async move {
            if is_slow && call.path == format!("{HEALTH}slow") {
                std::future::pending::<()>().await;
            }
            call.send(&url).await
        }
    });
    let mut tagway = interceptor.launch().start().await;
    let file = tagway.state_dir().join("catalog-consul.json");
    eventually("the catalog to be saved", async || {
        std::fs::read_to_string(&file).is_ok_and(|saved| saved.contains("shop.test"))
    })
    .await;

    tagway.process.kill();
    is_slow.store(true, SeqCst);
    consul.register(&shop(&new)).await;
    consul.deregister("old").await;
    tagway.restart().await;
    assert_eq!(tagway.answerer("shop.test").await, "new");
}
