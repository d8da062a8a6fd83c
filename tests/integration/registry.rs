//! Tests the built-in registry, through the admin API and the config file.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Load, Port, Reply, Request, Service, Tagway};

const ROUTE: &str = "tagway.route=/";

async fn put(tagway: &Tagway, instance: &str, body: &Value) -> Reply {
    let path = format!("/v1/registry/{instance}");
    tagway.admin(Method::PUT, &path).json(body).reply().await
}

async fn delete(tagway: &Tagway, instance: &str) -> u16 {
    let path = format!("/v1/registry/{instance}");
    tagway.admin(Method::DELETE, &path).reply().await.status
}

/// A backend whose `/health` answers with the status stored beside it. A redirect leads to a 200.
fn backend_with_health(name: &str) -> (Backend, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(200));
    let read = status.clone();
    let health = async move || {
        let status = StatusCode::from_u16(read.load(Ordering::Relaxed)).unwrap();
        (status, [("location", "/")])
    };
    let routes = Router::new().route("/health", get(health));
    (Backend::with_routes(name, routes), status)
}

fn checked(backend: &Backend, interval: &str) -> Value {
    let check = json!({"http": "/health", "interval": interval, "timeout": "30s"});
    json!({"address": backend.address(), "tags": [ROUTE], "checks": [check]})
}

#[tokio::test]
async fn a_put_replaces_the_whole_definition_and_a_delete_removes_it() {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("a"));
    let routed = |route| json!({"address": backend.address(), "tags": [route]});
    assert_eq!(
        put(&tagway, "shop/a", &routed("tagway.route=/old"))
            .await
            .status,
        201
    );
    tagway.wait_for_answerer("/old", "a").await;

    assert_eq!(
        put(&tagway, "Shop/a", &routed("tagway.route=/new"))
            .await
            .status,
        200
    );
    tagway.wait_for_answerer("/new", "a").await;
    assert_eq!(tagway.answerer("/old").await, "404");

    assert_eq!(delete(&tagway, "shop/a").await, 204);
    tagway.wait_for_answerer("/new", "503").await;
    assert_eq!(delete(&tagway, "shop/a").await, 404);
}

#[tokio::test]
async fn an_http_check_decides_who_serves_until_it_is_left_out() {
    let tagway = Tagway::run().start().await;
    let (backend, health) = backend_with_health("a");
    put(&tagway, "shop/a", &checked(&backend, "50ms"))
        .await
        .success();
    for (status, answerer) in [(200, "a"), (500, "503"), (204, "a"), (302, "503")] {
        health.store(status, Ordering::Relaxed);
        tagway.wait_for_answerer("/", answerer).await;
    }

    tagway
        .register(&Service::on("shop", &backend).tags(&[ROUTE]))
        .await;
    tagway.wait_for_answerer("/", "a").await;
}

#[tokio::test]
async fn an_unchanged_check_keeps_its_state() {
    let tagway = Tagway::run().start().await;
    let (backend, health) = backend_with_health("a");
    let mut definition = checked(&backend, "1h");
    put(&tagway, "shop/a", &definition).await.success();
    tagway.wait_for_answerer("/", "a").await;

    // A check that started afresh would see this, and never pass.
    health.store(500, Ordering::Relaxed);
    definition["tags"] = json!(["tagway.route=shop.example.com"]);
    put(&tagway, "shop/a", &definition).await.success();
    tagway.wait_for_answerer("/", "404").await;
    assert_eq!(tagway.answerer("shop.example.com").await, "a");
}

#[tokio::test]
async fn a_tcp_check_on_a_host_name_passes_once_the_port_opens() {
    let (tagway, port) = (Tagway::run().start().await, Port::reserve());
    let definition = json!({
        "address": format!("localhost:{}", port.number()),
        "tags": [ROUTE],
        "checks": [{"tcp": true, "interval": "50ms"}],
    });
    put(&tagway, "shop/a", &definition).await.success();
    tagway.wait_for_answerer("/", "503").await;

    let _backend = Backend::on(port.address(), "a", Router::new());
    tagway.wait_for_answerer("/", "a").await;
}

#[tokio::test]
async fn a_registration_that_is_not_renewed_expires() {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("a"));
    let with_ttl = |ttl| json!({"address": backend.address(), "tags": [ROUTE], "ttl": ttl});
    put(&tagway, "shop/a", &with_ttl("1h")).await.success();
    tagway.wait_for_answerer("/", "a").await;

    put(&tagway, "shop/a", &with_ttl("100ms")).await.success();
    tagway.wait_for_answerer("/", "503").await;
    assert_eq!(delete(&tagway, "shop/a").await, 404);
}

#[tokio::test]
async fn registrations_and_their_order_survive_a_crash() {
    let mut tagway = Tagway::run().start().await;
    let (first, second) = (Backend::start("first"), Backend::start("second"));
    put(&tagway, "zebra/first", &checked(&first, "1h"))
        .await
        .success();
    put(&tagway, "ant/second", &checked(&second, "1h"))
        .await
        .success();

    tagway.restart().await;
    tagway.wait_for_answerer("/", "first").await;
    tagway.deregister("zebra", "first").await;
    tagway.restart().await;
    tagway.wait_for_answerer("/", "second").await;
}

#[tokio::test]
async fn a_damaged_state_file_is_listed_and_left_alone() {
    let launch = Tagway::run();
    let file = launch.state_dir().join("registry.json");
    fs::create_dir(launch.state_dir()).unwrap();
    fs::write(&file, "{\"form").unwrap();
    let (tagway, backend) = (launch.start().await, Backend::start("a"));

    tagway
        .wait_for_problem(&["state-file", "registry.json"])
        .await;
    tagway
        .register(&Service::on("shop", &backend).tags(&[ROUTE]))
        .await;
    tagway.wait_for_answerer("/", "a").await;
    assert_eq!(fs::read_to_string(file).unwrap(), "{\"form");
}

#[tokio::test]
async fn the_config_files_instances_serve_and_cannot_be_changed_by_the_api() {
    let (serving, idle) = (Backend::start("serving"), Backend::start("idle"));
    let table = |backend: &Backend, weight| {
        let (id, address) = (backend.name(), backend.address());
        format!(
            "[[service]]\nname = 'shop'\nid = '{id}'\naddress = '{address}'\n\
             tags = ['{ROUTE}']\nweight = {weight}\n"
        )
    };
    let config = table(&serving, 1) + &table(&idle, 0);
    let tagway = Tagway::run().config(&config).start().await;

    assert_eq!(
        put(&tagway, "shop/serving", &checked(&idle, "1h"))
            .await
            .status,
        409
    );
    assert_eq!(delete(&tagway, "shop/serving").await, 409);
    Load::sample(tagway.get("/"), 40)
        .await
        .assert_share("serving", 100.0);
}

#[tokio::test]
async fn a_bad_registration_is_refused_with_its_cause() {
    let tagway = Tagway::run().start().await;
    let address = Port::reserve().address();
    for (instance, body, cause) in [
        ("shop/a", json!({"address": "nowhere"}), "HOST:PORT"),
        ("shop/a", json!({"address": address, "tgas": []}), "tgas"),
        ("shop/a", json!({"address": address, "ttl": "1ms"}), "ttl"),
        (
            "shop/a",
            json!({"address": address, "checks": [{}]}),
            "either",
        ),
        ("sh%20op/a", json!({"address": address}), "not a name"),
    ] {
        let reply = put(&tagway, instance, &body).await;
        assert_eq!(reply.status, 400, "{reply:?}");
        assert_eq!(
            reply.header("content-type"),
            Some("application/problem+json")
        );
        assert!(reply.body.contains(cause), "{reply:?}");
    }
    assert_eq!(tagway.read("/v1/services").await, json!([]));
}
