//! Tests `/v1/history` and `tagway history`: what is recorded, and that it outlasts the process.

use std::fs;

use axum::Router;
use axum::routing::get;
use reqwest::{Method, StatusCode};
use serde_json::{Value, json};

use crate::support::{Backend, Consul, Port, Request, Service, Signal, Tagway};
use crate::support::{eventually, eventually_eq, eventually_some};

async fn events(tagway: &Tagway, query: &str) -> Vec<Value> {
    let history = tagway.read(&format!("/v1/history?{query}")).await;
    history["events"].as_array().unwrap().clone()
}

/// Waits for an event that has all of `fields`, and returns it.
async fn wait_for_event(tagway: &Tagway, fields: Value) -> Value {
    let wanted = fields.as_object().unwrap();
    let matches = |event: &Value| wanted.iter().all(|(key, value)| event[key] == *value);
    eventually_some(&format!("the event {fields}"), async || {
        events(tagway, "").await.into_iter().find(matches)
    })
    .await
}

/// The requests and the errors in the history of `shop`.
async fn totals(tagway: &Tagway) -> [u64; 2] {
    let history = tagway.read("/v1/history?service=%20SHOP&since=1H").await;
    let periods = history["traffic"].as_array().unwrap().iter();
    let pools = periods.flat_map(|period| period["pools"].as_array().unwrap());
    ["requests", "errors"].map(|key| pools.clone().map(|it| it[key].as_u64().unwrap()).sum())
}

/// Sends `shop` two requests that succeed, and one that fails.
async fn send_three(tagway: &Tagway) {
    for (path, status) in [("/", 200), ("/broken", 500), ("/", 200)] {
        assert_eq!(tagway.get(path).reply().await.status, status);
    }
}

async fn with_shop() -> (Tagway, Backend) {
    let tagway = Tagway::run().start().await;
    let broken = get(async || StatusCode::INTERNAL_SERVER_ERROR);
    let backend = Backend::with_routes("shop-1", Router::new().route("/broken", broken));
    tagway.publish("shop", &backend, &["tagway.route=/"]).await;
    (tagway, backend)
}

#[tokio::test]
async fn traffic_and_events_outlast_a_stop_an_upgrade_a_kill_and_their_service() {
    let (mut tagway, _backend) = with_shop().await;
    send_three(&tagway).await;
    tagway.process.signal(Signal::SIGTERM);
    assert!(tagway.process.exited().await.success());
    tagway.restart().await;
    eventually_eq("the totals", async || totals(&tagway).await, [3, 1]).await;

    send_three(&tagway).await;
    tagway.upgrade(&[]).await.exited().await;
    eventually_eq("the totals", async || totals(&tagway).await, [6, 2]).await;

    let file = tagway.state_dir().join("history/traffic.jsonl");
    let saved = fs::read(&file).unwrap();
    tagway.get("/").reply().await.success();
    eventually("a save", async || fs::read(&file).unwrap() != saved).await;
    tagway.restart().await;
    tagway.deregister("shop", "shop-1").await;
    wait_for_event(&tagway, json!({"instance": "shop-1", "state": "removed"})).await;
    eventually_eq("the totals", async || totals(&tagway).await, [7, 2]).await;

    let events = events(&tagway, "").await;
    let count = |name: &str| events.iter().filter(|it| it["event"] == name).count();
    assert_eq!(["start", "stop", "instance"].map(count), [4, 2, 2]);
    let text = tagway.command(&["history", "Shop", "--since", "5m"]).await;
    let text = text.success();
    assert!(text.contains("left the pool stable"), "{text}");
    assert!(text.contains("2 (28.6%)"), "{text}");
}

#[tokio::test]
async fn a_short_outage_leaves_its_errors_and_its_ejection() {
    let tagway = Tagway::run().start().await;
    let port = Port::reserve();
    let shop = Service::at("shop", "shop-1", port.address()).tags(&["tagway.route=/"]);
    tagway.register(&shop).await;
    tagway.wait_for_instances("shop", 1).await;
    eventually("an ejection", async || {
        assert!(tagway.get("/").reply().await.status >= 500);
        tagway.instances("shop").await[0]["ejected"] == true
    })
    .await;
    let ejection =
        json!({"event": "ejection", "instance": "shop-1", "detail": "connection refused"});
    wait_for_event(&tagway, ejection).await;
    tagway.deregister("shop", "shop-1").await;
    let [requests, errors] = totals(&tagway).await;
    assert!(errors > 0 && errors == requests, "{errors} of {requests}");
}

#[tokio::test]
async fn damage_and_a_full_disk_are_problems_that_cost_no_more_than_they_must() {
    let (mut tagway, _backend) = with_shop().await;
    send_three(&tagway).await;
    tagway.process.limit_file_size(Some(10));
    tagway.deregister("shop", "shop-1").await;
    tagway.wait_for_problem(&["state-file", "history"]).await;
    tagway.process.limit_file_size(None);
    let is_mended = async || {
        !json!(tagway.problems().await)
            .to_string()
            .contains("state-file")
    };
    eventually("the history to be saved", is_mended).await;
    tagway.process.signal(Signal::SIGTERM);
    tagway.process.exited().await;

    let folder = tagway.state_dir().join("history");
    let good = fs::read_to_string(folder.join("traffic.jsonl")).unwrap();
    let damaged = good.replacen('\n', "\n\0\0\0\n", 1) + "{\"sta";
    fs::write(folder.join("traffic.jsonl"), damaged).unwrap();
    fs::write(folder.join("events.jsonl"), "{\"format\":99}\n").unwrap();
    tagway.restart().await;
    let words = ["state-file", "format 99", "damaged in 1 of its lines"];
    tagway.wait_for_problem(&words).await;
    assert_eq!(totals(&tagway).await, [3, 1]);
}

#[tokio::test]
async fn health_hand_edits_and_problems_are_recorded_but_the_first_catalog_is_not() {
    let mut consul = Consul::start().await;
    let backends = ["blue", "green"].map(Backend::start);
    for backend in &backends {
        let service = Service::on("shop", backend).tags(&["tagway.route=/", backend.name()]);
        consul.register(&service.check("passing")).await;
    }
    let tagway = Tagway::run().consul(&consul).start().await;
    let problem = tagway.wait_for_problem(&["no-live-color"]).await;
    let raised = json!({"kind": "no-live-color", "state": "raised", "time": problem["since"]});
    wait_for_event(&tagway, raised).await;

    let colors = ["colors", "shop", "--live", "blue"];
    tagway.command(&colors).await.success();
    wait_for_event(
        &tagway,
        json!({"kind": "no-live-color", "state": "cleared"}),
    )
    .await;
    consul.kv_put("tagway/shop/color-live-pool", "green").await;
    let edit = json!({"event": "policy", "old": "live=blue", "new": "live=green"});
    let edit = wait_for_event(&tagway, edit).await;
    assert!(edit["message"].to_string().contains("by hand"), "{edit}");
    for command in [
        "split shop blue=1 green=3",
        "split shop --clear",
        "drain blue",
        "undrain blue",
        "colors shop --stage blue",
        "rollout start shop 5,50 interval=1h",
        "rollout abort shop",
    ] {
        let args = Vec::from_iter(command.split(' '));
        tagway.command(&args).await.success();
    }
    // Each change is listed once. The abort is a write and a verdict.
    let mut changes = events(&tagway, "service=shop").await;
    changes.retain(|it| it["event"] != "problem");
    let types = Vec::from_iter(changes.iter().map(|it| it["event"].clone()));
    let expected = "write policy write write write write write write write rollout";
    assert_eq!(types, Vec::from_iter(expected.split(' ')), "{changes:?}");
    assert_eq!(changes[0]["by"], "local");
    consul.set_check("blue", "critical").await;
    let health = json!({"event": "health", "instance": "blue", "state": "critical"});
    let health = wait_for_event(&tagway, health).await;
    assert!(health["detail"].to_string().contains("check"), "{health}");

    consul.stop();
    let warnings = tagway.read("/v1/history").await["warnings"].to_string();
    assert!(warnings.contains("audit trail"), "{warnings}");
    let all = events(&tagway, "service=shop").await;
    assert!(all.iter().all(|it| it["event"] != "instance"), "{all:?}");
    let since = format!("service=shop&since={}", health["time"].as_str().unwrap());
    assert_eq!(events(&tagway, &since).await[0], health);
    assert_eq!(events(&tagway, "limit=1").await.len(), 1);
    let refused = tagway
        .admin(Method::GET, "/v1/history?since=noon")
        .reply()
        .await;
    assert_eq!(refused.status, 400);
    assert!(refused.body.contains("such as 15m"), "{}", refused.body);
}
