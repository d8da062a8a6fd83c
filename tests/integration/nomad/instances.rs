//! Tests what an instance that Nomad runs shows of itself: its short id, node, job and check.

use serde_json::{Value, json};

use super::source::{routed, submit, wait_for_health};
use crate::failing_checks::wait_for_check;
use crate::support::*;

const NOMAD_READ: &str = include_str!("../../../deploy/acl/nomad-read.hcl");

/// Runs `job` and updates it in place, while `tagway` follows. Returns the allocation.
async fn follow_versions(nomad: &Nomad, tagway: &Tagway, job: Job) -> Value {
    let shown = async || {
        let fields = |it: &Value| json!([it["short_id"], it["job"], it["job_version"]]);
        Value::from_iter(tagway.instances("shop").await.iter().map(fields))
    };
    nomad.deploy(&job).await;
    let allocation = nomad.allocations(&job).await.remove(0);
    let short_id = &allocation["ID"].as_str().unwrap()[..8];
    eventually_eq("the job", shown, json!([[short_id, "shop", 0]])).await;
    nomad.run(&job.update("MaxParallel", json!(2))).await;
    eventually_eq("the job", shown, json!([[short_id, "shop", 1]])).await;
    assert!(!tagway.process.log().contains("source-lagging"));
    allocation
}

#[tokio::test]
async fn the_job_version_follows_an_update_in_place_with_the_shipped_token() {
    let nomad = Nomad::start_with(NomadOptions {
        acl: true,
        ..NomadOptions::default()
    })
    .await;
    let token = nomad.token(NOMAD_READ).await;
    let launch = Tagway::run().nomad(&nomad).env("NOMAD_TOKEN", &token);
    let mut tagway = launch.start().await;
    let allocation = follow_versions(&nomad, &tagway, routed("shop")).await;

    // After a restart, the version comes from Nomad's list.
    tagway.restart().await;
    wait_for_health(&tagway, "shop", &["passing"]).await;
    let table = tagway.command(&["pools", "shop"]).await.success();
    let row: Vec<_> = table.lines().last().unwrap().split_whitespace().collect();
    let [id, node] = ["ID", "NodeName"].map(|field| allocation[field].as_str().unwrap());
    assert_eq!(row[..4], [&id[..8], "stable", node, "v1"]);
}

#[tokio::test]
async fn a_service_in_consul_shows_its_job_version_too() {
    let consul = Consul::start().await;
    let nomad = Nomad::start_on(&consul).await;
    let tagway = Tagway::run().consul(&consul).nomad(&nomad).start().await;
    follow_versions(&nomad, &tagway, routed("shop").provider(Provider::Consul)).await;
}

#[tokio::test]
async fn a_failing_check_shows_and_the_short_id_drains_unless_it_is_ambiguous() {
    let nomad = Nomad::start().await;
    let job = routed("shop").env("APP_HEALTH_STATUS", "503");
    submit(&nomad, &job, |group| {
        let mut alias = routed("alias").json()["TaskGroups"][0]["Services"][0].take();
        alias["Checks"] = json!([]);
        group["Services"].as_array_mut().unwrap().push(alias);
    })
    .await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    let check = json!({"name": "health", "output": "answered 503"});
    wait_for_check(&tagway, "shop", check).await;
    wait_for_check(&tagway, "alias", Value::Null).await;

    let short_id = nomad.running(&job).await[0][..8].to_uppercase();
    let ambiguous = tagway.command(&["drain", &short_id]).await;
    ambiguous.assert_failure(&["names 2 instances", "of alias", "of shop", "--service"]);
    let drain = ["drain", &short_id, "--service", "shop", "--force"];
    tagway.command(&drain).await.success();
    assert_eq!(tagway.instances("shop").await[0]["drained"], true);
    assert_eq!(tagway.instances("alias").await[0]["drained"], false);
}
