//! Tests that failing services are problems, and that each failure has its cause.

use std::fs;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::support::{
    Backend, Breaker, Consul, Port, Reply, Request, Service, Tagway, eventually, eventually_eq,
    eventually_some,
};

/// Sends four requests a second until it is dropped, whether or not they are answered.
fn trickle(request: RequestBuilder) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(async move {
        let mut requests = JoinSet::new();
        loop {
            requests.spawn(Reply::to(request.try_clone().unwrap()));
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }))
}

fn answering(name: &str, status: StatusCode) -> Backend {
    Backend::with_routes(name, Router::new().route("/", get(status)))
}

fn hanging(name: &str) -> Backend {
    let never = || get(std::future::pending::<()>);
    let routes = Router::new().route("/", never()).route("/poll", never());
    Backend::with_routes(name, routes)
}

async fn instance(tagway: &Tagway, service: &str, id: &str) -> Value {
    let mut instances = tagway.instances(service).await.into_iter();
    instances.find(|it| it["id"] == id).unwrap()
}

#[tokio::test]
async fn services_that_fail_are_problems_with_their_causes_until_the_failures_end() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("access.log");
    let launch = Tagway::run().args(&["--access-log", log.to_str().unwrap()]);
    let tagway = launch.start().await;
    let (closed, good, hung) = (Port::reserve(), Backend::start("good"), hanging("hung"));
    let erring = answering("erring", StatusCode::INTERNAL_SERVER_ERROR);
    let missing = answering("missing", StatusCode::NOT_FOUND);
    let cutter = Breaker::start("HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf").await;
    let instances = [
        ("refusing", "dead", closed.address()),
        ("erring", "erring", erring.address()),
        ("cutting", "cutter", cutter.address),
        ("hanging", "hung", hung.address()),
        ("abandoned", "hung", hung.address()),
        ("half-hung", "hung", hung.address()),
        ("half-hung", "good", good.address()),
        ("retried", "dead", closed.address()),
        ("retried", "good", good.address()),
        ("missing", "missing", missing.address()),
        ("polled", "hung", hung.address()),
    ];
    for (service, id, address) in instances {
        let route = format!("tagway.route={service}.test");
        let instance = Service::at(service, id, address).tags(&[&route]);
        tagway.register(&instance).await;
    }
    tagway.wait_for_instances("polled", 1).await;
    let patient = [
        "refusing", "erring", "cutting", "hanging", "retried", "missing",
    ];
    let mut loads = Vec::from(patient.map(|name| trickle(tagway.get(&format!("{name}.test")))));
    for url in ["abandoned.test", "half-hung.test", "polled.test/poll"] {
        loads.push(trickle(
            tagway.get(url).timeout(Duration::from_millis(1500)),
        ));
    }

    let expected = [
        ("abandoned", "client timeout"),
        ("cutting", "response cut short"),
        (
            "erring",
            "100% of recent requests to erring/stable fail; the commonest cause is status 500",
        ),
        ("half-hung", "on the instance hung"),
        ("hanging", "no response"),
        ("refusing", "connection refused"),
    ];
    for (service, words) in expected {
        let subject = format!("to {service}/stable");
        let words = ["service-failing", &subject, words];
        tagway.wait_for_problem(&words).await;
    }
    let problems = tagway.problems().await;
    let services: Vec<_> = problems.iter().map(|it| &it["service"]).collect();
    assert_eq!(services, expected.map(|(service, _)| service));

    let view = tagway.read("/v1/services/erring").await;
    let traffic = &view["pools"][0]["traffic"];
    assert_eq!(
        traffic["errors_by_cause"],
        json!({"status 500": traffic["requests"]})
    );
    assert!(traffic["rate"].as_f64() > Some(0.0) && traffic["p99_ms"].is_number());
    assert_eq!(&view["traffic"], traffic);
    let labels = [r#"service="erring""#, r#"cause="status 500""#];
    assert!(tagway.metric_sum("errors_total", &labels).await >= 3.0);
    let labels = [r#"service="erring""#, r#"kind="service-failing""#];
    assert_eq!(tagway.metric_sum("problems_by_service", &labels).await, 1.0);

    // A failure that a retry hides shows on its instance, and not on its service.
    let dead = eventually_some("a refused attempt", async || {
        let dead = instance(&tagway, "retried", "dead").await;
        let refused = &dead["traffic"]["errors_by_cause"]["connection refused"];
        refused.is_number().then_some(dead)
    })
    .await;
    assert_eq!(dead["last_ejection"]["cause"], "connection refused");
    assert_eq!(
        tagway.read("/v1/services/retried").await["traffic"]["errors"],
        0
    );

    let hidden = json!([{"instance": "dead", "cause": "connection refused"}]);
    for (service, status, field, value) in [
        ("refusing", 502, "cause", json!("connection refused")),
        ("erring", 500, "cause", json!("status 500")),
        ("cutting", 502, "cause", json!("response cut short")),
        ("abandoned", 499, "cause", json!("client timeout")),
        ("polled", 499, "cause", json!("client left")),
        ("missing", 404, "cause", Value::Null),
        ("retried", 200, "retried", hidden),
    ] {
        eventually(&format!("a line of {service} with {value}"), async || {
            let text = fs::read_to_string(&log).unwrap();
            let mut lines = text.lines().flat_map(serde_json::from_str::<Value>);
            lines.any(|it| it["service"] == service && it["status"] == status && it[field] == value)
        })
        .await;
    }

    drop(loads);
    eventually_eq(
        "the problems",
        async || tagway.problems().await,
        [Value::Null; 0],
    )
    .await;
    let dead = instance(&tagway, "refusing", "dead").await;
    assert_eq!(dead["traffic"], Value::Null);
    assert_eq!(dead["last_ejection"]["cause"], "connection refused");
}

#[tokio::test]
async fn a_tcp_route_and_a_canary_that_retries_hide_are_judged_too() {
    let launch = Tagway::run().args(&["--listen-tcp", "127.0.0.1:0"]);
    let (tagway, closed, good) = (
        launch.start().await,
        Port::reserve(),
        Backend::start("good"),
    );
    let db = Service::at("db", "db-1", closed.address());
    tagway
        .register(&db.tags(&["tagway.route=listener=tcp proto=tcp"]))
        .await;
    let canary = Service::at("shop", "new", closed.address());
    tagway.register(&canary.tags(&["canary"])).await;
    tagway.publish("shop", &good, &["tagway.route=/"]).await;
    let split = ["split", "shop", "stable=10", "canary=90"];
    tagway.command(&split).await.success();

    let by_tcp = crate::support::client().get(format!("http://{}", tagway.listener("tcp")));
    let _loads = [trickle(by_tcp), trickle(tagway.get("/"))];
    tagway
        .wait_for_problem(&["db/stable", "connection refused"])
        .await;
    tagway
        .wait_for_problem(&["shop/canary", "connection refused", "retries"])
        .await;
}

#[tokio::test]
async fn a_route_with_no_healthy_instance_names_the_check_and_its_output() {
    let (consul, app) = (Consul::start().await, Backend::start("shop-1"));
    let shop = Service::on("shop", &app).tags(&["tagway.route=shop.test"]);
    consul.register(&shop.check("passing")).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_answerer("shop.test", "shop-1").await;

    let failure = json!({"Status": "critical", "Output": "the disk\nis full"});
    let path = "/v1/agent/check/update/service:shop-1";
    consul.put(path, &failure).await;
    let words = [
        "service-down",
        "shop.test",
        "Service 'shop' check",
        "the disk is full",
    ];
    tagway.wait_for_problem(&words).await;

    // The requests that fail for want of an instance add no second problem.
    for _ in 0..10 {
        assert_eq!(tagway.get("shop.test").reply().await.status, 503);
    }
    let errors =
        async || tagway.read("/v1/services/shop").await["traffic"]["errors_by_cause"].take();
    eventually_eq("the errors", errors, json!({"no healthy instance": 10})).await;
    assert_eq!(tagway.problems().await.len(), 1);

    consul.set_check("shop-1", "passing").await;
    eventually("no problems", async || tagway.problems().await.is_empty()).await;
}
