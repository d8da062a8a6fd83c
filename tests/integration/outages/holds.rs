//! Tests which instances keep serving when Consul drops them, and until when.

use serde_json::json;

use super::*;
use crate::consul_access::{READ_CATALOG, with_acls};

async fn register_with_new_check(consul: &Consul, a: &App, check: &str) {
    let mut service = routed("shop", a).for_consul();
    service["Check"] = json!({"CheckID": check, "TTL": "1h"});
    let path = "/v1/agent/service/register?replace-existing-checks=true";
    consul.put(path, &service).await;
}

async fn report(consul: &Consul, check: &str, status: &str, output: &str) {
    let result = json!({"Status": status, "Output": output});
    consul
        .put(&format!("/v1/agent/check/update/{check}"), &result)
        .await;
}

/// Registers an instance with no agent behind it, so that `drop_node` can remove many at once.
async fn register_on_node(consul: &Consul, service: &str, id: &str, app: &App) {
    let tags = [format!("tagway.route={service}.test")];
    let service = json!({"ID": id, "Service": service, "Port": app.address().port(), "Tags": tags});
    let entry = json!({"Node": "far", "Address": "127.0.0.1", "Service": service});
    consul.put("/v1/catalog/register", &entry).await;
}

async fn drop_node(consul: &Consul) {
    consul
        .put("/v1/catalog/deregister", &json!({"Node": "far"}))
        .await;
}

#[tokio::test]
async fn the_only_instance_serves_while_its_new_check_has_yet_to_run() {
    let (consul, a, tagway) = shop().await;
    let load = Load::mixed(tagway.get("shop.test"));
    register_with_new_check(&consul, &a, "second").await;
    wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
    tagway
        .wait_for_problem(&["instance-held", "new check"])
        .await;
    load.advance(200).await;
    report(&consul, "second", "passing", "").await;
    wait_for_ids(&tagway, "shop", &["shop-a"]).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn a_result_or_maintenance_ends_a_new_checks_grace() {
    let (consul, a) = consul_with_shop(ConsulOptions::default()).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let health = async || {
        let instance = tagway.instances("shop").await.remove(0);
        (
            instance["health"].as_str().unwrap().to_owned(),
            instance["held"] == true,
        )
    };
    let wait_for = async |expected: &str, held| {
        eventually_eq("the health", health, (expected.to_owned(), held)).await;
    };
    register_with_new_check(&consul, &a, "second").await;
    wait_for("passing", true).await;
    consul
        .put(
            "/v1/agent/service/maintenance/shop-a?enable=true",
            &Value::Null,
        )
        .await;
    wait_for("maintenance", false).await;
    consul
        .put(
            "/v1/agent/service/maintenance/shop-a?enable=false",
            &Value::Null,
        )
        .await;
    wait_for("critical", false).await;

    // A check that has run gets no grace period, even when it fails with no output.
    report(&consul, "second", "passing", "").await;
    wait_for("passing", false).await;
    report(&consul, "second", "critical", "").await;
    wait_for("critical", false).await;
    assert_eq!(tagway.process.log().matches("holding instances").count(), 1);
}

#[tokio::test]
async fn an_unwatched_service_has_the_grace_until_its_check_fails() {
    let (consul, app) = (Consul::start().await, Backend::start("app"));
    let fleet = Fleet {
        services: 60,
        instances: 1,
        checked: |_| false,
    };
    fleet.register(&consul, &app).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    fleet.set_health(&consul, 0, "critical").await;
    wait_for_ids(&tagway, "svc-0000", &["svc-0000-0*"]).await;

    let id = "svc-0000-0";
    let check = json!({"CheckID": id, "ServiceID": id, "Status": "critical", "Output": "500"});
    let entry = json!({"Node": "node-0", "SkipNodeUpdate": true, "Check": check});
    let failed = std::time::Instant::now();
    consul.put("/v1/catalog/register", &entry).await;
    wait_for_ids(&tagway, "svc-0000", &[id]).await;
    assert!(failed.elapsed().as_secs() < 25, "the grace merely ran out");
}

#[tokio::test]
async fn no_request_is_lost_when_consul_restarts_empty() {
    let (mut consul, a, tagway) = shop().await;
    let load = Load::mixed(tagway.get("shop.test"));
    consul.restart().await;
    wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
    tagway
        .wait_for_problem(&["instance-held", "vanished", "shop-a"])
        .await;
    load.advance(200).await;

    consul.register(&routed("shop", &a).check("critical")).await;
    tagway
        .wait_for_problem(&["instance-held", "new check"])
        .await;
    load.advance(200).await;
    consul.set_check("shop-a", "passing").await;
    wait_for_ids(&tagway, "shop", &["shop-a"]).await;
    load.finish().await.assert_no_failures();

    consul.deregister("shop-a").await;
    wait_for_ids(&tagway, "shop", &[]).await;
}

#[tokio::test]
async fn a_rebuilt_consul_is_recognised_although_its_index_is_higher() {
    let (mut consul, a, mut tagway) = shop().await;
    tagway.process.signal(Signal::SIGSTOP);
    consul.restart().await;
    for number in 0..30 {
        consul
            .register(&Service::at("filler", &number.to_string(), a.address()))
            .await;
    }
    tagway.process.signal(Signal::SIGCONT);
    wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
}

#[tokio::test]
async fn a_hold_ends_at_a_refused_connect_or_when_the_address_is_taken() {
    let (mut consul, _a, tagway) = shop().await;
    let (mut dead, reused) = (app("dead").await, app("reused").await);
    consul.register(&routed("shop", &dead)).await;
    consul.register(&routed("shop", &reused)).await;
    tagway.wait_for_instances("shop", 3).await;
    consul.restart().await;
    wait_for_ids(&tagway, "shop", &["shop-a*", "shop-dead*", "shop-reused*"]).await;

    dead.process.kill();
    let load = Load::mixed_gets(tagway.get("shop.test"));
    wait_for_ids(&tagway, "shop", &["shop-a*", "shop-reused*"]).await;
    consul.register(&routed("billing", &reused)).await;
    wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn a_hold_expires() {
    let (mut consul, _a) = consul_with_shop(ConsulOptions::default()).await;
    let launch = Tagway::run().config("hold_grace = \"500ms\"");
    let tagway = launch.consul(&consul).start().await;
    tagway.wait_for_instances("shop", 1).await;
    consul.restart().await;
    tagway.wait_for_log("holding instances").await;
    wait_for_ids(&tagway, "shop", &[]).await;
    assert_eq!(tagway.problems().await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_token_that_loses_its_rights_loses_no_request() {
    let only_shop = r#"service "shop" { policy = "read" } node_prefix "" { policy = "read" }"#;
    let no_nodes = r#"service_prefix "" { policy = "read" }"#;
    let nothing = r#"key "other" { policy = "read" }"#;
    let case = async |before: &str, after: &str| {
        let (consul, a) = consul_with_shop(with_acls()).await;
        let file = tempfile::NamedTempFile::new().unwrap();
        let (good, bad) = (consul.token(before).await, consul.token(after).await);
        std::fs::write(&file, &good).unwrap();
        let launch = Tagway::run().env("CONSUL_HTTP_TOKEN_FILE", file.path().to_str().unwrap());
        let tagway = launch.consul(&consul).start().await;
        tagway.wait_for_answerer("shop.test", "a").await;
        let load = Load::mixed(tagway.get("shop.test"));
        std::fs::write(&file, &bad).unwrap();
        load.advance(50).await;
        (consul, a, tagway, load, file, good)
    };
    for after in [nothing, no_nodes] {
        let (_consul, _a, tagway, load, file, good) = case(READ_CATALOG, after).await;
        wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
        load.advance(100).await;
        std::fs::write(&file, good).unwrap();
        wait_for_ids(&tagway, "shop", &["shop-a"]).await;
        load.finish().await.assert_no_failures();
    }

    // A token that never saw the servers gives no sign of its loss before the next read of the
    // service. A short hang brings that on.
    let (mut consul, _a, tagway, load, _file, _) = case(only_shop, nothing).await;
    consul.signal(Signal::SIGSTOP);
    crate::consul_access::wait_for_status(&tagway, "does not answer").await;
    consul.signal(Signal::SIGCONT);
    wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn services_that_all_empty_together_are_held() {
    let (consul, a) = (Consul::start().await, app("a").await);
    let services = ["one", "two", "three"];
    for service in services {
        register_on_node(&consul, service, service, &a).await;
    }
    let tagway = Tagway::run().consul(&consul).start().await;
    drop_node(&consul).await;
    for service in services {
        wait_for_ids(&tagway, service, &[&format!("{service}*")]).await;
    }
}

#[tokio::test]
async fn ordinary_deregistration_is_immediate() {
    let (consul, a, tagway) = shop().await;
    consul.deregister("shop-a").await;
    wait_for_ids(&tagway, "shop", &[]).await;

    let services = ["web", "api", "metrics"];
    for service in services {
        let id = format!("_nomad-task-{:036}-group-app-{service}-http", 7);
        register_on_node(&consul, service, &id, &a).await;
        tagway.wait_for_instances(service, 1).await;
    }
    drop_node(&consul).await;
    for service in services {
        wait_for_ids(&tagway, service, &[]).await;
    }
    assert!(!tagway.process.log().contains("holding instances"));
}
