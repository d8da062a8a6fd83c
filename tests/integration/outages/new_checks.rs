//! Tests which instances get no grace period for a check that has not run yet.

use serde_json::json;

use super::*;

async fn add_check(consul: &Consul, instance: &str, check: &str) {
    let check = json!({"ID": check, "Name": check, "ServiceID": instance, "TTL": "1h"});
    consul.put("/v1/agent/check/register", &check).await;
}

async fn wait_until_out(tagway: &Tagway, id: &str) {
    let seen = async || {
        let instances = tagway.instances("shop").await;
        let mut of_id = instances.into_iter().filter(|it| it["id"] == id);
        of_id.find(|it| it["held"] == true || it["health"] == "critical")
    };
    let instance = eventually_some("the new check to show", seen).await;
    assert_eq!(instance["serving"], false, "{instance}");
}

async fn wait_until_saved(tagway: &Tagway, text: &str) {
    let file = tagway.state_dir().join("catalog-consul.json");
    let saved = async || std::fs::read_to_string(&file).is_ok_and(|saved| saved.contains(text));
    eventually(&format!("{text} to be saved"), saved).await;
}

#[tokio::test]
async fn an_instance_whose_first_check_comes_a_moment_after_it_gets_none() {
    let ((consul, _a, tagway), b) = (shop().await, app("b").await);
    consul.register(&routed("shop", &b)).await;
    tagway.wait_for_instances("shop", 2).await;
    add_check(&consul, "shop-b", "ready").await;
    wait_until_out(&tagway, "shop-b").await;
    let tally = Load::sample(tagway.get("shop.test"), 40).await;
    tally.assert_share("a", 100.0);
}

#[tokio::test]
async fn a_new_registration_of_the_same_id_and_address_gets_none() {
    let (consul, a, tagway) = shop().await;
    let set = |check: &str, status: &str| {
        let service = json!({"ID": "b", "Service": "shop", "Port": a.address().port()});
        let check = json!({"Node": "far", "CheckID": check, "ServiceID": "b", "Status": status});
        [
            json!({"Service": {"Verb": "set", "Node": "far", "Service": service}}),
            json!({"Check": {"Verb": "set", "Check": check}}),
        ]
    };
    let node = json!({"Node": "far", "Address": "127.0.0.1"});
    consul.put("/v1/catalog/register", &node).await;
    consul.put("/v1/txn", &json!(set("old", "passing"))).await;
    wait_for_ids(&tagway, "shop", &["b", "shop-a"]).await;

    // The instance is replaced in one transaction, so that tagway never sees it absent.
    let old = json!({"ID": "b", "Service": "shop"});
    let delete = json!({"Service": {"Verb": "delete", "Node": "far", "Service": old}});
    let [service, check] = set("new", "critical");
    consul
        .put("/v1/txn", &json!([delete, service, check]))
        .await;
    wait_until_out(&tagway, "b").await;
}

#[tokio::test]
async fn a_check_that_failed_without_output_while_tagway_was_down_gets_none() {
    let (consul, _a, mut tagway) = shop().await;
    wait_until_saved(&tagway, "shop-a").await;
    tagway.process.kill();
    let failure = json!({"Status": "critical", "Output": ""});
    let path = "/v1/agent/check/update/service:shop-a";
    consul.put(path, &failure).await;
    tagway.restart().await;
    wait_until_out(&tagway, "shop-a").await;
}

#[tokio::test]
async fn a_grace_begins_and_goes_on_across_restarts_of_tagway() {
    let (consul, _a, mut tagway) = shop().await;
    wait_until_saved(&tagway, "shop-a").await;
    tagway.process.kill();
    add_check(&consul, "shop-a", "second").await;
    for _ in 0..2 {
        tagway.restart().await;
        wait_for_ids(&tagway, "shop", &["shop-a*"]).await;
        assert_eq!(tagway.answerer("shop.test").await, "a");
        wait_until_saved(&tagway, "check_grace_ends").await;
    }
}
