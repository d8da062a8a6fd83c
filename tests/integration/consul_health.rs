//! Tests which of Consul's instances serve, and at what address.

use std::net::Ipv6Addr;

use axum::Router;
use serde_json::{Value, json};

use crate::support::*;

const ROUTE: &str = "tagway.route=shop.test";

/// Registers `shop` on a node of its own. `fields` override those of its registration.
async fn register_on_node(consul: &Consul, backend: &Backend, fields: Value, checks: Value) {
    let mut service = json!({
        "ID": backend.name(),
        "Service": "shop",
        "Port": backend.address().port(),
        "Tags": [ROUTE],
    });
    service
        .as_object_mut()
        .unwrap()
        .extend(fields.as_object().unwrap().clone());
    let entry = json!({
        "Node": backend.name(),
        "Address": "127.0.0.1",
        "Service": service,
        "Checks": checks,
    });
    consul.put("/v1/catalog/register", &entry).await;
}

#[tokio::test]
async fn the_worst_of_node_and_service_checks_decides() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let tagway = Tagway::run().consul(&consul).start().await;
    for (node, service, answerer) in [
        ("passing", "passing", "app"),
        ("critical", "passing", "503"),
        ("warning", "passing", "app"),
        ("passing", "critical", "503"),
        ("passing", "warning", "app"),
    ] {
        let checks = json!([
            {"CheckID": "node", "Status": node},
            {"CheckID": "own", "ServiceID": "app", "Status": service},
        ]);
        register_on_node(&consul, &app, json!({}), checks).await;
        tagway.wait_for_answerer("shop.test", answerer).await;
    }
}

#[tokio::test]
async fn maintenance_of_a_service_or_its_node_takes_it_out() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let service = Service::on("shop", &app).tags(&[ROUTE]);
    consul.register(&service.check("passing")).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway.wait_for_answerer("shop.test", "app").await;
    for path in ["service/maintenance/app", "maintenance"] {
        for (enable, answerer) in [(true, "503"), (false, "app")] {
            let path = format!("/v1/agent/{path}?enable={enable}");
            consul.put(&path, &Value::Null).await;
            tagway.wait_for_answerer("shop.test", answerer).await;
        }
    }
}

#[tokio::test]
async fn an_instance_in_warning_has_its_warning_weight() {
    let consul = Consul::start().await;
    let (well, ailing) = (Backend::start("well"), Backend::start("ailing"));
    let weights = json!({"Weights": {"Passing": 19, "Warning": 1}});
    let warning = json!([{"CheckID": "own", "ServiceID": "ailing", "Status": "warning"}]);
    register_on_node(&consul, &well, weights.clone(), json!([])).await;
    register_on_node(&consul, &ailing, weights, warning).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    for _ in 0..600 {
        tagway.get("shop.test").reply().await.success();
    }
    // 30 are expected, with a standard deviation of 5.
    assert!((1..90).contains(&ailing.replies()), "{}", ailing.replies());
}

#[tokio::test]
async fn an_address_may_be_empty_or_ipv6_or_a_host_name() {
    let consul = Consul::start().await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let ipv6 = Backend::on((Ipv6Addr::LOCALHOST, 0).into(), "ipv6", Router::new());
    for (backend, address) in [
        (Backend::start("empty"), ""),
        (ipv6, "::1"),
        (Backend::start("named"), "localhost"),
    ] {
        let host = format!("{}.test", backend.name());
        let fields = json!({"Address": address, "Tags": [format!("tagway.route={host}")]});
        register_on_node(&consul, &backend, fields, json!([])).await;
        tagway.wait_for_answerer(&host, backend.name()).await;
    }
}

#[tokio::test]
async fn an_instance_with_no_port_is_listed_and_harms_no_other() {
    let consul = Consul::start().await;
    let (good, portless) = (Backend::start("good"), Backend::start("portless"));
    register_on_node(&consul, &good, json!({}), Value::Null).await;
    register_on_node(&consul, &portless, json!({"Port": 0}), Value::Null).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    tagway
        .wait_for_problem(&["bad-instance", "shop", "portless"])
        .await;
    assert_eq!(tagway.answerer("shop.test").await, "good");

    register_on_node(&consul, &portless, json!({}), Value::Null).await;
    tagway.wait_for_answerer("shop.test", "portless").await;
    eventually_eq("problems", async || tagway.problems().await.len(), 0).await;
}

#[tokio::test]
async fn spellings_of_a_name_are_one_service_and_unrouted_ones_are_not_read() {
    let consul = Consul::start().await;
    let (upper, lower) = (Backend::start("upper"), Backend::start("lower"));
    consul
        .register(&Service::on("Shop", &upper).tags(&[ROUTE]))
        .await;
    consul
        .register(&Service::on("shop", &lower).tags(&[ROUTE]))
        .await;
    consul
        .register(&Service::at("database", "db", lower.address()))
        .await;
    let relay = Relay::to(&consul.url()).await;
    let launch = Tagway::run().args(&["--consul", &relay.address.to_string()]);
    let tagway = launch.start().await;
    tagway.wait_for_answerer("shop.test", "upper").await;
    tagway.wait_for_answerer("shop.test", "lower").await;
    assert!(!relay.gets().iter().any(|get| get.contains("database")));

    consul.deregister("upper").await;
    consul.deregister("lower").await;
    tagway.wait_for_answerer("shop.test", "503").await;
}
