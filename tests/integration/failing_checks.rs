//! Tests that an instance shows the check that it fails, from Consul and from tagway's own probes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{Backend, Consul, Request, Service, Tagway, eventually_eq};

/// Waits until the service's first instance shows `expected` as its failing check.
pub async fn wait_for_check(tagway: &Tagway, service: &str, expected: Value) {
    let shown = async || {
        let first = tagway.instances(service).await.into_iter().next();
        first.map(|mut instance| instance["failing_check"].take())
    };
    eventually_eq("the failing check", shown, Some(expected)).await;
}

#[tokio::test]
async fn consuls_checks_show_their_latest_output_which_rebuilds_nothing() {
    let (consul, backend) = (Consul::start().await, Backend::start("shop-1"));
    let service = Service::on("shop", &backend).tags(&["tagway.route=shop.test"]);
    consul.register(&service.check("passing")).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    wait_for_check(&tagway, "shop", Value::Null).await;

    // The agent delays a change of output alone, so the node and its checks are in the catalog only.
    let report = async |output: &str| {
        let registration = json!({
            "Node": "far", "Address": "127.0.0.1",
            "Service": {"Service": "cart", "Port": backend.address().port(), "Tags": ["tagway.route=cart.test"]},
            "Check": {"CheckID": "db", "Name": "Database", "ServiceID": "cart", "Status": "critical", "Output": output},
        });
        consul.put("/v1/catalog/register", &registration).await;
    };
    report("cannot reach\r\n\tpg://ann:hunter2@db\u{7}\n").await;
    let masked = json!({"name": "Database", "output": "cannot reach pg://REDACTED@db"});
    wait_for_check(&tagway, "cart", masked).await;
    let generation = async || tagway.read("/v1/status").await["generation"].take();
    let before = generation().await;
    for run in 0..5 {
        let output = format!("down at 12:00:0{run}");
        report(&output).await;
        let latest = json!({"name": "Database", "output": output});
        wait_for_check(&tagway, "cart", latest).await;
    }
    assert_eq!(generation().await, before);
    assert!(!tagway.process.log().contains("source-lagging"));
    let table = tagway.command(&["pools", "cart"]).await.success();
    for shown in ["far", "check \"Database\": down at 12:00:04"] {
        assert!(table.contains(shown), "{table}");
    }

    let disk = json!({"Name": "Disk", "TTL": "1h", "Status": "passing"});
    consul.put("/v1/agent/check/register", &disk).await;
    let full = json!({"Status": "critical", "Output": "99% full"});
    consul.put("/v1/agent/check/update/Disk", &full).await;
    let of_node = json!({"name": "Disk", "output": "99% full"});
    wait_for_check(&tagway, "shop", of_node.clone()).await;
    let maintenance = "/v1/agent/service/maintenance/shop-1?reason=new+kernel&enable=";
    consul
        .put(&format!("{maintenance}true"), &Value::Null)
        .await;
    let reason = json!({"name": "Service Maintenance Mode", "output": "new kernel"});
    wait_for_check(&tagway, "shop", reason).await;
    consul
        .put(&format!("{maintenance}false"), &Value::Null)
        .await;
    wait_for_check(&tagway, "shop", of_node).await;
    consul.put("/v1/agent/check/pass/Disk", &Value::Null).await;
    wait_for_check(&tagway, "shop", Value::Null).await;
}

#[tokio::test]
async fn the_registrys_checks_and_the_check_tag_say_what_they_got() {
    let status = Arc::new(AtomicU16::new(500));
    let current = status.clone();
    let health = async move || StatusCode::from_u16(current.load(Ordering::Relaxed)).unwrap();
    let backend = Backend::with_routes("app", Router::new().route("/up", get(health)));
    let tagway = Tagway::run().start().await;
    let tags = ["tagway.route=tagged.test", "tagway.check=/up"];
    tagway.publish("tagged", &backend, &tags).await;
    let check = json!({"http": "/up?token=hunter2", "interval": "100ms"});
    let registration = json!({"address": backend.address(), "checks": [check]});
    let request = tagway.admin(Method::PUT, "/v1/registry/listed/app");
    request.json(&registration).reply().await.success();

    for failure in [StatusCode::INTERNAL_SERVER_ERROR, StatusCode::NOT_FOUND] {
        status.store(failure.as_u16(), Ordering::Relaxed);
        let named = |name| json!({"name": name, "output": format!("answered {failure}")});
        wait_for_check(&tagway, "tagged", named("tagway.check")).await;
        wait_for_check(&tagway, "listed", named("http /up?token=REDACTED")).await;
    }
    status.store(200, Ordering::Relaxed);
    for service in ["tagged", "listed"] {
        wait_for_check(&tagway, service, Value::Null).await;
    }
}

#[tokio::test]
async fn a_problem_names_an_instance_once_if_its_id_is_the_services_name() {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("typo"));
    tagway.publish("typo", &backend, &["tagway.wieght=1"]).await;
    tagway.wait_for_problem(&["bad-tag"]).await;
    let table = tagway.command(&["problems"]).await.success();
    assert_eq!(table.matches("typo: ").count(), 1, "{table}");
}
