//! Tests several Consul datacenters, joined over the WAN and read through the agent of `dc1`.

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::routing::get;
use serde_json::{Value, json};

use crate::support::{Backend, Consul, Fleet, Launch, Load, Relay, Service, Signal, Tagway};
use crate::support::{Port, eventually, eventually_eq};

const ROUTE: &str = "tagway.route=/";

async fn two_datacenters() -> (Consul, Consul) {
    let (mut dc1, dc2) = tokio::join!(Consul::start_in("dc1"), Consul::start_in("dc2"));
    dc1.join(&dc2).await;
    (dc1, dc2)
}

fn with_failover(consul: &Consul, failover: &str) -> Launch {
    Tagway::run().consul(consul).args(&["--failover", failover])
}

/// Starts a backend, and registers it as a passing instance of `service`.
async fn add(consul: &Consul, service: &str, id: &str, tags: &[&str]) -> Backend {
    let backend = Backend::start(id);
    let service = Service::on(service, &backend).tags(tags).check("passing");
    consul.register(&service).await;
    backend
}

/// Waits until the sources are these, each with whether it is loaded and healthy.
async fn wait_for_sources(tagway: &Tagway, expected: Value) {
    let up = |source: &Value| {
        let up = source["loaded"] == true && source["healthy"] == true;
        (source["name"].as_str().unwrap().to_owned(), up)
    };
    let sources = async || -> Value {
        let status = tagway.read("/v1/status").await;
        let all = status["sources"].as_array().unwrap().iter().map(up);
        all.filter(|(name, _)| name != "registry").collect()
    };
    eventually_eq("the sources", sources, expected).await;
}

async fn assert_share(tagway: &Tagway, count: usize, backend: &str, percent: f64) {
    let tally = Load::sample(tagway.get("/"), count).await;
    tally.assert_no_failures();
    tally.assert_share(backend, percent);
}

#[tokio::test(flavor = "multi_thread")]
async fn traffic_fails_over_in_order_and_comes_back_with_no_failure() {
    let ((mut dc1, dc2), dc3) = tokio::join!(two_datacenters(), Consul::start_in("dc3"));
    dc1.join(&dc3).await;
    let _near = add(&dc1, "shop", "near", &[ROUTE]).await;
    let _last = add(&dc2, "shop", "last", &[ROUTE]).await;
    let _next = add(&dc3, "shop", "next", &[ROUTE]).await;
    let tagway = with_failover(&dc1, "dc3,dc2").start().await;
    tagway.wait_for_instances("shop", 3).await;
    assert_share(&tagway, 40, "near", 100.0).await;

    let load = Load::mixed(tagway.get("/"));
    dc1.set_check("near", "critical").await;
    load.reaches("next").await;
    assert_share(&tagway, 40, "next", 100.0).await;
    dc3.deregister("next").await;
    load.reaches("last").await;
    dc1.set_check("near", "passing").await;
    tagway.wait_for_answerer("/", "near").await;
    assert_share(&tagway, 40, "near", 100.0).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn a_dead_local_instance_is_covered_before_consul_knows() {
    let (dc1, dc2) = two_datacenters().await;
    let closed = Port::reserve();
    let dead = Service::at("shop", "dead", closed.address()).tags(&[ROUTE]);
    dc1.register(&dead).await;
    let _far = add(&dc2, "shop", "far", &[ROUTE]).await;
    let tagway = with_failover(&dc1, "dc2").start().await;
    tagway.wait_for_instances("shop", 2).await;
    assert_share(&tagway, 40, "far", 100.0).await;
}

#[tokio::test]
async fn one_clients_failing_requests_move_nobody_to_another_datacenter() {
    let (dc1, dc2) = two_datacenters().await;
    let broken_body = async || {
        let parts = [Ok(Bytes::from("part")), Err(std::io::Error::other("bug"))];
        Body::from_stream(futures::stream::iter(parts))
    };
    let bugs = Router::new()
        .route("/500", get(StatusCode::INTERNAL_SERVER_ERROR))
        .route("/503", get(StatusCode::SERVICE_UNAVAILABLE))
        .route("/hangs", get(std::future::pending::<()>))
        .route("/breaks", get(broken_body));
    let tags = [
        ROUTE,
        "tagway.route=/hangs timeout=20ms",
        "tagway.route=/wrong-proto proto=https tls-verify=false",
    ];
    let _far = add(&dc2, "shop", "far", &[ROUTE]).await;
    let tagway = with_failover(&dc1, "dc2").start().await;
    let mut near = Vec::new();
    for id in ["near-1", "near-2", "near-3"] {
        let backend = Backend::with_routes(id, bugs.clone());
        dc1.register(&Service::on("shop", &backend).tags(&tags))
            .await;
        near.push(backend);
        tagway.wait_for_instances("shop", near.len() + 1).await;
        for path in ["/500", "/503", "/hangs", "/breaks", "/wrong-proto"] {
            let tally = Load::sample(tagway.get(path), 24).await;
            assert_eq!(tally.count("near"), 0, "{path}: {tally:?}");
            assert_share(&tagway, 24, "near", 100.0).await;
        }
    }
}

#[tokio::test]
async fn a_pinned_route_stays_in_its_datacenter() {
    let (dc1, dc2) = two_datacenters().await;
    let tags = [ROUTE, "tagway.route=/far dc=dc2"];
    let _near = add(&dc1, "shop", "near", &tags).await;
    let _far = add(&dc2, "shop", "far", &tags).await;
    let tagway = with_failover(&dc1, "dc2").start().await;
    tagway.wait_for_instances("shop", 2).await;
    let tally = Load::sample(tagway.get("/far"), 40).await;
    assert_eq!(tally.backends(), ["far"]);

    dc2.set_check("far", "critical").await;
    tagway.wait_for_answerer("/far", "503").await;
    assert_eq!(tagway.answerer("/").await, "near");
}

#[tokio::test]
async fn the_pool_is_chosen_before_the_datacenter() {
    let (dc1, dc2) = two_datacenters().await;
    let tags = [ROUTE, "tagway.canary=25"];
    let _near = add(&dc1, "shop", "near", &tags).await;
    let _far = add(&dc2, "shop", "far", &tags).await;
    let _canary = add(&dc2, "shop", "canary", &["canary"]).await;
    let tagway = with_failover(&dc1, "dc2").start().await;
    tagway.wait_for_instances("shop", 3).await;
    let tally = Load::sample(tagway.get("/"), 600).await;
    assert_eq!(tally.backends(), ["canary", "near"]);
    tally.assert_share("canary", 25.0);

    // The instance beside the canary is stable.
    dc1.deregister("near").await;
    tagway.wait_for_instances("shop", 2).await;
    assert_share(&tagway, 600, "far", 75.0).await;
}

#[tokio::test]
async fn policy_comes_from_the_local_store_even_for_a_service_that_left_it() {
    let (dc1, dc2) = two_datacenters().await;
    dc1.kv_put("shop/color-live-pool", "green").await;
    dc2.kv_put("shop/color-live-pool", "blue").await;
    let launch = with_failover(&dc1, "dc2").args(&["--kv-prefix", ""]);
    let tagway = launch.start().await;
    let _blue = add(&dc2, "shop", "blue", &[ROUTE, "blue"]).await;
    tagway.wait_for_instances("shop", 1).await;
    let _green = add(&dc2, "shop", "green", &[ROUTE, "green"]).await;
    let _near = add(&dc1, "shop", "near", &[ROUTE, "green"]).await;
    tagway.wait_for_answerer("/", "near").await;
    dc1.deregister("near").await;
    tagway.wait_for_answerer("/", "green").await;
    dc1.kv_put("shop/color-live-pool", "blue").await;
    tagway.wait_for_answerer("/", "blue").await;
}

#[tokio::test]
async fn a_hung_or_dead_datacenter_stalls_nothing_and_keeps_its_last_state() {
    let (mut dc1, mut dc2) = two_datacenters().await;
    let _far = add(&dc2, "shop", "far", &[ROUTE]).await;
    let mut tagway = with_failover(&dc1, "dc2").start().await;
    tagway.wait_for_answerer("/", "far").await;
    let saved = |file, text| {
        let content = std::fs::read_to_string(tagway.state_dir().join(file));
        content.is_ok_and(|content| content.contains(text))
    };
    eventually("the saved catalogs", async || {
        saved("catalog-consul-dc2.json", "far") && saved("catalog-consul.json", "origin")
    })
    .await;

    dc2.signal(Signal::SIGSTOP);
    tagway
        .wait_for_problem(&["datacenter-unreachable", "dc2"])
        .await;
    let _blog = add(&dc1, "blog", "blog", &["tagway.route=/blog"]).await;
    tagway.wait_for_answerer("/blog", "blog").await;
    wait_for_sources(&tagway, json!({"consul": true, "consul:dc2": false})).await;
    let up = tagway.series(r#"tagway_source_up{source="consul:dc2"}"#);
    assert_eq!(up.await, Some(0.0));
    tagway.restart().await;
    assert_eq!(tagway.answerer("/").await, "far");
    let newcomer = with_failover(&dc1, "dc2").start().await;
    assert_eq!(newcomer.answerer("/blog").await, "blog");

    dc2.signal(Signal::SIGCONT);
    wait_for_sources(&tagway, json!({"consul": true, "consul:dc2": true})).await;
    assert_eq!(tagway.problems().await, [Value::Null; 0]);
    newcomer.wait_for_answerer("/", "far").await;

    dc2.stop();
    wait_for_sources(&tagway, json!({"consul": true, "consul:dc2": false})).await;
    dc1.deregister("blog").await;
    tagway.wait_for_instances("blog", 0).await;

    dc1.stop();
    tagway.restart().await;
    assert_eq!(tagway.answerer("/").await, "far");

    // The policy was saved with the local catalog, so the remote catalog is of no use without that
    // file.
    std::fs::remove_file(tagway.state_dir().join("catalog-consul.json")).unwrap();
    tagway.restart_unready().await;
    wait_for_sources(&tagway, json!({"consul": false, "consul:dc2": false})).await;
    assert_eq!(tagway.answerer("/").await, "503");
}

#[tokio::test]
async fn a_datacenter_that_comes_back_empty_has_only_its_own_instances_held() {
    let (mut dc1, mut dc2) = two_datacenters().await;
    let _near = add(&dc1, "shop", "near", &[ROUTE]).await;
    let _far = add(&dc2, "shop", "far", &[ROUTE]).await;
    let tagway = with_failover(&dc1, "dc2").start().await;
    tagway.wait_for_instances("shop", 2).await;
    dc2.restart().await;
    dc1.join(&dc2).await;
    tagway
        .wait_for_problem(&["instance-held", "consul:dc2", "far"])
        .await;
    dc1.deregister("near").await;
    tagway.wait_for_answerer("/", "far").await;
}

#[tokio::test]
async fn the_own_datacenter_is_followed_once_and_an_unknown_one_is_listed() {
    let ((dc1, dc2), alone) = tokio::join!(two_datacenters(), Consul::start());
    let _near = add(&dc1, "shop", "near", &[ROUTE]).await;
    let _far = add(&dc2, "shop", "far", &[ROUTE]).await;
    let launch = with_failover(&dc2, "dc1, DC2,mars");
    let tagway = launch.start().await;
    let sources = json!({"consul": true, "consul:dc1": true, "consul:mars": false});
    wait_for_sources(&tagway, sources).await;
    tagway
        .wait_for_problem(&["datacenter-unreachable", "mars"])
        .await;
    tagway.wait_for_instances("shop", 2).await;
    for instance in tagway.instances("shop").await {
        let datacenter = if instance["id"] == "far" {
            "dc2"
        } else {
            "dc1"
        };
        assert_eq!(instance["datacenter"], datacenter);
    }
    assert_share(&tagway, 40, "far", 100.0).await;

    let tagway = with_failover(&alone, "dc1").start().await;
    wait_for_sources(&tagway, json!({"consul": true})).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn datacenters_share_the_connections_and_all_watch_what_is_in_use() {
    let (dc1, dc2) = two_datacenters().await;
    let backend = Backend::start("app");
    let fleet = Fleet {
        services: 100,
        instances: 1,
        checked: |_| true,
    };
    fleet.register(&dc1, &backend).await;
    fleet.register(&dc2, &backend).await;
    let relay = Relay::to(&dc1.url()).await;
    let args = ["--consul", &relay.address.to_string(), "--failover", "dc2"];
    let tagway = Tagway::run().args(&args).start().await;
    wait_for_sources(&tagway, json!({"consul": true, "consul:dc2": true})).await;

    let is_watched = |service, query| {
        let watch = format!("/{}?{query}index=", Fleet::name(service));
        relay.gets().iter().any(|get| get.contains(&watch))
    };
    let watches = |query| (0..100).filter(|&n| is_watched(n, query)).count();
    tagway.answerer(&Fleet::host(77)).await;
    eventually("a watch in each datacenter", async || {
        is_watched(77, "") && is_watched(77, "dc=dc2&")
    })
    .await;
    eventually("every watch to be taken", async || {
        for service in 0..100 {
            tagway.answerer(&Fleet::host(service)).await;
        }
        watches("") >= 19 && watches("dc=dc2&") >= 19
    })
    .await;
    let most = relay.most_connections();
    assert!((38..=64).contains(&most), "{most} connections");
}

#[tokio::test]
async fn too_many_datacenters_or_a_bad_name_are_refused() {
    let agent = Port::reserve();
    for (failover, cause) in [
        ("a,b,c,d,e,f,g,h", "9 datacenters need at least 72"),
        ("dc/2", "not a datacenter's name"),
    ] {
        let args = [
            "--consul",
            &agent.address().to_string(),
            "--failover",
            failover,
        ];
        let outcome = Tagway::run().args(&args).outcome().await;
        outcome.assert_failure(&[cause]);
    }
}
